"""Collects what the user gave a command: flags, `STOKER_*` variables and the `--config` file."""

from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

from loader_workers.command_line.job_function import installed_jobs
from loader_workers.command_line.parsing import NO_VALUE, empty_option
from loader_workers.command_line.variables import from_environment, refuse_unknown_variables
from loader_workers.command_line.yaml_file import flatten, read_config
from loader_workers.errors import StokerError, suggest
from loader_workers.options import HostOptions

_SWITCHES = (
    "insecure",
    "loaders.hedge",
    "new_epoch",
    "compile",
    "compare_replicas",
    "cuda_graphs",
    "deterministic",
    "report.tensorboard",
    "valid.at_start",
    "loaders.check_batches",
    "checkpoint.frozen_once",
    "checkpoint.sharded",
    "fsdp.mixed_precision",
    "fsdp.gather_for_hooks",
    "help",
    "h",
)
"""The boolean options. A word after such a flag is the job's name, unless it is `true` or `false`."""


class UserOptions:
    """Unparsed values by dotted key. Flags beat the environment, which beats the file."""

    def __init__(self, arguments: Sequence[str]) -> None:
        self.flags: dict[str, Any] = {}
        self.words: list[str] = []
        rest = list(arguments)
        while rest:
            word = rest.pop(0)
            if word.startswith("--") or word == "-h":
                key, equals, value = word.lstrip("-").partition("=")
                key = key.replace("-", "_")
                if not equals:
                    follows = rest and not rest[0].startswith("--")
                    if follows and key in _SWITCHES:
                        follows = rest[0].lower() in ("true", "false")
                    value = rest.pop(0) if follows else NO_VALUE
                if key == "config" and key in self.flags:
                    raise StokerError("--config is given twice, and only one file can be read")
                self.flags[key] = value
            else:
                self.words.append(word)
        self.wants_help = bool(self.flags.pop("help", None) or self.flags.pop("h", None))
        self.config = self.flags.pop("config", None)
        if self.config is NO_VALUE or self.config == "":
            raise empty_option("config")
        self.file = read_config(Path(self.config).expanduser()) if self.config else {}

    def job_name(self, default: str | None) -> str:
        if len(self.words) > 1:
            raise StokerError(f"expected one job, but got {' and '.join(map(repr, self.words))}")
        name = self.words[0] if self.words else self.file.get("name", default)
        if not isinstance(name, str):
            raise StokerError(f"name a job: {', '.join(installed_jobs())}, or module:function")
        return name

    def values(self, known: Collection[str]) -> dict[str, Any]:
        """The values that the user gave for the `known` keys."""
        merged = {**flatten(self.file, known), **from_environment(known), **self.flags}
        values = {key: value for key, value in merged.items() if key in known}
        for key, value in values.items():
            if isinstance(value, str) and not value.strip() and not key.startswith("job."):
                raise empty_option(key)
        return values

    def refuse_unknown(self, known: Collection[str], shared: Collection[str] = ()) -> None:
        """`shared` lists another command's options, which the file and the environment may also hold."""
        for key in self.flags:
            if key not in known:
                raise StokerError(
                    f"unknown option --{key}{suggest('--' + key, ('--' + one for one in known))}"
                )
        allowed = {*known, *shared, "name"}
        for key in flatten(self.file, allowed):
            if key not in allowed:
                raise StokerError(f"{self.config}: unknown key {key}{suggest(key, allowed)}")
        refuse_unknown_variables([*known, *shared, *vars(HostOptions())])
