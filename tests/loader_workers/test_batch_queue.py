import json
import multiprocessing
import os
import random
import sys
import time

import numpy as np
import psutil
import pytest
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, TensorDataset

from loader_workers import BatchQueue, StokerError, current
from loader_workers.fleet.waiting import Timeouts
from tests.harness import Started, loader_host, wait_until


class Noisy:
    """Draws from every generator that Stoker seeds."""

    def __len__(self):
        return 50

    def __getitem__(self, i):
        return i, random.random(), np.random.rand(), torch.rand(2), current().epoch


def listed(batches):
    return [[part.tolist() for part in batch] for batch in batches]


def own_loaders():
    return [
        child for child in psutil.Process().children(recursive=True) if child.name().startswith("stoker-")
    ]


class Doubled(TensorDataset):
    def __getitem__(self, i):
        return [2 * part for part in super().__getitem__(i)]


@pytest.mark.parametrize("kind", [TensorDataset, Doubled])
def test_rows_of_tensors_come_as_from_dataloader(kind):
    table = torch.arange(60.0).view(6, 10)
    labels = table[0].to(torch.uint16 if kind is TensorDataset else torch.int64)
    data = kind(table.T, labels, table[1] > 14, table.T[:, ::2].bfloat16(), torch.empty(10, 0))
    with BatchQueue(data, 4) as queue:
        batches = list(queue)
    assert {type(batch) for batch in batches} == {list}
    torch.testing.assert_close(batches, list(DataLoader(data, 4)), rtol=0, atol=0)


def test_batches_are_the_same_from_0_1_and_3_loaders():
    runs = []
    for loaders, size in (0, None), (1, 1), (3, 7):
        with BatchQueue(Noisy(), 8, shuffle=True, seed=3, loaders=loaders, queue_size=size) as queue:
            runs.append([listed(queue) for _ in range(2)])
    assert runs[0] == runs[1] == runs[2]
    for number, epoch in enumerate(runs[0]):
        assert sorted(i for batch in epoch for i in batch[0]) == list(range(50))
        assert {e for batch in epoch for e in batch[4]} == {number}
    for generator in 1, 2, 3:
        assert len({str(batch[generator][0]) for epoch in runs[0] for batch in epoch}) == 14


@pytest.mark.parametrize("drop_last", [False, True])
def test_it_gives_what_dataloader_gives(drop_last):
    data = [(torch.full((3,), i), i) for i in range(10)]
    reference = DataLoader(data, 4, drop_last=drop_last)
    with BatchQueue(data, 4, drop_last=drop_last) as queue:
        assert len(queue) == len(reference) and listed(queue) == listed(reference)


class Counted:
    def __init__(self):
        self.built = multiprocessing.RawArray("i", 200)

    def __len__(self):
        return 200

    def __getitem__(self, i):
        self.built[i] += 1
        return i


@pytest.mark.parametrize("size", [1, 5])
def test_loaders_run_ahead_by_the_queue_size_and_no_further(size):
    data = Counted()
    with BatchQueue(data, 1, loaders=3, queue_size=size) as queue:
        batches = iter(queue)
        next(batches)
        wait_until(lambda: sum(data.built) >= size)
        for taken in range(2, 150):
            next(batches)
            assert not any(data.built[taken + size :])


@pytest.mark.parametrize("loaders", [0, 2])
def test_kept_batches_and_views_of_them_stay_intact(loaders):
    data = [{"tensor": torch.full((500,), i), "array": np.full(500, i)} for i in range(120)]
    with BatchQueue(data, 1, loaders=loaders, queue_size=2, collate_fn=lambda rows: rows[0]) as queue:
        pick = [lambda b: b["tensor"][3:5], lambda b: b["array"][::7].T, lambda b: b["tensor"].numpy()]
        kept = [pick[i % 3](batch) for i, batch in enumerate(queue)]
        descriptors = psutil.Process().num_fds()
        hoard = [list(queue) for _ in range(3)]
        assert psutil.Process().num_fds() <= descriptors
    assert all((view == i).all() for i, view in enumerate(kept))
    assert all((batch["tensor"] == i).all() for epoch in hoard for i, batch in enumerate(epoch))


