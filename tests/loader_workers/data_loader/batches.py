"""Batches of many classes, and lists of examples to collate, each made by a function."""

import collections
import copyreg
import dataclasses
import enum
import fractions
from multiprocessing.reduction import ForkingPickler

import numpy as np
import torch
from PIL import Image
from torch.nn.utils.rnn import pack_sequence

Pair = collections.namedtuple("Pair", "image label")
DTYPES = {
    str(dtype): dtype
    for dtype in (
        *(torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64),
        *(torch.uint16, torch.uint32, torch.uint64, torch.float16, torch.bfloat16, torch.float32),
        *(torch.float64, torch.complex32, torch.complex64, torch.complex128),
        *(dtype for name, dtype in sorted(vars(torch).items()) if name.startswith("float8_")),
    )
}


@dataclasses.dataclass(frozen=True)
class Frozen:
    tokens: torch.Tensor
    names: list


class Colour(enum.Enum):
    RED = 1


class Tagged(torch.Tensor):
    pass


class Stateful(torch.Tensor):
    def __getstate__(self):
        return {"saved": self.tag}

    def __setstate__(self, state):
        self.tag = state["saved"] + " again"


class Weight(torch.nn.Parameter):
    pass


class Graph:
    """Like PyG's `Data`, it forwards attributes to a store."""

    def __init__(self, **tensors):
        vars(self)["store"] = tensors

    def __getattr__(self, name):
        if "store" not in vars(self) or name not in self.store:
            raise AttributeError(name)
        return self.store[name]


class Registered:
    """Only a reducer that was registered after Stoker's import can pickle it."""

    def __init__(self, values):
        self.values = values

    def __reduce__(self):
        raise TypeError("use the registered reducer")


class ForProcesses(Registered):
    pass


class Checking(dict):
    """torch's collate fills a copy of a user's mapping, which may look at what it is given."""

    def update(self, other):
        assert all(isinstance(value, torch.Tensor) for value in other.values())
        super().update(other)


def register_reducers(monkeypatch):
    def reduce(one):
        return type(one), (one.values,)

    monkeypatch.setitem(copyreg.dispatch_table, Registered, reduce)
    monkeypatch.setitem(ForkingPickler._extra_reducers, ForProcesses, reduce)


def grid(*shape):
    return torch.arange(float(np.prod(shape))).view(shape)


def of_dtype(dtype):
    return (torch.arange(6 * dtype.itemsize, dtype=torch.uint8) % 2).view(dtype).view(3, 2)


def tagged(tensor, tag="x"):
    tensor.tag = tag
    return tensor


def read_only(array):
    array.flags.writeable = False
    return array


def palette_image():
    image = Image.new("P", (3, 2), 1)
    image.putpalette([0, 0, 0, 9, 8, 7])
    return image


def quantized():
    return torch.quantize_per_tensor(grid(2, 3), 0.5, 1, torch.qint8)


def ragged(layout, **options):
    return torch.nested.nested_tensor([grid(2, 3), grid(1, 3)], layout=layout, **options)


