"""Runs a stream's `measure` over all its examples, in chunks that the loaders work on side by side."""

import logging
import sys
import time
from collections import Counter, deque
from collections.abc import Collection, Iterator
from typing import Any, NamedTuple

import numpy as np
from tqdm import tqdm

from loader_workers import StokerError
from loader_workers.client.feed import Feed
from loader_workers.fleet.peers import Request
from loader_workers.plan.seeds import derive
from loader_workers.protocol.messages import Permit
from trainer.ranks.group import Group

log = logging.getLogger("stoker")

_CHUNK = 128
"""Examples in a permit: enough to outweigh its round trip, and few enough to end within the stall timeout."""
_CHUNKS_PER_LOADER = 3
_NAMED = 20
_LOG_SECONDS = 30.0


class Measured(NamedTuple):
    lengths: np.ndarray
    totals: dict[str, int]
    bad: int
    listing: str
    """Names the first bad examples."""


def measure(feed: Feed, permit: Permit, size: int, may_skip: int, group: Group | None) -> Measured:
    """With a `group` this is a collective, and the ranks share the chunks. `permit` lacks only its ids."""
    lengths, totals = np.empty(size, np.uint32), Counter[str]()
    problems: list[str] = []
    done = bad = 0
    with _Progress(permit.stream, size, shown=not group or group.rank == 0) as progress:
        for chunk in _chunks(feed, permit, size, group):
            lengths[done : done + len(chunk["lengths"])] = chunk["lengths"]
            done += len(chunk["lengths"])
            totals.update(chunk["totals"])
            bad += len(chunk["problems"])
            problems += chunk["problems"][: _NAMED - len(problems)]
            progress.advance(len(chunk["lengths"]))
            if bad > max(may_skip, _NAMED) and 2 * bad > done:  # the rest of such data would tell no more
                break
    among = f"the first {done:,}" if done < size else f"the {size:,}"
    head = f"{bad:,} of {among} examples of {permit.stream} {'is' if bad == 1 else 'are'} bad:"
    listing = "\n  ".join([head, *problems, *[f"and {bad - len(problems):,} more"] * (bad > len(problems))])
    if done < size or bad == size:
        raise StokerError(listing)
    return Measured(lengths.astype(np.min_scalar_type(lengths.max())), dict(totals), bad, listing)


def report_bad_examples(streams: Collection[Measured], may_skip: int) -> None:
    """Raises if they are too many. The streams share the limit."""
    bad, listing = sum(one.bad for one in streams), "\n".join(one.listing for one in streams if one.bad)
    if bad > may_skip:
        raise StokerError(f"{listing}\nCorrect the data, or give --loaders.skip_examples {bad} or more")
    if bad:
        log.info(listing)


def _chunks(feed: Feed, permit: Permit, size: int, group: Group | None) -> Iterator[dict[str, Any]]:
    """Every chunk's result, in order. The loaders work ahead while the ranks exchange results."""
    rank, ranks = (group.rank, group.size) if group else (0, 1)
    starts = iter(range(rank * _CHUNK, size, ranks * _CHUNK))
    requests: deque[Request] = deque()
    for _ in range(0, size, ranks * _CHUNK):
        room = _CHUNKS_PER_LOADER * max(1, -(-feed.loaders // ranks)) - len(requests)
        for _, start in zip(range(room), starts, strict=False):
            ids = np.arange(start, min(start + _CHUNK, size), dtype="<i8")
            requests.append(
                feed.release(permit._replace(ids=ids.tobytes(), seed=derive(permit.seed, "chunk", start)))
            )
        feed.check()  # tells the watchdog of the progress, which a short wait does not
        result = None
        if requests:
            feed.wait(request := requests.popleft())
            result = feed.unpack(request)
        yield from filter(None, group.all_gather(result) if group else [result])


class _Progress:
    """A bar on a terminal, and elsewhere a line now and then."""

    def __init__(self, stream: str, size: int, shown: bool) -> None:
        self._stream, self._size, self._done = stream, size, 0
        self._has_bar, self._next_line = shown and sys.stderr.isatty(), time.monotonic() + _LOG_SECONDS

    def __enter__(self) -> "_Progress":
        if self._has_bar:
            self._bar = tqdm(total=self._size, desc=f"checking {self._stream}", unit="example", leave=False)
        return self

    def __exit__(self, *_: object) -> None:
        if self._has_bar:
            self._bar.close()

    def advance(self, count: int) -> None:
        self._done += count
        if self._has_bar:
            self._bar.update(count)
        elif time.monotonic() > self._next_line:
            self._next_line = time.monotonic() + _LOG_SECONDS
            log.info(f"checked {self._done:,} of {self._size:,} examples of {self._stream}")
