"""Runs a job's validation and hooks: in `eval()`, without gradients, on the averaged weights."""

from collections.abc import Callable, Mapping

import torch

from loader_workers.protocol import nest
from trainer.data.published import PublishedValues, to_number
from trainer.job import Job, Run, hook_cadences, validates
from trainer.ranks.group import Group
from trainer.ranks.stop import Stopped
from trainer.ranks.timer import PhaseTimer
from trainer.step.average import WeightAverage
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

    def call(self, name: str) -> dict[str, float]:
        """Returns rank 0's results on every rank, so that all come to the same decisions."""
        run = self._run
        self._timer.enter("validate")
        self._seeds.begin(f"hook {name}")
        modes = {module: module.training for module in run.model.modules()}  # a job may keep some in `eval()`
        before = nest.dumps([run.state, self._published.pending])
        run.model.eval()
        try:
            with torch.no_grad(), self._average.applied():
                results = self.functions[name](run) or {}
        except Stopped:  # the hook runs again after resuming, so undo what it changed
            run.state, self._published.pending = nest.loads(before)
            raise
        finally:
            run.model.train()
            for module, training in modes.items():
                module.training = training
        return self._group.broadcast({key: float(to_number(value)) for key, value in results.items()})
