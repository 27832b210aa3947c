"""Takes a sparse tensor apart into dense ones, and puts it together again without copying them."""

from collections.abc import Sequence

import torch

_BY_ROWS, _BY_COLUMNS = (torch.sparse_csr, torch.sparse_bsr), (torch.sparse_csc, torch.sparse_bsc)
LAYOUTS = {
    str(layout).removeprefix("torch."): layout for layout in (torch.sparse_coo, *_BY_ROWS, *_BY_COLUMNS)
}


def take_apart(tensor: torch.Tensor) -> tuple[str, list[int], bool, list[torch.Tensor]]:
    """Its layout's name, its shape, whether it is coalesced, and its indices and values."""
    tensor, coalesced = tensor.detach(), False
    if tensor.layout == torch.sparse_coo:
        parts, coalesced = [tensor._indices(), tensor._values()], tensor.is_coalesced()
    elif tensor.layout in _BY_ROWS:
        parts = [tensor.crow_indices(), tensor.col_indices(), tensor.values()]
    else:
        parts = [tensor.ccol_indices(), tensor.row_indices(), tensor.values()]
    return str(tensor.layout).removeprefix("torch."), list(tensor.shape), coalesced, parts


def put_together(
    layout: str, shape: Sequence[int], coalesced: bool, parts: Sequence[torch.Tensor], check: bool = True
) -> torch.Tensor:
    """Without `check`, an index that is out of range would make torch read or write beyond the tensor."""
    if LAYOUTS[layout] == torch.sparse_coo:
        indices, values = parts
        return torch.sparse_coo_tensor(
            indices, values, shape, device=values.device, is_coalesced=coalesced, check_invariants=check
        )
    compressed, plain, values = parts
    return torch.sparse_compressed_tensor(
        compressed, plain, values, shape, layout=LAYOUTS[layout], device=values.device, check_invariants=check
    )
