"""From globs, brace patterns, folders and URLs to a list of files with their sizes."""

import glob
import math
import os
import threading
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any, NamedTuple, TypeVar

from loader_workers.credentials import without_credentials
from loader_workers.data.shards._listing import folders
from loader_workers.data.shards._listing.braces import expand_braces
from loader_workers.data.shards._listing.folders import format_and_compression
from loader_workers.errors import StokerError
from loader_workers.server.throwaway import ForkLost, in_a_fork
from loader_workers.store.base import Stat, Store
from loader_workers.store.disk import Disk
from loader_workers.store.opening import open_for_ranges
from loader_workers.store.urls import PROTOCOL, is_chained, local_path, origin_of

_THREADS = 16
_NAMES_AT_ONCE = 1024  # a pool keeps a future for each name that it is given
_Result = TypeVar("_Result")


class File(NamedTuple):
    store: Store
    path: str
    """Only for requests to the store, since the path may hold credentials."""
    stat: Stat
    url: str
    """The full URL, without credentials."""
    name: str
    """The path below the folder that all the files share, which stays the same if they are moved."""
    format: str
    compression: str
    twin: int = 0
    """How many earlier files have this `url`. Files whose URLs differ only in the query share a `url`."""

    def __repr__(self) -> str:
        return self.url


def list_files(patterns: Sequence[str], options: Mapping[str, Any]) -> list[File]:
    """The files, in the order of the patterns, and sorted by name within each pattern."""
    files = find_files(patterns, options, folders.shards_in, format_and_compression)
    for file in files:
        if file.format != files[0].format:
            raise StokerError(
                f"{files[0].url} is {files[0].format} but {file.url} is {file.format}; "
                "name shards of one format, as with a glob that ends in their suffix"
            )
    return files


def find_files(
    patterns: Sequence[str],
    options: Mapping[str, Any],
    in_folder: folders.InFolder,
    kind_of: Callable[[str], tuple[str, str]],
) -> list[File]:
    """As `list_files`, for any formats. `kind_of` gives the format and the compression that a URL shows."""
    if "" in patterns:  # it would stand for the working directory
        raise StokerError("the name of the shards is empty; give a file, a folder, a glob or a URL")
    urls = expand_braces(patterns)
    for url in urls:
        _refuse_mistaken_name(url)
    origins = [origin_of(url) for url in urls]
    stores = {origin: open_for_ranges(origin, options) for origin in set(origins)}
    places = [(stores[origin], stores[origin].path(url)) for origin, url in zip(origins, urls, strict=True)]
    found = at_start(stores.values(), partial(_find_all, places, in_folder))
    return _describe([(stores[origin], path, stat) for origin, path, stat in found], kind_of)


def at_start(stores: Iterable[Store], work: Callable[[], _Result]) -> _Result:
    """Run `work`, in a short-lived child if a store's library would break in loaders forked later."""
    if not (apart := [store for store in stores if store.starts_in_a_child]):
        return work()

    def prepare_and_work(_: object) -> _Result:
        for store in apart:
            store.prepare_child()
        return work()

    try:
        return in_a_fork(prepare_and_work, lambda: None, hang_seconds=math.inf)
    except ForkLost:
        raise StokerError(f"the process that opens {apart[0].show(apart[0].origin)} died") from None


def _refuse_mistaken_name(url: str) -> None:
    def exists(name: str) -> bool:
        return os.path.exists(path := Disk().path(name)) or bool(glob.glob(path))

    if url.startswith("pipe:") and not os.path.exists(url):
        raise StokerError(
            "WebDataset's 'pipe:' commands are not run; give the path or URL itself, "
            "such as 's3://bucket/train-{000..127}.tar'"
        )
    as_list = "to read several files or patterns, give a list of them"
    if is_chained(url):
        raise StokerError(
            f"chained URLs (with '::') cannot be read; for a disk cache, pass cache=FOLDER; {as_list}"
        )
    if origin_of(url):
        return
    if (slip := PROTOCOL.search(path := local_path(url))) and not exists(path[: slip.end()]):
        raise StokerError(  # the rest of the name is not shown, since it may hold a password
            f"the name of the shards has '{slip[0]}' in it, but is no URL and no local path; give a URL "
            f"as a string that starts with '{slip[1]}://', since a Path drops one of the slashes"
        )
    if "::" in url and not exists(url):
        raise StokerError(f"{without_credentials(url)}: '::' does not join names; {as_list}")


def _find_all(places: list[tuple[Store, str]], in_folder: folders.InFolder) -> list[tuple[str, str, Stat]]:
    """Each file's origin, path and `Stat`."""
    named = defaultdict(list)
    for store, path in places:
        if not store.is_pattern(path):
            named[store].append(path)
    known = {store: store.retry(partial(store.stat_many, paths), paths[0]) for store, paths in named.items()}
    closed = threading.Event()

    def find(place: tuple[Store, str]) -> list[tuple[str, str, Stat]]:
        store, path = place
        stat = known.get(store, {}).get(path)
        search = partial(folders.find, store, path, closed, in_folder)
        found = {path: stat} if stat else store.retry(search, path, closed=closed)
        return [(store.origin, one, found[one]) for one in sorted(found)]

    if not any(store.origin for store, _ in places):
        return [one for place in places for one in find(place)]
    groups = (places[start : start + _NAMES_AT_ONCE] for start in range(0, len(places), _NAMES_AT_ONCE))
    with ThreadPoolExecutor(_THREADS) as pool:
        try:
            return [one for group in groups for found in pool.map(find, group) for one in found]
        finally:
            closed.set()  # or an error or Ctrl-C would wait for the threads that a store has told to pause


def _describe(found: list[tuple[Store, str, Stat]], kind_of: Callable[[str], tuple[str, str]]) -> list[File]:
    if not found:
        raise StokerError("the list of shards is empty")
    urls = [store.show(path) for store, path, _ in found]
    shared = os.path.commonprefix(urls).rfind("/") + 1  # noqa: RUF071 (commonpath would spoil "s3://")
    files, earlier = [], Counter[str]()
    for one, url in zip(found, urls, strict=True):
        files.append(File(*one, url, url[shared:], *kind_of(url), earlier[url]))
        earlier[url] += 1
    counts = Counter((file.store, file.path) for file in files)
    for file in files:
        if counts[file.store, file.path] > 1:
            raise StokerError(f"{file.url} is named twice, so its rows would come twice an epoch")
        if not file.stat.size and (file.compression or file.format != "JSONL"):
            raise StokerError(f"{file.url} has no bytes, so it was cut short; write or fetch it again")
    return files
