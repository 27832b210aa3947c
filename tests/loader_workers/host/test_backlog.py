"""Which permit a host builds next, and what it reports, with no socket or clock."""

import heapq
import itertools
from collections import Counter

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from loader_workers.host.backlog import Backlog
from loader_workers.host.pace import Work
from loader_workers.host.subscribers import Subscribers
from loader_workers.plan.partitioned import BatchId, Layout
from loader_workers.protocol.messages import FIRST, NORMAL, PROBE, Permit, Status
from loader_workers.reader.permits import PartitionPermits

numbers = itertools.count()
PARTITIONS = PartitionPermits("train", Layout(8, "source"), 4, False, seed=0, reader=5)


def work(run="run", priority=NORMAL, partition=None, now=0.0):
    number = next(numbers)
    permit = Permit("batch", "train", number)
    if partition is not None:
        permit = PARTITIONS.permit(BatchId(0, number, partition), {})
    return Work(permit, b"peer", number, run, priority, now)


def started(backlog, now=0.0):
    return list(iter(lambda: backlog.next(now), None))


def build_in_turn(backlog, count, seconds=lambda _: 1.0):
    """The first `count` that a host builds, if it builds one at a time."""
    given, built, now = [], [], 0.0
    while len(built) < count:
        given += started(backlog, now)
        built.append(one := given.pop(0))
        backlog.finish(one, seconds(one), now := now + seconds(one))
    return built


def test_permits_that_go_first_overtake_all_but_what_is_being_built():
    backlog = Backlog(1)
    ahead = [work() for _ in range(50)]
    all(map(backlog.add, ahead))
    assert started(backlog) == ahead[:1]
    first = [work(priority=FIRST) for _ in range(3)]
    all(map(backlog.add, first))
    backlog.finish(ahead[0], 1.0, 1.0)
    assert build_in_turn(backlog, 4) == [*first, ahead[1]]


def test_runs_share_the_time_equally_however_many_permits_each_sends_and_whatever_their_priority():
    backlog = Backlog(1)
    all(backlog.add(work("greedy", FIRST)) for _ in range(1000))
    all(backlog.add(work("modest")) for _ in range(100))
    built = Counter(
        one.run for one in build_in_turn(backlog, 100, lambda one: 4.0 if one.run == "greedy" else 1.0)
    )
    assert built["modest"] == pytest.approx(80, abs=3)
    assert backlog.is_greedy("greedy") and not backlog.is_greedy("modest")


def test_a_run_that_comes_late_is_not_owed_the_time_before():
    backlog = Backlog(1)
    all(backlog.add(work("early")) for _ in range(200))
    build_in_turn(backlog, 100)
    all(backlog.add(work("late")) for _ in range(100))
    assert Counter(one.run for one in build_in_turn(backlog, 40))["early"] == pytest.approx(20, abs=2)


def test_a_partitions_permits_keep_their_order_and_hold_up_no_other_worker():
    backlog = Backlog(2)
    deep, other, indexed = [work(partition=0) for _ in range(100)], work(partition=1), work("another")
    all(map(backlog.add, [*deep, other, indexed]))
    assert started(backlog) == [*deep[:2], other, indexed]
    backlog.finish(deep[0], 1.0, 1.0)
    assert started(backlog) == [deep[2]]


def test_quick_batches_are_given_to_the_workers_in_bulk():
    backlog = Backlog(2)
    all(backlog.add(work()) for _ in range(1000))
    for one in started(backlog):
        backlog.finish(one, 0.001, 0.001)
    assert len(started(backlog)) == 100


def test_one_probe_runs_at_a_time_and_only_on_an_idle_worker():
    backlog = Backlog(2)
    probe = work(priority=PROBE)
    assert backlog.add(probe) and started(backlog) == [probe] and not probe.wanted
    assert not backlog.add(work(priority=PROBE))
    backlog.finish(probe, 1.0, 1.0)
    assert backlog.add(work()) and backlog.add(work()) and len(started(backlog)) == 2
    assert not backlog.add(work(priority=PROBE))


def test_a_slowdown_is_reported_before_any_slow_batch_is_done_and_forgotten_in_time():
    backlog = Backlog(4)
    all(backlog.add(work()) for _ in range(8))
    for one in started(backlog):
        backlog.finish(one, 0.2, 0.2)
    slow, usual = started(backlog, 0.2), backlog.statuses(0.2)["run"]
    assert usual.paces == {"train": 0.2} and backlog.statuses(0.5)["run"] is usual
    assert backlog.statuses(1.2)["run"].paces == {"train": 1.0}
    for one in slow:
        backlog.finish(one, 4.0, 4.2)
    assert backlog.statuses(100)["run"].paces == {} and backlog.statuses(1000) == {}


@settings(max_examples=60)
@given(
    st.lists(
        st.tuples(
            st.sampled_from(["add", "add", "add", "finish", "cancel", "drain"]),
            st.sampled_from(["one", "two", b"peer"]),
            st.sampled_from([NORMAL, FIRST, PROBE]),
            st.sampled_from([None, None, 0, 1]),
            st.integers(0, 99),
        )
    )
)
def test_every_permit_is_answered_exactly_once(actions):
    backlog, added, answered, running = Backlog(2), [], [], []

    def finish():
        answered.append(one := heapq.heappop(running)[2])
        backlog.finish(one, 0.01 * (1 + one.attempt % 9), 0.0)

    for action, run, priority, partition, choice in actions:
        if action == "add":
            added.append(one := work(run, priority, partition))
            answered += [] if backlog.add(one) else [one]
        elif action == "finish" and running:
            finish()
        elif action == "cancel" and added:
            answered += filter(None, [backlog.cancel(b"peer", added[choice % len(added)].attempt)])
        elif action == "drain":
            answered += backlog.cancel_queued()
        for one in started(backlog):
            heapq.heappush(running, (choice, one.attempt, one))
    while running:
        finish()
        for one in started(backlog):
            heapq.heappush(running, (0, one.attempt, one))
    assert Counter(answered) == Counter(added) and len(backlog) == backlog.queued == 0


def test_a_rank_that_does_not_read_is_sent_few_statuses_and_the_latest_once_it_speaks():
    sent = []
    subscribers = Subscribers(lambda peer, status: sent.append(status))
    subscribers.heard_from(b"rank", "run")
    for number in range(1000):
        subscribers.publish({"run": Status({"train": number}), "another": Status({})})
    subscribers.heard_from(b"rank", "run")
    subscribers.announce_drain()
    assert len(sent) < 100 and sent[-2:] == [Status({"train": 999}), Status({}, draining=True)]


def test_a_wait_for_a_stores_rate_limit_is_reported_as_such_and_not_as_a_slowdown():
    backlog = Backlog(4)
    all(backlog.add(work()) for _ in range(8))
    for one in started(backlog):
        backlog.finish(one, 0.2, 0.2)
    started(backlog, 0.2)
    usual, waiting = backlog.statuses(0.2)["run"], backlog.statuses(5, throttled=True)["run"]
    assert waiting == usual._replace(throttled=True) and backlog.statuses(50, True)["run"] is waiting
    assert not backlog.statuses(51)["run"].throttled
