"""Bad input gets one message that names the cause, however many ranks there are."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest
import torch

from tests.harness import same_weights, stoker, train
from trainer import Job, Loss, Stream
from trainer.ranks.device import Device
from trainer.storage.checkpoint import Checkpoint

JOB = "tests.trainer.startup.test_bad_input:job"


class Unseeded(list):
    def __getitem__(self, i):
        return os.urandom(1)[0] + int.from_bytes(os.urandom(4))


def job(fault: str = "", width: int = 1):
    if fault == "mixed" and os.environ["RANK"] == "0":
        Device.name = "NVIDIA H100"

    def loss(model, batch):
        total = model.weight.sum()
        if fault == "bug" and os.environ["RANK"] == "1":
            raise ValueError("a bug in the loss")
        return total if fault == "bare" else Loss(total, len(batch))

    data = {"missing": Path("no/such.txt").read_text, "empty": list, "unseeded": lambda: Unseeded(range(9))}
    lengths = (lambda rows: [3] * 7 + [99, 3]) if fault == "long" else None
    stream = Stream(data.get(fault, lambda: range(9)), lengths=lengths)
    return Job(model=lambda: torch.nn.Linear(width, width), train=stream, loss=loss)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["translaton"], "did you mean translation?"),
        (["no_such_module:job"], "No module named 'no_such_module'"),
        ([JOB, "--stpes", 1], "unknown option --stpes"),
        ([JOB, "--job.fault", "missing"], "no/such.txt: No such file or directory"),
        ([JOB, "--job.fault", "missing", "--loaders.local", 0], "no/such.txt: No such file or directory"),
        ([JOB, "--job.fault", "empty"], "the train data set is empty"),
        ([JOB, "--job.fault", "long", "--batch.tokens", 50], "example 7 of train has 99 tokens"),
        ([JOB, "--batch.tokens", 50], "--batch.tokens needs the lengths"),
        ([JOB, "--job.fault", "bare", "--batch.size", 1], "must return trainer.Loss"),
        ([JOB, "--init", "nowhere"], "nowhere: No such file or directory"),
    ],
)
def test_it_is_said_once_and_without_a_traceback(tmp_path, words, message):
    result = train(*words, "--out", tmp_path / "run", ranks=3, check=False)
    assert result.code == 1 and "Traceback" not in result.output
    assert result.output.count(message) == result.output.count("error:") == 1


def test_a_mistyped_option_makes_no_folder(tmp_path):
    assert train(JOB, "--out", tmp_path / "run", "--stpes", 1, check=False).code == 1
    assert not (tmp_path / "run").exists()


def test_another_ranks_bug_is_shown_once_and_kept_in_the_log(tmp_path):
    result = train(JOB, "--out", tmp_path, "--job.fault", "bug", "--batch.size", 1, ranks=3, check=False)
    for text in result.output, (tmp_path / "train.log").read_text():
        assert text.count("error: rank 1: Traceback") == text.count("ValueError: a bug in the loss") == 1


def test_a_data_set_with_randomness_of_its_own_gets_a_warning(tmp_path):
    assert "randomness of its own" in train(JOB, "--out", tmp_path / "a", "--job.fault", "unseeded").output
    assert "randomness of its own" not in train("tests.jobs.noisy:job", "--out", tmp_path / "b").output


def test_weights_that_do_not_fit_are_named(tmp_path):
    train(JOB, "--out", tmp_path / "a")
    result = train(
        JOB, "--out", tmp_path / "b", "--init", tmp_path / "a", "--job.width", 2, ranks=2, check=False
    )
    assert result.code == 1 and result.output.count("weight is (1, 1) there but (2, 2) in the model") == 1


def test_a_checkpoint_cannot_name_code_that_is_not_installed(tmp_path):
    train("tests.jobs.regression:job", "--out", tmp_path)
    for command in "predict", "evaluate":
        result = stoker(command, tmp_path, check=False)
        assert result.code == 1 and "is not installed; if you trust it, name it with --job" in result.output
    named = ["--job", "tests.jobs.regression:job"]
    assert stoker("predict", tmp_path, *named, stdin="é\r\n\nb").stdout == "é: 23\n: 23\nb: 23\n"


@pytest.fixture
def small_disk(tmp_path):
    disk = tmp_path / "disk"
    disk.mkdir()
    if subprocess.run(
        ["mount", "-t", "tmpfs", "-o", "size=2m", "tmpfs", disk], capture_output=True
    ).returncode:
        pytest.skip("may not mount a small file system")
    yield disk
    subprocess.run(["umount", "--lazy", disk], check=True)


def test_a_full_disk_is_named_and_earlier_checkpoints_stay_whole(small_disk, tmp_path):
    options = [JOB, "--job.width", 256, "--steps", 9, "--checkpoint.every", 1, "--checkpoint.keep", 9]
    result = train(*options, "--out", small_disk, ranks=2, check=False)
    assert result.code == 1 and "Traceback" not in result.output
    assert result.output.count("No space left on device") == 1 and "step-00000003" in result.output
    names = sorted(path.name for path in (small_disk / "checkpoints").iterdir())
    assert names == ["latest", "step-00000001", "step-00000002"]
    assert Checkpoint.open(small_disk / "checkpoints/latest").step == 2
    shutil.copytree(small_disk, tmp_path / "moved", symlinks=True)
    for out in "moved", "whole":
        train(*options, "--out", tmp_path / out, ranks=2)
    assert same_weights(tmp_path / "moved", tmp_path / "whole")


@pytest.mark.skipif(torch.cuda.device_count() > 0, reason="the job stages a GPU on a machine with none")
def test_a_rank_without_a_gpu_among_ranks_with_one_is_named(tmp_path):
    result = train(JOB, "--out", tmp_path, "--steps", 1, "--job.fault", "mixed", ranks=2, check=False)
    assert result.code == 1 and result.output.count("rank 1 has no GPU, but others do") == 1
