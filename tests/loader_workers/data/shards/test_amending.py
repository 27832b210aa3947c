"""An epoch of `Shards` and its stages goes on with other files, sources and stages, from its marks alone."""

import gzip
import json
import os
import random
import shutil
from collections import Counter
from itertools import islice
from unittest import mock

import pytest

from loader_workers.data.shards import Shards, _base, amending, mix
from loader_workers.errors import Inexact
from loader_workers.streams.source import Terms, active_terms
from tests import amended_data
from tests.amended_data import MAX_TOKENS, amended, audit_one_pass, first_spec, pipeline, targets, tokens_in
from tests.shard_files import ids, write_shard, write_shards

CASES = int(os.environ.get("AMEND_CASES", 25))


class Epoch:
    """Reads partitions as a job's loaders do."""

    def __init__(self, make, partitions, order=2):
        self._carried, self._seed = b"", 0
        self._begin(make, partitions, order)

    def _begin(self, make, partitions, order):
        self._make, self._order, self._outline = make, order, make()._dump_outline()
        self._marks, self._seed = [False] * partitions, self._seed + 1
        self._open = [self._opened(number) for number in range(partitions)]

    def _opened(self, number, state=None):
        source = self._make()
        if state:
            source.load_state_dict(state)
        worker = mock.Mock(id=number, num_workers=len(self._marks), seed=self._seed + number, dataset=source)
        token = active_terms.set(Terms(self._order, False, True, self._carried))
        with mock.patch.object(_base, "get_worker_info", lambda: worker):
            rows = iter(source)
        active_terms.reset(token)
        return source, rows

    def read(self, number, count=None):
        rows = self._open[number][1]
        found = list(islice(rows, count))
        if found:
            self._marks[number] = rows.marker()[0]
        return found

    def reopen(self, number):
        """As after a loader's death."""
        if self._marks[number]:
            self._open[number] = self._opened(number, self._open[number][0].state_dict())

    def each(self, count=None):
        return [row for number in range(len(self._marks)) for row in self.read(number, count)]

    def amend(self, make, partitions=None):
        place = amending.Reached(self._outline, self._carried, self._order, self._marks)
        self._carried = amending.carry_over(place, make()._dump_outline())
        self._begin(make, partitions or len(self._marks), 2)


def wander(draw, files, specs, given, amendments):
    """Read some of each partition, and then amend, again and again. Returns the epoch."""
    epoch = Epoch(lambda: pipeline(specs[-1]), partitions := draw.choice([1, 2, 5]))
    for _ in range(amendments):
        given.append([])
        for number in draw.choices(range(partitions), k=2 * partitions):
            for row in epoch.read(number, draw.choice([1, 2, 5, 12])):
                given[-1] += targets(specs[-1], **{key: row[key] for key in ("tokens", "documents")})
            if draw.random() < 0.3:
                epoch.reopen(number)
        specs.append(amended(draw, specs[-1], files))
        epoch.amend(lambda: pipeline(specs[-1]), partitions := draw.choice([1, 2, 5]))
    return epoch


@pytest.mark.parametrize("seed", range(CASES))
def test_a_pass_gives_each_token_once_through_random_amendments(tmp_path, seed):
    files = amended_data.write(tmp_path, draw := random.Random(seed))
    specs, given = [first_spec(draw, files, "exactly_once")], []
    rest = wander(draw, files, specs, given, draw.randint(1, 6)).each()
    given.append([token for row in rest for token in targets(specs[-1], row["tokens"], row["documents"])])
    audit_one_pass(given, specs, files)


