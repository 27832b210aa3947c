"""Batches of any class: a pickle whose tensors and arrays lie beside it, in one block of aligned bytes.

Loading a pickle runs code, so this format passes only between a `DataLoader` and its own workers.
"""

import io
import math
import pickle
from collections.abc import Callable
from contextvars import ContextVar
from functools import lru_cache
from multiprocessing.reduction import ForkingPickler
from types import FunctionType
from typing import Any

import numpy as np
import torch
from torch.nn.utils.rnn import PackedSequence

from loader_workers.compat import torch_tensors
from loader_workers.errors import WorkerError
from loader_workers.protocol import messages, nest, sparse
from loader_workers.protocol.nest import Packed, PickedRows, Stack

_MAX_SPARE = 2
"""A tensor stays a view of its whole storage if that is at most this many times as large."""
_SMALL_BYTES = 64 << 10
_SMALL_SHARE = 16
_MARK = b"\xc1"  # the one byte that msgpack never uses, so no nest's tree starts with it
_MAX_TREE_BYTES, _MAX_DEPTH = 64 << 10, 4
_SCALARS = frozenset({str, int, float, bool, type(None)})
_PLAIN = _SCALARS | {bytes, np.ndarray}
_Reduced = tuple[Callable[..., Any], tuple[Any, ...]]

_block: ContextVar[tuple[np.ndarray, bool, bool]] = ContextVar("block")
_kept: ContextVar[list[Any]] = ContextVar("kept")


class Pickled(Packed):
    """Like `Packed`, for anything that a worker of torch's `DataLoader` can send."""

    def __init__(self, batch: Any) -> None:
        self.size, self.floats, self._leaves = 0, True, []
        file = io.BytesIO()
        _Pickler(file, self._place).dump(batch)
        data = np.frombuffer(file.getbuffer(), np.uint8)
        self.tree = _MARK + self._place(data, len(data)).to_bytes(8, "little")


def pack(batch: Any) -> Packed:
    """As a nest, which is quicker, if that changes nothing about it."""
    packed = Packed(batch) if _is_exact_nest(batch, set(), 0) else None
    if packed is None or len(packed.tree) > _MAX_TREE_BYTES:
        packed = Pickled(batch)
    if packed.size > messages.MAX_BATCH_BYTES:
        raise WorkerError(
            f"a batch has {packed.size} bytes, and a DataLoader's worker can send at most "
            f"{messages.MAX_BATCH_BYTES >> 30} GiB; use smaller batches, or num_workers=0"
        )
    return packed


def unpack(tree: bytes, memory: np.ndarray, copy: bool = False, pinned: bool = False) -> Any:
    """What `pack` laid out. Its tensors and arrays are views of `memory`, or with `copy` each a copy.

    With `pinned`, the tensors are on their way from page-locked memory to a GPU, so small ones stay views.
    """
    if not tree.startswith(_MARK):
        batch = nest.unpack(tree, memory)
        if copy:
            return nest.map_tensors(torch.clone, batch)
        return batch if pinned else copy_small_tensors(batch, len(memory))
    token = _block.set((memory, copy, pinned))
    try:
        return pickle.loads(memory.data[int.from_bytes(tree[1:], "little") :])
    finally:
        _block.reset(token)


def copy_small_tensors(batch: Any, size: int) -> Any:
    """Of a nest of this size, so that labels which the user keeps do not hold the memory of their images."""
    if size <= _SMALL_BYTES:
        return batch
    return nest.map_tensors(
        lambda tensor: tensor.clone() if _is_small(tensor.nbytes, size) else tensor, batch
    )


def dumps(value: Any) -> bytes:
    """Unlike `pickle.dumps`, it leaves out the rest of a large tensor that `value` has a view of."""
    pickled = Pickled(value)
    return pickled.tree + pickled.block().tobytes()


def loads(data: bytes) -> Any:
    return unpack(data[:9], np.frombuffer(data, np.uint8, offset=9), copy=True)


def map_tensors(change: Callable[[torch.Tensor], Any], batch: Any) -> Any:
    """A copy of a batch of any class, with each dense tensor changed."""
    kind = type(batch)
    if kind in _PLAIN:
        return batch
    if kind is list or kind is tuple:
        return kind([map_tensors(change, item) for item in batch])
    if kind is dict:
        return {key: map_tensors(change, item) for key, item in batch.items()}
    if isinstance(batch, torch.Tensor | PackedSequence):
        return nest.map_tensors(change, batch)
    file, kept = io.BytesIO(), list[Any]()
    _Mapper(file, change, kept).dump(batch)  # a class's own `__getstate__` knows how to copy it
    token = _kept.set(kept)
    try:
        return pickle.loads(file.getbuffer())
    finally:
        _kept.reset(token)


