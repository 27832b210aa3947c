"""A data set may expect of a loader what it may expect of a `DataLoader` worker."""

import contextvars
import errno
import fcntl
import io
import logging
import multiprocessing
import os
import random
import signal
import sqlite3
import subprocess
import sys
import tempfile
import threading
import time
import urllib.error
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from PIL import Image
from torch.utils.data import DataLoader
from torch.utils.data._utils.collate import default_collate_fn_map

from loader_workers import BatchQueue, StokerError
from loader_workers.server import retries
from tests.harness import Started


class Calls:
    def __init__(self, read, length=4):
        self.read, self.length = read, length

    def __len__(self):
        return self.length

    def __getitem__(self, i):
        return self.read(i)


def loaded(read, length=4, loaders=2):
    with BatchQueue(Calls(read, length), loaders=loaders, collate_fn=lambda rows: rows[0]) as queue:
        return list(queue)


def test_loaders_have_their_own_position_in_a_writable_file():
    both_have_moved = multiprocessing.Barrier(2)
    with tempfile.TemporaryFile(buffering=0) as file:
        file.write(bytes(range(100)))

        def read(i):
            file.seek(10 * i)
            both_have_moved.wait()
            return file.read(1)[0]

        assert loaded(read, 2)[:2] == [0, 10] and file.tell() == 100


def test_loaders_do_not_overwrite_each_other_in_an_output_file(tmp_path):
    logger = logging.getLogger(__name__)
    logger.addHandler(handler := logging.FileHandler(tmp_path / "log", "w+"))
    with (tmp_path / "out").open("wb", buffering=0) as file:
        loaded(lambda i: (file.write(b"%d\n" % i), logger.error(i)), 8)
    logger.removeHandler(handler)
    handler.close()
    for name in "out", "log":
        assert set((tmp_path / name).read_text().split()) == set("01234567")


@pytest.mark.parametrize("mode", ["rb", "r+b", "wb"])
def test_a_file_that_the_user_closes_is_no_longer_locked(tmp_path, mode):
    (path := tmp_path / "data.h5").touch()
    with path.open(mode) as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        queue = BatchQueue(range(4))
    with queue, path.open() as again:
        fcntl.flock(again, fcntl.LOCK_EX | fcntl.LOCK_NB)


def test_what_the_users_thread_made_works_in_a_loader_even_after_that_thread_ends():
    local, variable, lock = threading.local(), contextvars.ContextVar("variable"), threading.RLock()

    def make():
        database = sqlite3.connect(":memory:")
        local.value = "local"
        variable.set("context")

        def read(i):
            with lock:
                return database.execute("select ?", [i]).fetchone()[0], local.value, variable.get()

        with lock:
            return BatchQueue(Calls(read), collate_fn=lambda rows: rows[0])

    with ThreadPoolExecutor() as pool:
        queue = pool.submit(make).result()
    with queue:
        assert list(queue) == [(i, "local", "context") for i in range(4)]


def test_loaders_use_managers_and_queues_of_multiprocessing():
    context = multiprocessing.get_context("fork")
    with context.Manager() as manager:
        shared, seen = manager.dict({i: i for i in range(200)}), context.Queue()
        seen.put(None)  # which starts a thread that no fork has
        assert seen.get() is None
        assert loaded(shared.get, 200, loaders=3) == list(range(200))
        with BatchQueue(Calls(lambda i: seen.put("from a loader") or i)) as queue:
            list(queue)
            assert seen.get(timeout=240) == "from a loader"


def test_the_users_autocast_and_default_device_do_not_reach_a_batch():
    torch.set_default_device("meta")
    try:
        with torch.autocast("cpu"):
            queue = BatchQueue(Calls(lambda i: torch.ones(2, 2) @ torch.ones(2, 2)))
    finally:
        torch.set_default_device(None)
    with queue:
        assert next(iter(queue)).dtype == torch.float32


def test_a_data_sets_children_can_be_terminated():
    def read(i):
        program = subprocess.Popen(["sleep", "600"])
        program.terminate()
        fork = multiprocessing.get_context("fork").Process(target=time.sleep, args=[600])
        fork.start()
        fork.terminate()
        fork.join()
        with multiprocessing.get_context("fork").Pool(1) as pool:
            pool.apply_async(time.sleep, [600])
        return program.wait(), fork.exitcode

    assert loaded(read, 2) == [(-signal.SIGTERM, -signal.SIGTERM)] * 2