def test_slots_are_shared_memory_and_are_used_again():
    with BatchQueue(torch.zeros(400, 10), 2, loaders=2, queue_size=4) as queue:
        addresses = {batch.data_ptr() for batch in queue}
        maps = [line.split()[0].split("-") for line in open("/proc/self/maps") if "memfd:stoker" in line]  # noqa: SIM115
    assert len(addresses) <= 8
    assert all(any(int(low, 16) <= address < int(high, 16) for low, high in maps) for address in addresses)


def test_batches_that_outgrow_their_slots_arrive_whole():
    sizes = [10, 3_000_000, 5, 9_000_000, 0, 9_000_000, 70_000] * 2
    grow = lambda rows: np.full(sizes[rows[0]], rows[0], np.uint8)  # noqa: E731
    with BatchQueue(range(len(sizes)), loaders=2, queue_size=2, collate_fn=grow) as queue:
        for i, batch in enumerate(queue):
            assert len(batch) == sizes[i] and (batch == i).all()


def test_a_loop_after_a_break_starts_the_next_epoch():
    with BatchQueue(Noisy(), 8, True, loaders=0) as queue:
        epochs = [listed(queue) for _ in range(4)]
    with BatchQueue(Noisy(), 8, True) as queue:
        for _ in queue:
            assert queue.epoch == 0
            break
        assert queue.epoch == 1 and queue.state_dict()["taken"] == 1
        assert listed(queue) == epochs[1] and queue.epoch == 2
        for number, _ in enumerate(queue):
            if number == len(queue) - 1:
                break
        assert queue.epoch == 3 and listed(queue) == epochs[3]


@pytest.mark.parametrize("taken", [0, 3, 25])
def test_a_saved_position_goes_on_without_reading_earlier_examples(taken):
    with BatchQueue(Counted(), 8, True, loaders=1) as queue:
        batches = iter(queue)
        before = [next(batches).tolist() for _ in range(taken)]
        state = json.loads(json.dumps(queue.state_dict()))
        rest = [batch.tolist() for batch in (batches if taken < 25 else queue)]
    data = Counted()
    with BatchQueue(data, 8, True, loaders=2, queue_size=1) as queue:
        queue.load_state_dict(state)
        assert queue.epoch == taken // 25
        compared = before[0] if taken else []  # the first batch, built twice
        assert {i: n for i, n in enumerate(data.built) if n} == dict.fromkeys(compared, 2)
        batches = iter(queue)
        assert next(batches).tolist() == rest[0] and sum(data.built) <= 16 + 2 * len(compared)
        assert [batch.tolist() for batch in batches] == rest[1:]
    assert len(before + rest) % 25 == 0


def test_a_position_in_other_batches_is_refused():
    with (
        BatchQueue(range(9), 2, loaders=0) as queue,
        pytest.raises(StokerError, match="batch_size is 3 in the"),
    ):
        queue.load_state_dict({**queue.state_dict(), "batch_size": 3})


@pytest.mark.parametrize("loaders", [0, 1])
def test_the_users_random_numbers_are_left_alone(loaders):
    before = torch.get_rng_state(), random.getstate(), np.random.get_state()[1]
    with BatchQueue(Noisy(), 8, loaders=loaders) as queue:
        list(queue)
    assert torch.equal(before[0], torch.get_rng_state()) and before[1] == random.getstate()
    assert np.array_equal(before[2], np.random.get_state()[1])


class Faulty:
    def __len__(self):
        return 200

    def __getitem__(self, i):
        return 1 / (i - 137)


class FaultyInBulk(Faulty):
    def __getitems__(self, ids):
        return [self[i] for i in ids]


@pytest.mark.parametrize("loaders", [0, 1])
@pytest.mark.parametrize("data", [Faulty(), FaultyInBulk()])
def test_a_failing_example_is_named_with_its_traceback_in_its_turn(data, loaders):
    seen = 0
    with pytest.raises(StokerError, match=r"(?s)example 137 .*1 / \(i - 137\).*ZeroDivisionError"):
        for _ in BatchQueue(data, 10, loaders=loaders):
            seen += 1
    assert seen == 13


