from collections import Counter

from hypothesis import given
from hypothesis import strategies as st

from loader_workers.plan.partitioned import (
    BatchId,
    Outcome,
    PartitionedCursor,
    Position,
    arrange,
    default_partitions,
    even_tail,
    take,
)


def steps_of(lengths, count):
    """One epoch, learning of each batch only when the plan asks, and through a saved position each step."""
    position, steps = Position(), []
    while not position.epoch:
        outcomes = {}
        while (taken := take(position, len(lengths), count, outcomes)).missing:
            batch = taken.missing[-1]
            left = lengths[batch.partition] - batch.number
            outcomes[batch] = Outcome(int(left > 0), left <= 1)
        steps.append(taken.batches)
        position = PartitionedCursor.load(PartitionedCursor(taken.after).dump()).position
    return steps


@given(st.lists(st.integers(0, 6), min_size=1, max_size=9).filter(any), st.integers(1, 7))
def test_steps_take_the_live_partitions_in_turn_and_only_the_last_is_short(lengths, count):
    order = [BatchId(0, n, p) for n in range(6) for p, length in enumerate(lengths) if n < length]
    assert steps_of(lengths, count) == [order[at : at + count] for at in range(0, len(order), count)]


@given(st.integers(1, 12))
def test_by_default_a_partition_keeps_its_place_in_every_step(count):
    partitions = default_partitions(count, shards=100)
    assert partitions >= 8 and default_partitions(count, shards=3) == 3 and default_partitions(count, 0) == 1
    for step in steps_of([3] * partitions, count):
        assert [batch.partition % count for batch in arrange(step[::-1], count)] == list(range(count))


@given(st.lists(st.integers(0, 5), min_size=1, max_size=6), st.integers(0, 3))
def test_arranging_loses_no_batch(partitions, spare):
    batches = [BatchId(0, number, partition) for number, partition in enumerate(partitions)]
    assert sorted(arrange(batches, len(batches) + spare)) == batches


@given(st.lists(st.tuples(st.integers(1, 5), st.booleans()), min_size=1, max_size=9), st.integers(2, 5))
def test_an_even_tail_repeats_rows_only_if_there_are_too_few(sizes, ranks):
    outcomes = {BatchId(0, 0, at): Outcome(*size) for at, size in enumerate(sizes)}
    tail = even_tail(list(outcomes), ranks, outcomes)
    rows = [[(one.partition, row) for row in range(*one.rows or [sizes[one.partition][0]])] for one in tail]
    counts, total = Counter(row for batch in rows for row in batch), sum(size for size, _ in sizes)
    assert len(tail) == len(sizes) + -len(sizes) % ranks and all(rows)
    assert len(counts) == total and counts.total() == max(total, len(tail))
