"""Data sets whose examples show every random draw that went into them."""

import random

import numpy as np
import psutil
import torch
from torch.utils.data import get_worker_info


class Noisy:
    def __init__(self, size=40, reads=None):
        self.size, self.reads = size, reads

    def __len__(self):
        return self.size

    def __getitem__(self, i):
        if self.reads is not None:
            self.reads[i] += 1
        return torch.tensor([i, torch.rand(()), np.random.rand(), random.random()], dtype=torch.float64)


class WithOwnGenerator(Noisy):
    def __init__(self, size=40):
        super().__init__(size)
        self.rng = np.random.default_rng(0)

    def __getitem__(self, i):
        return torch.tensor([i, self.rng.random()], dtype=torch.float64)


def seed_worker(worker):
    info = get_worker_info()
    info.dataset.rng = np.random.default_rng(info.seed)


def rows(batches):
    return [batch.tolist() for batch in batches]


def seeded(seed=0):
    return torch.Generator().manual_seed(seed)


def seed_globals(seed):
    torch.manual_seed(seed)
    np.random.seed(seed)
    random.seed(seed)


def processes(name="stoker-loader"):
    found = []
    for child in psutil.Process().children(recursive=True):
        try:
            if child.name() == name and child.status() != psutil.STATUS_ZOMBIE:
                found.append(child)
        except psutil.NoSuchProcess:
            continue
    return found
