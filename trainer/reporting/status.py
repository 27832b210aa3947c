"""A run's latest results, which `status.json`, `/status` and `/metrics` show."""

import threading
from collections.abc import Callable, Mapping
from dataclasses import asdict
from time import time
from typing import Any

from trainer.mirror.uploader import MirrorStatus, Uploader
from trainer.progress import RunProgress
from trainer.reporting.diagnosis import Diagnosis, Usage, diagnose
from trainer.reporting.setbacks import Setbacks
from trainer.storage.checkpoint_writer import CheckpointWriter
from trainer.storage.records import STATUS
from trainer.storage.run_folder import RunFolder, to_json

Best = Callable[[], tuple[float, int] | None]
"""Gives the best validation score and its step."""


class RunStatus:
    """The HTTP server's thread reads this object, so its containers are replaced and never changed."""

    def __init__(
        self,
        progress: RunProgress,
        target_steps: int | None,
        best: Best,
        setbacks: Setbacks,
        folder: RunFolder | None,
        checkpoints: CheckpointWriter | None,
        uploader: Uploader | None = None,
    ) -> None:
        """Only rank 0 has the folders."""
        self.target_steps = target_steps
        """None for epochs of a stream with no length."""
        self.reported: dict[str, float] = {}
        self._diagnosis: Diagnosis | None = None
        self.metrics_urls: list[str] = []
        self.stopped_by: str | None = None
        """`--time_limit` or a signal's name, if either has stopped the run before its end."""
        self.setbacks = setbacks
        self.amendments: list[dict[str, Any]] = []
        self.frozen: dict[int, str] = {}
        """The host of each rank that has gone silent."""
        self._state, self._error = "running", ""
        self._writing = threading.Lock()  # the watchdog's thread writes too
        self._progress, self._best, self._folder, self._checkpoints = progress, best, folder, checkpoints
        self._uploader = uploader
        self._usages: list[Usage] = []

    @property
    def diagnosis(self) -> Diagnosis | None:
        """That of the last report, which no longer holds while a rank is frozen."""
        return None if self.frozen else self._diagnosis

    @property
    def latest_checkpoint(self) -> tuple[int, float] | None:
        """The newest checkpoint's step, and when it was written."""
        return self._checkpoints.folder.latest if self._checkpoints else None

    @property
    def mirror(self) -> MirrorStatus | None:
        return self._uploader.status() if self._uploader else None

    def update_reported(self, values: Mapping[str, float]) -> None:
        self.reported = {**self.reported, **values}

    def update_diagnosis(self, usages: list[Usage]) -> Diagnosis:
        self._usages, self._diagnosis = usages, diagnose(usages)
        return self._diagnosis

    def write(self, state: str | None = None, error: str = "") -> None:
        """Without a `state`, the run stays in its state."""
        with self._writing:
            self._state, self._error = state or self._state, error or self._error
            if self._folder:
                self._folder.replace(STATUS, self.to_json())

    def write_unless_saving(self) -> None:
        """Replacing a file can block until the disk has written the whole checkpoint."""
        if self._checkpoints and not self._checkpoints.busy:
            self.write()

    def to_json(self) -> bytes:
        best, saved, mirror = self._best(), self.latest_checkpoint, self.mirror
        status = {
            "state": self._state,
            "error": self._error or None,
            "stopped_by": self.stopped_by,
            "updated": time(),
            "step": self._progress.step,
            "target_steps": self.target_steps,
            "epoch": self._progress.epoch,
            "restarts": self._progress.restarts,
            **self.setbacks.for_status(),
            "frozen": [{"rank": rank, "host": host} for rank, host in self.frozen.items()],
            "amendments": [
                {key: one[key] for key in ("label", "step", "changes")} for one in self.amendments
            ],
            "metrics": self.metrics_urls,
            "reported": self.reported,
            "best": best and {"score": best[0], "step": best[1]},
            "checkpoint_step": saved and saved[0],
            "mirror": mirror and asdict(mirror),
            "cache": self._cache(),
            "diagnosis": self.diagnosis and asdict(self.diagnosis),
            "usage": [asdict(usage) for usage in self._usages],
        }
        return to_json(status).encode()

    def _cache(self) -> dict[str, int] | None:
        usages = self._usages
        hits, misses = sum(one.cache_hits for one in usages), sum(one.cache_misses for one in usages)
        if not hits + misses:
            return None
        size, full = max(one.cache_bytes for one in usages), any(one.cache_full for one in usages)
        return {"hits": hits, "misses": misses, "bytes": size, "full": full}
