"""Workers that are killed, stopped or stuck are replaced, and no batch changes."""

import multiprocessing
import os
import random
import signal
import time
from contextlib import suppress

import psutil
import pytest
import zmq
from torch.utils import data

from loader_workers import DataLoader
from loader_workers.protocol import messages, pickled
from loader_workers.server.worker import MAX_DEATHS
from tests.harness import Started, wait_until
from tests.loader_workers.data_loader.noisy import (
    Noisy,
    WithOwnGenerator,
    processes,
    rows,
    seed_worker,
    seeded,
)


def with_kills(loader, name="stoker-loader"):
    """The kills are further apart than the queue is deep, so each finds a replacement to kill."""
    chance, batches = random.Random(0), []
    for _ in range(2):
        for number, batch in enumerate(loader):
            batches.append(batch.tolist())
            if number in (2, 9):
                victim = chance.choice(wait_until(lambda: processes(name)))
                victim.kill()
                wait_until(lambda victim=victim: victim not in processes(name))
    return batches


@pytest.mark.parametrize("persistent", [False, True])
@pytest.mark.parametrize("name", ["stoker-loader", "stoker-reaper"])
def test_killing_processes_at_random_changes_no_batch(persistent, name):
    def loader():
        options = {"num_workers": 2, "prefetch_factor": 2, "persistent_workers": persistent}
        return DataLoader(Noisy(80), 4, shuffle=True, generator=seeded(), **options)

    calm = loader()
    expected = rows(calm) + rows(calm)
    del calm
    assert with_kills(loader(), name) == expected


def test_a_replacement_goes_on_with_the_generator_that_worker_init_fn_seeded():
    def loader(kind):
        return kind(
            WithOwnGenerator(80), 4, True, num_workers=2, worker_init_fn=seed_worker, generator=seeded()
        )

    torchs = loader(data.DataLoader)
    assert with_kills(loader(DataLoader)) == rows(torchs) + rows(torchs)


class Faulty(Noisy):
    """Example 9 calls `fault`, the first `times` times that it is read."""

    def __init__(self, fault, times=1):
        super().__init__(24)
        self.fault, self.times, self.tries = fault, times, multiprocessing.RawValue("i")

    def __getitem__(self, i):
        if i == 9:
            self.tries.value += 1
            if self.tries.value <= self.times:
                self.fault()
        return super().__getitem__(i)


@pytest.mark.parametrize(
    "fault",
    [
        lambda: os._exit(3),
        lambda: os.kill(os.getpid(), signal.SIGSTOP),
        lambda: os.kill(os.getpid(), signal.SIGTERM),
        lambda: time.sleep(1000),
    ],
    ids=["exits", "is stopped", "is signalled", "hangs"],
)
def test_the_same_batch_comes_after_its_only_worker(fault):
    loader = DataLoader(Faulty(fault), 4, num_workers=1, generator=seeded(), hang_seconds=0.3)
    assert rows(loader) == rows(DataLoader(Noisy(24), 4, generator=seeded()))
    assert loader.dataset.tries.value > 1


def test_a_slow_batch_is_never_an_error_and_later_epochs_wait_for_it():
    dataset = Faulty(lambda: time.sleep(0.5 if dataset.tries.value > 1 else 1000), times=1000)
    loader = DataLoader(dataset, 2, sampler=range(9, 21), num_workers=1, hang_seconds=0.1)
    assert len(list(loader)) == 6
    tries = dataset.tries.value
    assert tries > 1
    assert len(list(loader)) == 6 and dataset.tries.value == tries + 1


def test_a_batch_that_keeps_killing_workers_is_named_and_the_next_one_comes():
    iterator = iter(DataLoader(Faulty(lambda: os._exit(3), times=1000), 4, num_workers=2))
    next(iterator), next(iterator)
    named = rf"exited unexpectedly {MAX_DEATHS} times on batch 2, of the keys \[8, 9, 10, 11\]: .* status 3"
    with pytest.raises(RuntimeError, match=named):
        next(iterator)
    assert [batch[0, 0] for batch in iterator] == [12, 16, 20]


