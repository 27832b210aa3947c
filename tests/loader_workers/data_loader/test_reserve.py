"""How far the `DataLoader` reads ahead of the loop."""

import multiprocessing

import pytest
import torch

from loader_workers import DataLoader
from tests.harness import wait_until


class Gated:
    """It counts its reads, and example `slow` waits until the gate opens."""

    def __init__(self, example_bytes, slow=None):
        self.example_bytes, self.slow = example_bytes, slow
        self.gate, self.reads = multiprocessing.Event(), multiprocessing.Value("i", 0)

    def __len__(self):
        return 1000

    def __getitem__(self, index):
        if index == self.slow:
            self.gate.wait()
        with self.reads.get_lock():
            self.reads.value += 1
        return index, torch.zeros(self.example_bytes, dtype=torch.uint8)


def take_slowly(batches, count):
    """As a loop whose every step outlasts the workers' work. Returns the indices."""
    taken, queue = [], batches._queue
    for _ in range(count):
        taken.append(next(batches)[0])
        wait_until(lambda: queue.feed.poll(0.01) or queue.ready() == len(queue.requests))
    return taken


@pytest.mark.parametrize(
    ("megabytes", "options", "ahead"),
    [(0.5, {}, 64), (7.9, {}, 16), (40, {}, 4), (0.5, {"prefetch_factor": 2}, 4)],
)
def test_idle_workers_build_a_reserve_that_is_bounded_in_batches_and_bytes(megabytes, options, ahead):
    dataset = Gated(int(megabytes * 2**20))
    assert take_slowly(iter(DataLoader(dataset, None, num_workers=2, **options)), 12) == list(range(12))
    assert dataset.reads.value == 12 + ahead


def test_the_loop_goes_on_while_a_slow_example_is_built():
    dataset = Gated(1 << 19, slow=80)
    batches = iter(DataLoader(dataset, None, num_workers=2))
    taken = take_slowly(batches, 12)
    taken += [next(batches)[0] for _ in range(12, 70)]
    wait_until(lambda: dataset.reads.value > 80)  # the other worker has passed it, ten steps before its turn
    dataset.gate.set()
    assert taken + [next(batches)[0] for _ in range(70, 100)] == list(range(100))


def test_busy_workers_are_asked_for_little_that_a_break_would_waste():
    dataset = Gated(1 << 19, slow=2)
    batches = iter(DataLoader(dataset, None, num_workers=1))
    next(batches), next(batches)
    assert len(batches._queue.requests) <= 5
    dataset.gate.set()
