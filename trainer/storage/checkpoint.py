"""The checkpoint format: one folder of files and their checksums. docs/formats.md describes it."""

import errno
import hashlib
import json
import mmap
import os
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, cast

import numpy as np
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor

from loader_workers import StokerError
from loader_workers.protocol import nest

FORMAT = 1
MANIFEST, WEIGHTS, AVERAGE, TREE, BLOCK = (
    "manifest.json",
    "model.safetensors",
    "average.safetensors",
    "state.msgpack",
    "state.bin",
)
_CANNOT_SYNC = (errno.EINVAL, errno.ENOSYS, errno.ENOTSUP, errno.EBADF)
"""Some file systems sync only files. A rename that they lose costs the newest checkpoint, and no other."""


class Damaged(StokerError):
    """A checkpoint's files are missing, or do not match their checksums."""


@dataclass(frozen=True)
class Checkpoint:
    """A checkpoint whose files match their checksums."""

    path: Path
    manifest: dict[str, Any]

    @classmethod
    def open(cls, path: Path) -> "Checkpoint":
        manifest = read_manifest(path)
        for name, checksum in manifest["sha256"].items():
            if not (path / name).is_file():
                raise Damaged(f"the checkpoint {path} is damaged: {name} is missing")
            if _checksum(path / name) != checksum:
                raise Damaged(f"the checkpoint {path} is damaged: {name} does not match its checksum")
        return cls(path, manifest)

    @property
    def step(self) -> int:
        return self.manifest["step"]

    @property
    def options(self) -> dict[str, Any]:
        return self.manifest["options"]

    def weights(self, averaged: bool = False) -> dict[str, Tensor]:
        """The raw weights; or with `averaged`, their average if the run kept one."""
        weights = load_file(self.path / WEIGHTS)
        means = load_file(self.path / AVERAGE) if averaged and self.has_average else {}
        return weights | {name: mean.to(weights[name].dtype) for name, mean in means.items()}

    @property
    def best_step(self) -> int | None:
        """Where the run had its best validation score so far."""
        if "best_step" in self.manifest:
            return self.manifest["best_step"]
        with suppress(nest.Malformed):  # in release 080d4e2, beside state that may need the job's classes
            return (self.state()["judge"]["best"] or (None, None))[1]
        return None

    @property
    def has_average(self) -> bool:
        return AVERAGE in self.manifest["sha256"]

    def state(self) -> dict[str, Any]:
        """Every part of the `TrainState` but the options, the model and its average."""
        return nest.unpack((self.path / TREE).read_bytes(), self.block())

    def block(self) -> np.ndarray:
        """The memory of the tensors in `state`."""
        memory = nest.allocate((self.path / BLOCK).stat().st_size)
        with (self.path / BLOCK).open("rb") as file:
            file.readinto(memory.data)
        return memory


class StoredParts(Mapping[str, Any]):
    """A checkpoint's parts by name, each read when it is used. With `averaged`, `model` is the EMA."""

    def __init__(self, checkpoint: Checkpoint, averaged: bool) -> None:
        self._checkpoint, self._averaged = checkpoint, averaged

    def __getitem__(self, name: str) -> Any:
        if name == "options":
            return self._checkpoint.options
        if name == "model":
            return self._checkpoint.weights(self._averaged)
        if name == "average" and self._checkpoint.has_average:
            return load_file(self._checkpoint.path / AVERAGE)
        # Part by part, since `run.state` may need classes that `Job.setup` defines, or that `--init` lacks.
        try:
            return nest.unpack(self._trees[name], self._block)
        except nest.Malformed as error:
            raise nest.Malformed(
                f"cannot read the part {name!r} of {self._checkpoint.path}: {error}"
            ) from None

    def __contains__(self, name: object) -> bool:
        return name in self._separate or name in self._trees

    def __iter__(self) -> Iterator[str]:
        return iter([*self._separate, *self._trees])

    def __len__(self) -> int:
        return len(self._separate) + len(self._trees)

    @property
    def _separate(self) -> list[str]:
        return ["options", "model", "average"] if self._checkpoint.has_average else ["options", "model"]

    @cached_property
    def _trees(self) -> dict[str, bytes]:
        return nest.split((self._checkpoint.path / TREE).read_bytes())

    @cached_property
    def _block(self) -> np.ndarray:
        return self._checkpoint.block()


