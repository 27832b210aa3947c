"""Which modules are in training mode, and which parameters require gradients."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from torch import nn

from trainer.stateful import Stateful


class FrozenParts(Stateful):
    """Parts that are in `eval()` and whose parameters are all frozen. The checkpoint says if they stay so."""

    def __init__(self) -> None:
        self._stay_in_eval = True

    def start_training(self, model: nn.Module) -> None:
        frozen = [part for part in model.modules() if not part.training and _is_frozen(part)]
        modes = {module: module.training for part in frozen for module in part.modules()}
        model.train()
        if self._stay_in_eval:
            _set_modes(modes)

    def state_dict(self) -> bool:
        return self._stay_in_eval

    def load_state_dict(self, saved: bool) -> None:
        self._stay_in_eval = saved


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """`model.eval()` for a while. Each module then returns to the mode that it had."""
    modes = {module: module.training for module in model.modules()}
    model.eval()
    try:
        yield
    finally:
        _set_modes(modes)


def _is_frozen(module: nn.Module) -> bool:
    return {one.requires_grad for one in module.parameters()} == {False}


def _set_modes(modes: Mapping[nn.Module, bool]) -> None:
    """`modes` lists parents first. This calls `train`, since some modules do more there than set a flag."""
    for module, training in modes.items():
        if module.training != training:
            module.train(training)


class ModelFlags(Stateful):
    """The flags that the job has changed since its `setup`, as when it unfreezes a layer at some step."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._initial = self._flags()

    def state_dict(self) -> dict[str, dict[str, bool]]:
        return {
            kind: {name: flag for name, flag in flags.items() if flag != self._initial[kind].get(name)}
            for kind, flags in self._flags().items()
        }

    def load_state_dict(self, saved: Mapping[str, Mapping[str, bool]]) -> None:
        modules = self._model.named_modules()
        _set_modes({one: saved["training"].get(name, one.training) for name, one in modules})
        for name, parameter in self._model.named_parameters():
            parameter.requires_grad_(saved["requires_grad"].get(name, parameter.requires_grad))

    def undo_changes(self) -> None:
        self.load_state_dict(self._initial)

    def _flags(self) -> dict[str, dict[str, bool]]:
        return {
            "training": {name: one.training for name, one in self._model.named_modules()},
            "requires_grad": {name: one.requires_grad for name, one in self._model.named_parameters()},
        }
