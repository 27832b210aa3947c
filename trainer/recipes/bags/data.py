"""The data sets: bags of vectors from an .npz file, from Fashion-MNIST, or generated."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from loader_workers import SharedList, StokerError, current
from loader_workers.data.arrays import fingerprint, read_npz
from loader_workers.data.fashion import CLASSES, fashion_mnist

UNLABELLED = -1


class BagBatch(NamedTuple):
    instances: Any
    """(bags, the largest bag's size, features)"""
    present: Any
    """(bags, the largest bag's size): False where `instances` is padding."""
    labels: Any
    """(bags, labels), True or False."""
    instance_labels: Any
    """Shaped as `present`. Used only for validation metrics, never in the loss."""


@dataclass(frozen=True)
class Bags:
    instances: np.ndarray
    instance_labels: np.ndarray
    members: Sequence[np.ndarray]
    """For each bag, its rows in `instances`."""
    labels: np.ndarray
    names: list[str]
    source: str

    def __len__(self) -> int:
        return len(self.members)

    def __getitem__(self, index: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        learned = current().learned
        if (self.names, self.instances.shape[1]) != (learned["names"], len(learned["mean"])):
            raise StokerError(f"{self.source} has other labels or features than the run was started with")
        rows = self.members[index]
        return self.instances[rows], self.labels[index], self.instance_labels[rows]

    def part(self, chosen: np.ndarray) -> "Bags":
        members = SharedList(rows for rows, kept in zip(self.members, chosen, strict=True) if kept)
        return replace(self, members=members, labels=self.labels[chosen])

    def fingerprint(self) -> str:
        members = list(self.members)
        layout = np.concatenate(members), np.array([len(rows) for rows in members])
        return fingerprint(self.instances, self.instance_labels, *layout, self.labels, np.array(self.names))


def collate(bags: list[tuple[np.ndarray, np.ndarray, np.ndarray]]) -> BagBatch:
    vectors, labels, instance_labels = zip(*bags, strict=True)
    sizes = np.array([len(bag) for bag in vectors])
    present = np.arange(sizes.max()) < sizes[:, None]
    instances = np.zeros((*present.shape, vectors[0].shape[1]), vectors[0].dtype)
    padded_labels = np.full(present.shape, UNLABELLED)
    instances[present], padded_labels[present] = np.concatenate(vectors), np.concatenate(instance_labels)
    return BagBatch(*map(torch.from_numpy, (instances, present, np.stack(labels), padded_labels)))


def learn(bags: Bags) -> dict[str, Any]:
    """The labels' names, and each feature's mean and standard deviation (`spread`)."""
    sample = bags.instances[np.concatenate(bags.members[:: 1 + len(bags) // 2000])].astype(np.float64)
    mean, std = sample.mean(0), sample.std(0)
    return {"names": bags.names, "mean": mean.tolist(), "spread": np.where(std > 0, std, 1).tolist()}


def read_bags(path: Path) -> Bags:
    arrays = read_npz(path, "instances", "labels", optional=["sizes", "names", "instance_labels"])
    instances, labels = arrays["instances"], arrays["labels"]

    def check(condition: object, name: str, what: str) -> None:
        if not condition:
            found = f"{arrays[name].dtype} of shape {arrays[name].shape}"
            raise StokerError(f"{path}: {name} ({found}) must be {what}")

    binary = labels.dtype.kind in "biuf" and np.isin(labels, (0, 1)).all()
    check(
        binary and labels.ndim == 2 and labels[:, 1:].size, "labels", "0 or 1, as (bags, two or more labels)"
    )
    count, classes = labels.shape
    padded = instances.ndim == 3 and len(instances) == count
    layout = (
        f"numbers, as ({count} bags, instances, features), or as (instances, features) with an array sizes"
    )
    shaped = padded or (instances.ndim == 2 and "sizes" in arrays)
    check(shaped and instances.size and instances.dtype.kind in "biuf", "instances", layout)

    sizes = arrays.get("sizes", np.full(count, instances.shape[1]))
    check(sizes.shape == (count,) and whole(sizes, 1), "sizes", f"{count} whole numbers, none below 1")
    sizes = sizes.astype(np.int64)
    if padded:
        check(sizes.max() <= instances.shape[1], "sizes", f"{instances.shape[1]} at most")
        starts = np.arange(count) * instances.shape[1]
    else:
        check(sizes.sum() == len(instances), "sizes", f"{len(instances)} in total")
        starts = sizes.cumsum() - sizes

    names = arrays.get("names", np.arange(classes))
    check(names.shape == (classes,) == np.unique(names).shape, "names", f"{classes} different names")
    instance_labels = arrays.get("instance_labels", np.full(instances.shape[:-1], UNLABELLED))
    fits = (
        instance_labels.shape == instances.shape[:-1]
        and whole(instance_labels, UNLABELLED)
        and instance_labels.max() < classes
    )
    check(fits, "instance_labels", f"numbers from -1 to {classes - 1}, as {instances.shape[:-1]}")
    return Bags(
        instances=as_vectors(instances.reshape(-1, instances.shape[-1]), path),
        instance_labels=instance_labels.reshape(-1).astype(np.int64),
        members=SharedList(np.arange(start, start + size) for start, size in zip(starts, sizes, strict=True)),
        labels=labels.astype(bool),
        names=[
            name.decode(errors="backslashreplace") if isinstance(name, bytes) else str(name)
            for name in names.tolist()
        ],
        source=str(path),
    )


def read_bag(path: Path, features: int) -> np.ndarray:
    """The instances of one bag, for prediction."""
    instances = read_npz(path, "instances")["instances"]
    if instances.shape[1:] != (features,) or not len(instances) or instances.dtype.kind not in "biuf":
        found = f"{instances.dtype} of shape {instances.shape}"
        raise StokerError(
            f"{path}: instances ({found}) must be one bag's numbers, as (instances, {features})"
        )
    return as_vectors(instances, path)


def whole(numbers: np.ndarray, least: int) -> bool:
    """Whether all the values are whole numbers of at least `least`."""
    return numbers.dtype.kind in "iuf" and bool(((numbers >= least) & (numbers % 1 == 0)).all())


def as_vectors(numbers: np.ndarray, path: Path) -> np.ndarray:
    try:
        with np.errstate(over="raise"):
            return numbers if numbers.dtype == np.uint8 else numbers.astype(np.float32, copy=False)
    except FloatingPointError:
        raise StokerError(
            f"{path}: instances holds {numbers.flat[np.abs(numbers).argmax()]}, which is infinite in "
            "float32; scale the features, or replace a value that stands for a missing one"
        ) from None


def default_bags(train: bool, generated: bool) -> Bags:
    """Bags of two to six random instances, labelled with the set of their classes."""
    rng = np.random.RandomState(int(train))  # RandomState gives the same numbers in every NumPy version
    if not generated and (fashion := fashion_mnist("train" if train else "test")):
        instances, classes = fashion[0].reshape(len(fashion[0]), -1), fashion[1]
        names, source = list(CLASSES), "Fashion-MNIST"
    else:  # three clusters to a class, for the sub-concepts to find
        centres = np.random.RandomState(2).randn(30, 32)
        clusters = rng.randint(30, size=20_000 if train else 4000)
        instances = (centres[clusters] + rng.randn(len(clusters), 32)).astype(np.float32)
        classes, names, source = clusters % 10, list("abcdefghij"), "the generated data"
    ends = rng.randint(2, 7, len(classes)).cumsum()
    members = np.split(rng.permutation(len(classes)), ends[ends < len(classes)])
    labels = np.stack([np.bincount(classes[rows], minlength=len(names)) > 0 for rows in members])
    return Bags(instances, classes, SharedList(members), labels, names, source)
