"""A run's streams as the loaders describe them, with each one's plan and permits."""

import logging
from collections.abc import Callable, Mapping
from functools import cached_property, partial
from typing import Any

import numpy as np

from loader_workers import InOrder, Shuffle, StokerError
from loader_workers.errors import differences
from loader_workers.plan.base import Plan, PlannedBatch
from loader_workers.plan.indexed import SizePlan, TokenPlan
from loader_workers.plan.seeds import derive
from loader_workers.protocol import messages, nest
from loader_workers.protocol.messages import Permit
from trainer.config.options import Options
from trainer.data.learned import Learned
from trainer.data.loaders import Loaders
from trainer.ranks.group import Group
from trainer.stateful import Mismatch, Stateful

log = logging.getLogger("stoker")

ArrayCache = Callable[[str, Callable[[], np.ndarray], bool], np.ndarray]
"""As `RunFolder.cached`."""


def sizes_of(descriptions: Mapping[str, Any]) -> dict[str, int]:
    return {name: description["length"] for name, description in descriptions.items()}


class Streams(Stateful):
    def __init__(self, loaders: Loaders, learned: Learned, options: Options, group: Group) -> None:
        self._loaders, self._feed, self._spec = loaders, loaders.feed, loaders.spec
        self._learned, self._options, self._group = learned, options, group
        self._lengths: dict[str, np.ndarray] = {}
        self._resumed = False

    @cached_property
    def descriptions(self) -> dict[str, Any]:
        """What rank 0's loaders say of each stream. The first use waits for a loader, and is a collective."""
        return self._group.broadcast(self._feed.describe() if self._group.rank == 0 else None)

    def open(self, cache: ArrayCache | None) -> None:
        """Require the same data of all loaders, run `Job.learn`, and find the examples' lengths."""
        first = self._group.rank == 0
        self._feed.expect(self.descriptions)
        self._feed.describe()
        if self._spec.learn and not self._learned.digest:
            self._learned.set(self._group.broadcast(first and self._run_task("learn", "train")))
        for name, stream in self._spec.streams.items():
            if self._options.batch.tokens and not stream.batch:
                self._lengths[name] = self._group.broadcast(first and self._find_lengths(name, cache))

    def plan(self, name: str, training: bool) -> Plan:
        if name not in self.descriptions:
            raise StokerError(f"the job has no stream {name!r}; it has {', '.join(self.descriptions)}")
        stream, batch, parts = self._spec.streams[name], self._options.batch, self.descriptions[name]["parts"]
        sampler = (stream.sampler or Shuffle()) if training else InOrder()
        seed, lengths = derive(self._options.seed, name), self._lengths.get(name)
        size = stream.batch or batch.size or 0
        if lengths is not None and batch.tokens:
            if lengths.ndim:
                return TokenPlan(
                    parts, sampler, seed, batch.tokens, lengths.reshape(len(lengths), -1), batch.pool
                )
            size = batch.tokens // max(1, int(lengths))
        return SizePlan(parts, sampler, seed, size, stream.drop_last and training)

    def permit(
        self, name: str, batch: PlannedBatch, values: Mapping[str, float], training: bool = True
    ) -> Permit:
        seed = self._options.seed if training else derive(self._options.seed, "evaluate")
        may_skip = self._options.loaders.skip_examples > 0
        return Permit.of(name, batch, seed, values=values, learned=self._learned.digest, may_skip=may_skip)

    def check_batches(self, values: Mapping[str, float]) -> None:
        """On every rank, once all parts are restored and before the first permit for training."""
        if self._resumed or self._group.rank:
            return
        plan = self.plan("train", training=True)
        (batch,), _ = plan.take(plan.start(), 1)
        if not self._feed.call(self.permit("train", batch, values)._replace(task="repeatable")):
            log.warning(
                "warning: one batch built twice came out different, so the data has randomness of its own "
                "and a resumed run will not be exact; draw from `random`, `numpy.random` or `torch`, or "
                "seed your generator with `loader_workers.current().seed`"
            )

    def state_dict(self) -> dict[str, Any]:
        return self.descriptions

    def check(self, saved: Mapping[str, Any]) -> None:
        expected = {name: _identity(one) for name, one in saved.items() if name in self._spec.streams}
        if not self._loaders.local:  # a loader host with other data is ignored, and is no error
            self._feed.expect(expected)
        for name, identity in expected.items():
            if found := differences(_identity(self.descriptions[name]), identity, "now", "in the checkpoint"):
                raise Mismatch(f"the {name} data has changed: its {'; its '.join(found)}")

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        self._resumed = True  # the data is the same, so the lengths in the run's cache still hold

    def _run_task(self, task: str, name: str) -> Any:
        seed = derive(self._options.seed, task, name)
        return self._feed.call(Permit(task, name, seed=seed, learned=self._learned.digest))

    def _find_lengths(self, name: str, cache: ArrayCache | None) -> np.ndarray:
        if not self._spec.streams[name].lengths:
            raise StokerError(
                f"--batch.tokens needs the lengths of {name}'s examples: give its Stream `lengths`"
            )
        inputs = [name, _identity(self.descriptions[name]), dict(self._spec.options), self._learned.digest]
        key, compute = (
            f"lengths-{messages.digest(nest.dumps(inputs))}",
            partial(self._run_task, "lengths", name),
        )
        lengths = cache(key, compute, not self._resumed) if cache else compute()
        longest, budget = int(lengths.max()), self._options.batch.tokens or 0
        if longest > budget:
            example = np.unravel_index(lengths.argmax(), lengths.shape)[0] if lengths.ndim else 0
            raise StokerError(
                f"example {example} of {name} has {longest} tokens, more than --batch.tokens {budget}"
            )
        return lengths


def _identity(description: Mapping[str, Any]) -> dict[str, Any]:
    """The part of a description that identifies the data. The name of its collate function may change."""
    keys = ("length", "fingerprint", "parts") if len(description["parts"]) > 1 else ("length", "fingerprint")
    return {key: description[key] for key in keys}
