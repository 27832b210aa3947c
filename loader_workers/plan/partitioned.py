"""The plan of a stream with no length: which batches of which partitions make a step.

A partition is a sequence of batches whose end shows only when it is read. An epoch goes in rounds: batch 0
of each partition, then batch 1 of each that has one, and so on. Nothing here depends on ranks or loaders.
"""

import math
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from itertools import repeat
from typing import Any, NamedTuple

KIND = "partitioned/1"
"""Stored in permits and checkpoints. Any change to the batches' order or seeds needs a new one."""
ORDER = 2
"""The version of the order of `Shards` and `mix` in new runs. A stored position keeps its own version."""
MAX_PARTITIONS = 1 << 14
EPOCH_MARK = " of epoch "
"""Comes before the epoch, at the end of the name of a skipped row that is known only by its place."""
_BUSY_LOADERS = 8


class Layout(NamedTuple):
    """How a stream is cut, and what its source can do. It is settled at a run's first start."""

    partitions: int
    split: str
    """`source` if the source splits itself among workers, or else `stride`."""
    repeats: bool = True
    """Whether the source gave the same rows when it was read twice."""
    jumps: bool = False
    """Whether its `state_dict` led back to the same rows."""
    keeps_rows: bool = True
    """Whether a Hugging Face stream is shown neither a worker nor an epoch, where those change its rows."""
    order: int = ORDER


def default_partitions(per_step: int, shards: int, split: str | None = None) -> int:
    """A multiple of `per_step` keeps each partition on one rank. `shards` is 0 if the source declares none.

    Such a source may be right only as a whole, so it is not cut up unless the user has said how.
    """
    if not shards and not split:
        return 1
    wanted = min(per_step * math.ceil(_BUSY_LOADERS / per_step), MAX_PARTITIONS)
    return wanted if split == "stride" else min(wanted, shards or wanted)


class BatchId(NamedTuple):
    """These sort in the order of the plan."""

    epoch: int
    number: int
    """Within its partition."""
    partition: int
    rows: tuple[int, ...] = ()
    """The start and the stop of a slice, if it is only a part of that batch."""


class Outcome(NamedTuple):
    """What reading a batch has shown."""

    rows: int
    """0 if the partition ended before it."""
    last: bool


class Position(NamedTuple):
    """A place between two steps."""

    epoch: int = 0
    round: int = 0
    turn: int = 0
    """The partition whose batch is next, unless it is dry."""
    dry: frozenset[int] = frozenset()
    taken: int = 0
    """Batches of this epoch before this place."""
    within_tail: bool = False
    """The other fields say where a two-step `even_tail` begins, and its first step has been taken."""

    def next_number(self, partition: int) -> int:
        return self.round + (partition < self.turn)


class Drawn(NamedTuple):
    """What a source of a mix has given in the whole run."""

    rows: int = 0
    passes: int = 0
    """How many passes over it have begun."""
    earlier_passes: int = 0
    """Those before the epoch's start or the latest amendment, where the partitions count from."""

    def after(self, rows: int, begun: int) -> "Drawn":
        return Drawn(self.rows + rows, max(self.passes, self.earlier_passes + begun), self.earlier_passes)

    def in_next_epoch(self) -> "Drawn":
        return self._replace(earlier_passes=self.passes)


class PartitionedCursor(NamedTuple):
    position: Position = Position()
    bookmarks: Mapping[int, bytes] = {}
    """Each partition's latest. Bookmarks shorten the way back to the position, and do not define it."""
    marks: Mapping[int, bytes] = {}
    """Which rows each partition has given up to the position, if its source tells that."""
    drawn: Sequence[Drawn] = ()

    @property
    def epoch(self) -> int:
        return self.position.epoch

    def moved(self, position: Position, reports: Sequence[tuple[int, Any]]) -> "PartitionedCursor":
        """`reports` has the partition and the `Report` of each batch up to the position, in order."""
        drawn = self.drawn
        for counts in (report.drawn for _, report in reports if report.drawn):
            drawn = list(map(Drawn.after, drawn or repeat(Drawn()), counts[::2], counts[1::2]))
        if position.epoch > self.position.epoch:
            return PartitionedCursor(position, drawn=[one.in_next_epoch() for one in drawn])
        if position.within_tail:  # both steps of an even tail are read again
            return self._replace(position=position)
        bookmarks = {partition: report.bookmark for partition, report in reports if report.bookmark}
        marks = {partition: report.mark for partition, report in reports if report.mark}
        return PartitionedCursor(position, _with(self.bookmarks, bookmarks), _with(self.marks, marks), drawn)

    def dump(self) -> dict[str, Any]:
        """As data that JSON can hold."""
        fields = {"dry": sorted(self.position.dry), "bookmarks": _in_hex(self.bookmarks)}
        optional = {"marks": _in_hex(self.marks), "drawn": list(map(list, self.drawn))}
        return self.position._asdict() | fields | {key: value for key, value in optional.items() if value}

    @classmethod
    def load(cls, data: Mapping[str, Any]) -> "PartitionedCursor":
        fields = {**data, "dry": frozenset(data["dry"])}
        bookmarks, marks = (_from_hex(fields.pop(key, ())) for key in ("bookmarks", "marks"))
        drawn = [Drawn(*one) for one in fields.pop("drawn", ())]
        return cls(Position(**fields), bookmarks, marks, drawn)