BATCHES = {
    "plain": lambda: [None, True, 2**70, 1.5, 2j, "\udc80", b"b", bytearray(2), {1}, range(2), (), {}],
    "library": lambda: [fractions.Fraction(1, 3), Colour.RED, len, torch.float16, torch.Size([1])],
    "containers": lambda: [
        Pair(grid(2), 1),
        collections.OrderedDict(b=grid(1), a=2),
        collections.defaultdict(list, a=[grid(1)]),
        collections.deque([grid(1)]),
        collections.UserDict(a=grid(1)),
        grid(2, 2).max(0),
    ],
    "dataclass": lambda: Frozen(grid(2, 2), ["a"]),
    "graph": lambda: Graph(x=grid(3, 2), edge_index=torch.tensor([[0, 1], [1, 2]])),
    "copyreg": lambda: Registered(grid(2)),
    "forking-pickler": lambda: ForProcesses(grid(2)),
    "packed": lambda: pack_sequence([grid(1), grid(3)], enforce_sorted=False),
    "coo": lambda: grid(2, 4).to_sparse(),
    "coo-uncoalesced": lambda: torch.sparse_coo_tensor([[1, 1]], [1.0, 2.0], (3,), check_invariants=True),
    "coo-hybrid": lambda: grid(2, 4).to_sparse(1),
    "coo-empty": lambda: torch.zeros(2, 2).to_sparse(),
    "csr": lambda: grid(2, 4).to_sparse_csr(),
    "csr-empty": lambda: torch.zeros(2, 2).to_sparse_csr(),
    "csc": lambda: grid(2, 4).to_sparse_csc(),
    "bsr": lambda: grid(2, 4).to_sparse_bsr((2, 2)),
    "bsc": lambda: grid(2, 4).to_sparse_bsc((2, 2)),
    "nested": lambda: ragged(torch.strided),
    "nested-transposed": lambda: ragged(torch.strided).transpose(1, 2),
    "nested-part": lambda: ragged(torch.strided).chunk(3, -1)[1],
    "jagged": lambda: ragged(torch.jagged),
    "subclass": lambda: tagged(grid(2).as_subclass(Tagged), grid(1)),
    "subclass-with-state": lambda: tagged(grid(2).as_subclass(Stateful)),
    "parameter": lambda: [torch.nn.Parameter(grid(2)), torch.nn.Parameter(grid(2), requires_grad=False)],
    "parameter-subclass": lambda: Weight(grid(2)),
    "requires-grad": lambda: grid(2).requires_grad_(),
    "meta": lambda: torch.empty(2, device="meta"),
    "0-d": lambda: [torch.tensor(1.5), grid(9)[4], torch.tensor(1, dtype=torch.bfloat16)],
    "empty": lambda: [torch.empty(0), torch.empty(2, 0, 3, dtype=torch.int8), grid(4)[2:2]],
    **{name: lambda dtype=dtype: of_dtype(dtype) for name, dtype in DTYPES.items()},
    "arrays": lambda: [np.arange(6).astype(code).reshape(2, 3) for code in "?bBhHiIlLefdgFDG"],
    "array-text": lambda: [np.array(["é", "bc"]), np.array([b"a"]), np.zeros(2, "V3"), np.array([""])],
    "array-structured": lambda: np.ones(3, np.dtype([("a", "i1"), ("b", "f8"), ("c", "U2")], align=True)),
    "array-objects": lambda: [np.array([{"a": 1}, None]), np.zeros(1, [("a", "O")])],
    "array-times": lambda: [np.array(["2020-01-02", "NaT"], "M8[s]"), np.array([3], "m8[ms]")],
    "array-small": lambda: [
        np.array(1.5),
        np.empty((0, 3)),
        np.float32(1),
        np.str_("a"),
        np.datetime64(1, "D"),
    ],
    "array-subclasses": lambda: [np.ma.array([1, 2], mask=[0, 1]), np.ones(2, "i4,f4").view(np.recarray)],
    "array-big-endian": lambda: [np.arange(3, dtype=">i4"), np.ones(2, [("a", ">i4")])],
    "images": lambda: [Image.new("RGB", (3, 2), (1, 2, 3)), Image.new("F", (1, 1), 0.5), palette_image()],
}

LAID_OUT = {
    "transposed": lambda: grid(2, 3).T,
    "channels-last": lambda: grid(2, 3, 4, 5).contiguous(memory_format=torch.channels_last),
    "expanded": lambda: grid(3).expand(1000, 3),
    "offset": lambda: grid(4, 4)[1:, 1:],
    "windows": lambda: grid(9).unfold(0, 3, 1),
    "fortran": lambda: np.asfortranarray(grid(2, 3).numpy()),
    "strided-array": lambda: grid(4, 4).numpy()[::-1, ::2],
    "permuted-array": lambda: grid(2, 3, 4).numpy().transpose(2, 0, 1),
    "broadcast-array": lambda: np.broadcast_to(np.arange(3), (2, 3)),
    "read-only": lambda: read_only(np.arange(3)),
    "read-only-empty": lambda: read_only(np.arange(0)),
}

