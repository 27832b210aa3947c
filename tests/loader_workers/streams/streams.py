"""Streams that draw random numbers, keep state, die, or do not repeat themselves."""

import itertools
import json
import os
import random

import numpy as np
from torch.utils import data

from loader_workers import DataLoader
from tests.loader_workers.data_loader.differential import (
    FORK,
    TorchLoader,
    describe,
    draw_globals,
    forking,
    seed_globals,
    seeded,
    worker_id,
)


class Noisy(data.IterableDataset):
    """Its rows depend on the global generators, on its own, and on how often it was opened and finished."""

    def __init__(self, sizes=(9, 4), before_row=lambda epoch, row: None):
        self.sizes, self.before_row = sizes, before_row
        self.rng, self.opened, self.finished, self.offset = np.random.default_rng(0), 0, 0, 0

    def __iter__(self):
        self.opened += 1
        worker = worker_id()
        for row in random.sample(range(self.sizes[worker]), self.sizes[worker]):
            self.before_row(self.opened - 1, row)
            yield [worker, row + self.offset, self.opened, self.finished, self.rng.random(), *draw_globals()]
        self.finished += self.counts_ends

    counts_ends = False


class CountsEnds(Noisy):
    counts_ends = True


def start_worker(worker):
    info = data.get_worker_info()
    info.dataset.rng, info.dataset.offset = np.random.default_rng(info.seed), 100 * worker
    random.seed(info.seed + 1)


def noisy_collate(rows):
    return rows, draw_globals()


def noisy_loader(kind, dataset, batch_size=2, workers=2, **options):
    options = {"collate_fn": noisy_collate, "worker_init_fn": start_worker, "generator": seeded()} | options
    return kind(dataset, batch_size, num_workers=workers, **options)


def epochs(loader, stops=(None,)):
    return [describe(list(itertools.islice(loader, stop))) for stop in stops]


def under_torch(make, stops=(None,)):
    with forking():
        seed_globals()
        return epochs(make(TorchLoader), stops)


class Deaths:
    """Worker 0 exits at each of these counts of its calls, over all its replacements."""

    def __init__(self, *at):
        self.at, self.calls = at, FORK.RawValue("i")

    def __call__(self, *_):
        if not worker_id():
            self.calls.value += 1
            if self.calls.value in self.at:
                os._exit(5)

    def all_happened(self):
        return self.calls.value > max(self.at)


class Unseeded(data.IterableDataset):
    def __init__(self, before_row=lambda: None):
        self.before_row = before_row

    def __iter__(self):
        for row in random.SystemRandom().sample(range(64), 64):
            self.before_row()
            yield row


class Stateful(data.IterableDataset):
    """Follows torchdata's protocol. With a `buffer` it shuffles, and its state leaves the buffer out."""

    def __init__(self, before_row, buffer=1, forgets=True, size=400):
        self.before_row, self.buffer, self.forgets, self.size = before_row, buffer, forgets, size
        self.next = self.start = 0

    def state_dict(self):
        return {"next": self.next}

    def load_state_dict(self, state):
        self.start = state["next"]

    def __iter__(self):
        held, start = [], self.start
        self.start *= not self.forgets
        for row in range(start, self.size):
            self.before_row()
            held.append(row + 1000 * worker_id())
            self.next = row + 1
            if len(held) == self.buffer:
                yield held.pop(random.randrange(len(held))), random.random()
        yield from ((row, 0.0) for row in held)


def state_after(loader, taken, stops=()):
    """After whole or broken epochs, and then some batches. It has passed through JSON."""
    seed_globals()
    epochs(loader, stops)
    epochs(loader, [taken])
    return json.loads(json.dumps(loader.state_dict()))


def resumed(loader: DataLoader, state, stops=(None,)):
    seed_globals(99)
    loader.load_state_dict(state)
    return epochs(loader, stops)


def rest(described_epochs, taken):
    (kind, first), *later = described_epochs
    return [(kind, first[taken:]), *later]
