"""A source as plain data: its files, sources and stages. A checkpoint holds it, so the files may vanish."""

import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import msgpack
import numpy as np

from loader_workers.data.shards._base import Partition
from loader_workers.data.shards._layout import PieceLayout
from loader_workers.data.shards._mixing import Epoch, title_of
from loader_workers.data.shards._reader import Grain
from loader_workers.plan.identity import code_of, hash_of, same_code, settings_of
from loader_workers.plan.seeds import derive


class StageOutline(NamedTuple):
    kind: str
    """The name of the method that made the stage."""
    arguments: list[Any]
    code: str = ""
    values: str = ""
    """Hashes of the stage's function: of its code, and of the plain values that it holds."""

    def calling(self, function: Callable[..., Any]) -> "StageOutline":
        code = code_of(function)
        name = "" if code else getattr(function, "__name__", "unnamed")  # all that tells two built-ins apart
        return self._replace(code=code, values=hash_of(ascii([name, settings_of(function)]).encode()))

    def is_like(self, other: "StageOutline") -> bool:
        is_same_function = self.values == other.values and same_code(self.code, other.code)
        return self[:2] == other[:2] and is_same_function


class FileList(NamedTuple):
    urls: list[str]
    sizes: list[int]
    heads: Mapping[int, str]
    """For a sample of the files, by index: a hash of the file's first bytes."""

    def only(self, files: Sequence[int]) -> "FileList":
        heads = {at: self.heads[file] for at, file in enumerate(files) if file in self.heads}
        return FileList([self.urls[file] for file in files], [self.sizes[file] for file in files], heads)


class FilesOutline(NamedTuple):
    """`Shards`, with the stages that follow it."""

    stages: list[StageOutline]
    files: FileList
    is_compressed: list[bool]
    grain: Grain
    options: Mapping[str, Any]
    fingerprint: str

    def layout(self) -> PieceLayout:
        sizes, is_compressed = np.array(self.files.sizes, np.int64), np.array(self.is_compressed)
        shuffle = bool(self.options["shuffle"])
        return PieceLayout(sizes, is_compressed, self.grain, self.options["window_bytes"], shuffle)

    def seeded(self, partition: Partition) -> Partition:
        seed = self.options["seed"]
        return partition if seed is None else partition._replace(seed=derive(partition.seed, seed))


class MixOutline(NamedTuple):
    """A mix, with the stages that follow it."""

    stages: list[StageOutline]
    names: list[str | int]
    sources: list["Outline"]
    weights: list[float]
    epoch: Epoch


Outline = FilesOutline | MixOutline
Path = tuple[str | int, ...]
"""The names of the sources that lead to a `Shards`, through mixes within mixes."""


class Leaf(NamedTuple):
    """One `Shards` of a stream."""

    path: Path
    stages: list[StageOutline]
    """All the stages that its rows go through."""
    files: FileList

    @property
    def title(self) -> str:
        return " of ".join(map(title_of, reversed(self.path)))

    def stages_of(self, kind: str) -> list[StageOutline]:
        return [stage for stage in self.stages if stage.kind == kind]

    def filters_like(self, other: "Leaf") -> bool:
        ours, theirs = self.stages_of("filter"), other.stages_of("filter")
        return len(ours) == len(theirs) and all(map(StageOutline.is_like, ours, theirs))


def leaves(outline: Outline, path: Path = ()) -> Iterator[Leaf]:
    if isinstance(outline, FilesOutline):
        yield Leaf(path, outline.stages, outline.files)
        return
    for name, source in zip(outline.names, outline.sources, strict=True):
        yield from leaves(source._replace(stages=source.stages + outline.stages), (*path, name))


def dumps(values: Any) -> bytes:
    """As msgpack in zlib, in which lists of a million URLs or pieces shrink to a few percent."""
    return zlib.compress(msgpack.packb(values, default=_plain, unicode_errors="surrogatepass"), 1)


def loads(data: bytes) -> Any:
    return msgpack.unpackb(zlib.decompress(data), strict_map_key=False, unicode_errors="surrogatepass")


def dump_outline(outline: Outline) -> bytes:
    def by_name(one: Outline) -> dict[str, Any]:
        inner = {"sources": list(map(by_name, one.sources))} if isinstance(one, MixOutline) else {}
        return one._asdict() | inner

    return dumps(by_name(outline))


def load_outline(data: bytes) -> Outline:
    def outline(fields: dict[str, Any]) -> Outline:
        fields["stages"] = [StageOutline(*stage) for stage in fields["stages"]]
        if "sources" in fields:
            fields["sources"] = list(map(outline, fields["sources"]))
            return MixOutline(**fields)
        fields["files"], fields["grain"] = FileList(*fields["files"]), Grain(*fields["grain"])
        return FilesOutline(**fields)

    return outline(loads(data))


def _plain(value: Any) -> Any:
    return value.tolist() if isinstance(value, np.generic | np.ndarray) else repr(value)
