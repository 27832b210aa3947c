"""Resolves a run's options.

Each layer beats the one before: our defaults, the job's, the checkpoint's, the file, the
environment, the flags.
"""

import logging
import math
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple, get_type_hints

import torch

from loader_workers.command_line.job_function import JobFunction, NamedJob, installed_jobs
from loader_workers.command_line.parsing import OptionParser
from loader_workers.command_line.user_options import UserOptions
from loader_workers.command_line.yaml_file import add_once
from loader_workers.errors import StokerError, suggest
from trainer.config.checks import check_options, refuse_mistakes
from trainer.config.inherit import PAIRS, SHAPE_THE_MODEL, inherited
from trainer.config.run_config import LENGTH, RunConfig
from trainer.config.stored_code import without_code
from trainer.job import Job, hook_cadences
from trainer.options import RunOptions, nested
from trainer.parallel.modes import parallelism_named
from trainer.ranks.kernels import disable_cudnn_attention

log = logging.getLogger("stoker")

_ADAMW = {"optim.lr": 1e-3, "optim.betas": (0.9, 0.999), "optim.eps": 1e-8, "optim.weight_decay": 0.01}
_SCHEDULES_OF = {
    "optim.floor": ("linear", "cosine", "wsd", "one_cycle"),
    "optim.cooldown": ("wsd",),
    "optim.decay": ("exponential", "plateau"),
    "optim.decay_every": ("exponential",),
    "optim.plateau_patience": ("plateau",),
}


def load_job(
    name: str, function: Callable[..., Any] | None = None, is_ambiguous: bool = False
) -> JobFunction:
    disable_cudnn_attention()
    return JobFunction(name, function, is_ambiguous)


def job_of(saved: Mapping[str, Any], named: str | None) -> JobFunction:
    """A checkpoint can name only an installed job, so that opening one never runs a stranger's code."""
    if named is None and saved["name"] not in installed_jobs():
        raise StokerError(
            f"this checkpoint's job, {saved['name']!r}, is not installed; if you trust it, name it with --job"
        )
    return load_job(named or saved["name"])


def options_from_python(values: Mapping[str, Any]) -> UserOptions:
    """Take `fit`'s options, nested or by dotted key, as if they were flags."""
    given = UserOptions([f"--config={values['config']}"] if values.get("config") is not None else [])
    given.flags = _as_flags({key: value for key, value in values.items() if key != "config"})
    return given


