"""One small job whose code a test can change between two starts."""

import os
import pkgutil

import torch
from torch import nn
from torch.utils.data import TensorDataset

from tests import harness
from trainer import Job, Loss

JOB = f"{__name__}:job"


def pairs(count=96):
    x = torch.randn(count, 4, generator=torch.Generator().manual_seed(count))
    return TensorDataset(x, x.roll(1, 1))


def squares(model, batch):
    return Loss((model(batch[0]).float() - batch[1]).square().sum(), len(batch[0]))


def job(lr: float = 0.01):
    """The function that EDIT names is given `lr`, and returns fields of the `Job`."""
    fields = pkgutil.resolve_name(os.environ["EDIT"])(lr) if "EDIT" in os.environ else {}
    defaults = {"batch.size": 8, "device": "cpu", "loaders.local": 0, **fields.pop("defaults", {})}
    fields = {"model": lambda: nn.Linear(4, 4), "train": pairs, "loss": squares, **fields}
    return Job(**fields, defaults=defaults, free_options=["lr"])


def start(edit, out, *words, env=None, **how):
    env = {**({"EDIT": f"{edit.__module__}:{edit.__name__}"} if edit else {}), **(env or {})}
    return harness.start(JOB, "--out", out, *words, env=env, **how)


def train(edit, out, *words, check=True, **how):
    return start(edit, out, *words, **how).finish(check)


def refusal(edit, out, *words, **how):
    """The one error, which has no traceback."""
    result = train(edit, out, *words, check=False, **how)
    assert result.code == 1 and result.output.count("error:") == 1, result.output
    assert "Traceback" not in result.output, result.output
    return result.output.partition("error:")[2]


def resumes_exactly(edit, folder, *words, then=None, **how):
    """Whether 4 steps and 4 more, perhaps with the job `then`, give the weights of 8."""
    train(edit, folder / "whole", *words, "--steps", 8, **how)
    train(edit, folder / "parts", *words, "--steps", 4, **how)
    assert "resuming at step 4" in train(then or edit, folder / "parts", *words, "--steps", 8, **how).output
    return harness.same_weights(folder / "whole", folder / "parts")


def curve(out, key):
    return [line[key] for line in harness.reports(out) if key in line]


def saved_steps(out):
    return sorted(int(path.name[5:]) for path in out.glob("checkpoints/step-*"))
