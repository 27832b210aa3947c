"""Buffers, such as BatchNorm's statistics: copied, kept equal on all ranks, and undone for a skip."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from loader_workers import StokerError
from trainer.compat import foreach
from trainer.compat.modules import EXTRA_STATE, buffers_of, is_persistent
from trainer.ranks.group import Group, catch_lost_rank

BufferValues = Mapping[str, Tensor | None]


def named_buffers(model: nn.Module) -> Iterator[tuple[str, Tensor | None]]:
    """The saved buffers. Unlike torch's method, this includes extra state and buffers that are None."""
    for path, module in model.named_modules():
        prefix = f"{path}." if path else ""
        for name, buffer in buffers_of(module).items():
            if is_persistent(module, name):
                yield prefix + name, buffer
        if type(module).get_extra_state is not nn.Module.get_extra_state:
            yield prefix + EXTRA_STATE, module.get_extra_state()


def copy_buffers(model: nn.Module) -> BufferValues:
    return {name: None if one is None else one.detach().clone() for name, one in named_buffers(model)}


@torch.no_grad()
def restore_buffers(model: nn.Module, values: BufferValues) -> None:
    """A buffer whose shape or dtype has changed since the copy is replaced, and not overwritten."""
    for name, value in values.items():
        path, _, leaf = name.rpartition(".")
        module = model.get_submodule(path)
        buffer = buffers_of(module).get(leaf)
        if value is None:
            buffers_of(module)[leaf] = None
        elif leaf == EXTRA_STATE:
            module.set_extra_state(value.to(module.get_extra_state().device, copy=True))
        elif buffer is not None and (buffer.shape, buffer.dtype) == (value.shape, value.dtype):
            buffer.copy_(value)
        else:
            neighbour = next(model.parameters(), value) if buffer is None else buffer
            buffers_of(module)[leaf] = value.to(neighbour.device, copy=True)


class BufferSnapshot:
    """A model's buffers as they are now, to compare with or to go back to."""

    def __init__(self, model: nn.Module) -> None:
        self._model, self._values = model, copy_buffers(model)
        self._numbers = {
            owner: {key: value for key, value in vars(owner).items() if type(value) is int}
            for owner in map(self._owner, self._values)
        }

    def changed(self) -> list[str]:
        buffers = dict(named_buffers(self._model))
        return [name for name, before in self._values.items() if not _same(before, buffers.get(name))]

    def restore(self, of_classes_in: str = "") -> None:
        """Restore all buffers, or only those of modules whose classes come from the named package."""
        buffers, values = dict(named_buffers(self._model)), {}
        for name, before in self._values.items():
            owner = self._owner(name)
            if any(kind.__module__.startswith(of_classes_in) for kind in type(owner).__mro__):
                values[name] = before
                if getattr(before, "shape", None) != getattr(buffers.get(name), "shape", None):
                    vars(owner).update(self._numbers[owner])  # a cache that has grown also keeps its length
        restore_buffers(self._model, values)

    def _owner(self, name: str) -> nn.Module:
        return self._model.get_submodule(name.rpartition(".")[0])


def _same(first: Tensor | None, second: Tensor | None) -> bool:
    if first is None or second is None:
        return first is second
    return first.dtype == second.dtype and torch.equal(first, second)


class _Copy:
    """Room for several buffers of one dtype: a flat tensor, and a view of it for each buffer."""

    def __init__(self, buffers: list[Tensor]) -> None:
        sizes = [one.numel() for one in buffers]
        self.flat = buffers[0].new_empty(sum(sizes))
        self.views = [
            piece.view(one.shape) for piece, one in zip(self.flat.split(sizes), buffers, strict=True)
        ]


