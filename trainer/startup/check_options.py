"""Refuses option values that are out of range, and combinations that cannot work."""

import math

from loader_workers import StokerError
from loader_workers.plan.partitioned import MAX_PARTITIONS
from loader_workers.protocol.messages import MAX_PERMITS
from trainer.config.cadence import Cadence, PerStep
from trainer.config.duration import seconds_in
from trainer.config.options import flat
from trainer.config.step_ranges import StepRanges
from trainer.job import validates
from trainer.startup.run_config import RunConfig

_CADENCES = (
    "valid.every",
    "valid.patience_after",
    "checkpoint.every",
    "checkpoint.milestone",
    "report.every",
)
_TINY = math.ulp(0.0)
_RANGES = {
    (1, math.inf, "at least 1"): "batch.size batch.tokens batch.pool threads checkpoint.keep valid.patience "
    "optim.plateau_patience",
    (0, math.inf, "at least 0"): "steps epochs loaders.local loaders.skip_examples optim.lr optim.eps "
    "optim.weight_decay optim.warmup optim.clip stall_timeout_seconds mirror_wait_seconds",
    (_TINY, math.inf, "above 0"): "loaders.wait_seconds loaders.reissue_seconds loaders.hang_seconds",
    (0, 1, "from 0 to 1"): "average.decay optim.floor optim.decay",
    (1, MAX_PERMITS, f"from 1 to {MAX_PERMITS}"): "queue.size",
    (1, MAX_PARTITIONS, f"from 1 to {MAX_PARTITIONS}"): "batch.partitions",
    (0, 65535, "from 0 to 65535"): "metrics.port",
}


def check_options(config: RunConfig, ranks: int) -> None:
    _check_values(config)
    config.parallelism.check(config.job, config.options)
    _check_combinations(config, ranks)


def _check_values(config: RunConfig) -> None:
    values = flat(config.options)
    for (low, high, wanted), keys in _RANGES.items():
        for key in keys.split():
            if values[key] is not None and not low <= values[key] <= high:
                raise StokerError(f"--{key} must be {wanted}, not {values[key]}")
    cadences = {key: values[key] for key in (*_CADENCES, "optim.decay_every")}
    for key, value in {**cadences, **config.hooks}.items():
        Cadence.of(value, key)
    PerStep(values["batch.per_step"])
    for key in "skip_steps", "profile":
        StepRanges.of(values[key], key)
    if values["time_limit"] is not None:
        seconds_in(values["time_limit"], "time_limit")


def _check_combinations(config: RunConfig, ranks: int) -> None:
    options, job, per_step = config.options, config.job, config.per_step
    in_epochs = [
        Cadence.of(value, "").in_epochs
        for value in (*config.hooks.values(), *map(flat(options).get, _CADENCES))
    ]
    skips = options.loaders.skip_examples
    in_lockstep = "a lockstep job" if job.lockstep else f"--parallel {options.parallel}"
    refusals: dict[str, object] = {
        "--branch would have no effect without --resume": options.branch and not options.resume,
        "give --batch.size or --batch.tokens, not both": options.batch.size and options.batch.tokens,
        "the noam schedule needs --optim.warmup": options.optim.schedule == "noam"
        and not options.optim.warmup,
        "--valid.patience and the plateau schedule need a job that validates": not validates(job)
        and (options.valid.patience or options.optim.schedule == "plateau"),
        "a job with lanes counts in steps, not epochs; give --steps": job.lanes
        and (options.epochs is not None or any(in_epochs)),
        "a job with lanes needs a --batch.per_step that does not change": job.lanes
        and len(per_step.changes) > 1,
        f"a lockstep job needs a --batch.per_step that is a multiple of its {ranks} ranks. A run that "
        "has begun keeps both numbers; to change them, start a new one with --init": job.lockstep
        and any(count % ranks for _, count in per_step.changes),
        "--loaders.skip_examples does not support a lockstep job": skips and job.lockstep,
        f"--parallel {options.parallel} does not support --loaders.skip_examples": skips
        and config.parallelism.lockstep,
        "--cuda_graphs does not support a job with a step of its own, which may give each update another "
        "loss": options.cuda_graphs and job.step,
        f"--cuda_graphs does not support {in_lockstep}, "
        "whose forward pass involves other ranks": options.cuda_graphs and config.lockstep,
    }
    for message, applies in refusals.items():
        if applies:
            raise StokerError(message)
