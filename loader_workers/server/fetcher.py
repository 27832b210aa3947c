"""Reads and collates the examples that a `DataLoader`'s sampler has named, as torch would."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from loader_workers import context
from loader_workers.plan.generators import find_generators, set_state, state_of
from loader_workers.protocol import nest


@dataclass
class Fetcher:
    dataset: Any
    collate: Callable[[Any], Any]
    batched: bool
    """Whether the sampler gives lists of keys. With `batch_size=None` it gives one key at a time."""

    def fetch(self, keys: Any, seed: int, epoch: int) -> Any:
        """The caller seeds the global generators."""
        token = context.active.set(context.Context(seed, epoch, {}, None))
        try:
            return self.collate(read_examples(self.dataset, keys, self.batched))
        finally:
            context.active.reset(token)


def read_examples(dataset: Any, keys: Any, batched: bool) -> Any:
    if not batched:
        return dataset[keys]
    if getattr(dataset, "__getitems__", None):
        return dataset.__getitems__(keys)
    return [dataset[key] for key in keys]


class OwnGenerators:
    """The generators that a data set or a collate function holds, which seeding the global ones misses."""

    def __init__(self, dataset: Any, collate: Any) -> None:
        self.by_path = find_generators({"dataset": dataset, "collate_fn": collate})

    def dump(self) -> bytes:
        """Empty if there are none."""
        states = {path: state_of(generator) for path, generator in self.by_path.items()}
        return nest.dumps(states) if states else b""

    def load(self, data: bytes) -> None:
        states: Mapping[str, Any] = nest.loads(data) if data else {}
        for path in states.keys() & self.by_path.keys():
            set_state(self.by_path[path], states[path])

    def each(self) -> dict[str, bytes]:
        """Their states, in a form that can be compared."""
        return {path: nest.dumps(state_of(generator)) for path, generator in self.by_path.items()}
