"""Examples that tell which they are, what they drew, and which loader built them."""

import random
import traceback

import numpy as np
import torch
from torch.utils import data

import loader_workers

LOADERS = {"torch": data.DataLoader, "stoker": loader_workers.DataLoader}


def in_stokers_worker():
    modules = (frame.f_globals["__name__"] for frame, _ in traceback.walk_stack(None))
    return bool(data.get_worker_info()) and any(name.startswith("loader_workers.server") for name in modules)


class Noisy(data.Dataset):
    def __init__(self, length):
        self.length = length

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        draws = torch.tensor([random.random(), np.random.rand(), torch.rand(()).item()])
        return {"ids": index, "draws": draws, "stokers": in_stokers_worker()}


def plain(batch, **more):
    return {name: values.tolist() for name, values in batch.items()} | more


def ids(batches):
    return [batch["ids"] for batch in batches]


def all_from_stokers_workers(batches):
    return bool(batches) and all(all(batch["stokers"]) for batch in batches)
