"""The checkpoint format: one folder of files and their checksums. docs/reference/formats.md describes it."""

import hashlib
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from loader_workers import StokerError
from loader_workers.leaves import join_leaves, split_leaves
from loader_workers.protocol import nest
from trainer import migrations
from trainer.storage.catalogue import Saved
from trainer.storage.files import checksums
from trainer.storage.manifest import FROZEN, Damaged, read_manifest, run_of
from trainer.storage.tensor_file import StoredTensor, missing_rows, read_file, read_shard_files

WEIGHTS, TREE, BLOCK = "model.safetensors", "state.msgpack", "state.bin"
BY_NAME = ("model", "average")
"""The parts that are tensors by name, and have safetensors files in any layout."""


def shard_name(part: str, rank: int, ranks: int) -> str:
    return f"{part}-{rank:05d}-of-{ranks:05d}.safetensors"


def run_folder_of(checkpoint: Path) -> Path | None:
    """None for a checkpoint that has been set aside, or copied out of its run."""
    return checkpoint.parent.parent if checkpoint.parent.name == "checkpoints" else None


@dataclass(frozen=True)
class Checkpoint:
    path: Path
    manifest: dict[str, Any]
    """Exactly as it is stored, since checksums and mirrors compare it."""

    @classmethod
    def open(cls, path: Path) -> "Checkpoint":
        """Raises `Damaged` unless the checkpoint's files match their checksums."""
        checkpoint = cls(path, read_manifest(path))
        wanted = {path / name: checksum for name, checksum in checkpoint.manifest["sha256"].items()}
        wanted |= {file: file.stem for file in checkpoint.frozen_files}
        names = {file: file.name if file.parent == path else f"{FROZEN}/{file.name}" for file in wanted}
        for file, name in names.items():
            if not file.is_file():
                advice = f"; a checkpoint needs its run's folder checkpoints/{FROZEN} beside it or inside it"
                raise Damaged(
                    f"the checkpoint {path} is damaged: {name} is missing{advice * (file.parent != path)}"
                )
        for file, checksum in zip(wanted, checksums(wanted), strict=True):
            if checksum != wanted[file]:
                raise Damaged(f"the checkpoint {path} is damaged: {names[file]} does not match its checksum")
        return checkpoint

    @contextmanager
    def reading(self) -> Iterator[None]:
        """Around reading tensors. Meanwhile the run may prune this checkpoint, or save its step again."""
        try:
            yield
        except FileNotFoundError:
            self._check_unchanged()
            raise
        self._check_unchanged()

    def _check_unchanged(self) -> None:
        if not Saved(self.path.name, self.manifest).is_in(self.path.parent):
            raise StokerError(
                f"the checkpoint {self.path} was deleted or replaced while it was read; try again"
            )

    @cached_property
    def metadata(self) -> dict[str, Any]:
        """The manifest in today's form."""
        return migrations.manifest(self.manifest, run_of(self.manifest))

    @property
    def step(self) -> int:
        return self.manifest["step"]

    @property
    def options(self) -> dict[str, Any]:
        return self.manifest["options"]

    @property
    def best_step(self) -> int | None:
        """The step with the run's best validation score so far."""
        return migrations.best_step(self.manifest, StoredParts(self))

    @property
    def has_average(self) -> bool:
        return bool(self._files_of("average"))

    @property
    def weights_checksum(self) -> str:
        parts = [*map(self.manifest["sha256"].get, self._files_of("model")), *self.manifest.get(FROZEN, ())]
        return parts[0] if len(parts) == 1 else hashlib.sha256("".join(parts).encode()).hexdigest()

    @property
    def frozen_files(self) -> list[Path]:
        """Each file is named for its checksum. A checkpoint that was set aside lies one folder deeper."""
        path, files = self.path.resolve(), []
        for checksum in self.manifest.get(FROZEN, ()):
            places = [one / FROZEN / f"{checksum}.safetensors" for one in (path, *path.parents[:2])]
            files.append(next(filter(Path.is_file, places), places[0]))
        return files

    def frozen_weights(self) -> dict[str, StoredTensor]:
        """The weights that the checkpoint takes from `frozen_files`."""
        own = self.tensors("model") if self.frozen_files else {}
        return {name: one for name, one in read_shard_files(self.frozen_files).items() if name not in own}

    def stored_weights(self, averaged: bool = False) -> dict[str, StoredTensor]:
        """The raw weights; or with `averaged`, their EMA in its own dtype, if the run kept an EMA."""
        return self.frozen_weights() | self.tensors("model") | (self.tensors("average") if averaged else {})

    def weights(self) -> dict[str, Tensor]:
        return {name: one[...] for name, one in self.stored_weights().items()}

    def tensors(self, part: str) -> dict[str, StoredTensor]:
        """A part's tensors from the safetensors files in this folder."""
        names = self._files_of(part)
        if names == [f"{part}.safetensors"]:
            return read_file(self.path / names[0])[0]
        tensors = read_shard_files(self.path / name for name in names)
        if missing := missing_rows(tensors):
            raise Damaged(f"the checkpoint {self.path} is damaged: it lacks rows of {missing[0]}")
        return tensors

    def state(self) -> dict[str, Any]:
        """Every part of the `TrainState` but the options, the model and its average, without any shards."""
        parts = StoredParts(self)
        return {name: parts[name] for name in parts if name not in ("options", *BY_NAME)}

    def block(self) -> np.ndarray:
        """The memory of the tensors in `state`. It is mapped, so only what is used is read."""
        path = self.path / BLOCK
        return np.memmap(path, mode="c").view(np.ndarray) if path.stat().st_size else nest.allocate(0)

    def _files_of(self, part: str) -> list[str]:
        pattern = re.compile(rf"{re.escape(part)}(-\d+-of-\d+)?\.safetensors")
        return sorted(filter(pattern.fullmatch, self.manifest["sha256"]))


