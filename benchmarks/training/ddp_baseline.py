"""A hand-written DDP loop that logs nothing and saves nothing. The `step` benchmark runs it by torchrun."""

import itertools
import sys
import time
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.nn import functional as F
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

from benchmarks.harness.step_timer import StepTimer

_FEATURES, _CLASSES = 256, 10


def mlp_model(width: int, wait_seconds: float) -> nn.Module:
    """An MLP. Its forward pass can also sleep, to imitate a GPU step that leaves the CPU idle."""
    hidden = [layer for _ in range(3) for layer in (nn.Linear(width, width), nn.ReLU())]
    model = nn.Sequential(nn.Linear(_FEATURES, width), nn.ReLU(), *hidden, nn.Linear(width, _CLASSES))
    model.register_forward_pre_hook(lambda *_: time.sleep(wait_seconds))
    return model


def random_dataset() -> TensorDataset:
    return TensorDataset(torch.randn(1 << 16, _FEATURES), torch.randint(_CLASSES, (1 << 16,)))


def _batches(source: str, batch_size: int) -> Iterator[Any]:
    dataset = random_dataset()
    if source == "memory":
        yield from itertools.cycle(zip(*(whole.split(batch_size) for whole in dataset.tensors), strict=True))
    sampler: DistributedSampler[int] = DistributedSampler(dataset)
    workers = {"worker": 1, "inline": 0}[source]
    loader = DataLoader(
        dataset, batch_size, sampler=sampler, num_workers=workers, persistent_workers=workers > 0
    )
    for epoch in itertools.count():
        sampler.set_epoch(epoch)
        yield from loader


def main(source: str, width: int, batch_size: int, wait_seconds: float) -> None:
    dist.init_process_group("gloo")
    model = DistributedDataParallel(mlp_model(width, wait_seconds), gradient_as_bucket_view=True)
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    timer = StepTimer()
    for inputs, labels in _batches(source, batch_size):
        timer.tick()
        F.cross_entropy(model(inputs), labels).backward()
        optimizer.step()
        optimizer.zero_grad()


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]), int(sys.argv[3]), float(sys.argv[4]))
