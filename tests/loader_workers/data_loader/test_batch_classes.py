"""Batches arrive with the classes and values that they have under torch, and stay as they arrived."""

import copy
import io
import itertools
import os
import weakref

import numpy as np
import pytest
import torch
from torch.utils import data
from torch.utils._pytree import tree_leaves
from torch.utils.data._utils.collate import default_collate_fn_map

from loader_workers import DataLoader
from tests.loader_workers.data_loader import batches
from tests.loader_workers.data_loader.batches import BATCHES, EXAMPLES, LAID_OUT, LOST_BY_TORCH, REFUSED, grid
from tests.loader_workers.data_loader.differential import (
    MARKS,
    Examples,
    TorchLoader,
    describe,
    error_of,
    forking,
    on_both,
    outcomes,
    unchanged,
)

pytestmark = [
    *MARKS,
    pytest.mark.filterwarnings("ignore:.*(prototype|beta state|experimental|deprecated|invariant checks)"),
]


def through_worker(kind, makers, collate_fn=unchanged):
    """What each function gives, or its error's class, by name. One worker runs them all, to save time."""
    dataset = Examples(0, lambda name: makers[name]())
    options = {"collate_fn": collate_fn, "num_workers": 1}
    with forking():
        return dict(zip(makers, outcomes(kind(dataset, None, sampler=list(makers), **options)), strict=True))


def sent(make, kind=DataLoader):
    return through_worker(kind, {"batch": make})["batch"]


@pytest.fixture(scope="module")
def arrived():
    BATCHES["jagged"]()  # it imports much of torch, which each worker would otherwise do again
    with pytest.MonkeyPatch.context() as monkeypatch:
        batches.register_reducers(monkeypatch)
        ours = through_worker(DataLoader, BATCHES | LAID_OUT | LOST_BY_TORCH)
        return ours, through_worker(TorchLoader, BATCHES | LAID_OUT)


@pytest.mark.parametrize("name", BATCHES)
def test_a_batch_keeps_its_classes_and_values(arrived, name):
    ours, theirs = (one[name] for one in arrived)
    assert not isinstance(theirs, type)
    assert describe(ours) == describe(theirs)
    if name.startswith("subclass"):
        assert describe(vars(ours)) == describe(vars(theirs))


@pytest.mark.parametrize("name", LAID_OUT)
def test_a_batch_keeps_its_strides(arrived, name):
    def layout(one):
        return one.stride() if torch.is_tensor(one) else one.strides

    ours, theirs = (one[name] for one in arrived)
    assert (describe(ours), layout(ours)) == (describe(theirs), layout(theirs))
    assert torch.is_tensor(ours) or ours.flags.writeable >= theirs.flags.writeable


@pytest.mark.parametrize("name", LOST_BY_TORCH)
def test_a_batch_that_torch_would_change_arrives_as_it_was_made(arrived, name):
    assert describe(arrived[0][name]) == describe(LOST_BY_TORCH[name]())


@pytest.fixture(scope="module", params=["default", "called-by-the-user"])
def collated(request):
    makers = EXAMPLES | REFUSED

    class Listed(Examples):
        def __getitems__(self, keys):
            return makers[keys[0]]()

    collate_fn = None if request.param == "default" else lambda rows: data.default_collate(rows)
    options = {"sampler": list(makers), "collate_fn": collate_fn, "num_workers": 1}
    with forking():
        found = [outcomes(kind(Listed(0), **options)) for kind in (DataLoader, TorchLoader)]
    return dict(zip(makers, zip(*found, strict=True), strict=True))


@pytest.mark.parametrize("name", EXAMPLES)
def test_examples_are_collated_as_by_torchs_workers(collated, name):
    def strides(batch):
        return [one.stride() for one in tree_leaves(batch) if torch.is_tensor(one) and one.numel()]

    ours, theirs = collated[name]
    assert (describe(ours), strides(ours)) == (describe(theirs), strides(theirs))


@pytest.mark.parametrize("name", REFUSED)
def test_examples_that_torchs_workers_refuse_are_refused(collated, name):
    """The error's class is torch's with workers or with none, which can differ."""
    ours, theirs = collated[name]
    assert issubclass(theirs, Exception) and issubclass(ours, Exception)
    assert ours is theirs or ours is error_of(lambda: data.default_collate(REFUSED[name]()))[0]


