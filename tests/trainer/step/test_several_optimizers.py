"""Optimizers that share a backward pass, against a plain loop in one process."""

import json
import math
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file
from torch import nn
from torch.optim import SGD, AdamW, Muon
from torch.optim.lr_scheduler import ExponentialLR, StepLR
from torch.utils.data import default_collate

from loader_workers import Shuffle
from loader_workers.plan.indexed import IndexedCursor, SizePlan
from loader_workers.plan.seeds import derive
from tests.harness import reports, same_weights, stoker, train, weights
from trainer import Job, Loss
from trainer.reporting.records import read_losses

JOB = f"{__name__}:job"
STEPS, CLIP, DECAY = 8, 0.5, 0.5
SCHEDULERS = {"muon": lambda one: StepLR(one, 2, 0.5), "adamw": lambda one: ExponentialLR(one, 0.9)}


def make_model():
    """Its matrices are tall, wide and of one row, and two ranks divide none of them evenly."""
    blocks = [nn.Sequential(nn.Linear(a, b), nn.LayerNorm(b), nn.Tanh()) for a, b in ((5, 9), (9, 7))]
    return nn.Sequential(*blocks, nn.Linear(7, 1)).double()


def rows():
    return list(enumerate(torch.randn(64, 5, generator=torch.Generator().manual_seed(0)).double()))


def squares(model, batch, poisoned=None):
    ids, x = batch
    errors = (model(x).squeeze(1) - x.sum(1)).square()
    return Loss((errors * (math.nan if poisoned in ids.tolist() else 1)).sum(), len(x))


def muon_and_adamw(model):
    return {
        "muon": Muon([one for one in model.parameters() if one.ndim == 2], lr=0.05),
        "adamw": AdamW([one for one in model.parameters() if one.ndim != 2], lr=0.01),
    }


def job(calls: str = "", poisoned: int | None = None, schedulers: bool = True):
    """`calls`, such as `muon+adamw,adamw`, are the updates of a step of the job's own."""

    def loss(model, batch):
        return squares(model, batch, poisoned)

    def step(run):
        batches = run.batches()
        for call in calls.split(","):
            run.update([run.optimizers[name] for name in call.split("+")], loss, batches)

    defaults = {"steps": STEPS, "batch.size": 4, "batch.per_step": 2, "optim.clip": CLIP, "report.every": 1}
    return Job(
        model=make_model,
        train=rows,
        loss=loss,
        optimizer=muon_and_adamw,
        scheduler=SCHEDULERS if schedulers else None,
        step=step if calls else None,
        free_options=["calls"],
        defaults=defaults | {"loaders.local": 0, "device": "cpu"},
    )


def steps_batches():
    examples, cursor = rows(), IndexedCursor()
    plan = SizePlan([len(examples)], Shuffle(), derive(0, "train"), 4, False)
    for _ in range(STEPS):
        planned, cursor = plan.take(cursor, 2)
        yield default_collate([examples[i] for one in planned for i in one.ids])


def plain_loop(calls_at=lambda step: "muon+adamw"):
    """The final weights, their EMA, and what each step's last update would report."""
    torch.manual_seed(derive(0, "model"))
    optimizers = muon_and_adamw(model := make_model())
    schedulers = {name: SCHEDULERS[name](one) for name, one in optimizers.items()}
    average, logged = {key: one.clone() for key, one in model.state_dict().items()}, []
    for step, batch in enumerate(steps_batches()):
        for names in (call.split("+") for call in calls_at(step).split(",")):
            model.zero_grad()
            (loss := squares(model, batch).total / 8).backward()
            parameters = [one for name in names for one in optimizers[name].param_groups[0]["params"]]
            norm = nn.utils.clip_grad_norm_(parameters, CLIP)
            rates = [one.param_groups[0]["lr"] for one in optimizers.values()]
            for name in names:
                optimizers[name].step()
                schedulers[name].step()
        logged += loss.item(), norm.item(), *rates
        for key, one in model.state_dict().items():
            average[key].lerp_(one, 1 - min(DECAY, (1 + step) / (10 + step)))
    return dict(model.state_dict()), average, logged


def column(out, key):
    return [one[f"train/{key}"] for one in reports(out)]


@pytest.mark.parametrize(("parallel", "ranks"), [("ddp", 1), ("ddp", 2), ("fsdp", 2)])
def test_muon_with_adamw_matches_a_plain_loop_and_resumes_to_the_same_bits(tmp_path, parallel, ranks):
    words = JOB, "--parallel", parallel, "--average.decay", DECAY, "--checkpoint.milestone", 3
    train(*words, "--out", out := tmp_path / "whole", ranks=ranks)
    state, average, logged = plain_loop()
    torch.testing.assert_close(weights(out), state, rtol=0, atol=1e-9)
    saved = load_file(out / "checkpoints/latest/average.safetensors")
    torch.testing.assert_close(saved, average, rtol=0, atol=1e-9)
    keys = "loss", "gradient_norm", "lr", "adamw/lr"
    assert [one[f"train/{key}"] for one in reports(out) for key in keys] == pytest.approx(logged)
    assert [name for _, name, *_ in read_losses(out)] == ["muon"] * STEPS

    train(*words, "--out", tmp_path / "rest", "--resume", out / "checkpoints/step-00000003", ranks=ranks)
    assert same_weights(out, tmp_path / "rest")


