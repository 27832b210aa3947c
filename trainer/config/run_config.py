"""A run's job and resolved options. As a part of the checkpoint, it refuses a resume with other data."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from loader_workers.command_line.job_function import JobFunction, NamedJob
from loader_workers.command_line.parsing import plain
from loader_workers.credentials import redact
from loader_workers.errors import differences
from trainer.cadence import PerStep
from trainer.job import Job
from trainer.options import RunOptions, flat
from trainer.parallel.base import Parallelism
from trainer.parallel.modes import parallelism_named
from trainer.stateful import TO_AMEND, Mismatch, Stateful

FIXED_ON_RESUME = ("seed", "batch.")
"""Prefixes of the options that shape the data, so that a resumed run keeps them unless it is amended."""
TRAINING = (*FIXED_ON_RESUME, "optim.", "average.", "precision", "job.")
"""Prefixes of the options that tell one experiment from another."""
LENGTH = ("steps", "epochs")


@dataclass(frozen=True)
class RunConfig(Stateful):
    function: JobFunction
    named: NamedJob
    options: RunOptions
    hooks: Mapping[str, int | str]
    """Cadences, by their `hooks.` keys."""
    given: list[str]
    """The options that the user has given, at this start or an earlier one."""
    amends: bool = False
    """`--amend` has a label that the checkpoint does not know."""

    @property
    def job(self) -> Job:
        return self.named.job

    @property
    def out(self) -> Path:
        assert self.options.out is not None  # training, `evaluate` and `replay` set it
        return self.options.out

    @property
    def per_step(self) -> PerStep:
        return PerStep(self.options.batch.per_step or 1)

    @cached_property
    def parallelism(self) -> Parallelism:
        parallelism = parallelism_named(self.options.parallel)
        parallelism.configure(self.job, self.options)
        return parallelism

    @property
    def lockstep(self) -> bool:
        return self.job.lockstep or self.parallelism.lockstep

    def with_options(self, **changes: Any) -> "RunConfig":
        return replace(self, options=replace(self.options, **changes))

    def state_dict(self) -> dict[str, Any]:
        """Every option, as plain data by its dotted key, and without secrets."""
        ours = redact(plain({**flat(self.options), **self.hooks}))
        return {"name": self.named.name, **self.named.options, **ours}

    def changes(self, saved: Mapping[str, Any], keys: Collection[str]) -> list[str]:
        """A phrase for each of these options that differs."""
        before = self.changed(saved, keys)
        now = self.named.comparable(self.state_dict(), before)
        return [f"--{key} is {before[key]!r} in the checkpoint but {now[key]!r} now" for key in before]

    def changed(self, saved: Mapping[str, Any], keys: Collection[str]) -> dict[str, Any]:
        """The saved values of the options that differ. An option that was added since cannot differ."""
        now, before = (self.named.comparable(side, keys) for side in (self.state_dict(), saved))
        return {key: value for key, value in before.items() if now.get(key, value) != value}

    def check(self, saved: Mapping[str, Any]) -> None:
        other_job = differences(
            {"the job": self.named.name}, {"the job": saved["name"]}, "now", "in the checkpoint"
        )
        new_run = "give another --out, with --init to start from these weights"
        if found := other_job or self.changes(saved, ["seed"]):
            raise Mismatch(f"{'; '.join(found)}. For a new run {new_run}")
        fixed = [key for key in saved if key.startswith(FIXED_ON_RESUME)] + self.named.fixed_keys()
        if not self.amends and (found := self.changes(saved, fixed)):
            raise Mismatch(f"{'; '.join(found)}. {TO_AMEND}. For a new run {new_run}")

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        """`configure` has already taken the options that a run inherits."""