def test_examples_of_mixed_types_are_promoted_as_by_torch_with_no_workers():
    """torch's workers cast them to the first one's type, or fail."""
    rows = [grid(2), grid(2).double(), torch.arange(2), grid(2)]
    assert describe(list(DataLoader(rows, 2, num_workers=1))) == describe(list(TorchLoader(rows, 2)))


def test_a_tensor_data_set_of_any_type_and_layout_gives_torchs_batches():
    columns = [batches.of_dtype(dtype) for dtype in batches.DTYPES.values()]
    columns += [column[:, 0] for column in columns]
    columns += [grid(2, 3).T, grid(1).expand(3, 2), torch.empty(3, 0)]
    on_both(lambda kind: list(kind(data.TensorDataset(*columns), batch_sampler=[[2, 0]], num_workers=1)))


def test_with_no_batch_size_arrays_become_tensors():
    examples = [{"x": np.ones(2), "y": (np.float32(1), np.array(["a"]), 1)}, batches.Pair(np.ones(1), None)]
    on_both(lambda kind: list(kind(examples, None, num_workers=1)))


@pytest.mark.parametrize("registered", [torch.Tensor, np.ndarray, int, tuple])
def test_a_registered_collate_rule_is_used(registered, monkeypatch):
    def rule(rows, *, collate_fn_map):
        return len(rows)

    monkeypatch.setitem(default_collate_fn_map, registered, rule)
    on_both(lambda kind: list(kind([(grid(2), np.ones(2), 1)] * 3, 2, num_workers=1)))


def test_a_batch_encoding_keeps_its_class():
    transformers = pytest.importorskip("transformers")
    examples = [transformers.BatchEncoding({"input_ids": torch.arange(3)})] * 2
    (batch,) = on_both(lambda kind: list(kind(examples, 2, num_workers=1)))
    assert type(batch) is transformers.BatchEncoding and batch.input_ids.shape == (2, 3)


def test_cycles_and_shared_objects_stay_so():
    def make():
        graph = batches.Graph(x=grid(2), array=np.ones(2))
        graph.store["owner"] = graph
        return graph, graph.x, graph.array

    def case(kind):
        graph, x, array = sent(make, kind)
        return graph.owner is graph, graph.x is x, graph.array is array

    assert on_both(case) == (True, True, True)


def test_a_tensor_keeps_attributes_that_refer_back_to_it():
    def make():
        tensor = grid(2)
        return batches.tagged(tensor, [tensor])

    tensor = sent(make)
    assert tensor.tag[0] is tensor


def test_views_of_one_tensor_still_share_its_memory():
    def make():
        tokens = grid(2, 5)
        return tokens[:, :-1], tokens[:, 1:], tokens.view(torch.int32)

    def case(kind):
        inputs, targets, bits = sent(make, kind)
        inputs[0, 1] = -1
        return targets, bits, inputs.untyped_storage().data_ptr() == targets.untyped_storage().data_ptr()

    assert on_both(case)[0][0, 0] == -1


def test_a_small_view_of_a_large_tensor_arrives_compact():
    """This differs from torch's."""
    column = sent(lambda: grid(100, 100)[:, 3])
    assert torch.equal(column, grid(100, 100)[:, 3])
    assert column.is_contiguous() and column.untyped_storage().nbytes() == column.nbytes


def test_a_tensor_with_a_gradient_function_is_refused():
    assert sent(lambda: grid(2).requires_grad_() * 2) is RuntimeError


def test_a_batch_over_2_gib_is_refused():
    """This differs from torch's. The array is one byte, repeated."""
    dataset = Examples(2, lambda key: np.broadcast_to(np.uint8(0), 1 if key else 2**31 + 1))
    iterator = iter(DataLoader(dataset, None, collate_fn=unchanged, num_workers=1, timeout=60))
    assert "GiB" in error_of(iterator.__next__)[1]
    assert next(iterator).shape == (1,)


def saved_and_loaded(tensor):
    file = io.BytesIO()
    torch.save(tensor, file)
    return torch.load(io.BytesIO(file.getvalue()))


def differentiated(tensor):
    tensor.requires_grad_().sum().backward()
    return tensor.grad


USES = [
    lambda one: one._is_view(),
    lambda one: one.detach_(),
    lambda one: one.mul_(2).unsqueeze_(0),
    lambda one: one.resize_(2),
    lambda one: one.share_memory_(),
    copy.deepcopy,
    saved_and_loaded,
    differentiated,
]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("collate_fn", [None, torch.stack], ids=["default", "own"])
def test_a_tensor_can_be_used_as_one_of_torchs(dtype, collate_fn):
    def case(kind):
        loader = kind([grid(3).to(dtype)] * 2 * len(USES), 2, collate_fn=collate_fn, num_workers=1)
        return [use(batch) for use, batch in zip(USES, loader, strict=True)]

    on_both(case)


