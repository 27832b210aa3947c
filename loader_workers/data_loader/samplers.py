"""What can be known of a torch sampler: what it is made of, and when it draws random numbers."""

import dataclasses
import os
import zlib
from collections.abc import Mapping
from typing import Any

from torch.utils import data

from loader_workers.compat.torch_data import index_sampler

_DRAW_AT_FIRST_KEY = (
    data.SequentialSampler,
    data.SubsetRandomSampler,
    data.WeightedRandomSampler,
    data.DistributedSampler,
    range,
    tuple,
)
_MAX_PARTS = 64


def parts_of(loader: data.DataLoader) -> dict[str, Any]:
    """The loader's sampler and those that it wraps, by class name, which a new wrapper leaves alone."""
    parts: dict[str, Any] = {}
    waiting: list[Any] = [index_sampler(loader), loader.sampler]
    while waiting and len(parts) < _MAX_PARTS:
        part = waiting.pop(0)
        if not hasattr(part, "__dict__") or any(part is one for one in (loader.dataset, *parts.values())):
            continue
        name = type(part).__name__
        while name in parts:
            name += "'"
        parts[name] = part
        for key, value in vars(part).items():
            members = value if type(value) in (list, tuple) and "sampler" in key else [value]
            waiting += [one for one in members[:_MAX_PARTS] if _is_part(key, one)]
    return parts


def _is_part(name: str, value: Any) -> bool:
    # Lightning's DistributedSamplerWrapper keeps the user's sampler in a data set.
    return isinstance(value, data.Sampler) or (
        "sampler" in (name + type(value).__name__).lower() and not callable(value)
    )


def batches_unobserved(sampler: Any) -> int:
    """How many batches of keys can be drawn early with no effect that the user's program could see.

    An unknown sampler may follow the training or share a generator with it. Even `RandomSampler` draws
    from the user's generator once more as it ends, so the last batch never counts.
    """
    inner = sampler.sampler if type(sampler) is data.BatchSampler else sampler
    if type(inner) is data.RandomSampler:
        known = inner.generator is None or (not inner.replacement and len(inner) <= len(inner.data_source))
    else:
        known = type(inner) in _DRAW_AT_FIRST_KEY
    return len(sampler) - 1 if known else 0


def checksum(keys: Any) -> int:
    """The same in every process. Of an object, only its own whole numbers and strings count."""
    return zlib.crc32(ascii(_plain(keys, 0)).encode())


def _plain(key: Any, depth: int) -> Any:
    if key is None or type(key) in (int, str, bytes, float, bool, slice, range):
        return key
    if hasattr(key, "tolist"):
        key = key.tolist()
    elif isinstance(key, Mapping):
        key = list(key.items())
    elif dataclasses.is_dataclass(key):
        key = [getattr(key, field.name, None) for field in dataclasses.fields(key)]
    elif hasattr(key, "__dict__") and not isinstance(key, list | tuple | int | str | float | os.PathLike):
        key = [value for value in vars(key).values() if type(value) in (int, str, bytes)]
    if isinstance(key, list | tuple) and depth < 8:
        return [_plain(one, depth + 1) for one in key]
    return (
        str(key) if isinstance(key, int | str | float) or hasattr(key, "__fspath__") else type(key).__name__
    )
