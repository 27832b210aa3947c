"""The trainer's options. Their docstrings are `--help` and docs/reference/options.md."""

import math
from dataclasses import dataclass, field, fields, is_dataclass
from pathlib import Path
from typing import Any, Literal

from loader_workers.options import LoaderOptions, MetricsOptions
from loader_workers.plan.indexed import POOL


@dataclass(frozen=True)
class BatchOptions:
    """Micro-batches.

    Args:
        size: Examples in a micro-batch. Default: 32.
        tokens: Padded tokens in a micro-batch (its examples times the longest length), in place of a size.
        per_step: Micro-batches in a step over all ranks, which sets the gradient accumulation. Or a schedule
            such as 2,1000:4 (2, then 4 once 1000 steps are done). Default: the number of ranks at the run's
            first start.
        pool: How many examples are sorted by length together, for batches of `tokens`.
        partitions: How many parts of the training IterableDataset are read side by side. Each part keeps one
            loader busy. Default: 1; or if the source declares its shards, a multiple of `per_step` from 8 up,
            but no more than the shards.
    """

    size: int | None = None
    tokens: int | None = None
    per_step: int | str | None = None
    pool: int = POOL
    partitions: int | None = None


@dataclass(frozen=True)
class QueueOptions:
    """The queue.

    Args:
        size: How many batches each rank prefetches from each stream. Default: enough to keep every loader
            busy. An IterableDataset gets at least one step's batches.
    """

    size: int | None = None


@dataclass(frozen=True)
class OptimOptions:
    """The optimizer and its schedule. An option that the job would ignore is an error.

    Args:
        lr: AdamW's learning rate, at the schedule's peak. Default: 0.001.
        betas: AdamW's betas. Default: [0.9, 0.999].
        eps: AdamW's epsilon. Default: 1e-8.
        weight_decay: AdamW's weight decay. Default: 0.01.
        weight_decay_on: The parameters that AdamW decays: all, or only matrices, which spares norms and
            biases. Default: all.
        clip: The largest gradient norm. Default: no clipping.
        schedule: The learning-rate schedule, which scales each parameter group's rate. Default: constant.
        warmup: Steps over which the rate rises, or a share of the run such as 0.05. Default: none; for
            one_cycle, 0.3.
        cooldown: For wsd, the last steps, over which the rate falls, or a share of the run. Default: 0.2.
        floor: The last rate as a share of the peak, for linear, cosine, wsd and one_cycle. Default: 0.
        decay: The factor of each drop in the rate, for exponential and plateau. Default: 0.5.
        decay_every: Steps, or epochs as 5epoch, between drops, for exponential. Default: 1epoch.
        plateau_patience: Validations without a new best before a drop, for plateau. Default: 2.
    """

    lr: float | None = None
    betas: tuple[float, float] | None = None
    eps: float | None = None
    weight_decay: float | None = None
    weight_decay_on: Literal["all", "matrices"] | None = None
    clip: float | None = None
    schedule: (
        Literal["constant", "linear", "cosine", "wsd", "noam", "one_cycle", "exponential", "plateau"] | None
    ) = None
    warmup: int | float | str | None = None
    cooldown: int | float | str | None = None
    floor: float | None = None
    decay: float | None = None
    decay_every: int | str | None = None
    plateau_patience: int | None = None


@dataclass(frozen=True)
class FsdpOptions:
    """Sharding, under `--parallel fsdp`.

    Args:
        shard_over: The ranks that share one copy of the model: all, host, or a number. With fewer than all,
            each group of ranks holds a replica (HSDP). Default: all.
        mixed_precision: Under `--precision bf16`, all-gather linear and convolution layers in bf16, and
            reduce gradients in fp32. Default: true.
        gather_for_hooks: Every rank holds the whole model while a job's own validate or hook runs. With
            false the model stays sharded, as in a job's own step. Default: true.
    """

    shard_over: int | Literal["all", "host"] | None = None
    mixed_precision: bool | None = None
    gather_for_hooks: bool | None = None


@dataclass(frozen=True)
class AverageOptions:
    """Weight averaging.

    Args:
        decay: Keep an exponential moving average (EMA) of the weights, such as 0.999, to validate,
            predict and export.
    """

    decay: float | None = None


@dataclass(frozen=True)
class ValidOptions:
    """Validation.

    Args:
        every: Steps between validations, or epochs as 1epoch; 0 validates only at the end.
        metric: The score that picks the best checkpoint, and drives the plateau schedule and early stopping.
        mode: Whether lower or higher is better.
        patience: End the run after this many validations without a new best.
        patience_after: Steps, or epochs as 5epoch, before patience starts to count.
        at_start: Also validate before the first step and straight after resuming.
    """

    every: int | str = 1000
    metric: str = "loss"
    mode: Literal["min", "max"] = "min"
    patience: int | None = None
    patience_after: int | str = 0
    at_start: bool = False


@dataclass(frozen=True)
class CheckpointOptions:
    """Checkpoints. A run also saves at each new best score, at its end, and when it is stopped.

    Args:
        every: Steps between checkpoints, epochs as 1epoch, or a time as 10m; 0 turns these periodic
            saves off. With steps or epochs, a run also saves when 30m have passed since its last save, or
            the time after a comma, as in 5000,2h.
        keep: How many of the latest checkpoints to keep, beside the best and the milestones.
        milestone: Steps, or epochs as 10epoch, between checkpoints that are kept for good.
        frozen_once: Store the frozen parameters once for the run, and not in each checkpoint.
        sharded: Each rank writes its own shards, to a folder that all ranks share.
    """

    every: int | str = 1000
    keep: int = 3
    milestone: int | str = 0
    frozen_once: bool = False
    sharded: bool = False


