"""`--profile`: a torch.profiler trace of each range of steps, with the phases named in it."""

import logging
from contextlib import ExitStack
from pathlib import Path

from torch.profiler import profile, record_function

from loader_workers import StokerError
from trainer.progress import RunProgress
from trainer.ranks.timer import PhaseTimer
from trainer.step_ranges import StepRanges, describe

log = logging.getLogger("stoker")


class StepProfiler:
    """Each rank writes its own traces. A step's span includes the reports, validation and saves after it."""

    def __init__(
        self, steps: StepRanges, folder: Path, rank: int, progress: RunProgress, timer: PhaseTimer
    ) -> None:
        self._steps, self._folder, self._rank, self._timer = steps, folder, rank, timer
        self._profile: profile | None = None
        self._first, self._progress = 0, progress
        self._step_span, self._phase_span = ExitStack(), ExitStack()

    def before_step(self, step: int) -> None:
        if not self._steps.around(step):
            return self.close()
        self._phase_span.close()
        self._step_span.close()
        if not self._profile:
            self._profile, self._first = profile(record_shapes=True), step
            self._profile.start()
            self._timer.on_enter = self._enter_phase
        self._step_span.enter_context(record_function(f"step {step}"))

    def close(self) -> None:
        """Write the trace that is under way, if there is one."""
        if not (finished := self._profile):
            return
        self._profile = self._timer.on_enter = None
        self._phase_span.close()
        self._step_span.close()
        finished.stop()
        last = max(self._first, self._progress.step)
        path = self._folder / f"steps-{self._first}-to-{last}-rank-{self._rank}.pt.trace.json"
        self._folder.mkdir(parents=True, exist_ok=True)
        finished.export_chrome_trace(str(path))
        if not path.exists():  # the profiler only prints its errors
            raise StokerError(f"cannot write {path}")
        log.info(f"wrote a trace of {describe((self._first, last))} to {path}")

    def _enter_phase(self, phase: str) -> None:
        self._phase_span.close()
        self._phase_span.enter_context(record_function(phase))
