"""`BatchQueue` on streams with no length."""

import io
import itertools
import json
import os
import random
import signal
import threading

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

from loader_workers import BatchQueue, StokerError, current
from loader_workers.server import counters, retries
from loader_workers.streams import resumable
from tests.harness import Started, loader_host
from tests.jobs.streamed import ROWS, Endless, Files, Unseeded, Whole


def contents(queue, count=None):
    return [(x.tolist(), numbers.tolist()) for x, _, numbers in itertools.islice(queue, count)]


def numbers_in(batches):
    return sorted(number for _, numbers in batches for number in numbers)


class Counting(IterableDataset):
    """Has a state, and counts the rows that it reads in this process. With `forgets`, its state lies."""

    reads = 0

    def __init__(self, size=400, forgets=False):
        self.size, self.forgets, self.next = size, forgets, 0

    def __iter__(self):
        worker, rng = get_worker_info(), random.Random(self.forgets or self.next)
        rows = range(worker.id, self.size, worker.num_workers)
        while self.next < len(rows):
            Counting.reads, self.next = Counting.reads + 1, self.next + 1
            yield torch.tensor([rng.random() if self.forgets else random.random()]), 0, rows[self.next - 1]

    def state_dict(self):
        return {"next": self.next}

    def load_state_dict(self, state):
        self.next = state["next"]


class Source(IterableDataset):
    def __init__(self, rows, **attributes):
        self.rows = rows
        vars(self).update(attributes)

    def __iter__(self):
        return iter(self.rows(self))


@pytest.fixture
def always_bookmark(monkeypatch):
    monkeypatch.setattr(resumable, "SHORTCUT_SHARE", float("inf"))


@pytest.mark.parametrize("source", [Files, Whole, Counting])
def test_epochs_hold_each_row_once_and_do_not_depend_on_the_loaders(source):
    with (
        BatchQueue(source(), 4, loaders=0, partitions=8) as here,
        BatchQueue(source(), 4, loaders=3, partitions=8) as queue,
    ):
        epochs = [contents(here), contents(here)]
        first = contents(itertools.islice(loop := iter(queue), 9))
        for cells in queue._feed.local.worker_counters:
            os.kill(cells[counters.PROCESS], signal.SIGKILL)
        assert [first + contents(loop), contents(queue)] == epochs and queue.epoch == 2
    assert numbers_in(epochs[0]) == numbers_in(epochs[1]) == list(range(400 if source is Counting else ROWS))
    assert epochs[0] != epochs[1] and len({tuple(x) for xs, _ in epochs[0] for x in xs}) == len(
        numbers_in(epochs[0])
    )


def test_the_order_is_that_of_torchs_dataloader_with_a_worker_for_each_partition():
    def rows(_):
        worker = get_worker_info()
        return range(100 * worker.id, 100 * worker.id + (7, 0, 18)[worker.id])

    for drop_last in False, True:
        expected = DataLoader(
            Source(rows), 4, num_workers=3, drop_last=drop_last, multiprocessing_context="fork"
        )
        with BatchQueue(Source(rows), 4, loaders=0, partitions=3, drop_last=drop_last) as queue:
            assert [batch.tolist() for batch in queue] == [batch.tolist() for batch in expected]


def test_a_split_by_stride_changes_no_row_and_no_random_number():
    results = []
    for partitions in None, 2, 5:
        with BatchQueue(Whole(), 4, loaders=0, partitions=partitions) as queue:
            results.append(contents(queue))
            assert queue.state_dict()["layout"]["split"] == ("stride" if partitions else "source")
    assert results[0] == results[1] == results[2]


@pytest.mark.parametrize("source", [Files, Whole, Endless, Counting, lambda: Counting(forgets=True)])
@pytest.mark.parametrize("taken", [0, 1, 23, 41])
def test_a_saved_position_goes_on_with_the_same_batches(source, taken, always_bookmark):
    def forever(queue):
        return itertools.chain.from_iterable(itertools.repeat(queue))

    # A position has its partitions, once there has been a batch.
    resumed = BatchQueue(source(), 4, loaders=0, partitions=None if taken else 8)
    with BatchQueue(source(), 4, loaders=0, partitions=8) as queue, resumed:
        contents(loop := forever(queue), taken)
        resumed.load_state_dict(json.loads(json.dumps(queue.state_dict())))
        assert contents(forever(resumed), 50) == contents(loop, 50)


