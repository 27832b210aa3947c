"""What a job passes to its data sets: the result of `Job.learn`, and the numbers of `Run.publish`."""

from collections.abc import Mapping
from typing import Any

from loader_workers.protocol import nest
from loader_workers.protocol.learned import LearnedCache
from trainer.stateful import Stateful


class LearnedResult(Stateful):
    """It is computed at a run's first start, and from then on taken from the run's checkpoints."""

    def __init__(self, cache: LearnedCache) -> None:
        self.digest = ""
        """The result's name in permits. Empty until there is a result."""
        self._cache, self._serialized = cache, b""

    @property
    def value(self) -> Any:
        return self._cache.value(self.digest)

    def set(self, value: Any) -> None:
        self.load_state_dict(nest.dumps(value))

    def digest_with(self, leftover: bytes) -> str:
        """The name of the result together with an amended epoch's leftover, which travels with it."""
        return self._cache.add(nest.dumps([self.value, leftover]))

    def state_dict(self) -> bytes:
        return self._serialized

    def load_state_dict(self, saved: bytes) -> None:
        if saved:
            self._serialized, self.digest = saved, self._cache.add(saved)


class PublishedValues(Stateful):
    def __init__(self) -> None:
        self.current: dict[str, float] = {}
        """Published before this step. The dict is replaced and never changed, since permits refer to it."""
        self.pending: dict[str, float] = {}
        """Published during this step."""

    def commit(self) -> None:
        if self.pending:
            self.current, self.pending = self.current | self.pending, {}

    def state_dict(self) -> dict[str, Any]:
        return {"values": self.current, "published": self.pending}

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        self.current, self.pending = saved["values"], saved["published"]


def to_number(value: Any) -> Any:
    """A one-element tensor or array as a Python number."""
    return value.item() if hasattr(value, "item") else value