class StoredParts(Mapping[str, Any]):
    """A checkpoint's parts by name, each read when it is used. With `averaged`, `model` is the EMA."""

    def __init__(self, checkpoint: Checkpoint, averaged: bool = False) -> None:
        self._checkpoint, self._averaged = checkpoint, averaged

    def __getitem__(self, name: str) -> Any:
        return self._readers[name]()

    def large(self, name: str) -> Any:
        """A large part, with `StoredTensor`s in place of its tensors."""
        if name in BY_NAME:
            return self[name]
        rest, views = split_leaves(self[name], lambda leaf: is_dense(leaf) and leaf.numel() > 1)
        path, start = self._checkpoint.path / BLOCK, self._block.ctypes.data
        in_block = {
            key: StoredTensor.whole(one.dtype, one.shape, path, one.data_ptr() - start)
            for key, one in views.items()
        }
        # A copy, or the run would keep the file mapped after it has been pruned.
        return join_leaves(nest.loads(nest.dumps(rest)), in_block | self._checkpoint.tensors(name))

    def __contains__(self, name: object) -> bool:
        return name in self._readers

    def __iter__(self) -> Iterator[str]:
        return iter(self._readers)

    def __len__(self) -> int:
        return len(self._readers)

    @cached_property
    def _readers(self) -> dict[str, Callable[[], Any]]:
        """Part by part, since `run.state` may need classes that `Job.setup` defines, or `--init` lacks."""
        checkpoint = self._checkpoint
        trees = nest.split((checkpoint.path / TREE).read_bytes())
        readers = migrations.parts({name: partial(self._unpack, name, tree) for name, tree in trees.items()})
        readers["options"] = lambda: checkpoint.options
        readers["model"] = partial(checkpoint.stored_weights, self._averaged)
        if checkpoint.has_average:
            readers["average"] = partial(checkpoint.tensors, "average")
        return readers

    def _unpack(self, name: str, tree: bytes) -> Any:
        try:
            return nest.unpack(tree, self._block)
        except nest.Malformed as error:
            raise nest.Malformed(
                f"cannot read the part {name!r} of {self._checkpoint.path}: {error}"
            ) from None

    @cached_property
    def _block(self) -> np.ndarray:
        return self._checkpoint.block()


def is_dense(leaf: Any) -> bool:
    """Whether a leaf is a tensor that its dtype, shape and values describe in full."""
    return type(leaf) in (Tensor, torch.nn.Parameter) and leaf.layout == torch.strided
