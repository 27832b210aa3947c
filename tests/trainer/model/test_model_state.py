"""Buffers, frozen parts and the weight average behave as in plain PyTorch, and survive a resume."""

import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from torch import nn
from torch.ao import quantization

from tests.harness import stoker, weights
from tests.jobs.editable import curve, pairs, refusal, resumes_exactly, squares, train
from trainer import Hook, Loss, Stream
from trainer.model.flags import FrozenParts


def test_only_a_frozen_part_that_is_in_eval_stays_there():
    teacher = nn.Sequential(nn.BatchNorm1d(4), nn.Dropout()).requires_grad_(False)
    model = nn.Sequential(teacher, nn.BatchNorm1d(4), nn.Dropout()).eval()  # as from `from_pretrained`
    model.append(nn.BatchNorm1d(4).requires_grad_(False))
    FrozenParts().start_training(model)
    assert [name for name, module in model.named_modules() if not module.training] == ["0", "0.0", "0.1"]


def frozen(lr):
    return {"model": lambda: nn.Sequential(nn.BatchNorm1d(4).requires_grad_(False).eval(), nn.Linear(4, 4))}


def test_a_frozen_part_trains_only_in_a_run_that_the_first_release_began(tmp_path):
    old = shutil.copytree(Path(__file__).parents[1] / "storage/format-1/frozen", tmp_path / "old")
    for out, batches in (old, 4), (tmp_path / "new", 0):
        for steps in 3, 4:
            train(frozen, out, "--steps", steps)
        assert weights(out)["0.num_batches_tracked"] == batches


class Cached(nn.Linear):
    """One buffer grows with the longest batch, and the other turns from an integer into a float."""

    def __init__(self):
        super().__init__(4, 4)
        self.length = 0
        self.register_buffer("positions", torch.zeros(0, 1))
        self.register_buffer("scale", torch.tensor(1))

    def forward(self, x):
        if len(x) > self.length:
            self.length, self.positions = len(x), torch.arange(len(x))[:, None] / 10
        self.scale = self.scale * 0.5
        return super().forward(x + self.positions[: len(x)])


def cached(lr):
    return {"model": Cached, "valid": Stream(pairs, batch=20)}


def test_buffers_that_grow_in_validation_or_change_type_resume_exactly(tmp_path):
    assert resumes_exactly(cached, tmp_path, "--valid.every", 3, ranks=2)
    assert weights(tmp_path / "whole")["scale"] == 0.5**8


def quantised(lr):
    def model():
        observer = quantization.MovingAveragePerChannelMinMaxObserver
        by_channel = quantization.FakeQuantize(observer, ch_axis=1, qscheme=torch.per_channel_affine)
        return nn.Sequential(nn.Linear(4, 4), by_channel, quantization.FakeQuantize(), nn.Linear(4, 4))

    def sample(run):
        run.model(torch.full((1, 4), 9.0))

    return {"model": model, "valid": lambda: pairs(20), "hooks": {"sample": Hook(sample, every=3)}}


@pytest.mark.parametrize("ranks", [1, 2])
def test_observers_that_resize_and_that_change_in_validation_resume_exactly(tmp_path, ranks):
    assert resumes_exactly(quantised, tmp_path, "--valid.at_start", "--valid.every", 3, ranks=ranks)
    assert weights(tmp_path / "parts")["1.scale"].shape == (4,)


def calibrated(lr):
    def calibrate(run):
        run.model.running_mean.fill_(run.step)

    return {"model": lambda: nn.BatchNorm1d(4), "hooks": {"calibrate": Hook(calibrate)}}


def calibrated_in_validation(lr):
    def validate(run):
        run.model.running_mean.fill_(run.step)
        return {"loss": 1}

    return {"model": lambda: nn.BatchNorm1d(4), "validate": validate}


@pytest.mark.parametrize("edit", [calibrated, calibrated_in_validation])
def test_what_a_job_itself_writes_into_a_buffer_is_kept(tmp_path, edit):
    output = train(edit, tmp_path, "--steps", 3).output
    assert weights(tmp_path)["running_mean"].tolist() == [3] * 4
    assert ("valid has changed running_mean off its cadence" in output) == (edit is not calibrated)


