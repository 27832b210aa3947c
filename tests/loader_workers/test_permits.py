"""The real ledger and queue, driven through every order of faults, with no socket or clock."""

import itertools
import random
from collections import Counter

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from loader_workers.ordered import OrderedQueue
from loader_workers.permits import Ledger
from loader_workers.wire import Answer, Permit

PATIENCE = 5.0


def permit(number):
    return Permit("batch", "train", number)


class Faults(RuleBasedStateMachine):
    @initialize(size=st.integers(1, 6))
    def start(self, size):
        self.size, self.now, self.taken = size, 0.0, 0
        self.ledger = Ledger(PATIENCE)
        self.names = itertools.count()
        self.released = 0
        self.in_transit = []  # answers that may yet come, in any order
        self.writable = {}  # attempts whose slots a loader could still write to
        self.queue = OrderedQueue(self, map(permit, itertools.count()), lambda: size)
        self.queue.fill()

    def release(self, permit):
        self.released += 1
        return self.ledger.release(permit)

    def nudge(self, enough):
        for attempt in self.ledger.issue(self.now):
            assert attempt.ticket.open
            rivals = [one for one in attempt.loader.attempts.values() if one.ticket is attempt.ticket]
            assert rivals == [attempt], "issued again to the loader that holds it"
            assert attempt.allowance >= PATIENCE * 2 ** min(attempt.ticket.misses, 16)
            self.in_transit.append(attempt)
            self.writable[attempt.number] = attempt

    def wait(self, ticket):
        raise AssertionError("only batches that have arrived are taken")

    def deliver(self, sent):
        attempt = self.ledger.answered(sent.loader.key, sent.number, 0.01)
        assert attempt is self.writable.pop(sent.number, None), "a slot must be freed exactly once"
        if attempt and attempt.ticket.open:
            attempt.ticket.open = False
            attempt.ticket.answer = Answer(sent.number, "frame", size=sent.ticket.permit.number)
        self.nudge(0)

    @rule(workers=st.integers(1, 4))
    def join(self, workers):
        self.ledger.join(next(self.names), workers)
        self.nudge(0)

    @precondition(lambda self: self.ledger.loaders)
    @rule(choice=st.integers(0, 99))
    def leave(self, choice):
        key = list(self.ledger.loaders)[choice % len(self.ledger.loaders)]
        for attempt in self.ledger.leave(key):
            del self.writable[attempt.number]
        assert all(attempt.loader.key != key for attempt in self.writable.values())
        self.nudge(0)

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
        self.ledger.expire(self.now)
        self.nudge(0)

    @precondition(lambda self: self.queue.tickets[0].answer)
    @rule()
    def take(self):
        assert self.queue.get().answer.size == self.taken, "each batch once, in order"
        self.taken += 1

    @invariant()
    def the_bound_holds_and_no_permit_is_idle(self):
        assert self.released - self.taken == self.size

    @invariant()
    def no_open_permit_is_forgotten(self):
        for ticket in self.queue.tickets:
            assert not ticket.open or ticket.holders or list(self.ledger.waiting).count(ticket) == 1

    def teardown(self):
        """Progress: once the faults end, the batches flow, though what was in transit never comes."""
        if not self.ledger.loaders:
            self.join(1)
        self.in_transit, goal = [], self.taken + 2 * self.size
        for stalls in itertools.count():
            while self.in_transit:
                self.deliver(self.in_transit.pop())
            while self.queue.tickets[0].answer:
                self.take()
            if self.taken >= goal:
                return
            assert stalls < 100
            if not self.in_transit:
                self.time_passes(2**stalls)


TestFaults = Faults.TestCase
TestFaults.settings = settings(max_examples=150, stateful_step_count=50)


def ledger_of(*loaders):
    ledger = Ledger(PATIENCE)
    for name in loaders:
        ledger.join(name, 1)
    return ledger


def test_an_overdue_permit_goes_to_another_loader_with_a_doubled_deadline():
    ledger = ledger_of("a", "b")
    ticket = ledger.release(permit(0))
    (first,) = ledger.issue(0)
    ledger.expire(4.9)
    assert not ledger.issue(4.9)
    ledger.expire(5.1)
    (second,) = ledger.issue(5.1)
    assert second.ticket is ticket and second.loader is not first.loader
    assert (first.allowance, second.allowance, ledger.reissued) == (5, 10, 1)
    assert ledger.answered(first.loader.key, first.number, 6.0) is first  # the slow batch is not lost


def test_a_late_loader_gets_nothing_new_until_it_answers():
    ledger = ledger_of("a", "b")
    ledger.release(permit(0))
    (first,) = ledger.issue(0)
    ledger.expire(6)
    for number in range(1, 6):
        ledger.release(permit(number))
    assert first.loader not in {attempt.loader for attempt in ledger.issue(6)}


