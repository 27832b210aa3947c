"""Finds lockstep's padding in whatever list a job's own step makes of its batches."""

import logging
import operator
from collections.abc import Collection, Sequence
from typing import Any

from torch import Tensor
from torch.utils._pytree import tree_leaves

from loader_workers.protocol import data_classes
from trainer.data.reader import Batches

log = logging.getLogger("stoker")


class Padding:
    def __init__(self) -> None:
        self._step = -1
        self._lists: list[tuple[int, int]] = []  # this step's, each with its length and its real batches
        self._is_padding: dict[int, bool] = {}  # by the id of a tensor
        self._tensors: list[Tensor] = []  # so that no id is used again

    def note(self, batches: Batches, step: int) -> None:
        if step != self._step:
            self._step, self._lists, self._is_padding, self._tensors = step, [], {}, []
        self._lists.append((len(batches), batches.real))
        for position, batch in enumerate(batches):
            self._tensors += (tensors := tensors_in(batch))
            self._is_padding |= dict.fromkeys(map(id, tensors), position >= batches.real)

    def positions_in(self, batches: Sequence[Any], step: int) -> Collection[int]:
        """A batch is known by its tensors. If the job has made new ones, it is known by its position."""
        known = self._is_padding if step == self._step else {}
        found = [{known[id(one)] for one in tensors_in(batch) if id(one) in known} for batch in batches]
        if all(found):
            return [position for position, kinds in enumerate(found) if True in kinds]
        if isinstance(batches, Batches):
            return range(batches.real, len(batches))
        lists = self._lists if step == self._step else []
        if len(real := {real for length, real in lists if length == len(batches)}) == 1:
            return range(real.pop(), len(batches))
        if any(real < length for length, real in lists):
            log.warning(
                f"warning: step {step + 1} has padding for lockstep, which counts as data if `run.update` is "
                "given it in this form; give it one item for each of a stream's batches"
            )
        return [position for position, kinds in enumerate(found) if True in kinds]


class HiddenPadding:
    """For a job that has not asked for lockstep, and so must see only its real batches."""

    def __init__(self) -> None:
        self._step = -1
        self._lists: list[tuple[Sequence[Any], Batches]] = []  # this step's, as given and with the padding

    def hide(self, batches: Batches, step: int) -> Sequence[Any]:
        if step != self._step:
            self._step, self._lists = step, []
        self._lists.append((real := batches[: batches.real], batches))
        return real

    def restore(self, batches: Sequence[Any]) -> tuple[Sequence[Any], Collection[int]]:
        """With the padding, and its positions. A list of the job's own may hold anything, and gets none."""
        for real, padded in self._lists:
            if batches is real and len(real) == padded.real and all(map(operator.is_, real, padded)):
                return padded, range(padded.real, len(padded))
        return batches, ()


def tensors_in(batch: Any) -> list[Tensor]:
    tensors = []
    for leaf in tree_leaves(batch):
        if isinstance(leaf, Tensor):
            tensors.append(leaf)
        elif data_classes.is_instance(leaf):
            tensors += tensors_in(data_classes.attributes_of(leaf))
    return tensors
