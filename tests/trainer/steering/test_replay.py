"""`stoker replay`, against what the run itself logged."""

import json
import math
import os
import re
import shlex
import shutil
from dataclasses import replace

import pytest
import torch

from tests.harness import Started, reports, stoker, train, weights
from tests.jobs import editable, poisoned
from tests.jobs.poisoned import write_shards
from tests.jobs.regression import Net, loss

JOB = "tests.jobs.poisoned:job"
BAD = 100


def replay(out, step, *words, job=JOB, check=True, **how):
    result = stoker("replay", out, "--step", step, "--job", job, *words, check=check, **how)
    return json.loads(result.stdout) if check else result


def losses(out):
    return {line["step"]: line["train/loss"] for line in reports(out) if "train/loss" in line}


def contents(folder):
    files = sorted(folder.rglob("*"))
    return {path: (path.lstat().st_mtime_ns, path.is_file() and path.read_bytes()) for path in files}


def advised(output):
    """The arguments of the two commands in the first warning."""
    first, second = re.search(r"\n  stoker (.*)\n  .* -m trainer.main (.*)\n", output).groups()
    return shlex.split(first), shlex.split(second)


@pytest.mark.parametrize(
    ("ranks", "parallel", "stream"),
    [(1, "ddp", False), (3, "ddp", False), (3, "exact", False), (1, "ddp", True), (3, "ddp", True)],
)
def test_the_advised_commands_find_a_poisoned_example_and_go_on_without_it(tmp_path, ranks, parallel, stream):
    out, words = tmp_path / "run", ["--job.bad", BAD, "--parallel", parallel, "--checkpoint.every", 2]
    if stream:
        write_shards(tmp_path, BAD)
        words += ["--job.shards", tmp_path / "*.jsonl"]
    output = train(JOB, "--out", out, *words, "--checkpoint.keep", 2, ranks=ranks).output
    assert output.count("warning: the loss spiked") == 1
    to_replay, to_skip = advised(output)
    logged, before = losses(out), contents(out)

    found = json.loads(stoker(*to_replay).stdout)

    step = min(step for step, loss in logged.items() if loss > 1e5)
    assert (found["step"], found["from_step"]) == (step, (step - 1) // 2 * 2)
    assert found["loss"] == pytest.approx(logged[step], rel=1e-6) and found["logged"]["agrees"]
    poisoned = {"file": str(tmp_path / "part-0.jsonl"), "line": BAD // 4 + 1} if stream else BAD
    has_it = [poisoned in batch["examples"] for batch in found["batches"]]
    assert has_it == [batch["loss"] > 1e5 for batch in found["batches"]] and sum(has_it) == 1
    assert has_it[found["worst_batch"]] and found["non_finite_module"] is None
    (line,) = (line for line in reports(out) if line["step"] == step)
    assert found["gradient_norm"] == pytest.approx(line["train/gradient_norm"], rel=1e-4)
    assert list(found["gradient_norms"].values()) == sorted(found["gradient_norms"].values(), reverse=True)
    assert contents(out) == before

    assert "spiked" not in train(*to_skip, ranks=ranks).output
    assert step not in losses(out) and max(losses(out).values()) < 20 < logged[max(logged)]


@pytest.mark.parametrize(
    ("ranks", "words"),
    [
        (
            1,
            [
                "--job.decays",
                "true",
                "--optim.schedule",
                "cosine",
                "--optim.floor",
                0.1,
                "--skip_steps",
                "2:3",
            ],
        ),
        (1, ["--precision", "fp16", "--optim.clip", 0.1, "--job.sgd", "false", "--average.decay", 0.9]),
        (2, ["--batch.per_step", "3,4:5"]),
        (2, ["--parallel", "fsdp", "--checkpoint.sharded", "true", "--batch.per_step", 2]),
    ],
)
def test_a_replay_from_the_initial_weights_of_a_run_that_was_made_longer(tmp_path, ranks, words):
    train(JOB, "--out", tmp_path, "--steps", 9, *words, ranks=ranks)
    train(JOB, "--out", tmp_path, "--steps", 12, ranks=ranks)
    (tmp_path / "halved").unlink(missing_ok=True)
    before = contents(tmp_path)
    for step in 8, 12:
        assert replay(tmp_path, step)["loss"] == pytest.approx(losses(tmp_path)[step], rel=1e-5)
    assert contents(tmp_path) == before


def test_a_batchs_loss_and_gradient_are_those_of_plain_pytorch(tmp_path):
    job = "tests.jobs.regression:job"
    train(job, "--out", tmp_path, "--steps", 3, "--batch.per_step", 2, "--checkpoint.every", 2)
    found = replay(tmp_path, 3, "--save_batches", tmp_path / "batches", job=job)

    model, totals = Net(8), []
    model.load_state_dict(weights(tmp_path, "step-00000002"))
    for described in found["batches"]:
        batch = torch.load(described["saved_as"])
        result = loss(model, batch)
        gradients = torch.autograd.grad(
            result.total / result.count, [*model.blocks.parameters(), *model.head.parameters()]
        )
        assert described["examples"] == batch["id"].tolist()
        assert described["loss"] == pytest.approx((result.total / result.count).item())
        assert described["gradient_norm"] == pytest.approx(torch.nn.utils.get_total_norm(gradients).item())
        totals.append(loss(model, batch))
    (sum(one.total for one in totals) / sum(one.count for one in totals)).backward()
    norms = {name: one.grad.norm().item() for name, one in model.named_parameters() if one.grad is not None}
    assert found["gradient_norms"] == pytest.approx(norms, rel=1e-5)


def test_the_first_module_that_is_not_finite_is_named(tmp_path):
    output = train(JOB, "--out", tmp_path, "--job.bad", BAD, "--job.kind", "inf").output
    found = json.loads(stoker(*advised(output)[0]).stdout)
    assert f"the gradients were not finite at step {found['step']}" in output
    assert (found["loss"], found["non_finite_module"], found["logged"]["agrees"]) == (None, "0", True)
    for batch in found["batches"]:
        is_bad = BAD in batch["examples"]
        assert (batch["is_finite"], batch["non_finite_module"]) == ((False, "0") if is_bad else (True, None))
    train(*advised(output)[1])
    assert None not in losses(tmp_path.with_name(tmp_path.name + "-2")).values()


def test_a_step_that_raised_shows_its_batch_and_can_be_skipped(tmp_path):
    words = [JOB, "--out", tmp_path, "--job.bad", BAD, "--job.kind", "raises"]
    to_replay, to_skip = advised(train(*words, check=False).output)
    result = stoker(*to_replay, check=False)
    found = json.loads(result.stdout)
    assert result.code == 1 and "IndexError: no such class" in found["error"]
    assert BAD in found["batches"][found["worst_batch"]]["examples"]
    assert "finished at step 20" in train(*to_skip).output


@pytest.mark.parametrize("lanes", ["false", "true"])
def test_a_jobs_own_step_is_replayed(tmp_path, lanes):
    job = "tests.jobs.poisoned:with_teacher"
    train(job, "--out", tmp_path, "--job.bad", BAD, "--job.lanes", lanes, "--steps", 20, ranks=2)
    step = max(losses(tmp_path), key=losses(tmp_path).get)
    found = replay(tmp_path, step, job=job)
    assert found["loss"] == pytest.approx(losses(tmp_path)[step], rel=1e-5)
    assert len(found["batches"]) == 3 and BAD in found["batches"][found["worst_batch"]]["examples"]


def test_the_debugger_stops_before_the_named_micro_batch(tmp_path):
    train(JOB, "--out", tmp_path, "--steps", 2)
    examples = replay(tmp_path, 2)["batches"][1]["examples"]
    words = ["replay", tmp_path, "--step", 2, "--job", JOB, "--debug", 1]
    output = Started("launch.cli:main", words, stdin="p 'ids', batch['id'].tolist()\nc\n").finish(True).output
    assert output.count("'ids'") == 1 and f"('ids', {examples})" in output


def with_a_bad_device():
    """With BAD_DEVICE, the third backward pass gives a wrong gradient, as after a flip in an exponent."""

    def setup(run):
        for parameter in run.model.parameters() if "BAD_DEVICE" in os.environ else ():
            parameter.register_hook(lambda grad: grad * (64 if run.step == 2 else 1))

    return replace(poisoned.job(), setup=setup, data_options=None)


def test_a_gradient_that_was_not_the_runs_points_to_the_hardware(tmp_path):
    train(job := f"{__name__}:with_a_bad_device", "--out", tmp_path, "--steps", 4, env={"BAD_DEVICE": 1})
    assert replay(tmp_path, 2, job=job)["logged"]["gradient_agrees"]
    result = replay(tmp_path, 3, job=job, check=False)
    assert re.search(r"the gradient of step 3 was not the run's.*bad hardware", result.output)
    logged = json.loads(result.stdout)["logged"]
    assert logged["agrees"] and not logged["gradient_agrees"]


def test_options_that_changed_at_a_restart_count_and_a_replay_that_strays_says_so(tmp_path):
    words = [JOB, "--out", tmp_path, "--job.sgd", "false", "--report.every", 2]
    train(*words, "--steps", 4)
    train(*words, "--steps", 10, "--optim.lr", 0.1)
    found = replay(tmp_path, 9)
    assert found["logged"] == {
        "step": 9,
        "loss": pytest.approx(found["loss"]),
        "replayed": found["logged"]["loss"],
        "agrees": True,
        "gradient_norm": pytest.approx(found["gradient_norm"]),
        "replayed_gradient_norm": found["logged"]["gradient_norm"],
        "gradient_agrees": True,
    }
    strayed = stoker("replay", tmp_path, "--step", 9, "--job", JOB, "--optim.lr", 1e-5)
    assert re.findall(r"the run had a loss of .* at step (\d+)", strayed.output) == ["6", "9"]
    assert not json.loads(strayed.stdout)["logged"]["agrees"]


@pytest.mark.parametrize("option", ["--init", "--resume"])
def test_a_step_before_the_first_checkpoint_starts_from_the_runs_source(tmp_path, option):
    train(JOB, "--out", tmp_path / "a", "--steps", 2)
    train(JOB, "--out", tmp_path / "b", option, tmp_path / "a", "--steps", 5)
    assert replay(tmp_path / "b", 4)["loss"] == losses(tmp_path / "b")[4]
    shutil.copytree(tmp_path / "a", tmp_path / "moved")
    train(JOB, "--out", tmp_path / "a", "--steps", 3)
    assert f"name that checkpoint with {option}" in replay(tmp_path / "b", 4, check=False).output
    for moved in tmp_path / "moved", (tmp_path / "moved").as_uri():
        assert replay(tmp_path / "b", 4, option, moved)["loss"] == losses(tmp_path / "b")[4]


def test_the_best_checkpoint_that_came_from_another_run_is_not_taken_for_this_ones_past(tmp_path):
    job, words = "tests.jobs.scripted:job", ["--job.scores", "3 1 2", "--checkpoint.every", 1]
    train(job, "--out", tmp_path / "a", *words, "--steps", 4)
    train(job, "--out", tmp_path / "b", "--resume", tmp_path / "a", "--steps", 8, "--checkpoint.keep", 1)
    assert (tmp_path / "b/checkpoints/step-00000002").exists()
    assert replay(tmp_path / "b", 6, job=job)["from_step"] == 4
    shutil.rmtree(tmp_path / "b/checkpoints/step-00000008")
    assert replay(tmp_path / "b", 6, job=job)["from_step"] == 4


def test_a_model_with_activation_checkpointing_is_replayed(tmp_path):
    (tmp_path / "text.txt").write_text("to be or not to be " * 500)
    words = ["--job.text", tmp_path / "text.txt", "--job.recompute", "true", "--job.dropout", 0.1]
    train("lm", "--out", tmp_path / "run", *words, "--steps", 2, "--report.every", 1)
    assert replay(tmp_path / "run", 2, job="lm")["loss"] == losses(tmp_path / "run")[2]


def test_each_optimizer_is_shown_and_checked(tmp_path):
    job = "examples.gan:job"
    train(job, "--out", tmp_path, "--steps", 3, "--report.every", 1)
    found = replay(tmp_path, 3, job=job)
    (logged,) = (line for line in reports(tmp_path) if line["step"] == 3 and "train/loss" in line)
    assert found["logged"]["agrees"] and len(found["metrics"]) > 0
    assert {f"train/{key}": value for key, value in found["metrics"].items()}.items() <= logged.items()


def test_the_advice_keeps_what_variables_and_a_file_gave(tmp_path):
    train(JOB, "--out", tmp_path / "first", "--steps", 1)
    for name, every in ("again", 0), ("back", 2):
        (config := tmp_path / f"{name}.yaml").write_text(
            f"init: {tmp_path}/first\nmirror: {tmp_path}/{name}-mirror"
        )
        words = [
            JOB,
            "--config",
            config,
            "--job.bad",
            BAD,
            "--checkpoint.every",
            every,
            "--out",
            tmp_path / name,
        ]
        to_skip = advised(train(*words, env={"STOKER_OPTIM__WARMUP": 2}).output)[1]
        output = train(*to_skip).output
        assert "--optim.warmup" in to_skip and "step 20 is in the mirror" in output and "spiked" not in output


def diverges_late(lr):
    def setup(run):
        run.model.register_forward_hook(lambda _, __, output: output * (math.inf if run.step >= 2 else 1))

    return {"setup": setup, "lockstep": True}


def test_a_run_that_ends_diverged_fails_and_a_lockstep_run_is_not_replayed_on_one_process(tmp_path):
    error = editable.refusal(diverges_late, tmp_path, "--steps", 12, ranks=2)
    assert "no gradient has been finite since step 3" in error and "stoker replay" not in error
    result = replay(tmp_path, 3, job=editable.JOB, check=False, env={"EDIT": f"{__name__}:diverges_late"})
    assert result.code == 1 and "one process cannot replay it" in result.output


def test_bad_requests_are_refused(tmp_path):
    train(JOB, "--out", tmp_path / "a", "--steps", 2)
    train(JOB, "--out", tmp_path / "b")
    for out, step, words, message in [
        ("a", 3, [], "the run has no step 3: it ends at step 2"),
        ("b", 22, [], "its last epoch ends at step 20"),
        ("a", 0, [], "--step must be at least 1"),
        ("a", 1, ["--steps", 5], "--steps would have no effect on a replay"),
        ("a", 1, ["--debug", 3], "step 1 has no such"),
        ("a/checkpoints/latest", 2, [], "has already taken step 2"),
        (".", 1, [], "holds no run"),
    ]:
        result = replay(tmp_path / out, step, *words, check=False)
        assert result.code == 1 and message in result.output and "Traceback" not in result.output
