"""Compares each replayed step with what the run logged, so that a replay which strays says so."""

import logging
import math
from collections.abc import Mapping
from typing import Any

from trainer.reporting.console import number
from trainer.step.scaling import UpdateOutcome
from trainer.step.update import Updaters

log = logging.getLogger("stoker")

_TOLERANCE = 0.01
"""Relative to a logged number. Other devices and ranks round differently, and each step adds to the error."""
_NORM_OVER_LOSS = 100
"""Where rounding has moved the loss, it may have moved the gradient's norm this many times as far."""


class LogCheck:
    def __init__(
        self, logged: Mapping[tuple[int, str], tuple[float, float | None]], updaters: Updaters, last_step: int
    ) -> None:
        self.latest: dict[str, Any] | None = None
        self._logged, self._updaters, self._last_step = logged, updaters, last_step
        self._has_warned = False

    def after_step(self, step: int) -> None:
        compared = []
        for name, updater in self._updaters.items():
            history = updater.history
            if (logged := self._logged.get((step, name))) and history.latest_step == step:
                # Of several updates in a step, the run logs the update that it can read without waiting.
                replayed = history.known_outcome if history.known_step == step else history.outcome()
                compared.append({"step": step, **_compare(*logged, replayed)})
        if not compared:
            return
        found = self.latest = min(
            compared, key=lambda one: (one["agrees"], one["gradient_agrees"] is not False)
        )
        if not found["agrees"] and (not self._has_warned or step == self._last_step):
            self._has_warned = True
            log.warning(
                f"warning: the run had a loss of {number(found['loss'])} at step {step}, and the replay has "
                f"{number(found['replayed'])}. The code, the data or an option differs, "
                "or rounding has added up"
            )
        elif found["gradient_agrees"] is False and not self._has_warned:
            self._has_warned = True
            log.warning(
                f"warning: the gradient of step {step} was not the run's: its norm was "
                f"{number(found['gradient_norm'])} there and is {number(found['replayed_gradient_norm'])} "
                "here, though the losses agree. Unless the code has changed, that points to bad hardware"
            )


def _compare(loss: float, norm: float | None, replayed: UpdateOutcome) -> dict[str, Any]:
    drift = abs(replayed.loss - loss) / abs(loss) if loss and math.isfinite(loss + replayed.loss) else 0.0
    norm_tolerance = max(_TOLERANCE, _NORM_OVER_LOSS * drift)
    return {
        "loss": loss,
        "replayed": replayed.loss,
        "agrees": _agree(loss, replayed.loss, _TOLERANCE),
        "gradient_norm": norm,
        "replayed_gradient_norm": replayed.gradient_norm,
        "gradient_agrees": None if norm is None else _agree(norm, replayed.gradient_norm, norm_tolerance),
    }


def _agree(logged: float, replayed: float, tolerance: float) -> bool:
    if math.isnan(logged):
        return not math.isfinite(replayed)
    return math.isclose(logged, replayed, rel_tol=tolerance, abs_tol=1e-6)
