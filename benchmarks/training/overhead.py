"""What the trainer adds to a step that is nearly all Python: one rank, and a model of 72 parameters."""

import itertools
import sys
import tempfile
from functools import partial

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

from benchmarks.harness.processes import start_unsuspended
from benchmarks.harness.sampling import Samples, interleave
from benchmarks.harness.settings import Settings
from benchmarks.harness.step_timer import StepTimer
from benchmarks.harness.tables import compare, show
from benchmarks.training.jobs import NEVER
from trainer import Job, Loss

_BATCH_SIZE = 8


def overhead(settings: Settings) -> dict[str, Samples]:
    loop = [sys.executable, "-m", __name__]
    with tempfile.TemporaryDirectory(prefix="bench-") as out:
        commands = {
            "Stoker": [sys.executable, "-m", "trainer.main", f"{__name__}:job", f"--out={out}"],
            "plain loop, batches ready": [*loop, "ready"],
            "plain loop, DataLoader with no workers": [*loop, "inline"],
        }
        with start_unsuspended(commands) as started:
            samplers = {
                name: partial(process.measure, seconds=settings.seconds) for name, process in started.items()
            }
            samples = interleave(samplers, 3 * settings.rounds)
    show("overhead", samples, {"rate": "steps/s", "step_ms": "ms a step"})
    compare(samples, "Stoker", "plain loop, batches ready", "step_ms", most=1.5)
    compare(samples, "Stoker", "plain loop, DataLoader with no workers", "step_ms")
    return {"overhead": samples}


def _points() -> TensorDataset:
    inputs = torch.randn(100_000, 8)
    return TensorDataset(inputs, inputs.flip(1))


def job() -> Job:
    timer = StepTimer()

    def loss(model: nn.Module, batch: list[Tensor]) -> Loss:
        timer.tick()
        return Loss((model(batch[0]) - batch[1]).square().sum(), len(batch[0]))

    defaults = {"steps": NEVER, "batch.size": _BATCH_SIZE, "report.every": 1000, "device": "cpu"}
    return Job(model=lambda: nn.Linear(8, 8), train=_points, loss=loss, defaults=defaults)


def _plain_loop(source: str) -> None:
    points, model, timer = _points(), nn.Linear(8, 8), StepTimer()
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    loader = DataLoader(points, _BATCH_SIZE, shuffle=True)
    epochs = itertools.repeat(list(loader) if source == "ready" else loader)
    for inputs, targets in itertools.chain.from_iterable(epochs):
        timer.tick()
        ((model(inputs) - targets).square().sum() / len(inputs)).backward()
        optimizer.step()
        optimizer.zero_grad()


if __name__ == "__main__":
    _plain_loop(sys.argv[1])
