"""Which rank writes which tensors to which of a checkpoint's files. Nothing here copies or communicates."""

from collections.abc import Collection, Mapping
from typing import Any

from torch import Tensor, nn

from loader_workers.leaves import split_leaves
from trainer.model.weights import parameters_by_key
from trainer.ranks.group import Group
from trainer.ranks.shards import chunk, is_sharded, local, local_rows
from trainer.storage.checkpoint import BLOCK, BY_NAME, is_dense, shard_name
from trainer.storage.tensor_file import DTYPES, Shard, shard_file


class CheckpointLayout:
    """The default: rank 0 writes whole tensors, so every rank must help to gather sharded tensors."""

    def __init__(self, model: nn.Module, group: Group) -> None:
        self._model, self._group = model, group

    def files(self, parts: Mapping[str, Any], large: Collection[str]) -> dict[str, Any]:
        """The `Files` of a `TrainState`'s parts, apart from the options. Only rank 0 writes `BLOCK`."""
        named = {f"{name}.safetensors": parts[name] for name in _named_parts(parts)}
        return named | {BLOCK: {name: part for name, part in parts.items() if name not in BY_NAME}}

    def unsharded(self) -> "CheckpointLayout":
        return CheckpointLayout(self._model, self._group)

    def weights_file(self, weights: Mapping[str, Tensor]) -> dict[str, Any]:
        """This rank's shard file for some of the model's weights. Tied weights are stored once."""
        parameters = parameters_by_key(self._model)
        # Rank 0 writes the buffers, since a job's own step may leave different values on other ranks.
        shards = {name: self._shard(one, only_rank_0=name not in parameters) for name, one in weights.items()}
        tied: dict[Any, Shard] = {}
        return shard_file(
            {name: tied.setdefault(parameters.get(name, name), one) for name, one in shards.items() if one}
        )

    def _shard(self, tensor: Tensor, only_rank_0: bool) -> Shard | None:
        return Shard(tensor, 0, tensor.shape)


class ShardedLayout(CheckpointLayout):
    """Each rank writes rows that it holds. Ranks that hold the same rows divide them."""

    def files(self, parts: Mapping[str, Any], large: Collection[str]) -> dict[str, Any]:
        rest = {name: part for name, part in parts.items() if name not in BY_NAME}
        tensors = {name: parts[name] for name in _named_parts(parts)}
        for name in rest.keys() & large:
            rest[name], tensors[name] = split_leaves(rest[name], _has_rows)
        files = {
            shard_name(name, self._group.rank, self._group.size): (
                self.weights_file(named) if name == "model" else self._file(named)
            )
            for name, named in tensors.items()
        }
        return files | {BLOCK: rest}

    def _file(self, tensors: Mapping[str, Tensor]) -> dict[str, Any]:
        return shard_file({name: mine for name, one in tensors.items() if (mine := self._shard(one, False))})

    def _shard(self, tensor: Any, only_rank_0: bool) -> Shard | None:
        if is_sharded(tensor):
            mesh = tensor.device_mesh
            replica, replicas = (mesh.get_coordinate()[0], mesh.shape[0]) if mesh.ndim > 1 else (0, 1)
        elif only_rank_0 or not tensor.ndim:
            return None if self._group.rank else Shard(tensor, 0, tensor.shape)
        else:
            replica, replicas = self._group.rank, self._group.size
        held = local_rows(tensor)
        mine = chunk(held, replica, replicas)
        return Shard(
            local(tensor)[mine.start - held.start : mine.stop - held.start], mine.start, tensor.shape
        )


def _named_parts(parts: Mapping[str, Any]) -> list[str]:
    return [name for name in BY_NAME if parts[name] or name == "model"]


def _has_rows(leaf: Any) -> bool:
    return (is_sharded(leaf) or is_dense(leaf)) and leaf.ndim > 0 and leaf.dtype in DTYPES.values()
