"""The rest of an amended epoch of a data set with a length."""

import os
import random
from collections import Counter
from types import SimpleNamespace

import numpy as np
import pytest

from loader_workers import InOrder, Mix, Shuffle
from loader_workers.plan.indexed import IndexedCursor, Rest, SizePlan, TokenPlan
from loader_workers.plan.unread import Unread

CASES = int(os.environ.get("AMEND_CASES", 40))


def test_unread_positions_are_those_of_a_list():
    draw, unread, left = random.Random(0), Unread(), list(range(5000))
    for _ in range(60):
        first = draw.randint(0, 9)
        others = draw.sample(range(first, first + 40), draw.randint(0, 30))
        unread = unread.without(first, np.array(others, np.int64))
        left = [one for at, one in enumerate(left) if at >= first and at not in others]
        assert unread.at(np.arange(200)).tolist() == left[:200]
        assert (
            unread.every(3, 1).at(np.arange(50)).tolist() == [one // 3 for one in left if one % 3 == 1][:50]
        )
        assert unread.read_count == 5000 - len(left) and len(unread.bits) < 20


def plan_of(draw, parts, sampler, version):
    if draw.random() < 0.5:
        return SizePlan(parts, sampler, 1, draw.randint(1, 5), False, version=version)
    return TokenPlan(
        parts, sampler, 1, draw.randint(4, 12), np.arange(sum(parts))[:, None] % 4 + 1, 9, version
    )


class Run(SimpleNamespace):
    def take(self, count):
        """The examples, each as its part and its index there."""
        batches, self.cursor = self.plan.take(self.cursor, count)
        starts = np.cumsum([0, *self.parts])
        ids = [one for batch in batches for one in batch.ids.tolist()]
        return [(part := int(np.searchsorted(starts, one, "right")) - 1, one - starts[part]) for one in ids]

    def amend(self, draw, parts, sampler):
        old, epoch = self.plan, self.cursor.epoch
        if (parts, sampler) == (self.parts, self.sampler):
            rest = Rest(1, epoch, old.unread(self.cursor), old.rest.backlog)
        else:
            rest = Rest(1, epoch, backlog=old.backlog(self.cursor, parts, sampler, draw.getrandbits(32)))
        self.plan, self.parts, self.sampler = plan_of(draw, parts, sampler, self.version), parts, sampler
        self.plan.amend(Rest.load(rest.dump()))
        self.cursor = IndexedCursor(epoch, taken=self.cursor.taken)


def begin(draw, sampler):
    parts, version = [draw.randint(40, 90), draw.randint(1, 9)], draw.choice([1, 2])
    plan = plan_of(draw, parts, sampler, version)
    return Run(plan=plan, parts=parts, sampler=sampler, version=version, cursor=IndexedCursor())


def grown(draw, parts):
    return [size + draw.choice([0, 0, 1, 7]) for size in parts]


@pytest.mark.parametrize("seed", range(CASES))
def test_an_epoch_has_each_example_once(seed):
    draw = random.Random(seed)
    run, found = begin(draw, draw.choice([Shuffle(), InOrder()])), []
    for _ in range(4):
        found += run.take(draw.randint(0, 1))
        run.amend(draw, grown(draw, run.parts) + [3] * (draw.random() < 0.2), run.sampler)
    every = [(part, at) for part, size in enumerate(run.parts) for at in range(size)]
    assert sorted(found + run.take(999)) == sorted(run.take(999)) == every


@pytest.mark.parametrize("seed", range(CASES))
def test_a_mix_finishes_its_passes(seed):
    """At the end of an epoch that was not amended, a part's old examples have come equally often."""
    draw = random.Random(seed)
    run, counts = begin(draw, draw.choice([Shuffle(), Mix([1, 1]), Mix([1, 0.37], 50)])), Counter()
    old = run.parts
    for _ in range(4):
        counts.update(run.take(draw.randint(1, 9)))
        run.amend(draw, grown(draw, run.parts), Mix(draw.choice([[1, 1], [3, 1], [1, 2]])))
    for _ in range(4):
        counts.update(last := run.take(999))
    for part, size in enumerate(old):
        assert np.ptp([counts[part, at] for at in range(size)]) <= 1
    assert sum(part for part, _ in last) == pytest.approx(
        len(last) * run.sampler.weights[1] / sum(run.sampler.weights), abs=1
    )
    assert all(counts[part, size - 1] for part, size in enumerate(run.parts))


def test_an_amended_mix_begins_no_pass_before_the_last_is_finished():
    old = SizePlan([9900, 100], Mix([999, 1]), 0, 5, False)
    plan = SizePlan([9900, 100], Mix([1, 1]), 0, 5, False)
    plan.amend(Rest(1, 0, backlog=old.backlog(IndexedCursor(), [9900, 100], Mix([1, 1]), 0)))
    small = [
        one for batch in plan.take(IndexedCursor(), 1900)[0] for one in batch.ids.tolist() if one >= 9900
    ]
    assert [len(set(small[at : at + 100])) for at in range(0, 4000, 100)] == [100] * 40


def test_other_batch_sizes_keep_the_order_of_a_billion_examples():
    plans = [SizePlan([10**9], Shuffle(), 0, size, False) for size in (64, 100)]
    plans[1].amend(Rest(1, 0, plans[0].unread(cursor := plans[0].cursor_at(10**7))))
    old, new = (plan.take(at, 1)[0][0].ids for plan, at in zip(plans, (cursor, IndexedCursor()), strict=True))
    assert new[:64].tolist() == old.tolist() and plans[1].batches_in(0) == 3_600_000
