"""torch's default collate, except that stacking waits until the batch's memory is known."""

from functools import cache
from operator import attrgetter, countOf
from typing import Any

import numpy as np
import torch
from torch.utils.data import TensorDataset
from torch.utils.data._utils.collate import collate, default_collate_fn_map

from loader_workers.protocol.nest import Rows, Stack


def default_collate(examples: Any) -> Any:
    if rule := _RULES.get(type(examples[0])):
        return rule(examples, collate_fn_map=None)
    return collate(examples, collate_fn_map={**default_collate_fn_map, **_RULES})


def has_torchs_rules() -> bool:
    """False if the program has registered its own rule for tensors or arrays, which ours would bypass."""
    return all(
        getattr(default_collate_fn_map[kind], "__module__", "") == collate.__module__ for kind in _RULES
    )


def is_plain_tensor_dataset(dataset: Any) -> bool:
    """Whether `pick_rows` gives what reading and collating its examples would."""
    return type(dataset) is TensorDataset and all(
        type(one) is torch.Tensor and one.is_cpu and one.layout == torch.strided and not one.requires_grad
        for one in dataset.tensors
    )


def pick_rows(dataset: TensorDataset, ids: list[int]) -> list[Rows]:
    picks = torch.from_numpy(np.array(ids, np.int64))
    return [Rows(tensor, picks) for tensor in dataset.tensors]


def _tensors(rows: Any, *, collate_fn_map: Any) -> Any:
    first = rows[0]
    if (
        type(first) is torch.Tensor
        and first.layout == torch.strided
        and _alike(rows)
        and not first.requires_grad
    ):
        return Stack(rows, first.dtype)
    return torch.stack(rows)  # promotes mixed types, lets a subclass decide, or says which shapes differ


def _arrays(rows: Any, *, collate_fn_map: Any) -> Any:
    first = rows[0]
    if first.ndim and first.dtype.kind in "biufc" and _alike(rows):
        return Stack(rows, _torch_dtype(first.dtype))
    return default_collate_fn_map[np.ndarray](rows, collate_fn_map=default_collate_fn_map)


@cache
def _torch_dtype(dtype: np.dtype) -> torch.dtype:
    return torch.from_numpy(np.empty(0, dtype)).dtype


def _alike(rows: Any) -> bool:
    shape, dtype = rows[0].shape, rows[0].dtype
    return countOf(map(_SHAPE, rows), shape) == countOf(map(_DTYPE, rows), dtype) == len(rows)


_SHAPE, _DTYPE = attrgetter("shape"), attrgetter("dtype")
_RULES: dict[Any, Any] = {torch.Tensor: _tensors, np.ndarray: _arrays}
