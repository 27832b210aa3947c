"""Local loaders use shared memory wherever the system has it, and say so where they cannot."""

import mmap
import os

import numpy as np
import psutil
import pytest

from loader_workers import BatchQueue
from loader_workers.protocol.arena import MappedArenas


class Growing:
    """Each batch outgrows the slots of the one before, until the sixth."""

    def __len__(self):
        return 40

    def __getitem__(self, i):
        return np.full(500_000 * 2 ** min(i // 2, 5), i, np.uint8)


def last_batch_is_in_shared_memory():
    with BatchQueue(Growing(), 1, queue_size=2) as queue:
        for i, batch in enumerate(queue):
            assert (batch == i).all()
        assert i == 39
        regions = [one for one in psutil.Process().memory_maps(grouped=False) if "memfd:stoker" in one.path]
        bounds = [[int(end, 16) for end in region.addr.split("-")] for region in regions]
        return any(low <= batch.data_ptr() < high for low, high in bounds)


@pytest.mark.parametrize("system", ["conda", "gVisor"])
def test_a_missing_call_does_not_cost_the_fast_path(monkeypatch, caplog, system):
    if system == "conda":
        monkeypatch.delattr(os, "memfd_create", raising=False)
    else:
        monkeypatch.setattr(mmap, "MADV_REMOVE", 999)  # the kernel knows no such advice
    assert last_batch_is_in_shared_memory()
    assert not caplog.messages


def test_loaders_that_cannot_reach_the_memory_use_sockets_and_say_so_once(monkeypatch, caplog):
    monkeypatch.setattr(MappedArenas, "view", lambda *_: None)
    last_batch_is_in_shared_memory()
    (message,) = caplog.messages
    assert "not through shared memory" in message and f"cannot open /proc/{os.getpid()}/fd" in message
