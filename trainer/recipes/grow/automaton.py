"""The automaton's transition model, and the replay pool that trains it on its own outputs."""

import itertools

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from trainer import Lane, Loss

COMPLETE_SHARE = 0.95
SETTLING_STEPS = 3


def dilate(cells: Tensor, radius: int) -> Tensor:
    """The cells within `radius` rows and columns of an occupied one."""
    for _ in range(radius):
        padded = F.pad(cells, (1, 1, 1, 1))
        rows = padded[:, :-2] | padded[:, 1:-1] | padded[:, 2:]
        cells = rows[..., :-2] | rows[..., 1:-1] | rows[..., 2:]
    return cells


def _conv_block(inputs: int, outputs: int, stride: int = 1) -> nn.Module:
    return nn.Sequential(nn.Conv2d(inputs, outputs, 3, stride, 1), nn.GroupNorm(1, outputs), nn.ReLU())


class Automaton(nn.Module):
    """A U-Net from the occupied cells (B, H, W) to each cell's logit of being occupied next."""

    def __init__(self, width: int, radius: int) -> None:
        super().__init__()
        self.radius = radius
        widths = [width, 2 * width, 4 * width, 4 * width]
        pairs = list(itertools.pairwise(widths))
        self.stem = _conv_block(1, width)
        self.down = nn.ModuleList(
            nn.Sequential(_conv_block(a, b, stride=2), _conv_block(b, b)) for a, b in pairs
        )
        self.narrow = nn.ModuleList(nn.Conv2d(b, 4 * a, 1) for a, b in reversed(pairs))
        self.up = nn.ModuleList(_conv_block(a, a) for a, _ in reversed(pairs))
        self.head = nn.Conv2d(width, 1, 1)

    def forward(self, state: Tensor) -> Tensor:
        x = self.stem(state[:, None].float())
        skips = []
        for down in self.down:
            skips.append(x)
            x = down(x)
        for narrow, up, skip in zip(self.narrow, self.up, reversed(skips), strict=True):
            x = up(skip + F.pixel_shuffle(narrow(x), 2)[..., : skip.shape[2], : skip.shape[3]])
        return self.head(x)[:, 0].float()


def complete(model: Automaton, state: Tensor, steps: int) -> Tensor:
    """Sample `steps` transitions, then take `SETTLING_STEPS` greedy ones, which remove stray cells."""
    for step in range(steps + SETTLING_STEPS):
        probability = model(state).sigmoid()
        threshold = torch.rand_like(probability) if step < steps else 0.5
        state = (probability > threshold) & dilate(state, model.radius)
    return state


def replay(model: Automaton, lane: Lane, *, pool_batches: int, max_age: int) -> Loss:
    """Sample a micro-batch from the lane's replay pool, compute its loss, and put its next states back."""
    state, target, age = _pop_from_pool(lane, pool_batches)
    logits = model(state)
    reachable = dilate(state, model.radius)
    losses = F.binary_cross_entropy_with_logits(logits, target.float(), reduction="none")

    # An untrained model would never reach the target. So copy some of the target's cells, more with age.
    copied = torch.rand_like(logits) < (0.1 + 0.005 * age)[:, None, None]
    successor = reachable & torch.where(copied, target, torch.rand_like(logits) < logits.sigmoid())
    done = (successor & target).sum((1, 2)) >= COMPLETE_SHARE * target.sum((1, 2))
    keep = successor.any((1, 2)) & (age + 1 < max_age) & ~done
    _add_to_pool(lane, successor[keep], target[keep], age[keep] + 1)
    return Loss(
        (losses * reachable).sum(),
        count=reachable.sum(),
        metrics={"age": (age.sum(), len(age)), "completed": (done.sum(), len(done))},
    )


def _pop_from_pool(lane: Lane, pool_batches: int) -> list[Tensor]:
    """Refill the pool from the lane's batches, then remove a random micro-batch of (state, target, age)."""
    while not lane.state or len(lane.state["pool"][0]) < pool_batches * lane.state["batch_size"]:
        fragment, target = lane.take()
        lane.state["batch_size"] = len(target)
        age = torch.zeros(len(target), dtype=torch.int64, device=target.device)
        _add_to_pool(lane, fragment, target, age)
    pool, size = lane.state["pool"], lane.state["batch_size"]
    order = torch.randperm(len(pool[0]), device=pool[0].device)
    lane.state["pool"] = [column[order[size:]] for column in pool]
    return [column[order[:size]] for column in pool]


def _add_to_pool(lane: Lane, *items: Tensor) -> None:
    pool = lane.state.get("pool") or [column[:0] for column in items]
    lane.state["pool"] = [torch.cat(pair) for pair in zip(pool, items, strict=True)]
