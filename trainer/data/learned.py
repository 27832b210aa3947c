"""The result of `Job.learn`: computed at a run's first start, and from then on taken from its checkpoints."""

from typing import Any

from loader_workers.protocol import nest
from loader_workers.protocol.learned import LearnedCache
from trainer.stateful import Stateful


class LearnedResult(Stateful):
    def __init__(self, cache: LearnedCache) -> None:
        self.digest = ""
        """The result's name in permits. Empty until there is a result."""
        self._cache, self._serialized = cache, b""

    @property
    def value(self) -> Any:
        return self._cache.value(self.digest)

    def set(self, value: Any) -> None:
        self.load_state_dict(nest.dumps(value))

    def state_dict(self) -> bytes:
        return self._serialized

    def load_state_dict(self, saved: bytes) -> None:
        if saved:
            self._serialized, self.digest = saved, self._cache.add(saved)
