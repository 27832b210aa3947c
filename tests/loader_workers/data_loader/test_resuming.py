"""A saved position gives the rest of the unbroken run's epoch."""

import io
import json
import random
import warnings
from contextlib import nullcontext
from itertools import islice
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch.utils import data

from loader_workers import DataLoader, StokerError
from tests.harness import Started
from tests.loader_workers.data_loader.noisy import (
    Noisy,
    WithOwnGenerator,
    rows,
    seed_globals,
    seed_worker,
    seeded,
)

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")
SIZE = 40


class Own:
    def __len__(self):
        return SIZE


class CountsEpochs(Own):
    def __init__(self):
        self.calls = 0

    def __iter__(self):
        self.calls += 1
        return iter(np.random.default_rng(self.calls).permutation(SIZE).tolist())


class ShufflesInPlace(Own):
    def __init__(self):
        self.order, self.rng = list(range(SIZE)), random.Random(3)

    def __iter__(self):
        self.rng.shuffle(self.order)
        yield from self.order


class PlansInSetEpoch(Own):
    def __init__(self):
        self.set_epoch(0)

    def set_epoch(self, epoch):
        self._epoch, self.plan = epoch, tuple(np.random.default_rng(epoch).permutation(SIZE))

    def __iter__(self):
        return iter(self.plan)


class DrawsAsItGoes(Own):
    def __init__(self, draw):
        self.draw = draw

    def __iter__(self):
        return (int(self.draw() * SIZE) for _ in range(SIZE))


SAMPLERS = {
    "in order": lambda: {},
    "shuffled": lambda: {"shuffle": True},
    "with replacement": lambda: {"sampler": data.RandomSampler(range(SIZE), True, generator=seeded(5))},
    "weighted": lambda: {
        "sampler": data.WeightedRandomSampler(range(1, SIZE + 1), SIZE, generator=seeded(5))
    },
    "distributed": lambda: {"sampler": data.DistributedSampler(range(2 * SIZE), 2, 1)},
    "counts epochs": lambda: {"sampler": CountsEpochs()},
    "shuffles in place": lambda: {"sampler": ShufflesInPlace()},
    "plans in set_epoch": lambda: {"sampler": PlansInSetEpoch()},
}


def make(sampler="shuffled", dataset=None, **options):
    options = {"batch_size": 6, "generator": seeded(), **SAMPLERS[sampler](), **options}
    return DataLoader(dataset or Noisy(2 * SIZE if sampler == "distributed" else SIZE), **options)


def set_epoch(loader, epoch):
    getattr(loader.sampler, "set_epoch", int)(epoch)


def unbroken(loader, epochs=3):
    """Each epoch's batches, and the states after 0, 1, ... of them and after the loop."""
    batches, states = [], []
    for epoch in range(epochs):
        set_epoch(loader, epoch)
        iterator = iter(loader)
        batches.append([])
        states.append([loader.state_dict()])
        for batch in iterator:
            batches[-1].append(batch.tolist())
            states[-1].append(loader.state_dict())
        states[-1].append(loader.state_dict())
    return batches, json.loads(json.dumps(states))


def resumed(loader, state):
    seed_globals(99)
    loader.load_state_dict(state)
    return rows(loader)


@pytest.mark.parametrize("sampler", SAMPLERS)
@pytest.mark.parametrize("workers", [0, 2])
def test_every_position_gives_the_rest_of_its_epoch_and_the_next(sampler, workers):
    batches, states = unbroken(make(sampler, num_workers=workers))
    for epoch in 0, 1:
        for taken, state in enumerate(states[epoch]):
            loader = make(sampler)
            if taken <= len(batches[epoch]):
                assert resumed(loader, state) == batches[epoch][taken:], (epoch, taken)
            else:
                loader.load_state_dict(state)
            set_epoch(loader, epoch + 1)
            assert rows(loader) == batches[epoch + 1], (epoch, taken)


@pytest.mark.parametrize(("before", "after"), [(0, 3), (2, 1), (3, 2)])
def test_the_number_of_workers_may_change_and_no_earlier_example_is_read(before, after):
    batches, states = unbroken(make(num_workers=before))
    reads = torch.zeros(SIZE).share_memory_()
    assert resumed(make(dataset=Noisy(SIZE, reads), num_workers=after), states[1][3]) == batches[1][3:]
    assert reads.nonzero().flatten().tolist() == sorted(row[0] for batch in batches[1][3:] for row in batch)
    assert reads.max() == 1


def test_a_position_in_a_deep_queue_resumes():
    loader = make(dataset=Noisy(2000), batch_size=2, num_workers=2)
    iterator = iter(loader)
    rows(islice(iterator, 700))
    state = loader.state_dict()
    assert resumed(make(dataset=Noisy(2000), batch_size=2, num_workers=1), state) == rows(iterator)


@pytest.mark.parametrize("taken", [2, -1])
def test_persistent_workers_resume_into_later_epochs(taken):
    options = {"num_workers": 2, "persistent_workers": True}
    batches, states = unbroken(make(**options))
    loader = make(**options)
    next(iter(loader))
    loader.load_state_dict(states[1][taken])
    assert rows(loader) + rows(loader) * (taken > 0) == batches[1][taken:] * (taken > 0) + batches[2]


