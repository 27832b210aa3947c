"""The real scheduler and queue, driven through every order of faults, with no socket or clock."""

import itertools
import random
from collections import Counter

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from loader_workers.client.ordered_queue import OrderedQueue
from loader_workers.fleet.permit_scheduler import PermitScheduler
from loader_workers.protocol.messages import Answer, Permit

REISSUE_SECONDS = 5.0


def permit(number):
    return Permit("batch", "train", number)


class Faults(RuleBasedStateMachine):
    @initialize(size=st.integers(1, 6))
    def start(self, size):
        self.size, self.now, self.taken = size, 0.0, 0
        self.scheduler = PermitScheduler(REISSUE_SECONDS)
        self.names = itertools.count()
        self.released = 0
        self.in_transit = []  # answers that may yet come, in any order
        self.writable = {}  # attempts whose slots a loader could still write to
        self.queue = OrderedQueue(self, map(permit, itertools.count()), lambda: size)
        self.queue.fill()

    def release(self, permit):
        self.released += 1
        return self.scheduler.release(permit)

    def flush(self, enough):
        for attempt in self.scheduler.issue(self.now):
            assert attempt.request.open
            rivals = [one for one in attempt.loader.attempts.values() if one.request is attempt.request]
            assert rivals == [attempt], "issued again to the loader that holds it"
            assert attempt.timeout_seconds >= REISSUE_SECONDS * 2 ** min(attempt.request.timeouts, 16)
            self.in_transit.append(attempt)
            self.writable[attempt.number] = attempt

    def wait(self, request):
        raise AssertionError("only batches that have arrived are taken")

    def deliver(self, sent):
        attempt = self.scheduler.answered(sent.loader.key, sent.number, 0.01, 0, self.now)
        assert attempt is self.writable.pop(sent.number, None), "a slot must be freed exactly once"
        if attempt and attempt.request.open:
            attempt.request.open = False
            attempt.request.answer = Answer(sent.number, "frame", size=sent.request.permit.number)
        self.flush(0)

    @rule(workers=st.integers(1, 4))
    def join(self, workers):
        self.scheduler.join(next(self.names), workers)
        self.flush(0)

    @precondition(lambda self: self.scheduler.loaders)
    @rule(choice=st.integers(0, 99))
    def leave(self, choice):
        key = list(self.scheduler.loaders)[choice % len(self.scheduler.loaders)]
        for attempt in self.scheduler.leave(key):
            del self.writable[attempt.number]
        assert all(attempt.loader.key != key for attempt in self.writable.values())
        self.flush(0)

    @precondition(lambda self: self.in_transit)
    @rule(choice=st.integers(0, 99), fate=st.sampled_from(["comes", "comes", "doubled", "lost"]))
    def answer(self, choice, fate):
        sent = self.in_transit[choice % len(self.in_transit)]
        if fate != "doubled":
            self.in_transit.remove(sent)
        if fate != "lost":
            self.deliver(sent)

    @rule(seconds=st.sampled_from([1, 6, 100]))
    def time_passes(self, seconds):
        self.now += seconds
        self.scheduler.expire(self.now)
        self.flush(0)

    @precondition(lambda self: self.queue.requests[0].answer)
    @rule()
    def take(self):
        assert self.queue.get().answer.size == self.taken, "each batch once, in order"
        self.taken += 1

    @invariant()
    def the_bound_holds_and_no_permit_is_idle(self):
        assert self.released - self.taken == self.size

    @invariant()
    def no_open_permit_is_forgotten(self):
        for request in self.queue.requests:
            assert not request.open or request.holders or list(self.scheduler.waiting).count(request) == 1

    def teardown(self):
        """Progress: once the faults end, the batches flow, though what was in transit never comes."""
        if not self.scheduler.loaders:
            self.join(1)
        self.in_transit, goal = [], self.taken + 2 * self.size
        for stalls in itertools.count():
            while self.in_transit:
                self.deliver(self.in_transit.pop())
            while self.queue.requests[0].answer:
                self.take()
            if self.taken >= goal:
                return
            assert stalls < 100
            if not self.in_transit:
                self.time_passes(2**stalls)


TestFaults = Faults.TestCase
TestFaults.settings = settings(max_examples=150, stateful_step_count=50)


def ledger_of(*loaders):
    scheduler = PermitScheduler(REISSUE_SECONDS)
    for name in loaders:
        scheduler.join(name, 1)
    return scheduler


def test_an_overdue_permit_goes_to_another_loader_with_a_doubled_deadline():
    scheduler = ledger_of("a", "b")
    request = scheduler.release(permit(0))
    (first,) = scheduler.issue(0)
    scheduler.expire(4.9)
    assert not scheduler.issue(4.9)
    scheduler.expire(5.1)
    (second,) = scheduler.issue(5.1)
    assert second.request is request and second.loader is not first.loader
    assert (first.timeout_seconds, second.timeout_seconds, scheduler.reissued) == (5, 10, 1)
    assert scheduler.answered(first.loader.key, first.number, 6.0, 0, 6.0) is first  # a slow batch is kept


