"""A source of lists, and ways to read one, for the tests of the stages."""

import json
import random

import numpy as np
import torch

from loader_workers.data.shards import Source
from loader_workers.data.shards._base import Partition
from loader_workers.errors import BadRow

BAD = "a row that cannot be read"


class Lists(Source):
    """Each list is a shard."""

    def __init__(self, *shards, shuffle=False):
        super().__init__()
        self.shards, self.shuffle = [list(shard) for shard in shards], shuffle

    def open(self, partition, cursor=None):
        every = [
            [(f"shard {s}, row {r}", row) for r, row in enumerate(one)] for s, one in enumerate(self.shards)
        ]
        if partition.share and len(every) < partition.of:  # in a mix, as `Shards` does
            every = [[row for one in every for row in one][at :: partition.of] for at in range(partition.of)]
        rows = [row for one in every[partition.number :: partition.of] for row in one]
        if self.shuffle:
            random.Random(partition.seed).shuffle(rows)
        return ListRows(rows, cursor[0] if cursor else 0)

    def fingerprint(self):
        return repr(self.shards)

    @property
    def num_shards(self):
        return len(self.shards)


class ListRows:
    def __init__(self, rows, position):
        self.rows, self.position = rows, position

    def __next__(self):
        if self.position == len(self.rows):
            raise StopIteration
        self.position += 1
        if (row := self.rows[self.position - 1][1]) is BAD:
            raise BadRow(self.where(), "it is bad")
        return row

    def where(self):
        return self.rows[self.position - 1][0]

    def cursor(self):
        return [self.position]

    def close(self):
        pass


def steps(rows, first=0, limit=10_000):
    """Each row, or a bad row's name, with the cursor after it. Each is seeded anew, as batches are."""
    for number in range(first, limit):
        random.seed(number)
        np.random.seed(number)
        torch.default_generator.manual_seed(number)
        try:
            row = next(rows)
        except StopIteration:
            return
        except BadRow as error:
            row = error.where
        if isinstance(row, dict):
            row = {key: np.asarray(value).tolist() for key, value in row.items()}
        yield row, json.loads(json.dumps(rows.cursor()))


def read(source, partitions=1, seed=0, limit=10_000):
    """The rows of each partition."""
    opened = (source.open(Partition(number, partitions, seed)) for number in range(partitions))
    return [[row for row, _ in steps(rows, limit=limit)] for rows in opened]


def read_all(source, partitions=1, **how):
    return [row for rows in read(source, partitions, **how) for row in rows]


def assert_every_cursor_resumes(source, partitions=1, limit=40):
    for number in range(partitions):
        partition = Partition(number, partitions, 5)
        rows = source.open(partition)
        cursors = [rows.cursor()]
        whole = list(steps(rows, limit=limit))
        for done, cursor in enumerate(cursors + [cursor for _, cursor in whole]):
            assert source.open(partition, cursor).cursor() == cursor
            rest = steps(source.open(partition, cursor), done, limit)
            assert [row for row, _ in rest] == [row for row, _ in whole[done:]]
