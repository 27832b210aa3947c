"""Labelled images from WebDataset tars, where a sample is the members that share a name."""

import json
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

from loader_workers import StokerError, current
from loader_workers.data.images import SUFFIXES
from loader_workers.data.shards import Shards, Source
from trainer.recipes.classify.decoders import Decoder, decoder_of, read_crop
from trainer.recipes.sharded import Location, is_held_out, readable

HELD_OUT_IMAGES = 5000
"""The most held-out images to validate on, since finding all of them means reading all the shards."""
MAX_CLASSES = 100_000
_LABELS = ("cls", "json.label", "json.cls", "json.class", "json", "txt")
_NUMBER = re.compile(r"[0-9]{1,18}")

Sample = Mapping[str, Any]


class Samples:
    """The data of `--job.shards`. Only loaders call `train`, `valid` and `learn`, which open files."""

    def __init__(
        self,
        shards: Location,
        valid: Location | None,
        held_out: float,
        label: str | None,
        classes: Sequence[str] | None,
        size: int,
        decoder: Decoder | None,
    ) -> None:
        self._decoder = decoder
        self._shards, self._valid, self._held_out, self._size = shards, valid, held_out, size
        self._labels = (label.removeprefix("."),) if label else _LABELS
        self._classes = None if classes is None else _names(classes)

    def train(self) -> Source:
        samples: Source = Shards(str(self._shards), shuffle=True)
        if not self._valid:
            samples = samples.filter(lambda sample: not self._is_held_out(sample))
        return samples.map(partial(self._example, augment=True))

    def valid(self) -> Source:
        samples: Source = Shards(str(self._valid or self._shards), shuffle=not self._valid)
        if not self._valid:  # shuffled, since the first rows of sorted shards have only a few classes
            samples = samples.filter(self._is_held_out).take(HELD_OUT_IMAGES)
        return samples.map(partial(self._example, augment=False))

    def learn(self, _: Source) -> dict[str, Any]:
        """Each class's index by name. Without `--job.classes`, the most common class too."""
        source = Shards(str(self._shards), shuffle=False)
        labelled = readable(source.map(lambda sample: (self._label(sample), self._is_held_out(sample))))
        if self._classes:
            if not self._valid and not any(held_out for _, held_out in labelled):
                raise self._too_few()
            return {"classes": {name: index for index, name in enumerate(self._classes)}}
        every, trained = Counter[str](), Counter[str]()
        for name, held_out in labelled:
            every[name] += 1
            trained[name] += not held_out
            if len(every) > MAX_CLASSES:
                break
        if len(every) < 2:
            raise StokerError(f"--job.shards has only the classes {list(every)}; it takes two or more")
        if len(every) > MAX_CLASSES or len(every) == every.total() > 20:
            raise StokerError(
                f"--job.shards has {len(every):,} labels in {every.total():,} samples, such as "
                f"{next(iter(every))!r:.60}, so they are not classes; say where the class is with --job.label"
            )
        if not self._valid and trained.total() in (0, every.total()):
            raise self._too_few()
        names = sorted(sorted(every), key=int) if all(map(_NUMBER.fullmatch, every)) else sorted(every)
        majority = names.index(max(names, key=trained.__getitem__))
        return {"classes": {name: index for index, name in enumerate(names)}, "majority": majority}

    def _too_few(self) -> StokerError:
        return StokerError(f"{self._shards} has too few images to hold out a fifth; give --job.valid")

    def _is_held_out(self, sample: Sample) -> bool:
        return not self._valid and is_held_out(_image_of(sample), self._held_out)

    def _example(self, sample: Sample, augment: bool) -> tuple[Any, int]:
        learned = current().learned
        index = _index_of(self._label(sample), learned["classes"])
        return read_crop(_image_of(sample), self._size, augment, decoder_of(self._decoder, learned)), index

    def _label(self, sample: Sample) -> str:
        for place in self._labels:
            value = _value_at(sample, place)
            if isinstance(value, int | str) and (name := str(value).strip()):
                return name
        raise StokerError(
            f"it has no number or name at {' or '.join(self._labels)} (its members are {_members(sample)}); "
            "say where the label is with --job.label EXTENSION or --job.label json.KEY"
        )


def _names(classes: Sequence[str]) -> list[str]:
    names = list(classes)
    if len(names) == 1 and _NUMBER.fullmatch(names[0]) and int(names[0]) <= MAX_CLASSES:
        names = [str(number) for number in range(int(names[0]))]
    if len(names) < 2 or len(set(names)) < len(names):
        raise StokerError(
            f"--job.classes must be a count from 2 to {MAX_CLASSES:,}, or different names as in [cat,dog]"
        )
    return names


def _index_of(label: str, indices: Mapping[str, int]) -> int:
    if label in indices:
        return indices[label]
    if _NUMBER.fullmatch(label):
        number = int(label)
        if str(number) in indices:  # it has leading zeros
            return indices[str(number)]
        if number < len(indices) and not _NUMBER.fullmatch(next(iter(indices))):
            return number  # the classes have names, and the shards hold their indices
    raise StokerError(f"the run was not started with a class {label!r:.60}")


def _value_at(sample: Sample, place: str) -> Any:
    """A member's text, or a value within its JSON. None if there is none."""
    head, in_json, keys = f"{place}.".partition("json.")
    extension = f"{head}json" if in_json else place
    content = sample.get(extension)
    if not isinstance(content, bytes):
        return content
    try:
        text = content.decode("utf-8-sig")
        value: Any = json.loads(text) if in_json else text
    except ValueError as error:
        raise StokerError(f"its {extension} cannot be read: {error}") from None
    for key in keys.split(".")[:-1]:
        value = value.get(key) if isinstance(value, dict) else None
    return value


def _image_of(sample: Sample) -> bytes:
    images = [name for name in sample if f".{name.lower()}".endswith(SUFFIXES)]
    plain = [name for name in images if "." not in name]  # `jpg`, and not the `mask.png` beside it
    if len(chosen := plain or images) != 1:
        raise StokerError(f"it must have one image, but its members are {_members(sample)}")
    return sample[chosen[0]]


def _members(sample: Sample) -> str:
    return ", ".join(name for name in sample if not name.startswith("__"))