def test_exact_gives_the_same_bits_on_any_ranks_and_a_replay_agrees_with_the_run(tmp_path):
    for ranks in 1, 2:
        words = "--parallel", "exact", "--skip_steps", 3, "--job.schedulers", False, "--optim.warmup", 10
        train(JOB, *words, "--out", tmp_path / str(ranks), ranks=ranks)
    assert same_weights(tmp_path / "1", tmp_path / "2")
    last = reports(tmp_path / "2")[-1]
    assert (last["train/lr"], last["train/adamw/lr"]) == pytest.approx((0.05 * 0.7, 0.01 * 0.7))
    found = json.loads(stoker("replay", tmp_path / "2", "--step", STEPS, "--job", JOB).stdout)
    assert (found["loss"], found["gradient_norm"]) == pytest.approx(
        (last["train/loss"], last["train/gradient_norm"])
    )
    assert {"2.weight", "2.bias"} <= found["gradient_norms"].keys()


@pytest.mark.parametrize("parallel", ["ddp", "fsdp"])
def test_an_optimizer_is_stepped_alone_in_one_call_and_with_another_in_the_next(tmp_path, parallel):
    calls = "adamw,adamw+muon,muon"
    train(JOB, "--job.calls", calls, "--parallel", parallel, "--out", tmp_path, ranks=2)
    torch.testing.assert_close(weights(tmp_path), plain_loop(lambda _: calls)[0], rtol=0, atol=1e-9)


def test_a_run_that_began_with_a_step_of_its_own_resumes_with_the_default_step(tmp_path):
    train(JOB, "--job.calls", "muon,adamw", "--steps", 3, "--out", tmp_path)
    train(JOB, "--job.calls", "", "--steps", STEPS, "--out", tmp_path)
    state = plain_loop(lambda step: "muon,adamw" if step < 3 else "muon+adamw")[0]
    torch.testing.assert_close(weights(tmp_path), state, rtol=0, atol=1e-9)


def test_a_gradient_that_is_not_finite_skips_both_optimizers_and_holds_both_schedules(tmp_path):
    bad = 4
    ids, _ = list(steps_batches())[bad - 1]
    words = JOB, "--job.poisoned", int(ids[0]), "--checkpoint.milestone", 1
    output = train(*words, "--out", out := tmp_path / "whole").output
    assert f"the gradients were not finite at step {bad}," in output
    assert same_weights(weights(out, f"step-{bad - 1:08d}"), weights(out, f"step-{bad:08d}"))
    positions = [step - (step > bad) for step in range(STEPS)]
    assert column(out, "lr") == pytest.approx([0.05 * 0.5 ** (at // 2) for at in positions])
    assert column(out, "adamw/lr") == pytest.approx([0.01 * 0.9**at for at in positions])
    assert reports(out)[-1]["train/skipped_steps"] == 1

    train(*words, "--out", tmp_path / "rest", "--resume", out / f"checkpoints/step-{bad:08d}")
    assert same_weights(out, tmp_path / "rest")


def misused(how: str):
    def tied():
        model = nn.Sequential(nn.Linear(5, 5), nn.Linear(5, 5), nn.Linear(5, 1)).double()
        model[1].weight = model[0].weight
        return model

    def optimizers(model):
        return [] if how == "none" else [SGD(model[0].parameters()), AdamW(model[1:].parameters())]

    def step(run):
        given = {"together": run.optimizers.values(), "foreign": [run.optimizer, *optimizers(run.model)]}
        run.update(given[how], squares, run.batches())

    own_step = step if how in ("together", "foreign") else None
    return replace(job(schedulers=False), model=tied, optimizer=optimizers, step=own_step, free_options=())


OVERLAP = "the parameter 0.weight (tied to 1.weight) is in two optimizers that share a backward pass, SGD and"


@pytest.mark.parametrize(
    ("how", "message"),
    [
        ("default", OVERLAP),
        ("together", OVERLAP),
        ("foreign", "`run.update` needs one of `run.optimizers`"),
        ("none", "returned no optimizer"),
    ],
)
def test_optimizers_that_cannot_share_an_update_are_refused(tmp_path, how, message):
    result = train(f"{__name__}:misused", "--job.how", how, "--out", tmp_path, check=False)
    assert result.code == 1 and message in result.output, result.output