@pytest.mark.parametrize(("forgets", "most", "least"), [(False, 24, 0), (True, 400, 320)])
def test_a_state_is_a_short_cut_only_if_it_leads_to_the_same_rows(forgets, most, least, always_bookmark):
    def open_queue():
        return BatchQueue(Counting(forgets=forgets), 4, loaders=0, partitions=1)

    with open_queue() as queue, open_queue() as resumed:
        contents(iter(queue), 80)
        resumed.load_state_dict(queue.state_dict())
        Counting.reads = 0
        assert numbers_in(contents(resumed, 1)) == [320, 321, 322, 323]
    assert least <= Counting.reads <= most


def test_a_position_is_refused_in_other_data(monkeypatch, always_bookmark):
    with BatchQueue(Files(), 4, loaders=0) as queue:
        contents(iter(queue), 20)
        state = queue.state_dict()
    with (
        BatchQueue(Files(), 4, loaders=0, partitions=2) as queue,
        pytest.raises(StokerError, match="partitions"),
    ):
        queue.load_state_dict(state)
    monkeypatch.setenv("FAULT_OFFSET", "1")
    with BatchQueue(Files(), 4, loaders=0) as queue, pytest.raises(StokerError, match="check_batches=False"):
        queue.load_state_dict(state)
        contents(queue)
    with BatchQueue(Files(), 4, loaders=0, check_batches=False) as queue:
        queue.load_state_dict(state)
        assert len(contents(queue)) == 20


def test_a_partition_sees_itself_as_a_worker_with_its_own_copy_and_no_rank(monkeypatch, tmp_path):
    def rows(source):
        worker = get_worker_info()
        source.seen.append(worker.id)
        assert worker.dataset is source and isinstance(source.tokens, np.memmap) and source.tokens.filename
        yield [*source.seen, worker.num_workers, source.epoch, current().epoch, int(os.environ["WORLD_SIZE"])]

    class WithEpoch(Source):
        def set_epoch(self, epoch):
            self.epoch = epoch

    monkeypatch.setenv("WORLD_SIZE", "4")
    tokens = np.memmap(tmp_path / "tokens", mode="w+", shape=8)
    source = WithEpoch(rows, seen=[], num_shards=3, tokens=tokens, lock=threading.Lock())
    with BatchQueue(source, loaders=0, collate_fn=lambda rows: rows[0]) as queue:
        assert [list(queue), list(queue)] == [
            [[at, 3, epoch, epoch, 1] for at in range(3)] for epoch in (0, 1)
        ]
    assert os.environ["WORLD_SIZE"] == "4" and get_worker_info() is None


def test_a_source_may_fill_one_buffer_with_each_whole_batch():
    def rows(_):
        buffer = np.zeros(3)
        for number in range(5):
            buffer[:] = number
            yield buffer

    with BatchQueue(Source(rows), loaders=0) as queue:
        assert [batch.sum() for batch in queue] == [0, 3, 6, 9, 12]


def test_an_io_error_is_retried_and_any_other_comes_in_its_turn(monkeypatch):
    errors = {30: ConnectionResetError("a blip")}

    def rows(_):
        for number in range(50):
            if error := errors.pop(number, None):
                raise error
            yield number if number != 45 else 1 / 0

    monkeypatch.setattr(retries, "EXAMPLE_PAUSES_SECONDS", (0, 0, 0))
    seen = []
    with (
        BatchQueue(Source(rows), 4, loaders=0) as queue,
        pytest.raises(StokerError, match=r"batch 11 .* failed"),
    ):
        for batch in queue:
            seen += batch.tolist()
    assert seen == list(range(44)) and not errors


class WholeUnseeded(Whole, Unseeded):
    pass


