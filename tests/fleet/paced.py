"""A job whose steps and examples sleep. A process's examples take as long as the file `PACE_FILE` says."""

import os
import random
import time
from pathlib import Path

import torch
from torch import nn

from loader_workers.fleet import permit_scheduler, scaler
from tests.jobs.fragile import reach
from trainer import Job, Loss
from trainer.data import loaders


def set_pace(path, seconds):
    Path(f"{path}.new").write_text(str(seconds))
    os.replace(f"{path}.new", path)


class Rows:
    def __init__(self, name, size, floats):
        self.name, self.size, self.floats = name, size, floats

    def __len__(self):
        return self.size

    def __getitem__(self, i):
        reach(f"read-{self.name}")
        if "READ_LOG" in os.environ:
            with open(os.environ["READ_LOG"], "a") as log:
                print(self.name, i, file=log)
        if "PACE_FILE" in os.environ:
            time.sleep(float(Path(os.environ["PACE_FILE"]).read_text()))
        return torch.arange(self.floats).mul(i + random.random()).sin()

    def fingerprint(self):
        return "paced"


def rows(floats: int = 4):
    return Rows("train", 64, floats)


def job(floats: int = 4):
    """`STEP_SECONDS` is what a step sleeps. A run starts with one local loader, whatever the machine."""
    scaler.WINDOW_SECONDS = float(os.environ.get("WINDOW_SECONDS", scaler.WINDOW_SECONDS))
    permit_scheduler._PROBE_SECONDS = float(os.environ.get("PROBE_SECONDS", permit_scheduler._PROBE_SECONDS))
    loaders._FIRST_LOADERS = 1

    def loss(model, batch):
        time.sleep(float(os.environ.get("STEP_SECONDS", 0)))
        return Loss((model(batch) - batch[:, -1:]).square().sum(), len(batch))

    return Job(
        model=lambda: nn.Linear(floats, 1),
        train=lambda: Rows("train", 100_000, floats),
        loss=loss,
        defaults={
            "device": "cpu",
            "batch.size": 1,
            "checkpoint.every": 0,
            "report.every": 10,
            "metrics.port": 0,
        },
    )
