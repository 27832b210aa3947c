"""A resumed optimizer is the one that was saved, with any setting that the user has changed since."""

import shutil
from pathlib import Path

import pytest
import torch
from torch import nn, optim
from torch.optim import lr_scheduler

from tests.jobs.editable import curve, refusal, resumes_exactly, squares, train

EACH_STEP = ["--report.every", 1]


class Layers(nn.Module):
    def __init__(self, order="abc"):
        super().__init__()
        for name in order:
            self.add_module(name, nn.Linear(4, 4))
        self.c.weight = self.a.weight

    def forward(self, x):
        return self.c(self.b(self.a(x).tanh()).tanh())


def adam(lr):
    return {"model": Layers, "optimizer": lambda model: optim.Adam(model.parameters(), lr)}


def reordered(lr):
    return adam(lr) | {"model": lambda: Layers("cba")}


def groups(lr, order=1):
    def optimizer(model):
        return optim.Adam(
            [{"params": model.a.parameters()}, {"params": model.b.parameters(), "lr": 0.1}][::order], lr
        )

    return step_lr(lr) | {"optimizer": optimizer}


def groups_reordered(lr):
    return groups(lr, -1)


@pytest.mark.parametrize(("before", "after"), [(adam, reordered), (groups, groups_reordered)])
def test_state_follows_a_parameters_name_and_not_its_position(tmp_path, before, after):
    assert resumes_exactly(before, tmp_path, then=after)


def sgd(lr):
    return adam(lr) | {"optimizer": lambda model: optim.SGD(model.parameters(), lr)}


def only_a(lr):
    return adam(lr) | {"optimizer": lambda model: optim.Adam(model.a.parameters(), lr)}


def only_b(lr):
    return adam(lr) | {"optimizer": lambda model: optim.Adam(model.b.parameters(), lr)}


def step_lr(lr, gamma=0.5):
    return adam(lr) | {"scheduler": lambda optimizer: lr_scheduler.StepLR(optimizer, 2, gamma)}


def exponential(lr):
    return adam(lr) | {"scheduler": lambda optimizer: lr_scheduler.ExponentialLR(optimizer, 0.5)}


@pytest.mark.parametrize(
    ("before", "after", "message"),
    [
        (adam, sgd, "its optimizer is Adam, but the job's is SGD"),
        (only_a, only_b, "its group of 2 has a.bias"),
        (groups, step_lr, "other parameters than the job's"),
        (adam, step_lr, "its schedule is a built-in one, but now it is StepLR"),
        (step_lr, adam, "its schedule is StepLR, but now it is a built-in one"),
        (step_lr, exponential, "its schedule is StepLR, but now it is ExponentialLR"),
    ],
)
def test_another_optimizer_or_scheduler_is_refused_by_name(tmp_path, before, after, message):
    train(before, tmp_path, "--steps", 2)
    assert message in refusal(after, tmp_path, "--steps", 4)


def through_defaults(lr):
    return {"defaults": {"optim.lr": lr}}


def default_adamw_with_scheduler(lr):
    return {"scheduler": step_lr(lr)["scheduler"], "defaults": {"optim.lr": lr}}


def one_cycle(lr):
    return adam(lr) | {"scheduler": lambda optimizer: lr_scheduler.OneCycleLR(optimizer, lr, total_steps=9)}


def plateau(lr):
    scheduler = lambda optimizer: lr_scheduler.ReduceLROnPlateau(optimizer, patience=0)  # noqa: E731
    return adam(lr) | {
        "scheduler": scheduler,
        "validate": lambda run: {"loss": 1},
        "defaults": {"valid.every": 2},
    }


def halved_by_hand(lr):
    def step(run):
        run.update(run.optimizer, squares, run.batches())
        run.optimizer.param_groups[0]["lr"] /= 2

    return adam(lr) | {"step": step}


