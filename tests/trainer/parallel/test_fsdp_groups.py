"""The process groups that fsdp runs on."""

from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch import nn

from loader_workers import StokerError
from tests.harness import Started
from trainer import Job
from trainer.options import RunOptions
from trainer.parallel.fsdp.mode import FullySharded, _mesh
from trainer.ranks.group import NO_TIMEOUT, Group
from trainer.ranks.rendezvous import RankInfo


def test_gloo_on_a_gpu_is_refused():
    mode = FullySharded()
    mode.configure(Job(model=list, train=list, loss=print), RunOptions(parallel="fsdp", backend="gloo"))
    with pytest.raises(StokerError, match=r"does not support --backend gloo on GPUs.*--backend nccl"):
        mode.prepare(nn.Linear(1, 1), torch.device("cuda", 0), Group(RankInfo(), dist.HashStore()))


def timeouts(words):
    cpu, scripts = torch.device("cpu"), timedelta(minutes=5)
    dist.init_process_group("gloo", timeout=scripts)
    group = Group(RankInfo(rank=dist.get_rank(), size=2), dist.group.WORLD.get_group_store())
    torch.cuda.is_available = lambda: False  # or the replicas, which are all the ranks, would get a new group
    replicas, shards = (one._get_backend(cpu) for one in _mesh(1, cpu, group).get_all_groups())
    assert (replicas.options._timeout, shards.options._timeout) == (scripts, NO_TIMEOUT)
    group.barrier()


def test_a_meshs_own_groups_have_the_runs_timeout_and_a_scripts_group_keeps_its_own():
    assert Started(f"{__name__}:timeouts", [], ranks=2).finish(check=True).code == 0
