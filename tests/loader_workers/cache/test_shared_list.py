"""`SharedList`. The oracle is a list."""

import copy
import pickle
import re
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from loader_workers import DataLoader, SharedList, StokerError

ITEMS = st.recursive(
    st.none() | st.integers() | st.text() | st.binary(),
    lambda inner: st.lists(inner) | st.dictionaries(st.text(), inner) | st.tuples(inner, inner),
    max_leaves=5,
)


def records(count):
    return ({"path": f"{number:0200}", "label": number} for number in range(count))


@given(st.lists(ITEMS, max_size=8), st.slices(10), st.integers(-10, 10))
def test_it_reads_like_a_list(items, part, index):
    shared = SharedList(iter(items))
    assert list(shared) == items and shared == items and len(shared) == len(items)
    assert shared[part] == items[part] and list(reversed(shared)) == items[::-1]
    assert [0] + shared + shared + [1] == [0, *items, *items, 1]  # noqa: RUF005
    if -len(items) <= index < len(items):
        assert shared[np.int64(index)] == items[index] and items[index] in shared
        assert shared.index(items[index]) == items.index(items[index])
    else:
        with pytest.raises(IndexError):
            shared[index]


def test_items_stand_alone_and_a_change_to_one_does_not_stay():
    same = {"boxes": [1]}
    shared = SharedList([same, same, [same, same]])
    shared[0]["boxes"].append(2)
    assert shared == [same, same, [same, same]]
    with pytest.raises(TypeError):
        shared[0] = same


def test_rows_of_a_tensor_do_not_each_hold_the_whole_tensor():
    table = torch.arange(200_000).view(2000, 100)
    shared = SharedList({"row": row} for row in table)
    assert torch.equal(shared[7]["row"], table[7]) and shared[7]["row"].untyped_storage().nbytes() == 800


def test_an_item_that_cannot_be_pickled_is_named():
    with pytest.raises(StokerError, match="SharedList cannot pickle item 1: "):
        SharedList([0, lambda: 1])


@pytest.mark.parametrize("count", [3, 10_000])
def test_it_can_be_copied_and_pickled(count):
    shared = SharedList(records(count))
    assert pickle.loads(pickle.dumps(shared)) == copy.deepcopy(shared) == list(records(count))


def test_spawned_workers_read_it():
    loader = DataLoader(SharedList(records(10_000)), 5000, num_workers=1, multiprocessing_context="spawn")
    assert torch.cat([batch["label"] for batch in loader]).tolist() == list(range(10_000))


class PrivateMegabytes:
    """Its one example is how much the worker's private memory grows while it reads every record."""

    def __init__(self, items):
        self.items = items

    def __len__(self):
        return 1

    def __getitem__(self, _):
        def private():
            return int(re.search(r"Private_Dirty: +(\d+)", Path("/proc/self/smaps_rollup").read_text())[1])

        before = private()
        assert sum(len(item["path"]) for item in self.items)
        return (private() - before) / 1000


def test_a_worker_does_not_copy_it_as_it_does_a_list():
    plain, shared = (
        float(*DataLoader(PrivateMegabytes(kind(records(100_000))), num_workers=1))
        for kind in (list, SharedList)
    )
    assert plain > 30 and shared < 3