def read_manifest(path: Path) -> dict[str, Any]:
    try:
        manifest = json.loads((path / MANIFEST).read_bytes())
        if manifest["format"] > FORMAT:
            raise StokerError(
                f"the checkpoint {path} has format version {manifest['format']}, and this Stoker reads up to "
                f"version {FORMAT}; upgrade Stoker"
            )
        if manifest.pop("checksum") != _manifest_checksum(manifest):
            raise ValueError("it does not match its checksum")
    except (FileNotFoundError, ValueError, LookupError, TypeError, RecursionError) as error:
        cause = "it is missing" if isinstance(error, FileNotFoundError) else error
        raise Damaged(f"the checkpoint {path} is damaged: cannot read {MANIFEST}: {cause}") from None
    return manifest


class Snapshot:
    """A copy of a `TrainState` to write in the background. Its memory is reused, to save page faults."""

    def __init__(self) -> None:
        self._memory: dict[str, np.ndarray] = {}
        self._files: dict[str, tuple[bytes, np.ndarray]] = {}
        self._options: Any = {}

    @staticmethod
    def sizes(parts: Mapping[str, Any]) -> dict[str, int]:
        """The bytes that `take` would need. Raises if a part cannot be saved."""
        return {name: nest.Packed(content).size for name, content in _by_file(parts).items()}

    def reserve(self, sizes: Mapping[str, int]) -> None:
        """Fault in the pages now, so that the first `take` is as quick as the rest."""
        for name, size in sizes.items():
            self._buffer(name, size)[:: mmap.PAGESIZE] = 0

    def take(self, parts: Mapping[str, Any]) -> None:
        self._files, self._options = {}, parts["options"]
        for name, content in _by_file(parts).items():
            packed = nest.Packed(content)
            memory = self._buffer(name, packed.size)
            packed.write(memory)
            self._files[name] = packed.tree, memory

    def write(self, path: Path, metadata: Mapping[str, Any]) -> None:
        """Fill a new folder and fsync it. `metadata` goes into the manifest."""
        path.mkdir()
        for name, (tree, memory) in self._files.items():
            if name == BLOCK:
                (path / TREE).write_bytes(tree)
                (path / BLOCK).write_bytes(memory.data)
            else:
                write_weights(nest.unpack(tree, memory), path / name)
        checksums = {file.name: _checksum(file) for file in sorted(path.iterdir())}
        manifest = {"format": FORMAT, **metadata, "options": self._options, "sha256": checksums}
        (path / MANIFEST).write_text(
            json.dumps({**manifest, "checksum": _manifest_checksum(manifest)}, indent=1) + "\n"
        )
        for file in (*path.iterdir(), path):
            sync(file)

    def _buffer(self, name: str, size: int) -> np.ndarray:
        if name not in self._memory or len(self._memory[name]) < size:
            self._memory[name] = nest.allocate(size + size // 16)
        return self._memory[name][:size]


def _by_file(parts: Mapping[str, Any]) -> dict[str, Any]:
    """The inverse of `StoredParts`, apart from the options, which go into the manifest."""
    rest = {name: part for name, part in parts.items() if name not in ("options", "model", "average")}
    return {WEIGHTS: parts["model"], **({AVERAGE: parts["average"]} if parts["average"] else {}), BLOCK: rest}


def write_weights(weights: dict[str, Tensor], path: Path) -> None:
    try:
        save_file(weights, path, metadata={"format": "pt"})
    except SafetensorError as error:
        raise OSError(str(error)) from None
    with suppress(OSError):  # on SMB and in buckets, the mount decides
        path.chmod(path.parent.stat().st_mode & 0o666)  # safetensors leaves it readable by its owner only


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if not (path.is_dir() and error.errno in _CANNOT_SYNC):
            raise
    finally:
        os.close(descriptor)


def _checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(cast(Any, file), "sha256").hexdigest()


def _manifest_checksum(manifest: Mapping[str, Any]) -> str:
    return hashlib.sha256(json.dumps(manifest, sort_keys=True).encode()).hexdigest()
