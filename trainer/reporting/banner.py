"""The lines that describe a run before its first step."""

import logging
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from torch import nn

from trainer.data.streams import Streams
from trainer.reporting.console import count
from trainer.step_ranges import StepRanges, describe

log = logging.getLogger("stoker")

_LONG_PROFILE = 100  # steps

_MAX_LISTED = 8


def log_devices(job_name: str, devices: Sequence[str], settings: Sequence[str]) -> None:
    kinds = ", ".join(f"{amount} x {name}" for name, amount in Counter(devices).items())
    log.info(f"{job_name} on {kinds} ({', '.join(settings)})")
    if "CPU" in devices:
        log.warning("warning: training on the CPU, which is slow for all but small models")


def log_amendments(amendments: Sequence[Mapping[str, Any]], has_new: bool) -> None:
    """The changes are listed only for a new amendment, which is the last."""
    if earlier := amendments[: len(amendments) - has_new]:
        log.info("amended " + ", ".join(f"at step {one['step']} ({one['label']})" for one in earlier))
    if has_new:
        new = amendments[-1]
        changes = "".join(f"\n  {change}" for change in new["changes"]) or " nothing differs"
        log.info(f"amending at step {new['step']} ({new['label']}):{changes}")


def log_model(model: nn.Module) -> None:
    sizes = {name: _parameter_count(child) for name, child in model.named_children()}
    named = [f"{name} {size:,}" for name, size in sizes.items() if size and not name.isdigit()]
    total = _parameter_count(model)
    trainable = sum(one.numel() for one in model.parameters() if one.requires_grad)
    sums = [f"total {total:,}", *[f"trainable {trainable:,}"] * (trainable != total)]
    log.info(f"parameters: {', '.join([*named[:_MAX_LISTED], *sums])}")


def log_data(streams: Streams, loaders: int, metrics_urls: Sequence[str]) -> None:
    log.info("data: " + ", ".join(f"{name} {_extent(name, streams)}" for name in streams.descriptions))
    log.info(f"{count(loaders, 'loader')}; metrics at {' '.join(metrics_urls[:_MAX_LISTED])}")


def _extent(name: str, streams: Streams) -> str:
    if name not in streams.layouts:
        return count(streams.descriptions[name]["length"], "example")
    layout = streams.layouts[name].layout
    return f"a stream in {count(layout.partitions, 'partition')}" if layout else "a stream"


def _parameter_count(module: nn.Module) -> int:
    return sum(one.numel() for one in module.parameters())


def log_step_ranges(skipped: StepRanges, profiled: StepRanges, step: int, last_step: int | None) -> None:
    """A range that has passed is no error, since the same command must work after a crash."""
    if skipped:
        log.info(f"leaving out {', '.join(map(describe, skipped))}")
    for steps in profiled:
        if steps[1] <= step or (last_step is not None and steps[0] > last_step):
            log.warning(f"warning: --profile has {describe(steps)}, which this start will not take")
        elif steps[1] - steps[0] >= _LONG_PROFILE:
            log.warning(
                f"warning: --profile has {describe(steps)}. A trace of so many may fill the memory and take "
                "minutes to write, which --time_limit does not allow for"
            )
