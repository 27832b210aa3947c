"""The working tree gives the bits of another commit, as it must after a refactoring. Too slow for CI.

make same-bits BASE=main
"""

import json
import os

import pytest

from tests.harness import same_weights
from tests.releases.cases import LAYOUTS, RECIPES
from tests.releases.data import write_data, write_rows_in_every_format
from tests.releases.loaders import LOADERS
from tests.releases.stored_run import COMMON, outcome_of
from tests.releases.trees import check_out

BASE = os.environ.get("BASE") or "HEAD"
CASES = RECIPES | LAYOUTS
MAIN = "tests.releases.loaders:main"


@pytest.fixture(scope="module")
def trees(tmp_path_factory):
    return check_out(tmp_path_factory.mktemp("trees"), [BASE])


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    write_data(folder := tmp_path_factory.mktemp("data"))
    return folder


@pytest.mark.parametrize("ranks", [1, 3])
@pytest.mark.parametrize("name", CASES)
def test_a_run_that_is_stopped_and_resumed_ends_as_the_bases_does(trees, data, tmp_path, name, ranks):
    (tmp_path / "data").symlink_to(data)
    words, how = [*COMMON, *CASES[name].command.split()], {"cwd": tmp_path, "ranks": ranks}
    if "--batch.per_step" not in words:
        words += ["--batch.per_step", 3]
    trees[BASE].train(*words, "--out", "base", **how)
    trees["today"].train(*words, "--out", "today", stop_after=5, **how)
    trees["today"].train(*words, "--out", "today", **how)
    theirs, ours = (outcome_of(tmp_path / out) for out in ("base", "today"))
    assert same_weights(ours["weights"], theirs["weights"])
    assert {key: ours["scores"].get(key) for key in theirs["scores"]} == theirs["scores"]


def rank_counts(name):
    if name.startswith("batch_queue"):
        return [1, 3]
    return [3] if name.endswith("distributed") else [1]


@pytest.mark.parametrize(("name", "ranks"), [(name, one) for name in LOADERS for one in rank_counts(name)])
def test_a_loader_gives_the_bases_batches(trees, tmp_path, name, ranks):
    write_rows_in_every_format(tmp_path)
    for tree, label in (trees[BASE], "base"), (trees["today"], "today"):
        tree.call(MAIN, "save", name, cwd=tmp_path, ranks=ranks)
        tree.call(MAIN, "load", name, label, cwd=tmp_path, ranks=ranks)
    for rank in range(ranks):
        theirs, ours = (
            json.loads((tmp_path / f"{one}-{rank}.json").read_text()) for one in ("base", "today")
        )
        assert ours == theirs
        assert ours[1]
