"""The failing examples that `--loaders.skip_examples` has left out."""

import logging
from collections import Counter
from collections.abc import Iterable

from loader_workers import StokerError
from loader_workers.plan.partitioned import EPOCH_MARK
from trainer.ranks.group import Group
from trainer.stateful import Stateful

log = logging.getLogger("stoker")

Example = tuple[str, int | str]
"""A stream's name, and an example's id, or in a stream with no length the name of a row."""


class SkippedExamples(Stateful):
    def __init__(self, limit: int, group: Group) -> None:
        self.examples: set[Example] = set()
        self._limit, self._group = limit, group
        self._logged: set[Example] = set()

    def add(self, examples: Iterable[Example]) -> None:
        every = self.examples | set(examples)
        if _count(every) > self._limit:
            listed = ", ".join(map(_describe, sorted(every)))
            raise StokerError(
                f"more examples fail than --loaders.skip_examples {self._limit} allows: {listed}"
            )
        self.examples = every

    def synchronize(self) -> None:
        """Merge every rank's examples, and log the new ones."""
        if not self._limit:
            return
        new = {one for part in self._group.all_gather(sorted(self.examples)) for one in part} - self._logged
        for example in sorted(new):
            log.info(f"skipped {_describe(example)}, which fails")
        if new:
            self._logged |= new
            self.add(new)

    def state_dict(self) -> list[Example]:
        self.synchronize()
        return sorted(self.examples)

    def load_state_dict(self, saved: list[Example]) -> None:
        self.examples, self._logged = set(saved), set(saved)


def _count(examples: set[Example]) -> int:
    """A row that is known only by its place has a new name each epoch, so only the worst epoch counts."""
    by_epoch = Counter(
        name.rpartition(EPOCH_MARK)[2] for _, name in examples if isinstance(name, str) and EPOCH_MARK in name
    )
    return len(examples) - by_epoch.total() + max(by_epoch.values(), default=0)


def _describe(example: Example) -> str:
    stream, name = example
    return f"example {name} of {stream}" if isinstance(name, int) else f"a row of {stream} ({name})"
