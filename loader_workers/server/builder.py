"""Builds the batch that a permit describes. This is the only code that touches a data set."""

from contextlib import suppress
from typing import Any

import numpy as np
from torch.utils.data import ConcatDataset, IterableDataset

from loader_workers import context
from loader_workers.errors import StokerError, explain
from loader_workers.plan.global_rng import seed_everything
from loader_workers.plan.indexed import KIND
from loader_workers.protocol import messages
from loader_workers.protocol.messages import Permit
from loader_workers.protocol.nest import Packed, allocate
from loader_workers.server.collate import default_collate, is_plain_tensor_dataset, pick_rows
from loader_workers.stream import DataSpec, Stream


def describe(name: str, stream: Stream, dataset: Any) -> dict[str, Any]:
    """What a rank needs to know of a data set, to plan it and to tell it from another."""
    sized = hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__")
    if isinstance(dataset, IterableDataset) or not sized:
        raise StokerError(
            f"the {name} data set, a {type(dataset).__name__}, needs __len__ and __getitem__; "
            "data with no length, such as an IterableDataset, is not supported"
        )
    if not len(dataset):
        raise StokerError(f"the {name} data set is empty")
    parts = dataset.datasets if isinstance(dataset, ConcatDataset) else [dataset]
    owners = [dataset] if hasattr(dataset, "fingerprint") else parts
    return {
        "length": len(dataset),
        "parts": [len(part) for part in parts],  # type: ignore[arg-type]
        "fingerprint": "+".join(str(one.fingerprint()) for one in owners if hasattr(one, "fingerprint")),
        "collate": getattr(stream.collate, "__name__", "a callable object")
        if stream.collate
        else "the default",
    }


class Builder:
    def __init__(self, spec: DataSpec) -> None:
        self._spec = spec
        self._datasets = {}
        for name, stream in spec.streams.items():
            seed_everything(0)  # a factory that draws its data gives the same on every host
            self._datasets[name] = stream.factory()
        self._tensor_datasets = {
            name for name, data in self._datasets.items() if is_plain_tensor_dataset(data)
        }
        streams = {name: describe(name, spec.streams[name], data) for name, data in self._datasets.items()}
        self.hello = messages.Hello(messages.PROTOCOL, "", 1, spec.job, dict(spec.options), streams)

    def build(self, permit: Permit, learned: Any) -> tuple[Packed, list[int]]:
        """The permit's answer, and the examples that it had to skip."""
        if permit.plan != KIND or permit.stream not in self._datasets:
            raise StokerError(f"this loader has no stream {permit.stream!r} with a plan {permit.plan!r}")
        token = context.active.set(context.Context(permit.seed, permit.epoch, permit.values, learned))
        try:
            if permit.task == "batch":
                packed, skipped = self._batch(permit)
            else:
                packed, skipped = Packed(self._task(permit)), []
        finally:
            context.active.reset(token)
        if packed.size > messages.MAX_BATCH_BYTES or len(packed.tree) > messages.MAX_HEADER_BYTES // 2:
            raise StokerError(
                f"{permit} has {packed.size} bytes of tensors and {len(packed.tree)} of other data; the "
                f"limits are {messages.MAX_BATCH_BYTES} and {messages.MAX_HEADER_BYTES // 2}. "
                "Use smaller batches"
            )
        return packed, skipped

    def _task(self, permit: Permit) -> Any:
        seed_everything(permit.seed)
        dataset, lengths = self._datasets[permit.stream], self._spec.streams[permit.stream].lengths
        if permit.task == "learn" and self._spec.learn:
            return self._spec.learn(dataset)
        if permit.task == "lengths" and lengths:
            found = np.asarray(lengths(dataset))
            if found.dtype.kind not in "iu" or found.ndim > 2 or found.min(initial=0) < 0:
                raise StokerError(f"the lengths of {permit.stream} must be whole numbers, none negative")
            if found.ndim and len(found) != len(dataset):
                raise StokerError(f"{permit.stream} has {len(dataset)} examples but {len(found)} lengths")
            return found.astype(np.min_scalar_type(found.max()))
        if permit.task == "repeatable":
            return self._content(permit) == self._content(permit)
        raise StokerError(f"this loader's job cannot run the task {permit}")

    def _content(self, permit: Permit) -> bytes:
        packed, _ = self._batch(permit)
        memory = allocate(packed.size)
        packed.write(memory)
        return packed.tree + memory.tobytes()

    def _batch(self, permit: Permit) -> tuple[Packed, list[int]]:
        ids = permit.examples
        skipped: list[int] = []
        while ids:
            reading: list[int] = []
            try:
                return Packed(self._collated(permit, ids, reading)), skipped
            except Exception as error:
                example, cause = (reading[0], error) if reading else self._failing_example(permit, ids, error)
            if not permit.may_skip:
                raise StokerError(f"example {example} of {permit.stream} failed: {explain(cause)}")
            skipped.append(example)
            ids = [other for other in ids if other != example]
        return Packed(None), skipped

    def _collated(self, permit: Permit, ids: list[int], reading: list[int]) -> Any:
        """If one example's own read raises, `reading` is left holding its id."""
        dataset, collate = self._datasets[permit.stream], self._spec.streams[permit.stream].collate
        if not collate and permit.stream in self._tensor_datasets:
            return pick_rows(dataset, ids)
        seed_everything(permit.seed)
        if getattr(dataset, "__getitems__", None):
            examples = dataset.__getitems__(ids)
        else:
            examples = []
            try:
                for example in ids:
                    examples.append(dataset[example])
            except Exception:
                reading.append(ids[len(examples)])
                raise
        return (collate or default_collate)(examples)

    def _failing_example(self, permit: Permit, ids: list[int], error: Exception) -> tuple[int, Exception]:
        for example in ids:
            try:
                self._collated(permit, [example], [])
            except Exception as alone:
                return example, alone
        shown = ", ".join(map(str, ids[:8])) + ", ..." * (len(ids) > 8)
        raise StokerError(
            f"{permit} (examples {shown}) failed, though no example does alone: {explain(error)}"
        )

    def try_alone(self, permit: Permit, learned: Any, example: int) -> None:
        """Build one example of a batch, to see whether the process survives it."""
        with suppress(Exception):
            self.build(permit._replace(ids=np.array([example], "<i8").tobytes()), learned)
