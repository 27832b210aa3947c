"""The order of samples, and how a comparison is printed."""

from benchmarks.harness.sampling import interleave
from benchmarks.harness.tables import compare


def test_every_other_round_runs_backwards():
    order = []
    interleave({name: lambda name=name: order.append(name) for name in "abc"}, rounds=3)
    assert "".join(order) == "abccbaabc"


def test_a_ratio_is_of_medians_and_a_missed_goal_is_named(capsys):
    samples = {"ours": [{"rate": rate} for rate in (6, 900, 4)], "theirs": [{"rate": 2}]}
    compare(samples, "ours", "theirs", least=8)
    assert capsys.readouterr().out == "- rate of ours / theirs: 3 (goal: at least 8, MISSED)\n"
