"""The benchmarks run. Nothing here looks at a speed."""

import json
import subprocess
import sys

import pytest

from benchmarks.fleet.simulation import Cluster, Scenario
from benchmarks.harness.sampling import interleave
from benchmarks.harness.settings import ROOT
from benchmarks.harness.tables import compare


def benchmarks(*words):
    command = [sys.executable, "-m", *map(str, words)]
    return subprocess.run(command, cwd=ROOT, capture_output=True, text=True)


def test_every_other_round_runs_backwards():
    order = []
    interleave({name: lambda name=name: order.append(name) for name in "abc"}, rounds=3)
    assert "".join(order) == "abccbaabc"


def test_a_ratio_is_of_medians_and_a_missed_goal_is_named(capsys):
    samples = {"ours": [{"rate": rate} for rate in (6, 900, 4)], "theirs": [{"rate": 2}]}
    compare(samples, "ours", "theirs", least=8)
    assert capsys.readouterr().out == "- rate of ours / theirs: 3 (goal: at least 8, MISSED)\n"


def test_simulated_ranks_outlive_a_host_and_are_as_fast_as_their_loaders_allow():
    wounded = Cluster(Scenario(ranks=16, hosts=8, workers=8, load=0.5, deaths=1)).run()
    assert wounded["reissued"] > 0
    assert wounded["busy"] == pytest.approx(100)
    starved = Cluster(Scenario(ranks=16, hosts=8, workers=8, load=2)).run()
    assert 40 < starved["busy"] < 52


def test_a_benchmark_runs_by_name_and_keeps_its_samples(tmp_path):
    done = benchmarks("benchmarks", "sleep", "--toy", "--rounds=2", "--seconds=0.05", "--out", tmp_path)
    assert done.returncode == 0, done.stderr
    samples = json.loads((tmp_path / "sleep.json").read_text())["sleep"]
    assert {name: len(taken) for name, taken in samples.items()} == {"1": 2, "2": 2}


def test_a_benchmark_whose_data_is_missing_is_skipped_by_name(tmp_path):
    done = benchmarks("benchmarks", "decode", "--data", tmp_path, "--out", tmp_path / "out")
    assert done.returncode == 0, done.stderr
    assert f"Skipped: there is no {tmp_path / 'flowers'}" in done.stdout
    assert not (tmp_path / "out").exists()


def test_an_unknown_benchmark_is_refused_by_name():
    done = benchmarks("benchmarks", "sleeep")
    assert done.returncode == 2
    assert "there is no benchmark sleeep" in done.stderr


def test_the_gpu_benchmark_runs_at_toy_size_on_the_cpu():
    done = benchmarks("benchmarks.gpu", "--toy", "--rounds=1", "--seconds=0.05")
    assert done.returncode == 0, done.stderr
    assert "rate of Stoker / plain loop" in done.stdout
    assert "rate of Stoker / DataLoader" in done.stdout
