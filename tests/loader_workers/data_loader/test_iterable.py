"""An `IterableDataset` gives the batches that it gives under torch, in the same order."""

import itertools

import pytest
import torch
import torch.distributed as dist
from torch.utils import data

from tests.loader_workers.data_loader.differential import (
    FORK,
    MARKS,
    PATIENCE_SECONDS,
    Stream,
    draw_globals,
    on_both,
    outcomes,
    seed_globals,
    seeded,
    warnings_of,
)

pytestmark = MARKS
WORKERS = pytest.mark.parametrize(("workers", "persistent"), [(0, False), (2, False), (2, True)])


def shares(*sizes):
    return Stream(lambda worker: range(100 * worker, 100 * worker + sizes[worker]))


@pytest.mark.parametrize("workers", [0, 3])
@pytest.mark.parametrize(("batch_size", "drop_last"), [(None, False), (3, False), (3, True)])
def test_uneven_workers_take_turns_until_all_have_ended(workers, batch_size, drop_last):
    def case(kind):
        options = {"num_workers": workers, "persistent_workers": bool(workers), "drop_last": drop_last}
        loader = kind(shares(4, 0, 17), batch_size, **options)
        return list(loader), list(loader)

    on_both(case)


@WORKERS
def test_an_empty_stream_gives_no_batch(workers, persistent):
    def case(kind):
        iterator = iter(kind(shares(0, 0), num_workers=workers, persistent_workers=persistent))
        return list(iterator), list(iterator)

    assert on_both(case) == ([], [])


@WORKERS
@pytest.mark.parametrize("own", [seeded, lambda: None], ids=["generator", "global"])
def test_draws_are_torchs_over_whole_and_broken_epochs(workers, persistent, own):
    def case(kind):
        stream, generator = Stream(lambda _: (draw_globals() for _ in range(20))), own()
        options = {"num_workers": workers, "persistent_workers": persistent, "generator": generator}
        loader = kind(stream, 2, collate_fn=lambda rows: [rows, draw_globals()], **options)
        return [
            (list(itertools.islice(loader, stop)), draw_globals(), torch.rand((), generator=generator))
            for stop in ([None, 3, 0, None] if persistent else [3, None])
        ]

    on_both(case)


def test_seeding_in_worker_init_fn_counts():
    stream = Stream(lambda _: [draw_globals()])
    on_both(lambda kind: list(kind(stream, None, num_workers=2, worker_init_fn=seed_globals)))


@WORKERS
def test_each_epoch_calls_iter_once_on_the_workers_copy(workers, persistent):
    class Counting(data.IterableDataset):
        calls = epoch = 0

        def __iter__(self):
            self.calls += 1
            return iter([(self.calls, self.epoch)] * 3)

    def case(kind):
        dataset, seen = Counting(), []
        loader = kind(dataset, None, num_workers=workers, persistent_workers=persistent)
        for dataset.epoch, stop in enumerate([None, 1, None]):
            seen.append(list(itertools.islice(loader, stop)))
        return seen

    on_both(case)


def test_persistent_workers_go_on_in_a_stream_that_does_not_restart():
    def case(kind):
        endless = itertools.count()
        loader = kind(Stream(lambda _: endless), 2, num_workers=2, persistent_workers=True, prefetch_factor=3)
        return [list(itertools.islice(loader, 5)) for _ in range(3)]

    on_both(case)


@pytest.mark.parametrize("workers", [0, 2])
def test_an_error_ends_a_generator_but_not_another_iterator(workers):
    def generator(worker):
        return (60 // (number - 3 - worker) for number in range(8))

    def iterator(worker):
        return map(lambda number: 60 // (number - 3 - worker), range(8))  # noqa: C417

    for read in generator, iterator:
        got = on_both(lambda kind, read=read: outcomes(kind(Stream(read), 2, num_workers=workers)))
        assert ZeroDivisionError in [one for one in got if isinstance(one, type)]


def test_an_error_in_iter_comes_with_that_workers_first_batch():
    stream = Stream(lambda worker: [1 // (1 - worker)] * 3)
    assert on_both(lambda kind: outcomes(kind(stream, None, num_workers=2), 3)) == [1, ZeroDivisionError, 1]


def test_an_error_in_collate_costs_only_its_batch():
    on_both(
        lambda kind: outcomes(kind(shares(3, 1), None, collate_fn=lambda one: 1 / (one - 1), num_workers=2))
    )


@pytest.mark.parametrize("workers", [0, 2])
def test_more_batches_than_len_reported_warn_once_len_was_asked(workers):
    class Short(Stream):
        def __len__(self):
            return 2

    def case(kind):
        loader = kind(Short(lambda _: range(3)), num_workers=workers, persistent_workers=bool(workers))
        before = warnings_of(lambda: outcomes(loader), "Length of IterableDataset")
        return before, len(loader), warnings_of(lambda: outcomes(loader), "Length of IterableDataset")

    assert on_both(case) == ([], 2, [UserWarning] * (4 if workers else 1))


def test_chained_streams_follow_each_other():
    on_both(lambda kind: list(kind(shares(3, 1) + shares(2, 4), 2, num_workers=2)))


def test_out_of_order_a_slow_worker_does_not_hold_up_the_others():
    def case(kind):
        gate = FORK.Event()
        stream = Stream(lambda worker: range(10) if worker else [gate.wait(PATIENCE_SECONDS)])
        iterator = iter(kind(stream, None, num_workers=2, in_order=False))
        early = list(itertools.islice(iterator, 10))
        gate.set()
        return early, list(iterator)

    assert on_both(case) == (list(range(10)), [True])


def test_out_of_order_no_batch_is_lost():
    got = on_both(lambda kind: sorted(kind(shares(1, 0, 30), None, num_workers=3, in_order=False)))
    assert len(got) == 31


@pytest.mark.skipif(not dist.is_available(), reason="needs torch.distributed")
def test_a_worker_sees_its_real_rank():
    from torch.testing._internal.distributed.fake_pg import FakeStore

    stream = Stream(lambda worker: [(dist.get_rank(), dist.get_world_size(), worker)])
    dist.init_process_group("fake", rank=2, world_size=3, store=FakeStore())
    try:
        assert on_both(lambda kind: list(kind(stream, None, num_workers=2))) == [[2, 3, 0], [2, 3, 1]]
        assert len(on_both(lambda kind: list(kind(range(6), shuffle=True, num_workers=1)))) == 6
    finally:
        dist.destroy_process_group()
