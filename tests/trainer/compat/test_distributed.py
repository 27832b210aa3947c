from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from tests.harness import Started
from trainer.compat.distributed import NCCL_DUMP_KEY, abort_process_groups, collectives_so_far


def count_and_abort(words):
    dist.init_process_group("gloo")
    store, before = dist.group.WORLD.get_group_store(), collectives_so_far()
    dist.all_reduce(torch.zeros(1))
    assert collectives_so_far() == before + 1
    if dist.get_rank():
        store.set("waiting", "")
        with pytest.raises(RuntimeError):
            dist.all_reduce(torch.zeros(1))
        store.set("released", "")
    else:
        store.wait(["waiting"])
        abort_process_groups()
        store.wait(["released"])  # since exiting would also end the other rank's wait


def test_collectives_are_counted_and_an_abort_releases_a_rank_that_waits():
    Started(f"{__name__}:count_and_abort", [], ranks=2).finish(check=True)


@pytest.mark.skipif(not dist.is_nccl_available(), reason="needs a build of torch with NCCL")
def test_torch_still_has_the_dump_key():
    headers = Path(torch.__file__).with_name("include").glob("torch/csrc/distributed/c10d/*NCCL*.hpp")
    assert any(f'"{NCCL_DUMP_KEY}"' in header.read_text() for header in headers)