@dataclass(frozen=True)
class ReportOptions:
    """Reports.

    Args:
        every: Steps between reports, or epochs as 1epoch; 0 reports only at the end.
        tensorboard: Also write TensorBoard events in the run's folder.
        wandb: Also log to this Weights & Biases project.
    """

    every: int | str = 50
    tensorboard: bool = False
    wandb: str | None = None


@dataclass(frozen=True)
class RunOptions:
    """The run.

    Args:
        out: The run's folder. If it holds a checkpoint, the run resumes. Default: runs/JOB.
        resume: Resume from this checkpoint, at a path or a URL. Running the same command again resumes from
            the newest checkpoint written since.
        branch: Any label. With a new label, --resume goes back to its checkpoint again.
        amend: Any label. With a new label, the run accepts what differs from its checkpoint in the data, the
            batches and the schedule, and goes on with no row repeated.
        new_epoch: With --amend, leave out the rest of the epoch under way. That allows any change of data.
        init: Start from the weights and vocabulary at this path or URL, with a fresh optimizer. If the folder
            holds a run that began from these weights, that run resumes; any other run is refused.
        mirror: Copy each checkpoint to this fsspec URL, such as s3://bucket/runs/a, in the background. A run
            whose folder is gone resumes from there.
        mirror_wait_seconds: How long the end of a run waits for its last checkpoint to reach the mirror.
        steps: Total steps to train for. Raise it to continue a finished run, unless its schedule has
            fallen to zero.
        epochs: Total epochs to train for. With steps too, whichever comes first ends the run. Default: 1.
        time_limit: Save and exit within this time of the command's start, such as 3h50m, 90m or 20s.
        skip_steps: Steps that use up their batches and change no weight, such as 5:8,20. A range includes
            both its ends.
        profile: Write a torch.profiler trace of these steps, such as 3:4, to the run's `profiles` folder.
        seed: Seeds the model, the order of the data, augmentation and dropout.
        parallel: How gradients are combined: ddp, fsdp (which shards the model) or exact (whose
            weights are bit-identical for any number of ranks).
        precision: tf32 allows TensorFloat-32; bf16 and fp16 also run the loss under autocast.
        compile: Use torch.compile.
        cuda_graphs: Replay each step's kernels as CUDA graphs, for steps that are too short for Python to
            keep up. The loss must then do the same whenever a batch has the same shapes.
        deterministic: Use only deterministic kernels. Exact resume on CUDA needs it.
        device: auto takes CUDA if there is a GPU.
        backend: auto is NCCL on GPUs and gloo on CPUs. With gloo, ranks may share a GPU.
        threads: Threads in each rank. Default: those of the run's first start.
        stall_timeout_seconds: A run that makes no progress for this long ends, and says why. 0 is no limit.
        compare_replicas: Check that the ranks' weights and optimizer state are equal, at each save and in
            between.
        keys: The folder that `stoker keygen` made, for loader hosts beyond loopback.
        insecure: Connect beyond loopback without keys.
    """

    out: Path | None = None
    resume: str | None = None
    branch: str | None = None
    amend: str | None = None
    new_epoch: bool = False
    init: str | None = None
    mirror: str | None = None
    mirror_wait_seconds: float = 600.0
    steps: int | None = None
    epochs: int | None = None
    time_limit: int | str | None = None
    skip_steps: int | str | None = None
    profile: int | str | None = None
    seed: int = 0
    parallel: str = "ddp"
    precision: Literal["fp32", "tf32", "bf16", "fp16"] = "fp32"
    compile: bool = False
    cuda_graphs: bool = False
    deterministic: bool = False
    device: Literal["auto", "cpu", "cuda"] = "auto"
    backend: Literal["auto", "nccl", "gloo"] = "auto"
    threads: int | None = None
    stall_timeout_seconds: float = 600.0
    compare_replicas: bool = True
    keys: Path | None = None
    insecure: bool = False
    batch: BatchOptions = field(default_factory=BatchOptions)
    queue: QueueOptions = field(default_factory=QueueOptions)
    loaders: LoaderOptions = field(default_factory=LoaderOptions)
    optim: OptimOptions = field(default_factory=OptimOptions)
    fsdp: FsdpOptions = field(default_factory=FsdpOptions)
    average: AverageOptions = field(default_factory=AverageOptions)
    valid: ValidOptions = field(default_factory=ValidOptions)
    checkpoint: CheckpointOptions = field(default_factory=CheckpointOptions)
    report: ReportOptions = field(default_factory=ReportOptions)
    metrics: MetricsOptions = field(default_factory=MetricsOptions)

    @property
    def stall_seconds(self) -> float:
        return self.stall_timeout_seconds or math.inf


def flat(options: Any, prefix: str = "") -> dict[str, Any]:
    """Options by their dotted keys."""
    values = {}
    for one in fields(options):
        value = getattr(options, one.name)
        values.update(flat(value, f"{one.name}.") if is_dataclass(value) else {prefix + one.name: value})
    return values


def nested(values: dict[str, Any]) -> RunOptions:
    """The inverse of `flat`."""
    arguments = {key: value for key, value in values.items() if "." not in key}
    for name, section in vars(RunOptions()).items():
        if name not in arguments:
            arguments[name] = type(section)(**{key: values[f"{name}.{key}"] for key in vars(section)})
    return RunOptions(**arguments)
