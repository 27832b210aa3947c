"""The private calls that take unusual tensors apart, and put them together again."""

from typing import Any

import torch


def coo_parts(tensor: torch.Tensor) -> list[torch.Tensor]:
    """A sparse COO tensor's indices and values. The public methods refuse a tensor that is not coalesced."""
    return [tensor._indices(), tensor._values()]


def nested_parts(tensor: torch.Tensor) -> tuple[torch.Tensor, ...]:
    """A strided nested tensor's values, sizes, strides and offsets."""
    sizes = tensor._nested_tensor_size(), tensor._nested_tensor_strides()
    return tensor.values().detach(), *sizes, tensor._nested_tensor_storage_offsets()


def nested_from(parts: tuple[torch.Tensor, ...], requires_grad: bool) -> torch.Tensor:
    return torch._nested_view_from_buffer(*parts).requires_grad_(requires_grad)


def subclass_parts(tensor: torch.Tensor) -> tuple[torch.Tensor, type, bool]:
    """The plain values, the class and `requires_grad`. None of the subclass's own code runs."""
    with torch._C.DisableTorchFunctionSubclass():
        return tensor.detach(), type(tensor), tensor.requires_grad


def subclass_from(tensor: torch.Tensor, kind: Any, requires_grad: bool) -> Any:
    return torch.Tensor._make_subclass(kind, tensor, requires_grad)


def typed_storage_parts(storage: Any) -> tuple[torch.UntypedStorage, torch.dtype]:
    """The public way warns that `TypedStorage` is deprecated, though torch's own pickles still hold one."""
    return storage._untyped_storage, storage.dtype


def typed_storage_from(storage: torch.UntypedStorage, dtype: torch.dtype) -> Any:
    return torch.storage.TypedStorage(wrap_storage=storage, dtype=dtype, _internal=True)
