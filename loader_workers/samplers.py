"""Keeps `from loader_workers.samplers import ...` working. The samplers are in `plan/samplers.py`."""

from loader_workers.plan.samplers import Bootstrap, InOrder, Mix, Replacement, Shuffle
from loader_workers.stream import Sampler

__all__ = ["Bootstrap", "InOrder", "Mix", "Replacement", "Sampler", "Shuffle"]
