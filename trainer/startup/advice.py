"""The two commands that a loss spike's warning suggests: one to replay the step, and one to skip it."""

import os
import shlex
from pathlib import Path

from loader_workers.command_line.job_function import installed_jobs
from loader_workers.command_line.parsing import NO_VALUE, plain
from loader_workers.command_line.user_options import UserOptions
from loader_workers.command_line.variables import from_environment
from loader_workers.credentials import is_redacted, redact
from trainer.config.run_config import RunConfig
from trainer.ranks.rendezvous import RankInfo
from trainer.step_ranges import Range, StepRanges, describe

_WHERE_TO_START = ("out", "resume", "branch", "init")


class CommandAdvice:
    def __init__(self, config: RunConfig, given: UserOptions, place: RankInfo, embedded: bool) -> None:
        self._config, self._given, self._place, self._embedded = config, given, place, embedded

    def going_on(self, steps: Range) -> str:
        """The commands for a run that has stopped just before these steps."""
        return self._advice("go on", steps, self._config.out, {})

    def going_back(self, steps: Range, checkpoint: str) -> str:
        options, out = self._config.options, self._config.out
        if not checkpoint:
            source = {key: value for key in ("resume", "init") if (value := getattr(options, key))}
            mirror = {"mirror": f"{options.mirror.rstrip('/')}-2"} if options.mirror else {}
            return self._advice("start again", steps, Path(f"{out.resolve()}-2"), source | mirror)
        start = {"resume": checkpoint}
        if options.resume:  # the same --resume goes back only once, unless it has a new --branch
            start["branch"] = f"skip-{self._skipped(steps)}"
        if options.init and "init" not in self._given.flags:
            start["init"] = "null"
        return self._advice("go back", steps, out, start)

    def _skipped(self, steps: Range) -> str:
        return str(StepRanges([*StepRanges.of(self._config.options.skip_steps), steps]))

    def _advice(self, how: str, steps: Range, out: Path, start: dict[str, str]) -> str:
        training = self._training_command({"out": str(out), **start, "skip_steps": self._skipped(steps)})
        if self._config.job.lockstep and self._place.size > 1:  # one process cannot replay such a job
            return f"To {how} without {describe(steps)}:\n  {training}"
        lines = (
            f"To see why, and to {how} without {describe(steps)}:",
            self._replay_command(steps[0]),
            training,
        )
        return "\n  ".join(lines)

    def _replay_command(self, step: int) -> str:
        name = self._config.named.name
        words = ["stoker", "replay", str(self._config.out), "--step", str(step)]
        if name not in installed_jobs():
            module, _, function = name.partition(":")
            words += [
                "--job",
                name if function.isidentifier() and module != "__main__" else "MODULE:FUNCTION",
            ]
        return shlex.join(words)

    def _training_command(self, changes: dict[str, str]) -> str:
        given = from_environment(self._config.state_dict().keys() - {"name"}) | self._given.flags
        for key, value in list(given.items()):
            if is_redacted(hidden := redact(plain(value), key in self._config.named.secrets)):
                # The user fills in a flag's secret. A variable's secret is left to the environment.
                given[key] = hidden
                if key not in self._given.flags:
                    del given[key]
        flags = {key: value for key, value in given.items() if key not in _WHERE_TO_START} | changes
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
