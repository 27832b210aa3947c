"""A job whose weights show any slip, with points at which a test can hold a process and harm it.

It has dropout, BatchNorm, several gradient buckets, a learned value, and augmentation from all three
global generators. `tests.faults.injector` holds the other end of the points.
"""

import os
import random
import signal
import subprocess
import sys
import time
from contextlib import suppress

import numpy as np
import torch
from torch import nn

from loader_workers import current
from loader_workers.host import service
from loader_workers.protocol import arena
from trainer import Job, Loss
from trainer.parallel import buckets
from trainer.ranks.shards import local
from trainer.storage import checkpoint_writer


def reach(point):
    """The first process to reach an armed point signs it, and stays until the signature is removed."""
    if "FAULT_POINTS" not in os.environ:
        return
    stem = os.path.join(os.environ["FAULT_POINTS"], point)  # pathlib would intern every name
    with suppress(FileNotFoundError):
        os.rename(f"{stem}.armed", signature := f"{stem}.{os.getpid()}")
        while os.path.exists(signature):
            time.sleep(0.005)


def flip_if_armed(point, run):
    """Flips one low bit of a weight, once. Under FSDP the optimizer has the shard that lasts."""
    with suppress(FileNotFoundError, KeyError):
        os.unlink(os.path.join(os.environ["FAULT_POINTS"], f"{point}.armed"))
        local(run.optimizer.param_groups[0]["params"][0]).view(torch.int32).view(-1)[3] ^= 1 << 12


def _raise():
    raise ValueError("a torn page")


def _blip():
    with suppress(FileExistsError):
        os.mkdir("blipped")
        raise ConnectionResetError("a blip")


def _start_helpers():
    """One is in a session of its own and ignores SIGTERM, and one has lost its parent."""
    subprocess.Popen(["sh", "-c", "trap '' TERM; exec sleep 600"], start_new_session=True)
    subprocess.run(["sh", "-c", "sleep 600 &"], check=True)
    if not os.fork():
        time.sleep(600)
        os._exit(0)


def _wait_for_child():
    child = subprocess.Popen(["cat"], stdin=subprocess.PIPE, stdout=subprocess.PIPE)
    reach("child")
    if child.communicate(b"whole")[0] != b"whole":
        raise ValueError("its child died")


_HARM = {
    "raise": _raise,
    "hang": signal.pause,
    "kill": lambda: os.kill(os.getpid(), signal.SIGKILL),
    "exit": sys.exit,
    "blip": _blip,
    "helpers": _start_helpers,
    "child": _wait_for_child,
}


class Rows:
    """`FAULT_EXAMPLES=raise:3,kill:5` makes examples fail, and `FAULT_EDITION` changes the data.

    `FAULT_OFFSET` changes the examples but not the fingerprint. `FAULT_OPENING=exit` harms the opening.
    """

    def __init__(self, name, size):
        reach(f"open-{name}")
        _HARM.get(os.environ.get("FAULT_OPENING"), int)()
        self.offset = int(os.environ.get("FAULT_OFFSET", 0))
        self.name, self.edition = name, int(os.environ.get("FAULT_EDITION", 0))
        self.x = torch.randn(size, 8, generator=torch.Generator().manual_seed(size + self.edition))
        harms = os.environ.get("FAULT_EXAMPLES", "") if name == "train" else ""
        self.harms = {int(one.split(":")[1]): _HARM[one.split(":")[0]] for one in harms.split(",") if one}
        self.seconds = float(os.environ.get("FAULT_EXAMPLE_SECONDS", 0)) if name == "train" else 0

    def __len__(self):
        return len(self.x)

    def __getitem__(self, i):
        reach(f"read-{self.name}")
        self.harms.get(i, int)()
        if self.seconds:
            time.sleep(self.seconds)
        mean = current().learned
        x = self.x[i] if mean is None else self.x[i] - mean
        noisy = x * random.uniform(0.9, 1.1) + np.random.normal(0, 0.1) + 0.1 * torch.randn(8)
        return noisy + self.offset, x.sum().tanh()

    def fingerprint(self):
        return f"edition {self.edition}"


def rows(size: int = 200):
    """The training set alone, for `BatchQueue`."""
    return Rows("train", size)


def job(size: int = 200, width: int = 32, updates: int = 0):
    """With `updates`, the job has a step of its own that takes that many sets of batches."""
    rank, live = os.environ.get("RANK", "0"), []
    if "FAULT_BUFFERED_BYTES" in os.environ:
        service.MAX_BUFFERED_BYTES = int(os.environ["FAULT_BUFFERED_BYTES"])
    if "FAULT_NO_MEMFD" in os.environ:
        arena._MFD_CLOEXEC = 1 << 20  # no such flag

    def model():
        layers = [nn.Linear(8, width), nn.BatchNorm1d(width), nn.Tanh(), nn.Dropout(0.2)]
        return nn.Sequential(*layers, nn.Linear(width, width), nn.Tanh(), nn.Linear(width, 1))

    def setup(run):
        live.append(run)
        reach(f"setup-rank-{rank}")
        buckets.BUCKET_BYTES = 4 * width
        write = checkpoint_writer.write_files

        def write_and_reach(folder, contents):
            checksums = write(folder, contents)
            step = int(folder.name.split("-")[2])
            reach(f"save-{step}-rank-{rank}")
            return checksums

        checkpoint_writer.write_files = write_and_reach

    def loss(model, batch):
        point = f"{'step' if model.training else 'valid'}-{live[0].step if live else 'none'}-rank-{rank}"
        reach(point)
        flip_if_armed(f"flip-{point}", live[0] if live else None)
        with np.random.get_bit_generator().lock:
            reach(f"locked-{point}")
        x, y = batch
        return Loss((model(x).squeeze(-1) - y).square().sum(), len(y), tallies={"cells": x.numel()})

    def step(run):
        for _ in range(updates):
            run.update(run.optimizer, loss, run.batches())

    return Job(
        model=model,
        train=lambda: Rows("train", size),
        valid=lambda: Rows("valid", 40),
        loss=loss,
        learn=lambda rows: rows.x.mean(0),
        setup=setup,
        step=step if updates else None,
        data_options=["size"],
        defaults={
            "steps": 20,
            "device": "cpu",
            "batch.size": 4,
            "batch.per_step": 6,
            "queue.size": 4,
            "optim.schedule": "cosine",
            "average.decay": 0.9,
            "valid.every": 8,
            "checkpoint.every": 5,
            "report.every": 5,
            "metrics.port": 0,
        },
    )
