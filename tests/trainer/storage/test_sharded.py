"""`--checkpoint.sharded`: each rank writes its own rows, and any ranks can read them."""

import json
import os
import resource
import shutil
import time
from pathlib import Path

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file
from torch import nn

from tests import harness
from tests.faults.injector import FaultInjector, kill, saved_step
from tests.harness import same_weights, stoker, weights
from tests.jobs import editable
from tests.jobs.layered import Net, loss
from trainer import Hook
from trainer.main import main
from trainer.storage import checkpoint_writer

JOB = "tests.jobs.layered:job"
FIXTURE = Path(__file__).parent / "format-2"
SHARDED, FSDP = ["--checkpoint.sharded", "true"], ["--parallel", "fsdp"]


def train(out, *words, **how):
    return harness.train(JOB, "--out", out, *words, **how)


def assembled(out, part="model", which="latest"):
    """A part's tensors, read with safetensors alone, as docs/reference/formats.md says."""
    folder = out / "checkpoints" / which
    frozen = json.loads((folder / "manifest.json").read_text()).get("frozen", []) if part == "model" else []
    rows = {}
    for path in *(folder.parent / f"frozen/{one}.safetensors" for one in frozen), *folder.glob(f"{part}-*"):
        with safe_open(path, "pt") as file:
            for name, entry in json.loads(file.metadata()["index"]).items():
                rows.setdefault(name, []).append((entry["first_row"], file.get_tensor(entry["key"])))
    return {
        name: torch.cat([rows for _, rows in sorted(pieces, key=lambda piece: piece[0])])
        for name, pieces in rows.items()
    }


def assert_close(first, second):
    """But for `seen`, which counts one rank's micro-batches."""
    torch.testing.assert_close(first | {"seen": 0}, second | {"seen": 0}, rtol=0, atol=1e-5)


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """Eight steps with whole checkpoints, and the first four with sharded ones."""
    folder = tmp_path_factory.mktemp("runs")
    train(folder / "whole", *FSDP, "--steps", 8, "--checkpoint.keep", 9, ranks=4)
    train(folder / "sharded", *FSDP, *SHARDED, "--steps", 4, ranks=4)
    return folder


@pytest.fixture
def sharded(runs, tmp_path):
    return shutil.copytree(runs / "sharded", tmp_path / "run", symlinks=True)


def test_it_resumes_on_4_ranks_bit_for_bit(runs, sharded):
    assert same_weights(assembled(sharded), weights(runs / "whole", "step-00000004"))
    assert "resuming at step 4" in train(sharded, "--steps", 8, ranks=4).output
    assert same_weights(assembled(sharded), weights(runs / "whole"))
    assert sorted(path.name for path in (sharded / "checkpoints/latest").iterdir()) == [
        "manifest.json",
        *(f"{part}-0000{rank}-of-00004.safetensors" for part in ("model", "optimizers") for rank in range(4)),
        "state.bin",
        "state.msgpack",
    ]


@pytest.mark.parametrize(("ranks", "parallel"), [(2, "fsdp"), (3, "ddp"), (1, "exact")])
def test_it_resumes_on_other_ranks_and_in_other_modes(runs, sharded, ranks, parallel):
    train(sharded, "--steps", 8, "--parallel", parallel, ranks=ranks)
    assert_close(assembled(sharded), weights(runs / "whole"))


def test_it_resumes_in_another_folder_with_whole_checkpoints(runs, tmp_path):
    train(tmp_path, "--resume", runs / "sharded", "--steps", 8, "--checkpoint.sharded", "false", ranks=4)
    assert same_weights(tmp_path, runs / "whole")
    assert not list(tmp_path.glob("checkpoints/latest/*-of-*"))


def test_evaluate_predict_export_and_init_read_it(runs, sharded, tmp_path):
    stoker("export", sharded)
    exported = load_file(sharded / "export.safetensors")
    assert same_weights(exported, weights(runs / "whole", "step-00000004"))
    (model := Net().eval()).load_state_dict(exported)
    ids = torch.arange(11)
    result = json.loads(stoker("evaluate", sharded, "--job", JOB, ranks=2).stdout)
    assert result["valid/loss"] == pytest.approx(loss(model, ids).total.item() / 11)
    answers = stoker("predict", sharded, "--job", JOB, stdin="\n".join(map(str, range(11)))).stdout
    assert [*map(int, answers.split())] == model(ids).argmax(1).tolist()
    train(tmp_path / "new", "--init", sharded, *FSDP, "--steps", 1, "--optim.lr", 1e-12, ranks=2)
    assert_close(weights(tmp_path / "new"), exported)


def test_a_lost_or_changed_shard_is_named_and_the_checkpoint_before_is_used(sharded):
    shard = sharded / "checkpoints/step-00000004/optimizers-00003-of-00004.safetensors"
    shard.write_bytes(shard.read_bytes()[:-1] + b"?")
    output = train(sharded, "--steps", 3, "--parallel", "ddp").output
    assert f"{shard.name} does not match its checksum" in output and "resuming at step 2" in output


