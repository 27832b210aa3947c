"""Results of `Job.learn`, such as vocabularies, cached by hash so that loaders can serve several runs."""

from typing import Any

from loader_workers.protocol import messages, nest

_KEPT = 16


class LearnedCache:
    def __init__(self) -> None:
        self._known: dict[str, tuple[bytes, Any]] = {}

    def add(self, data: bytes) -> str:
        """Keep a nest as `nest.dumps` wrote it. Returns the name that permits use for it."""
        name = messages.digest(data)
        if name not in self._known:
            self._known[name] = data, nest.loads(data)
            if len(self._known) > _KEPT:
                del self._known[next(iter(self._known))]
        return name

    def __contains__(self, name: str) -> bool:
        return not name or name in self._known

    def data(self, name: str) -> bytes:
        return self._known[name][0]

    def value(self, name: str) -> Any:
        return self._known[name][1] if name else None
