"""What a loader makes of a permit. Each kind of result becomes an `Answer` with fields of its own."""

from typing import NamedTuple

from loader_workers.protocol.messages import Answer
from loader_workers.protocol.nest import Packed


class Built(NamedTuple):
    """A batch or a task's result. The further fields are those of `Answer`."""

    packed: Packed
    skipped: list[int] = []  # noqa: RUF012
    retried: str = ""
    report: bytes = b""
    worker_state: bytes = b""
    copied_generator: str = ""

    def answer(self, attempt: int, outcome: str, seconds: float, footprint: bytes) -> Answer:
        packed = self.packed
        head = attempt, outcome, packed.tree, packed.size, seconds, 0.0, packed.floats
        return Answer(*head, *self[1:], footprint=footprint)


class Failed(NamedTuple):
    error: str
    error_class: str
    worker_state: bytes = b""

    def answer(self, attempt: int) -> Answer:
        return Answer(attempt, "error", **self._asdict())