@pytest.mark.parametrize(
    ("data", "message"), [([], "is empty"), (object(), "or else must be an IterableDataset")]
)
def test_what_is_no_data_set_is_refused(data, message):
    with pytest.raises(StokerError, match=message):
        BatchQueue(data)


def test_loaders_do_not_share_a_position_in_an_open_file(tmp_path):
    (tmp_path / "data").write_bytes(bytes(range(256)))
    with (tmp_path / "data").open("rb", buffering=0) as file:

        def read(rows):
            file.seek(rows[0])
            return file.read(1)[0]

        with BatchQueue(range(256), loaders=2, collate_fn=read) as queue:
            assert list(queue) == list(range(256))
        assert file.tell() == 0


def test_closing_or_dropping_a_queue_ends_its_processes():
    before = len(own_loaders())
    for end in BatchQueue.close, lambda queue: None:
        queue = BatchQueue(range(10), loaders=2)
        next(iter(queue))
        assert len(own_loaders()) >= 3
        end(queue)
        del queue
        assert len(own_loaders()) <= before


def squares():
    return [i * i for i in range(10)]


def test_with_loader_hosts_the_data_need_not_be_here():
    with BatchQueue(None, 6, loaders=[loader_host(f"{__name__}:squares").address]) as queue:
        assert [batch.tolist() for batch in queue] == [squares()[:6], squares()[6:]]


def large(dtype: str):
    return np.arange(24 * 40_000).astype(dtype).reshape(24, -1)


@pytest.mark.parametrize(("dtype", "alignment"), [("uint8", 8), ("int64", 8), ("float32", 64)])
def test_large_batches_from_a_host_are_aligned_writable_and_outlive_the_queue(dtype, alignment):
    host = loader_host(f"{__name__}:large", "--job.dtype", dtype)
    with BatchQueue(None, 8, loaders=[host.address]) as queue:
        kept = [batch.add_(1) for _ in range(8) for batch in queue]
    assert {batch.data_ptr() % alignment for batch in kept} == {0}
    assert np.array_equal(torch.cat(kept), np.tile(large(dtype) + 1, (8, 1)))


def share(_):
    dist.init_process_group("gloo")
    with BatchQueue(range(26), 4, shuffle=True, loaders=1) as queue:
        os.write(sys.stdout.fileno(), f"{json.dumps([len(queue), [b.tolist() for b in queue]])}\n".encode())
    dist.barrier()


def test_ranks_share_an_uneven_epoch_in_equally_many_batches():
    output = (
        Started("tests.loader_workers.test_batch_queue:share", [], ranks=3, split=True).finish(True).stdout
    )
    shares = [json.loads(line) for line in output.splitlines() if line.startswith("[3")]
    assert [len(batches) for _, batches in shares] == [3, 3, 3]
    assert sorted(i for _, batches in shares for batch in batches for i in batch) == list(range(26))


def test_a_read_has_a_deadline_and_names_its_batch():
    with BatchQueue(
        range(4), loaders=1, queue_size=1, collate_fn=lambda ids: time.sleep(99 * ids[0])
    ) as queue:
        batches = iter(queue)
        next(batches)
        queue._feed._timeouts = Timeouts(stall_seconds=0.3)  # only now, since starting may be slow
        with pytest.raises(StokerError, match="gave up waiting for batch 1 of train"):
            next(batches)


@pytest.mark.parametrize("loaders", [0, 1])
def test_a_batch_that_failed_is_not_counted_as_taken(loaders):
    with BatchQueue([0, 1, 2, 3, None, 5], 2, loaders=loaders) as queue:
        with pytest.raises(StokerError, match="example 4"):
            list(queue)
        position = queue.state_dict()
    with BatchQueue(range(6), 2, loaders=loaders) as queue:
        queue.load_state_dict(position)
        assert [batch.tolist() for batch in queue] == [[4, 5]]
