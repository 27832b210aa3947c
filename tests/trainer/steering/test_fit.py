"""`trainer.fit`. Each script runs in a process of its own, alone or as several ranks."""

import gc
import logging
import os
import random
import signal
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import psutil
import pytest
import torch
import torch.distributed as dist

import trainer
from tests.harness import ROOT, Started, reports, same_weights, torchrun, train, wait_until, weights
from tests.jobs import regression
from trainer import Hook, StokerError

JOB = "tests.jobs.regression:job"
OPTIONS = {"steps": 6, "batch.size": 3, "optim": {"lr": 0.01, "betas": (0.8, 0.9)}}
FLAGS = ["--steps", 6, "--batch.size", 3, "--optim.lr", 0.01, "--optim.betas", "[0.8, 0.9]"]


def script(function, *words, ranks=1):
    return Started(f"{__name__}:{function.__name__}", words, ranks).finish(check=True).output


def surroundings():
    logger, wakeup = logging.getLogger("stoker"), signal.set_wakeup_fd(-1)
    signal.set_wakeup_fd(wakeup)
    return {
        "signals": ([signal.getsignal(number) for number in sorted(signal.valid_signals())], wakeup),
        "logging": (logger.handlers[:], logger.level, logger.propagate, logging.root.handlers[:]),
        "streams": (sys.stdout, sys.stderr),
        "random": (random.getstate(), torch.get_rng_state().tolist()),
        "torch": (
            torch.get_num_threads(),
            torch.are_deterministic_algorithms_enabled(),
            dist.is_initialized(),
        ),
        "attention": torch.backends.cuda.cudnn_sdp_enabled(),
        "children": psutil.Process().children(recursive=True),
        # gloo's stay open for as long as a traceback refers to them.
        "ports": "WORLD_SIZE" in os.environ
        or [one.laddr for one in psutil.Process().net_connections() if one.status == "LISTEN"],
    }


def assert_left_as_found(before, threads):
    wait_until(lambda: threading.active_count() <= threads, lambda: f"the end of {threading.enumerate()}")
    for key, value in surroundings().items():
        assert value == before[key], f"{key} was {before[key]}, and is {value}"


