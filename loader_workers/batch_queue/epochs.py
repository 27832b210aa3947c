"""What a `BatchQueue` needs of its data, with a length or without one."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Protocol

from loader_workers.client.device_copy import Copier
from loader_workers.client.feed import Feed
from loader_workers.errors import StokerError, differences
from loader_workers.protocol.digests import differing_fields
from loader_workers.stream import DataSpec

CURE = "check_batches=False"


@dataclass(frozen=True)
class Setup:
    feed: Feed
    copier: Copier | None
    stream: str
    description: Mapping[str, Any]
    own_spec: DataSpec | None
    """None if only loader hosts have the data."""
    has_hosts: bool
    sharers: int
    """Ranks that use the same loaders."""
    rank: int
    ranks: int
    batch_size: int
    drop_last: bool
    seed: int
    queue_size: int | None
    checks: bool

    def permits(self) -> int:
        return self.queue_size or self.feed.default_queue_size(self.stream, self.feed.loaders / self.sharers)


class Epochs(Protocol):
    """One rank's batches, epoch after epoch."""

    @property
    def epoch(self) -> int:
        """Of the next batch."""

    def __len__(self) -> int: ...

    def take(self) -> Any:
        """If it raises, the position stays where it was."""

    def end_epoch(self) -> None:
        """Leave out the rest of this epoch."""

    def pause(self) -> None:
        """Give up the batches that were asked for."""

    def state_dict(self) -> dict[str, Any]: ...

    def load_state_dict(self, state: Mapping[str, Any], is_open: bool) -> None: ...


def require_same(identity: Mapping[str, Any], saved: Mapping[str, Any]) -> None:
    if found := differences(identity, saved, "in this queue", "in the saved state"):
        raise StokerError(f"the saved position is in another sequence of batches: {'; '.join(found)}")


def require_same_batch(digests: Mapping[str, str], saved: Mapping[str, str]) -> None:
    if fields := differing_fields(digests, saved):
        raise StokerError(
            f"the saved position is in other data: the first batch now differs in {fields}. If you have "
            f"changed the data or its code on purpose, or moved to another processor, give {CURE}"
        )
