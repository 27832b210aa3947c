"""torch's walker of nested values. FSDP uses it too, and libraries register their output classes with it."""

from torch.utils._pytree import tree_leaves, tree_map

__all__ = ["tree_leaves", "tree_map"]
