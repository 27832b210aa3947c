"""A checkpoint's model, whole and in one process, for the commands that need no ranks and no loaders."""

from functools import partial

import torch
import torch.distributed as dist
from torch import nn

from loader_workers.command_line.user_options import UserOptions
from loader_workers.plan.seeds import derive
from loader_workers.randomness.global_rng import seed_everything
from trainer.config.resolve import configure, job_of
from trainer.config.run_config import RunConfig
from trainer.job import Data
from trainer.ranks.group import Group
from trainer.ranks.rendezvous import RankInfo
from trainer.ranks.shards import allocate
from trainer.startup.build import make_model, saved_data
from trainer.storage.checkpoint import Checkpoint
from trainer.train_state import Purpose, TrainState


def configure_alone(checkpoint: Checkpoint, given: UserOptions, job: str | None) -> RunConfig:
    saved = {key: value for key, value in checkpoint.options.items() if key != "threads"}
    return configure(given, job_of(saved, job), saved, ranks=1)


def load_model(checkpoint: Checkpoint, config: RunConfig, raw: bool = False) -> tuple[nn.Module, Data]:
    """The model is on the CPU, and in `eval()`."""
    group = Group(RankInfo(), dist.HashStore())
    state = TrainState(group, Purpose.EVALUATE, str(checkpoint.path), checkpoint, raw=raw)
    data = saved_data(state)
    seed_everything(derive(config.options.seed, "model"))  # for random buffers that no checkpoint holds
    return make_model(
        config.job, data, state, group, partial(allocate, device=torch.device("cpu"))
    ).eval(), data
