"""The two commands that a warning of a loss spike offers: one replays a step, and one skips it."""

import os
import shlex

from loader_workers.config.job_function import installed_jobs
from loader_workers.config.parsing import NO_VALUE, plain
from loader_workers.config.user_options import UserOptions
from trainer.config.step_ranges import Range, StepRanges, describe
from trainer.ranks.rendezvous import RankInfo
from trainer.startup.run_config import RunConfig

_WHERE_TO_START = ("out", "resume", "branch", "init")


class CommandAdvice:
    def __init__(self, config: RunConfig, given: UserOptions, place: RankInfo, embedded: bool) -> None:
        self._config, self._given, self._place, self._embedded = config, given, place, embedded

    def __call__(self, steps: Range, checkpoint: str | None) -> str:
        options, out = self._config.options, str(self._config.out)
        skipped = str(StepRanges([*StepRanges.of(options.skip_steps), steps]))
        if checkpoint is None:
            how, start = "go on", {"out": out}
        elif checkpoint:
            branch = (
                {"branch": f"skip-{skipped}"} if options.resume else {}
            )  # the same one goes back only once
            how, start = "go back", {"out": out, "resume": checkpoint, **branch}
        else:
            source = {key: value for key in ("resume", "init") if (value := getattr(options, key))}
            how, start = "start again", {"out": f"{self._config.out.resolve()}-2", **source}
        training = self._training_command(start | {"skip_steps": skipped}, same_run=start["out"] == out)
        lines = (
            f"To see why, and to {how} without {describe(steps)}:",
            self._replay_command(steps[0]),
            training,
        )
        return "\n  ".join(lines)

    def _replay_command(self, step: int) -> str:
        name, words = (
            self._config.named.name,
            ["stoker", "replay", str(self._config.out), "--step", str(step)],
        )
        if name not in installed_jobs():
            module, _, function = name.partition(":")
            words += [
                "--job",
                name if function.isidentifier() and module != "__main__" else "MODULE:FUNCTION",
            ]
        return shlex.join(words)

    def _training_command(self, changes: dict[str, str], same_run: bool) -> str:
        left_out = _WHERE_TO_START if same_run else (*_WHERE_TO_START, "mirror")
        flags = {key: value for key, value in self._given.flags.items() if key not in left_out} | changes
        if self._given.config:
            flags = {"config": self._given.config, **flags}
        if self._embedded:
            return f"trainer.fit(job, {plain(flags)})"
        words = [self._config.named.name]
        for key, value in flags.items():
            words += [f"--{key}"] if value is NO_VALUE else [f"--{key}", value]
        return f"{self._launcher()} -m trainer.main {shlex.join(words)}"

    def _launcher(self) -> str:
        if self._place.size > self._place.local_size:
            return "torchrun ..."
        return f"torchrun --nproc_per_node={self._place.size}" if "WORLD_SIZE" in os.environ else "python"