class _Pickler(ForkingPickler):
    """With the protocol and the registered reducers of a `multiprocessing` queue, as in torch's workers."""

    def __init__(self, file: io.BytesIO, place: Callable[[Any, int], int]) -> None:
        super().__init__(file)
        self._place = place
        self._storages: dict[tuple[int, int], _Storage] = {}

    def reducer_override(self, node: Any) -> Any:
        kind = type(node)
        if kind is Stack or kind is PickedRows:
            return self._compact(node)
        if isinstance(node, torch.Tensor):
            is_registered = kind not in (torch.Tensor, torch.nn.Parameter) and kind in self.dispatch_table
            return NotImplemented if is_registered else self._tensor(node)
        if kind is np.ndarray and not node.dtype.hasobject and node.dtype.isnative and node.nbytes:
            if pickle.DEFAULT_PROTOCOL >= 5 and _is_permuted(node):  # NumPy's pickle then keeps the order
                return NotImplemented
            transposed = node.flags.f_contiguous and not node.flags.c_contiguous
            rows = node.T if transposed else node
            return _array, (node.dtype, rows.shape, self._place(rows, node.nbytes), transposed)
        if kind is _Storage:
            return _storage, (self._place(node.data, len(node.data)), len(node.data))
        if kind is torch.UntypedStorage:
            return _untyped, (torch.empty(0, dtype=torch.uint8, device=node.device).set_(node),)
        if kind is torch.storage.TypedStorage:
            return torch_tensors.typed_storage_from, torch_tensors.typed_storage_parts(node)
        return NotImplemented

    def _tensor(self, tensor: torch.Tensor) -> Any:
        kind = type(tensor)
        if tensor.requires_grad and not tensor.is_leaf:
            raise RuntimeError(
                "a batch holds a non-leaf tensor that requires grad, and autograd does not cross processes; "
                "call detach() on it"
            )
        if kind is torch.Tensor and tensor.is_nested:
            return torch_tensors.nested_from, (torch_tensors.nested_parts(tensor), tensor.requires_grad)
        if tensor.is_nested or tensor.is_quantized or tensor.is_meta or not _is_ordinary(kind):
            return tensor.__reduce_ex__(pickle.HIGHEST_PROTOCOL)  # its inner tensors come back here
        if kind is not torch.Tensor or tensor.requires_grad or vars(tensor):
            parts = torch_tensors.subclass_parts(tensor)
            # As state, the attributes are pickled after the tensor, and so may refer to it.
            return torch_tensors.subclass_from, parts, vars(tensor), None, None, _set_attributes
        if not tensor.is_cpu:
            return _moved, (tensor.cpu(), tensor.device)
        if tensor.layout != torch.strided:
            return sparse.put_together, (*sparse.take_apart(tensor), False)
        storage = tensor.untyped_storage()
        key = storage.data_ptr(), storage.nbytes()
        if key not in self._storages:
            if not 0 < storage.nbytes() <= _MAX_SPARE * tensor.nbytes:
                return self._compact(tensor)
            self._storages[key] = _Storage(storage)
        if tensor.is_conj() or tensor.is_neg():
            return self._compact(tensor)
        place = tuple(tensor.shape), tensor.stride(), tensor.storage_offset()
        return _view, (self._storages[key], str(tensor.dtype), *place)

    def _compact(self, leaf: Any) -> _Reduced:
        size = math.prod(leaf.shape) * leaf.dtype.itemsize
        return _dense, (str(leaf.dtype), tuple(leaf.shape), self._place(leaf, size), size)


class _Storage:
    """Pickled once, however many tensors are views of it."""

    def __init__(self, storage: torch.UntypedStorage) -> None:
        self.data = torch.empty(0, dtype=torch.uint8).set_(storage)


class _Mapper(pickle.Pickler):
    """Pickles the objects around the tensors, and keeps the leaves aside."""

    def __init__(self, file: io.BytesIO, change: Callable[[torch.Tensor], Any], kept: list[Any]) -> None:
        super().__init__(file, pickle.HIGHEST_PROTOCOL)
        self._change, self._kept = change, kept

    def reducer_override(self, node: Any) -> Any:
        if isinstance(node, torch.Tensor | PackedSequence):
            self._kept.append(nest.map_tensors(self._change, node))
        elif isinstance(node, np.ndarray | type | FunctionType) and node is not _kept_leaf:
            self._kept.append(node)
        else:
            return NotImplemented
        return _kept_leaf, (len(self._kept) - 1,)


