"""`--cuda_graphs`, on a GPU and on simulated graphs. The oracles are the same runs without replays."""

import math
import os

import pytest
import torch

from benchmarks.gpu_check import shared_gpu
from loader_workers import StokerError
from tests.harness import Started, reports, same_weights, train, weights
from tests.trainer.graphs import simulated
from trainer import main
from trainer.graphs import graph, micro_batches
from trainer.graphs.graph import refuse_cudnn_dropout

JOBS = "tests.trainer.graphs.jobs"
EVERYTHING = ["--optim.clip", 0.5, "--average.decay", 0.9, "--batch.per_step", 3]
SCHEDULE = ["--optim.schedule", "cosine", "--optim.warmup", 5]


def rank(words):
    micro_batches.CHECK_EVERY = 15
    if "NO_REPLAYS" in os.environ:
        graph.WARM_UP_RUNS = math.inf
    if "cuda" in words:
        return shared_gpu.main(words)
    simulated.install()
    return main.main([*words, "--loaders.local", "0"])


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def run(request, tmp_path):
    def run(name, *words, job="job", steps=40, graphs=True, replays=True, ranks=1, check=True):
        out, calls = tmp_path / name, tmp_path / f"{name}.calls"
        words = [f"{JOBS}:{job}", "--out", out, "--steps", steps, "--deterministic", *words]
        words += ["--device", request.param, "--cuda_graphs", graphs]
        env = {"CALLS": calls} | ({} if replays else {"NO_REPLAYS": 1})
        result = Started(f"{__name__}:rank", words, env=env, ranks=ranks).finish(check)
        result.out, result.calls = out, calls.exists() and calls.stat().st_size
        return result

    run.device = request.param
    return run


def history(result):
    names = ("loss", "close", "gradient_norm", "skipped_steps", "lr")
    return [
        math.inf if value is None else value
        for report in reports(result.out)
        for key, value in report.items()
        if key.partition("/")[2] in names
    ]


def assert_replays_change_no_bit(run, *words, **how):
    replayed, eager = run("replayed", *words, **how), run("eager", *words, replays=False, **how)
    assert "replaying CUDA graphs" in replayed.output and "replaying" not in eager.output
    assert same_weights(replayed.out, eager.out) and history(replayed) == history(eager)
    return replayed, eager


@pytest.mark.parametrize(
    ("ranks", "words"),
    [
        (1, SCHEDULE),
        (1, [*SCHEDULE, "--job.optimizer", "sgd"]),
        (1, ["--job.one_cycle", True]),  # it changes the betas at every step
        (1, ["--job.optimizer", "rmsprop"]),
        (1, [*SCHEDULE, "--job.optimizer", "adam+sgd"]),
        (1, ["--job.optimizer", "adam+rmsprop"]),
        (2, SCHEDULE),
        (2, ["--parallel", "exact"]),
    ],
)
def test_replays_give_the_bits_of_eager_steps_and_the_weights_of_a_run_without_the_flag(run, ranks, words):
    replayed, eager = assert_replays_change_no_bit(run, *EVERYTHING, *words, steps=60, ranks=ranks)
    assert replayed.calls < 0.6 * eager.calls
    plain = run("plain", *EVERYTHING, *words, steps=60, ranks=ranks, graphs=False)
    torch.testing.assert_close(weights(replayed.out), weights(plain.out), rtol=0, atol=1e-4)
    assert history(replayed) == pytest.approx(history(plain), rel=1e-3)
    assert [one for one in reports(plain.out) if "train/loss" in one][-1]["train/skipped_steps"] > 2


@pytest.mark.parametrize("trait", ["unsaved_buffer", "stash", "cache", "hook", "checkpoint", "ragged"])
def test_habits_that_a_graph_can_follow(run, trait):
    if (trait, run.device) == ("checkpoint", "cpu"):
        pytest.skip("the simulation cannot rewind a generator within a graph")
    assert_replays_change_no_bit(run, "--job.trait", trait, "--batch.per_step", 3)


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_a_resumed_run_ends_with_the_same_bits(run, precision):
    words = [*EVERYTHING, *SCHEDULE, "--precision", precision, "--checkpoint.milestone", 21]
    whole = run("whole", *words)
    resumed = run("resumed", *words, "--resume", whole.out / "checkpoints/step-00000021")
    assert "replaying CUDA graphs" in resumed.output and same_weights(whole.out, resumed.out)
    assert history(resumed)[-6:] == history(whole)[-6:]


