"""Data sets that decode, crop and flip in the loaders. Pixels stay uint8, a quarter the size of float32."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, get_args

import numpy as np

from loader_workers import Cached, StokerError, current
from loader_workers.data.arrays import fingerprint
from loader_workers.data.images import ImageFiles
from trainer.recipes.classify.crops import Crop
from trainer.recipes.classify.decoders import Decoder, cut, decoder_of, read_crop, read_shrunk


class Photos:
    """Pairs of (size, size, 3) pixels and a class number. An ordinary data set: DataLoader takes it too."""

    def __init__(
        self, classes: Mapping[str, Sequence[str]], size: int, augment: bool, decoder: Decoder | None = None
    ) -> None:
        self.classes = list(classes)
        self.files = ImageFiles(path for paths in classes.values() for path in paths)
        self.labels = np.repeat(np.arange(len(classes)), [len(paths) for paths in classes.values()])
        self.size, self.augment, self.decoder = size, augment, decoder

    def __len__(self) -> int:
        return len(self.files)

    def __getitem__(self, index: int) -> tuple[Any, int]:
        return self._crop(index, self.decoder or "pillow"), int(self.labels[index])

    def fingerprint(self) -> str:
        return self.files.fingerprint() + fingerprint(self.labels, np.array(self.classes))

    def _crop(self, index: int, decoder: Decoder) -> Any:
        return read_crop(self.files.unchanged_path(index), self.size, self.augment, decoder)


class RunPhotos(Photos):
    """Uses the run's class indices (from `learn`), so a validation folder may lack some classes."""

    def __getitem__(self, index: int) -> tuple[Any, int]:
        learned = current().learned
        pixels = self._crop(index, decoder_of(self.decoder, learned))
        name = self.classes[self.labels[index]]
        if name not in learned["classes"]:
            raise StokerError(f"{self.files.path(index)}: the run was not started with a class {name!r}")
        return pixels, learned["classes"][name]


class CachedCentres(RunPhotos):
    """Validation images, whose crops never change."""

    def __init__(self, classes: Mapping[str, Sequence[str]], size: int, decoder: Decoder | None) -> None:
        super().__init__(classes, size, False, decoder)
        # Which decoder a run has is known only once it asks for a batch.
        self._crops = {
            one: Cached(_Decoded(self.files, partial(read_crop, size=size, augment=False, decoder=one)))
            for one in get_args(Decoder)
        }

    def _crop(self, index: int, decoder: Decoder) -> Any:
        return self._crops[decoder][index]


class CachedPhotos(RunPhotos):
    """Training images, kept whole with a shorter side of at most `side` pixels, and cropped at each read."""

    def __init__(self, classes: Mapping[str, Sequence[str]], size: int, side: int) -> None:
        super().__init__(classes, size, True)
        self._photos = Cached(_Decoded(self.files, partial(read_shrunk, side=side)))

    def _crop(self, index: int, decoder: Decoder) -> Any:
        photo = self._photos[index]
        return cut(photo, Crop.choose((photo.shape[1], photo.shape[0]), augment=True), self.size)


@dataclass(frozen=True)
class _Decoded:
    files: ImageFiles
    decode: Callable[[Path], Any]

    def __len__(self) -> int:
        return len(self.files)

    def __getitem__(self, index: int) -> Any:
        return self.decode(self.files.unchanged_path(index))


def learn(photos: Photos) -> dict[str, Any]:
    if len(photos.classes) < 2:
        raise StokerError(f"--job.images has only the class folder {photos.classes[0]}; it takes two or more")
    indices = {name: index for index, name in enumerate(photos.classes)}
    return {"classes": indices, "majority": int(np.bincount(photos.labels).argmax())}
