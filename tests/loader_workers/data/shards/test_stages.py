import errno
import pickle
import random
from collections import Counter
from unittest import mock

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from loader_workers.data.shards import Shards, _base, mix
from loader_workers.data.shards._base import Partition
from loader_workers.errors import BadRow, StokerError
from tests.loader_workers.data.shards.in_memory import (
    BAD,
    Lists,
    assert_every_cursor_resumes,
    read,
    read_all,
    steps,
)
from tests.shard_files import drain, ids, write_shard, write_shards


def test_map_filter_and_take_work_on_each_partition():
    source = Lists(range(10), range(10, 20)).filter(lambda n: n % 2).map(lambda n: -n)
    assert read(source, 2) == [[-1, -3, -5, -7, -9], [-11, -13, -15, -17, -19]]
    assert read(source.take(5), 2) == [[-1, -3, -5], [-11, -13]]
    assert source.num_shards == 2
    assert_every_cursor_resumes(source.map(lambda n: n + random.random()).take(7), 2)


@pytest.mark.parametrize("stage", ["map", "filter"])
def test_an_error_in_a_function_names_the_row_and_the_next_row_follows(stage):
    rows = iter(getattr(Lists([0, BAD, 1]).map(int), stage)(lambda n: 1 // n))
    with pytest.raises(BadRow, match=r"(?s)shard 0, row 0: Traceback.*1 // n.*ZeroDivisionError"):
        next(rows)
    with pytest.raises(BadRow, match=r"^shard 0, row 1: it is bad$"):
        next(rows)
    assert list(rows) == [1]


def test_a_function_that_raises_stop_iteration_does_not_end_the_epoch():
    assert read_all(Lists([[], [7]]).map(lambda row: next(iter(row)))) == ["shard 0, row 0", 7]


@pytest.mark.parametrize("error", [ConnectionResetError(), OSError(errno.EIO, "disk"), MemoryError()])
def test_a_fault_of_the_machine_is_not_a_bad_row(error):
    def fail(row):
        raise error

    with pytest.raises(type(error)):
        read(Lists([1]).map(fail))


def test_a_pipeline_pickles_and_its_settings_are_in_its_fingerprint():
    a, b = Lists([{"text": "a", "other": "b"}]), Lists([{"text": "c"}])
    sources = [
        *(a.tokenize(), b.tokenize(), a.tokenize(field="other"), a.map(dict), a.filter(len), a.take(1)),
        *(a.take(2), a.tokenize().pack(4), a.tokenize().pack(5), a.tokenize().pack(5, overlap=True)),
        *(mix([a, b]), mix([b, a]), mix([a, b], [1, 2]), mix([a, b], epoch="exactly_once")),
    ]
    assert len({source.fingerprint() for source in sources}) == len(sources)
    for source in sources:
        copy = pickle.loads(pickle.dumps(source))
        assert (copy.fingerprint(), read(copy)) == (source.fingerprint(), read(source))


def numbered(first, *sizes, shuffle=True):
    numbers = iter(range(first, first + sum(sizes)))
    return Lists(*([next(numbers) for _ in range(size)] for size in sizes), shuffle=shuffle)


@pytest.mark.parametrize("small", [(5, 5, 5, 5), (20,), (7, 0, 13), (1,)], ids=str)
def test_weights_hold_throughout_however_few_shards_a_source_has(small):
    source = mix([numbered(0, 60, 60, 60, 60), numbered(1000, *small)], [3, 1])
    partitions = read(source, 4)
    for rows in partitions:
        for start in range(0, len(rows) - 20, 20):
            assert sum(row >= 1000 for row in rows[start : start + 20]) == pytest.approx(5, abs=1)
    counts = Counter(row for rows in partitions for row in rows)
    assert [counts[row] for row in range(240)] == [1] * 240
    assert len(counts) == 240 + sum(small)


def test_a_source_with_one_shard_repeats_no_row_before_it_has_given_all_and_maps_each_once():
    mapped = []
    single = numbered(1000, 200, shuffle=False).map(lambda row: mapped.append(row) or row)
    rows = read_all(mix([numbered(0, 50, 50, 50, 50), single]), 4, limit=60)
    assert len(set(rows)) == len(rows) == 240
    assert len(set(mapped)) == len(mapped)


def test_an_endless_mix_shuffles_each_pass_anew_and_favours_no_small_shard():
    (rows,) = read(mix([numbered(0, 20)], epoch="endless"), limit=40)
    assert rows[:20] != rows[20:]
    assert sorted(rows[:20]) == sorted(rows[20:]) == list(range(20))
    assert set(Counter(read_all(mix([numbered(0, 2, 18)], epoch="endless"), 2, limit=100)).values()) == {10}


@pytest.mark.parametrize("partitions", [1, 2, 5])
def test_exactly_once_gives_each_row_and_each_error_once(partitions):
    inner = mix([Lists(["a", BAD, "b"]), Lists([])], epoch="exactly_once")
    source = mix([Lists("cd", "efg", "h"), inner, Lists("z")], [1, 9, 0], epoch="exactly_once")
    assert sorted(read_all(source, partitions)) == [*"abcdefgh", "shard 0, row 1"]


@pytest.mark.parametrize("epoch", ["at_least_once", "exactly_once", "endless"])
def test_a_mix_resumes_from_every_cursor(epoch):
    source = mix([numbered(0, 9, 4, 0), Lists(["a", BAD], shuffle=True)], [2, 1], epoch=epoch)
    assert_every_cursor_resumes(source, 3, limit=25)
    assert read(source, 3, seed=1, limit=25) != read(source, 3, seed=2, limit=25)


@pytest.mark.parametrize("rows", [[], [BAD]])
def test_a_source_with_a_weight_and_no_rows_is_refused(rows):
    with pytest.raises(StokerError, match="source 2 of the mix has no rows"):
        read(mix([numbered(0, 9, 9), Lists(rows)]), 2)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda a: mix(a), "a list of one or more"),
        (lambda a: mix([a, [1]]), "source 2 of the mix is a list"),
        (lambda a: mix([a, a], [1]), "1 weights cannot mix 2 sources"),
        (lambda a: mix([a, a], [1, float("nan")]), "must be finite"),
        (lambda a: mix({"a": a}, {"b": 1}), r"has the sources \['a'\], but weights for \['b'\]"),
        (lambda a: mix({1: a}), "need words for names, not 1"),
        (lambda a: mix({"a": 1}), "source a of the mix is a int"),
        (lambda a: mix([a], [0]), "not all zero"),
        (lambda a: mix([a], epoch="once"), "one of at_least_once, exactly_once, endless"),
        (lambda a: a.map("text"), "map takes a function"),
        (lambda a: a.take(0), "from 1 up"),
        (lambda a: a.pack(1, overlap=True), "from 2 up"),
    ],
)
def test_impossible_arguments_are_named(make, message):
    with pytest.raises(StokerError, match=message):
        make(Lists([1]))


