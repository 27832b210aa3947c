"""The `SharedList` class."""

import copyreg
import io
import operator
import os
import pickle
import struct
from array import array
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain
from typing import Any, BinaryIO, TypeVar, overload

import torch

from loader_workers.cache.shared_file import SharedFile, is_spawning
from loader_workers.errors import StokerError
from loader_workers.protocol import pickled

_Item = TypeVar("_Item")
_SPAN = struct.Struct("2Q")
_OFFSET_BYTES = _SPAN.size // 2
_SMALL_BYTES = 1 << 20
"""A list up to this size stays in a `bytes`, so that many small lists do not use up the file descriptors."""


class SharedList(Sequence[_Item]):
    """A read-only list that takes its memory once, however many loaders read it.

    Reading an item of a Python list changes its reference count, so a forked loader ends up with a copy of
    the whole list. This one keeps the items pickled, and each read gives a new copy of one item.

    Args:
        items: Any iterable of picklable items. From a generator, they are never all objects at once.
    """

    def __init__(self, items: Iterable[_Item] = ()) -> None:
        file = SharedFile.in_memory("stoker-list")
        with open(file.descriptor, "wb", buffering=_SMALL_BYTES, closefd=False) as output:
            offsets = _write_items(items, output)
            output.write(offsets)
        self._count, self._table = len(offsets) - 1, offsets[-1]
        size = file.size()
        self._data = file if size > _SMALL_BYTES else os.pread(file.descriptor, size, 0)

    def __len__(self) -> int:
        return self._count

    @overload
    def __getitem__(self, index: int) -> _Item: ...

    @overload
    def __getitem__(self, index: slice) -> list[_Item]: ...

    def __getitem__(self, index: int | slice) -> Any:
        if isinstance(index, slice):
            return [self[one] for one in range(self._count)[index]]
        position = operator.index(index)
        if not -self._count <= position < self._count:
            raise IndexError("SharedList index out of range")
        start, end = _SPAN.unpack(
            self._read(self._table + position % self._count * _OFFSET_BYTES, _SPAN.size)
        )
        return pickle.loads(self._read(start, end - start))

    def __iter__(self) -> Iterator[_Item]:
        return map(self.__getitem__, range(self._count))

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, list | SharedList):
            return NotImplemented
        return len(self) == len(other) and all(map(operator.eq, self, other))

    def __add__(self, other: "list[_Item] | SharedList[_Item]") -> "SharedList[_Item]":
        return SharedList(chain(self, other)) if isinstance(other, list | SharedList) else NotImplemented

    def __radd__(self, other: list[_Item]) -> "SharedList[_Item]":
        return SharedList(chain(other, self)) if isinstance(other, list) else NotImplemented

    def __repr__(self) -> str:
        return f"<SharedList of {self._count:,} items>"

    def __copy__(self) -> "SharedList[_Item]":
        return self

    def __deepcopy__(self, _: object) -> "SharedList[_Item]":
        return self

    def __reduce_ex__(self, protocol: Any) -> Any:
        """A spawned loader shares the items. Any other pickle holds them."""
        return super().__reduce_ex__(protocol) if is_spawning() else (SharedList, (list(self),))

    def _read(self, offset: int, size: int) -> bytes:
        if isinstance(self._data, bytes):
            return self._data[offset : offset + size]
        return os.pread(self._data.descriptor, size, offset)


def _write_items(items: Iterable[Any], output: BinaryIO) -> "array[int]":
    """Returns where each item begins, and where the last one ends."""
    offsets, buffer = array("Q", [0]), io.BytesIO()
    pickler = pickle.Pickler(buffer, pickle.HIGHEST_PROTOCOL)
    pickler.dispatch_table = copyreg.dispatch_table | {torch.Tensor: _reduce_tensor}
    for item in items:
        try:
            pickler.dump(item)
        except (pickle.PicklingError, TypeError, AttributeError) as error:
            raise StokerError(f"SharedList cannot pickle item {len(offsets) - 1}: {error}") from None
        offsets.append(offsets[-1] + output.write(buffer.getvalue()))
        pickler.memo = {}
        buffer.seek(0)
        buffer.truncate()
    return offsets


def _reduce_tensor(tensor: torch.Tensor) -> tuple[Callable[[bytes], Any], tuple[bytes]]:
    """torch's own pickle of one row of a tensor holds the whole tensor."""
    return pickled.loads, (pickled.dumps(tensor),)