@pytest.mark.parametrize(("source", "partitions"), [(Unseeded, 3), (WholeUnseeded, None)])
def test_an_unseeded_source_gives_each_row_once_but_has_no_way_back(source, partitions):
    with BatchQueue(source(), 4, loaders=1, partitions=partitions, queue_size=2) as queue:
        with pytest.warns(match="give its shuffle a seed") as caught:
            assert numbers_in(contents(queue)) == list(range(ROWS))
        assert caught[0].filename == __file__
        queue.load_state_dict(queue.state_dict())  # from an epoch's end, nothing is read again
        assert numbers_in(contents(queue)) == list(range(ROWS))
        contents(loop := iter(queue), 1)
        os.kill(queue._feed.local.worker_counters[0][counters.PROCESS], signal.SIGKILL)
        with pytest.raises(StokerError, match=r"no way back .* check_batches"):
            contents(loop)
        state = queue.state_dict()
    with BatchQueue(Files(), 4, loaders=0) as seeded, pytest.raises(StokerError, match="no way back"):
        seeded.load_state_dict(state)
        contents(seeded)
    with BatchQueue(Files(), 4, loaders=0, check_batches=False) as seeded:
        seeded.load_state_dict(state)
        assert contents(seeded) and seeded.state_dict()["layout"]["repeats"]


@pytest.mark.gpu
def test_batches_arrive_on_the_gpu():
    source = Source(lambda _: (torch.full((1 << 18,), number) for number in range(21)))
    with BatchQueue(source, 2, device="cuda") as queue:
        taken = list(queue)
    assert torch.equal(torch.cat(taken), torch.stack(list(source)).cuda())


def test_an_io_error_at_a_partitions_end_does_not_move_the_epochs_end(monkeypatch):
    errors = [ConnectionResetError("a blip")]

    def rows(_):
        yield from range(40)
        if errors:
            raise errors.pop()

    monkeypatch.setattr(retries, "EXAMPLE_PAUSES_SECONDS", (0, 0, 0))
    with BatchQueue(Source(rows), 4, loaders=0) as queue:
        assert [len(list(queue)), len(list(queue)), errors] == [10, 10, []]


@pytest.mark.parametrize("generator", [random, np.random, torch])
def test_a_source_may_seed_a_global_generator_itself(generator):
    def draw():
        return torch.rand(()).item() if generator is torch else generator.random()

    def rows(_):
        worker = get_worker_info()
        (torch.manual_seed if generator is torch else generator.seed)(0)
        return (row for row in range(300) if int(draw() * worker.num_workers) == worker.id)

    with BatchQueue(
        Source(rows), 4, loaders=0, partitions=3, collate_fn=lambda rows: [draw(), rows][1]
    ) as queue:
        assert sorted(itertools.chain(*queue)) == list(range(300))


def test_copies_that_share_a_file_are_refused_unless_one_partition_will_do():
    file = io.StringIO("\n" * 200)

    def lines(_):
        file.seek(0)
        return (file.tell() for _ in iter(file.readline, ""))

    def own_lines(source):
        worker = get_worker_info()
        return itertools.islice(lines(source), worker.id, None, worker.num_workers)

    with BatchQueue(Source(own_lines, num_shards=2), 4, loaders=1) as queue:
        assert torch.cat(list(queue)).tolist() == list(range(1, 201))
    with BatchQueue(Source(own_lines), 4, partitions=2) as queue, pytest.raises(StokerError, match="disturb"):
        list(queue)


def test_a_source_of_whole_batches_needs_no_batch_size():
    source = Source(lambda _: [np.arange(3), np.arange(2)])
    with BatchQueue(source, None, loaders=0) as queue:
        assert [batch.tolist() for batch in queue] == [batch.tolist() for batch in DataLoader(source, None)]


def nothing_to_copy():
    return Source(lambda source: source.made, made=(number for number in range(3)))


