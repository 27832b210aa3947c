"""Buffers, such as BatchNorm's statistics: kept equal on all ranks, and undone if a step is skipped."""

from collections import defaultdict
from collections.abc import Sequence

import torch
import torch.distributed as dist
from torch import Tensor, nn

from trainer.ranks.group import catch_lost_rank


class Buffers:
    """The buffers in a model's `state_dict`, read and written as one flat tensor for each type."""

    def __init__(self, model: nn.Module) -> None:
        saved = set(model.state_dict())
        self._places: defaultdict[torch.dtype, list[tuple[nn.Module, str]]] = defaultdict(list)
        for name, buffer in model.named_buffers():
            if name in saved and buffer.numel():
                owner, _, attribute = name.rpartition(".")
                self._places[buffer.dtype].append((model.get_submodule(owner), attribute))

    def read(self) -> list[Tensor]:
        return [torch.cat([one.detach().reshape(-1) for one in buffers]) for buffers in self._groups()]

    @torch.no_grad()
    def write(self, flats: Sequence[Tensor]) -> None:
        for buffers, flat in zip(self._groups(), flats, strict=True):
            pieces = flat.split([one.numel() for one in buffers])
            torch._foreach_copy_(
                buffers, [piece.view_as(one) for piece, one in zip(pieces, buffers, strict=True)]
            )

    def commit(self, before: Sequence[Tensor], after: Sequence[Tensor], finite: Tensor, ranks: int) -> None:
        """End an update with rank 0's buffers on every rank, or with the old ones if it was skipped."""
        flats = [torch.where(finite, new, old) for old, new in zip(before, after, strict=True)]
        if ranks > 1:
            with catch_lost_rank():
                for flat in flats:
                    dist.broadcast(flat.view(torch.uint8), 0)
        self.write(flats)

    def _groups(self) -> list[list[Tensor]]:
        # Looked up each time, since a module may replace a buffer instead of changing it.
        return [[getattr(module, name) for module, name in places] for places in self._places.values()]
