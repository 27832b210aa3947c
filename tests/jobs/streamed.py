"""`tests.jobs.fragile`, with streams that have no length. `TAKEN` names a file that notes the rows used."""

import itertools
import os
import random
from dataclasses import replace

import numpy as np
import torch
from torch import nn
from torch.utils.data import IterableDataset, default_collate, get_worker_info

from loader_workers import current
from loader_workers.data.shards import Shards
from tests.jobs import fragile
from trainer import Loss, Stream

FILES = (0, 61, 3, 0, 17, 1, 40, 8, 22, 0, 5)
ROWS, VALID_ROWS = sum(FILES), 23


def example(number):
    x = torch.randn(8, generator=torch.Generator().manual_seed(number))
    noisy = x * random.uniform(0.9, 1.1) + np.random.normal(0, 0.1) + 0.1 * torch.randn(8)
    return noisy, x.sum().tanh(), number


class Files(IterableDataset):
    """Written for torch's DataLoader: uneven files, shuffled by each worker, with no state."""

    def __init__(self, name="train", sizes=FILES):
        self.name, bounds = name, np.cumsum([0, *sizes]).tolist()
        self.files = [list(range(start, stop)) for start, stop in itertools.pairwise(bounds)]

    def own_files(self):
        worker = get_worker_info()
        return self.files[worker.id :: worker.num_workers] if worker else self.files

    def shuffle(self, rows):
        random.shuffle(rows)

    def __iter__(self):
        for rows in self.own_files():
            self.shuffle(rows)
            for number in rows:
                fragile.reach(f"read-{self.name}")
                if str(number) == os.environ.get("FAULT_ROW"):
                    raise ValueError("a torn page")
                yield example(number + int(os.environ.get("FAULT_OFFSET", 0)) * (number > 30))


class Whole(Files):
    def own_files(self):
        return self.files


class Unseeded(Files):
    def shuffle(self, rows):
        random.SystemRandom().shuffle(rows)


class Endless(Files):
    def __iter__(self):
        while any(self.own_files()):
            yield from super().__iter__()


class Ranked(Files):
    """Keeps the files of the rank that it is told, or else of the one that it finds."""

    def __init__(self, name, sizes, rank=None):
        super().__init__(name, sizes)
        rank, ranks = rank or (int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1)))
        self.files = self.files[rank::ranks]


SOURCES = {"ranked": Ranked, "files": Files, "whole": Whole, "unseeded": Unseeded, "endless": Endless}


def from_row(row):
    fragile.reach("read-train")
    return example(int(row["id"]))


def collate(rows):
    if any(str(row[2]) in os.environ.get("FAULT_COLLATE", "").split(",") for row in rows):
        raise ValueError("a smudged page")
    return *default_collate(rows), current().values.get("step", -1)


def job(source: str = "files", valid: str = "", mode: str = "", partitions: int | None = None):
    """`source` and `valid` may be globs of shards with a column `id`."""
    plain, rank = fragile.job(), int(os.environ.get("RANK", 0))

    def open_source(name, text, sizes):
        if text == "ranked early":
            return Ranked(name, sizes, (rank, 2))
        if text in SOURCES:
            return SOURCES[text](name, sizes)
        return Shards(text, window_bytes=32768).map(from_row)

    def loss(model, batch):
        x, y, numbers, published = batch
        if "TAKEN" in os.environ:
            with open(os.environ["TAKEN"], "a") as file:
                file.write("".join(f"{model.training:d} {one} {published}\n" for one in numbers.tolist()))
        result = plain.loss(model, (x, y))
        return Loss(result.total, result.count, metrics={"number": numbers.sum()})

    def lanes(run):
        run.update(run.optimizer, lambda model, lane: loss(model, lane.take()), run.lanes)

    def two_streams(run):
        run.update(run.optimizer, loss, run.batches())
        for _ in range(run.step % 3):
            run.update(run.optimizer, loss, run.batches("more"))

    def publishes(run):
        run.update(run.optimizer, loss, run.batches())
        run.publish(step=run.step)

    def validate(run):
        run.say(f"collected {run.collect('valid', lambda _, batch: batch[2].tolist(), limit=5)}")
        return run.evaluate("valid")

    modes = {
        "": {},
        "lanes": {"lanes": True, "step": lanes},
        "two_streams": {"streams": {"more": lambda: Whole("more", [9])}, "step": two_streams},
        "publishes": {"publish_delay": 2, "step": publishes},
    }
    return replace(
        plain,
        model=lambda: nn.Sequential(nn.Linear(8, 32), nn.Tanh(), nn.Dropout(0.2), nn.Linear(32, 1)),
        train=Stream(lambda: open_source("train", source, FILES), partitions=partitions),
        valid=lambda: open_source("valid", valid or "files", (9, 0, 14)),
        collate=collate,
        loss=loss,
        validate=validate,
        learn=lambda rows: len(list(itertools.islice(rows, 5))),
        data_options=(),
        free_options=("source", "valid", "partitions"),
        defaults=plain.defaults | {"optim.schedule": "constant", "queue.size": None},
        **modes[mode],
    )
