from collections import namedtuple

from trainer.compat.pytree import tree_leaves, tree_map

Pair = namedtuple("Pair", "first second")


def test_containers_are_walked_and_keep_their_types():
    nest = {"a": [1, (2, None)], "b": Pair(3, "text")}
    assert tree_leaves(nest) == [1, 2, None, 3, "text"]
    copy = tree_map(lambda leaf: leaf, nest)
    assert copy == nest and copy["a"] is not nest["a"] and type(copy["b"]) is Pair
