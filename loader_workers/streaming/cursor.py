"""A saved place in a stream with no length."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from loader_workers.plan.partitioned import Position


class StreamCursor(NamedTuple):
    position: Position = Position()
    bookmarks: Mapping[int, bytes] = {}
    """Each partition's latest. They shorten the way back to the position, and do not define it."""

    def moved(self, position: Position, bookmarks: Mapping[int, bytes]) -> "StreamCursor":
        if position.epoch > self.position.epoch:
            return StreamCursor(position)
        if position.within_tail or not bookmarks:  # both steps of an even tail are read again
            return StreamCursor(position, self.bookmarks)
        return StreamCursor(position, {**self.bookmarks, **bookmarks})

    def dump(self) -> dict[str, Any]:
        """As data that JSON can hold."""
        bookmarks = [[partition, data.hex()] for partition, data in sorted(self.bookmarks.items())]
        return self.position.dump() | {"bookmarks": bookmarks}

    @classmethod
    def load(cls, data: Mapping[str, Any]) -> "StreamCursor":
        position = Position.load({key: value for key, value in data.items() if key != "bookmarks"})
        return cls(position, {partition: bytes.fromhex(text) for partition, text in data["bookmarks"]})
