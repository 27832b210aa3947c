"""A data set that notes every example that any process builds, and a job over it."""

import os
import random
import signal
import time
from contextlib import suppress
from pathlib import Path

import numpy as np
import torch

from loader_workers import Cached, SharedList
from trainer import Job, Loss


class Counted:
    def __init__(self, log, size=40, width=1000, scale=1, seconds=0.0):
        self.log, self.size, self.width, self.scale, self.seconds = Path(log), size, width, scale, seconds
        self.log.touch()

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        with self.log.open("a") as log:
            log.write(f"{index}\n")
        time.sleep(self.seconds)
        return self.expected(index)

    def expected(self, index):
        return torch.arange(self.width, dtype=torch.float32) / self.width + index * self.scale

    def built(self):
        return sorted(map(int, self.log.read_text().split()))


class Augmented:
    """What `Cached` must equal."""

    def __init__(self, dataset, transform):
        self.dataset, self.transform = dataset, transform

    def __len__(self):
        return len(self.dataset)

    def __getitem__(self, index):
        return self.transform(self.dataset[index])


def augment(row):
    """In place, and with a draw from each global generator."""
    return row.add_(torch.rand(()) + np.random.rand() + random.random())


def all_right(cached):
    return all(torch.equal(cached[index], cached.dataset.expected(index)) for index in range(len(cached)))


def die_in_the_first_write(marker):
    """Whichever process next appends a record writes half of it, and is killed."""
    write = os.write

    def half(descriptor, data):
        if isinstance(data, memoryview):
            with suppress(FileExistsError):
                Path(marker).touch(exist_ok=False)
                write(descriptor, data[: len(data) // 2])
                os.kill(os.getpid(), signal.SIGKILL)
        return write(descriptor, data)

    os.write = half


def _job(train, free_options=()):
    def loss(model, rows):
        return Loss(model(rows[:, :4] / 100).square().sum(), count=len(rows))

    return Job(
        model=lambda: torch.nn.Linear(4, 1),
        train=train,
        loss=loss,
        free_options=free_options,
        defaults={"batch.size": 8},
    )


def job(
    log: str, cache: bool = True, folder: str | None = None, seconds: float = 0.0, max_bytes: float = 1e9
) -> Job:
    def train():
        dataset = Counted(log, size=128, seconds=seconds)
        return Cached(dataset, augment, max_bytes, folder, "rows") if cache else Augmented(dataset, augment)

    return _job(train, ["log", "cache", "folder"])


class _Records:
    def __init__(self, kind):
        self.records = kind({"path": f"{number:0300}", "label": number} for number in range(250_000))

    def __len__(self):
        return 64

    def __getitem__(self, index):
        time.sleep(0.004)
        return torch.full((4,), float(sum(len(record["path"]) for record in self.records[index::64]) % 7))


def records(shared: bool) -> Job:
    return _job(lambda: _Records(SharedList if shared else list))
