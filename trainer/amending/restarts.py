"""Whether an amendment plans a training stream's epoch again, and from where."""

from collections.abc import Sequence
from typing import Any

from loader_workers.errors import Inexact
from loader_workers.plan.indexed import IndexedCursor
from loader_workers.plan.partitioned import PartitionedCursor
from loader_workers.reader.permits import has_length
from trainer.amending import indexed, partitioned
from trainer.amending.change import Change, Restart

Cursor = IndexedCursor | PartitionedCursor


def restart_of(change: Change, cursors: Sequence[Any], is_needed: bool | None) -> Restart | None:
    """None if the stream's cursor stays as it is. Each lane has a cursor. Raises `Inexact`."""
    kind: Any = IndexedCursor if has_length(change.saved) else PartitionedCursor
    cursor = max(map(kind.load, cursors), key=lambda one: one.epoch)
    if change.options.new_epoch:
        return _at_next_start(change, cursor)
    if _is_needed(change, cursor) if is_needed is None else is_needed:
        return _planned_again(change, cursor)
    if isinstance(cursor, IndexedCursor) or not cursor.marks:
        return None
    if same_place := partitioned.going_on(change, cursor):
        return Restart(cursor.epoch, same_place.dump(), None)
    return _planned_again(change, cursor)._replace(phrases=["its stages give other rows"])


def _is_needed(change: Change, cursor: Cursor) -> bool:
    if change.phrases or (change.in_batch_options("size", "tokens") and not change.stream.batch):
        return True
    if isinstance(cursor, IndexedCursor):  # the steps at which epochs end are counted from the restart
        has_other_steps = change.in_batch_options("pool", "per_step") or change.has_other_ranks
        return has_other_steps or indexed.is_in_doubt(change)
    if change.in_batch_options("partitions") and change.name == "train":
        return True
    # Nothing shows what an option does to the later rows of another library's stream.
    return change.has_other_job_options and not change.streams.outline(change.name)


def _planned_again(change: Change, cursor: Cursor) -> Restart:
    if change.has_lanes:
        raise Inexact("each lane has its own place in it")
    if has_length(change.saved) != has_length(change.description):
        if _has_begun(change, cursor):
            raise Inexact("it is another kind of data set")
        return _at_next_start(change, cursor)
    if isinstance(cursor, IndexedCursor):
        return indexed.follow(change, cursor)
    return partitioned.follow(change, cursor)


def _has_begun(change: Change, cursor: Cursor) -> bool:
    if isinstance(cursor, IndexedCursor):
        return indexed.has_begun(change, cursor)
    return bool(cursor.position.taken)


def _at_next_start(change: Change, cursor: Cursor) -> Restart:
    """At the start of the next epoch, or of the cursor's own epoch if nothing of it has been taken."""
    epoch = cursor.epoch + _has_begun(change, cursor)
    if has_length(change.description):
        return indexed.at_start_of(change, epoch, cursor.taken if isinstance(cursor, IndexedCursor) else 0)
    return partitioned.at_start_of(change, epoch, () if isinstance(cursor, IndexedCursor) else cursor.drawn)
