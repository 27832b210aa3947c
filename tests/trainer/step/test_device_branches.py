"""A GPU keeps a step's numbers in tensors, and a CPU in floats. Both must give the same results."""

import math
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from loader_workers import InOrder
from tests.harness import Started, reports, train, weights
from trainer import Job, Loss, Stream, main
from trainer.step import update
from trainer.step.scaling import DeviceScaling, HostScaling

CPU = SimpleNamespace(torch=torch.device("cpu"), read_later=lambda values: values.tolist)


@given(
    norm=st.sampled_from([0.0, math.inf, math.nan]) | st.floats(2**-20, 2**20, width=32),
    count=st.integers(0, 5000),
    clip=st.sampled_from([None, 0.01, 1.0]),
    count_as=st.sampled_from([float, torch.tensor]),
)
def test_both_scale_a_gradient_as_clip_grad_norm_does(norm, count, clip, count_as):
    parameter = torch.nn.Parameter(torch.zeros(1))
    parameter.grad = torch.tensor([norm]) / count
    skipped = not parameter.grad.isfinite()
    torch.nn.utils.clip_grad_norm_(parameter, clip or math.inf)
    for scaling in HostScaling(clip), DeviceScaling(clip, CPU):
        factor, skip = scaling.factor_and_skip(torch.tensor(norm), count_as(count))
        outcome = scaling.outcome(skip, torch.tensor(norm), count_as(count), torch.tensor(3.0), count)()
        assert outcome.skipped == skip == skipped
        if not skipped:
            assert float(norm * factor) == pytest.approx(parameter.grad.item(), rel=1e-5)
            assert outcome[1:3] == pytest.approx((3 / count, norm / count))


def as_on_a_gpu(words):
    torch.Tensor.is_cpu = False
    update.scaling_for = lambda device, clip: DeviceScaling(clip, device)
    return main.main(words)


@pytest.mark.parametrize(("ranks", "parallel"), [(1, "ddp"), (2, "ddp"), (2, "exact")])
def test_a_run_with_skipped_steps_buffers_and_an_average_is_the_same(tmp_path, ranks, parallel):
    words = ["tests.jobs.noisy:job", "--steps", 8, "--batch.per_step", 4, "--optim.clip", 0.5]
    words += ["--optim.eps", 1e-3]  # or Adam would magnify the rounding in gradients that BatchNorm cancels
    words += ["--average.decay", 0.9, "--parallel", parallel, "--device", "cpu", "--loaders.local", 0]
    floats, tensors, how = (
        tmp_path / "floats",
        tmp_path / "tensors",
        {"env": {"POISON": "1,4"}, "ranks": ranks},
    )
    train(*words, "--out", floats, **how)
    Started(f"{__name__}:as_on_a_gpu", [*words, "--out", tensors], **how).finish(check=True)
    torch.testing.assert_close(weights(tensors), weights(floats), rtol=0, atol=1e-5)
    for name in "train/skipped_steps", "train/gradient_norm", "valid/loss":  # validation uses the average
        first, second = ([one[name] for one in reports(out) if name in one] for out in (floats, tensors))
        assert first and first == pytest.approx(second, rel=1e-4)


def growing():
    def model():
        layer = torch.nn.Linear(1, 1)
        layer.register_buffer("seen", torch.zeros(1))
        return layer

    def loss(model, batch):
        if batch[0] >= 4:
            model.seen = torch.cat([model.seen, batch.float()])
        return Loss(model.weight.sum(), 1)

    return Job(
        model=model, train=Stream(lambda: range(8), sampler=InOrder()), loss=loss, defaults={"batch.size": 2}
    )


def test_resizing_a_buffer_that_ranks_do_not_watch_is_refused(tmp_path):
    result = train(f"{__name__}:growing", "--out", tmp_path, "--device", "cpu", ranks=2, check=False)
    assert result.code == 1 and "a module of your own class" in result.output
