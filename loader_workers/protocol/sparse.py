"""Takes a sparse tensor apart into dense ones, and puts it together again without copying them."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from loader_workers.compat.torch_tensors import coo_parts
from loader_workers.errors import StokerError

_BY_ROWS, _BY_COLUMNS = (torch.sparse_csr, torch.sparse_bsr), (torch.sparse_csc, torch.sparse_bsc)
LAYOUTS = {
    str(layout).removeprefix("torch."): layout for layout in (torch.sparse_coo, *_BY_ROWS, *_BY_COLUMNS)
}


def take_apart(tensor: torch.Tensor) -> tuple[str, list[int], bool, list[torch.Tensor]]:
    """Its layout's name, its shape, whether it is coalesced, and its indices and values."""
    tensor, coalesced = tensor.detach(), False
    if tensor.layout == torch.sparse_coo:
        parts, coalesced = coo_parts(tensor), tensor.is_coalesced()
    elif tensor.layout in _BY_ROWS:
        parts = [tensor.crow_indices(), tensor.col_indices(), tensor.values()]
    else:
        parts = [tensor.ccol_indices(), tensor.row_indices(), tensor.values()]
    return str(tensor.layout).removeprefix("torch."), list(tensor.shape), coalesced, parts


def put_together(
    layout: str, shape: list[int], coalesced: bool, parts: Sequence[torch.Tensor], check: bool = True
) -> torch.Tensor:
    """Without `check`, an index that is out of range would make torch read or write beyond the tensor."""
    if LAYOUTS[layout] == torch.sparse_coo:
        indices, values = parts
        return torch.sparse_coo_tensor(
            indices, values, shape, device=values.device, is_coalesced=coalesced, check_invariants=check
        )
    compressed, plain, values = parts
    if check:
        _check_compressed(layout, shape, compressed, plain, values)
    return torch.sparse_compressed_tensor(
        compressed, plain, values, shape, layout=LAYOUTS[layout], device=values.device, check_invariants=False
    )


def is_sparse(tensor: torch.Tensor) -> bool:
    return tensor.layout is not torch.strided and tensor.layout in LAYOUTS.values()


def take_apart_checked(tensor: torch.Tensor) -> tuple[str, list[int], bool, list[torch.Tensor]]:
    """As `take_apart`, but refuses what a reader would refuse, so that no checkpoint is written with it."""
    layout, shape, coalesced, parts = take_apart(tensor)
    parts = [part.cpu().contiguous() for part in parts]  # on a GPU, a failed check is a device-side assert
    try:
        from_untrusted(layout, shape, coalesced, parts)
    except (RuntimeError, ValueError, IndexError, TypeError) as error:
        raise StokerError(
            f"a {layout} tensor with invalid indices cannot be sent or saved: {str(error).rstrip('.')}. "
            "Make it with check_invariants=True to find the cause"
        ) from None
    return layout, shape, coalesced, parts


def from_untrusted(layout: str, shape: list[int], coalesced: bool, parts: Sequence[Any]) -> torch.Tensor:
    """As `put_together`, for arguments that a peer or a file gave."""
    if not all(type(part) is torch.Tensor and part.layout == torch.strided for part in parts):
        raise TypeError("the parts of a sparse tensor must be dense tensors")
    if type(coalesced) is not bool or any(one.dtype not in (torch.int32, torch.int64) for one in parts[:-1]):
        raise TypeError("a sparse tensor with a bad flag or type of index")
    if not all(part.numel() for part in parts):
        # torch wants all parts page-locked or none, and an empty tensor is never in the batch's memory.
        parts = [part.clone() for part in parts]
    return put_together(layout, shape, coalesced, parts)


def map_parts(change: Callable[[torch.Tensor], Any], tensor: torch.Tensor) -> torch.Tensor:
    """The tensor with its indices and its values changed, as by a copy to a device."""
    layout, shape, coalesced, parts = take_apart(tensor)
    changed = [change(part) for part in parts]
    if all(new is old for new, old in zip(changed, parts, strict=True)):
        return tensor
    return put_together(layout, shape, coalesced, changed, check=False)  # a check would wait for the GPU


def _check_compressed(
    layout: str, shape: list[int], compressed: torch.Tensor, plain: torch.Tensor, values: torch.Tensor
) -> None:
    """torch's check, except that a row's indices may be in any order, as those of `csr @ csr` are."""
    if LAYOUTS[layout] in (torch.sparse_bsr, torch.sparse_bsc) and 0 in values.shape[plain.ndim :][:2]:
        raise ValueError("its blocks have no size")  # torch accepts that, and later divides by it
    count = plain.shape[-1]
    # torch's check follows these offsets before it has checked them all.
    if compressed.numel() and not 0 <= compressed.min().item() <= compressed.max().item() <= count:
        raise ValueError(f"its compressed indices are not from 0 to {count}")

    def check(indices: torch.Tensor) -> None:
        torch.sparse_compressed_tensor(
            compressed, indices, values, shape, layout=LAYOUTS[layout], device="cpu", check_invariants=True
        )

    try:
        check(plain)
    except RuntimeError:
        if not plain.numel():
            raise
        ascending, places = plain.sort()
        rows = torch.searchsorted(compressed, places, right=True)
        check(ascending.gather(-1, rows.argsort(stable=True)))
