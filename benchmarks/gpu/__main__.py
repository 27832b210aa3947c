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
from benchmarks.gpu.transfer import BATCH_SIZE
from benchmarks.harness.processes import start_unsuspended
from benchmarks.harness.sampling import Samples, interleave, median
from benchmarks.harness.settings import Settings
from benchmarks.harness.tables import compare, show
from loader_workers.resources import cores

_CLASSES = 10
_GRAPHS = "--cuda_graphs=true"


def _write_tokens(folder: Path, toy: bool) -> None:
    generator = np.random.default_rng(0)
    generator.integers(GPT2["vocabulary"], size=1 << (14 if toy else 24), dtype=np.uint16).tofile(
        folder / "tokens"
    )


def _write_photos(folder: Path, toy: bool) -> None:
    generator = np.random.default_rng(0)
    for label in range(_CLASSES):
        images = folder / "images" / str(label)
        images.mkdir(parents=True)
        # Enlarged noise compresses about as a photo does. Hard links make an epoch long at no cost.
        noise = Image.fromarray(generator.integers(256, size=(120, 160, 3), dtype=np.uint8))
        noise.resize((500, 375), Image.Resampling.BICUBIC).save(images / "0.jpg", quality=90)
        for number in range(1, 2 if toy else 5000):
            (images / f"{number}.jpg").hardlink_to(images / "0.jpg")


def _measure(
    title: str, commands: Mapping[str, Sequence[object]], settings: Settings, compiled: bool = False
) -> Samples:
    with start_unsuspended(commands, first_alone=compiled and not settings.toy) as started:
        samplers = {
            name: partial(process.measure, seconds=settings.seconds) for name, process in started.items()
        }
        samples = interleave(samplers, settings.rounds)
    show(title, samples, {"rate": "steps/s", "step_ms": "ms a step"})
    return samples


def _stoker(folder: Path, settings: Settings, job: str, *options: str) -> list[str]:
    """A toy run is on the CPU, and so has no graphs."""
    given = [f"--job.toy={settings.toy}", *(one for one in options if not (settings.toy and one == _GRAPHS))]
    out = tempfile.mkdtemp(prefix="run-", dir=folder)
    return [sys.executable, "-m", "trainer.main", f"benchmarks.gpu.{job}", *given, f"--out={out}"]


def _plain(module: str, *arguments: object) -> list[object]:
    return [sys.executable, "-m", f"benchmarks.gpu.{module}", *arguments]


def _short_step(name: str, folder: Path, settings: Settings) -> None:
    stoker = partial(_stoker, folder, settings, "short_steps:job", f"--job.model={name}")
    commands: dict[str, Sequence[object]] = {"Stoker, graphs": stoker(_GRAPHS), "Stoker": stoker()}
    for source in "BatchQueue", "DataLoader", "ready", *["captured"] * (not settings.toy):
        commands[f"plain loop, {source}"] = _plain("short_steps", name, source, settings.toy)
    samples = _measure(name, commands, settings.with_longer_samples(0.5))
    compare(samples, "Stoker, graphs", "plain loop, ready", least=3)
    compare(samples, "Stoker", "plain loop, DataLoader", least=1)
    compare(samples, "Stoker", "plain loop, ready")
    compare(samples, "plain loop, BatchQueue", "plain loop, DataLoader", least=1)


def _gpt(rows: int, folder: Path, settings: Settings) -> None:
    _write_tokens(folder, settings.toy)
    stoker = partial(_stoker, folder, settings, "loops:gpt", f"--job.data={folder}", f"--job.rows={rows}")
    commands = {
        "Stoker": stoker(),
        "Stoker, graphs": stoker(_GRAPHS),
        "plain loop": _plain("loops", "gpt", folder, settings.toy, rows),
    }
    if rows > 8:  # three candidates would not fit in 80 GB
        del commands["Stoker, graphs"]
    samples = _measure(f"gpt, {rows} rows", commands, settings, compiled=True)
    for name in list(commands)[:-1]:
        compare(samples, name, "plain loop", least=0.98)
    _show_mfu(folder, samples)


def _resnet(folder: Path, settings: Settings) -> None:
    _write_photos(folder, settings.toy)
    stoker = partial(_stoker, folder, settings, "loops:resnet", f"--job.data={folder}")
    commands = {
        "Stoker": stoker(),
        "Stoker, graphs": stoker(_GRAPHS),
        "Stoker, graphs, decoded on the GPU": stoker(_GRAPHS, "--job.decoder=device"),
        "DataLoader": _plain("loops", "resnet", folder, settings.toy, "pillow"),
        "DataLoader, Stoker's decoder": _plain("loops", "resnet", folder, settings.toy, "turbo"),
    }
    samples = _measure("resnet", commands, settings, compiled=True)
    for name in list(commands)[:3]:
        compare(samples, name, "DataLoader", least=1.5)


def _transfer(folder: Path, settings: Settings) -> None:
    counts = [1] if settings.toy else sorted({max(1, cores() * quarters // 4) for quarters in (1, 2, 3)})
    commands = {
        f"{source}, {count} workers": _plain("transfer", source, count, "cpu" if settings.toy else "cuda")
        for source in ("BatchQueue", "DataLoader")
        for count in counts
    }
    samples = _measure(f"batches of {BATCH_SIZE} images", commands, settings.with_longer_samples(0.5))
    ours, theirs = (
        max(
            (name for name in samples if name.startswith(source)),
            key=lambda name: median(samples[name], "rate"),
        )
        for source in ("BatchQueue", "DataLoader")
    )
    compare(samples, ours, theirs, least=8)


_WORKLOADS = {
    "mlp": partial(_short_step, "mlp"),
    "resnet18": partial(_short_step, "resnet18"),
    "resnet": _resnet,
    "gpt": partial(_gpt, 8),
    "gpt32": partial(_gpt, 32),
    "transfer": _transfer,
}


def _show_mfu(folder: Path, samples: Samples) -> None:
    """The run's own MFU includes the pauses between samples, so rescale it to the measured step rates."""
    lines = (line for path in folder.glob("run-*/metrics.jsonl") for line in path.read_text().splitlines())
    reports = map(json.loads, lines)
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
            _WORKLOADS[name](Path(folder), settings)


if __name__ == "__main__":
    main()