def test_views_of_one_tensor_can_be_saved_together():
    def make():
        whole = grid(4)
        return whole[1:], whole[:-1]

    def case(kind):
        first, second = saved_and_loaded(sent(make, kind))
        first.zero_()
        return second

    on_both(case)


def mapping_of(leaf):
    """The permissions and the file name of the memory that holds it."""
    address = leaf.data_ptr() if torch.is_tensor(leaf) else leaf.ctypes.data
    with open("/proc/self/maps") as lines:
        for span, permissions, *rest in map(str.split, lines):
            start, end = (int(one, 16) for one in span.split("-"))
            if start <= address < end:
                return permissions, " ".join(rest[3:])
    raise AssertionError("it is not mapped")


HOLDERS = {
    "tensor": (unchanged, unchanged),
    "view": (unchanged, lambda batch: batch[1:].view(-1, 1)),
    "detached": (unchanged, lambda batch: batch.detach()),
    "numpy-view": (unchanged, lambda batch: batch.numpy()[1:]),
    "storage": (unchanged, lambda batch: torch.empty(0).set_(batch.untyped_storage())),
    "dlpack": (unchanged, torch.from_dlpack),
    "bfloat16": (torch.Tensor.bfloat16, lambda batch: batch[1:]),
    "array": (torch.Tensor.numpy, lambda batch: batch[1:].T),
    "array-as-tensor": (torch.Tensor.numpy, torch.from_numpy),
    "dataclass": (lambda one: batches.Frozen(one, []), lambda batch: batch.tokens),
    "graph": (lambda one: batches.Graph(x=one), lambda batch: batch.x),
    "subclass": (lambda one: one.as_subclass(batches.Tagged), lambda batch: batch.as_subclass(torch.Tensor)),
    "parameter": (torch.nn.Parameter, lambda batch: batch.data),
    "sparse": (torch.Tensor.to_sparse, lambda batch: batch.values()),
    "nested": (lambda one: torch.nested.nested_tensor([one]), lambda batch: batch.unbind()[0]),
}


@pytest.mark.skipif(not os.path.exists("/proc/self/maps"), reason="needs /proc")
def test_tensors_lie_in_slots_that_are_not_overwritten_while_any_view_is_kept():
    """A slot is shared memory that is no file in /dev/shm, which differs from torch's."""

    def read(key):
        name, number = key
        return HOLDERS[name][0](torch.full((50_000,), number + 1.0))

    keys = []
    loader = DataLoader(
        Examples(0, read),
        None,
        sampler=keys,
        collate_fn=unchanged,
        num_workers=1,
        persistent_workers=True,
        prefetch_factor=2,
    )
    for name, (_, view_of) in HOLDERS.items():
        keys[:] = [(name, number) for number in range(12)]
        iterator = iter(loader)
        kept = view_of(next(iterator))
        assert len({mapping_of(view_of(batch)) for batch in iterator}) == 1
        permissions, file = mapping_of(kept)
        assert permissions.endswith("s") and not file.startswith("/dev/shm"), name
        assert (kept == 1).all(), name


def test_slots_are_used_again():
    loader = DataLoader(Examples(60, lambda _: torch.ones(50_000)), num_workers=1, prefetch_factor=2)
    places = [(batch.data_ptr(), batch.is_shared()) for batch in loader]
    assert len(set(places)) <= 6 and not any(shared for _, shared in places)


@pytest.mark.parametrize("persistent", [False, True])
def test_all_batches_can_be_kept_as_they_grow_and_after_their_workers_end(persistent):
    dataset = Examples(40, lambda key: (torch.full((1 + key**2 * 400,), key, dtype=torch.int32), key))
    loader = DataLoader(dataset, num_workers=2, persistent_workers=persistent)
    kept = [*itertools.islice(loader, 5), *loader]
    del loader
    assert [(values.unique().item(), key.item()) for values, key in kept] == [
        (key, key) for key in (*range(5), *range(40))
    ]


def test_the_iterator_does_not_hold_a_batch_that_it_gave():
    def case(kind):
        iterator = iter(kind(Examples(4), num_workers=1))
        return weakref.ref(next(iterator))()

    assert on_both(case) is None
