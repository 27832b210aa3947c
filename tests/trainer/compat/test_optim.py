import pytest
import torch
from torch import nn
from torch.optim import SGD, AdamW
from torch.optim.lr_scheduler import LambdaLR
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from trainer.compat.optim import fused_step_unless, has_step_hooks, last_rates


def test_every_kind_of_step_hook_is_seen():
    optimizer = SGD([nn.Parameter(torch.ones(1))])
    own = optimizer.register_step_pre_hook, optimizer.register_step_post_hook
    for register in *own, register_optimizer_step_pre_hook, register_optimizer_step_post_hook:
        with register(print):
            assert has_step_hooks(optimizer)
        assert not has_step_hooks(optimizer)


@pytest.mark.parametrize(("kind", "settings"), [(SGD, {"momentum": 0.9}), (AdamW, {})])
def test_a_skipped_fused_step_leaves_no_trace(kind, settings):
    results = []
    for skips in [1.0, 0.0], [0.0]:
        results.append(parameter := nn.Parameter(torch.ones(2)))
        optimizer = kind([parameter], fused=True, **settings)
        for skip in skips:
            parameter.grad = torch.ones(2)
            fused_step_unless(optimizer, torch.tensor(skip))
    assert torch.equal(*results) and (results[0] < 1).all()


def test_a_schedulers_state_has_its_last_rates():
    scheduler = LambdaLR(SGD([nn.Parameter(torch.ones(1))], lr=2.0), lambda step: 0.25)
    assert last_rates(scheduler.state_dict()) == [0.5]
