"""`stoker predict`: answers lines of text with a checkpoint's model, in one process and with no loaders."""

from collections.abc import Iterator
from pathlib import Path

import torch
import torch.distributed as dist

from loader_workers import StokerError
from loader_workers.config.user_options import UserOptions
from loader_workers.plan.seeds import derive
from trainer.ranks.device import Device
from trainer.ranks.group import Group
from trainer.ranks.rendezvous import RankInfo
from trainer.startup.build import make_model, saved_data
from trainer.startup.configure import configure, job_of
from trainer.startup.start_point import StartPoint
from trainer.storage.checkpoint_folder import find_checkpoint
from trainer.train_state import Purpose


def predict(path: Path, given: UserOptions, job: str | None, lines: Iterator[str]) -> Iterator[str]:
    start = StartPoint.at(find_checkpoint(path, best=True), Purpose.EVALUATE)
    saved = {key: value for key, value in start.options.items() if key != "threads"}
    config = configure(given, job_of(saved, job), saved, ranks=1)
    if not config.job.predict:
        raise StokerError(f"the job {config.named.name} has no `predict`")
    group = Group(RankInfo(), dist.HashStore())
    state, device = start.open_state(group), Device(config.options, group.info)
    data = saved_data(state)
    model = make_model(config.job, data, state, group)
    state.close_checkpoint()
    device.set_tf32()
    device.seed(derive(config.options.seed, "predict"))
    with torch.no_grad(), device.autocast():
        yield from config.job.predict(model.to(device.torch).eval(), data, lines)