LOST_BY_TORCH = {
    "conjugate": lambda: (grid(2) * 1j).conj(),
    "negative": lambda: (grid(2) * 1j).conj().imag,
    "quantized": quantized,
    "quantized-by-channel": lambda: torch.quantize_per_channel(
        grid(2, 3), torch.tensor([0.5, 0.25]), torch.tensor([0, 1]), 0, torch.quint8
    ),
    "sparse-requires-grad": lambda: grid(2, 2).to_sparse().requires_grad_(),
    "sparse-parameter": lambda: torch.nn.Parameter(grid(2, 2).to_sparse()),
    "nested-requires-grad": lambda: ragged(torch.strided, requires_grad=True),
}
"""torch's workers change these or fail on them, so they are compared with what the data set gave."""

EXAMPLES = {
    "numbers": lambda: [(1, 1.5, True, "a", b"b", np.float32(1), np.int8(2))] * 2,
    "nest": lambda: [{"x": [grid(2), (np.ones(2), 1)], 3: {}}] * 3,
    "named-tuple": lambda: [Pair(grid(2), 1)] * 2,
    "mappings": lambda: [[Checking(a=grid(2)), collections.OrderedDict(a=np.ones(1))]] * 2,
    "0-d": lambda: [[torch.tensor(1), np.array(2.0)]] * 2,
    "empty-rows": lambda: [[torch.empty(0), torch.empty(2, 0), np.empty((0, 2))]] * 2,
    "views": lambda: [[grid(2, 3).T, grid(1).expand(3), grid(9)[::2]]] * 2,
    "permuted-images": lambda: [grid(4, 5, 3).permute(2, 0, 1)] * 2,
    "permuted-in-named-tuple": lambda: [Pair(grid(4, 5, 3).permute(2, 0, 1), 1)] * 2,
    "permuted-arrays": lambda: [Pair(grid(4, 5, 3).numpy().transpose(2, 0, 1), 1)] * 2,
    "subclass": lambda: [grid(2).as_subclass(Tagged)] * 2,
    "subclass-later": lambda: [grid(2), grid(2).as_subclass(Tagged)],
    "arrays": lambda: [[np.ones((2, 2), code, order="F") for code in "?bBhHiIlLefdFD"]] * 2,
    "masked-later": lambda: [np.ones(2), np.ma.array([2.0, 3.0], mask=[0, 1])],
    "array-then-list": lambda: [np.ones(2), [2.0, 3.0]],
    "array-then-tensor": lambda: [np.ones(2, "f"), grid(2)],
    "wider-first": lambda: [[grid(2).double(), np.ones(2)], [grid(2), np.ones(2, "i")]],
    **{name: lambda dtype=dtype: list(of_dtype(dtype)) for name, dtype in DTYPES.items()},
}

REFUSED = {
    "tensor-then-array": lambda: [grid(2), np.ones(2, "f")],
    "tensor-then-none": lambda: [grid(2), None],
    "array-then-none": lambda: [np.ones(2), None],
    "tensor-then-sparse": lambda: [grid(2), grid(2).to_sparse()],
    "other-shapes": lambda: [grid(2), grid(3)],
    "other-array-shapes": lambda: [np.ones(2), np.ones(3)],
    "other-lengths": lambda: [[1], [1, 2]],
    "other-keys": lambda: [{"a": 1}, {"b": 1}],
    "none": lambda: [None, None],
    "dataclass": lambda: [Frozen(grid(1), [])] * 2,
    "text-arrays": lambda: [np.array(["a"])] * 2,
    "big-endian": lambda: [np.ones(2, ">f4")] * 2,
    "sparse": lambda: [grid(2).to_sparse()] * 2,
    "nested": lambda: [ragged(torch.strided)] * 2,
    "requires-grad": lambda: [grid(2).requires_grad_()] * 2,
    "requires-grad-later": lambda: [grid(2), grid(2).requires_grad_()],
}