def test_names_change_no_order_and_a_row_can_tell_its_source_and_file(tmp_path):
    web, code = (
        write_shards(tmp_path / "web", "jsonl", [9, 9]),
        write_shard(tmp_path / "c.tar", range(20, 26)),
    )
    listed = mix([Shards(web), Shards(code)], [3, 1])
    sources = {"web": Shards(web, file_field="file"), "code": Shards(code, file_field="file")}
    named = mix(sources, {"code": 1, "web": 3}, source_field="source")
    rows = list(named)
    assert (ids(rows), named.fingerprint()) == (ids(listed), listed.fingerprint())
    assert {(int(row["id"]) // 9 if row["source"] == "web" else 2, row["file"]) for row in rows} == {
        (0, "000.jsonl"),
        (1, "001.jsonl"),
        (2, "c.tar"),
    }
    with pytest.raises(BadRow, match="cannot get the field 'source', since it is a int and no dict"):
        next(iter(mix([Lists([1])], source_field="source")))


def test_a_source_with_fewer_rows_than_partitions_repeats_no_row_within_a_pass(tmp_path):
    source = mix([Shards(write_shard(tmp_path / "a.jsonl", range(3)))], epoch="endless")
    by_pass = Counter()
    for number in range(8):
        rows = source.open(Partition(number, 8, 0))
        while (row := next(rows)) and (passes := rows.drawn()[1]) <= 5:
            by_pass[passes, row["id"]] += 1
    assert by_pass == {(passes, id): 1 for passes in range(1, 6) for id in range(3)}


def test_packed_rows_mark_their_documents_and_their_padding():
    documents = Lists([[11, 12, 9], [], [21, 22, 23, 24, 9], [9]])
    assert [list(row.values()) for row in read_all(documents.pack(4))] == [
        [[11, 12, 9, 21], [1, 1, 1, 2], [0, 1, 2, 0]],
        [[22, 23, 24, 9], [1, 1, 1, 1], [0, 1, 2, 3]],
        [[9, 9, 9, 9], [1, 0, 0, 0], [0, 0, 1, 2]],
    ]
    assert [list(row.values()) for row in read_all(documents.pack(5, overlap=True))] == [
        [[9, 11, 12, 9, 21], [0, 1, 1, 1, 2], [0, 0, 1, 2, 0]],
        [[21, 22, 23, 24, 9], [1, 1, 1, 1, 1], [0, 1, 2, 3, 4]],
        [[9, 9, 9, 9, 9], [1, 2, 0, 0, 0], [0, 0, 0, 1, 2]],
    ]


@settings(max_examples=60, deadline=None, derandomize=True)
@given(
    st.lists(st.just(BAD) | st.lists(st.integers(0, 99), max_size=9), max_size=7),
    st.integers(2, 6),
    st.booleans(),
)
def test_packing_gives_each_token_once_and_resumes_from_every_cursor(documents, length, overlap):
    source = Lists(documents).pack(length, overlap=overlap)
    given = read_all(source)
    rows = [row for row in given if isinstance(row, dict)]
    assert len(given) - len(rows) == documents.count(BAD)
    assert all(len(column) == length for row in rows for column in row.values())
    pairs = [pair for row in rows for pair in [*zip(row["tokens"], row["documents"], strict=True)][overlap:]]
    tokens = [token for document in documents if document is not BAD for token in document]
    assert [token for token, number in pairs if number] == tokens
    assert len(pairs) - len(tokens) < length - overlap
    assert_every_cursor_resumes(source)


def test_random_stages_before_and_after_packing_repeat_after_a_jump():
    def augment(document):
        return [*document, random.randrange(99), np.random.randint(99), int(torch.randint(99, ()))]

    documents = mix([Lists([[1] * 9, BAD, [2]] * 2), Lists([[3]])]).filter(lambda _: random.random() < 0.8)
    source = documents.map(augment).pack(5).map(lambda row: augment(row["tokens"].tolist()))
    assert_every_cursor_resumes(source, limit=15)
    assert len({tuple(row[1:4]) for row in read_all(Lists([[1]] * 9).map(augment).pack(4).map(_tokens))}) == 9


def _tokens(row):
    return row["tokens"].tolist()


def test_a_long_document_is_read_once_and_its_cursor_stays_small():
    calls = []
    source = Lists([100_000]).map(lambda size: calls.append(size) or np.arange(size)).pack(1000)
    *_, (_, cursor) = steps(source.open(Partition(0, 1, 0)), limit=99)
    assert (len(calls), len(str(cursor)) < 30) == (1, True)
    assert next(source.open(Partition(0, 1, 0), cursor))["tokens"][0] == 99_000


def test_packing_rows_without_tokens_says_so():
    with pytest.raises(BadRow, match="shard 0, row 0: it has no field 'tokens', only text"):
        list(Lists([{"text": "a"}]).pack(4))


def test_the_seed_of_shards_holds_through_stages(tmp_path):
    (tmp_path / "a.jsonl").write_text("".join(f'{{"n": {n}}}\n' for n in range(50)))

    def order(source, seed):
        with mock.patch.object(_base, "get_worker_info", lambda: mock.Mock(id=0, num_workers=1, seed=seed)):
            return list(mix([source.map(dict)]))

    seeded, unseeded = Shards(tmp_path, seed=1), Shards(tmp_path)
    assert order(seeded, 1) == order(seeded, 2) != order(Shards(tmp_path, seed=2), 1)
    assert order(unseeded, 1) != order(unseeded, 2)


@pytest.mark.parametrize("shuffle", [False, True])
@pytest.mark.parametrize("suffix", ["tar", "parquet", "jsonl", "jsonl.gz"])
def test_a_stage_names_the_file_and_the_row_of_shards(tmp_path, suffix, shuffle):
    def fail(row):
        raise StokerError(int(row["id"]))

    def expected(id):
        place = {"tar": f"key {id}", "parquet": f"row {id % 90 + 1}"}.get(suffix, f"line {id % 90 + 1}")
        return f"{id // 90:03}.{suffix}, {place}: {id}"

    shards = Shards(write_shards(tmp_path, suffix, [90, 90]), shuffle=shuffle, window_bytes=30_000)
    source, found = mix([shards], epoch="exactly_once").map(fail), []
    for partition in Partition(0, 3, 0), Partition(1, 3, 0), Partition(2, 3, 0):
        rows = source.open(partition)
        for _ in range(7):
            with pytest.raises(BadRow) as caught:
                next(rows)
            found.append(caught.value)
        found += drain(source.open(partition, rows.cursor()))
        rows.close()
    assert sorted(map(str, found)) == sorted(map(expected, range(180)))
