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
        self.enabled = bool(decay)
        self._means = {one: one.detach().clone() for one in model.parameters()} if decay else {}

    @torch.no_grad()
    def update(self, parameters: Sequence[Tensor], updates: int, skip: Tensor | float) -> None:
        """After an optimizer's step. If that was skipped, the average stays."""
        parameters = [one for one in parameters if one in self._means]
        if not parameters:
            return
        means = [self._means[one] for one in parameters]  # type: ignore[index]
        # The decay warms up, or the initial weights would linger in the average.
        weight = 1 - min(self._decay, (1 + updates) / (10 + updates))
        if isinstance(skip, Tensor):  # `lerp` cannot take one weight on the device for a list of tensors
            changes = torch._foreach_sub(parameters, means)
            torch._foreach_mul_(changes, 1 - skip)
            torch._foreach_add_(means, changes, alpha=weight)
        elif not skip:
            torch._foreach_lerp_(means, parameters, weight)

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