@pytest.mark.parametrize("sampler", ["counts epochs", "shuffles in place", "distributed"])
def test_a_loader_goes_back_to_its_own_earlier_position(sampler):
    loader = make(sampler)
    batches, states = unbroken(loader)
    assert resumed(loader, states[0][2]) == batches[0][2:]


def test_a_resumed_epoch_can_be_saved_again_even_before_its_first_batch():
    batches, states = unbroken(make(num_workers=2))
    state = states[1][1]
    for taken in range(1, 5):
        loader = make()
        loader.load_state_dict(state)
        assert loader.state_dict() == state
        assert next(iter(loader)).tolist() == batches[1][taken]
        state = loader.state_dict()


@pytest.mark.parametrize("restores", [False, True])
def test_with_no_workers_a_state_from_before_the_first_batch_has_the_epochs_order(restores):
    first, second = make(generator=None), make(generator=None)
    batches = iter(first)
    state, generator = first.state_dict(), torch.get_rng_state()
    expected = rows(batches), torch.rand(())
    second.load_state_dict(state)
    if restores:
        torch.set_rng_state(generator)
    assert (rows(second), torch.rand(())) == expected


@pytest.mark.parametrize("options", [{}, {"num_workers": 1, "persistent_workers": True}])
def test_an_iterator_that_gives_no_batch_leaves_the_loaded_position(options):
    batches, states = unbroken(make(**options), epochs=2)
    for taken, expected in (3, batches[0][3:]), (-1, batches[1]):
        loader = make(**options)
        loader.load_state_dict(states[0][taken])
        iter(loader)
        assert rows(loader) == expected


def test_later_epochs_follow_a_global_generator_that_the_caller_restores():
    def train(loader, stop=None):
        return [(batch.tolist(), torch.rand(()).item()) for batch in islice(loader, stop)]

    torch.manual_seed(1)
    loader = make(generator=None, num_workers=2)
    whole = train(loader) + train(loader)
    torch.manual_seed(1)
    first = train(loader, 3)
    file = io.BytesIO()
    torch.save([loader.state_dict(), torch.get_rng_state()], file)
    state, generator = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    loader = make(generator=None)
    loader.load_state_dict(state)
    torch.set_rng_state(generator)
    assert first + train(loader) + train(loader) == whole


@pytest.mark.parametrize("draw", [random.random, np.random.rand, lambda: torch.rand(())])
def test_a_sampler_that_draws_from_a_global_generator_as_it_goes_resumes(draw):
    options = {"batch_size": 4, "generator": seeded()}
    batches, states = unbroken(DataLoader(Noisy(), sampler=DrawsAsItGoes(draw), num_workers=1, **options))
    assert (
        resumed(DataLoader(Noisy(), sampler=DrawsAsItGoes(draw), **options), states[1][2]) == batches[1][2:]
    )


def test_batches_taken_out_of_order_do_not_come_again():
    first_taken = torch.multiprocessing.Event()

    class SlowStart(Noisy):
        def __getitem__(self, i):
            if i == 0:
                first_taken.wait()
            return super().__getitem__(i)

    loader = DataLoader(SlowStart(), 4, num_workers=2, in_order=False, generator=seeded())
    iterator = iter(loader)
    early = rows(islice(iterator, 2))
    state = loader.state_dict()
    first_taken.set()
    assert early[0][0][0] == 4
    assert sorted(early + resumed(DataLoader(Noisy(), 4), state)) == rows(
        DataLoader(Noisy(), 4, generator=seeded())
    )


@pytest.mark.parametrize("workers", [0, 2])
def test_a_batch_that_failed_is_tried_again_on_resuming(workers):
    loader = DataLoader({0: 0, 1: 1, 3: 3}, sampler=range(4), num_workers=workers)
    with pytest.raises(KeyError):
        list(loader)
    again = DataLoader({0: 0, 2: 2, 3: 3}, sampler=range(4))
    assert resumed(again, loader.state_dict()) == [[2], [3]]


@pytest.mark.parametrize("workers", [0, 2])
def test_a_generator_of_the_data_sets_own_resumes_at_the_same_number_of_workers(workers):
    def loader(workers):
        return make(dataset=WithOwnGenerator(), num_workers=workers, worker_init_fn=seed_worker)

    batches, states = unbroken(loader(workers))
    for taken in 1, 3:
        again = loader(workers)
        assert resumed(again, states[1][taken]) + rows(again) == batches[1][taken:] + batches[2]
    with pytest.warns(UserWarning, match=f"only on the same rank and with num_workers={workers}"):
        loader(1).load_state_dict(states[1][3])


def test_the_data_sets_own_generator_resumes_after_a_break_and_before_any_batch():
    def loader(**options):
        return make(dataset=WithOwnGenerator(), worker_init_fn=seed_worker, **options)

    for options, taken in ({"num_workers": 2, "persistent_workers": True}, 1), ({}, 0):
        first = loader(**options)
        next(iter(first))
        iterator = iter(first)
        rows(islice(iterator, taken))
        state = first.state_dict()
        assert resumed(loader(**options), state) == rows(iterator)


