"""Stoker's choices of TensorFloat-32 and attention kernels leave a job's own settings alone.

The settings are global and some cannot be undone, so each case has a process of its own.
"""

import json
import os
from dataclasses import replace

import pytest
import torch

from tests.harness import Started, reports, train
from tests.jobs import regression
from trainer import Hook
from trainer.ranks.kernels import set_tf32

SETTINGS = {
    "nothing": lambda: None,
    "high": lambda: torch.set_float32_matmul_precision("high"),
    "medium": lambda: torch.set_float32_matmul_precision("medium"),
    "highest": lambda: torch.set_float32_matmul_precision("highest"),
    "allow_tf32": lambda: setattr(torch.backends.cuda.matmul, "allow_tf32", True),
    "no cuDNN tf32": lambda: setattr(torch.backends.cudnn, "allow_tf32", False),
    "matmul tf32": lambda: setattr(torch.backends.cuda.matmul, "fp32_precision", "tf32"),
    "all tf32": lambda: setattr(torch.backends, "fp32_precision", "tf32"),
    "conv ieee": lambda: setattr(torch.backends.cudnn.conv, "fp32_precision", "ieee"),
}


def tf32_after(words):
    setting, precision = words
    SETTINGS[setting]()
    set_tf32(precision)
    if setting in ("nothing", "high", "medium", "highest"):  # these raise if old and new flags disagree
        assert torch.get_float32_matmul_precision() == setting or setting == "nothing"
        assert torch.backends.cudnn.allow_tf32 == (torch.backends.cudnn.conv.fp32_precision == "tf32")
    kinds = torch.backends.cuda.matmul, torch.backends.cudnn.conv
    print(json.dumps([kind.fp32_precision == "tf32" for kind in kinds]))


@pytest.mark.parametrize(
    ("setting", "precision", "matmul", "convolution"),
    [
        ("nothing", "fp32", False, False),
        ("nothing", "tf32", True, True),
        ("nothing", "bf16", True, True),
        ("high", "fp32", True, True),
        ("medium", "bf16", True, True),
        ("highest", "bf16", False, True),
        ("highest", "fp32", False, False),
        ("allow_tf32", "fp32", True, True),
        ("no cuDNN tf32", "bf16", True, False),
        ("matmul tf32", "fp32", True, True),
        ("all tf32", "fp32", True, True),
        ("conv ieee", "tf32", True, False),
    ],
)
def test_precision_sets_tf32_only_where_the_job_has_not(setting, precision, matmul, convolution):
    result = Started(f"{__name__}:tf32_after", [setting, precision], split=True).finish(check=True)
    assert json.loads(result.stdout) == [matmul, convolution]


def test_asking_for_tf32_in_a_job_that_forbids_it_is_refused():
    result = Started(f"{__name__}:tf32_after", ["highest", "tf32"]).finish()
    assert result.code and "--precision tf32 would have no effect" in result.output


def job(size: int = 23):
    def turn_on(where):
        if os.environ["TURNED_ON_IN"] == where:
            torch.backends.cuda.enable_cudnn_sdp(True)

    turn_on("job")
    probe = Hook(lambda run: {"cudnn": torch.backends.cuda.cudnn_sdp_enabled()}, every=1)
    return replace(regression.job(size), setup=lambda run: turn_on("setup"), hooks={"probe": probe})


@pytest.mark.parametrize("where", ["", "job", "setup"])
def test_cudnn_attention_is_off_unless_the_job_turns_it_on(tmp_path, where):
    train(f"{__name__}:job", "--out", tmp_path, "--steps", 1, env={"TURNED_ON_IN": where})
    assert [one["probe/cudnn"] for one in reports(tmp_path) if "probe/cudnn" in one] == [bool(where)]