def test_a_compiled_loss_is_captured(run):
    if run.device == "cpu":
        pytest.skip("the simulation does not see compiled kernels")
    assert_replays_change_no_bit(run, "--compile", "--precision", "bf16", job="compilable")


def test_a_warning_says_why_batches_share_no_graph(run):
    output = run("ragged", "--job.trait", "ragged", "--batch.per_step", 6).output
    assert "gains little" in output and "one has a torch.float32 tensor of shape (" in output


@pytest.mark.parametrize(
    ("trait", "named"),
    [
        ("item", "(`total = total / errors.abs().max().item()`): it waits for the GPU"),
        ("random", "draws from `random`"),
        ("numpy", "draws from `numpy.random`"),
        ("step", "uses `run.step`"),
        ("log", "uses `run.log`"),
        ("counter", "changes model.calls"),
        ("class", "changes model.__class__.passes"),
        ("carried", "changes model.hidden"),
        ("new_buffer", "changes model.mean"),
        ("closure", "changes the loss's seen['calls']"),
        ("global", "changes the loss's CALLS"),
        ("rate", "does not do what its graph does: its total differs"),
    ],
)
def test_a_loss_that_a_graph_would_freeze_is_refused_by_name_before_any_step_is_wrong(run, trait, named):
    words = ["--job.trait", trait, *SCHEDULE]
    refused = run("refused", *words, check=False)
    assert refused.code == 1 and named in refused.output and "Traceback" not in refused.output
    assert "may be wrong" not in refused.output and "Stopped at step" in refused.output
    assert "resuming at step" in run("refused", *words, graphs=False).output


def test_a_later_change_is_found_and_the_doubtful_steps_are_named(run):
    words = ["--job.trait", "late_rate", "--optim.warmup", 50, "--batch.per_step", 3]
    refused = run("late", *words, steps=60, check=False)
    assert refused.code == 1 and "may be wrong, so --resume from before them" in refused.output


@pytest.mark.parametrize("words", [["--job.validates", False], []], ids=["the-end", "validation"])
def test_a_change_after_the_last_comparison_is_found_before_the_graphs_are_dropped(run, words):
    refused = run(
        "late",
        "--job.trait",
        "step_10",
        "--batch.per_step",
        3,
        "--optim.warmup",
        50,
        *words,
        steps=14,
        check=False,
    )
    assert (
        refused.code == 1
        and "at step 14 the loss does not do" in refused.output
        and "may be wrong" in refused.output
    )


def test_dropout_within_an_rnn_is_refused():
    refuse_cudnn_dropout(torch.nn.Sequential(torch.nn.LSTM(2, 2, 2), torch.nn.Dropout(0.1)))
    with pytest.raises(StokerError, match=r"the dropout within cuDNN's GRU \(0\)"):
        refuse_cudnn_dropout(torch.nn.Sequential(torch.nn.GRU(2, 2, 2, dropout=0.1)))


def test_an_optimizer_that_moves_parameters_is_refused(run):
    refused = run("moved", "--job.optimizer", "rebinding", check=False)
    assert refused.code == 1 and "assigns to their `.data`" in refused.output


@pytest.mark.parametrize(
    ("words", "named"),
    [
        ([f"{JOBS}:job"], "--cuda_graphs true needs a GPU"),
        ([f"{JOBS}:own_step"], "a job with a step of its own"),
        ([f"{JOBS}:job", "--parallel", "fsdp"], "--cuda_graphs does not support --parallel fsdp"),
    ],
)
def test_what_cannot_be_captured_is_refused_at_the_start(tmp_path, words, named):
    result = train(*words, "--out", tmp_path, "--device", "cpu", "--cuda_graphs", check=False)
    assert result.code == 1 and named in result.output
