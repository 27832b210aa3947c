"""`--average.decay`: an exponential moving average (EMA) of the parameters."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from trainer.ranks.group import Group
from trainer.stateful import Stateful
from trainer.step.weights import broadcast_into


class WeightAverage(Stateful):
    """With no decay, it holds nothing and does nothing."""

    large = True

    def __init__(self, model: nn.Module, decay: float | None, group: Group) -> None:
        self._model, self._decay, self._group = model, decay or 0.0, group
        self._means = {one: one.detach().clone() for one in model.parameters()} if decay else {}

    @torch.no_grad()
    def update(self, parameters: Sequence[Tensor], updates: int, finite: Tensor) -> None:
        """After an optimizer's step. Without `finite` gradients it was skipped, and the average stays."""
        if self._means:
            # The decay warms up, or the initial weights would linger in the average.
            weight = finite * (1 - min(self._decay, (1 + updates) / (10 + updates)))
            for parameter in parameters:
                if parameter in self._means:
                    self._means[parameter].lerp_(parameter, weight.to(parameter.dtype))  # type: ignore[index]

    @contextmanager
    def applied(self) -> Iterator[None]:
        """Swap the averages into the model for a while."""
        self._swap()
        try:
            yield
        finally:
            self._swap()

    def state_dict(self) -> dict[str, Tensor]:
        named = self._model.named_parameters(remove_duplicate=False)
        return {name: self._means[one] for name, one in named if one in self._means}

    def load_state_dict(self, saved: Mapping[str, Tensor] | None) -> None:
        broadcast_into(self.state_dict(), saved, self._group)

    @torch.no_grad()
    def _swap(self) -> None:
        for parameter, mean in self._means.items():
            raw = parameter.clone()
            parameter.copy_(mean)
            mean.copy_(raw)
