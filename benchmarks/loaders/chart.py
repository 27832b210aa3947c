"""Draws docs/reference/performance.png from the samples that `python -m benchmarks tokens images` saved."""

import json
import sys
from pathlib import Path

import matplotlib.pyplot as plt

from benchmarks.harness.sampling import Samples, median
from benchmarks.harness.settings import ROOT
from benchmarks.harness.tables import number

_WORKLOADS = {"tokens": "tokens, 32×256 int64", "images": "images, 64×3×224×224 uint8"}


def _bars(axes: plt.Axes, samples: Samples) -> None:
    rates = dict(
        sorted(((name, median(taken, "rate")) for name, taken in samples.items()), key=lambda x: x[1])
    )
    colours = ["#d9541e" if name.startswith("BatchQueue") else "#9aa5b1" for name in rates]
    bars = axes.barh(list(rates), list(rates.values()), color=colours)
    axes.bar_label(bars, [number(rate) for rate in rates.values()], padding=3)
    axes.margins(x=0.15)
    axes.set_xticks([])
    axes.tick_params(length=0)
    axes.spines[["top", "right", "bottom"]].set_visible(False)


def main(folder: str = "runs/benchmarks") -> None:
    figure, panels = plt.subplots(1, 2, figsize=(10, 4), layout="constrained")
    for axes, (workload, title) in zip(panels, _WORKLOADS.items(), strict=True):
        _bars(axes, json.loads(Path(folder, f"{workload}.json").read_text())[workload])
        axes.set_title(title, loc="left", fontsize=10, fontweight="bold")
    figure.suptitle("Batches a second from two producers")
    figure.savefig(ROOT / "docs/reference/performance.png", dpi=110)


if __name__ == "__main__":
    main(*sys.argv[1:])
