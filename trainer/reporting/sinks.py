"""Copies of a run's numbers and pictures, for TensorBoard and Weights & Biases."""

import json
import secrets
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np

from loader_workers import require
from loader_workers.credentials import hide
from loader_workers.store.disk import replacing

WANDB_FINISH_SECONDS = 60


def require_sinks(tensorboard: bool, wandb: str | None) -> None:
    """Raise if a sink that was asked for is not installed."""
    if tensorboard:
        require("tensorboard", "tensorboard")
    if wandb:
        require("wandb", "wandb")


class Sinks:
    """The sinks that a run asked for. A sink that fails is reported once and dropped; the run goes on."""

    def __init__(
        self,
        folder: Path,
        step: int | None,
        *,
        branch: str,
        tensorboard: bool,
        wandb: str | None,
        config: Mapping[str, Any],
        warn: Callable[[str], None],
    ) -> None:
        """`step` is the step of the folder's checkpoint that the run resumes from, if any.

        `branch` changes whenever the run goes back, and `wandb` is a project's name.
        """
        require_sinks(tensorboard, wandb)
        wanted: dict[str, Callable[[], _TensorBoard | _Wandb]] = {}
        if tensorboard:
            wanted["TensorBoard"] = lambda: _TensorBoard(folder / "tensorboard", step)
        if wandb:
            wanted["Weights & Biases"] = lambda: _Wandb(folder, step is not None, branch, wandb, config)
        self._warn = warn
        self._sinks: dict[str, _TensorBoard | _Wandb] = {}
        for name, start in wanted.items():
            with self._dropped_if_failing(name):
                self._sinks[name] = start()

    def close(self) -> None:
        while self._sinks:
            name, sink = self._sinks.popitem()
            with self._dropped_if_failing(name):
                sink.close()

    def write(self, step: int, values: Mapping[str, float | np.ndarray]) -> None:
        """An array is a picture: uint8, of shape (H, W) or (H, W, 3)."""
        for name, sink in list(self._sinks.items()):
            fresh = {key: value for key, value in values.items() if step > sink.last_step(key)}
            if fresh:
                with self._dropped_if_failing(name):
                    sink.write(step, fresh)

    @contextmanager
    def _dropped_if_failing(self, name: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._warn(f"{name} failed, so the run goes on without it: {type(error).__name__}: {error}")
            with suppress(Exception):
                self._sinks.pop(name).close()


class _TensorBoard:
    """Hides what an earlier attempt wrote after its last checkpoint, and writes those steps again."""

    def __init__(self, folder: Path, step: int | None) -> None:
        from torch.utils.tensorboard import SummaryWriter

        self._last: dict[str, int] = {}
        self._writer = SummaryWriter(str(folder), purge_step=0 if step is None else step + 1)

    def last_step(self, key: str) -> int:
        return self._last.get(key, -1)

    def write(self, step: int, values: Mapping[str, Any]) -> None:
        for key, value in values.items():
            if isinstance(value, np.ndarray):
                self._writer.add_image(key, value, step, dataformats="HWC"[: value.ndim])
            else:
                self._writer.add_scalar(key, value, step)
            self._last[key] = step
        self._writer.flush()  # A resumed run will not write again what came before its checkpoint.

    def close(self) -> None:
        self._writer.close()


class _Wandb:
    """W&B cannot take a point back, so a file records the last step sent for each metric.

    After a kill, the steps that are taken again have the values that were sent. After going back they have
    other values, so going back begins a new W&B run.

    W&B's own step only counts rows, and the charts use the training step. If the two were the same, a row
    could not be sent until the next step began, and a kill would lose it.
    """

    def __init__(
        self, folder: Path, resumes: bool, branch: str, project: str, config: Mapping[str, Any]
    ) -> None:
        import wandb

        self._image = wandb.Image
        self._file = folder / "wandb" / "sent.json"
        self._file.parent.mkdir(parents=True, exist_ok=True)
        self._sent: dict[str, Any] = {"id": secrets.token_hex(8), "rows": 0, "steps": {}}
        if resumes and self._file.exists():
            sent = json.loads(self._file.read_text())
            self._sent = sent if sent.get("branch", branch) == branch else self._sent
        self._sent["branch"] = branch
        with _secrets_hidden_in_argv():
            self._run = wandb.init(
                project=project,
                id=self._sent["id"],
                name=folder.resolve().name,
                dir=folder,
                resume="allow",
                config=dict(config),
                # W&B would otherwise take over the terminal, and wait for ever for a server that is gone.
                settings=wandb.Settings(console="off", quiet=True, finish_timeout=WANDB_FINISH_SECONDS),
            )
        self._run.define_metric("*", step_metric="step")

    def last_step(self, key: str) -> int:
        return self._sent["steps"].get(key, -1)

    def write(self, step: int, values: Mapping[str, Any]) -> None:
        number = self._sent["rows"]
        self._sent["rows"] += 1
        self._sent["steps"].update(dict.fromkeys(values, step))
        with replacing(self._file) as partial_file:
            partial_file.write_text(json.dumps(self._sent))
        row = {
            key: self._image(item) if isinstance(item, np.ndarray) else item for key, item in values.items()
        }
        self._run.log({**row, "step": step}, step=number, commit=True)

    def close(self) -> None:
        self._run.finish()


@contextmanager
def _secrets_hidden_in_argv() -> Iterator[None]:
    """W&B records the command line."""
    words, sys.argv = sys.argv, list(map(hide, sys.argv))
    try:
        yield
    finally:
        sys.argv = words