def _as_flags(values: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Sections are one level deep, so a mapping within a section is an option's value."""
    flags: dict[str, Any] = {}
    for name, value in values.items():
        is_section = isinstance(value, Mapping) and not prefix and "." not in name
        add_once(flags, _as_flags(value, f"{name}.") if is_section else {prefix + name: value})
    return flags


def help_text(function: JobFunction) -> str:
    parser = _new_parser()
    function.add_to(parser)
    return parser.format_help()


class Locations(NamedTuple):
    """The options that are resolved first, since they lead to the checkpoint that holds the other options."""

    out: Path
    resume: str | None
    branch: str | None
    init: str | None
    mirror: str | None
    amend: str | None


def locations(given: UserOptions, function: JobFunction) -> Locations:
    keys = Locations._fields
    values = given.values(keys)
    with suppress(Exception):  # the checkpoint may hold what the job needs; if not, `configure` will say so
        defaults = getattr(function.call(given.values(function.keys)).job, "defaults", {})
        values = {key: defaults[key] for key in keys if key in defaults} | values
    refuse_mistakes(values)
    parser, types = OptionParser(), get_type_hints(RunOptions)  # parsing all options takes far longer
    for key in keys:
        parser.add_option(key, types[key], None)
    parsed = parser.parse(values)
    out = parsed["out"].expanduser() if parsed["out"] else Path("runs", function.name.replace(":", "-"))
    return Locations(out, *(parsed[key] for key in keys[1:]))


def _call_job(given: UserOptions, function: JobFunction, saved: Mapping[str, Any]) -> NamedJob:
    from_user = given.values(function.keys)
    named = function.call(without_code(function, saved, from_user) | from_user)
    if not isinstance(named.job, Job):
        raise StokerError(f"the job {function.name} returned a {type(named.job).__name__}, not a trainer.Job")
    return named


def configure(
    given: UserOptions,
    function: JobFunction,
    saved: Mapping[str, Any],
    ranks: int,
    given_before: Collection[str] | None = None,
    amends: bool = False,
) -> RunConfig:
    """`saved` holds a checkpoint's options. Only a run that resumes has `given_before`, its old `given`."""
    named = _call_job(given, function, saved)
    job, known = named.job, named.job.option_names()
    given.refuse_unknown([*known, *function.keys])
    for key in job.defaults:
        if key not in known:
            raise StokerError(f"the job {named.name} has a default for no option: {key}{suggest(key, known)}")
    from_user = given.values(known)
    refuse_mistakes({**job.defaults, **from_user})
    chosen = {key for key, value in from_user.items() if value is not None and str(value) != "null"}
    saved = {key: value for key, value in saved.items() if key in known}
    if given_before is None:
        kept = (*SHAPE_THE_MODEL, *LENGTH)  # a job with lanes refuses the default of one epoch
        values = dict(job.defaults) | {key: saved[key] for key in saved if key.startswith(kept)}
    else:
        values = dict(job.defaults) | inherited(saved, given_before, job.defaults, amends)
        if amends and saved and job.lockstep and "batch.per_step" not in {*given_before, *job.defaults}:
            values["batch.per_step"] = math.ceil(int(saved["batch.per_step"]) / ranks) * ranks
    for pair in PAIRS:
        if chosen.intersection(pair):
            values = {key: value for key, value in values.items() if key not in pair}
    for winner, loser in ("batch.size", "batch.tokens"), ("batch.tokens", "batch.size"):
        if winner in given.flags and winner in chosen and loser not in given.flags:
            from_user.pop(loser, None)
    parsed = shared_parser(*hook_cadences(job).items()).parse(values | from_user)
    values = {
        key: parsed[key].expanduser() if isinstance(parsed[key], Path) else parsed[key] for key in known
    }
    _fill_in_defaults(values, job, chosen, ranks)
    hooks = {key: values.pop(key) for key in hook_cadences(job)}
    ever_given = sorted({*from_user, *(given_before or ())})
    config = RunConfig(function, named, nested(values), hooks, ever_given, amends)
    check_options(config, ranks)
    return config


def _new_parser(*hooks: tuple[str, int | str]) -> OptionParser:
    parser = OptionParser(
        prog="torchrun --nproc_per_node=N -m trainer.main [JOB] [--config FILE]",
        description="Train a job: an installed one by name (default: lm), or module:function.",
    )
    parser.add_dataclass(RunOptions)
    for key, every in hooks:
        parser.add_option(key, int | str, every)
    return parser


shared_parser = cache(_new_parser)
"""Building a parser takes a tenth of a second, and a process may call `fit` many times."""


def _fill_in_defaults(values: dict[str, Any], job: Job, chosen: set[str], ranks: int) -> None:
    """Fill in the defaults that depend on other options, and refuse options that would have no effect."""
    if values["steps"] is None and values["epochs"] is None:
        values["epochs"] = 1
    if values["batch.size"] is None and values["batch.tokens"] is None:
        values["batch.size"] = 32
    if values["batch.per_step"] is None:
        values["batch.per_step"] = ranks
    parallelism = parallelism_named(values["parallel"])
    if parallelism.single_threaded:
        if "threads" in chosen and values["threads"] != 1:
            log.warning(f"warning: --threads has no effect, since --parallel {values['parallel']} uses one")
        values["threads"] = 1
    elif values["threads"] is None:
        values["threads"] = torch.get_num_threads()
    schedule = values["optim.schedule"] or "constant"
    unused = {
        key: f"the {schedule} schedule" for key, users in _SCHEDULES_OF.items() if schedule not in users
    }
    if job.optimizer:
        unused |= dict.fromkeys([*_ADAMW, "optim.weight_decay_on"], "the job's own optimizer")
    else:
        values |= {key: value for key, value in _ADAMW.items() if values[key] is None}
    if job.scheduler and (callable(job.scheduler) or not job.optimizer):
        unused |= dict.fromkeys(["optim.schedule", "optim.warmup", *_SCHEDULES_OF], "the job's own scheduler")
    if values["precision"] != "bf16":
        unused["fsdp.mixed_precision"] = f"--precision {values['precision']}"
    if not (job.validate or job.hooks):
        unused["fsdp.gather_for_hooks"] = "a job without a validate or hooks of its own"
    if not parallelism.shards:
        unused |= {key: f"--parallel {values['parallel']}" for key in values if key.startswith("fsdp.")}
    for key, reason in unused.items():
        if key in chosen:
            raise StokerError(f"--{key} would have no effect: {reason} does not use it")
        values[key] = None
