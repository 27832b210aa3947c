"""Buffers, such as BatchNorm's statistics: kept equal on all ranks, and undone if a step is skipped."""

from collections import defaultdict

import torch
import torch.distributed as dist
from torch import Tensor, nn

from loader_workers import StokerError
from trainer.ranks.group import catch_lost_rank


class _Copy:
    """Room for some buffers of one type: a flat tensor, and a view of it for each."""

    def __init__(self, buffers: list[Tensor]) -> None:
        sizes = [one.numel() for one in buffers]
        self.flat = buffers[0].new_empty(sum(sizes))
        self.views = [
            piece.view(one.shape) for piece, one in zip(self.flat.split(sizes), buffers, strict=True)
        ]


class _BufferGroup:
    """The buffers of one type."""

    def __init__(self, model: nn.Module, names: list[str]) -> None:
        self._names = names
        self._places = [
            (model.get_submodule(name.rpartition(".")[0]), name.rpartition(".")[2]) for name in names
        ]
        self._shapes: list[torch.Size] = []

    def begin(self) -> None:
        buffers = self._look_up()
        if (shapes := [one.shape for one in buffers]) != self._shapes:
            self._shapes, self.before, self.after = shapes, _Copy(buffers), _Copy(buffers)
        torch._foreach_copy_(self.before.views, buffers)

    def current(self) -> list[Tensor]:
        buffers = self._look_up()
        for name, buffer, shape in zip(self._names, buffers, self._shapes, strict=True):
            if buffer.shape != shape:
                raise StokerError(
                    f"the buffer {name} changed its shape in a forward pass, from {tuple(shape)} to "
                    f"{tuple(buffer.shape)}; give it its final shape when the model is made"
                )
        return buffers

    def _look_up(self) -> list[Tensor]:
        # Each time, since a module may replace a buffer instead of changing it.
        return [getattr(module, name) for module, name in self._places]


class Buffers:
    """The buffers in a model's `state_dict`. Each method takes a few operations, however many there are."""

    def __init__(self, model: nn.Module) -> None:
        saved, by_type = set(model.state_dict()), defaultdict(list)
        for name, buffer in model.named_buffers():
            if name in saved and buffer.numel():
                by_type[buffer.dtype].append(name)
        self._groups = [_BufferGroup(model, names) for names in by_type.values()]
        self._kept = False

    def __bool__(self) -> bool:
        return bool(self._groups)

    @torch.no_grad()
    def begin(self) -> None:
        """Remember their values at the start of an update."""
        self._kept = False
        for group in self._groups:
            group.begin()

    @torch.no_grad()
    def keep(self) -> None:
        """Their present values are the update's result. Only an update's first call counts."""
        if not self._kept:
            self._kept = True
            for group in self._groups:
                torch._foreach_copy_(group.after.views, group.current())

    @torch.no_grad()
    def undo(self) -> None:
        for group in self._groups:
            torch._foreach_copy_(group.current(), group.before.views)

    @torch.no_grad()
    def commit(self, skip: Tensor | float, ranks: int) -> None:
        """End an update with rank 0's result on every rank, or with the old values if it was skipped."""
        if not isinstance(skip, Tensor):
            if skip:
                return self.undo()
            if ranks == 1 and not self._kept:
                return
        self.keep()
        skipped = skip.bool() if isinstance(skip, Tensor) else None
        for group in self._groups:
            result = group.after.flat
            if skipped is not None:
                torch.where(skipped, group.before.flat, result, out=result)
            if ranks > 1:
                with catch_lost_rank():
                    dist.broadcast(result.view(torch.uint8), 0)
            torch._foreach_copy_(group.current(), group.after.views)
