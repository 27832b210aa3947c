"""The safetensors files of large checkpoints. Each has some rows of each tensor, and an index of them."""

import json
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor

from trainer.storage.tensor_file import METADATA, StoredRows, StoredTensor, read_file


class Shard(NamedTuple):
    rows: Tensor
    first_row: int
    whole_shape: tuple[int, ...]


def shard_file(shards: Mapping[str, Shard]) -> dict[str, Any]:
    """The content of a `TensorFile`. A shard that is given under several names is stored once."""
    keys: dict[int, str] = {}
    index = {
        name: {"key": keys.setdefault(id(one), name), "first_row": one.first_row, "shape": one.whole_shape}
        for name, one in shards.items()
    }
    return {METADATA: {"index": json.dumps(index)}, **{key: shards[key].rows for key in keys.values()}}


def read_shard_files(paths: Iterable[Path]) -> dict[str, StoredTensor]:
    tensors: dict[str, StoredTensor] = {}
    for path in paths:
        stored, metadata = read_file(path)
        for name, entry in json.loads(metadata["index"]).items():
            shard, first = stored[entry["key"]], entry["first_row"]
            ((_, offset, rows),) = shard.pieces
            tensor = tensors.setdefault(name, StoredTensor(shard.dtype, entry["shape"], []))
            tensor.pieces.append(StoredRows(path, offset, range(first, first + len(rows))))
    return tensors


def missing_rows(tensors: Mapping[str, StoredTensor]) -> list[str]:
    """The names of the tensors that lack some of their rows."""
    return [
        name
        for name, one in tensors.items()
        if sum(len(piece.rows) for piece in one.pieces) != (one.shape[0] if one.shape else 1)
    ]
