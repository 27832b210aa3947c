"""The benchmarks run. Nothing here looks at a speed."""

import json
import pkgutil
import runpy
import subprocess
import sys

import pytest

from benchmarks.__main__ import BENCHMARKS
from benchmarks.harness.settings import ROOT


def benchmarks(*arguments):
    command = [sys.executable, "-m", *map(str, arguments)]
    return subprocess.run(command, cwd=ROOT, capture_output=True, text=True)


@pytest.mark.parametrize("name", BENCHMARKS)
def test_every_benchmark_name_leads_to_a_function(name):
    assert callable(pkgutil.resolve_name(f"benchmarks.{BENCHMARKS[name]}"))


@pytest.mark.parametrize("name", ["chaos", "soak", "diagnosis", "scrape"])
def test_every_separate_command_has_an_entry_point(name):
    assert callable(runpy.run_module(f"benchmarks.{name}")["main"])  # imports it, without running it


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
    done = benchmarks("benchmarks.gpu", "mlp", "resnet", "gpt", "--toy", "--rounds=1", "--seconds=0.05")
    assert done.returncode == 0, done.stderr
    assert "rate of Stoker / plain loop:" in done.stdout
    assert "rate of plain loop, BatchQueue / plain loop, DataLoader" in done.stdout
    assert "rate of Stoker / DataLoader" in done.stdout


def test_the_gpu_check_runs_on_the_cpu():
    done = benchmarks("benchmarks.gpu_check", "--device", "cpu", "tests", "lm", "ddp")
    assert done.returncode == 0, done.stderr
    assert all(row in done.stdout for row in ("| tests | skipped |", "| lm | held |", "| ddp | held |"))
