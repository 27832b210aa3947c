"""Today's code goes on from each release's loader states as that release does itself. Not run in CI."""

import json

import pytest

from tests.releases.data import write_rows_in_every_format
from tests.releases.loaders import FIRST, LOADERS
from tests.releases.trees import RELEASES, since

MAIN = "tests.releases.loaders:main"
STATES = [
    pytest.param(release, name, ranks, id=f"{release}-{name}-{ranks}")
    for name in LOADERS
    for release in (RELEASES if name in FIRST else since("0e2fe13"))
    for ranks in ([2] if name.endswith("distributed") else [1, 2] if name.startswith("batch_queue") else [1])
]


@pytest.mark.parametrize(("release", "name", "ranks"), STATES)
def test_a_state_gives_the_same_batches(trees, tmp_path, release, name, ranks):
    write_rows_in_every_format(tmp_path)
    trees[release].call(MAIN, "save", name, cwd=tmp_path, ranks=ranks)
    for tree in release, "today":
        trees[tree].call(MAIN, "load", name, tree, cwd=tmp_path, ranks=ranks)
    for rank in range(ranks):
        theirs, ours = (
            json.loads((tmp_path / f"{tree}-{rank}.json").read_text()) for tree in (release, "today")
        )
        assert ours == theirs
        assert 0 < len(ours[0]) < len(ours[1])