def test_slow_batches_are_not_built_twice_when_every_loader_is_late():
    ledger = ledger_of("a", "b")
    for number in range(8):
        ledger.release(permit(number))
    assert len(ledger.issue(0)) == 8
    ledger.expire(30)
    assert not ledger.issue(30)


def test_faster_loaders_and_larger_hosts_get_more_permits():
    ledger = ledger_of("slow", "fast")
    ledger.join("host", 4)
    shares = {}
    for _ in range(3):
        for number in range(90):
            ledger.release(permit(number))
        attempts = ledger.issue(0)
        shares = {key: sum(one.loader.key == key for one in attempts) for key in ledger.loaders}
        for one in attempts:
            ledger.answered(one.loader.key, one.number, 0.01 if one.loader.key == "fast" else 0.04)
    assert shares == {"slow": 10, "fast": 40, "host": 40}


def test_a_loader_that_has_not_answered_yet_is_not_taken_for_a_fast_one():
    ledger = ledger_of("a", "b")
    ledger.release(permit(0))
    (first,) = ledger.issue(0)
    ledger.answered(first.loader.key, first.number, 0.05)
    for number in range(1, 9):
        ledger.release(permit(number))
    assert sum(attempt.loader is first.loader for attempt in ledger.issue(0)) == 4


def deal(ranks, hosts, steps, seconds=lambda host: 0.1, queued=lambda host: 0.0):
    """Which hosts get each step's permits, from ranks that met them in different orders."""
    ledgers = [Ledger(PATIENCE, turn=rank) for rank in range(ranks)]
    for rank, ledger in enumerate(ledgers):
        for name in random.Random(rank).sample(list(hosts), len(hosts)):
            ledger.join(name, hosts[name], name)
    for step in range(steps):
        counts = Counter()
        for rank, ledger in enumerate(ledgers):
            ledger.release(permit(step * ranks + rank))
            (attempt,) = ledger.issue(step)
            host = attempt.loader.key
            ledger.answered(host, attempt.number, seconds(host), queued(host))
            counts[host] += 1
        yield counts


def test_ranks_that_cannot_see_each_other_fill_hosts_in_proportion_to_their_workers():
    hosts = {f"host{number}": 8 * (1 + number % 3) for number in range(15)}
    noise = random.Random(0)
    for counts in deal(sum(hosts.values()), hosts, 10, seconds=lambda host: noise.uniform(0.08, 0.12)):
        assert all(abs(counts[name] - workers) <= 2 for name, workers in hosts.items()), counts


@pytest.mark.parametrize("cause", ["seconds", "queued"])
def test_a_host_that_is_slow_or_has_a_long_line_loses_most_of_its_share(cause):
    slowly = {cause: lambda host: 1.0 if host == "a" else 0.1}
    total = sum(deal(8, dict.fromkeys("abcd", 4), 400, **slowly), Counter())
    assert total["a"] < total.total() / 4 / 5


def test_a_loader_that_joins_gets_its_share_and_one_that_left_gets_nothing():
    ledger, counts = ledger_of("a", "b"), Counter()
    for number in range(200):
        if number == 50:
            ledger.join("c", 1)
        if number == 100:
            ledger.leave("a")
        ledger.release(permit(number))
        (attempt,) = ledger.issue(0)
        ledger.answered(attempt.loader.key, attempt.number, 0.1)
        counts[number // 50, attempt.loader.key] += 1
    assert counts[1, "c"] == pytest.approx(50 / 3, abs=2)
    assert (counts[2, "a"], counts[2, "c"]) == (0, pytest.approx(25, abs=2))


def test_a_host_has_its_share_again_after_one_stall():
    waits = iter([0, 0, 0, 500])
    steps = list(deal(1, {"a": 4, "b": 4}, 200, queued=lambda host: next(waits, 0) if host == "a" else 0))
    assert sum(steps[10:50], Counter())["a"] == 0
    assert sum(steps[100:], Counter())["a"] == pytest.approx(50, abs=2)


def test_a_long_wait_in_a_hosts_line_does_not_stretch_its_next_deadline():
    ledger = ledger_of("a")
    for number, queued in enumerate([0, 30, 0]):
        ledger.release(permit(number))
        (attempt,) = ledger.issue(0)
        assert attempt.allowance == PATIENCE
        ledger.answered("a", attempt.number, 0.1, queued)


def test_a_permit_is_not_tied_to_the_home_that_failed_it():
    ledger, tried = ledger_of("a", "b"), set()
    ticket = ledger.release(permit(0))
    for _ in range(3):
        (attempt,) = ledger.issue(0)
        tried.add(attempt.loader.key)
        ledger.answered(attempt.loader.key, attempt.number, 0.1)
        ledger.retry(ticket)
    assert tried == {"a", "b"}
