"""From an image file to a crop's pixels, in a loader. Every decoder accepts the files that Pillow does."""

from __future__ import annotations

import io
import math
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np
import torch

from loader_workers import StokerError, require
from loader_workers.data.images import read_image
from trainer.recipes.classify.crops import BILINEAR, Crop

Decoder = Literal["turbo", "device", "pillow"]
NEW_RUN = {"decoder": "turbo"}
"""A new run stores its default decoder in `learned`. An older run has no such key, and keeps Pillow."""
MAX_DEVICE_PIXELS = 1 << 22
"""A GPU decodes a JPEG at its full size, so a larger JPEG is left to a loader, which can skip detail."""
_MAX_DEVICE_REDUCTION = 64  # CUDA's antialiasing keeps its filter in shared memory
_ORIENTATION = 0x0112  # the EXIF tag
_END_OF_IMAGE = b"\xff\xd9"


class Jpeg(NamedTuple):
    """A file that is still to be decoded."""

    content: np.ndarray
    crop: Crop

    def decode(self, size: int) -> np.ndarray:
        """Decode on the CPU, at 1/2 to 1/8 of the size if the crop then still has `size` pixels a side."""
        shrink = max(
            one for one in (1, 2, 4, 8) if one == 1 or one * size <= min(self.crop.width, self.crop.height)
        )
        least = {
            "min_width": math.ceil(self.crop.of_width / shrink),
            "min_height": math.ceil(self.crop.of_height / shrink),
        }
        try:
            return require("simplejpeg", "images").decode_jpeg(self.content, **(least if shrink > 1 else {}))
        except ValueError:  # simplejpeg refuses slightly damaged files, which Pillow may still read
            return np.array(read_image(self.content.tobytes()))


def decoder_of(given: Decoder | None, learned: Any) -> Decoder:
    return given or learned.get("decoder", "pillow")


def read_crop(file: Path | bytes, size: int, augment: bool, decoder: Decoder) -> np.ndarray | Jpeg:
    """Pixels of shape (size, size, 3). The `device` decoder leaves a JPEG undecoded if it suits a GPU."""
    if decoder != "pillow" and (opened := _open_plain_jpeg(file)):
        content, header = opened
        jpeg = Jpeg(np.frombuffer(content, np.uint8), Crop.choose(header.size, augment))
        if decoder == "device" and _suits_a_gpu(header, size):
            return jpeg
        with suppress(StokerError):  # `read_image` below raises it again, with the file's name
            return cut(jpeg.decode(size), jpeg.crop, size)
    image = read_image(file, at_least=2 * size)
    crop = Crop.choose(image.size, augment)
    return np.array(crop.of_image(image, size)) if decoder == "pillow" else cut(np.array(image), crop, size)


def read_shrunk(file: Path, side: int) -> np.ndarray:
    """The whole image, with a shorter side of at most `side` pixels."""
    image = read_image(file, at_least=side)
    if (scale := side / min(image.size)) < 1:
        image = image.resize((round(image.width * scale), round(image.height * scale)), BILINEAR)
    return np.array(image)


def cut(photo: np.ndarray, crop: Crop, size: int) -> np.ndarray:
    return crop.of_tensor(torch.from_numpy(photo).permute(2, 0, 1), size).permute(1, 2, 0).numpy()


def _open_plain_jpeg(file: Path | bytes) -> tuple[bytes, Any] | None:
    """The bytes and header of a whole, upright colour JPEG. None for any file that needs `read_image`."""
    pillow = require("PIL.Image", "images")
    with suppress(Exception):  # `read_image` meets the same error, and explains it
        content = file if isinstance(file, bytes) else file.read_bytes()
        header = pillow.open(io.BytesIO(content), formats=("JPEG",))
        if (
            header.mode == "RGB"
            and content.endswith(_END_OF_IMAGE)
            and header.getexif().get(_ORIENTATION, 1) == 1
        ):
            return content, header
    return None


def _suits_a_gpu(header: Any, size: int) -> bool:
    """Whether it is baseline YCbCr with a usual subsampling. nvJPEG decodes others on the CPU, or fails."""
    return (
        header.width * header.height <= MAX_DEVICE_PIXELS
        and max(header.size) <= _MAX_DEVICE_REDUCTION * size
        and "progressive" not in header.info
        and header.info.get("adobe_transform") != 0
        and [layer[0] for layer in header.layer] == [1, 2, 3]
        and require("PIL.JpegImagePlugin", "images").get_sampling(header) >= 0
    )
