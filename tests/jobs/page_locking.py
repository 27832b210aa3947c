"""A rank whose copier runs on the CPU, and notes whether each tensor comes from a slot that it was handed."""

import json
import os
from pathlib import Path

import torch

from loader_workers.client.device_copy import Copier
from trainer import main as rank
from trainer.ranks import device


class CountingCopier(Copier):
    def __init__(self, device):
        super().__init__(device)
        self.pin, self.locked = self._pin, {}
        self.counts = {"slots": 0, "from_locked": 0, "from_pageable": 0}

    def copy(self, batch, size):
        return self.map_tensors(self._copy_tensor, batch)

    def _copy_tensor(self, tensor):
        locked = any(start <= tensor.data_ptr() < start + size for start, size in self.locked.items())
        self.counts["from_locked" if locked else "from_pageable"] += 1
        return tensor.clone()

    def _pin(self, memory):
        address = memory.ctypes.data
        assert address not in self.locked, "CUDA refuses to page-lock memory twice"
        self.locked[address] = memory.nbytes
        self.counts["slots"] += 1
        return lambda: self.locked.pop(address)


def counting(command, words):
    """Each rank leaves its counts in the folder that `COUNTS` names."""
    copier = CountingCopier(torch.device("cpu"))
    device.copier_for = lambda _: copier
    code = command(words)
    counts = copier.counts | {"still_locked": len(copier.locked)}
    Path(os.environ["COUNTS"], f"rank-{os.environ.get('RANK', 0)}.json").write_text(json.dumps(counts))
    return code


def train(words):
    return counting(rank.main, words)


def stoker(words):
    from launch import cli

    return counting(cli.main, words)