@pytest.mark.parametrize(
    ("source", "arguments", "message"),
    [
        (Files(sizes=[0, 0]), {}, "the train data set is empty"),
        (Files(sizes=[1, 2]), {"drop_last": True}, "drop_last leaves no batch"),
        (Files(), {"shuffle": True}, "decides its own order"),
        (Files(), {"partitions": 0}, "a whole number from 1"),
        (Files(), {"split": "rank"}, "'source' or 'stride'"),
        (Unseeded(), {"split": "stride"}, "cannot be split by stride"),
        (WholeUnseeded(), {"partitions": 2}, "cannot be split by stride"),
        (range(9), {"partitions": 2}, "are for an IterableDataset"),
        (iter(range(9)), {}, "can be read only once"),
        (DataLoader(Files()), {}, "give its `dataset`"),
        (nothing_to_copy(), {}, "open its files, memory maps and generators in `__iter__`"),
        (Source(lambda _: [current().values["x"]]), {}, "use them in the collate function"),
    ],
)
def test_what_cannot_work_is_refused(source, arguments, message):
    with pytest.raises(StokerError, match=message), BatchQueue(source, 4, loaders=0, **arguments) as queue:
        list(queue)


def served():
    return Files()


def test_a_loader_host_serves_a_stream_to_two_queues_at_once():
    host = loader_host(f"{__name__}:served", workers=2)
    with (
        BatchQueue(Files(), 4, loaders=0) as here,
        BatchQueue(None, 4, loaders=[host.address]) as first,
        BatchQueue(Files(), 4, loaders=[host.address]) as second,
    ):
        for batches_of_each in zip(here, first, second, strict=True):
            assert len({str(contents([batch])) for batch in batches_of_each}) == 1
    with (
        BatchQueue(Files(sizes=[5]), 4, loaders=[host.address]) as other,
        pytest.raises(StokerError, match="differs"),
    ):
        list(other)


CASES = [
    (sizes, drop) for sizes in ([2], [13], [9, 0, 30, 1], [4] * 7, [25, 25, 25]) for drop in (False, True)
]


def share(words):
    dist.init_process_group("gloo")
    results = []
    for sizes, drop_last in CASES[:1] + CASES[2:]:
        with BatchQueue(Files(sizes=sizes), 4, loaders=1, drop_last=drop_last, partitions=9) as queue:
            epoch, states = [], []
            for batch in queue:
                epoch, states = epoch + contents([batch]), [*states, queue.state_dict()]
            for taken, state in list(enumerate(states, 1))[-3:-1]:
                queue.load_state_dict(state)
                assert contents(queue) == epoch[taken:]
            results.append([[numbers for _, numbers in epoch], states])
    reads = []
    with BatchQueue(Source(lambda _: (reads.append(0) or row for row in range(1201))), 4, loaders=0) as queue:
        assert len(list(queue)) == 101 and len(reads) < 1400  # cutting the tail reads nothing again
    queue = BatchQueue(Files(sizes=[9 + dist.get_rank()]), 4, loaders=0)
    with queue, pytest.raises(StokerError, match="not split by rank"):
        list(queue)
    with BatchQueue(Unseeded(), 4, loaders=0) as queue, pytest.raises(StokerError, match="cannot be checked"):
        list(queue)
    with open(f"{words[0]}/{dist.get_rank()}.json", "w") as file:
        json.dump(results, file)
    dist.barrier()


def test_ranks_get_equally_many_batches_and_each_row_once(tmp_path):
    Started(f"{__name__}:share", [tmp_path], ranks=3).finish(True)
    per_rank = [json.loads(path.read_text()) for path in tmp_path.iterdir()]
    for (sizes, drop_last), *results in zip(CASES[:1] + CASES[2:], *per_rank, strict=True):
        assert results[0][1] == results[1][1] == results[2][1]  # the states, and so the number of batches
        rows = [row for epoch, _ in results for batch in epoch for row in batch]
        if drop_last:
            assert len(set(rows)) == len(rows) == sum(size // 4 for size in sizes) // 3 * 12
        else:
            assert set(rows) == set(range(sum(sizes))) and len(rows) == max(sum(sizes), 3)
