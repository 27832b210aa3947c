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

from loader_workers.config.parsing import OptionParser, plain
from loader_workers.errors import StokerError, suggest
from loader_workers.stream import DataSpec, Stream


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
    """As plain data, by their `job.` keys."""
    job: Any

    def data_spec(self, only: Collection[str] | None = None) -> DataSpec:
        job: JobLike = self.job
        streams = {name: one for name, one in job.all_streams().items() if only is None or name in only}
        shaping = (
            self.fixed_options() if job.data_options is None else [f"job.{key}" for key in job.data_options]
        )
        return DataSpec(streams, self.name, {key: self.options[key] for key in shaping}, job.learn)

    def fixed_options(self) -> dict[str, Any]:
        """The options that a resumed run must keep."""
        return {key: value for key, value in self.options.items() if key[4:] not in self.job.free_options}


class JobFunction:
    def __init__(self, name: str, function: Callable[..., Any] | None = None) -> None:
        self.name = name
        self.function = function or _find(name)
        self._parser = OptionParser()
        self.keys = self.add_to(self._parser)

    def add_to(self, parser: OptionParser) -> list[str]:
        return parser.add_function(self.function, "job")

    def call(self, values: Mapping[str, Any]) -> NamedJob:
        values = {key: value for key, value in values.items() if key in self.keys}
        for name, parameter in inspect.signature(self.function).parameters.items():
            key = f"job.{name}"
            if key in self.keys and key not in values and parameter.default is parameter.empty:
                raise StokerError(f"the job {self.name} needs --{key}")
        parsed = self._parser.parse(values)
        arguments = {key[4:]: _map_paths(parsed[key], Path.expanduser) for key in self.keys}
        job = self.function(**arguments)
        free = getattr(job, "free_options", ())
        for name in (*free, *(getattr(job, "data_options", None) or ())):
            if name not in arguments:
                raise StokerError(
                    f"the job {self.name} lists {name!r} among its options, but has no such parameter"
                )
        for name in free:  # so that the run can be evaluated from another folder
            arguments[name] = _map_paths(arguments[name], Path.absolute)
        return NamedJob(self.name, {f"job.{name}": plain(value) for name, value in arguments.items()}, job)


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
