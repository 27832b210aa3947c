"""The `--parallel` modes, by name."""

import copy

from loader_workers import StokerError
from trainer.parallel.base import Parallelism
from trainer.parallel.ddp import DataParallel
from trainer.parallel.exact import Exact
from trainer.parallel.fsdp.mode import FullySharded

MODES: dict[str, Parallelism] = {"ddp": DataParallel(), "fsdp": FullySharded(), "exact": Exact()}


def parallelism_named(name: str) -> Parallelism:
    if name not in MODES:
        raise StokerError(f"--parallel cannot be {name!r}; it takes one of {', '.join(MODES)}")
    return copy.copy(MODES[name])
