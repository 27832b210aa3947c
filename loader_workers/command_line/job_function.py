"""Finds the job function that a command names, and calls it with its `--job.*` options."""

import inspect
import os
import pkgutil
import sys
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from importlib.metadata import entry_points
from pathlib import Path
from typing import Any, Protocol

from loader_workers import migrations
from loader_workers.command_line.parsing import OptionParser, plain
from loader_workers.command_line.variables import variable_for
from loader_workers.credentials import HIDDEN, is_redacted, redact, remember, without_hidden
from loader_workers.errors import StokerError, suggest
from loader_workers.spec import DataSpec, Stream


class JobLike(Protocol):
    """What loaders need of a job."""

    @property
    def learn(self) -> Callable[[Any], Any] | None: ...

    @property
    def data_options(self) -> Collection[str] | None: ...

    @property
    def free_options(self) -> Collection[str]: ...

    def all_streams(self) -> dict[str, Stream]: ...

    def option_names(self) -> list[str]: ...


@dataclass(frozen=True)
class NamedJob:
    """What a job function returned, with its name and the options that it was called with."""

    name: str
    options: dict[str, Any]
    """As plain data, by their `job.` keys, with `HIDDEN` in place of each secret."""
    job: Any
    secrets: Collection[str] = ()
    """The keys of the options that are secret as a whole."""

    def data_spec(self, only: Collection[str] | None = None) -> DataSpec:
        job: JobLike = self.job
        streams = {name: one for name, one in job.all_streams().items() if only is None or name in only}
        shaping = (
            self.fixed_keys() if job.data_options is None else [f"job.{key}" for key in job.data_options]
        )
        return DataSpec(streams, self.name, self.comparable(self.options, shaping), job.learn)

    def fixed_keys(self) -> list[str]:
        """The keys of the options that a resumed run must keep."""
        return [key for key in self.options if key[4:] not in self.job.free_options]

    def comparable(self, options: Mapping[str, Any], keys: Collection[str]) -> dict[str, Any]:
        """The options under `keys`, without their secrets, which may differ between starts and hosts."""
        return {
            key: without_hidden(redact(plain(migrations.option_value(options[key]))))
            for key in keys
            if key in options and key not in self.secrets
        }


class JobFunction:
    def __init__(
        self, name: str, function: Callable[..., Any] | None = None, is_ambiguous: bool = False
    ) -> None:
        """A name `is_ambiguous` if it may stand for other code too. Then options do not tell runs apart."""
        self.name, self.is_ambiguous = name, is_ambiguous
        self.function = function or _find(name)
        self.parser = OptionParser()
        self.keys = self.add_to(self.parser)
        self.secrets = [key for key in self.keys if self.parser.is_secret(key)]
        self._remember({key: self.parser.default(key) for key in self.secrets})

    def add_to(self, parser: OptionParser) -> list[str]:
        return parser.add_function(self.function, "job")

    def refuse_missing_secrets(self, values: Mapping[str, Any]) -> None:
        """Values from a checkpoint or a `config.yaml` have a placeholder for each secret that the run had."""
        for key in self.keys:
            if is_redacted(values.get(key)) and not self._default_fills_in(key, values[key]):
                raise StokerError(
                    f"--{key} had a secret in this run, and secrets are not stored; give it again, "
                    f"as that flag or in {variable_for(key)}"
                )

    def call(self, values: Mapping[str, Any]) -> NamedJob:
        """Call the job function. An option whose secret is only a placeholder in `values` is left out."""
        values = {
            key: without_hidden(value) if is_redacted(value) else value
            for key, value in values.items()
            if key in self.keys and value != HIDDEN and not self._default_fills_in(key, value)
        }
        self._remember(values)
        for name, parameter in inspect.signature(self.function).parameters.items():
            key = f"job.{name}"
            if key in self.keys and key not in values and parameter.default is parameter.empty:
                raise StokerError(f"the job {self.name} needs --{key}")
        parsed = self.parser.parse(values)
        arguments = {key[4:]: _map_paths(parsed[key], Path.expanduser) for key in self.keys}
        self._remember({key: plain(parsed[key]) for key in self.keys})
        job = self.function(**arguments)
        free = getattr(job, "free_options", ())
        for name in (*free, *(getattr(job, "data_options", None) or ())):
            if name not in arguments:
                raise StokerError(
                    f"the job {self.name} lists {name!r} among its options, but has no such parameter"
                )
        for name in free:  # so that the run can be evaluated from another folder
            arguments[name] = _map_paths(arguments[name], Path.absolute)
        # A secret that equals its parameter's default need not be given again, so it gets no placeholder.
        by_default = [key for key in self.secrets if parsed[key] and parsed[key] == self.parser.default(key)]
        options = {key: self._redact(key, arguments[key[4:]]) for key in self.keys if key not in by_default}
        return NamedJob(self.name, options, job, self.secrets)

    def _default_fills_in(self, key: str, value: Any) -> bool:
        """Whether the parameter's default is this URL with its password, as read from the environment."""
        return is_redacted(value) and redact(plain(self.parser.default(key))) == value

    def _redact(self, key: str, value: Any) -> Any:
        return redact(plain(value), key in self.secrets)

    def _remember(self, values: Mapping[str, Any]) -> None:
        for key, value in values.items():
            remember(value, key in self.secrets)


def installed_jobs() -> list[str]:
    return sorted(entry_points(group="stoker.jobs").names)


def _map_paths(value: Any, change: Callable[[Path], Path]) -> Any:
    if type(value) in (list, tuple):
        return type(value)(_map_paths(item, change) for item in value)
    return change(value) if isinstance(value, Path) else value


def _find(name: str) -> Callable[..., Any]:
    if ":" not in name:
        for entry in entry_points(group="stoker.jobs", name=name):
            return entry.load()
        known = installed_jobs()
        raise StokerError(
            f"unknown job {name!r} (give module:function, or one of {', '.join(known)}){suggest(name, known)}"
        )
    if os.getcwd() not in sys.path and "" not in sys.path:  # as under `python -m`
        sys.path.append(os.getcwd())
    module, _, function = name.partition(":")
    try:
        loaded = pkgutil.resolve_name(module + ":")
    except (ModuleNotFoundError, ValueError) as error:
        raise StokerError(f"cannot load the job {name}: {error}") from None
    if not callable(getattr(loaded, function, None)):
        raise StokerError(f"cannot load the job {name}: {module} has no function {function!r}")
    return getattr(loaded, function)
