"""Turns an example into a record and back. A record is a nest's block, its tree, and the tree's length."""

from typing import Any

import numpy as np

from loader_workers.protocol import nest

_LENGTH_BYTES = 8


def encode(example: Any) -> np.ndarray:
    packed = nest.Packed(example, strict=True, keeps_order=True)
    tail = packed.tree + len(packed.tree).to_bytes(_LENGTH_BYTES, "little")
    packed.write(record := nest.allocate(packed.size + len(tail)))
    record.data[packed.size :] = tail
    return record


def decode(record: np.ndarray) -> Any:
    """The example's tensors and arrays are views of the record."""
    data = record.data
    length = int.from_bytes(data[-_LENGTH_BYTES:], "little")
    return nest.unpack(bytes(data[-_LENGTH_BYTES - length : -_LENGTH_BYTES]), record)