def test_a_worker_init_fn_that_keeps_killing_workers_is_named():
    with pytest.raises(RuntimeError, match="in worker_init_fn: it exited with status 4"):
        list(DataLoader(Noisy(), num_workers=1, worker_init_fn=lambda _: os._exit(4)))


def test_a_dropped_iterator_lets_its_workers_finish_the_batch_that_they_are_writing(tmp_path):
    begun = multiprocessing.Event()

    def cache():
        with open(tmp_path / "cache", "w") as file:
            begun.set()
            time.sleep(0.3)
            file.write("whole")

    iterator = iter(DataLoader(Faulty(cache), 12, num_workers=1))
    begun.wait()
    del iterator
    assert (tmp_path / "cache").read_text() == "whole" and not processes()


def test_a_batch_that_a_forked_child_inherited_is_not_overwritten():
    context, iterator = multiprocessing.get_context("fork"), iter(DataLoader(Noisy(200), 2, num_workers=1))
    batch, over = [next(iterator) for _ in range(3)].pop(), context.Event()

    def check(batch):
        over.wait()
        assert batch[:, 0].tolist() == [4, 5]

    child = context.Process(target=check, args=(batch,))
    child.start()
    del batch
    assert sum(1 for _ in iterator) == 97
    over.set()
    child.join()
    assert child.exitcode == 0


@pytest.mark.parametrize("ending", ["interrupt", "shutdown"])
def test_a_loader_goes_on_after_its_persistent_iterator_was_interrupted_or_shut_down(ending):
    class Interrupts:
        armed = False

        def __iter__(self):
            for key in range(12):
                if Interrupts.armed:
                    Interrupts.armed = False
                    raise KeyboardInterrupt
                yield key

    loader = DataLoader(range(12), 2, sampler=Interrupts(), num_workers=1, persistent_workers=True)
    iterator = iter(loader)
    next(iterator)
    if ending == "shutdown":
        iterator._shutdown_workers()
        assert next(iterator, None) is None
    else:
        Interrupts.armed = True
        with pytest.raises(KeyboardInterrupt):
            next(iterator)
        with pytest.raises(RuntimeError, match="was interrupted"):
            next(iterator)
    state = loader.state_dict()
    assert len(rows(loader)) == 6
    loader.load_state_dict(state)
    assert rows(loader) == [[n, n + 1] for n in range(2, 12, 2)]


def iterate_for_ever(words):
    multiprocessing.set_forkserver_preload([])  # the harness's list takes seconds
    iterator = iter(DataLoader(Noisy(), num_workers=2, multiprocessing_context=words[0]))
    print("running", next(iterator), flush=True)
    signal.pause()


@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
def test_a_killed_program_leaves_no_process(method):
    program = Started(f"{__name__}:iterate_for_ever", [method])
    program.wait_for("running")
    below = [
        one
        for one in psutil.Process(program.pids[0]).children(recursive=True)
        if "resource_tracker" not in str(one.cmdline())
    ]
    assert len(below) >= 3
    program.kill()

    def ended(process):
        with suppress(psutil.NoSuchProcess):
            return process.status() == psutil.STATUS_ZOMBIE
        return True

    wait_until(lambda: all(map(ended, below)), "the workers' end")


class Touches:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


def test_a_worker_unpickles_nothing_from_another_program(tmp_path):
    iterator = iter(DataLoader(Noisy(8), 4, num_workers=1))
    keys = pickled.dumps(Touches(tmp_path / "touched"))
    with zmq.Context() as context, context.socket(zmq.DEALER) as stranger:
        stranger.connect(iterator._open.feed.workers[0].endpoint)
        stranger.send(b"")
        session = messages.decode(stranger.recv()).session
        permit = messages.Permit("batch", "train", plan=messages.KEYS, values={"data": keys})
        stranger.send(messages.encode(messages.Permits(session, [], [messages.Assignment(0, 0, 0, permit)])))
        stranger.send(b"")
        assert isinstance(messages.decode(stranger.recv()), messages.Hello)
    assert len(list(iterator)) == 2 and not (tmp_path / "touched").exists()
    pickled.loads(keys)
    assert (tmp_path / "touched").exists()
