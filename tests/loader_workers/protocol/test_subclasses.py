"""An instance of a subclass arrives as it was built, or is refused by name."""

import enum
import sys
import time
from collections import namedtuple

import msgpack
import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

from loader_workers import BatchQueue, StokerError
from loader_workers.protocol import nest
from loader_workers.protocol.digests import batch_digests


class Label(enum.IntEnum):
    CAT = 3


class Split(enum.StrEnum):
    TRAIN = "train"


class Format(enum.Enum):
    XYXY = (0, 1)


class Access(enum.IntFlag):
    READ, WRITE = 1, 2


class Boxes(torch.Tensor):
    pass


class Signal(np.ndarray):
    pass


class Tokens(list):
    def __init__(self, first, second):
        super().__init__([first, second])


class Word(str):
    def __str__(self):
        return "another"


class Metres(float):
    pass


class Span(namedtuple("Span", "start end")):
    pass


def having(thing, **attributes):
    vars(thing).update(attributes)
    return thing


def examples():
    return [
        Label.CAT,
        Split.TRAIN,
        Format.XYXY,
        Access.READ | Access.WRITE,
        {Label.CAT: 1},
        having(torch.ones(2, 4).as_subclass(Boxes), format=Format.XYXY, canvas=(8, 8)),
        having(np.arange(3).view(Signal), rate=16000),
        having(Tokens(1, 2), language="de"),
        Word("word"),
        Metres(1.5),
        having(Span(4, 5), text="ab"),
        bytearray(b"ab"),
        torch.Size([2, 3]),
        torch.ones(2, 2).max(0),
        time.gmtime(0),
        np.ma.array([[1.0, 2.0]], mask=[[True, False]], fill_value=-1, hard_mask=True),
        np.ma.array([1, 2], dtype=np.int8),
        np.ma.masked,
    ]


def facts(thing):
    if isinstance(thing, np.ma.MaskedArray) and thing is not np.ma.masked:
        return repr(thing), thing.data.tolist(), thing.hardmask
    return type(thing), repr(thing), getattr(thing, "__dict__", None)


@pytest.mark.parametrize("device", [None, "cpu:0"])
@pytest.mark.parametrize("loaders", [0, 1])
def test_subclasses_arrive_as_built(loaders, device):
    with BatchQueue(range(1), loaders=loaders, collate_fn=lambda _: examples()) as queue:
        (batch,) = queue
    if device:
        batch = nest.map_tensors(lambda tensor: tensor.to(device, copy=True), batch)
    assert list(map(facts, batch)) == list(map(facts, examples()))


def test_the_default_collate_treats_subclasses_as_torchs_does():
    example = torch.ones(2).as_subclass(Boxes), np.ma.array([1, 2], mask=[1, 0]), Label.CAT, Word("word")
    with BatchQueue([example] * 2, 2, loaders=1) as queue:
        (batch,), (wanted,) = queue, DataLoader([example] * 2, 2)
    assert list(map(facts, batch)) == list(map(facts, wanted)) and type(batch[3][0]) is Word


class Slotted(list):
    __slots__ = ("note",)

    def __init__(self):
        self.note = 1


@pytest.mark.filterwarnings("ignore:.*prototype")
@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: having(Tokens(1, 2), tokenizer=object()), "a Tokens cannot be sent.* a object cannot"),
        (Slotted, "a Slotted cannot be sent.* __slots__"),
        (
            lambda: torch.masked.masked_tensor(torch.ones(1), torch.ones(1) > 0),
            "a MaskedTensor cannot be sent",
        ),
        (lambda: torch.nested.nested_tensor([torch.ones(1)], layout=torch.jagged), "a NestedTensor cannot"),
        (lambda: torch.nested.nested_tensor([torch.ones(1)]), "nested tensor cannot be sent"),
    ],
)
def test_what_cannot_be_rebuilt_is_refused_by_name(make, message):
    with pytest.raises(StokerError, match=message):
        list(BatchQueue(range(1), loaders=0, collate_fn=lambda _: make()))


def test_a_save_never_fails_on_a_subclass_whose_plain_value_can_be_saved():
    saved = nest.loads(nest.dumps([having(Tokens(torch.ones(2), 2), tokenizer=object()), Label.CAT]))
    assert type(saved[0]) is list and saved[0][0].tolist() == [1, 1] and saved[1] is Label.CAT


def test_a_class_that_only_the_loader_defines_arrives_as_its_base_unless_that_would_differ():
    def collate(ids):
        class Plain(list):
            pass

        class Reversed(list):
            def __getitem__(self, i):
                return super().__getitem__(-1 - i)

        return Reversed([1, 2]) if ids[0] else [Plain([1]), enum.IntEnum("Local", "A").A]

    with BatchQueue(range(2), loaders=1, collate_fn=collate) as queue:
        batches = iter(queue)
        assert repr(next(batches)) == "[[1], 1]"
        with pytest.raises(StokerError, match="Reversed is not defined in this process"):
            next(batches)


def test_named_tuples_of_one_name_are_told_apart_by_their_fields():
    batch = [namedtuple("Row", "a")(1), namedtuple("Row", "a b")(1, 2)]
    assert list(map(type, nest.loads(nest.dumps(batch)))) == list(map(type, batch))


def test_the_newest_definition_of_a_local_class_is_used():
    for _ in range(2):

        class Colour(enum.IntEnum):
            RED = 1

        with BatchQueue([Colour.RED], loaders=1, collate_fn=list) as queue:
            assert next(iter(queue))[0] is Colour.RED


@pytest.mark.parametrize(
    ("module", "name"),
    [("antigravity", "Thing"), ("os", "system"), ("subprocess", "Popen"), ("builtins", "list")],
)
def test_a_peer_can_name_only_a_subclass_of_the_values_type_and_causes_no_import(module, name):
    with pytest.raises(nest.Malformed, match="is not defined"):
        nest.unpack(msgpack.packb([11, module, name, True, "true", [2]]), nest.allocate(0))
    assert "antigravity" not in sys.modules


def test_a_batchs_digests_are_those_that_checkpoints_hold():
    batch = {
        "x": torch.arange(3).bfloat16(),
        "rest": [np.int8([1]), {"b": 1.5, "a": None}, "s", b"b", Label.CAT],
    }
    assert batch_digests(batch) == {"batch['x']": "38d06ed4b0a5d2d4", "batch['rest']": "c4c0f527999cea2b"}
    batch["rest"][1] = {"a": None, "b": 1.5}
    assert batch_digests(batch) == batch_digests(nest.loads(nest.dumps(batch)))
    assert len({batch_digests([one])["batch[0]"] for one in examples()}) == len(examples()) - 1  # two are 3