@pytest.mark.parametrize("seed", range(CASES))
def test_a_source_that_repeats_finishes_every_pass_through_random_amendments(tmp_path, seed):
    """Partitions are in different passes. One partition then reads on, until the tokens have come equally."""
    files = amended_data.write(tmp_path, draw := random.Random(seed), sizes=(1, 3, 6, 9))
    specs, given = [first_spec(draw, files, "endless")], []
    epoch = wander(draw, files, specs, given, draw.randint(1, 4))
    name, source = next(iter(specs[-1]["sources"].items()))
    alone = specs[-1] | {"sources": {name: source}, "form": "dict", "late": False}
    epoch.amend(lambda: pipeline(alone), 1)
    steady = set.intersection(*(tokens_in(spec, files) for spec in (*specs, alone)))
    counts = Counter(token for tokens in given for token in tokens if token in steady)
    levels = set()
    while len(levels) < 3 and steady:  # a token that is lost or repeated might hide once or twice
        (row,) = epoch.read(0, 1)
        for token in filter(steady.__contains__, targets(alone, row["tokens"], row["documents"])):
            counts[token] += 1
            if len(found := {counts[one] for one in steady}) == 1:
                levels |= found
        assert max(counts.values(), default=0) < 200


@pytest.mark.parametrize("suffix", ["tar", "parquet", "jsonl", "jsonl.gz"])
@pytest.mark.parametrize("order", [1, 2])
def test_a_file_may_be_gone_and_may_come_back(tmp_path, suffix, order):
    folder, away = write_shards(tmp_path / "data", suffix, [50] * 4), tmp_path / f"001.{suffix}"
    make = lambda: Shards(folder, window_bytes=40_000)  # noqa: E731
    epoch = Epoch(make, 2, order)
    found = ids(epoch.each(30))
    shutil.move(folder / away.name, away)
    epoch.amend(make)
    found += (without := ids(epoch.each(20)))
    shutil.move(away, folder)
    epoch.amend(make)
    assert not any(50 <= id < 100 for id in without)
    assert sorted(found + ids(epoch.each())) == list(range(200))


def test_new_files_are_mixed_into_the_rest_of_the_pass(tmp_path):
    write_shards(tmp_path, "jsonl", [300])
    epoch = Epoch(lambda: Shards(tmp_path, window_bytes=50_000), 1)
    epoch.each(100)
    write_shard(tmp_path / "new.jsonl", range(1000, 1200))
    epoch.amend(lambda: Shards(tmp_path, window_bytes=50_000))
    assert 35 < sum(id >= 1000 for id in ids(epoch.each(100))) < 65


def test_files_may_move_while_others_are_added(tmp_path):
    here, there = (write_shards(tmp_path / f"of-{n}", "jsonl", [40] * n) for n in (2, 3))
    epoch = Epoch(lambda: Shards(here), 2)
    found = ids(epoch.each(15))
    epoch.amend(lambda: Shards(there))
    assert sorted(found + ids(epoch.each())) == list(range(120))


@pytest.mark.parametrize("moves", ["folder and name", "half", "into a subfolder", "renamed"])
def test_files_that_move_repeat_no_row(tmp_path, moves):
    paths = sorted(write_shards(tmp_path / "a", "jsonl", [40] * 4).iterdir())
    epoch = Epoch(lambda: mix({"a": Shards(paths)}, epoch="exactly_once"), 2)
    found, name = ids(epoch.each(30)), "web" if moves == "folder and name" else "a"
    for at, path in enumerate(paths[: 2 if moves == "half" else 4]):
        folder = {"into a subfolder": "a/old", "renamed": "a"}.get(moves, "web")
        os.renames(path, new := tmp_path / folder / (f"part-{at}.jsonl" if moves == "renamed" else path.name))
        paths[at] = new
    paths.append(write_shard(tmp_path / "a/new/000.jsonl", range(160, 200)))
    epoch.amend(lambda: mix({name: Shards(paths)}, epoch="exactly_once"))
    assert sorted(found + ids(epoch.each())) == list(range(200))


@pytest.mark.parametrize("files", [1, 50])
def test_other_files_of_the_same_names_and_sizes_are_new(tmp_path, files):
    """Of fifty files, only some are compared by their first bytes."""
    for folder, first in ("a", 14_000), ("b", 28_000):
        for file in range(files):
            write_shard(tmp_path / folder / f"{file}.jsonl", range(first + 7 * file, first + 7 * file + 7))
    epoch = Epoch(lambda: Shards(tmp_path / "a"), 1)
    epoch.each(5 * files)
    epoch.amend(lambda: Shards(tmp_path / "b"))
    assert (tmp_path / "a/0.jsonl").stat().st_size == (tmp_path / "b/0.jsonl").stat().st_size
    assert sorted(ids(epoch.each())) == list(range(28_000, 28_000 + 7 * files))


