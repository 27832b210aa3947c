"""A position in an `IterableDataset` gives the rest of the epoch that torch's loader would give."""

import itertools
import random
import warnings
from contextlib import nullcontext

import pytest
import torch
import torch.distributed as dist
from torch.utils import data
from torch.utils.data.datapipes.iter import IterableWrapper

from loader_workers import DataLoader, StokerError
from loader_workers.data.shards._base import Resumable
from tests.harness import Started
from tests.loader_workers.data_loader.differential import MARKS, Stream, outcomes, seed_globals, seeded
from tests.loader_workers.streams.streams import (
    CountsEnds,
    Deaths,
    Noisy,
    Stateful,
    Unseeded,
    epochs,
    noisy_loader,
    rest,
    resumed,
    state_after,
    under_torch,
)

pytestmark = [pytest.mark.filterwarnings("error:DataLoader. "), *MARKS]
WORKERS = pytest.mark.parametrize(("workers", "persistent"), [(0, False), (2, False), (2, True)])


@pytest.mark.parametrize(
    ("workers", "persistent", "batch_size", "taken"),
    [(0, False, 2, 1), (0, False, None, 11), (2, False, 2, 1), (2, False, None, 11), (2, True, 2, 5)],
)
def test_the_rest_of_a_later_epoch_and_the_next_one_are_torchs(workers, persistent, batch_size, taken):
    def make(kind=DataLoader):
        return noisy_loader(kind, Noisy((13, 4)), batch_size, workers, persistent_workers=persistent)

    expected = under_torch(make, [None] * 3)
    assert resumed(make(), state_after(make(), taken, [None]), [None] * 2) == rest(expected[1:], taken)


@pytest.mark.parametrize("stream", [Noisy, CountsEnds])
@pytest.mark.parametrize("taken", [None, 0, 3])
def test_persistent_workers_resume_with_what_earlier_epochs_left_in_them(stream, taken):
    def make(kind=DataLoader):
        return noisy_loader(kind, stream(), persistent_workers=True)

    expected = under_torch(make, [None, 1, None, None])
    state = state_after(make(), taken, [None, 1])
    assert resumed(make(), state) == (expected[3:] if taken is None else rest(expected[2:3], taken))


@pytest.mark.parametrize("workers", [0, 2])
def test_a_resumed_loop_can_be_saved_again_and_survives_a_death(workers):
    def make(kind=DataLoader, deaths=lambda *_: None):
        return noisy_loader(kind, Noisy((13, 4), deaths), workers=workers)

    second = make(deaths=Deaths(2 if workers else 0))
    resumed(second, state_after(make(), 3), [2])
    assert resumed(make(), second.state_dict()) == rest(under_torch(make), 5)


def test_out_of_order_the_rest_is_what_had_not_come():
    def make():
        return DataLoader(Stream(lambda worker: range(worker, 40, 2)), None, num_workers=2, in_order=False)

    first, second = make(), make()
    early = list(itertools.islice(first, 15))
    second.load_state_dict(first.state_dict())
    assert sorted(early + list(second)) == list(range(40))


@pytest.mark.parametrize("workers", [0, 1])
def test_a_failed_batch_is_tried_again_only_if_the_loop_ended_on_it(workers):
    def make():
        return DataLoader(
            Stream(lambda _: range(4)), None, collate_fn=lambda n: 6 // (n - 1), num_workers=workers
        )

    for steps, remaining in (2, [ZeroDivisionError, 6, 3]), (3, [3]):
        first, second = make(), make()
        outcomes(first, steps)
        second.load_state_dict(first.state_dict())
        assert outcomes(second) == remaining


def test_with_no_workers_the_programs_generators_stay_unless_the_stream_goes_on_drawing():
    def make():
        return DataLoader(Stream(lambda _: torch.randperm(12).tolist()), 2)

    first, second = make(), make()
    iterator = iter(first)
    next(iterator), next(iterator), torch.rand(3)
    second.load_state_dict(first.state_dict())
    seed_globals(7)
    assert torch.cat(list(second)).tolist() == torch.cat(list(iterator)).tolist()
    assert (torch.rand(()), random.random()) == (
        torch.rand((), generator=seeded(7)),
        random.Random(7).random(),
    )


@pytest.mark.parametrize("workers", [0, 1])
def test_the_data_set_gets_its_epoch_back(workers):
    class ByEpoch(data.IterableDataset):
        epoch = 0

        def set_epoch(self, epoch):
            self.epoch = epoch

        def __iter__(self):
            return iter(range(self.epoch, self.epoch + 3))

    first, second = (DataLoader(ByEpoch(), None, num_workers=workers) for _ in range(2))
    first.dataset.set_epoch(5)
    second.load_state_dict(state_after(first, 1))
    assert list(second) == [6, 7]


@pytest.mark.parametrize(("workers", "persistent"), [(0, False), (1, False), (1, True)])
@pytest.mark.parametrize(("buffer", "forgets"), [(1, False), (16, True)])
def test_a_sources_state_is_used_only_if_it_is_proven_and_leaves_later_epochs_whole(
    workers, persistent, buffer, forgets
):
    reads = Deaths(0)

    def make(kind=DataLoader):
        options = {"worker_init_fn": None, "persistent_workers": persistent}
        return noisy_loader(kind, Stateful(lambda: reads(), buffer, forgets), 8, workers, **options)

    taken = 48
    expected, loader = under_torch(make, [None] * 2), make()
    loader.load_state_dict(state_after(make(), taken))
    reads.calls.value = 0
    got = epochs(loader)
    if not persistent and workers:  # otherwise it is first tried on a copy, which reads too
        assert (reads.calls.value < 400) == (buffer == 1)
    assert got + epochs(loader) == rest(expected, taken)