def test_a_fork_that_a_data_set_makes_may_exit():
    def read(i):
        child = os.fork() or sys.exit(i)
        return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])

    assert loaded(read) == [0, 1, 2, 3]


def prints_and_reads(_):
    sys.stdout = open(1, "w", closefd=False)  # noqa: SIM115
    taken = loaded(lambda i: print(f"example {i}") or subprocess.check_output("cat") + os.read(0, 9))
    print(taken, sys.stdin.read())


def test_a_loaders_prints_are_not_lost_and_it_leaves_standard_input_alone():
    output = Started(f"{__name__}:prints_and_reads", [], stdin="the user's").finish(check=True).output
    assert all(f"example {i}\n" in output for i in range(4)) and f"{[b''] * 4} the user's" in output


def test_a_signal_handlers_exit_is_not_blamed_on_an_example():
    before = signal.signal(signal.SIGUSR2, lambda *_: sys.exit(7))
    try:
        with pytest.raises(SystemExit, match="7"):
            loaded(lambda i: signal.raise_signal(signal.SIGUSR2), loaders=0)
    finally:
        signal.signal(signal.SIGUSR2, before)


def test_a_rule_that_the_program_registers_for_tensors_is_used(monkeypatch):
    monkeypatch.setitem(default_collate_fn_map, torch.Tensor, lambda rows, **_: torch.cat(rows))
    data = torch.utils.data.TensorDataset(torch.ones(4, 3))
    with BatchQueue(data, 2, loaders=0) as queue:
        torch.testing.assert_close(list(queue), list(DataLoader(data, 2)))


class Flaky:
    """Each example draws random numbers, and then fails `times` times."""

    def __init__(self, error, times):
        self.error, self.times, self.tries = error, times, [0] * 8

    def __len__(self):
        return 8

    def __getitem__(self, i):
        drawn = torch.tensor([random.random(), np.random.rand(), torch.rand(())])
        self.tries[i] += 1
        if self.tries[i] <= self.times:
            self.error()
        return drawn


class FlakyInBulk(Flaky):
    def __getitems__(self, ids):
        return [self[ids[0]], *(torch.rand(3) for _ in ids[1:])]


def raising(error, cause=None):
    def fail():
        raise error from cause

    return fail


def http(status):
    return raising(urllib.error.HTTPError("http://localhost/x", status, "", {}, None))


def truncated_image():
    Image.effect_noise((64, 64), 50).save(file := io.BytesIO(), "PNG")
    Image.open(io.BytesIO(file.getvalue()[:500])).load()


@pytest.fixture
def pauses(monkeypatch):
    monkeypatch.setattr(retries, "time", type("Clock", (), {"sleep": (slept := []).append}))
    return slept


@pytest.mark.parametrize("kind", [Flaky, FlakyInBulk])
@pytest.mark.parametrize(
    "error",
    [
        raising(ConnectionResetError()),
        raising(TimeoutError()),
        raising(OSError(errno.ESTALE, "stale")),
        raising(OSError("no cause is given")),
        raising(RuntimeError("wrapped"), OSError(errno.EIO, "I/O")),
        raising(urllib.error.URLError(ConnectionRefusedError())),
        http(503),
    ],
)
def test_a_batch_whose_every_example_meets_io_errors_has_the_bits_of_a_calm_one(kind, error, pauses):
    calm, troubled = (list(BatchQueue(kind(error, times), 4, loaders=0)) for times in (0, 3))
    torch.testing.assert_close(troubled, calm, rtol=0, atol=0)


def test_an_io_error_that_stays_is_named_after_a_few_tries(pauses):
    data = Flaky(raising(ConnectionResetError("for good")), 99)
    with pytest.raises(StokerError, match=r"(?s)example 0 of train failed.*for good"):
        list(BatchQueue(data, 4, loaders=0))
    assert data.tries[0] == 4 and pauses == list(retries.EXAMPLE_PAUSES_SECONDS)


@pytest.mark.parametrize(
    "error",
    [
        raising(ValueError()),
        raising(FileNotFoundError(errno.ENOENT, "missing")),
        raising(PermissionError(errno.EACCES, "denied")),
        http(404),
        truncated_image,
    ],
)
def test_an_error_that_cannot_pass_is_not_retried(error, pauses):
    data = Flaky(error, 1)
    with pytest.raises(StokerError, match="example 0 of train failed"):
        list(BatchQueue(data, 4, loaders=0))
    assert data.tries[0] == 1 and not pauses