def with_buffer(tensor):
    def model():
        layer = nn.Linear(4, 4)
        layer.register_buffer("table", tensor())
        return layer

    return {"model": model}


def complex_buffer(lr):
    return with_buffer(lambda: torch.zeros(2, dtype=torch.complex128))


def sparse_buffer(lr):
    return with_buffer(lambda: torch.eye(2).to_sparse())


def lazy(lr):
    return {"model": lambda: nn.LazyLinear(4)}


def on_meta(lr):
    return {"model": lambda: nn.Linear(4, 4, device="meta")}


def lbfgs(lr):
    return {"optimizer": lambda model: torch.optim.LBFGS(model.parameters())}


def sparse_adam(lr):
    return {"optimizer": lambda model: torch.optim.SparseAdam(model.parameters())}


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (complex_buffer, "cannot hold table, since safetensors lacks torch.complex128"),
        (sparse_buffer, "cannot hold table, since safetensors lacks torch.sparse_coo"),
        (lazy, "weight belongs to a lazy module"),
        (on_meta, "weight is on the meta device"),
        (lbfgs, "the LBFGS optimizer is not supported"),
        (sparse_adam, "the SparseAdam optimizer is not supported"),
    ],
)
def test_what_cannot_work_is_refused_before_the_first_step(tmp_path, edit, message):
    assert message in refusal(edit, tmp_path, "--steps", 3)
    assert not (tmp_path / "metrics.jsonl").exists()


def short_table(lr):
    return with_buffer(lambda: torch.zeros(2))


def long_table(lr):
    return with_buffer(lambda: torch.zeros(3))


def test_a_buffer_that_the_job_now_makes_in_another_shape_is_refused(tmp_path):
    train(short_table, tmp_path, "--steps", 1)
    assert "table is (2,) there but (3,) in the model" in refusal(long_table, tmp_path, "--steps", 2)


def bf16_jumps(lr):
    """The weight is 1 for 1,000 steps, and then 1.25."""

    def step(run):
        goal = 1.0 if run.step < 1000 else 1.25
        run.update(run.optimizer, lambda model, _: Loss((model.weight.float() - goal).square().sum(), 1), [0])

    return {
        "model": lambda: nn.Linear(1, 1, bias=False).bfloat16(),
        "optimizer": lambda model: torch.optim.SGD(model.parameters(), 0.5),
        "step": step,
        "validate": lambda run: {"loss": -run.model.weight.item()},
    }


def test_the_average_of_a_bf16_model_keeps_moving(tmp_path):
    for steps in 1050, 1100:
        train(bf16_jumps, tmp_path, "--steps", steps, "--average.decay", 0.99)
    expected = 1.25 - 0.25 * 0.99**100
    mean = load_file(tmp_path / "checkpoints/latest/average.safetensors")["weight"]
    assert mean.item() == pytest.approx(expected, abs=1e-3)
    assert -curve(tmp_path, "valid/loss")[-1] == pytest.approx(expected, abs=0.005)
    assert weights(tmp_path)["weight"].item() == 1.25
    stoker("export", tmp_path)
    assert torch.equal(load_file(tmp_path / "export.safetensors")["weight"], mean.bfloat16())


def momentum_teacher(lr):
    def step(run):
        run.update(run.optimizer, squares, run.batches())
        run.model.bias.fill_(run.step)

    def model():
        layer = nn.Linear(4, 4)
        layer.bias.requires_grad_(False)
        return layer

    def validate(run):
        return {"loss": run.model.bias[0], "weight": run.model.weight[0, 0]}

    return {
        "model": model,
        "step": step,
        "validate": validate,
        "setup": lambda run: run.model.weight.data.fill_(7),
    }


def test_the_average_starts_after_setup_and_leaves_alone_what_no_optimizer_updates(tmp_path):
    for steps in 1, 3:
        train(momentum_teacher, tmp_path, "--steps", steps, "--average.decay", 0.9)
    assert curve(tmp_path, "valid/loss") == [0, 2]
    assert curve(tmp_path, "valid/weight") == pytest.approx([7, 7], abs=0.01)
