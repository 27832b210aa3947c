"""Walks plain dicts, lists and tuples, without torch. For a batch, `nest.map_tensors` knows more classes."""

from collections.abc import Callable, Mapping
from typing import Any

from loader_workers.errors import StokerError


def map_leaves(change: Callable[[str, Any], Any], nest: Any, prefix: str = "") -> Any:
    """Copies dicts, lists and tuples, with `change(path, leaf)` for all else. A path is like `a/3/b`."""
    if isinstance(nest, Mapping):
        return {key: map_leaves(change, item, f"{prefix}{key}/") for key, item in nest.items()}
    if type(nest) in (list, tuple):
        return type(nest)(map_leaves(change, item, f"{prefix}{place}/") for place, item in enumerate(nest))
    return change(prefix[:-1], nest)


def split_leaves(nest: Any, wanted: Callable[[Any], bool]) -> tuple[Any, dict[str, Any]]:
    """The nest with None in place of some leaves, and those leaves by their paths."""
    leaves: dict[str, Any] = {}

    def take(path: str, leaf: Any) -> Any:
        if not wanted(leaf):
            return leaf
        if path in leaves:
            raise StokerError(f"a checkpoint cannot hold two tensors with the name {path}")
        leaves[path] = leaf
        return None

    return map_leaves(take, nest), leaves


def join_leaves(nest: Any, leaves: Mapping[str, Any]) -> Any:
    """The inverse of `split_leaves`."""
    return map_leaves(lambda path, leaf: leaves.get(path) if leaf is None else leaf, nest)