class _FixedBuffers:
    """For buffers that keep their shapes and dtypes. A method takes a few kernels, however many there are."""

    def __init__(self, model: nn.Module, names: list[str], ranks: int) -> None:
        self._names, self._ranks = names, ranks
        split = (name.rpartition(".") for name in names)
        self._places = [(buffers_of(model.get_submodule(path)), leaf) for path, _, leaf in split]
        self._shapes = self._look_up()
        by_type = defaultdict(list)
        for number, buffer in enumerate(self._buffers):
            if buffer is not None:
                by_type[buffer.dtype].append(number)
        self._groups = list(by_type.values())
        self._before, self._after = ([_Copy(alike) for alike in self._by_type()] for _ in range(2))

    def still_fit(self) -> bool:
        """Call this before any other method, since a module may replace a buffer instead of changing it."""
        return self._look_up() == self._shapes

    def values(self) -> tuple[BufferValues, BufferValues]:
        """The buffers' values at the update's start, and the values that `keep` copied."""
        before, after = dict.fromkeys(self._names), dict.fromkeys(self._names)
        for numbers, *copies in zip(self._groups, self._before, self._after, strict=True):
            for values, copy in zip((before, after), copies, strict=True):
                values.update(zip([self._names[number] for number in numbers], copy.views, strict=True))
        return before, after

    def begin(self) -> None:
        self._copy_to(self._before)

    def keep(self) -> None:
        self._copy_to(self._after)

    def undo(self) -> None:
        self._copy_from(self._before)

    def share(self, kept: bool) -> None:
        if self._ranks > 1:
            if not kept:
                self.keep()
            with catch_lost_rank():
                for after in self._after:
                    if len(after.flat):
                        dist.broadcast(after.flat.view(torch.uint8), 0)
        if self._ranks > 1 or kept:
            self._copy_from(self._after)

    def undo_if(self, skip: Tensor) -> None:
        self.keep()
        skipped = skip.bool()
        for before, after in zip(self._before, self._after, strict=True):
            torch.where(skipped, before.flat, after.flat, out=after.flat)
        self._copy_from(self._after)

    def _look_up(self) -> list[tuple[torch.Size, torch.dtype] | None]:
        self._buffers: list[Any] = [buffers[leaf] for buffers, leaf in self._places]
        return [None if one is None else (one.shape, one.dtype) for one in self._buffers]

    def _by_type(self) -> list[list[Tensor]]:
        return [[self._buffers[number] for number in numbers] for numbers in self._groups]

    @torch.no_grad()
    def _copy_to(self, copies: list[_Copy]) -> None:
        for copy, buffers in zip(copies, self._by_type(), strict=True):
            foreach.copy_(copy.views, buffers)

    @torch.no_grad()
    def _copy_from(self, copies: list[_Copy]) -> None:
        for copy, buffers in zip(copies, self._by_type(), strict=True):
            foreach.copy_(buffers, copy.views)


class _AnyBuffers:
    """For extra state, and for an update in which a buffer is resized. It costs a device sync."""

    def __init__(self, model: nn.Module, group: Group, before: BufferValues, after: BufferValues) -> None:
        self._model, self._group, self._before, self._after = model, group, before, after

    def keep(self) -> None:
        self._after = copy_buffers(self._model)

    def undo(self) -> None:
        restore_buffers(self._model, self._before)

    def share(self, kept: bool) -> None:
        if not kept:
            self.keep()
        restore_buffers(self._model, self._group.broadcast(self._after))

    def undo_if(self, skip: Tensor) -> None:
        if skip:
            self.undo()


class Buffers:
    """The buffers and extra state in a model's `state_dict`."""

    def __init__(self, model: nn.Module, group: Group) -> None:
        self._model, self._group = model, group
        self._names = [name for name, _ in named_buffers(model)]
        self._has_extra_state = any(name.endswith(EXTRA_STATE) for name in self._names)
        # Telling the other ranks of a new shape takes a host collective, which BatchNorm can go without.
        owners = {type(model.get_submodule(name.rpartition(".")[0])) for name in self._names}
        self._may_resize = not all(owner.__module__.startswith("torch.nn.") for owner in owners)
        self._fixed = _FixedBuffers(model, [] if self._has_extra_state else self._names, group.size)
        self._any: _AnyBuffers | None = None  # if this update needs it
        self._kept = False

    def __bool__(self) -> bool:
        return bool(self._names)

    def begin(self) -> None:
        """Remember the buffers' values at the start of an update."""
        self._any, self._kept = None, False
        if self._has_extra_state:
            self._any = _AnyBuffers(self._model, self._group, copy_buffers(self._model), {})
            return
        if not self._fixed.still_fit():
            self._fixed = _FixedBuffers(self._model, self._names, self._group.size)
        self._fixed.begin()

    def keep(self) -> None:
        """Take the buffers' present values as the update's result. Only an update's first call counts."""
        if not self._kept:
            self._kept = True
            self._current().keep()

    def undo(self) -> None:
        self._current().undo()

    def undo_if(self, skip: Tensor | float) -> None:
        """End an update with the old values, if it was skipped."""
        if isinstance(skip, Tensor):
            self._current().undo_if(skip)
        elif skip:
            self.undo()

    def share(self) -> None:
        """Give every rank the values of rank 0's forward passes.

        This comes before the optimizer's step, so that a rank which takes that step needs no other rank.
        """
        buffers = self._current()
        if self._group.size > 1 and not self._has_extra_state:
            resized = buffers is self._any
            if resized and not self._may_resize:
                raise StokerError(
                    "a buffer of one of torch.nn's own modules changed its shape or type; on several ranks, "
                    "register such a buffer on a module of your own class"
                )
            if self._may_resize and self._group.max_async(int(resized))() and not resized:
                buffers = _AnyBuffers(self._model, self._group, *self._fixed.values())
        buffers.share(self._kept)

    def _current(self) -> _FixedBuffers | _AnyBuffers:
        if not self._any and not self._fixed.still_fit():
            self._any = _AnyBuffers(self._model, self._group, *self._fixed.values())
        return self._any or self._fixed