def test_a_late_loader_gets_nothing_new_until_it_answers():
    scheduler = ledger_of("a", "b")
    scheduler.release(permit(0))
    (first,) = scheduler.issue(0)
    scheduler.expire(6)
    for number in range(1, 6):
        scheduler.release(permit(number))
    assert first.loader not in {attempt.loader for attempt in scheduler.issue(6)}


def test_slow_batches_are_not_built_twice_when_every_loader_is_late():
    scheduler = ledger_of("a", "b")
    for number in range(8):
        scheduler.release(permit(number))
    assert len(scheduler.issue(0)) == 8
    scheduler.expire(30)
    assert not scheduler.issue(30)


def test_faster_loaders_and_larger_hosts_get_more_permits():
    scheduler = ledger_of("slow", "fast")
    scheduler.join("host", 4)
    shares = {}
    for _ in range(3):
        for number in range(90):
            scheduler.release(permit(number))
        attempts = scheduler.issue(0)
        shares = {key: sum(one.loader.key == key for one in attempts) for key in scheduler.loaders}
        for one in attempts:
            scheduler.answered(one.loader.key, one.number, 0.01 if one.loader.key == "fast" else 0.04, 0, 0)
    assert shares == {"slow": 10, "fast": 40, "host": 40}


def test_a_loader_that_has_not_answered_yet_is_not_taken_for_a_fast_one():
    scheduler = ledger_of("a", "b")
    scheduler.release(permit(0))
    (first,) = scheduler.issue(0)
    scheduler.answered(first.loader.key, first.number, 0.05, 0, 0)
    for number in range(1, 9):
        scheduler.release(permit(number))
    assert sum(attempt.loader is first.loader for attempt in scheduler.issue(0)) == 4


def assign(ranks, hosts, steps, seconds=lambda host: 0.1, queued=lambda host: 0.0):
    """Which hosts get each step's permits, from ranks that met them in different orders."""
    schedulers = [PermitScheduler(REISSUE_SECONDS, tie_break=rank) for rank in range(ranks)]
    for rank, scheduler in enumerate(schedulers):
        for name in random.Random(rank).sample(list(hosts), len(hosts)):
            scheduler.join(name, hosts[name], name)
    for step in range(steps):
        counts = Counter()
        for rank, scheduler in enumerate(schedulers):
            scheduler.release(permit(step * ranks + rank))
            (attempt,) = scheduler.issue(step)
            host = attempt.loader.key
            scheduler.answered(host, attempt.number, seconds(host), queued(host), step)
            counts[host] += 1
        yield counts


def test_ranks_that_cannot_see_each_other_fill_hosts_in_proportion_to_their_workers():
    hosts = {f"host{number}": 8 * (1 + number % 3) for number in range(15)}
    noise = random.Random(0)
    for counts in assign(sum(hosts.values()), hosts, 10, seconds=lambda host: noise.uniform(0.08, 0.12)):
        assert all(abs(counts[name] - workers) <= 2 for name, workers in hosts.items()), counts


@pytest.mark.parametrize("cause", ["seconds", "queued"])
def test_a_host_that_is_slow_or_has_a_long_queue_loses_most_of_its_share(cause):
    slowly = {cause: lambda host: 1.0 if host == "a" else 0.1}
    total = sum(assign(8, dict.fromkeys("abcd", 4), 400, **slowly), Counter())
    assert total["a"] < total.total() / 4 / 5


def test_a_loader_that_joins_gets_its_share_and_one_that_left_gets_nothing():
    scheduler, counts = ledger_of("a", "b"), Counter()
    for number in range(200):
        if number == 50:
            scheduler.join("c", 1)
        if number == 100:
            scheduler.leave("a")
        scheduler.release(permit(number))
        (attempt,) = scheduler.issue(0)
        scheduler.answered(attempt.loader.key, attempt.number, 0.1, 0, 0)
        counts[number // 50, attempt.loader.key] += 1
    assert counts[1, "c"] == pytest.approx(50 / 3, abs=2)
    assert (counts[2, "a"], counts[2, "c"]) == (0, pytest.approx(25, abs=2))


def test_a_host_has_its_share_again_after_one_stall():
    waits = iter([0, 0, 0, 500])
    steps = list(assign(1, {"a": 4, "b": 4}, 200, queued=lambda host: next(waits, 0) if host == "a" else 0))
    assert sum(steps[10:50], Counter())["a"] == 0
    assert sum(steps[100:], Counter())["a"] == pytest.approx(50, abs=2)


def test_a_long_wait_in_a_hosts_queue_does_not_stretch_its_next_deadline():
    scheduler = ledger_of("a")
    for number, queued in enumerate([0, 30, 0]):
        scheduler.release(permit(number))
        (attempt,) = scheduler.issue(0)
        assert attempt.timeout_seconds == REISSUE_SECONDS
        scheduler.answered("a", attempt.number, 0.1, queued, 0)


def test_a_permit_is_not_tied_to_the_preferred_loader_that_failed_it():
    scheduler, tried = ledger_of("a", "b"), set()
    request = scheduler.release(permit(0))
    for _ in range(3):
        (attempt,) = scheduler.issue(0)
        tried.add(attempt.loader.key)
        scheduler.answered(attempt.loader.key, attempt.number, 0.1, 0, 0)
        scheduler.retry(request)
    assert tried == {"a", "b"}
