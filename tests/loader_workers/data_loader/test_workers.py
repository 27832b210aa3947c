"""`DataLoader`'s workers start, fail, read ahead and end as torch's do."""

import gc
import itertools
import multiprocessing
import os
import pickle
import threading
import time
from contextlib import contextmanager

import psutil
import pytest
import torch
from torch.utils import data

from loader_workers import DataLoader
from tests.harness import wait_until
from tests.loader_workers.data_loader.differential import (
    FORK,
    MARKS,
    PATIENCE_SECONDS,
    Examples,
    Sharing,
    Stream,
    TorchLoader,
    describe,
    draw_globals,
    error_of,
    on_both,
    outcomes,
    seeded,
    start_sharing,
    worker_id,
)

pytestmark = MARKS


class Unreadable(OSError):
    pass


class NeedsTwo(Exception):
    def __init__(self, path, line):
        super().__init__(f"{path}:{line}")


def fail(error):
    raise error


@pytest.mark.parametrize("workers", [0, 2])
def test_errors_keep_their_classes_and_the_loop_can_go_on(workers):
    errors = [
        KeyError("k"),
        IndexError(),
        Unreadable(2, "no"),
        NeedsTwo("f", 1),
        MemoryError(),
        TimeoutError(),
    ]
    errors += [UnicodeDecodeError("utf-8", b"", 0, 1, "bad"), ValueError("\udc80"), pickle.PickleError()]
    dataset = Examples(2 * len(errors), lambda key: key if key % 2 else fail(errors[key // 2]))
    got = on_both(lambda kind: outcomes(kind(dataset, num_workers=workers)))
    assert got[:6:2] == [KeyError, IndexError, Unreadable] and len(got) == len(dataset)


@pytest.mark.parametrize("workers", [0, 1])
def test_stop_iteration_in_an_example_ends_the_loop(workers):
    dataset = Examples(4, lambda key: fail(StopIteration()) if key == 2 else key)

    def case(kind):
        iterator = iter(kind(dataset, num_workers=workers))
        batches = list(iterator)
        if workers:  # the error holds torch's iterator in a cycle, and collecting that takes 5 s
            iterator._shutdown_workers()
        return batches

    assert len(on_both(case)) == 2


def test_an_error_names_its_worker_and_has_its_traceback():
    def case(kind):
        dataset = Examples(2, lambda key: fail(KeyError("lost")) if key else key)
        _, text = error_of(lambda: list(kind(dataset, num_workers=2)))
        return text.splitlines()[:2], "in fail\n" in text, text.splitlines()[-1]

    assert on_both(case)[1]


@pytest.mark.parametrize("workers", [0, 1])
def test_an_error_in_collate_costs_only_its_batch(workers):
    on_both(
        lambda kind: outcomes(
            kind(Examples(3), None, collate_fn=lambda key: 1 / (key - 1), num_workers=workers)
        )
    )


def test_an_error_in_worker_init_fn_comes_with_that_workers_first_batch():
    def case(kind):
        loader = kind(Examples(9), num_workers=2, worker_init_fn=lambda worker: worker and fail(Unreadable()))
        return outcomes(loader, limit=3)

    assert on_both(case)[1] is Unreadable


def test_persistent_workers_outlive_an_error():
    def case(kind):
        loader = kind(Examples(4, lambda key: 6 // (key - 1)), num_workers=2, persistent_workers=True)
        return outcomes(loader, limit=2), outcomes(loader)

    on_both(case)


def test_a_batch_that_cannot_be_pickled_raises():
    """torch's would hang."""
    dataset = Examples(3, lambda key: threading.Lock() if key == 1 else key)
    assert outcomes(DataLoader(dataset, None, num_workers=1)) == [0, TypeError, 2]


@pytest.mark.parametrize(("workers", "persistent"), [(0, False), (3, False), (3, True)])
def test_worker_info_and_the_draws_in_worker_init_fn_are_torchs(workers, persistent):
    class Reporting(Examples):
        def __getitem__(self, key):
            if not (info := data.get_worker_info()):
                return None
            return info.id, info.num_workers, info.seed, info.dataset is self, self.at_start

    def start(worker):
        at_start = worker, torch.initial_seed(), draw_globals(), torch.get_num_threads()
        data.get_worker_info().dataset.at_start = at_start

    def case(kind):
        options = {"num_workers": workers, "persistent_workers": persistent, "worker_init_fn": start}
        loader = kind(Reporting(7), None, generator=seeded(), **options)
        return list(loader), list(loader), data.get_worker_info()

    on_both(case)


def test_a_worker_with_no_batch_still_runs_worker_init_fn():
    def case(kind):
        started = FORK.Array("i", 3)
        list(kind([0], num_workers=3, worker_init_fn=lambda worker: started.__setitem__(worker, 1)))
        return started[:]

    assert on_both(case) == [1, 1, 1]


@pytest.mark.parametrize(("workers", "persistent"), [(0, False), (2, False), (2, True)])
def test_changes_to_the_data_set_reach_the_workers_that_start_afterwards(workers, persistent):
    class Changing(Examples):
        scale, reads = 1, 0

        def __getitem__(self, key):
            self.reads += 1
            return key * self.scale, self.reads

    def case(kind):
        dataset = Changing(4)
        loader = kind(dataset, None, num_workers=workers, persistent_workers=persistent)
        iterator = iter(loader)
        dataset.scale = 10
        first = list(iterator)
        dataset.length = 6
        return first, list(loader), dataset.reads

    on_both(case)


def test_workers_inherit_the_default_dtype_and_grad_mode():
    def case(kind):
        torch.set_default_dtype(torch.float64)
        try:
            with torch.no_grad():
                return list(
                    kind(Examples(1, lambda _: (torch.ones(1), torch.is_grad_enabled())), num_workers=1)
                )
        finally:
            torch.set_default_dtype(torch.float32)

    on_both(case)


@pytest.mark.parametrize(("workers", "persistent"), [(0, False), (2, False), (2, True)])
def test_several_iterators_of_one_loader(workers, persistent):
    def case(kind):
        loader = kind(Examples(8), 2, shuffle=True, num_workers=workers, persistent_workers=persistent)
        first = iter(loader)
        head, second = next(first), iter(loader)
        return head, first is second, list(zip(first, second, strict=False)), list(second), list(first)

    on_both(case)


def test_dropping_one_iterator_leaves_a_later_one_and_its_own_batches_whole():
    def case(kind):
        first, second = (iter(kind(Examples(6), num_workers=1)) for _ in range(2))
        kept = next(first)
        del first
        return kept, list(second), next(second, "ended")

    on_both(case)


def test_an_iterator_outlives_the_thread_that_made_it():
    def in_thread(action):
        results = []
        thread = threading.Thread(target=lambda: results.append(action()))
        thread.start()
        thread.join()
        return results.pop()

    def case(kind):
        iterator = in_thread(kind(Examples(20), 2, shuffle=True, num_workers=2).__iter__)
        return next(iterator), in_thread(iterator.__next__), in_thread(lambda: list(iterator))

    on_both(case)


def processes_and_threads():
    children = {child.pid for child in psutil.Process().children(recursive=True)}
    return children | {thread.id for thread in psutil.Process().threads()}


def descriptors():
    return set(os.listdir("/dev/fd"))


@contextmanager
def leaving_no(held):
    """With the garbage collector off, so that a reference cycle shows."""
    gc.disable()
    try:
        before, deadline = held(), time.monotonic() + PATIENCE_SECONDS
        yield
        wait_until(lambda: held() <= before or time.monotonic() > deadline)
        assert held() <= before
    finally:
        gc.enable()


@pytest.mark.parametrize("held", [processes_and_threads, descriptors])
def test_an_exhausted_iterator_leaves_nothing(held):
    with leaving_no(held):
        iterators = [
            iter(DataLoader(one, num_workers=2)) for one in (Examples(8), Stream(lambda _: range(4)))
        ]
        assert [sum(1 for _ in iterator) for iterator in iterators] == [8, 8]


@pytest.mark.parametrize("held", [processes_and_threads, descriptors])
def test_a_dropped_iterator_leaves_nothing(held):
    with leaving_no(held):
        loader = DataLoader(Examples(9), num_workers=2)
        iter(loader)
        next(iter(loader))
        next(iter(DataLoader(Stream(lambda _: range(9)), num_workers=2, persistent_workers=True)))


def test_workers_end_after_an_error_once_its_traceback_is_gone():
    def keys():
        yield 0
        raise LookupError

    with leaving_no(processes_and_threads):
        error_of(lambda: list(DataLoader(Examples(9), sampler=keys(), num_workers=1)))
        error_of(lambda: list(DataLoader(Examples(9), collate_fn=lambda _: 1 / 0, num_workers=1)))


def test_after_a_timeout_the_late_batch_still_comes():
    def case(kind):
        gate = FORK.Event()
        iterator = iter(kind(Examples(1, lambda _: gate.wait()), None, num_workers=1, timeout=0.05))
        error, text = error_of(iterator.__next__)
        gate.set()
        while (batches := outcomes(iterator, limit=1)) == [error]:
            pass
        return issubclass(error, RuntimeError), text, batches

    assert on_both(case) == (True, "DataLoader timed out after 0.05 seconds", [True])


def test_a_batch_does_not_wait_for_the_next_one_of_its_worker():
    """As when the loop feeds the data set, in reinforcement learning."""

    def case(kind):
        taken, seen = FORK.Semaphore(0), []
        dataset = Examples(6, lambda key: key % 2 == 0 or taken.acquire(timeout=PATIENCE_SECONDS))
        for in_time in kind(dataset, None, num_workers=1, prefetch_factor=6):
            seen.append(in_time)
            if len(seen) % 2:
                taken.release()
        return seen

    assert all(on_both(case))


@pytest.mark.parametrize("prefetch", [1, 3])
def test_prefetch_factor_says_how_many_batches_are_read_ahead(prefetch):
    def case(kind):
        read = FORK.RawArray("b", 300)
        dataset = Examples(300, lambda key: read.__setitem__(key, 1))
        iterator = iter(kind(dataset, None, num_workers=2, prefetch_factor=prefetch))
        wait_until(lambda: sum(read) >= 2 * prefetch)  # before any batch is asked for
        list(itertools.islice(iterator, 100))
        wait_until(lambda: sum(read) >= 100 + 2 * prefetch)
        del iterator
        return sum(read)

    assert on_both(case) == 100 + 2 * prefetch


def test_small_quick_batches_are_read_further_ahead_by_default():
    """This differs from torch's. A busy machine makes batches slow, so it waits for a quick stretch."""
    furthest = FORK.RawValue("q", 0)
    dataset = Examples(1_000_000, lambda key: setattr(furthest, "value", key) or key)
    ahead = (furthest.value - key for key in DataLoader(dataset, None, num_workers=1))
    assert 2 < next(count for count in ahead if count > 2) <= 128


def test_out_of_order_the_other_workers_take_over_from_a_slow_one():
    def case(kind):
        gate = FORK.Event()
        dataset = Examples(12, lambda key: (key, key > 0 or gate.wait(PATIENCE_SECONDS)))
        iterator = iter(kind(dataset, None, num_workers=2, prefetch_factor=2, in_order=False))
        early = list(itertools.islice(iterator, 10))
        gate.set()
        return early, list(iterator)

    assert on_both(case)[1] == [[0, True], [2, True]]


def test_out_of_order_each_batch_and_error_comes_once():
    def case(kind):
        gate = FORK.Event()
        dataset = Examples(9, lambda key: (worker_id() or gate.wait()) and 60 // (key - 5))
        iterator = iter(kind(dataset, None, num_workers=2, in_order=False))
        first = next(iterator)
        gate.set()
        return first, sorted(map(str, outcomes(iterator)))

    assert on_both(case)[0] == -15


def share(kind, method):
    """Two epochs, and what the workers wrote meanwhile."""
    context = multiprocessing.get_context(method)
    dataset = Sharing(context)
    options = {"worker_init_fn": start_sharing, "persistent_workers": True, "generator": seeded()}
    loader = kind(dataset, 2, shuffle=True, num_workers=2, multiprocessing_context=context, **options)
    first = list(loader)
    dataset.offset.value = 100
    second = list(loader)
    queued = sorted(dataset.queue.get(timeout=PATIENCE_SECONDS) for _ in range(8))
    return describe([first, second, queued, dataset.tensor, dataset.reads.value])


@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
def test_shared_tensors_values_queues_and_locks_work_under_each_start_method(method, monkeypatch):
    """torch's gives the same under each, and is much the quickest with `fork`."""
    monkeypatch.setattr(Sharing, "forked_from_the_test", True)
    assert share(DataLoader, method) == share(TorchLoader, "fork")


@pytest.mark.filterwarnings("ignore:Got pickle error")
@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
def test_spawn_refuses_what_cannot_be_pickled():
    dataset = Examples(1, lambda key: key)
    on_both(lambda kind: error_of(kind(dataset, num_workers=1, multiprocessing_context="spawn").__iter__))


def test_workers_are_forked_unless_the_program_chose_another_method():
    before = multiprocessing.get_start_method(allow_none=True)
    loader = DataLoader(Examples(1, lambda key: key), None, num_workers=1)
    try:
        multiprocessing.set_start_method(None, force=True)
        assert list(loader) == [0]
        multiprocessing.set_start_method("spawn", force=True)
        assert "lambda" in error_of(loader.__iter__)[1]
    finally:
        multiprocessing.set_start_method(before, force=True)
