"""Slow hosts, large batches, priorities and sizing, with real processes."""

import itertools
import signal
import socket
import threading
from contextlib import closing

import pytest
import torch
import zmq

from loader_workers import BatchQueue, DataLoader
from loader_workers.client import connections
from loader_workers.fleet import subset
from loader_workers.protocol import messages
from loader_workers.protocol.keys import make_keys
from loader_workers.protocol.messages import FIRST, NORMAL, Assignment, Permit, Permits
from tests.faults.injector import metric, rank_urls, saved_step
from tests.fleet import paced
from tests.fleet.paced import set_pace
from tests.harness import DEADLINE_SECONDS, same_weights, wait_until

JOB, ROWS, LARGE = "tests.fleet.paced:job", "tests.fleet.paced:rows", 100_000


def stop_and_compare(injector, run, ranks=1):
    run.kill(0, signal.SIGTERM)
    run.finish()
    plain = injector.folder / "plain"
    injector.train(
        "--steps", saved_step(injector.out), "--loaders.local", 0, "--out", plain, job=JOB, ranks=ranks
    )
    assert same_weights(plain, injector.out)


def test_a_slow_host_is_named_and_only_probed_and_is_used_again_when_it_recovers(injector):
    set_pace(pace := injector.folder / "pace", 0.2)
    slow, quick = (
        injector.host(job=JOB, workers=2, env={"PACE_FILE": pace}),
        injector.host(job=JOB, workers=2),
    )
    words = "--steps", 10**6, "--queue.size", 4, "--loaders.connect", f"{slow.address},{quick.address}"
    run = injector.start(*words, job=JOB, env={"STEP_SECONDS": 0.02, "PROBE_SECONDS": 0.05})
    (url,) = rank_urls(run)
    wait_until(lambda: metric(url, "trainer_slow_hosts") and metric(slow.url, "loader_probes_total"))
    set_pace(pace, 0)
    wait_until(lambda: not metric(url, "trainer_slow_hosts"))
    sent = metric(slow.url, "loader_sent_bytes_total")
    wait_until(lambda: metric(slow.url, "loader_sent_bytes_total") > sent + 1000)
    stop_and_compare(injector, run)


def test_local_loaders_grow_for_sleeping_examples_and_are_given_back(injector):
    set_pace(pace := injector.folder / "pace", 0.06)
    env = {"PACE_FILE": pace, "STEP_SECONDS": 0.01, "WINDOW_SECONDS": 0.1}
    run = injector.start("--steps", 10**6, job=JOB, env=env, ranks=2)
    urls = rank_urls(run)
    wait_until(lambda: min(metric(url, "trainer_local_loaders") for url in urls) >= 4, lambda: run.output)
    set_pace(pace, 0)
    wait_until(lambda: len(injector.processes("stoker-loader")) == 1, lambda: run.output)
    wait_until(lambda: [metric(url, "trainer_local_loaders") for url in urls] == [1, 1])
    assert "local loaders: 1 -> 2" in run.output
    stop_and_compare(injector, run, ranks=2)


def test_a_number_of_loaders_that_the_user_gave_is_kept(injector):
    set_pace(pace := injector.folder / "pace", 0.05)
    env = {"PACE_FILE": pace, "WINDOW_SECONDS": 0.1}
    assert (
        "local loaders:" not in injector.train("--steps", 25, "--loaders.local", 1, job=JOB, env=env).output
    )


def epochs(loaders, count=2, during=lambda queue: None, **options):
    with BatchQueue(
        paced.rows(LARGE), 2, loaders=loaders, timeout_seconds=DEADLINE_SECONDS, **options
    ) as queue:
        return torch.cat([during(queue) or batch.clone() for _ in range(count) for batch in queue])


@pytest.fixture(scope="module")
def six_epochs():
    """As the consumer builds them itself."""
    return epochs(0, 6)


def receivers_of(queue):
    return [one.receivers for one in queue._feed.connections.by_socket.values() if one.receivers]