def _with(old: Mapping[int, bytes], new: Mapping[int, bytes]) -> Mapping[int, bytes]:
    return {**old, **new} if new else old


def _in_hex(by_partition: Mapping[int, bytes]) -> list[list[Any]]:
    return [[partition, data.hex()] for partition, data in sorted(by_partition.items())]


def _from_hex(pairs: Iterable[Sequence[Any]]) -> dict[int, bytes]:
    return {partition: bytes.fromhex(text) for partition, text in pairs}


class Taken(NamedTuple):
    batches: list[BatchId]
    after: Position
    missing: list[BatchId]
    """Batches whose outcome is not known. Until there are none, the other fields are a guess."""
    peeked: BatchId | None = None
    """A later step's batch, whose outcome has shown that the epoch goes on."""


def take(position: Position, partitions: int, count: int, outcomes: Mapping[BatchId, Outcome]) -> Taken:
    """The next `count` batches, or fewer where the epoch ends."""
    epoch, round_, turn, dry, taken, _ = position
    batches: list[BatchId] = []
    missing: list[BatchId] = []
    while len(batches) < count and len(dry) < partitions:
        if turn not in dry:
            batch = BatchId(epoch, round_, turn)
            outcome = outcomes.get(batch)
            if outcome is None:
                missing.append(batch)
            if outcome is None or outcome.rows:
                batches.append(batch)
            if outcome is not None and outcome.last:
                dry |= {turn}
        round_, turn = (round_, turn + 1) if turn + 1 < partitions else (round_ + 1, 0)
    # A batch says whether it is its partition's last, but a partition that has not begun may be empty.
    peeked = None
    while not missing and not round_ and len(dry) == turn < partitions and not peeked:
        batch = BatchId(epoch, 0, turn)
        if batch not in outcomes:
            missing.append(batch)
        elif outcomes[batch].rows:
            peeked = batch
        else:
            dry, turn = dry | {turn}, turn + 1
    if len(dry) == partitions:
        return Taken(batches, Position(epoch + 1), missing)
    return Taken(batches, Position(epoch, round_, turn, dry, taken + len(batches)), missing, peeked)


def arrange(batches: Sequence[BatchId], count: int) -> list[BatchId]:
    """A step's batches in its `count` places. A partition keeps its place, and so its rank, if it can."""
    places: list[BatchId | None] = [None] * len(batches)
    displaced = []
    for batch in batches:
        place = batch.partition % count
        if place < len(places) and places[place] is None:
            places[place] = batch
        else:
            displaced.append(batch)
    others = iter(displaced)
    return [batch or next(others) for batch in places]


def cuttable_rows(multiple: int) -> int:
    """`even_tail` cuts only batches that fewer rows than this follow, so that loaders know which to keep."""
    return 2 * multiple


def even_tail(
    batches: Sequence[BatchId], multiple: int, outcomes: Mapping[BatchId, Outcome]
) -> list[BatchId]:
    """Cut up an epoch's last batches until they are a multiple of `multiple`. Rows repeat if too few."""
    lacking, pieces = -len(batches) % multiple, dict.fromkeys(batches, 1)
    candidates, rows_after = [], Counter[int]()
    for batch in reversed(batches):
        if rows_after[batch.partition] < cuttable_rows(multiple):
            candidates.append(batch)
        rows_after[batch.partition] += outcomes[batch].rows
    while lacking and (candidates := [one for one in candidates if pieces[one] < outcomes[one].rows]):
        pieces[max(candidates, key=lambda batch: outcomes[batch].rows / pieces[batch])] += 1
        lacking -= 1
    cut = []
    for batch, count in pieces.items():
        bounds = [outcomes[batch].rows * piece // count for piece in range(count + 1)]
        cut += [batch._replace(rows=tuple(bounds[at : at + 2]) if count > 1 else ()) for at in range(count)]
    return cut + [cut[at % len(cut)] for at in range(lacking)]
