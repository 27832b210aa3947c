"""How far a run has come."""

from dataclasses import asdict, dataclass
from typing import Any

from trainer.stateful import Stateful


@dataclass
class RunProgress(Stateful):
    step: int = 0
    """Steps finished."""
    epoch: int = 0
    """Epochs finished."""
    epoch_ended: bool = False
    """The latest step was the last of its epoch."""
    horizon: int = 0
    """The steps that the run was planned for at its first start, or 0 if they were not known."""
    restarts: int = 0

    def advance(self, epoch: int) -> None:
        """Count a step, after which `epoch` epochs are finished."""
        self.step, self.epoch_ended, self.epoch = self.step + 1, epoch > self.epoch, epoch

    def state_dict(self) -> dict[str, Any]:
        return asdict(self)

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        vars(self).update(saved)
