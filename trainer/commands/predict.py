"""`stoker predict`: answers lines of text with a checkpoint's model, in one process and with no loaders."""

from collections.abc import Iterator
from pathlib import Path

import torch

from loader_workers import StokerError
from loader_workers.command_line.user_options import UserOptions
from loader_workers.plan.seeds import derive
from trainer.commands.trained_model import configure_alone, load_model
from trainer.mirror.download import open_checkpoint
from trainer.ranks.device import Device
from trainer.ranks.rendezvous import RankInfo


def predict(path: str | Path, given: UserOptions, job: str | None, lines: Iterator[str]) -> Iterator[str]:
    with open_checkpoint(path) as checkpoint:
        config = configure_alone(checkpoint, given, job)
        if not config.job.predict:
            raise StokerError(f"the job {config.named.name} has no `predict`")
        device = Device(config.options, RankInfo())
        model, data = load_model(checkpoint, config)
    device.set_tf32()
    device.seed(derive(config.options.seed, "predict"))
    with torch.no_grad(), device.autocast():
        yield from config.job.predict(model.to(device.torch), data, lines)
