"""Each test fails when torch changes a private part that loaders use."""

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, IterableDataset, default_collate, get_worker_info
from torch.utils.data.datapipes.iter import IterableWrapper

from loader_workers.compat import torch_data, torch_tensors


class FirstDraw(IterableDataset):
    def __len__(self):
        return 7

    def __iter__(self):
        yield get_worker_info().seed, np.random.randint(2**31)


def test_the_worker_that_is_set_is_the_one_that_data_sets_see():
    info = torch_data.WorkerInfo(id=1, num_workers=2, seed=3, dataset=None)
    before = torch_data.set_worker_info(info)
    assert get_worker_info() is info
    assert torch_data.set_worker_info(before) is info and get_worker_info() is None


def test_numpy_gets_the_seed_that_it_has_in_torchs_worker():
    loader = DataLoader(FirstDraw(), batch_size=None, num_workers=1, multiprocessing_context="fork")
    ((seed, draw),) = loader
    assert np.random.RandomState(torch_data.numpy_seed(seed, 0)).randint(2**31) == draw


@pytest.mark.parametrize("batch_size", [None, 2])
def test_a_loaders_sampler_and_batching_are_read_as_torch_reads_them(batch_size):
    loader = DataLoader(range(4), batch_size)
    assert torch_data.index_sampler(loader) is loader._index_sampler
    assert torch_data.is_batched(loader) == loader._auto_collation
    assert isinstance(iter(loader), torch_data.DataLoaderIterator)


def test_a_loader_remembers_the_length_that_a_stream_reported():
    loader = DataLoader(FirstDraw())
    assert torch_data.reported_length(loader) is None
    assert len(loader) == torch_data.reported_length(loader) == 7


def test_a_loader_wraps_a_data_pipe():
    assert torch_data.is_data_pipe(DataLoader(IterableWrapper([1])).dataset)
    assert not torch_data.is_data_pipe(DataLoader(FirstDraw()).dataset)


def test_a_subclass_of_the_loader_chooses_its_iterator_and_resets_a_persistent_one():
    calls = []

    class Resettable:
        def _reset(self, loader):
            calls.append("reset")

        def __next__(self):
            raise StopIteration

    class Loader(DataLoader):
        def _get_iterator(self):
            calls.append("made")
            return Resettable()

    loader = Loader(range(4), num_workers=1, persistent_workers=True)
    assert iter(loader) is iter(loader) is loader._iterator
    assert calls == ["made", "reset"]


def test_the_default_collate_follows_the_map_of_rules(monkeypatch):
    assert torch_data.default_collate_fn_map[torch.Tensor].__module__ == torch_data.collate.__module__
    monkeypatch.setitem(torch_data.default_collate_fn_map, torch.Tensor, lambda rows, collate_fn_map: "mine")
    assert default_collate([{"x": torch.ones(1)}]) == {"x": "mine"}


def test_pinning_walks_a_batch():
    class Pinnable:
        def pin_memory(self):
            return "pinned"

    assert torch_data.pin_memory({"x": [Pinnable()]}) == {"x": ["pinned"]}


def test_a_workers_error_keeps_its_type_and_text():
    with pytest.raises(KeyError, match=r"(?s)Caught KeyError in worker 3.*the traceback"):
        torch_data.reraise(KeyError, "the traceback", "in worker 3")


def test_the_profiler_is_seen_only_while_it_runs():
    with torch.autograd.profiler.profile():
        assert torch_data.is_profiling()
    assert not torch_data.is_profiling()


def test_the_process_group_is_hidden_only_within_the_block(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        with torch_data.hidden_process_group():
            assert not dist.is_initialized()
        assert dist.get_world_size() == 1
    finally:
        dist.destroy_process_group()


def test_an_uncoalesced_tensor_gives_its_parts():
    tensor = torch.sparse_coo_tensor([[1, 1]], [2.0, 3.0], [2], check_invariants=True)
    assert [part.tolist() for part in torch_tensors.coo_parts(tensor)] == [[[1, 1]], [2.0, 3.0]]


@pytest.mark.filterwarnings("ignore:.*nested tensors")
def test_a_nested_tensor_is_rebuilt_from_its_parts():
    tensor = torch.nested.nested_tensor([torch.ones(1), torch.zeros(2)])
    rebuilt = torch_tensors.nested_from(torch_tensors.nested_parts(tensor), False)
    assert [row.tolist() for row in rebuilt.unbind()] == [[1.0], [0.0, 0.0]]


def test_a_subclass_is_rebuilt_without_running_its_code():
    class Touchy(torch.Tensor):
        @classmethod
        def __torch_function__(cls, *_, **__):
            raise AssertionError

    plain, kind, requires_grad = torch_tensors.subclass_parts(torch.ones(2).as_subclass(Touchy))
    assert type(plain) is torch.Tensor and plain.tolist() == [1.0, 1.0]
    assert type(torch_tensors.subclass_from(plain, kind, requires_grad)) is Touchy


@pytest.mark.filterwarnings("error")
def test_a_typed_storage_is_rebuilt_without_a_warning():
    untyped = torch.ones(2).untyped_storage()
    typed = torch_tensors.typed_storage_from(untyped, torch.float32)
    assert torch_tensors.typed_storage_parts(typed) == (untyped, torch.float32)
