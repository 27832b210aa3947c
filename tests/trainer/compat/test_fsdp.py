import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor

from tests.harness import Started
from trainer.compat import fsdp


def sharded(module, **options):
    return fully_shard(module, mesh=init_device_mesh("cpu", (1,)), **options)


def an_exempt_parameter_keeps_its_dtype():
    layer = sharded(nn.Linear(2, 2), mp_policy=MixedPrecisionPolicy(torch.bfloat16, torch.float32))
    assert set(fsdp.keep_dtypes([layer], {layer.bias})) == set(layer.parameters())
    layer.unshard()
    assert (layer.weight.dtype, layer.bias.dtype) == (torch.bfloat16, torch.float32)


def an_unfrozen_unit_gets_gradients():
    policy = MixedPrecisionPolicy(torch.bfloat16, torch.float32)
    layer = sharded(nn.Linear(2, 2).requires_grad_(False), mp_policy=policy, reshard_after_forward=True)
    layer(torch.ones(2))
    layer.requires_grad_(True)
    fsdp.update_gradient_dtypes([layer])
    layer(torch.ones(2)).sum().backward()
    assert layer.weight.grad.dtype == torch.float32


def resharding_can_be_turned_off():
    layer = sharded(nn.Linear(2, 2))
    for on in False, True:
        fsdp.set_resharding([layer], on)
        layer(torch.ones(2)).sum().backward()
        assert isinstance(layer.weight, DTensor) == on


def only_a_jobs_attributes_are_copied():
    layer, target = sharded(nn.Linear(2, 2)), torch.zeros(1)
    layer.weight._no_weight_decay = True
    fsdp.copy_attributes(layer.weight, target)
    assert vars(target) == {"_no_weight_decay": True}


def on_one_rank(words):
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    globals()[words[0]]()


@pytest.mark.parametrize(
    "check",
    [
        an_exempt_parameter_keeps_its_dtype,
        an_unfrozen_unit_gets_gradients,
        resharding_can_be_turned_off,
        only_a_jobs_attributes_are_copied,
    ],
)
def test_fsdps_own_objects_work_as_assumed(check):
    Started(f"{__name__}:on_one_rank", [check.__name__], env={"GLOO_SOCKET_IFNAME": "lo"}).finish(check=True)