@pytest.mark.parametrize(
    "edit",
    [adam, through_defaults, step_lr, default_adamw_with_scheduler, one_cycle],
)
def test_a_new_rate_gives_the_rates_of_a_run_that_had_it_from_the_start(tmp_path, edit):
    train(edit, tmp_path / "whole", "--steps", 8, "--job.lr", 1e-5, *EACH_STEP)
    train(edit, tmp_path / "parts", "--steps", 4, *EACH_STEP)
    output = train(edit, tmp_path / "parts", "--steps", 6, "--job.lr", 1e-5).output
    train(edit, tmp_path / "parts", "--steps", 8)
    assert curve(tmp_path / "parts", "train/lr")[4:] == pytest.approx(
        curve(tmp_path / "whole", "train/lr")[4:]
    )
    assert "--job.lr is 1e-05 and was 0.01" in output


@pytest.mark.parametrize(("edit", "rates"), [(plateau, [1, 1, 0.1]), (halved_by_hand, [1, 0.5, 0.25])])
def test_a_new_rate_replaces_one_that_was_lowered_on_a_plateau_or_by_hand(tmp_path, edit, rates):
    train(edit, tmp_path, "--steps", 4, *EACH_STEP)
    train(edit, tmp_path, "--steps", 7, "--job.lr", 1e-5)
    assert curve(tmp_path, "train/lr")[4:] == pytest.approx([1e-5 * rate for rate in rates])


def other_cycle(lr):
    """OneCycleLR ignores the optimizer's own rate."""
    return adam(lr) | {"scheduler": lambda one: lr_scheduler.OneCycleLR(one, 0.01, 9, final_div_factor=2)}


@pytest.mark.parametrize(("before", "lr"), [(one_cycle, 0.01), (other_cycle, 0.5)])
def test_settings_that_a_scheduler_keeps_in_the_optimizer_are_obeyed(tmp_path, before, lr):
    train(other_cycle, tmp_path / "whole", "--steps", 9, *EACH_STEP)
    train(before, tmp_path / "parts", "--steps", 4, *EACH_STEP)
    train(other_cycle, tmp_path / "parts", "--steps", 9, "--job.lr", lr)
    assert curve(tmp_path / "parts", "train/lr")[4:] == curve(tmp_path / "whole", "train/lr")[4:]


def adds_a_group(lr):
    def step(run):
        if run.step == 1:
            run.optimizer.add_param_group({"params": run.model.b.parameters()})
        run.update(run.optimizer, squares, run.batches())
        run.log(lr=run.optimizer.param_groups[-1]["lr"])

    return only_a(lr) | {"step": step}


@pytest.mark.parametrize("options", [[], ["--optim.warmup", 1]])
def test_a_new_rate_reaches_a_group_that_the_job_added(tmp_path, options):
    train(adds_a_group, tmp_path, "--steps", 2, *options)
    train(adds_a_group, tmp_path, "--steps", 3, "--job.lr", 1e-5)
    assert curve(tmp_path, "job/lr") == [0.01, 1e-5]


def steeper(lr):
    return step_lr(lr, gamma=0.1)


def test_a_schedulers_new_setting_is_obeyed(tmp_path):
    train(step_lr, tmp_path, "--steps", 4, *EACH_STEP)
    train(steeper, tmp_path, "--steps", 7)
    assert curve(tmp_path, "train/lr") == pytest.approx([1e-2, 1e-2, 5e-3, 5e-3, 1e-4, 1e-4, 1e-5])


def temperature(lr):
    scale = nn.Parameter(torch.ones(1))
    return {
        "optimizer": lambda model: optim.Adam([*model.parameters(), scale], lr),
        "loss": lambda model, batch: squares(lambda x: model(x) * scale, batch),
    }


def unfreezing(lr):
    def step(run):
        if run.step == 2:
            run.optimizer.add_param_group({"params": run.model.b.requires_grad_().parameters(), "lr": 0.1})
            run.model.dropout.eval()
        run.update(
            run.optimizer,
            lambda model, batch: squares(model, [model.dropout(batch[0]), batch[1]]),
            run.batches(),
        )

    def model():
        layers = Layers()
        layers.dropout = nn.Dropout()
        layers.b.requires_grad_(False)
        return layers

    return only_a(lr) | {"model": model, "step": step, "defaults": {"optim.warmup": 6}}


