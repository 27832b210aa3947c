"""The dead worker of an `IterableDataset` is replaced, and the batches stay those of torch's loader."""

import itertools
import os

import pytest

from loader_workers import DataLoader
from loader_workers.server.worker import MAX_DEATHS
from tests.harness import wait_until
from tests.loader_workers.data_loader.differential import FORK, MARKS, Stream, describe, outcomes, worker_id
from tests.loader_workers.data_loader.noisy import processes
from tests.loader_workers.streams.streams import (
    CountsEnds,
    Deaths,
    Noisy,
    Stateful,
    Unseeded,
    epochs,
    noisy_loader,
    under_torch,
)

pytestmark = [*MARKS, pytest.mark.filterwarnings("ignore:.*before its first batch")]


def kill(name="stoker-loader"):
    victims = wait_until(lambda: processes(name))
    for victim in victims:
        victim.kill()
    wait_until(lambda: not set(victims) & set(processes(name)))


@pytest.mark.parametrize("batch_size", [None, 2])
def test_deaths_before_and_during_a_replay_change_no_batch(batch_size):
    deaths = Deaths(8, 10, 19)
    got = epochs(noisy_loader(DataLoader, Noisy(before_row=deaths), batch_size), [None, None])
    assert got == under_torch(lambda kind: noisy_loader(kind, Noisy(), batch_size), [None, None])
    assert deaths.all_happened()


@pytest.mark.parametrize("stream", [Noisy, CountsEnds])
def test_a_persistent_workers_replacement_has_what_whole_and_broken_epochs_left_in_it(stream):
    stops, deaths = [None, 1, None, None], Deaths(22)
    got = epochs(noisy_loader(DataLoader, stream(before_row=deaths), persistent_workers=True), stops)
    assert got == under_torch(lambda kind: noisy_loader(kind, stream(), persistent_workers=True), stops)
    assert deaths.all_happened()


@pytest.mark.parametrize("name", ["stoker-loader", "stoker-reaper"])
def test_a_stream_that_does_not_restart_goes_on_after_a_kill_between_epochs(name):
    def make(kind):
        endless = itertools.count()
        return kind(Stream(lambda _: endless), 2, num_workers=2, persistent_workers=True)

    loader = make(DataLoader)
    got = epochs(loader, [5, 5])
    kill(name)
    assert got + epochs(loader, [5]) == under_torch(make, [5, 5, 5])


def test_out_of_order_each_workers_batches_come_once():
    deaths = Deaths(7)
    got = list(noisy_loader(DataLoader, Noisy(before_row=deaths), in_order=False))
    [(_, expected)] = under_torch(lambda kind: noisy_loader(kind, Noisy()))
    assert sorted(map(repr, describe(got)[1])) == sorted(map(repr, expected)) and deaths.all_happened()


def test_an_error_on_the_way_is_not_raised_twice():
    def loader(deaths):
        stream = Stream(lambda _: map(lambda row: deaths() or 60 // (row - 2), range(12)))  # noqa: C417
        return DataLoader(stream, None, num_workers=1)

    assert outcomes(loader(Deaths(10))) == outcomes(loader(Deaths(0)))


def test_an_unseeded_shuffle_is_an_error_that_names_the_cure_and_repeats_no_row():
    loader, seen = DataLoader(Unseeded(Deaths(40)), 8, num_workers=1, persistent_workers=True), []
    with pytest.raises(RuntimeError, match=r"status 5\), and .* other batches .* give its shuffle a seed"):
        for batch in loader:
            seen += batch.tolist()
    assert len(set(seen)) == len(seen) > 0
    assert sorted(row for batch in loader for row in batch.tolist()) == list(range(64))


def test_one_row_that_differs_long_before_the_death_is_noticed():
    deaths = Deaths(150)
    stream = Stream(lambda _: (deaths() or (os.getpid() if row == 50 else row) for row in range(200)))
    with pytest.raises(RuntimeError, match="other batches"):
        list(DataLoader(stream, 4, num_workers=1))


def from_a_queue(deaths):
    """Like a queue or a socket, it gives each row to only one reader."""
    given = FORK.RawValue("i")

    def read(_):
        while given.value < 40:
            given.value += 1
            deaths()
            yield given.value

    return DataLoader(Stream(read), 4, num_workers=1)


def test_rows_that_a_dead_worker_took_from_a_queue_are_never_lost_silently():
    with pytest.raises(RuntimeError, match="not from a queue or a socket"):
        list(from_a_queue(Deaths(20)))
    with pytest.warns(UserWarning, match="before its first batch"):
        list(from_a_queue(Deaths(2)))


def test_between_epochs_a_stream_that_does_not_repeat_itself_only_warns():
    loader = DataLoader(Unseeded(), 8, num_workers=1, persistent_workers=True)
    list(loader)
    kill()
    with pytest.warns(UserWarning, match="does not give its last epoch again"):
        assert sorted(row for batch in loader for row in batch.tolist()) == list(range(64))


def test_a_row_that_keeps_killing_workers_is_named():
    stream = Stream(lambda _: (os._exit(5) if row == 9 else row for row in range(20)))
    with pytest.raises(RuntimeError, match=rf"{MAX_DEATHS} times on or before its batch 4 .* status 5"):
        list(DataLoader(stream, 2, num_workers=1))


def test_a_worker_that_had_ended_is_not_read_again():
    reads = FORK.RawValue("i")

    def read(worker):
        reads.value += not worker_id()
        return range(20 * worker)

    iterator = iter(DataLoader(Stream(read), None, num_workers=2))
    got = list(itertools.islice(iterator, 5))
    kill()
    assert got + list(iterator) == list(range(20)) and reads.value == 1


@pytest.mark.parametrize("buffer", [1, 16])
def test_a_sources_state_shortens_the_replay_only_if_it_gives_the_same_batches(buffer):
    deaths = Deaths(350)
    got = epochs(noisy_loader(DataLoader, Stateful(deaths, buffer), 8, worker_init_fn=None))
    calm = Stateful(lambda: None, buffer)
    assert got == under_torch(lambda kind: noisy_loader(kind, calm, 8, worker_init_fn=None))
    assert (deaths.calls.value < 350 + 400) == (buffer == 1)
