"""How the epoch of a stream with no length goes on with other files, sources, stages or batches."""

import math
from collections.abc import Sequence
from dataclasses import replace

from loader_workers.data.shards import amending
from loader_workers.errors import Inexact
from loader_workers.plan.partitioned import BatchId, Drawn, Layout, PartitionedCursor, Position
from loader_workers.protocol.messages import Bookmark, encode_record
from loader_workers.reader.permits import PartitionPermits
from loader_workers.streams.partition import shortcut_to
from trainer.amending.change import TRAIN_ON_FIRST, Change, Restart
from trainer.cadence import PerStep
from trainer.data.layouts import Amended, can_mark, training_permits


def going_on(change: Change, cursor: PartitionedCursor) -> PartitionedCursor | None:
    """The cursor for a stream that keeps its order. None if its stages give other rows after all.

    Bookmarks are made by the clock, so whether reading from them meets a changed row would be left to chance.
    Each partition therefore gets a bookmark at its last batch, and that batch alone must come out the same.
    """
    layout, position = Layout(**change.saved["partitioned"]["layout"]), cursor.position
    partitions = [partition for partition in cursor.marks if partition not in position.dry]
    if layout.order > 1:
        bookmarks = {one: _before_last_batch(cursor, one, layout) for one in partitions}
        cursor = cursor._replace(bookmarks=bookmarks)
    is_same = _marks_again(change, cursor, partitions) == [
        cursor.marks[partition] for partition in partitions
    ]
    return cursor if is_same else None


def _before_last_batch(cursor: PartitionedCursor, partition: int, layout: Layout) -> bytes:
    state = amending.state_before(cursor.marks[partition], partition, layout.partitions, layout.order)
    return encode_record(Bookmark(cursor.position.next_number(partition) - 1, "", {}, shortcut_to(state)))


def at_start_of(change: Change, epoch: int, drawn: Sequence[Drawn]) -> Restart:
    return _restart(change, Position(epoch), b"", [one.in_next_epoch() for one in drawn])


def follow(change: Change, cursor: PartitionedCursor) -> Restart:
    """Raises `Inexact`."""
    position, outline = cursor.position, change.streams.outline(change.name)
    if not position.taken:
        return at_start_of(change, position.epoch, cursor.drawn)
    layout = Layout(**change.saved["partitioned"]["layout"])
    if not outline or not can_mark(change.saved, layout):
        raise Inexact("only Shards and its stages can tell which rows they have given")
    marks, amended = _marks(change, cursor, layout), _amended(change)
    carried = amended.carried if amended and amended.epoch == position.epoch else b""
    reached = amending.Reached(change.saved["outline"] or outline, carried, layout.order, marks)
    carried = amending.carry_over(reached, outline)
    if not _has_rows(change, Amended(change.step, position.epoch, carried)):
        return at_start_of(change, position.epoch + 1, cursor.drawn)
    finished = amending.passes_before(reached)
    drawn = [
        one._replace(earlier_passes=one.earlier_passes + passes)
        for one, passes in zip(cursor.drawn, finished, strict=False)
    ]
    return _restart(change, Position(position.epoch, taken=position.taken), carried, drawn)


def _restart(change: Change, position: Position, carried: bytes, drawn: Sequence[Drawn]) -> Restart:
    """`drawn` is by the sources that the stream had."""
    if drawn and (outline := change.streams.outline(change.name)):
        earlier = amending.earlier_sources(change.saved["outline"], outline)
        drawn = [Drawn() if was is None else drawn[was] for was in earlier]
    else:
        drawn = []
    amended = Amended(change.step, position.epoch, carried)
    return Restart(
        position.epoch, PartitionedCursor(position, drawn=drawn).dump(), {"amended": list(amended)}
    )


def _amended(change: Change) -> Amended | None:
    return Amended(*change.saved["amended"]) if change.saved["amended"] else None


def _marks(change: Change, cursor: PartitionedCursor, layout: Layout) -> list[bytes | bool]:
    """An earlier release kept no marks. If the data is as it was, reading up to the cursor gives them."""
    position, known = cursor.position, dict[int, bytes | bool](cursor.marks)
    live = (one for one in range(layout.partitions) if one not in position.dry)
    lacking = [one for one in live if one not in known and position.next_number(one)]
    if lacking:
        found = [b""] if change.of_data else _marks_again(change, cursor, lacking)
        if not all(found):
            steps = math.ceil(layout.partitions / PerStep(change.old_batch.per_step or 1).at(change.step))
            raise Inexact(TRAIN_ON_FIRST.format(steps=f"{steps} steps" if steps > 1 else "one step"))
        known |= zip(lacking, found, strict=True)
    return [known.get(partition, partition in position.dry) for partition in range(layout.partitions)]


def _marks_again(change: Change, cursor: PartitionedCursor, partitions: Sequence[int]) -> list[bytes]:
    """A mark is empty if the way to the cursor is not what it was."""
    saved, feed = change.saved["partitioned"], change.feed
    permits = replace(
        _permits(change, Layout(**saved["layout"]), saved["batching"], _amended(change)), marks=True
    )
    requests = []
    for partition in partitions:
        batch = BatchId(cursor.epoch, cursor.position.next_number(partition), partition)
        permit = permits.permit(batch, change.published, bookmark=cursor.bookmarks.get(partition, b""))
        requests.append(feed.release(permit._replace(task="mark")))
    for request in requests:
        feed.wait(request)
    return [feed.unpack(request) for request in requests]


def _has_rows(change: Change, amended: Amended) -> bool:
    permits = _permits(change, Layout(1, "source"), {"batch": 1, "drop_last": False}, amended)
    permit = permits.permit(BatchId(amended.epoch, 0, 0), change.published)
    return bool(change.feed.call(permit._replace(task="examples", may_skip=True)))


def _permits(change: Change, layout: Layout, batching: dict, amended: Amended | None) -> PartitionPermits:
    return training_permits(change.name, layout, batching, change.options, change.learned, amended)