def test_a_list_that_the_user_shuffles_stays_the_samplers():
    def run(state=None):
        order, epochs = list(range(8)), []
        loader = DataLoader(range(8), 2, sampler=order)
        for epoch in range(2):
            random.Random(epoch).shuffle(order)
            if state and not epoch:
                loader.load_state_dict(state)
            epochs.append([(batch.tolist(), loader.state_dict()) for batch in loader])
        return epochs

    whole = run()
    assert [batch for batch, _ in run(whole[0][1][1])[1]] == [batch for batch, _ in whole[1]]


def test_a_sampler_that_fills_one_list_again_resumes():
    class Refills:
        def __iter__(self):
            keys = []
            for start in range(0, 12, 2):
                keys[:] = start, start + 1
                yield keys

    loader = DataLoader(range(12), batch_sampler=Refills(), num_workers=2)
    next(iter(loader))
    assert resumed(loader, loader.state_dict()) == [[n, n + 1] for n in range(2, 12, 2)]


def test_another_ranks_state_from_another_number_of_ranks_is_refused():
    state = unbroken(make(), epochs=1)[1][0][2] | {"rank": 3, "ranks": 4}
    with pytest.raises(StokerError, match="ranks is 4 in the saved state"):
        make().load_state_dict(state)


def test_keys_that_are_objects_are_compared_too():
    def loader(*numbers):
        return DataLoader(Echo(), None, sampler=(SimpleNamespace(number=n) for n in numbers))

    class Echo:
        def __getitem__(self, key):
            return torch.tensor(key.number)

    first = loader(1, 2, 3)
    next(iter(first))
    assert resumed(loader(1, 2, 3), first.state_dict()) == [2, 3]
    with pytest.raises(StokerError, match="does not give the saved epoch's keys"):
        resumed(loader(3, 2, 1), first.state_dict())


def test_other_batches_are_refused_in_the_middle_of_an_epoch_only():
    _, states = unbroken(make(), epochs=1)
    for other, message in (make(batch_size=5), "batch_size is 6"), (make(dataset=Noisy(41)), "length is 40"):
        with pytest.raises(StokerError, match=f"{message} in the saved state"):
            other.load_state_dict(states[0][2])
        assert len(resumed(other, states[0][-1])) == len(other)
    with pytest.raises(StokerError, match="does not give the saved epoch's keys again"):
        resumed(make("in order"), states[0][2])
    with pytest.raises(
        StokerError, match=r"not a state of loader_workers.DataLoader; it has the keys \['taken'\]"
    ):
        make().load_state_dict({"taken": 3})
    with pytest.raises(StokerError, match="has the format 2"):
        make().load_state_dict(states[0][2] | {"format": 2})


def test_a_sampler_that_does_not_repeat_is_refused_or_skipped_with_a_warning():
    def loader(**options):
        return DataLoader(Noisy(), 4, sampler=DrawsAsItGoes(random.SystemRandom().random), **options)

    state = unbroken(loader(), epochs=1)[1][0][3]
    with pytest.raises(StokerError, match="check_batches=False"):
        resumed(loader(), state)
    with pytest.warns(UserWarning, match="repeated and missed"):
        assert len(resumed(loader(check_batches=False), state)) == 7


def with_rank_0s_state(words):
    dist.init_process_group("gloo")
    rank = dist.get_rank()

    def run(loader):
        seed_globals(0)
        batches, states = unbroken(loader())
        shared = [states[1][2]]
        dist.broadcast_object_list(shared)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            seed_globals(0)
            again = loader()
            again.load_state_dict(shared[0])
            rest = rows(again)
        everyone = [None, None]
        dist.all_gather_object(everyone, rest)
        assert not {row[1] for batch in everyone[0] for row in batch} & {
            row[1] for batch in everyone[1] for row in batch
        }
        assert everyone[0] != everyone[1]
        return rest == batches[1][2:], "".join(str(one.message) for one in caught)

    def shared_out():
        return DataLoader(Noisy(), 4, sampler=data.DistributedSampler(range(SIZE)), num_workers=1)

    def seeded_apart(**options):
        return DataLoader(Noisy(), 4, shuffle=True, generator=seeded(rank), **options)

    assert run(shared_out) == (True, "")
    same, warning = run(lambda: seeded_apart(check_batches=False))
    assert (same, "its order" in warning) == (rank == 0, rank == 1)
    shared = [unbroken(seeded_apart(), epochs=1)[1][0][2]]
    dist.broadcast_object_list(shared)
    with pytest.raises(StokerError, match="seeded differently") if rank else nullcontext():
        resumed(seeded_apart(), shared[0])


def test_rank_0s_state_resumes_every_rank_and_never_gives_two_the_same_data():
    assert Started(f"{__name__}:with_rank_0s_state", [], ranks=2).finish(check=True).code == 0
