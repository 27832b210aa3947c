"""`Cached` in a job: what it decodes, what the run reports of it, and the advice that leads to it."""

import json

import pytest

from tests.faults.injector import metric, rank_urls, saved_step
from tests.harness import loader_host, same_weights, start, stoker, train, wait_until
from tests.loader_workers.cache.counted import Counted

MODULE = "tests.loader_workers.cache.counted"


@pytest.fixture
def job(tmp_path):
    return f"{MODULE}:job", "--job.log", tmp_path / "log"


def built(tmp_path):
    return len(Counted(tmp_path / "log").built())


def status(out):
    return json.loads((out / "status.json").read_text())


def test_the_weights_are_those_without_a_cache_through_a_kill_and_a_resume(job, tmp_path):
    words = *job, "--optim.schedule", "constant", "--optim.warmup", 0, "--checkpoint.every", 20
    cached = *words, "--job.folder", tmp_path / "cache", "--out", tmp_path / "cached"
    run = start(*cached, "--steps", 10**7)
    wait_until((tmp_path / "cached/checkpoints/latest").exists)
    run.kill()
    run.finish()
    steps = saved_step(tmp_path / "cached") + 30
    train(*cached, "--steps", steps)
    train(*words, "--job.cache", False, "--steps", steps, "--out", tmp_path / "plain")
    assert same_weights(tmp_path / "plain", tmp_path / "cached")


@pytest.mark.parametrize(("ranks", "loaders"), [(1, 0), (2, 2)])
def test_the_ranks_of_a_machine_build_each_example_once_and_the_status_says_so(job, tmp_path, ranks, loaders):
    out = tmp_path / "run"
    train(*job, "--epochs", 3, "--loaders.local", loaders, "--out", out, ranks=ranks)
    cache = status(out)["cache"]
    assert built(tmp_path) == 128 and cache["misses"] <= 128 and cache["hits"] >= 256 and not cache["full"]
    assert 128 * 4000 < cache["bytes"] < 128 * 4100
    assert f"0.5 MB, {cache['hits']} hits, {cache['misses']} misses" in stoker("status", out).stdout


def test_four_runs_share_a_loader_hosts_cache_and_both_ends_have_its_metrics(job, tmp_path):
    host = loader_host(*job, workers=2)
    remote = *job, "--loaders.connect", host.address, "--metrics.port", 0
    runs = [start(*remote, "--epochs", 2, "--seed", seed, "--out", tmp_path / str(seed)) for seed in range(3)]
    endless = start(*remote, "--steps", 10**7, "--out", tmp_path / "endless")
    for run in runs:
        run.finish(check=True)
    endless.wait_for("step 100/")
    (url,) = rank_urls(endless)
    assert built(tmp_path) <= 1.2 * 128
    assert metric(url, "trainer_cache_hits_total") >= 800 - 128
    assert metric(url, "trainer_cache_misses_total") <= metric(host.url, "loader_cache_misses_total") <= 128
    assert metric(url, "trainer_cache_bytes") == metric(host.url, "loader_cache_bytes") > 128 * 4000
    assert metric(host.url, "loader_cache_hits_total") > 800


@pytest.mark.parametrize(
    ("words", "advice"),
    [
        (["--job.cache", False, "--epochs", 1], None),
        (["--job.cache", False, "--epochs", 2], "loader_workers.Cached would decode each example once"),
        (["--job.max_bytes", 0, "--epochs", 2], "Cached is full at 0 MB"),
    ],
)
def test_a_run_that_waits_for_loaders_in_a_later_epoch_names_cached(job, tmp_path, words, advice):
    train(*job, *words, "--job.seconds", 0.005, "--loaders.local", 0, "--out", tmp_path / "run")
    diagnosis = status(tmp_path / "run")["diagnosis"]
    assert diagnosis["cause"] == "loaders"
    assert advice in diagnosis["message"] if advice else "Cached" not in diagnosis["message"]


def test_loaders_that_copy_a_list_lead_to_shared_list(tmp_path):
    job, plain = (f"{MODULE}:records", "--loaders.local", 1), tmp_path / "plain"
    start(*job, "--job.shared", False, "--steps", 10**7, "--report.every", 8, "--out", plain)
    wait_until(lambda: (plain / "status.json").exists() and "SharedList" in str(status(plain)["diagnosis"]))
    assert (
        "SharedList" not in train(*job, "--job.shared", True, "--epochs", 2, "--out", tmp_path / "run").output
    )