def each_way_of_naming_the_job(words):
    folder, parallel = Path(words[0]), words[1]
    signal.signal(signal.SIGTERM, print)
    logging.getLogger("stoker").addHandler(logging.NullHandler())
    before, threads = surroundings(), threading.active_count()
    for number, job in enumerate([JOB, regression.job, regression.job(), regression.job]):
        options = OPTIONS | {"out": folder / str(number % 3 or number // 3), "parallel": parallel}
        model, metrics, out = result = trainer.fit(job, options | {"deterministic": True, "threads": 1})
        assert (result.step, result.finished, out, model.training) == (6, True, options["out"], False)
        assert metrics["valid/loss"] == reports(folder / "command")[-1]["valid/loss"]
        assert same_weights(model.state_dict(), weights(folder / "command"))
        regression.loss(model, torch.utils.data.default_collate([regression.Rows(1, 0)[0]])).total.backward()
        assert not model.head.weight._post_accumulate_grad_hooks
        assert_left_as_found(before, threads)
        assert not any(type(one) is torch.optim.AdamW for one in gc.get_objects())


@pytest.mark.parametrize(("ranks", "parallel"), [(1, "ddp"), (3, "ddp"), (2, "fsdp")])
def test_it_gives_the_commands_weights_again_and_again_and_leaves_the_process_as_it_was(
    tmp_path, ranks, parallel
):
    train(JOB, *FLAGS, "--parallel", parallel, "--out", tmp_path / "command", ranks=ranks)
    script(each_way_of_naming_the_job, tmp_path, parallel, ranks=ranks)
    assert "resuming at step 6" in train(JOB, "--out", tmp_path / "1", "--steps", 7, ranks=ranks).output


def failures(words):
    out, is_last = Path(words[0]), int(os.environ.get("RANK", 0)) == int(os.environ.get("WORLD_SIZE", 1)) - 1
    before, threads, runs = surroundings(), threading.active_count(), []

    def fit(trouble, **options):
        def loss(model, batch):
            if is_last and runs[-1].step == 2:
                trouble()
            return regression.loss(model, batch)

        job = replace(regression.job(), loss=loss, setup=runs.append)
        try:
            return trainer.fit(job, OPTIONS | {"out": out, **options})
        finally:
            assert_left_as_found(before, threads)

    with pytest.raises(StokerError, match="unknown option --stepz; did you mean --steps"):
        fit(print, stepz=3)
    with pytest.raises((StokerError, ZeroDivisionError), match="division by zero"):
        fit(lambda: 1 / 0)
    with pytest.raises(StokerError, match="the run stalled for 3 s"):
        fit(lambda: time.sleep(1000), stall_timeout_seconds=3)
    with pytest.raises(KeyboardInterrupt):
        fit(lambda: signal.raise_signal(signal.SIGINT), stall_timeout_seconds=600)
    assert fit(print).finished


@pytest.mark.parametrize("ranks", [1, 2])
def test_it_raises_on_every_rank_and_can_then_be_called_again(tmp_path, ranks):
    assert "error:" not in script(failures, tmp_path / "fit", ranks=ranks)
    train(JOB, *FLAGS, "--out", tmp_path / "command", ranks=ranks)
    assert same_weights(tmp_path / "fit", tmp_path / "command")


def in_a_thread(words):
    with ThreadPoolExecutor() as pool:
        assert pool.submit(trainer.fit, JOB, OPTIONS | {"out": words[0]}).result().step == 6
        slow = replace(regression.job(), hooks={"slow": Hook(lambda run: time.sleep(2.5), every=1)})
        stalls = pool.submit(trainer.fit, slow, {"out": words[0] + "-slow", "stall_timeout_seconds": 0.6})
        with pytest.raises(StokerError, match=r"(?s)the run stalled.*time\.sleep"):
            stalls.result()
    late = replace(regression.job(), hooks={"last": Hook(lambda run: signal.raise_signal(signal.SIGTERM))})
    with pytest.raises(StokerError, match="stopped by SIGTERM at step 1"):
        trainer.fit(late, {"out": words[0] + "-late", "steps": 1})
    with pytest.raises(StokerError, match="not a Linear"):
        trainer.fit(torch.nn.Linear(1, 1))
    nested = replace(regression.job(), hooks={"again": Hook(lambda run: trainer.fit(JOB))})
    with pytest.raises(StokerError, match="already running"):
        trainer.fit(nested, {"out": words[0] + "-nested", "steps": 1})
    with pytest.raises(StokerError, match="no time for a step"):
        trainer.fit(JOB, {"out": words[0], "steps": 9, "time_limit": "1s"})


def test_other_threads_and_mistakes(tmp_path):
    script(in_a_thread, tmp_path / "run")


SCRIPT = """
import torch.distributed as dist
import trainer
from tests.jobs import regression

def job(width: int = 8):
    rows = regression.Rows(23, 0)
    return trainer.Job(model=lambda: regression.Net(width), train=lambda: rows, loss=regression.loss)

if __name__ == "__main__":
    dist.init_process_group("gloo")
    for width in 4, 5:
        trainer.fit(job, {"steps": 3, "job.width": width, "out": f"runs/{width}"})
    dist.barrier()
    dist.destroy_process_group()
"""


def test_a_script_under_torchrun_keeps_its_process_group_and_the_command_resumes_its_run(tmp_path):
    (tmp_path / "sweep.py").write_text(SCRIPT)
    how = {"ranks": 2, "cwd": tmp_path, "env": {"PYTHONPATH": ROOT}}
    torchrun(module="sweep", **how).finish(check=True)
    assert "resuming at step 3" in train("sweep:job", "--out", "runs/5", "--steps", 4, **how).output
