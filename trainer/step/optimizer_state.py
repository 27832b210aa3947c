"""The optimizers' state as a part of the checkpoint."""

from collections.abc import Collection, Mapping
from functools import partial
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from loader_workers.config.parsing import plain
from loader_workers.protocol.nest import map_tensors
from trainer.config.options import OptimOptions
from trainer.job import Job
from trainer.parallel.base import Parallelism
from trainer.ranks.group import Group
from trainer.stateful import Mismatch, Stateful
from trainer.step.optimizers import ADAMW_SETTINGS, parameters_of

_NEVER_RESTORED = ("params", "fused", "foreach", "capturable")  # the kernel is chosen for today's device


def overridden_settings(job: Job, optim: OptimOptions, saved_options: Mapping[str, Any]) -> set[str]:
    """The optimizer's settings that a resumed run takes from its options, and not from its checkpoint."""
    changed = {
        name for name in ADAMW_SETTINGS if plain(getattr(optim, name)) != saved_options[f"optim.{name}"]
    }
    scheduled = (saved_options["optim.schedule"] or saved_options["optim.warmup"]) and not job.scheduler
    return changed | {"lr"} if scheduled else changed


class OptimizerState(Stateful):
    large = True

    def __init__(
        self,
        optimizers: Mapping[str, Optimizer],
        overridden: Collection[str],
        parallelism: Parallelism,
        group: Group,
    ) -> None:
        self._optimizers, self._parallelism, self._group = optimizers, parallelism, group
        self._not_restored = {*overridden, *_NEVER_RESTORED}

    def state_dict(self) -> dict[str, Any]:
        return {name: optimizer.state_dict() for name, optimizer in self._optimizers.items()}

    def check(self, saved: Mapping[str, Any]) -> None:
        if list(saved) != list(self._optimizers):
            raise Mismatch(
                f"it has the optimizers {', '.join(saved)}, but the job has {', '.join(self._optimizers)}; "
                "use --init instead"
            )
        for name, optimizer in self._optimizers.items():
            ours, theirs = optimizer.param_groups, saved[name]["param_groups"]
            if [len(one["params"]) for one in ours] != [len(one["params"]) for one in theirs]:
                raise Mismatch("its optimizer has other parameters than the job's; use --init instead")

    def load_state_dict(self, saved: Mapping[str, Any] | None) -> None:
        for name, optimizer in self._optimizers.items():
            self._load(optimizer, saved and saved[name])

    def _load(self, optimizer: Optimizer, saved: Mapping[str, Any] | None) -> None:
        groups = optimizer.state_dict()["param_groups"]
        for ours, theirs in zip(groups, self._group.broadcast(saved and saved["param_groups"]), strict=True):
            ours.update({key: value for key, value in theirs.items() if key not in self._not_restored})
        state = {}
        for number, parameter in enumerate(parameters_of(optimizer)):
            entry = self._group.broadcast(saved and saved["state"].get(number))
            if entry is not None:
                state[number] = map_tensors(partial(self._lay_out, parameter), entry)
        optimizer.load_state_dict({"state": state, "param_groups": groups})

    def _lay_out(self, parameter: Tensor, tensor: Tensor) -> Tensor:
        if tensor.shape != parameter.shape:  # such as Adam's step count
            return tensor.clone()  # a view would keep all of the checkpoint's state in memory
        return self._parallelism.from_stored(tensor, parameter)
