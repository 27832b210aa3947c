"""How far a `DataLoader` has read a stream: each worker's place, and whose turn is next."""

import base64
from collections import deque
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import msgpack


class Place(NamedTuple):
    """How far one copy of the stream has been read, and all that is needed to get there again."""

    epoch: int = -1
    number: int = 0
    """The reads in this epoch. A read that raised an error, or found the end, counts too."""
    checksum: int = 0
    """Of all the reads in this epoch."""
    first: int = 0
    """The checksum after one read. Most streams that do not repeat themselves differ there already."""
    start: bytes = b""
    """The states of the global generators and the data set's own, as the epoch began."""
    end: bytes = b""
    """Those generators' states as the stream ended. Empty until then."""
    shortcut: bytes = b""
    """A nest: an earlier `number` and `checksum`, the generators there, and the source's `state_dict`s."""
    earlier: tuple[int, ...] = ()
    """The reads in each earlier epoch of this copy."""
    origin: int = 0
    """What `first` was in the earliest of those epochs."""
    read_ahead: int = 0
    """Reads beyond `number` that a loop left behind when it stopped early."""
    doubt: str = ""
    """Why this epoch may not be that of an unbroken run."""
    loop: bytes = b""
    """This epoch's `Loop`."""

    def changes_since(self, before: "Place") -> bytes:
        """The fields that differ, for `after`. For most batches they take a dozen bytes."""
        return msgpack.packb({field: new for field, new in enumerate(self) if new != before[field]})

    def after(self, changes: bytes) -> "Place":
        fields = list(self)
        for field, new in msgpack.unpackb(changes, strict_map_key=False, use_list=False).items():
            fields[field] = new
        return Place._make(fields)


NOWHERE = Place()
"""Of a copy that has not been read."""
_MARKS = 16  # Lightning saves a position from a batch or two before the newest


class StreamPosition:
    def __init__(self, epoch: int, places: Sequence[Place], taken: int = 0, turn: int = 0) -> None:
        self.epoch, self.turn = epoch, turn
        self.places = list(places)
        """Each worker's, after the batches that the loop has taken. Before any, it is the last epoch's."""
        self.asked = [place.number if place.epoch == epoch else 0 for place in places]
        """How many of each worker's batches have a permit."""
        self.loop = b""
        """The `Loop` that each worker begins this epoch with."""
        self.to_skip = 0
        """Batches to read and drop, where the saved places are of no use."""
        self._marks = deque([(taken, turn, tuple(places))], _MARKS)

    def has_ended(self, worker: int) -> bool:
        place = self.places[worker]
        return bool(place.end) and place.epoch == self.epoch

    def mark(self, taken: int, turn: int) -> None:
        """Call it as a batch is given out, so a batch that failed counts only once the loop has gone on."""
        self._marks.append((taken, turn, tuple(self.places)))

    def save(self, taken: int | None) -> dict[str, Any] | None:
        """The position after `taken` batches, or now if that is None. None if that is too long ago."""
        marks = {count: (turn, places) for count, turn, places in self._marks}
        if taken is not None and taken not in marks:
            return None
        turn, places = (0, tuple(self.places)) if taken is None else marks[taken]
        texts = [base64.b64encode(place.changes_since(NOWHERE)).decode() for place in places]
        return {"turn": turn, "places": texts, "asked": list(self.asked)}


def saved_places(saved: Mapping[str, Any], finished_epoch: int | None) -> list[Place]:
    """If the loop is over, persistent workers have also read what it had asked for and not taken."""
    places = [NOWHERE.after(base64.b64decode(text)) for text in saved["places"]]
    return [
        place._replace(read_ahead=max(0, asked - place.number)) if place.epoch == finished_epoch else place
        for place, asked in zip(places, saved["asked"], strict=True)
    ]