def test_a_file_that_no_sample_vouches_for_is_refused_unless_it_moves_with_sampled_ones(tmp_path):
    paths = [write_shard(tmp_path / f"a/{at}.jsonl", range(7 * at, 7 * at + 7)) for at in range(200, 250)]
    unsampled = min(set(range(50)) - Shards(paths)._heads().keys())
    other = write_shard(tmp_path / "b" / paths[unsampled].name, range(2800, 2807))
    assert other.stat().st_size == paths[unsampled].stat().st_size
    found = ids((epoch := Epoch(lambda: Shards(paths), 1)).each(345))
    with pytest.raises(Inexact, match="nothing tells whether it is that file"):
        epoch.amend(lambda: Shards([*paths[:unsampled], other, *paths[unsampled + 1 :]]))
    (tmp_path / "a").rename(tmp_path / "moved")
    epoch.amend(lambda: Shards(tmp_path / "moved"))
    assert sorted(found + ids(epoch.each())) == list(range(1400, 1750))


def halves(folder, *names):
    keeps = {"even": lambda row: row["id"] % 2 == 0, "odd": lambda row: row["id"] % 2, "all": bool}
    return mix({name: Shards(folder).filter(keeps[name]) for name in names}, epoch="exactly_once")


@pytest.mark.parametrize(("before", "after"), [(["all"], ["even", "odd"]), (["even"], ["even", "odd"])])
def test_a_source_may_be_split_by_filters_or_get_a_sibling_on_its_files(tmp_path, before, after):
    write_shards(tmp_path, "jsonl", [100, 100])
    found = ids((epoch := Epoch(lambda: halves(tmp_path, *before), 2)).each(30))
    epoch.amend(lambda: halves(tmp_path, *after))
    assert sorted(found + ids(epoch.each())) == list(range(200))


def test_sources_on_the_same_files_may_leave_but_cannot_be_merged(tmp_path):
    write_shards(tmp_path, "jsonl", [100, 100])
    found = ids((epoch := Epoch(lambda: halves(tmp_path, "even", "odd"), 2)).each(30))
    with pytest.raises(Inexact, match="have each given some rows of"):
        epoch.amend(lambda: halves(tmp_path, "all"))
    epoch.amend(lambda: halves(tmp_path, "odd"))
    assert sorted(id for id in found + ids(epoch.each()) if id % 2) == list(range(1, 200, 2))


