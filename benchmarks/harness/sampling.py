"""Candidates are measured in turn, so that drift in the machine's speed affects all of them alike."""

import statistics
from collections.abc import Callable, Mapping, Sequence

Sample = dict[str, float]
Samples = dict[str, list[Sample]]


def interleave(candidates: Mapping[str, Callable[[], Sample]], rounds: int) -> Samples:
    """One sample from each candidate in each round. Every other round runs backwards, to cancel drift."""
    samples: Samples = {name: [] for name in candidates}
    for round_ in range(rounds):
        for name in list(candidates)[:: -1 if round_ % 2 else 1]:
            samples[name].append(candidates[name]())
    return samples


def median(samples: Sequence[Sample], key: str) -> float:
    return statistics.median(sample[key] for sample in samples)
