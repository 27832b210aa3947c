"""Hides FSDP's padding from a job's own step."""

import operator
from collections.abc import Collection, Sequence
from typing import Any

from loader_workers.reader.base import Batches


class HiddenPadding:
    """`run.batches` gives only the real batches, and `run.update` gets the padding back."""

    def __init__(self) -> None:
        self._step = -1
        self._lists: list[tuple[Sequence[Any], Batches]] = []  # this step's, as given and with the padding

    def hide(self, batches: Batches, step: int) -> Sequence[Any]:
        if step != self._step:
            self._step, self._lists = step, []
        self._lists.append((real := batches[: batches.real], batches))
        return real

    def restore(self, batches: Sequence[Any]) -> tuple[Sequence[Any], Collection[int]]:
        """The batches with their padding, and the padding's positions. A list of the job's own gets none."""
        for real, padded in self._lists:
            if batches is real and len(real) == padded.real and all(map(operator.is_, real, padded)):
                return padded, range(padded.real, len(padded))
        return batches, ()