@pytest.mark.parametrize(
    ("sizes", "new", "first"), [([500, 500], 0, 1), ([50] * 24, 1200, 8), ([200] * 10, 0, 8)]
)
def test_a_repeating_source_of_uneven_compressed_files_gives_most_rows_before_it_repeats(
    tmp_path, sizes, new, first
):
    def write(name, rows):
        lines = (json.dumps({"id": id, "text": random.Random(id).randbytes(99).hex()}) + "\n" for id in rows)
        (tmp_path / f"{name}.jsonl.gz").write_bytes(gzip.compress("".join(lines).encode()))

    for number, size in enumerate(sizes):
        write(number, range(number * size, (number + 1) * size))
    make = lambda: mix([Shards(tmp_path), Shards(tmp_path)], [1, 3], epoch="endless", source_field="of")  # noqa: E731
    found = (epoch := Epoch(make, first)).each(20)
    if new:
        write("new", range(sum(sizes), sum(sizes) + new))
    epoch.amend(make, 8)
    found += epoch.each(int(0.75 * 4 * (sum(sizes) + new) - len(found)) // 8)
    assert max(Counter(row["id"] for row in found if row["of"] == "0").values()) == 1


def test_a_source_that_has_come_once_owes_only_its_new_files(tmp_path):
    write_shard(tmp_path / "large/0.jsonl", range(100))
    write_shard(tmp_path / "small/0.jsonl", range(1000, 1004))
    make = lambda: mix([Shards(tmp_path / "large"), Shards(tmp_path / "small")])  # noqa: E731
    epoch = Epoch(make, 2)
    found = ids(epoch.each(95))
    write_shard(tmp_path / "small/1.jsonl", range(2000, 2100))
    epoch.amend(make)
    counts = Counter(found + ids(epoch.each()))
    assert all(counts[id] for id in (*range(100), *range(2000, 2100)))


def documents(folder):
    return Shards(folder).map(lambda row: [row["id"]] * MAX_TOKENS)


@pytest.mark.parametrize(
    ("before", "after", "message"),
    [
        (lambda at: Shards(at).take(50), lambda at: Shards(at).take(60), "has a `take`"),
        (lambda at: documents(at).pack(5), documents, "no longer packed"),
        (lambda at: documents(at).pack(5).pack(7), documents, "packed twice"),
        (lambda at: Shards(at).tokenize().pack(5), lambda at: documents(at).pack(5), "tokenized otherwise"),
        (Shards, lambda at: Shards(write_shards(at, "jsonl", [61])), "000.jsonl has been rewritten"),
        (Shards, lambda at: Shards(write_shard(at / "000.jsonl", range(60)[::-1])), "has been rewritten"),
    ],
)
def test_a_change_that_cannot_be_followed_is_named(tmp_path, before, after, message):
    write_shards(tmp_path, "jsonl", [60])
    epoch = Epoch(lambda: before(tmp_path), 1)
    epoch.each(3)
    with pytest.raises(Inexact, match=message):
        epoch.amend(lambda: after(tmp_path))


def test_the_first_order_is_followed_unless_partitions_shared_a_sources_rows(tmp_path):
    write_shards(tmp_path, "jsonl.gz", [30, 30])
    make = lambda: mix([Shards(tmp_path)], epoch="exactly_once")  # noqa: E731
    found = ids((epoch := Epoch(make, 2, order=1)).each(7))
    epoch.amend(make)
    assert sorted(found + ids(epoch.each())) == list(range(60))
    (epoch := Epoch(make, 3, order=1)).each(7)
    with pytest.raises(Inexact, match="an earlier release began this run"):
        epoch.amend(make)


def test_changes_are_put_in_words(tmp_path):
    web, code = write_shards(tmp_path / "web", "jsonl", [3, 3]), write_shards(tmp_path / "code", "tar", [3])
    old = mix({"web": Shards(web).tokenize().pack(8), "code": Shards(code).filter(bool)}, [3, 1])
    old = old._dump_outline()
    (web / "001.jsonl").unlink()
    write_shard(web / "002.jsonl", range(9))
    new = {
        "web": Shards(web, seed=1).tokenize().pack(9),
        "math": Shards(write_shard(tmp_path / "m.tar", [1])),
    }
    assert [one.replace(str(tmp_path), "") for one in amending.changes(old, mix(new)._dump_outline())] == [
        "source code is removed",
        "source web: 1 file (/web/002.jsonl) added",
        "source web: 1 file (/web/001.jsonl) removed",
        "source web: the stages are .tokenize(text).pack(9), and were .tokenize(text).pack(8)",
        "source web: seed is 1 and was None",
        "source math is added, with 1 file (/m.tar)",
        "the weights are [web 1, math 1], and were [web 3, code 1]",
    ]


def test_an_earlier_outline_brings_back_its_files_sources_and_lengths(tmp_path):
    web = write_shards(tmp_path / "web", "jsonl", [30, 30])
    old = mix({"web": Shards(web).tokenize().pack(8)})
    outline = old._dump_outline()
    write_shard(web / "0.jsonl", range(100, 130))
    new = {"code": Shards(write_shard(tmp_path / "a.jsonl", [7])), "web": Shards(web).filter(bool).tokenize()}
    again = amending.as_it_was(
        mix({name: one.pack(9) for name, one in new.items()}), outline, old.fingerprint()
    )
    assert again.fingerprint() == old.fingerprint()
    assert [row["tokens"].tolist() for row in again] == [row["tokens"].tolist() for row in old]