class Counted(Resumable):
    def __init__(self, starts):
        super().__init__()
        self.starts = starts

    def open(self, partition, cursor=None):
        self.starts.calls.value += cursor is None
        return CountedRows(partition, cursor or 0)


class CountedRows:
    def __init__(self, partition, cursor):
        self.partition, self.next = partition, cursor

    def __next__(self):
        if self.next == 200:
            raise StopIteration
        self.next += 1
        return self.next, self.partition.number, self.partition.seed % 1000

    def cursor(self):
        return self.next

    def close(self):
        pass


@WORKERS
def test_stokers_own_source_is_not_read_from_its_start(workers, persistent):
    starts = Deaths(0)

    def make(kind=DataLoader):
        return kind(
            Counted(starts), 8, num_workers=workers, persistent_workers=persistent, generator=seeded()
        )

    expected, state, loader = under_torch(make, [None] * 2), state_after(make(), 20), make()
    starts.calls.value = 0
    got = resumed(loader, state)
    assert starts.calls.value == (2 if persistent else not workers)  # the copy's, to see that it forgets
    assert got + epochs(loader) == rest(expected, 20)


def test_an_iterators_state_is_used_too():
    class Rows:
        def __init__(self):
            self.next = 0

        def __next__(self):
            reads()
            self.next += 1
            return self.next

        def state_dict(self):
            return {"next": self.next}

        def load_state_dict(self, state):
            self.next = state["next"]

    class Source(data.IterableDataset):
        def __iter__(self):
            return Rows()

    reads, loader = Deaths(0), DataLoader(Source(), 32, num_workers=1)
    loader.load_state_dict(state_after(DataLoader(Source(), 32, num_workers=1), 60))
    reads.calls.value = 0
    assert next(iter(loader))[0] == 60 * 32 + 1 and reads.calls.value < 60 * 32


@WORKERS
def test_a_stream_that_does_not_repeat_itself_is_refused_unless_it_may_skip(workers, persistent):
    def make(**options):
        return DataLoader(Unseeded(), 8, num_workers=workers, persistent_workers=persistent, **options)

    state, whole = state_after(make(), 3), 8 * max(workers, 1)
    loader = make()
    loader.load_state_dict(state)
    for _ in range(2):
        with pytest.raises(StokerError, match=r"does not give the saved batches.* seed.*check_batches=False"):
            iter(loader)
    with pytest.warns(UserWarning, match="repeated and missed once 3 batches are skipped"):
        assert len(resumed(make(check_batches=False), state)[0][1]) == whole - 3


def numbers(workers=0, **options):
    return DataLoader(Stream(lambda _: range(4)), None, num_workers=workers, **options)


def test_another_number_of_workers_is_refused_in_the_middle_of_an_epoch():
    state = state_after(numbers(), 1)
    with pytest.raises(StokerError, match="saved with num_workers=0, and this loader has 1"):
        numbers(1).load_state_dict(state)
    with pytest.warns(UserWarning, match="starts again"):
        assert resumed(numbers(1, check_batches=False), state) == epochs(numbers())
    assert resumed(numbers(1), state_after(numbers(), None)) == epochs(numbers())


def test_a_data_pipe_starts_its_epoch_again_only_if_it_may():
    def make(**options):
        return DataLoader(IterableWrapper(range(4)), **options)

    state = state_after(make(), 1)
    with pytest.raises(StokerError, match=r"DataPipe is not saved.*check_batches=False"):
        make().load_state_dict(state)
    with pytest.warns(UserWarning, match="starts again from its first batch, not after 1"):
        assert resumed(make(check_batches=False), state) == epochs(make())


def test_with_no_workers_a_state_from_before_the_first_batch_has_the_epochs_order():
    first, second = (DataLoader(Stream(lambda _: torch.randperm(12).tolist()), None) for _ in range(2))
    batches = iter(first)
    second.load_state_dict(first.state_dict())
    expected = list(batches)
    seed_globals(7)
    assert list(second) == expected and random.random() == random.Random(7).random()


def on_two_ranks(words):
    dist.init_process_group("gloo")
    rank = dist.get_rank()

    def run(stream, shares_state, checks=False):
        seed_globals(rank)
        first, second = (
            DataLoader(stream, None, num_workers=1, multiprocessing_context="fork", check_batches=checks)
            for _ in range(2)
        )
        next(iter(first))
        states = [first.state_dict()]
        if shares_state:
            dist.broadcast_object_list(states)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            second.load_state_dict(states[0])
            return list(second), "".join(
                str(one.message) for one in caught if "DataLoader:" in str(one.message)
            )

    own_rows = Stream(lambda _: range(rank, 6, 2))
    assert run(own_rows, False, checks=True) == ([2 + rank, 4 + rank], "")
    with pytest.raises(StokerError, match="each rank save its own") if rank else nullcontext():
        run(own_rows, True, checks=True)
    rows, warning = run(own_rows, True)
    assert rows == [2 + rank, 4 + rank] and ("cannot check" in warning) == (rank == 1)
    rows, warning = run(Stream(lambda _: [random.SystemRandom().random()] * 3), True)
    assert len(rows) == 2 and warning
    both = [None, None]
    dist.all_gather_object(both, run(Stream(lambda _: [random.random()] * 3), True)[0])
    assert both[0] != both[1]


def test_ranks_resume_with_equally_many_batches_and_never_the_same_draws():
    Started(f"{__name__}:on_two_ranks", [], ranks=2).finish(check=True)
