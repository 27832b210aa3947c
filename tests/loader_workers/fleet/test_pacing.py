"""What a rank does about slow hosts, with no socket or clock."""

from collections import Counter

import pytest

from loader_workers.fleet.permit_scheduler import PermitScheduler
from loader_workers.protocol.messages import FIRST, PROBE, Permit, Status


class Rank:
    """Four hosts take 0.2 s for a batch, which is needed `lead` seconds after its permit is issued."""

    def __init__(self, lead=1.0, local=False, **options):
        self.scheduler, self.now, self.number, self.lead = PermitScheduler(5.0, **options), 1.0, 0, lead
        for name in "abcd":
            self.scheduler.join(name, 4, name, address=name * local)
            self.report(name, 0.2)
        self.run(100)

    def report(self, name, seconds, **rest):
        self.scheduler.report(name, Status({"train": seconds}, **rest))

    def issue(self):
        self.number += 1
        self.scheduler.release(Permit("batch", "train", self.number))
        return self.scheduler.issue(self.now)

    def answer(self, attempt):
        self.scheduler.answered(attempt.loader.key, attempt.number, 0.2, 0, self.now)
        attempt.request.open = False

    def run(self, steps):
        """The permits by host, and the probes as upper case."""
        counts = Counter()
        for _ in range(steps):
            attempts = self.issue()
            self.now += 0.2
            for attempt in attempts:
                key = attempt.loader.key
                counts[key.upper() if attempt.request.priority == PROBE else key] += 1
                self.answer(attempt)
            self.scheduler.pacing.taken(attempts[0].request, attempts[0].issued + self.lead)
        return counts

    def hedges_at(self, now):
        self.now = now
        self.scheduler.expire(now)
        return self.scheduler.issue(now)


def test_a_host_that_would_be_late_gets_only_probes_and_its_share_again_once_it_recovers():
    rank = Rank()
    rank.report("a", 4.0)
    counts = rank.run(200)
    assert counts["a"] == 0 and 10 < counts["A"] <= 50 and counts.total() == 200 + counts["A"]
    assert list(rank.scheduler.pacing.slowdowns("train").values()) == [20]
    rank.report("a", 0.22)
    assert rank.run(200)["a"] == pytest.approx(50, abs=2)


def test_a_slow_host_gets_a_share_by_its_speed_of_permits_that_are_not_urgent():
    rank = Rank(lead=10.0)
    rank.report("a", 0.8)
    assert rank.run(800)["a"] == pytest.approx(200 / 4, abs=5)


def test_the_one_quick_host_sets_the_standard_and_hosts_that_are_all_slow_are_all_used():
    rank = Rank()
    for name in "abc":
        rank.report(name, 4.0)
    assert rank.run(40)["d"] == 40
    rank.report("d", 4.0)
    assert set(rank.run(40)) == set("abcd")


def test_a_second_host_is_asked_before_a_batch_is_needed_and_the_first_is_then_cancelled():
    rank = Rank()
    (first,) = rank.issue()
    assert not rank.hedges_at(first.issued + 0.3)
    (second,) = rank.hedges_at(first.issued + 0.5)
    assert second.request is first.request and second.loader is not first.loader
    assert (second.request.priority, rank.scheduler.hedged, rank.scheduler.reissued) == (FIRST, 1, 0)
    rank.answer(second)
    assert rank.scheduler.expire(rank.now) == [first] and not rank.scheduler.expire(rank.now)
    assert first.loader.key not in rank.run(40)  # until it answers


def test_the_permits_of_a_host_that_reports_being_slow_are_hedged_at_once():
    rank = Rank()
    (first,) = rank.issue()
    rank.report(first.loader.key, 4.0)
    assert [one.request for one in rank.hedges_at(first.issued)] == [first.request]


def test_batches_that_are_slow_on_any_host_are_seldom_built_twice():
    rank = Rank()
    for _ in range(100):
        (first,) = rank.issue()
        for attempt in first, *rank.hedges_at(first.issued + 4):
            rank.answer(attempt)
        rank.run(9)
    assert 8 < rank.scheduler.hedged <= 8 + 0.02 * 1000


@pytest.mark.parametrize("how", [{"hedges": False}, {"local": True}])
def test_nothing_is_hedged_with_the_option_off_or_on_local_loaders(how):
    rank = Rank(**how)
    (first,) = rank.issue()
    assert not rank.hedges_at(first.issued + 4)


def test_a_draining_host_gets_no_permit_even_if_it_is_the_last():
    rank = Rank()
    for name in "abc":
        rank.report(name, 0.2, draining=True)
    assert set(rank.run(20)) == {"d"}
    rank.report("d", 0.2, draining=True)
    assert not rank.issue() and len(rank.scheduler.waiting) == 1


def test_a_host_that_waits_for_a_stores_rate_limit_keeps_its_permit_until_that_is_overdue_anew():
    rank = Rank()
    (first,) = rank.issue()
    for seconds in range(1, 300):
        rank.scheduler.expire(first.issued + seconds, throttled=[first.loader.key])
    assert not rank.hedges_at(first.issued + 303)
    assert [one.request for one in rank.hedges_at(first.issued + 305)] == [first.request]