@pytest.mark.parametrize("rank", [0, 1])
def test_after_a_kill_while_a_rank_saves_the_survivor_writes_a_whole_checkpoint(tmp_path, rank):
    faults, words = FaultInjector(tmp_path), [*SHARDED, "--steps", 12, "--loaders.local", 0]
    try:
        faults.arm(*(points := [f"save-10-rank-{rank}", "step-11-rank-0"]))
        run = faults.start(*words, ranks=2)
        saving, _ = map(faults.held, points)
        kill(saving)
        assert run.finish().code and saved_step(faults.out) == 11
        assert not (faults.out / "checkpoints/step-00000010").exists()
        faults.release(points[1])
        assert "resuming at step 11" in faults.train(*words, ranks=2).output
        assert not [*faults.out.glob("checkpoints/.*")]
        faults.train("--out", calm := tmp_path / "calm", "--steps", 12, "--loaders.local", 0, ranks=2)
    finally:
        faults.close()
    average = load_file(calm / "checkpoints/latest/average.safetensors")
    assert same_weights(assembled(faults.out, "average"), average)


def hook_that_fails_on_one_rank(lr):
    def hook(run):
        if torch.distributed.get_rank():  # whose disk is slower than rank 0 would wait for a dead rank
            write = checkpoint_writer.write_files
            checkpoint_writer.write_files = lambda *given: time.sleep(4) or write(*given)
        assert not torch.distributed.get_rank(), "a torn page"

    return {"hooks": {"sample": Hook(hook, every=3)}}


def test_an_error_in_a_hook_loses_no_step(tmp_path):
    result = editable.train(
        hook_that_fails_on_one_rank, tmp_path, *SHARDED, "--steps", 8, ranks=2, check=False
    )
    assert "a torn page" in result.output and editable.saved_steps(tmp_path) == [3]
    assert assembled(tmp_path)["weight"].shape == (4, 4)


def state_that_cannot_be_saved(lr):
    def step(run):
        run.state["late"] = object() if run.step > 3 else None
        run.update(run.optimizer, editable.squares, run.batches())

    return {"step": step, "hooks": {"nothing": Hook(lambda run: None, every=3)}}


def test_state_that_cannot_be_saved_spares_the_copy_that_is_held(tmp_path):
    editable.refusal(state_that_cannot_be_saved, tmp_path, *SHARDED, "--steps", 8, ranks=2)
    assert editable.saved_steps(tmp_path) == [3]


class Whitening(torch.optim.Optimizer):
    """Under fsdp, its product of matrices is a partial sum on each rank."""

    @torch.no_grad()
    def step(self):
        for one in self.param_groups[0]["params"]:
            change = one.grad @ (one.grad.T @ one.grad) if one.ndim == 2 else one.grad
            state = self.state[one]
            state["momentum"] = change + 0.9 * state["momentum"] if state else change
            one.sub_(state["momentum"], alpha=0.001)


def whitened(lr):
    return {
        "model": lambda: nn.Sequential(nn.Linear(4, 16), nn.Linear(16, 4)),
        "optimizer": lambda model: Whitening(model.parameters(), {"lr": lr}),
    }


def test_optimizer_state_that_is_not_sharded_by_rows_resumes_exactly(tmp_path):
    for name, steps in ("whole", 8), ("parts", 4), ("parts", 8):
        editable.train(whitened, tmp_path / name, *SHARDED, *FSDP, "--steps", steps, ranks=2)
    assert same_weights(assembled(tmp_path / "parts"), assembled(tmp_path / "whole"))
    editable.train(whitened, tmp_path / "one", "--steps", 8, "--batch.per_step", 2)
    torch.testing.assert_close(assembled(tmp_path / "parts"), weights(tmp_path / "one"))


def one_rank_runs_out_of_space(lr):
    def step(run):
        if run.step == 3 and torch.distributed.get_rank():
            resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, 50_000))
        run.update(run.optimizer, editable.squares, run.batches())

    return {"model": lambda: nn.Sequential(nn.Linear(4, 9000), nn.Linear(9000, 4)), "step": step}


def test_a_rank_that_cannot_write_ends_the_run_and_nothing_is_committed(tmp_path):
    words = [*SHARDED, "--steps", 4, "--checkpoint.every", 1]
    result = editable.train(one_rank_runs_out_of_space, tmp_path, *words, ranks=2, check=False)
    assert result.code == 1 and "File too large" in result.output and "finished" not in result.output
    assert max(editable.saved_steps(tmp_path)) in (2, 3)


def train_in_a_folder_of_its_own(words):
    os.makedirs(f"host-{os.environ['RANK']}/run/checkpoints")
    os.chdir(f"host-{os.environ['RANK']}")
    return main(words)


def test_without_a_shared_folder_it_is_refused_at_the_start(tmp_path):
    entry, env = f"{__name__}:train_in_a_folder_of_its_own", {"PYTHONPATH": harness.ROOT}
    words = [JOB, "--out", "run", "--steps", 2, *SHARDED]
    result = harness.Started(entry, words, ranks=2, cwd=tmp_path, env=env).finish()
    assert result.code == 1 and result.output.count("error:") == 1, result.output
    assert "needs a folder that all ranks share" in result.output and "rank 1 cannot write" in result.output


@pytest.mark.parametrize("name", ["sharded", "frozen"])
def test_format_2_opens_and_goes_on_as_it_did(tmp_path, name):
    """`format-2` must never be regenerated. `sharded` is from 4 ranks under fsdp; both have frozen files."""
    run = shutil.copytree(FIXTURE / name, tmp_path / "run")
    stoker("export", run, tmp_path / "before", "--raw")
    assert same_weights(load_file(tmp_path / "before"), load_file(FIXTURE / f"{name}-at-step-2.safetensors"))
    assert "resuming at step 2" in train(run, "--steps", 6, "--parallel", "ddp").output
    stoker("export", run / "checkpoints/latest", tmp_path / "after")
    assert_close(load_file(tmp_path / "after"), load_file(FIXTURE / "average-at-step-6.safetensors"))