def _is_exact_nest(node: Any, seen: set[int], depth: int) -> bool:
    """A nest keeps no strides, attributes or sharing, so its tensors must have none."""
    kind = type(node)
    if kind is Stack or kind is PickedRows:
        return node.dtype in nest.IN_NUMPY
    if kind is torch.Tensor:
        if node.dtype not in nest.IN_NUMPY or node.layout != torch.strided or node.is_nested:
            return False
        identity = node.untyped_storage().data_ptr() if node.is_cpu else 0
        if not identity or node.requires_grad or vars(node) or node.stride() != _strides(node.shape):
            return False
    elif kind is list or kind is tuple or kind is dict:
        identity = id(node)
        if depth == _MAX_DEPTH or (kind is dict and not _SCALARS.issuperset(map(type, node))):
            return False
        items = node.values() if kind is dict else node
        if not (
            _SCALARS.issuperset(map(type, items))
            or all(_is_exact_nest(one, seen, depth + 1) for one in items)
        ):
            return False
    else:
        return kind in _SCALARS
    is_first = identity not in seen
    seen.add(identity)
    return is_first


@lru_cache(maxsize=256)
def _strides(shape: torch.Size) -> tuple[int, ...]:
    return tuple(math.prod(shape[dimension + 1 :]) for dimension in range(len(shape)))


def _is_permuted(array: np.ndarray) -> bool:
    """Whether it has no gaps, though its dimensions are in neither C's order nor Fortran's."""
    return not array.flags.forc and array.transpose(np.argsort(array.strides)).flags.f_contiguous


def _is_small(part: int, whole: int) -> bool:
    return part <= _SMALL_BYTES < whole and part * _SMALL_SHARE <= whole


@lru_cache(maxsize=256)
def _is_ordinary(kind: Any) -> bool:
    """Whether an instance is its values and its attributes, and nothing more."""
    hooks = "__torch_dispatch__", "__reduce_ex__", "__getstate__", "__setstate__"
    return kind is torch.nn.Parameter or (
        all(getattr(kind, name, None) is getattr(torch.Tensor, name, None) for name in hooks)
        and not getattr(kind, "__slots__", ())
    )


# What follows is called by the pickles.


def _bytes(offset: int, size: int, of_tensor: bool = True) -> np.ndarray:
    memory, copy, pinned = _block.get()
    if copy or (_is_small(size, len(memory)) and not (pinned and of_tensor)):
        own = torch.empty(size, dtype=torch.uint8, device="cpu").numpy()  # aligned, and not zeroed first
        own[:] = memory[offset : offset + size]
        return own
    return np.frombuffer(memory.data, np.uint8, size, offset)  # a slice would not keep `memory` itself alive


def _dense(dtype: str, shape: tuple[int, ...], offset: int, size: int) -> torch.Tensor:
    kind = _dtype(dtype)
    if not size:
        return torch.empty(shape, dtype=kind, device="cpu")
    if (same := nest.IN_NUMPY.get(kind)) is not None:  # quicker than a trip through torch's dispatcher
        return torch.from_numpy(np.ndarray(shape, same, _bytes(offset, size)))
    return _view(_storage(offset, size), dtype, shape, (), 0)


def _storage(offset: int, size: int) -> torch.UntypedStorage:
    return torch.from_numpy(_bytes(offset, size)).untyped_storage()


def _dtype(name: str) -> torch.dtype:
    return getattr(torch, name.removeprefix("torch."))


def _view(storage: torch.UntypedStorage, dtype: str, shape: Any, stride: Any, offset: int) -> torch.Tensor:
    """`as_strided` would make an autograd view, which refuses `detach_`. No stride means contiguous."""
    return torch.empty(0, dtype=_dtype(dtype), device="cpu").set_(storage, offset, shape, stride)


def _array(dtype: np.dtype, shape: tuple[int, ...], offset: int, transposed: bool) -> np.ndarray:
    array = np.ndarray(shape, dtype, _bytes(offset, math.prod(shape) * dtype.itemsize, of_tensor=False))
    return array.T if transposed else array


def _set_attributes(tensor: torch.Tensor, attributes: dict[str, Any]) -> None:
    vars(tensor).update(attributes)


def _moved(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    return tensor.to(device)


def _untyped(data: torch.Tensor) -> torch.UntypedStorage:
    return data.untyped_storage()


def _kept_leaf(index: int) -> Any:
    return _kept.get()[index]
