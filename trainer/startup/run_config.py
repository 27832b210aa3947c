"""A run's job and resolved options. As a part of the checkpoint, it refuses a resume with other data."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from loader_workers.config.job_function import JobFunction, NamedJob
from loader_workers.config.parsing import plain, upgraded
from loader_workers.errors import differences
from trainer.config.cadence import PerStep
from trainer.config.options import Options, flat
from trainer.job import Job
from trainer.parallel.base import Parallelism
from trainer.parallel.modes import parallelism_named
from trainer.stateful import Mismatch, Stateful

FIXED_ON_RESUME = ("seed", "batch.")
"""Prefixes of the options that shape the data, so that a resumed run must keep them."""


@dataclass(frozen=True)
class RunConfig(Stateful):
    function: JobFunction
    named: NamedJob
    options: Options
    hooks: Mapping[str, int | str]
    """Cadences, by their `hooks.` keys."""
    given: list[str]
    """The options that the user has given, at this start or an earlier one."""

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
        parallelism.configure(self.options)
        return parallelism

    @property
    def lockstep(self) -> bool:
        return self.job.lockstep or self.parallelism.lockstep

    def state_dict(self) -> dict[str, Any]:
        """Every option, as plain data by its dotted key."""
        return {"name": self.named.name, **self.named.options, **plain({**flat(self.options), **self.hooks})}

    def check(self, saved: Mapping[str, Any]) -> None:
        now = self.state_dict()
        if saved["name"] != now["name"]:
            ours, theirs = {"the job": now["name"]}, {"the job": saved["name"]}
        else:
            keys = [key for key in now if key.startswith(FIXED_ON_RESUME)] + list(self.named.fixed_options())
            # An option that the job has gained since then has no saved value to differ from.
            ours, theirs = (
                {f"--{key}": upgraded(side[key]) for key in keys if key in saved} for side in (now, saved)
            )
        if found := differences(ours, theirs, "now", "in the checkpoint"):
            raise Mismatch(
                f"{'; '.join(found)}. For a new run give another --out, "
                "with --init to start from these weights"
            )

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        """`configure` has already taken the options that a run inherits."""
