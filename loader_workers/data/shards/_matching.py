"""Which of a stream's earlier files and sources are which of today's."""

import os
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from functools import partial
from typing import NamedTuple

from loader_workers.data.shards._outline import FileList, Leaf


class _File(NamedTuple):
    url: str
    size: int
    head: str


def follow_moves(old: Sequence[Leaf], new: Sequence[Leaf]) -> list[Leaf]:
    """The old leaves, in which each file that has moved has its new URL."""
    moves = {file.url: other.url for file, other in _moves(old, new).items()}
    return [
        leaf._replace(files=leaf.files._replace(urls=[moves.get(url, url) for url in leaf.files.urls]))
        for leaf in old
    ]


def unproven_moves(old: Sequence[Leaf], new: Sequence[Leaf]) -> set[str]:
    """The new URLs that only a name and a size speak for, since no sampled file has moved the same way."""
    moves = _moves(old, new).items()
    proven = {_route(file, other) for file, other in moves if file.head and file.head == other.head}
    return {other.url for file, other in moves if _route(file, other) not in proven}


def matching_files(old: FileList, new: FileList) -> dict[int, int]:
    """The new index of each old file whose URL is still listed."""
    places = {url: at for at, url in enumerate(new.urls)}
    return {was: places[url] for was, url in enumerate(old.urls) if url in places}


def rewritten_files(old: FileList, new: FileList, places: dict[int, int]) -> list[int]:
    """The old files among `places` that have another size now, or other first bytes."""
    return [
        was
        for was, at in places.items()
        if old.sizes[was] != new.sizes[at] or _differ(old.heads.get(was, ""), new.heads.get(at, ""))
    ]


def likely_pairs(old: Sequence[Leaf], new: Sequence[Leaf]) -> list[tuple[int, int]]:
    """The indices of old and new leaves that share files or a name, the most alike first."""
    owners, likeness = defaultdict(list), []
    for was, leaf in enumerate(old):
        for url in leaf.files.urls:
            owners[url].append(was)
    for at, leaf in enumerate(new):
        shared = Counter(was for url in leaf.files.urls for was in owners.get(url, ()))
        for was, other in enumerate(old):
            is_same = other.path == leaf.path
            is_named = is_same and all(isinstance(name, str) for name in leaf.path)  # a position says little
            if shared[was] or is_same:
                likeness.append(
                    (was in shared, is_named, leaf.filters_like(other), is_same, shared[was], was, at)
                )
    return [(was, at) for *_, was, at in sorted(likeness, reverse=True)]


def matching_leaves(old: Sequence[Leaf], new: Sequence[Leaf]) -> dict[int, int]:
    """The old index of each new leaf that has one."""
    pairs: dict[int, int] = {}
    for was, at in likely_pairs(old, new):
        if at not in pairs and was not in pairs.values():
            pairs[at] = was
    return pairs


def _files_of(leaves: Sequence[Leaf]) -> dict[str, _File]:
    """The first leaf that lists a file describes it."""
    return {
        url: _File(url, size, leaf.files.heads.get(at, ""))
        for leaf in reversed(leaves)
        for at, (url, size) in enumerate(zip(leaf.files.urls, leaf.files.sizes, strict=True))
    }


def _moves(old: Sequence[Leaf], new: Sequence[Leaf]) -> dict[_File, _File]:
    """A file has moved if a new file has its size, and either its first bytes or the end of its path.

    Shards of other data may have the same names and sizes. The sampled files of their folder show that.
    """
    before, now = _files_of(old), _files_of(new)
    gone = [file for url, file in before.items() if url not in now]
    added = [file for url, file in now.items() if url not in before]
    if not gone or not added:
        return {}
    by_name: dict[_File, _File] = {}
    for depth in range(1, max(file.url.count("/") for file in gone) + 2):
        taken = set(by_name.values())
        left = (file for file in gone if file not in by_name), (file for file in added if file not in taken)
        by_name |= _unique_pairs(*left, partial(_tail, depth))
    replaced = {_folder(file) for file, other in by_name.items() if _differ(file.head, other.head)}
    moves = {file: other for file, other in by_name.items() if _folder(file) not in replaced}
    taken = set(moves.values())
    sampled = (
        (one for one in gone if one.head and one not in moves),
        (one for one in added if one not in taken),
    )
    return moves | _unique_pairs(*sampled, lambda file: (file.size, file.head))


def _unique_pairs(
    old: Iterable[_File], new: Iterable[_File], key: Callable[[_File], Hashable]
) -> dict[_File, _File]:
    groups: defaultdict[Hashable, tuple[list[_File], list[_File]]] = defaultdict(lambda: ([], []))
    for side, files in enumerate((old, new)):
        for file in files:
            groups[key(file)][side].append(file)
    return {ours[0]: theirs[0] for ours, theirs in groups.values() if len(ours) == len(theirs) == 1}


def _tail(depth: int, file: _File) -> Hashable:
    return file.size, *file.url.split("/")[-depth:]


def _route(file: _File, other: _File) -> tuple[str, str]:
    """The two URLs without the end that they share."""
    shared = len(os.path.commonprefix([file.url[::-1], other.url[::-1]]))  # noqa: RUF071
    return file.url[: len(file.url) - shared], other.url[: len(other.url) - shared]


def _folder(file: _File) -> str:
    return file.url.rpartition("/")[0]


def _differ(head: str, other: str) -> bool:
    return bool(head and other) and head != other
