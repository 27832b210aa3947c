"""`--job.decoder device`: loaders send JPEGs as they are, and the rank decodes and crops them."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from loader_workers import require
from trainer.recipes.classify.decoders import Jpeg

Photos = Sequence[np.ndarray | Jpeg]


def collate(examples: Sequence[tuple[np.ndarray | Jpeg, int]]) -> tuple[Photos, Tensor]:
    """The photos stay arrays, which are not copied to the device: nvJPEG reads them on the host."""
    photos, labels = zip(*examples, strict=True)
    return photos, torch.tensor(labels)


def decode_batch(batch: tuple[Photos, Tensor], size: int) -> tuple[Tensor, Tensor]:
    photos, labels = batch
    return decode(photos, size, labels.device), labels


def decode(photos: Photos, size: int, device: torch.device) -> Tensor:
    """uint8 of shape (batch, size, size, 3)."""
    if device.type != "cuda":
        return _pixels(photos, size, device)
    # nvJPEG allocates on the current CUDA stream, but writes on its own stream without waiting for the
    # current one. So the current stream must be idle. The training stream is busy, so use a side stream.
    stream, training = _stream(device), torch.cuda.current_stream(device)
    stream.synchronize()
    with torch.cuda.stream(stream):
        pixels = _pixels(photos, size, device)
    training.wait_stream(stream)
    pixels.record_stream(training)
    return pixels


@functools.cache
def _stream(device: torch.device) -> Any:
    return torch.cuda.Stream(device)


def _pixels(photos: Photos, size: int, device: torch.device) -> Tensor:
    decoded = iter(_decode([one for one in photos if isinstance(one, Jpeg)], size, device))
    crops = [
        one.crop.of_tensor(next(decoded), size)
        if isinstance(one, Jpeg)
        else torch.from_numpy(one).to(device).permute(2, 0, 1)
        for one in photos
    ]
    return torch.stack(crops).round_().permute(0, 2, 3, 1).to(torch.uint8).contiguous()


def _decode(jpegs: list[Jpeg], size: int, device: torch.device) -> list[Tensor]:
    if device.type == "cuda" and jpegs:
        io = require("torchvision.io", "nvjpeg")
        try:
            return io.decode_jpeg(
                [torch.from_numpy(one.content) for one in jpegs], io.ImageReadMode.RGB, device
            )
        except torch.OutOfMemoryError:  # falling back to the CPU would make pixels depend on free memory
            raise
        except RuntimeError:
            pass
        if len(jpegs) > 1:  # nvJPEG refuses some files that libjpeg reads, and does not say which
            return [photo for one in jpegs for photo in _decode([one], size, device)]
    photos = [torch.from_numpy(one.decode(size)).permute(2, 0, 1) for one in jpegs]
    return [photo.to(device) for photo in photos]
