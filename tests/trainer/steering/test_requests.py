"""`Run.stop`, `Run.save`, `rank`, `ranks` and `out`."""

import os
import signal
from dataclasses import replace

import pytest

from tests.harness import Started, reports, same_weights, stoker, train
from tests.jobs import regression
from trainer import Hook
from trainer.storage.checkpoint_folder import CheckpointFolder

JOB = f"{__name__}:job"


def job(where: str = "nowhere"):
    """Its last rank asks for a save after step 2, and for a stop after step 5."""
    runs = []

    def ask(run, step):
        if run.rank == run.ranks - 1:
            {2: run.save, 5: run.stop}.get(step, lambda: None)()

    def loss(model, batch):
        if where == "loss" and model.training:
            ask(runs[0], runs[0].step + 1)
        return regression.loss(model, batch)

    def step(run):
        run.update(run.optimizer, loss, run.batches())
        ask(run, run.step + 1)

    def sign(run):
        (run.out / f"rank-{run.rank}-of-{run.ranks}").touch()

    hooks = {"ask": Hook(lambda run: ask(run, run.step), every=1)} if where == "hook" else {}
    return replace(
        regression.job(),
        loss=loss,
        setup=runs.append,
        step=step if where == "step" else None,
        hooks={"sign": Hook(sign), **hooks},
        defaults={"batch.size": 2, "batch.per_step": 4, "steps": 8},
        data_options=None,
    )


def killed_before_it_ends(words):
    from trainer.main import main
    from trainer.reporting.reporter import Reporter

    Reporter.finish = lambda _: os.kill(os.getpid(), signal.SIGKILL)
    return main(words)


@pytest.mark.parametrize(
    ("where", "ranks", "parallel"),
    [("hook", 3, "ddp"), ("step", 2, "ddp"), ("loss", 1, "ddp"), ("loss", 3, "ddp"), ("loss", 3, "exact")],
)
def test_what_one_rank_asks_for_happens_on_all(tmp_path, where, ranks, parallel):
    out, words = tmp_path / "asks", [JOB, "--parallel", parallel]
    output = train(*words, "--job.where", where, "--out", out, ranks=ranks).output
    assert "the job has stopped the run" in output and "finished at step 5" in output
    assert list(CheckpointFolder(out / "checkpoints").steps()) == [2, 5]
    assert [line["step"] for line in reports(out) if "valid/loss" in line] == [5]
    assert sorted(path.name for path in out.glob("rank-*")) == [f"rank-{n}-of-{ranks}" for n in range(ranks)]

    for folder in out, tmp_path / "unbroken":
        train(*words, "--out", folder, "--loaders.local", 0, ranks=ranks)
    assert same_weights(out, tmp_path / "unbroken")


def test_a_kill_after_the_last_checkpoint_does_not_undo_a_stop(tmp_path):
    words = [JOB, "--job.where", "hook", "--out", tmp_path]
    assert Started(f"{__name__}:killed_before_it_ends", words).finish().code == -signal.SIGKILL
    assert list(CheckpointFolder(tmp_path / "checkpoints").steps()) == [2, 5]
    assert "finished at step 5" in train(*words).output
    assert '"step": 5' in stoker("evaluate", tmp_path, "--job", JOB).stdout


def test_a_skipped_step_asks_for_nothing(tmp_path):
    train(JOB, "--job.where", "step", "--out", tmp_path, "--skip_steps", "2,5")
    assert list(CheckpointFolder(tmp_path / "checkpoints").steps()) == [8]


def test_a_stop_outlives_the_folder(tmp_path):
    words = [JOB, "--job.where", "hook", "--mirror", tmp_path / "mirror"]
    train(*words, "--out", tmp_path / "lost")
    assert "finished at step 5" in train(*words, "--out", tmp_path / "new").output
    assert "finished at step 8" in train(*words, "--out", tmp_path / "new").output
