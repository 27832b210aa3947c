"""`--profile`."""

import json

import pytest

from tests.harness import same_weights, train

JOB = "tests.jobs.poisoned:job"


def spans(path):
    events = json.loads(path.read_text())["traceEvents"]
    return [(one["name"], one["ts"], one["ts"] + one["dur"]) for one in events if one.get("ph") == "X"]


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_trace_names_the_steps_and_their_phases_and_changes_no_bit(tmp_path, ranks):
    words = [JOB, "--steps", 6, "--out", tmp_path / "profiled", "--profile", "3:4,6:9"]
    assert "Warning" not in train(*words, ranks=ranks).output
    train(JOB, "--steps", 6, "--out", tmp_path / "plain", ranks=ranks)
    assert same_weights(tmp_path / "profiled", tmp_path / "plain")

    traces = sorted((tmp_path / "profiled/profiles").iterdir())
    names = [
        f"steps-{steps}-rank-{rank}.pt.trace.json" for steps in ("3-to-4", "6-to-6") for rank in range(ranks)
    ]
    assert [path.name for path in traces] == names
    found = spans(traces[ranks - 1])
    assert sorted(name for name, *_ in found if name.startswith("step ")) == ["step 3", "step 4"]
    assert {"data", "forward", "backward", "update"} <= {name for name, *_ in found}
    for operation, phase in ("aten::tanh", "forward"), ("aten::tanh_backward", "backward"):
        times = [start for name, start, _ in found if name == operation]
        assert times and all(any(name == phase and a <= time <= b for name, a, b in found) for time in times)

    assert "--profile has steps 3 to 4, which this start will not take" in train(*words, ranks=ranks).output
