"""A batch's checksum follows its content, whatever its class, and nothing else."""

import dataclasses
import threading

import numpy as np
import pytest
import torch
from PIL import Image

from loader_workers.server.collate import default_collate
from loader_workers.streams.checksum import extend
from tests.loader_workers.data_loader import batches

ALL = batches.BATCHES | batches.LAID_OUT | batches.LOST_BY_TORCH
pytestmark = pytest.mark.filterwarnings("ignore")


@dataclasses.dataclass(slots=True)
class Slotted:
    value: int


class Locked:
    def __init__(self, value):
        self.value, self.lock, self.itself = value, threading.Lock(), self


HOLDERS = {
    "number": float,
    "text": lambda n: [str(n)] * 20,
    "bytes": lambda n: bytes([n]) * 100_000,
    "last of many": lambda n: [*[{"a": 0}] * 99, {"a": n}],
    "set": lambda n: {str(n), "b"},
    "one of small rows": lambda n: default_collate([torch.tensor([n * (row == 37)]) for row in range(64)]),
    "0-d rows": lambda n: default_collate([torch.tensor(n)] * 3),
    "array rows": lambda n: default_collate([np.full(2, n)] * 3),
    "large rows": lambda n: default_collate([torch.full((9000,), n)] * 20),
    "padded": lambda n: torch.nn.functional.pad(torch.full((64, 20), n), (1004, 0)),
    "bfloat16": lambda n: torch.full((200, 100), n, dtype=torch.bfloat16).T,
    "requires grad": lambda n: torch.nn.Parameter(torch.tensor(float(n))),
    "sparse": lambda n: torch.tensor([[0, n]]).to_sparse_csr(),
    "nested": lambda n: batches.ragged(torch.strided) * n,
    "jagged": lambda n: batches.ragged(torch.jagged) * n,
    "objects": lambda n: np.array([{"a": n}, None]),
    "structured": lambda n: np.full(2, n, "i1,f8"),
    "image": lambda n: Image.new("L", (4, 4), n),
    "graph": lambda n: batches.Graph(x=torch.tensor(n)),
    "mapping": lambda n: batches.Checking(a=n),
    "slots": Slotted,
    "registered": batches.Registered,
    "unpicklable cycle": Locked,
}


@pytest.mark.parametrize("name", HOLDERS)
def test_other_content_has_another_checksum(name):
    make = HOLDERS[name]
    assert extend(0, make(1)) == extend(0, make(1)) != extend(0, make(2))


def test_a_batch_of_any_class_has_the_same_checksum_when_it_is_built_again():
    assert [name for name, make in ALL.items() if extend(0, make()) != extend(0, make())] == []


def test_the_order_of_batches_counts_and_that_of_keys_does_not():
    assert extend(extend(0, 1), 2) != extend(extend(0, 2), 1)
    assert extend(0, {"a": 1, "b": 2}) == extend(0, {"b": 2, "a": 1}) != extend(0, {"a": 2, "b": 1})
