"""`python -m benchmarks.gpu`: the trainer against plain PyTorch loops on one GPU, with generated data."""

import argparse
import json
import sys
import tempfile
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path

import numpy as np
import torch
from PIL import Image

from benchmarks.gpu.loops import GPT2
from benchmarks.harness.processes import start_unsuspended
from benchmarks.harness.sampling import Samples, interleave, median
from benchmarks.harness.settings import Settings
from benchmarks.harness.tables import compare, show

_CLASSES = 10


def _write_data(folder: Path, toy: bool) -> None:
    generator = np.random.default_rng(0)
    generator.integers(GPT2["vocabulary"], size=1 << (14 if toy else 24), dtype=np.uint16).tofile(
        folder / "tokens"
    )
    for label in range(_CLASSES):
        images = folder / "images" / str(label)
        images.mkdir(parents=True)
        # Enlarged noise compresses about as a photo does. Hard links make an epoch long at no cost.
        noise = Image.fromarray(generator.integers(256, size=(120, 160, 3), dtype=np.uint8))
        noise.resize((500, 375), Image.Resampling.BICUBIC).save(images / "0.jpg", quality=90)
        for number in range(1, 2 if toy else 5000):
            (images / f"{number}.jpg").hardlink_to(images / "0.jpg")


def _measure(title: str, commands: Mapping[str, Sequence[object]], settings: Settings) -> Samples:
    with start_unsuspended(commands) as started:
        samplers = {
            name: partial(process.measure, seconds=settings.seconds) for name, process in started.items()
        }
        samples = interleave(samplers, settings.rounds)
    show(title, samples, {"rate": "steps/s", "step_ms": "ms a step"})
    return samples


def _recipe(name: str, folder: Path, settings: Settings) -> None:
    _write_data(folder, settings.toy)
    baseline, least = {"resnet": ("DataLoader", 1), "gpt": ("plain loop", 0.98)}[name]
    job = [f"benchmarks.gpu.loops:{name}", f"--job.data={folder}", f"--job.toy={settings.toy}"]
    commands = {
        "Stoker": [sys.executable, "-m", "trainer.main", *job, f"--out={folder / 'run'}"],
        baseline: [sys.executable, "-m", "benchmarks.gpu.loops", name, folder, str(settings.toy)],
    }
    samples = _measure(name, commands, settings)
    compare(samples, "Stoker", baseline, least=least)
    if name == "gpt":
        _show_mfu(folder / "run", samples)


def _short_step(name: str, folder: Path, settings: Settings) -> None:
    module = "benchmarks.gpu.short_steps"
    job = [f"{module}:job", f"--job.model={name}", f"--job.toy={settings.toy}"]
    commands = {"Stoker": [sys.executable, "-m", "trainer.main", *job, f"--out={folder}"]}
    for source in "BatchQueue", "DataLoader", "ready":
        commands[f"plain loop, {source}"] = [sys.executable, "-m", module, name, source, str(settings.toy)]
    samples = _measure(name, commands, settings.with_longer_samples(0.5))
    compare(samples, "Stoker", "plain loop, DataLoader", least=1)
    compare(samples, "Stoker", "plain loop, ready")
    compare(samples, "plain loop, BatchQueue", "plain loop, DataLoader", least=1)


_WORKLOADS = {"mlp": _short_step, "resnet18": _short_step, "resnet": _recipe, "gpt": _recipe}


def _show_mfu(run: Path, samples: Samples) -> None:
    """The run's own MFU includes the pauses between samples, so rescale it to the measured step rates."""
    metrics = run / "metrics.jsonl"
    reports = map(json.loads, metrics.read_text().splitlines() if metrics.exists() else [])
    report = next((report for report in reports if "train/mfu" in report), None)
    if report is None:
        print("- MFU: unknown, since the trainer does not know this device's peak")
        return
    mfu_at_one_step_a_second = report["train/mfu"] / report["train/steps_per_second"]
    for name, taken in samples.items():
        print(f"- MFU of {name}: {median(taken, 'rate') * mfu_at_one_step_a_second:.1%}")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(_WORKLOADS))
    parser.add_argument("--rounds", type=int, default=5, help="samples of each candidate")
    parser.add_argument("--seconds", type=float, default=6.0, help="the length of a sample")
    parser.add_argument("--toy", action="store_true", help="tiny models on the CPU, only to check it runs")
    options = vars(parser.parse_args())
    names, settings = options.pop("names") or list(_WORKLOADS), Settings(**options)
    if unknown := [name for name in names if name not in _WORKLOADS]:
        parser.error(f"there is no workload {unknown[0]}; choose from {', '.join(_WORKLOADS)}")
    if not settings.toy and not torch.cuda.is_available():
        raise SystemExit("torch finds no GPU; --toy runs the same code with tiny models on the CPU")
    print(
        "toy models on the CPU: these figures mean nothing" if settings.toy else torch.cuda.get_device_name()
    )
    for name in names:
        with tempfile.TemporaryDirectory(prefix="bench-") as folder:
            _WORKLOADS[name](name, Path(folder), settings)


if __name__ == "__main__":
    main()