@pytest.mark.parametrize("keyed", [False, True])
def test_large_batches_come_over_data_connections_which_are_opened_again_if_they_break(
    injector, six_epochs, keyed
):
    keys = injector.folder / "keys" if keyed else None
    host = injector.host("--job.floats", LARGE, *["--keys", keys] * (keyed and make_keys(keys)), job=ROWS)
    broken = []

    def break_two(queue):
        for receivers in receivers_of(queue):
            if receivers.is_open and receivers.slots and receivers not in broken and len(broken) < 2:
                broken.append(receivers)
                next(iter(receivers._open)).shutdown(socket.SHUT_RDWR)

    got = epochs([host.address], 6, break_two, keys=keys)
    assert len(broken) == 2 and torch.equal(got, six_epochs)
    wait_until(lambda: not any(one.name == "stoker-receiver" for one in threading.enumerate()))


def test_a_data_loader_that_keeps_its_hosts_loses_no_batch_between_epochs(injector):
    host = injector.host("--job.floats", LARGE, job=ROWS, workers=2)
    loader = DataLoader(
        paced.rows(LARGE), 2, hosts=[host.address], persistent_workers=True, num_workers=1, timeout=30
    )
    for length in 32, 10, 32, 5, 32:  # an epoch that is left early has permits open
        assert len(list(itertools.islice(loader, length))) == length


def test_large_batches_still_come_if_the_data_port_cannot_be_reached(
    injector, six_epochs, monkeypatch, caplog
):
    host, closed = injector.host("--job.floats", LARGE, job=ROWS), int(injector.address().rpartition(":")[2])
    receivers = connections.Receivers
    monkeypatch.setattr(
        connections,
        "Receivers",
        lambda ip, tickets, *rest: receivers(ip, tickets._replace(port=closed), *rest),
    )
    assert torch.equal(epochs([host.address]), six_epochs[: 2 * 64])
    assert caplog.text.count(f"cannot reach port {closed} of the loader host {host.address}") == 1


def test_a_rank_keeps_to_its_subset_and_replaces_a_host_that_dies(injector, monkeypatch):
    monkeypatch.setattr(subset, "SUBSET_HOSTS", 1)
    hosts = {host.address: host for host in (injector.host(job=ROWS) for _ in range(3))}
    monkeypatch.setattr(
        connections, "subset", lambda ring, _, __, failing: subset.subset(ring, 0, 64, failing)
    )
    monkeypatch.setattr(connections, "_HELLO_SECONDS", 1.0)
    first, second, _ = subset.ring_of(hosts)
    with BatchQueue(paced.rows(), 2, loaders=list(hosts), timeout_seconds=DEADLINE_SECONDS) as queue:

        def connected():
            list(queue)
            return [one.endpoint for one in queue._feed.connections.by_socket.values() if one.hello]

        wait_until(lambda: connected() == [first])
        assert queue._feed.loaders == 3
        hosts[first].kill()
        wait_until(lambda: connected() == [second])


def test_a_host_builds_what_goes_first_then_other_runs_in_turn_and_nothing_that_was_cancelled(injector):
    host = injector.host(job=ROWS, env={"READ_LOG": injector.folder / "reads"})
    injector.arm("read-train")
    with closing(zmq.Context().socket(zmq.DEALER)) as rank:
        rank.linger, rank.probe_router, rank.rcvtimeo = 0, 1, 1000 * DEADLINE_SECONDS
        rank.connect(host.address)
        session = messages.decode(rank.recv()).session

        def send(run, examples, priority=NORMAL):
            some = [
                Assignment(i, 0, 0, Permit("batch", "train", i, ids=i.to_bytes(8, "little")))
                for i in examples
            ]
            rank.send(messages.encode(Permits(session, [], some, run, priority)))

        def answers():
            while True:
                yield from getattr(messages.decode(rank.recv_multipart()[0]), "answers", [])

        send("greedy", range(30))
        injector.held("read-train")
        send("greedy", [40], FIRST)
        send("modest", [50])
        rank.send(messages.encode(messages.Cancel([2])))
        coming = answers()
        assert next(coming)[:2] == (2, "declined")
        injector.release("read-train")
        order = [next(coming).attempt for _ in range(31)]
    assert order == [0, 50, 40, 1, *range(3, 30)]
    assert "train 2\n" not in (injector.folder / "reads").read_text()
