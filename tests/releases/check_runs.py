"""Today's code goes on from each release's runs as that release does itself. Too slow for CI.

make release-check ARGS="-k '080d4e2 and translation'"
"""

import json
import shutil
import tomllib

import pytest
import torch
from safetensors.torch import load

from tests.harness import same_weights
from tests.releases.cases import CASES
from tests.releases.data import write_data
from tests.releases.stored_run import COMMON, STEPS, StoredRun, outcome_of
from tests.releases.trees import RELEASES, since
from trainer.storage.checkpoint import Checkpoint

RUNS = [
    pytest.param((release, case), id=f"{release}-{name}", marks=pytest.mark.xdist_group(f"{release}-{name}"))
    for name, case in CASES.items()
    for release in since(case.since)
]


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    write_data(folder := tmp_path_factory.mktemp("data"))
    return folder


@pytest.fixture(scope="module", params=RUNS)
def stored(request, trees, data, tmp_path_factory):
    return StoredRun(trees, *request.param, tmp_path_factory.mktemp("run"), data)


@pytest.fixture
def run(stored):
    stored.reset()
    return stored


def goes_on(run, *words, out="run"):
    assert f"resuming at step {run.step} " in run.train(run.today, *words)
    ends_as_expected(run, out)


def ends_as_expected(run, out="run"):
    found = outcome_of(run.folder / out)
    expected = run.expected
    assert found["best_step"] == expected["best_step"]
    for which in "weights", "best":
        torch.testing.assert_close(found[which], expected[which])
        assert same_weights(found[which], expected[which]) or not run.same_bits
    # Another folder has no records of the steps before. Today's code may report more.
    scores = {key: one for key, one in expected["scores"].items() if out == "run" or key[0] > run.step}
    assert {key: found["scores"].get(key) for key in scores} == pytest.approx(scores, rel=1e-6)


def naming_the_job(run):
    return ["--job", run.case.job] if ":" in run.case.job else []


@pytest.mark.parametrize("release", RELEASES)
def test_every_recipe_has_a_case(trees, release):
    project = tomllib.loads((trees[release].path / "pyproject.toml").read_text())["project"]
    jobs = {case.job for case in CASES.values() if release in since(case.since)}
    assert project["entry-points"]["stoker.jobs"].keys() <= jobs


def test_in_place(run):
    goes_on(run, *run.command)


def test_into_another_folder_with_the_options_left_out(run):
    goes_on(run, run.case.job, *COMMON, "--resume", "run", "--out", "other", out="other")


def test_from_its_config_file(run):
    goes_on(run, "--config", "run/config.yaml", "--steps", STEPS)


def test_from_the_mirror(run):
    words = *run.command, "--mirror", "mirror"
    if not run.mirror:  # today's code makes one first
        run.train(run.today, *words, stop_after=1)
    shutil.rmtree(run.folder / "run")
    assert "resuming at step " in run.train(run.today, *words)
    ends_as_expected(run)


def test_init(run):
    """The job's options come from the run. The only step is skipped, so it changes no weight."""
    words = run.case.job, *COMMON, "--init", "run", "--steps", 1, "--skip_steps", 1, "--out", "new"
    run.train(run.today, *words)
    assert same_weights(Checkpoint.open(run.folder / "new/checkpoints/latest").weights(), run.exported)


def test_evaluate(run):
    words = "evaluate", "run", *naming_the_job(run), "--loaders.local", 0
    ours = json.loads(run.stoker(run.today, *words))
    theirs = json.loads(run.stoker(run.tree, *words, *run.case.again.split()))
    assert {key: ours.get(key) for key in theirs} == pytest.approx(theirs, rel=1e-6)


def test_predict(run):
    words = "predict", "run", *naming_the_job(run)
    ours = run.stoker(run.today, *words, stdin=run.case.lines)
    assert ours == run.stoker(run.tree, *words, *run.case.again.split(), stdin=run.case.lines)
    assert ours.count("\n") == run.case.lines.count("\n")


def test_export(run):
    for source in ["run", f"file://{run.folder}/mirror"] if run.mirror else ["run"]:
        run.stoker(run.today, "export", source, "ours")
        assert same_weights(load((run.folder / "ours").read_bytes()), run.exported)
        run.reset()


def test_status(run):
    (our_headline, *ours), (their_headline, *theirs) = (
        run.stoker(tree, "status", "run").splitlines() for tree in (run.today, run.tree)
    )
    assert our_headline.partition(" (as of")[0] == their_headline.partition(" (as of")[0]
    assert f" at step {run.step} " in our_headline
    assert set(theirs) <= set(ours)
