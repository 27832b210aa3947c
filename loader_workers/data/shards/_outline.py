"""A source as plain data: its files, sources and stages. A checkpoint holds it, so the files may vanish."""

import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import msgpack
import numpy as np

from loader_workers.data.shards._base import Partition
from loader_workers.data.shards._layout import PieceLayout
from loader_workers.data.shards._listing import File
from loader_workers.data.shards._mixing import Epoch, title_of
from loader_workers.data.shards._reader import Grain
from loader_workers.plan.identity import code_of, hash_of, same_code, settings_of
from loader_workers.plan.seeds import derive


class Step(NamedTuple):
    """One stage."""

    settings: str
    code: str = ""
    values: str = ""
    """Hashes of the function's code, and of the plain values that it holds."""

    @classmethod
    def of(cls, settings: str, function: Callable[..., Any]) -> "Step":
        return cls(settings, code_of(function), hash_of(ascii(settings_of(function)).encode()))

    def is_like(self, other: "Step") -> bool:
        is_same_function = self.values == other.values and same_code(self.code, other.code)
        return self.settings == other.settings and is_same_function

    @property
    def kind(self) -> str:
        return self.settings.partition(" ")[0]


class FileList(NamedTuple):
    urls: list[str]
    sizes: list[int]
    head: str
    """A hash of the start of the first file that is not empty, if it is known."""

    @property
    def first(self) -> int:
        return next((at for at, size in enumerate(self.sizes) if size), 0)


class FilesOutline(NamedTuple):
    """`Shards`, with the stages that follow it."""

    steps: list[Step]
    files: FileList
    is_compressed: list[bool]
    grain: Grain
    options: Mapping[str, Any]
    fingerprint: str

    @classmethod
    def of(
        cls, files: Sequence[File], grain: Grain, options: Mapping[str, Any], head: str, fingerprint: str
    ) -> "FilesOutline":
        urls = [f"{file.url} ({file.twin + 1})" if file.twin else file.url for file in files]
        listed = FileList(urls, [file.stat.size for file in files], head)
        return cls([], listed, [bool(file.compression) for file in files], grain, options, fingerprint)

    def layout(self) -> PieceLayout:
        sizes, is_compressed = np.array(self.files.sizes, np.int64), np.array(self.is_compressed)
        shuffle = bool(self.options["shuffle"])
        return PieceLayout(sizes, is_compressed, self.grain, self.options["window_bytes"], shuffle)

    def seeded(self, partition: Partition) -> Partition:
        seed = self.options["seed"]
        return partition if seed is None else partition._replace(seed=derive(partition.seed, seed))


class MixOutline(NamedTuple):
    """A mix, with the stages that follow it."""

    steps: list[Step]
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
    steps: list[Step]
    """All the stages that its rows go through."""
    files: FileList

    @property
    def title(self) -> str:
        return " of ".join(map(title_of, reversed(self.path)))


def leaves(outline: Outline, path: Path = ()) -> Iterator[Leaf]:
    if isinstance(outline, FilesOutline):
        yield Leaf(path, outline.steps, outline.files)
        return
    for name, source in zip(outline.names, outline.sources, strict=True):
        yield from leaves(source._replace(steps=source.steps + outline.steps), (*path, name))


def likely_pairs(old: Sequence[Leaf], new: Sequence[Leaf]) -> list[tuple[int, int]]:
    """The indices of old and new leaves that share files or a name, the most alike first."""
    likeness = []
    for at, leaf in enumerate(new):
        urls = set(leaf.files.urls)
        for was, other in enumerate(old):
            shared, is_same = len(urls.intersection(other.files.urls)), other.path == leaf.path
            is_named = is_same and all(isinstance(name, str) for name in leaf.path)  # a position says little
            if shared or is_same:
                likeness.append((bool(shared), is_named, other.steps == leaf.steps, is_same, shared, was, at))
    return [(was, at) for *_, was, at in sorted(likeness, reverse=True)]


def matching_leaves(old: Sequence[Leaf], new: Sequence[Leaf]) -> dict[int, int]:
    """The old index of each new leaf that has one."""
    pairs: dict[int, int] = {}
    for was, at in likely_pairs(old, new):
        if at not in pairs and was not in pairs.values():
            pairs[at] = was
    return pairs


def matching_files(old: FileList, new: FileList, same_source: bool) -> dict[int, int]:
    """The new index of each old file that is still listed, whatever its size now.

    If no URL has stayed, a source's files may have moved. They then match by their names and sizes.
    """
    places = {url: at for at, url in enumerate(new.urls)}
    if (found := {at: places[url] for at, url in enumerate(old.urls) if url in places}) or not same_source:
        return found
    sides = [[url.split("/") for url in side.urls] for side in (old, new)]
    for depth in range(1, max(map(len, sides[0] + sides[1])) + 1):
        ours, theirs = ({"/".join(parts[-depth:]): at for at, parts in enumerate(side)} for side in sides)
        if (len(ours), len(theirs)) == (len(old.urls), len(new.urls)):
            break
    pairs = ((at, theirs[name]) for name, at in ours.items() if name in theirs)
    found = {at: now for at, now in pairs if old.sizes[at] == new.sizes[now]}
    return {} if rewritten_files(old, new, found) else found


def rewritten_files(old: FileList, new: FileList, places: Mapping[int, int]) -> list[int]:
    """Of the old files that `matching_files` has found."""
    has_other_head = places.get(old.first) == new.first and old.head not in ("", new.head)
    return [
        at
        for at, now in places.items()
        if old.sizes[at] != new.sizes[now] or (has_other_head and at == old.first)
    ]


def pack(values: Any) -> bytes:
    """Lists of a million URLs or pieces shrink to a few percent."""
    return zlib.compress(msgpack.packb(values, default=_plain, unicode_errors="surrogatepass"), 1)


def unpack(data: bytes) -> Any:
    return msgpack.unpackb(zlib.decompress(data), strict_map_key=False, unicode_errors="surrogatepass")


def _plain(value: Any) -> Any:
    return value.tolist() if isinstance(value, np.generic | np.ndarray) else repr(value)


def unpack_outline(data: bytes) -> Outline:
    def outline(fields: list[Any]) -> Outline:
        steps = [Step(*step) for step in fields[0]]
        if len(fields) == len(MixOutline._fields):
            return MixOutline(steps, fields[1], list(map(outline, fields[2])), *fields[3:])
        return FilesOutline(steps, FileList(*fields[1]), fields[2], Grain(*fields[3]), *fields[4:])

    return outline(unpack(data))
