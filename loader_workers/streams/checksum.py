"""A checksum of a batch of any class, cheap enough to take of every batch.

It reads all of what is small, and evenly spread samples of what is large. It is the same in every process.
Saved states hold it, so after a change here they would be refused.
"""

from collections.abc import Sequence
from types import BuiltinFunctionType, FunctionType, ModuleType
from typing import Any
from zlib import crc32

import numpy as np
import torch

from loader_workers.compat.torch_tensors import coo_parts
from loader_workers.protocol.nest import Stack

_WHOLE_BYTES = 16 << 10
_SAMPLED_VALUES = 512
_SAMPLED_ITEMS = 8
_MAX_DEPTH = 12
_SCALARS = frozenset({int, float, bool, complex, type(None)})
_CODE = (type, FunctionType, BuiltinFunctionType, ModuleType)
_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def extend(checksum: int, batch: Any, reads_devices: bool = True) -> int:
    """The checksum of the batches so far and this one. Reading a tensor on a GPU waits for the GPU."""
    return crc32(_Walk(reads_devices).of(batch, 0).to_bytes(4, "little"), checksum)


class _Walk:
    def __init__(self, reads_devices: bool) -> None:
        self._reads_devices = reads_devices
        self._seen: dict[int, tuple[Any, int]] = {}  # it holds each object, so that no other gets its id

    def of(self, node: Any, depth: int) -> int:
        kind = type(node)
        try:
            if kind is torch.Tensor:
                return self._tensor(node)
            if kind is Stack:
                return self._stack(node, depth)
            if kind is str:
                return crc32(node.encode(errors="surrogatepass"))
            if kind in _SCALARS:
                return crc32(repr(node).encode())
            if kind is bytes or kind is bytearray:
                return _array(np.frombuffer(node, np.uint8))
            if isinstance(node, _CODE) or depth > _MAX_DEPTH:
                return 0
            if id(node) not in self._seen:
                self._seen[id(node)] = node, 0  # for a cycle
                self._seen[id(node)] = node, self._composite(node, depth + 1)
            return self._seen[id(node)][1]
        except Exception:  # with no workers a batch need not be picklable, and it must still arrive
            return 0

    def _composite(self, node: Any, depth: int) -> int:
        if isinstance(node, list | tuple):
            return self._items(node, depth)
        # Sums, since the order of a set of strings, or of a dict made from one, differs between processes.
        if type(node) is dict:
            pairs = (crc32(b"%d %d" % (self.of(key, depth), self.of(node[key], depth))) for key in node)
            return sum(pairs) & 0xFFFFFFFF
        if isinstance(node, set | frozenset):
            return sum(self.of(item, depth) for item in node) & 0xFFFFFFFF
        if isinstance(node, torch.Tensor):
            return self._tensor(node if node.is_nested else torch.Tensor.as_subclass(node, torch.Tensor))
        if isinstance(node, np.ma.MaskedArray):  # what is masked may be uninitialised
            return self.of(node.compressed(), depth)
        if isinstance(node, np.ndarray | np.generic):
            array: Any = np.asarray(node)
            if array.dtype.names:  # the padding between fields may be uninitialised
                return self._items([array[name] for name in array.dtype.names], depth)
            if array.dtype.char in "gG":  # so may the padding within a long double
                array = array.astype(complex)
            return self._items(array.reshape(-1), depth) if array.dtype.hasobject else _array(array)
        return self._object(node, depth)

    def _object(self, node: Any, depth: int) -> int:
        """Of what a pickle would hold. A real pickle's bytes depend on which strings are shared."""
        try:
            _, arguments, state, items, pairs = (*node.__reduce_ex__(4), None, None, None)[:5]
        except Exception:
            return self.of(vars(node), depth)
        return self._items([arguments, state, list(items or ()), dict(pairs or ())], depth)

    def _items(self, items: Sequence[Any] | np.ndarray, depth: int) -> int:
        count = len(items)
        if count > _SAMPLED_ITEMS:
            if type(items[0]) in _SCALARS:
                some = items[:: -(-count // _SAMPLED_VALUES)]
                if _SCALARS.issuperset(map(type, some)):
                    return crc32(repr(list(some)).encode(), count)
            items = [items[step * (count - 1) // (_SAMPLED_ITEMS - 1)] for step in range(_SAMPLED_ITEMS)]
        checksum = count
        for item in items:
            checksum = crc32(self.of(item, depth).to_bytes(4, "little"), checksum)
        return checksum

    def _stack(self, stack: Stack, depth: int) -> int:
        rows = stack.rows
        if len(rows) * rows[0].nbytes > _WHOLE_BYTES:
            return self._items(rows, depth + 1)
        if isinstance(rows[0], np.ndarray):
            return _array(np.concatenate(rows))
        return self._tensor(torch.cat(rows) if rows[0].ndim else torch.stack(rows))

    def _tensor(self, tensor: torch.Tensor) -> int:
        try:
            return _array(tensor.numpy())
        except (TypeError, RuntimeError):
            tensor = tensor.detach()
        if tensor.is_nested:
            return self._tensor(tensor.values())
        if tensor.layout != torch.strided:
            return self._items(coo_parts(tensor.to_sparse_coo()), 0)
        if tensor.is_quantized:
            return self._tensor(tensor.int_repr())
        if not (tensor.is_cpu or self._reads_devices):
            return 0
        some = tensor.reshape(-1)[:: _step(tensor.numel(), tensor.nbytes)].cpu().resolve_conj().resolve_neg()
        return _array(some.view(_INTEGERS.get(some.itemsize, some.dtype)).numpy())


def _array(array: np.ndarray) -> int:
    if array.nbytes <= _WHOLE_BYTES:
        return crc32(array.tobytes())
    return crc32(array.flat[:: _step(array.size, array.nbytes)].tobytes(), array.size & 0xFFFFFFFF)


def _step(count: int, size: int) -> int:
    """The stride between samples. An even stride could meet just a few columns, all of them padding."""
    return 1 if size <= _WHOLE_BYTES else count // _SAMPLED_VALUES | 1
