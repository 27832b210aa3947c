"""How far one copy of an `IterableDataset` has been read, and all that is needed to get there again."""

from typing import NamedTuple

import msgpack


class Place(NamedTuple):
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
