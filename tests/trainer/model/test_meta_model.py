"""`MetaModel`: a model that is made without memory, and filled shard by shard."""

from functools import partial

import pytest
import torch
from torch import nn

from loader_workers import StokerError
from tests.harness import same_weights, weights
from tests.jobs import editable, layered
from trainer import MetaModel
from trainer.recipes.lm.model import GPT

STILL = ["--steps", 1, "--job.lr", 0]


def whole(lr):
    def optimizer(model):
        return torch.optim.SGD(model.parameters(), lr)

    fields = {"train": lambda: torch.arange(11), "loss": layered.loss, "optimizer": optimizer}
    return {**fields, "model": lambda: MetaModel(layered.Net, layered.drawn)()}


def meta(lr):
    return {**whole(lr), "model": MetaModel(layered.Net, layered.drawn)}


def unfilled(lr):
    return {**whole(lr), "model": MetaModel(layered.Net, lambda model: ())}


def test_fresh_weights_depend_on_neither_the_ranks_nor_the_mode(tmp_path):
    editable.train(whole, tmp_path / "whole", *STILL)
    for ranks, parallel in (1, "ddp"), (3, "fsdp"):
        editable.train(meta, tmp_path / parallel, *STILL, "--parallel", parallel, ranks=ranks)
        first, second = ({**weights(tmp_path / run), "seen": torch.ones(1)} for run in ("whole", parallel))
        assert same_weights(first, second)


def test_its_weights_are_asked_for_only_without_a_checkpoint(tmp_path):
    assert "gave no value for tokens.weight, nor for 10 more" in editable.refusal(unfilled, tmp_path, *STILL)
    assert editable.resumes_exactly(meta, tmp_path, then=unfilled)


def test_lm_starts_from_the_weights_that_its_constructor_draws():
    def make():
        return GPT(vocabulary=19, context=7, layers=2, width=8, heads=2)

    made = []
    for factory in make, MetaModel(make, GPT.initial_weights):
        torch.manual_seed(3)
        made.append(factory().state_dict())
    assert same_weights(*made)


def test_making_it_takes_no_memory_for_parameters_and_keeps_ties_flags_and_buffers():
    meta_model = MetaModel(layered.Net, layered.drawn)
    assert all(one.is_meta for one in meta_model.make_empty(None).parameters())
    model, plain = meta_model(), layered.Net()
    assert model.head.weight is model.tokens.weight and torch.equal(model.scale, plain.scale)
    for ours, theirs in zip(model.parameters(), plain.parameters(), strict=True):
        assert (ours.dtype, ours.requires_grad, ours.device) == (
            theirs.dtype,
            theirs.requires_grad,
            theirs.device,
        )


@pytest.mark.parametrize(
    ("given", "error"),
    [
        (lambda model: None, "must yield"),
        (lambda model: [("weight", torch.ones(2, 3))], "no value for bias$"),
        (lambda model: [("scale", torch.ones(2))], "named scale, which the model does not have"),
        (lambda model: [("weight", torch.ones(3))], r"weight has the shape \(3,\); .* of \(2, 3\)"),
        (lambda model: [("bias", torch.ones(2, device="meta"))], "bias is on the meta device"),
        (lambda model: model.named_parameters(), "the model's own"),
        (lambda model: model.state_dict().items(), "the model's own"),
        (lambda model: [("bias", 0.5 * model.bias)], "the model's own"),
    ],
)
def test_weights_that_would_leave_memory_as_it_was_are_refused(given, error):
    with pytest.raises(StokerError, match=error):
        MetaModel(lambda: nn.Linear(3, 2), given)()


def test_a_buffer_that_no_checkpoint_holds_must_come_from_the_constructor():
    def scaled(device):
        model = nn.Module()
        model.register_buffer("scale", torch.ones(2, device=device), persistent=False)
        return model

    assert MetaModel(lambda: scaled("cpu"), lambda _: [("scale", torch.ones(2))])().scale.tolist() == [1, 1]
    for device in "cpu", "meta":
        with pytest.raises(StokerError, match=r"buffer scale.*no checkpoint holds it"):
            MetaModel(partial(scaled, device), lambda _: [("scale", torch.zeros(2))])()


@pytest.mark.filterwarnings("ignore:.*weight_norm.*is deprecated")
def test_a_constructor_may_compute_with_its_parameters():
    def make():
        return nn.utils.weight_norm(nn.Linear(3, 2))

    plain, x = make(), torch.ones(3)
    assert torch.equal(MetaModel(make, lambda _: plain.state_dict().items())()(x), plain(x))


def test_a_recurrent_layer_works_and_keeps_its_gradient_hooks():
    seen = []

    def make():
        model = nn.LSTM(3, 2)
        model.weight_ih_l0.register_hook(lambda gradient: 2 * gradient)
        model.bias_ih_l0.register_post_accumulate_grad_hook(seen.append)
        return model

    plain = make()
    model = MetaModel(make, lambda _: plain.state_dict().items())()
    for one in plain, model:
        one(torch.ones(4, 3))[0].sum().backward()
    assert torch.equal(model.weight_ih_l0.grad, plain.weight_ih_l0.grad) and len(seen) == 2
