"""Each row once, or a refusal: sources, consumers, ranks and workers composed, with a stop in the middle.

`make differential` runs many more cases.
"""

import json
import os
from collections import defaultdict

import pytest

from tests.harness import Started
from tests.rows import consumers, sources


def may_be_refused(case, leg):
    """A source that does not repeat itself may be, and a resume where the place cannot be found again."""
    before, now = case.legs[0], case.legs[leg]
    if case.source in ("unseeded", "drops_duplicates"):
        return leg or (case.consumer == "queue" and now.ranks > 1)
    return {"job": False, "queue": before.ranks != now.ranks, "loader": before != now}[case.consumer]


@pytest.mark.parametrize("seed", range(int(os.environ.get("ROW_CASES", len(sources.SOURCES)))))
def test_two_epochs_with_a_resume_give_each_row_once(tmp_path, seed):
    print(case := consumers.Case(seed))
    ids = sources.write(tmp_path, case.sizes)
    (tmp_path / "taken").touch()
    for leg, (ranks, _) in enumerate(case.legs):
        result = Started(f"{consumers.__name__}:start", [seed, tmp_path, leg], ranks).finish(check=False)
        if result.code:
            break
    taken, lone_rows = defaultdict(list), set()
    for label, batch in map(json.loads, (tmp_path / "taken").read_text().splitlines()):
        # With too few rows left to cut, a BatchQueue evens its ranks out by giving a lone row twice.
        if not (case.consumer == "queue" and ranks > 1 and len(batch) == 1 and (label, *batch) in lone_rows):
            taken[label] += batch
        lone_rows.add((label, *batch))

    if result.code:
        assert may_be_refused(case, leg) and "error:" in result.output, result.output
        assert all(len(set(rows)) == len(rows) for rows in taken.values())
        return
    assert taken.keys() >= {"epoch 0", "epoch 1"}
    assert {label: sorted(rows) for label, rows in taken.items()} == dict.fromkeys(taken, ids)
    if case.source in ("shards", "seeded_tars", "mix") and case.legs[0].ranks == case.legs[1].ranks == 1:
        assert taken["epoch 0"] != taken["epoch 1"]
