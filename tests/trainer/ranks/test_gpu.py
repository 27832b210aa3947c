"""The CUDA paths. One GPU is enough: one rank on NCCL, or several that share it on gloo."""

import gc
import json

import pytest
import torch

from loader_workers.client.slots import Slots
from tests.harness import reports, same_weights, stoker, torchrun, train, weights
from tests.trainer.parallel.test_gradients import JOB, STEPS, assert_matches, plain_pytorch
from tests.trainer.parallel.test_reducers import by_hand
from trainer import Job, Loss

pytestmark = pytest.mark.gpu
HERE, NOISY = "tests.trainer.ranks.test_gpu", "tests.jobs.noisy:job"
PLAIN = [JOB, "--steps", STEPS, "--batch.per_step", 5, "--job.sgd", True, "--device", "cuda"]


@pytest.mark.parametrize(
    ("ranks", "options"),
    [
        (1, []),
        (1, ["--compile"]),
        (1, ["--parallel", "fsdp"]),
        (3, ["--backend", "gloo"]),
        (2, []),
        (2, ["--parallel", "exact"]),
        (2, ["--parallel", "fsdp"]),
    ],
)
def test_weights_match_plain_pytorch(tmp_path, ranks, options):
    if "gloo" not in options and ranks > torch.cuda.device_count():
        pytest.skip(f"needs {ranks} GPUs")
    train(*PLAIN, "--out", tmp_path, *options, ranks=ranks)
    assert_matches(tmp_path, plain_pytorch(lambda step: 5, sgd=True))


@pytest.mark.parametrize("ranks", [1, 3])
def test_shared_sparse_missing_and_poisoned_gradients_give_the_right_weights(tmp_path, ranks):
    options = ["--device", "cuda", "--backend", "gloo", "--job.bucket_bytes", 1]
    train("tests.trainer.parallel.test_reducers:job", "--out", tmp_path, *options, ranks=ranks)
    torch.testing.assert_close(weights(tmp_path), by_hand(), rtol=0, atol=1e-5)


def test_fused_adamw_steps_sharded_parameters(tmp_path):
    train(*PLAIN, "--out", tmp_path, "--job.sgd", False, "--parallel", "fsdp")
    assert_matches(tmp_path, plain_pytorch(lambda step: 5, sgd=False))


@pytest.mark.parametrize("precision", ["tf32", "bf16", "fp16"])
def test_mixed_precision_stays_close(tmp_path, precision):
    train(*PLAIN, "--out", tmp_path, "--precision", precision, "--optim.clip", 0.2)
    reference = dict(plain_pytorch(lambda step: 5, True, clip=0.2)[0])
    torch.testing.assert_close(weights(tmp_path), reference, rtol=0, atol=1e-2)


def test_fp16_skips_an_overflow_and_resumes_bit_for_bit(tmp_path):
    options = [NOISY, "--device", "cuda", "--precision", "fp16", "--deterministic", "--optim.warmup", 9]
    for out, steps in ("whole", 8), ("parts", 4), ("parts", 8):
        train(*options, "--out", tmp_path / out, "--steps", steps, env={"POISON": "1,4"})
    assert same_weights(tmp_path / "whole", tmp_path / "parts")
    assert all(tensor.isfinite().all() for tensor in weights(tmp_path / "whole").values())
    assert reports(tmp_path / "whole")[0]["train/skipped_steps"] >= 2


def test_one_rank_under_torchrun_uses_nccl(tmp_path):
    assert "(nccl, ddp" in torchrun(*PLAIN, "--out", tmp_path, ranks=1).finish(check=True).output


def test_more_ranks_than_gpus_is_one_clear_error(tmp_path):
    result = train(*PLAIN, "--out", tmp_path, ranks=torch.cuda.device_count() + 1, check=False)
    assert result.code == 1 and result.output.count("NCCL needs one GPU for each") == 1


def busy(width: int = 1):
    """The GPU lags far behind the host, so a slot that was used again too early would show."""
    runs, pools = [], []

    def loss(model, batch):
        rows, number = batch
        step = runs[0].step
        if not pools:
            pools.extend(one for one in gc.get_objects() if type(one) is Slots)
        torch.cuda.set_sync_debug_mode("error" if 3 <= step < 39 else "default")
        torch.cuda._sleep(20_000_000)
        pinned = [slot for slots in pools for slot in slots._pinned]
        wrong = (rows != number[:, None]).sum()
        metrics = {"wrong": wrong, "pinned": (len(pinned), 1)}
        return Loss(model(number[:, None].float()).float().square().sum(), (number >= 0).sum(), metrics)

    class Rows:
        def __len__(self):
            return 400

        def __getitem__(self, i):
            return torch.full((width,), i, dtype=torch.int32), i

    return Job(model=lambda: torch.nn.BatchNorm1d(1), train=Rows, loss=loss, setup=runs.append)


@pytest.mark.parametrize("width", [100, 200_000])
def test_batches_arrive_whole_from_pinned_slots_and_no_ordinary_step_syncs(tmp_path, width):
    options = ["--steps", 40, "--batch.size", 4, "--queue.size", 2, "--optim.clip", 1, "--precision", "fp16"]
    options += ["--job.width", width, "--average.decay", 0.9]
    train(f"{HERE}:busy", "--out", tmp_path, "--device", "cuda", *options)
    (report,) = reports(tmp_path)
    assert (
        report["train/wrong"] == 0 and report["train/pinned"] >= 1 and report["time/forward_seconds"] > 0.001
    )


def test_a_step_is_skipped_profiled_and_replayed(tmp_path):
    job = "tests.jobs.poisoned:job"
    options = [job, "--device", "cuda", "--deterministic", "--job.bad", 100]
    train(*options, "--out", tmp_path / "four", "--steps", 4)
    train(*options, "--out", tmp_path / "eight", "--steps", 8, "--skip_steps", "5:8", "--profile", "2:3")
    assert same_weights(tmp_path / "four", tmp_path / "eight")
    assert '"kernel"' in next((tmp_path / "eight/profiles").iterdir()).read_text()

    assert "the loss spiked" in train(*options, "--out", tmp_path / "spike").output
    logged = max(reports(tmp_path / "spike"), key=lambda line: line["train/gradient_norm"])
    found = json.loads(stoker("replay", tmp_path / "spike", "--step", logged["step"], "--job", job).stdout)
    assert found["loss"] == pytest.approx(logged["train/loss"])
