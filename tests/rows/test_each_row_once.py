"""Each row once, or a refusal: sources, consumers, ranks and workers composed, with a stop in the middle.

`make differential` runs many more cases.
"""

import json
import os
from collections import defaultdict

import pytest

from tests.harness import Started
from tests.rows import consumers, sources


def may_be_refused(case):
    """Only a resume may be, and only where the place cannot be found again."""
    before, now = case.legs
    if case.source in ("unseeded", "drops_duplicates"):
        return True
    return {"job": False, "queue": before.ranks != now.ranks, "loader": before != now}[case.consumer]


@pytest.mark.parametrize("seed", range(int(os.environ.get("ROW_CASES", len(sources.SOURCES)))))
def test_two_epochs_with_a_resume_give_each_row_once(tmp_path, seed):
    print(case := consumers.Case(seed))
    ids = sources.write(tmp_path, case.sizes)
    for leg, (ranks, _) in enumerate(case.legs):
        result = Started(f"{consumers.__name__}:start", [seed, tmp_path, leg], ranks).finish(check=not leg)
    taken = defaultdict(list)
    for label, batch in map(json.loads, (tmp_path / "taken").read_text().splitlines()):
        taken[label] += batch

    if result.code:
        assert may_be_refused(case) and "error:" in result.output, result.output
        assert all(len(set(rows)) == len(rows) for rows in taken.values())
        return
    assert taken.keys() >= {"epoch 0", "epoch 1"}
    assert {label: sorted(rows) for label, rows in taken.items()} == dict.fromkeys(taken, ids)
    if case.source in ("shards", "seeded_tars", "mix") and case.legs[0].ranks == case.legs[1].ranks == 1:
        assert taken["epoch 0"] != taken["epoch 1"]
