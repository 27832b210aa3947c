"""`--time_limit`."""

import json
import os
import subprocess
import sys
from dataclasses import replace
from threading import Event
from time import monotonic, sleep

import psutil
import pytest
from torch.utils.data import IterableDataset

from loader_workers import StokerError
from tests.harness import Started, same_weights, train
from tests.jobs import regression
from trainer import Hook, Job
from trainer.cadence import seconds_in
from trainer.ranks.time_limit import TimeLimit

JOB, NOW = f"{__name__}:job", [0.0]


def job(slow: str = "steps"):
    """On a clock of its own, which runs only on the last rank."""

    def spend(seconds):
        NOW[0] += seconds * (int(os.environ.get("RANK", 0)) == int(os.environ.get("WORLD_SIZE", 1)) - 1)

    def loss(model, batch):
        spend(100 if slow == ("steps" if model.training else "validation") else 0)
        return regression.loss(model, batch)

    return replace(
        regression.job(),
        loss=loss,
        hooks={"wait": Hook(lambda run: spend(100 * (slow == "hooks")), every=1)},
        defaults={"batch.size": 1, "steps": 20, "valid.every": 5},
        data_options=None,
    )


def on_the_jobs_clock(words):
    from trainer.main import main
    from trainer.startup import train

    train.TimeLimit = lambda seconds, _, __, save: TimeLimit(seconds, 0.0, 0.0, save, lambda: NOW[0])
    status = main(words)
    print(f"took {NOW[0]:.0f} s")
    return status


@pytest.mark.parametrize(("ranks", "slow"), [(1, "steps"), (3, "steps"), (2, "hooks"), (2, "validation")])
def test_a_run_stops_in_time_and_goes_on_to_the_same_weights(tmp_path, ranks, slow):
    words = [JOB, "--job.slow", slow, "--out", tmp_path / "limited"]
    result = Started(f"{__name__}:on_the_jobs_clock", [*words, "--time_limit", "15m"], ranks).finish(True)
    assert "stopped by --time_limit" in result.output
    assert (
        600 <= max(int(line.split()[1]) for line in result.output.splitlines() if line[:5] == "took ") < 900
    )
    status = json.loads((tmp_path / "limited/status.json").read_text())
    assert status["state"] == "stopped" and status["checkpoint_step"] == status["step"] > 0

    assert "finished at step 20" in train(*words, "--loaders.local", 0, ranks=ranks).output
    train(JOB, "--out", tmp_path / "unbroken", "--loaders.local", 0, ranks=ranks)
    assert same_weights(tmp_path / "limited", tmp_path / "unbroken")


def test_a_limit_that_has_passed_is_an_error_at_once(tmp_path):
    result = train(JOB, "--out", tmp_path / "run", "--time_limit", "1s", check=False)
    assert result.code == 1 and "error: --time_limit 1s has left no time for a step" in result.output
    assert not (tmp_path / "run").exists()


def hang():
    """Like a slow stream, or a store's rate limit. It takes long enough to be named in the error."""
    sleep(1.0)
    NOW[0] += 1000
    Event().wait()


class Rows(IterableDataset):
    def __iter__(self):
        for number, row in enumerate(regression.Rows(99, 0)):
            if number == 40 and os.environ.get("SLOW") == "stream":
                hang()
            yield row


def streamed():
    model = hang if os.environ.get("SLOW") == "model" else regression.job().model
    return Job(model=model, train=Rows, loss=regression.loss, defaults={"batch.size": 4, "loaders.local": 0})


def test_a_start_that_takes_no_step_in_time_fails_and_says_what_took_the_time(tmp_path):
    words = [f"{__name__}:streamed", "--out", tmp_path, "--batch.partitions", 1]
    train(*words, "--steps", 12)
    words += ["--steps", 14, "--time_limit", "15m"]
    for slow, said in ("stream", "s waiting for data"), ("model", "s opening the data and building"):
        result = Started(f"{__name__}:on_the_jobs_clock", words, env={"SLOW": slow}).finish()
        assert result.code == 1 and "15m has left no time for a step" in result.output
        assert said in result.output, result.output
    assert "resuming at step 12" in train(*words).output


def test_a_validation_that_never_fits_the_limit_is_an_error_and_not_a_stop(tmp_path):
    words = [JOB, "--job.slow", "validation", "--out", tmp_path, "--time_limit", "10m", "--loaders.local", 0]
    first, second = (Started(f"{__name__}:on_the_jobs_clock", words).finish() for _ in range(2))
    assert first.code == 0 and "stopped by --time_limit at step 5" in first.output
    assert second.code == 1 and "10m has left no time for a step" in second.output


@pytest.mark.parametrize(("first_step", "step", "save"), [(1, 1, 1), (600, 1, 1), (1, 300, 1), (1, 1, 500)])
def test_it_allows_for_a_step_and_a_save_but_not_for_compiling_again(first_step, step, save):
    now = [100.0]
    limit = TimeLimit(3600, 0.0, 5.0, lambda: save, lambda: now[0])
    while limit.note_chance_to_stop() or not limit.is_near():
        limit.begin_step()
        now[0] += first_step if now[0] == 100 else step
    assert 3600 - 36 - 1.5 * (step + save) <= now[0] <= 3600 - 36 - save


@pytest.mark.parametrize("under_torchrun", [False, True])
def test_time_counts_from_the_start_of_the_process_or_of_torchrun(under_torchrun):
    code = "import time; time.sleep(0.3); from trainer.ranks.time_limit import *; print(command_start())"
    environment = os.environ | ({"TORCHELASTIC_RUN_ID": "0"} if under_torchrun else {})
    before = monotonic()
    start = float(
        subprocess.check_output([sys.executable, "-c", code], env=environment, start_new_session=True)
    )
    ours = psutil.Process().create_time() - psutil.boot_time()
    assert (
        start == pytest.approx(ours, abs=1.5) if under_torchrun else before - 0.05 < start < monotonic() - 0.3
    )


def test_durations():
    assert [seconds_in(text, "") for text in ("20s", "90m", "3h50m", "1.5h", "1d 2h")] == [
        20,
        5400,
        13800,
        5400,
        93600,
    ]
    for text in "20", "0s", "3:50", "50m3h", "-1s", "":
        with pytest.raises(StokerError, match="--time_limit cannot be"):
            seconds_in(text, "time_limit")