class MasterWeights(optim.Optimizer):
    """It keeps fp32 copies of bf16 weights, and a count that belongs to no parameter."""

    def step(self):
        self.state["count"] = self.state.get("count", 0) + 1
        for parameter in self.param_groups[0]["params"]:
            master = self.state[parameter].setdefault("master", parameter.detach().float())
            parameter.detach().copy_(master.sub_(parameter.grad, alpha=0.01 / self.state["count"]))


def master_weights(lr):
    return {
        "model": lambda: nn.Linear(4, 4).bfloat16(),
        "optimizer": lambda model: MasterWeights(model.parameters(), {}),
        "loss": lambda model, batch: squares(model, [batch[0].bfloat16(), batch[1]]),
    }


def sequential(lr):
    def scheduler(one):
        return lr_scheduler.SequentialLR(
            one, [lr_scheduler.LinearLR(one), lr_scheduler.MultiStepLR(one, [1])], [6]
        )

    return adam(lr) | {"scheduler": scheduler}


@pytest.mark.parametrize("edit", [temperature, unfreezing, master_weights, halved_by_hand, sequential])
def test_unusual_optimizer_state_resumes_exactly(tmp_path, edit):
    assert resumes_exactly(edit, tmp_path)


def updates_each(count, period=1):
    def step(run):
        batches = run.batches()
        for _ in range(count * (run.step % period == 0)):
            run.update(run.optimizer, squares, batches)

    return {"step": step, "defaults": {"optim.lr": 1e-2}}


def five_updates(lr):
    return updates_each(5)


def every_other_step(lr):
    return updates_each(1, period=2)


def five_with_horizon(lr):
    return five_updates(lr) | {"scheduler": lambda one, horizon: lr_scheduler.PolynomialLR(one, horizon)}


@pytest.mark.parametrize(
    ("edit", "options", "rates"),
    [
        (five_updates, ["--optim.schedule", "linear"], [1, 0.75, 0.5, 0.25]),
        (five_with_horizon, [], [1, 0.75, 0.5, 0.25]),
        (every_other_step, ["--optim.schedule", "linear"], [1, 0.5]),
        (five_updates, ["--optim.warmup", 20], [0.25, 0.5, 0.75, 1]),
    ],
)
def test_a_schedule_that_ends_at_the_horizon_lasts_the_run_and_others_count_updates(
    tmp_path, edit, options, rates
):
    train(edit, tmp_path, "--steps", 4, *options, *EACH_STEP)
    assert curve(tmp_path, "train/lr") == pytest.approx([0.01 * rate for rate in rates])


OLD = Path(__file__).parents[1] / "storage/format-1"


def test_a_run_of_the_first_release_keeps_counting_updates(tmp_path):
    """It stopped at step 2 of 20, after 10 updates."""
    out = shutil.copytree(OLD / "five-updates", tmp_path / "run")
    train(five_updates, out, "--steps", 20, "--checkpoint.every", 3, "--checkpoint.keep", 9, *EACH_STEP)
    assert curve(out, "train/lr")[:2] == pytest.approx([0.01 * 6 / 20, 0.01 * 1 / 20])
    train(five_updates, out, "--resume", out / "checkpoints/step-00000003", "--optim.lr", 0.1)
    assert curve(out, "train/lr")[1] == pytest.approx(0.1 * 1 / 20)


@pytest.mark.parametrize(("options", "rate"), [([], 0.01), (["--job.lr", 1e-5], 1e-5)])
def test_a_run_of_the_first_release_takes_a_new_rate_and_keeps_its_checkpoints(tmp_path, options, rate):
    """It stopped at step 3, and was given --checkpoint.keep 5."""
    out = shutil.copytree(OLD / "step-lr", tmp_path / "run")
    assert "which the job's SGD lacks" in refusal(sgd, out, "--steps", 7)
    train(step_lr, out, "--steps", 7, "--checkpoint.every", 1, *options, *EACH_STEP)
    assert curve(out, "train/lr") == pytest.approx([rate / 2, rate / 4, rate / 4, rate / 8])
    assert len(list(out.glob("checkpoints/step-*"))) == 5
