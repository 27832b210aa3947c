"""Reads and collates the examples that a `DataLoader`'s sampler has named, as torch would."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from loader_workers import context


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
