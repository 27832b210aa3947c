"""Where the scheduler sends a partition's permits."""

from collections import Counter

import pytest

from loader_workers.fleet.permit_scheduler import PermitScheduler
from loader_workers.fleet.subset import ring_of, subset
from loader_workers.plan.partitioned import BatchId, Layout
from loader_workers.protocol.messages import Status
from loader_workers.reader.permits import PartitionPermits


def scheduler_of(local=(), hosts=()):
    scheduler = PermitScheduler(reissue_seconds=1)
    for name in local:
        scheduler.join(name, 1, "a session", address=name)
    for name, workers in hosts:
        scheduler.join(name, workers, name)
    return scheduler


def send(scheduler, number, jumps=False, now=0):
    """The loader of each of 8 partitions' permits."""
    permits = PartitionPermits("train", Layout(8, "source", jumps=jumps), 4, False, seed=0, reader=5)
    for partition in range(8):
        scheduler.release(permits.permit(BatchId(0, number, partition), {}))
    return {one.request.permit.reading.partition: one.loader.key for one in scheduler.issue(now)}


def test_partitions_are_spread_by_workers_and_stay_however_busy_their_loader_is():
    scheduler = scheduler_of(local="a", hosts=[("b", 3)])
    homes = send(scheduler, 0)
    assert Counter(homes.values()) == {"a": 2, "b": 6}
    assert all(send(scheduler, number) == homes for number in range(1, 50))


def test_a_new_host_gets_only_partitions_that_are_cheap_to_move():
    for jumps, moved in (False, 0), (True, 4):
        scheduler = scheduler_of(hosts=[("a", 1)])
        send(scheduler, 100, jumps)
        scheduler.join("b", 1, "b")
        assert Counter(send(scheduler, 101, jumps).values())["b"] == moved


def test_a_local_loaders_permits_never_time_out_and_wait_in_order_for_its_replacement():
    scheduler = scheduler_of(local="ab")
    homes, _ = send(scheduler, 100), send(scheduler, 101)
    scheduler.expire(1e6)
    scheduler.leave("a")
    assert set(send(scheduler, 102).values()) == {"b"}
    scheduler.join("a", 1, "another session", address="a")
    again = [(one.request.permit.number, one.request.permit.reading.partition) for one in scheduler.issue(0)]
    assert again == [(number, at) for number in (100, 101, 102) for at in range(8) if homes[at] == "a"]


def test_a_silent_hosts_partitions_go_to_the_one_that_answers():
    scheduler = scheduler_of(hosts=[("a", 1), ("b", 1)])
    send(scheduler, 100)
    for number in list(scheduler.loaders["b"].attempts):
        scheduler.answered("b", number, 0.01, 0, now=0).request.open = False
    scheduler.expire(5)
    assert not scheduler.issue(5)
    scheduler.expire(13)
    for attempt in scheduler.issue(13):
        scheduler.answered("b", attempt.number, 0.01, 0, now=13).request.open = False
    assert set(send(scheduler, 101, now=13).values()) == {"b"}


def test_a_slow_host_loses_the_partitions_that_are_cheap_to_move_and_a_draining_one_loses_all():
    for jumps, left in (False, {"a", "b", "c"}), (True, {"b", "c"}):
        scheduler = scheduler_of(hosts=[("a", 2), ("b", 2), ("c", 2)])
        send(scheduler, 100, jumps)
        for name, seconds in {"a": 2.0, "b": 0.1, "c": 0.1}.items():
            scheduler.report(name, Status({"train": seconds}))
        assert set(send(scheduler, 101, jumps).values()) == left
        scheduler.drain("b")
        assert "b" not in send(scheduler, 102, jumps).values()


def test_a_local_loader_that_is_given_back_loses_its_partitions_even_if_it_has_died():
    scheduler = scheduler_of(local="ab")
    send(scheduler, 100)
    scheduler.leave("b")
    scheduler.drain("b")
    assert Counter(send(scheduler, 101).values()) == {"a": 8}


@pytest.mark.parametrize(("ranks", "hosts", "partitions"), [(64, 64, 256), (256, 64, 256), (16, 128, 256)])
def test_ranks_with_subsets_of_the_hosts_spread_their_partitions_evenly(ranks, hosts, partitions):
    ring, homes = ring_of(map(str, range(hosts))), Counter()
    permits = PartitionPermits("train", Layout(partitions, "source"), 4, False, seed=0, reader=5)
    for rank in range(ranks):
        scheduler = scheduler_of(hosts=[(name, 4) for name in subset(ring, rank, ranks)])
        scheduler.affinity.use_subset(subset(ring, rank, ranks), ranks)
        for partition in range(rank, partitions, ranks):
            scheduler.release(permits.permit(BatchId(0, 0, partition), {}))
        homes.update(one.loader.key for one in scheduler.issue(0))
    assert homes == dict.fromkeys(ring, partitions // hosts)
