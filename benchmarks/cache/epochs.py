"""A candidate of the race on photos. Each sample makes a new loader and times its epochs.

This also runs in other environments, so only Stoker's own candidates import Stoker.
"""

import json
import mmap
import os
import random
import statistics
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image

from benchmarks.harness.processes import HarnessClient
from benchmarks.harness.sampling import Sample
from benchmarks.loaders.consumer import read_every_page
from benchmarks.loaders.peers import PRODUCERS

BATCH_SIZE, SIDE, CROP = 32, 256, 224
_TOUCHED_BYTES = 1 << 30
Epoch = Callable[[], Iterable[Any]]


def decode(path: Path, as_tensor: bool) -> Any:
    """The photo with a shorter side of 256, as torchvision's `ImageFolder` and `Resize` give it."""
    with Image.open(path) as file:
        photo = file.convert("RGB")
    scale = SIDE / min(photo.size)
    photo = photo.resize((round(photo.width * scale), round(photo.height * scale)), Image.Resampling.BILINEAR)
    return torch.from_numpy(np.array(photo)).permute(2, 0, 1).contiguous() if as_tensor else photo


def augment(photo: Any) -> Any:
    width, height = photo.size if isinstance(photo, Image.Image) else (photo.shape[2], photo.shape[1])
    left, top, flip = random.randint(0, width - CROP), random.randint(0, height - CROP), random.random() < 0.5
    if isinstance(photo, Image.Image):
        crop = photo.crop((left, top, left + CROP, top + CROP))
        return np.array(crop.transpose(Image.Transpose.FLIP_LEFT_RIGHT) if flip else crop)
    crop = photo[:, top : top + CROP, left : left + CROP]
    return crop.flip(2) if flip else crop


class Photos:
    def __init__(self, paths: list[Path], as_tensor: bool, augments: bool = True) -> None:
        self.paths, self.as_tensor, self.augments = paths, as_tensor, augments

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, index: int) -> Any:
        photo = decode(self.paths[index], self.as_tensor)
        return augment(photo) if self.augments else photo

    def decoded(self) -> "Photos":
        return Photos(self.paths, self.as_tensor, augments=False)


def loader(photos: Photos, ours: bool, cached: bool = False, max_bytes: Any = None, **options: Any) -> Epoch:
    import loader_workers

    dataset = loader_workers.Cached(photos.decoded(), augment, max_bytes) if cached else photos
    return _epoch_of(loader_workers.DataLoader if ours else torch.utils.data.DataLoader, dataset, **options)


def monai(photos: Photos, **options: Any) -> Epoch:
    """`CacheDataset` fills itself before the first epoch. Nothing changes a photo, so it need not copy."""
    from monai.data import CacheDataset
    from monai.transforms import Compose, Lambda, RandomizableTransform

    class Augment(RandomizableTransform):
        def __call__(self, photo: Any) -> Any:
            return augment(photo)

    class Decode(Lambda):
        def __call__(self, path: Path) -> Any:
            return decode(path, photos.as_tensor)

    steps = Compose([Decode(), Augment()])
    dataset = CacheDataset(
        photos.paths, steps, num_workers=PRODUCERS, progress=False, copy_cache=False, as_contiguous=False
    )
    return _epoch_of(torch.utils.data.DataLoader, dataset, **options)


def spdl(photos: Photos) -> Epoch:
    """In threads, a whole batch to a task, in order of completion, and with its statistics off."""
    from spdl.pipeline import PipelineBuilder

    def build(ids: list[int]) -> Any:
        return torch.utils.data.default_collate([photos[index] for index in ids])

    def epoch() -> Iterator[Any]:
        order = [ids.tolist() for ids in torch.randperm(len(photos)).split(BATCH_SIZE)]
        stages = PipelineBuilder().add_source(order).pipe(build, concurrency=2 * PRODUCERS).add_sink(8)
        pipeline = stages.build(num_threads=PRODUCERS, task_hook_factory=lambda stage: [])
        with pipeline.auto_stop():
            yield from pipeline.get_iterator()

    return epoch


def ffcv(photos: Photos) -> Epoch:
    """It converts the photos to a file of raw pixels, and compiles its own crop and flip, run in threads."""
    from ffcv.fields import RGBImageField
    from ffcv.fields.rgb_image import ResizedCropRGBImageDecoder
    from ffcv.loader import Loader, OrderOption
    from ffcv.transforms import RandomHorizontalFlip
    from ffcv.writer import DatasetWriter

    class Rows(Photos):
        def __getitem__(self, index: int) -> Any:
            return (decode(self.paths[index], as_tensor=False),)

    def random_crop(height: int, width: int, scale: None, ratio: None) -> tuple[int, int, int, int]:
        return np.random.randint(height - CROP + 1), np.random.randint(width - CROP + 1), CROP, CROP

    class RandomCrop(ResizedCropRGBImageDecoder):
        scale = ratio = None
        get_crop_generator = property(lambda _: random_crop)

    path = Path(os.environ["BENCHMARK_SOCKET"]).with_name("photos.beton")
    path.unlink(missing_ok=True)
    writer = DatasetWriter(str(path), {"image": RGBImageField("raw")}, num_workers=PRODUCERS)
    writer.from_indexed_dataset(Rows(photos.paths, False), chunksize=BATCH_SIZE)
    steps = {"image": [RandomCrop((CROP, CROP)), RandomHorizontalFlip()]}
    batches = Loader(
        str(path), BATCH_SIZE, PRODUCERS, order=OrderOption.RANDOM, pipelines=steps, drop_last=False
    )
    return lambda: (images for (images,) in batches)


def _epoch_of(kind: Any, dataset: Any, **options: Any) -> Epoch:
    options = {"num_workers": PRODUCERS, "persistent_workers": True} | options
    return kind(dataset, BATCH_SIZE, shuffle=True, **options).__iter__


def time_epochs(make: Callable[[], Epoch], examples: int, epochs: int) -> Sample:
    """Making the loader counts toward the first epoch, since that is where some peers convert the data."""
    times, epoch = [time.perf_counter()], make()
    for _ in range(epochs):
        assert sum(len(read_every_page(batch)) for batch in epoch()) == examples
        times.append(time.perf_counter())
    first, *later = np.diff(times).tolist()
    total = times[-1] - times[0]
    return {
        "warm": examples / statistics.mean(later),
        "first": examples / first,
        "all": epochs * examples / total,
    }


def main(name: str, options_json: str) -> None:
    options = json.loads(options_json)
    photos = Photos(sorted(Path(options.pop("folder")).rglob("*.jpg")), options.pop("as_tensor"))
    copies, epochs = options.pop("copies"), options.pop("epochs")

    def measure(examples: Photos, count: int) -> Sample:
        return time_epochs(lambda: globals()[name](examples, **options), len(examples), count)

    measure(Photos(photos.paths[:BATCH_SIZE], photos.as_tensor), 2)  # so that no sample pays for imports
    harness = HarnessClient()
    while True:
        harness.next_request()
        # A virtual machine hands idle pages back to its host. Without this, a cache's first epoch would
        # depend on whether the candidate before had just freed its memory.
        mmap.mmap(-1, _TOUCHED_BYTES, mmap.MAP_SHARED | mmap.MAP_POPULATE).close()
        harness.reply(**measure(Photos(photos.paths * copies, photos.as_tensor), epochs))


if __name__ == "__main__":
    main(*sys.argv[1:])
