"""The pass of `Stream.measure` survives what a batch survives."""

import os
import signal
import time
from pathlib import Path

import torch

from tests.harness import train
from trainer import Job, Loss, Stream


class Examples:
    def __init__(self, fault, folder):
        self.fault, self.folder = fault, folder

    def __len__(self):
        return 700

    def __getitem__(self, index):
        return torch.ones(2)

    def measure(self, index):
        if self.fault == "error" and index in (3, 200):
            raise ValueError("no such word")
        if self.fault == "death" and index % 128 == 5 and not (mark := self.folder / f"{index}").exists():
            mark.touch()
            time.sleep(100) if index == 5 else os.kill(os.getpid(), signal.SIGKILL)
        return {"length": 2}


def job(fault: str, folder: Path) -> Job:
    stream = Stream(lambda: Examples(fault, folder), measure=Examples.measure)
    return Job(
        model=lambda: torch.nn.Linear(2, 1),
        train=stream,
        valid=stream if fault == "error" else None,
        loss=lambda model, batch: Loss(model(batch).sum(), len(batch)),
        setup=lambda run: run.say(f"measured {run.data.totals['train']['length']}"),
        defaults={"batch.size": 2, "steps": 1},
    )


def run(folder, fault, *words, **how):
    options = "--job.fault", fault, "--job.folder", folder, "--out", folder / "run", "--device", "cpu"
    return train(f"{__name__}:job", *options, *words, **how).output


def test_a_hang_and_deaths_in_several_chunks_lose_no_example(tmp_path):
    assert "measured 1400" in run(tmp_path, "death", "--loaders.local", 2, "--loaders.hang_seconds", 2)


def test_failing_examples_of_all_streams_count_toward_one_limit(tmp_path):
    output = run(tmp_path, "error", "--loaders.local", 0, "--loaders.skip_examples", 2, check=False)
    assert "2 of the 700 examples of valid are bad" in output and "ValueError: no such word" in output
    assert "give --loaders.skip_examples 4 or more" in output
    assert "measured 1396" in run(tmp_path, "error", "--loaders.local", 0, "--loaders.skip_examples", 4)
