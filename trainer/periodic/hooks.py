"""Runs a job's validation and hooks: in `eval()`, without gradients, on the averaged weights."""

from collections.abc import Callable, Mapping

import torch

from loader_workers.protocol import nest
from trainer.data.published import PublishedValues, to_number
from trainer.job import Job, Run, hook_cadences, validates
from trainer.model.average import WeightAverage
from trainer.model.buffer_copy import copy_buffers, restore_buffers
from trainer.model.flags import evaluating
from trainer.ranks.group import Group
from trainer.ranks.stop import Stopped
from trainer.ranks.timer import PhaseTimer
from trainer.step.seeds import StepSeeds

HookFunction = Callable[[Run], Mapping[str, float] | None]


def hook_functions(job: Job) -> dict[str, HookFunction]:
    """By name: `valid` and `test` if the job has them, and then its own hooks."""
    found: dict[str, HookFunction] = {}
    if validates(job):
        found["valid"] = job.validate or (lambda run: run.evaluate("valid"))
    if "hooks.test" in hook_cadences(job):
        found["test"] = lambda run: run.evaluate("test")
    return found | {name: hook.function for name, hook in job.hooks.items()}


class HookRunner:
    def __init__(
        self,
        job: Job,
        run: Run,
        *,
        average: WeightAverage,
        published: PublishedValues,
        seeds: StepSeeds,
        group: Group,
        timer: PhaseTimer,
    ) -> None:
        self.functions = hook_functions(job)
        self._run, self._average, self._published = run, average, published
        self._seeds, self._group, self._timer = seeds, group, timer

    def call(self, name: str, keep_buffers: bool = False) -> dict[str, float]:
        """Returns rank 0's results on every rank, so that all come to the same decisions.

        Some modules, such as `FakeQuantize`, change their buffers even in `eval()`. That is undone, or with
        `keep_buffers`, every rank gets rank 0's.
        """
        run = self._run
        self._timer.enter("validate")
        self._seeds.begin(f"hook {name}")
        before, buffers = nest.dumps([run.state, self._published.pending]), copy_buffers(run.model)
        try:
            with torch.no_grad(), evaluating(run.model), self._average.applied():
                results = self.functions[name](run) or {}
        except Stopped:  # the hook runs again after resuming, so undo what it changed
            run.state, self._published.pending = nest.loads(before)
            restore_buffers(run.model, buffers)
            raise
        restore_buffers(
            run.model, self._group.broadcast(copy_buffers(run.model)) if keep_buffers else buffers
        )
        return self._group.broadcast({key: float(to_number(value)) for key, value in results.items()})
