import itertools
import tracemalloc
from collections import Counter

import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from loader_workers import Bootstrap, InOrder, Mix, Replacement, Shuffle, StokerError
from loader_workers.plan.indexed import IndexedCursor, SizePlan, TokenPlan
from loader_workers.plan.seeds import derive, permute

seeds = st.integers(0, 2**63 - 1)


def epoch(plan, number=0):
    draws, after = plan.take(IndexedCursor.load([number, 0, 0, 0]), 10**9)
    assert after.dump()[:3] == [number + 1, 0, 0] and after.epoch == number + 1
    return [draw.ids.tolist() for draw in draws]


def ids(plan, number=0):
    return list(itertools.chain(*epoch(plan, number)))


@given(st.integers(1, 200) | st.integers(16_380, 70_000), seeds)
def test_a_shuffle_is_a_permutation(size, seed):
    assert np.array_equal(np.sort(permute(np.arange(size), size, seed)), np.arange(size))


@pytest.mark.parametrize("size", [10, 20_000, 10**9])
def test_a_shuffle_puts_an_example_anywhere_and_parts_neighbours(size):
    pairs = np.array([permute(np.arange(2), size, derive(seed)) for seed in range(2000)])
    for values in pairs[:, 0], (pairs[:, 1] - pairs[:, 0]) % size:
        tenths = np.bincount(values * 10 // size, minlength=10)[size == 10 :]  # none is 0 away
        assert tenths.min() > 140 and tenths.max() < 280


def test_the_order_is_the_one_that_checkpoints_were_made_with():
    assert permute(np.arange(6), 6, derive(0, "train")).tolist() == [5, 2, 1, 0, 4, 3]
    assert permute(np.arange(3), 10**9, derive(0, "train")).tolist() == [981867491, 23662430, 50772055]


@example(50_001, 70, 0, False)  # several pools
@example(33_000, 64, 1, True)
@given(st.integers(1, 300), st.integers(1, 70), seeds, st.booleans())
def test_an_epoch_holds_each_example_once(size, batch, seed, drop_last):
    if drop_last and size < batch:
        with pytest.raises(StokerError, match="drop_last leaves no batch"):
            SizePlan([size], Shuffle(), seed, batch, drop_last)
        return
    plan = SizePlan([size], Shuffle(), seed, batch, drop_last)
    batches = epoch(plan)
    assert len(set(ids(plan))) == len(ids(plan)) == (size - size % batch if drop_last else size)
    assert all(len(one) == batch for one in batches[:-1])
    assert plan.batches_in(0) == len(batches)


@given(st.integers(1, 80), st.integers(1, 9), st.integers(1, 7))
def test_ranks_get_equally_many_batches_and_examples_repeat_only_if_too_few(size, batch, ranks):
    plan = SizePlan([size], Shuffle(), 0, batch, False, ranks)
    batches = epoch(plan)
    assert len(batches) % ranks == 0 and all(1 <= len(one) <= batch for one in batches)
    assert set(ids(plan)) == set(range(size))
    assert len(ids(plan)) == max(size, len(batches))


@given(st.integers(1, 40_000), st.integers(100, 900), st.integers(0, 1000))
def test_a_cursor_can_be_computed_from_a_count(size, batch, taken):
    plan = SizePlan([size], InOrder(), 0, batch, False)
    cursor, left = IndexedCursor(), taken
    while left:
        draws, cursor = plan.take(cursor, left)
        left -= len(draws)
    assert plan.cursor_at(taken) == cursor


@given(st.lists(st.tuples(st.integers(0, 40), st.integers(0, 40)), min_size=1), st.integers(40, 200), seeds)
def test_token_batches_keep_the_budget_and_hold_each_example_once(lengths, budget, seed):
    lengths = np.array(lengths, np.uint8)
    plan = TokenPlan([len(lengths)], Shuffle(), seed, budget, lengths, pool=7)
    assert sorted(ids(plan)) == list(range(len(lengths)))
    assert all(len(batch) * int(lengths[batch].max()) <= budget for batch in epoch(plan))


def test_token_batches_are_full_and_shuffled():
    lengths = np.random.default_rng(0).integers(5, 50, (5000, 1))
    batches = epoch(TokenPlan([5000], Shuffle(), 0, 1000, lengths, pool=5000))
    assert lengths.sum() / (1000 * len(batches)) > 0.95
    longest = [lengths[batch].max() for batch in batches]
    assert longest != sorted(longest)


@given(st.lists(st.integers(1, 5), min_size=1, max_size=30), seeds)
def test_the_sequence_does_not_depend_on_how_it_is_taken_or_resumed(counts, seed):
    def make():
        return TokenPlan([23], Shuffle(), seed, 20, np.arange(23).reshape(-1, 1) % 9, pool=5)

    taken, cursor = [], IndexedCursor()
    for count in counts:
        plan = make()
        draws, cursor = plan.take(IndexedCursor.load(cursor.dump()), count)
        taken += draws
    assert [draw.number for draw in taken] == list(range(len(taken)))
    straight = itertools.chain.from_iterable(epoch(make(), number) for number in itertools.count())
    assert [draw.ids.tolist() for draw in taken] == list(itertools.islice(straight, len(taken)))


def test_a_billion_examples_take_no_memory():
    tracemalloc.start()
    plan = SizePlan([10**9], Shuffle(), 0, 64, False)
    draws, _ = plan.take(plan.cursor_at(10**7), 4)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 4 << 20 and draws[0].number == 10**7 and plan.batches_in(0) == 10**9 // 64


def test_a_mix_keeps_its_weights_and_deals_each_source_evenly():
    plan = SizePlan([7, 0, 1000], Mix([3, 0, 1], draws=100), 0, 10, False)
    drawn = [one for number in range(40) for one in ids(plan, number)]
    assert sum(one < 7 for one in drawn[:100]) == 75
    assert sorted(one for one in drawn if one >= 7) == list(range(7, 1007))
    assert {Counter(drawn)[one] for one in range(7)} == {428, 429}


@pytest.mark.parametrize(
    ("weights", "parts"), [([1], [2, 3]), ([1, -1], [2, 3]), ([0, 0], [2, 3]), ([1, 1], [2, 0])]
)
def test_a_mix_that_cannot_be_drawn_is_refused(weights, parts):
    with pytest.raises(StokerError, match="weight"):
        SizePlan(parts, Mix(weights), 0, 1, False)


def test_replacement_draws_independently():
    plan = SizePlan([1000], Replacement(draws=1000), 0, 10, False)
    assert 600 < len(set(ids(plan))) < 665  # 1 - 1/e of them
    assert sorted(ids(plan, 0)) != sorted(ids(plan, 1))


def test_a_bootstrap_sample_is_the_same_each_epoch_in_another_order():
    plan = SizePlan([100], Bootstrap(5), 0, 10, False)
    assert sorted(ids(plan, 0)) == sorted(ids(plan, 1)) == sorted(Bootstrap(5).sample(100))
    assert ids(plan, 0) != ids(plan, 1) and len(set(ids(plan))) < 80
