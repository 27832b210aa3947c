"""The model, the data and the loss. torchft's environment runs them too, so this does not import Stoker."""

import time
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor, nn
from torch.utils.data import Dataset, IterableDataset

from benchmarks.faults.recovery import trace

BATCH_SIZE = 32
STEPS_PER_EPOCH = 500
EXAMPLES = STEPS_PER_EPOCH * trace.RANKS * BATCH_SIZE
LEARNING_RATE = 2**-10  # a power of two, so that `Model.clock` gathers no rounding error
STEP_SECONDS = 0.02
_SLEEP_SECONDS = 0.016  # the rest of a step is real work
_FEATURES = 16

Example = tuple[Tensor, Tensor, int]


class Rows(Dataset):
    def __init__(self) -> None:
        self._x = torch.randn(EXAMPLES, _FEATURES, generator=torch.Generator().manual_seed(0))
        self._y = self._x.sum(1).tanh()

    def __len__(self) -> int:
        return EXAMPLES

    def __getitem__(self, i: int) -> Example:
        return self._x[i], self._y[i], i


class StreamedRows(IterableDataset):
    """Has no `state_dict`, so a trainer that loses its place must read the epoch again up to there."""

    def __init__(self) -> None:
        self._rows = Rows()

    def __iter__(self) -> Iterator[Example]:
        return (self._rows[i] for i in range(EXAMPLES))


class Model(nn.Module):
    """An MLP whose weights tell how many updates they have had, so that no trainer is asked for the step.

    The gradient of `clock` is always -1. AdamW without weight decay raises it by the learning rate each time.
    """

    def __init__(self) -> None:
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(_FEATURES, 64), nn.Tanh(), nn.Dropout(0.1), nn.Linear(64, 1))
        self.clock = nn.Parameter(torch.zeros(1))

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        return self.layers(x).squeeze(1), self.clock.sum()


def summed_loss(model: nn.Module, batch: Sequence[Tensor]) -> Tensor:
    x, y, ids = batch
    predicted, clock = model(x)
    trace.note(round(clock.item() / LEARNING_RATE), ids.tolist())
    time.sleep(_SLEEP_SECONDS)
    return ((predicted - y).square() - (clock - clock.detach())).sum()
