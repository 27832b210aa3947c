"""A sparse tensor arrives in its layout, and never with an index that is out of range."""

from contextlib import suppress

import msgpack
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from loader_workers import BatchQueue, StokerError
from loader_workers.protocol import nest, sparse
from loader_workers.protocol.digests import batch_digests

pytestmark = pytest.mark.filterwarnings("ignore:Sparse")


def csr(offsets, columns, shape=(2, 3), dtype=torch.int64):
    indices = (torch.tensor(one, dtype=dtype) for one in (offsets, columns))
    values = torch.arange(1.0, len(columns) + 1)
    return torch.sparse_csr_tensor(*indices, values, shape, check_invariants=False)


def coo(indices, coalesced=False):
    values = torch.arange(1.0, len(indices) + 1)
    return torch.sparse_coo_tensor([indices], values, [3], is_coalesced=coalesced, check_invariants=False)


def examples():
    matrix = torch.arange(24.0).view(4, 6).triu()
    made = [coo([2, 0, 2]), csr([0, 2, 3], [2, 0, 1]), csr([0, 2, 2], [2, 1], dtype=torch.int32)]
    made += [torch.tensor(2).to_sparse(), matrix.bfloat16().to_sparse(), matrix.to_sparse().t()]
    for name, layout in sparse.LAYOUTS.items():
        how = {"layout": layout, "blocksize": (2, 3) if "_b" in name else None}
        made += [one.to_sparse(**how) for one in (matrix, matrix * 0, torch.stack([matrix, -matrix]))]
        made.append(torch.stack([matrix, -matrix], -1).to_sparse(**how, dense_dim=1))
    return made


def facts(tensor):
    *head, parts = sparse.take_apart(tensor)
    return head, [(part.dtype, part.shape, part.tolist()) for part in parts]


@pytest.mark.parametrize("loaders", [0, 1])
def test_every_layout_arrives_as_built(loaders):
    with BatchQueue(range(1), loaders=loaders, collate_fn=lambda _: examples()) as queue:
        (batch,) = queue
    assert list(map(facts, batch)) == list(map(facts, examples()))


def test_it_is_in_the_batchs_memory_and_keeps_its_slot():
    packed = nest.Packed(coo([1]))
    packed.write(memory := nest.allocate(packed.size))
    assert nest.unpack(packed.tree, memory)._indices().data_ptr() == memory.ctypes.data
    scaled = lambda ids: [coo([1]) * ids[0], csr([0, 1, 1], [2]) * ids[0]]  # noqa: E731
    with BatchQueue(range(20), loaders=1, queue_size=1, collate_fn=scaled) as queue:
        assert [[one.to_dense().sum() for one in batch] for batch in list(queue)] == [
            [i, i] for i in range(20)
        ]


def test_a_product_whose_columns_torch_left_unsorted_arrives():
    matrix = (torch.rand(30, 30, generator=torch.Generator().manual_seed(0)) > 0.8).float().to_sparse_csr()
    assert facts(nest.loads(nest.dumps(product := matrix @ matrix))) == facts(product)


def test_a_copy_to_a_device_sees_only_dense_tensors():
    def copy(tensor):
        assert tensor.layout == torch.strided  # `record_stream` takes no other
        return tensor.clone()

    batch = examples()
    assert list(map(facts, nest.map_tensors(copy, batch))) == list(map(facts, batch))
    for moved, one in zip(nest.map_tensors(lambda tensor: tensor.to("meta"), batch), batch, strict=True):
        assert moved.is_meta and (moved.layout, moved.shape) == (one.layout, one.shape)
    assert nest.map_tensors(lambda tensor: tensor.to("cpu"), batch[0]) is batch[0]


INVALID = {
    "beyond the shape": lambda: coo([3]),
    "negative": lambda: coo([-1]),
    "not coalesced, though it says so": lambda: coo([1, 1], coalesced=True),
    "a column beyond the shape": lambda: csr([0, 2, 2], [3, 0]),
    "a column twice": lambda: csr([0, 3, 3], [1, 0, 1]),
    "an offset beyond the columns": lambda: csr([0, 10**9, 1], [0], (2, 10**10)),
    "an offset with no columns": lambda: csr([0, 2, 0], []),
    "offsets that fall": lambda: csr([0, 2, 1, 2], [0, 1], (3, 3)),
    "blocks of no size": lambda: torch.sparse_bsr_tensor(
        [0, 1], [0], torch.ones(1, 1, 0), (1, 1), check_invariants=False
    ),
    "too few offsets": lambda: csr([0, 1], [0]),
}


@pytest.mark.parametrize("make", INVALID.values(), ids=INVALID)
def test_invalid_indices_are_refused_by_the_writer_and_by_the_reader(make, monkeypatch):
    with pytest.raises(StokerError, match="invalid indices cannot be sent or saved"):
        nest.dumps(make())
    monkeypatch.setattr(sparse, "take_apart_checked", sparse.take_apart)
    data = nest.dumps(make())
    with pytest.raises(nest.Malformed):
        nest.loads(data)


INDICES, VALUES = [4, "int64", [1, 1], 0], [4, "float32", [1], 0]


@pytest.mark.parametrize(
    "tree",
    [["strided", [0, 3], False, INDICES, VALUES], ["sparse_coo", [0, -3], False, INDICES, VALUES],
     ["sparse_coo", [0, 3], None, INDICES, VALUES], ["sparse_coo", [0, 3], False, [0, [0, 0]], VALUES],
     ["sparse_coo", [0, 3], False, [4, "float32", [1, 1], 0], VALUES], ["sparse_coo", [0, 3], False],
     ["sparse_csr", [0, 3, 3], False, INDICES, VALUES], []],
)  # fmt: skip
def test_a_damaged_tree_is_malformed(tree):
    with pytest.raises(nest.Malformed):
        nest.unpack(msgpack.packb([13, *tree]), nest.allocate(64))


@settings(max_examples=300, deadline=None)
@given(st.integers(0, 25), st.lists(st.tuples(st.integers(8, 400), st.integers(0, 255)), max_size=3))
def test_damaged_bytes_give_a_usable_tensor_or_one_kind_of_error(which, flips):
    damaged = bytearray(nest.dumps(examples()[which]))
    for place, value in flips:
        damaged[place % len(damaged)] = value
    with suppress(nest.Malformed):
        nest.dumps(nest.loads(bytes(damaged)))


def test_a_sparse_subclass_is_refused_by_name():
    class Graph(torch.Tensor):
        pass

    with pytest.raises(StokerError, match="Graph cannot be sent"):
        nest.Packed(torch.Tensor._make_subclass(Graph, coo([1])), strict=True)


def test_its_layout_indices_and_values_count_in_digests():
    batch = nest.loads(nest.dumps([*examples(), coo([1]), coo([2]), coo([2]) * 2]))
    assert len(set(batch_digests(batch).values())) == len(batch)
    assert batch_digests(coo([1])) == {"the batch": "8001282de762ac03"}
