"""Image files, and data sets with one folder for each class."""

from __future__ import annotations

import hashlib
import os
import struct
import unicodedata
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from loader_workers.data.arrays import fingerprint
from loader_workers.errors import StokerError, require

if TYPE_CHECKING:
    from PIL.Image import Image

__all__ = [
    "FORMATS",
    "HASHED_BYTES",
    "HASHED_FILES",
    "MAX_FOLDER_DEPTH",
    "SUFFIXES",
    "UNREADABLE_SUFFIXES",
    "ImageFiles",
    "class_folders",
    "read_image",
]

# An allowlist: Pillow reads many more formats, and for EPS it runs an external program.
FORMATS = ("JPEG", "PNG", "BMP", "GIF", "TIFF", "WEBP", "PPM")
SUFFIXES = (".jpg", ".jpeg", ".jfif", ".png", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".ppm", ".pgm")
# These raise an error. They are images, so skipping them like other files would silently drop data.
UNREADABLE_SUFFIXES = (".heic", ".heif", ".avif")
MAX_FOLDER_DEPTH = 32
HASHED_BYTES = 64 << 20
HASHED_FILES = 4096


def read_image(path: Path, mode: str = "RGB", at_least: int | None = None) -> Image:
    """The image in 8-bit `mode` ("RGB" or "L"), with EXIF rotation applied and transparency made white.

    A JPEG is decoded faster, at a half to an eighth of its size, if `at_least` pixels a side remain.
    """
    pillow, image_ops = require("PIL.Image", "images"), require("PIL.ImageOps", "images")
    try:
        with open(path, "rb") as file:
            image = pillow.open(file, formats=FORMATS)
            if at_least:
                image.draft(None, (at_least, at_least))
            image.load()
            image_ops.exif_transpose(image, in_place=True)
    except pillow.UnidentifiedImageError:
        raise StokerError(f"{path} is not an image, or not one of {', '.join(FORMATS)}") from None
    except pillow.DecompressionBombError:
        raise StokerError(
            f"{path} has more than the limit of {2 * pillow.MAX_IMAGE_PIXELS:,} pixels"
        ) from None
    except (OSError, SyntaxError, ValueError, EOFError, struct.error) as error:
        cause = getattr(error, "strerror", None) or f"cannot be decoded: {error}"
        raise StokerError(f"{path}: {cause}") from None

    if image.mode.startswith(("I", "F")):  # convert() would clip these at 255, not scale them
        levels = np.asarray(image)
        if image.mode == "F" or levels.min() < 0 or levels.max() > 0xFFFF:
            raise StokerError(
                f"{path} has pixels with no fixed white level (floats, or integers outside 0 to 65535); "
                "save it with 8 or 16 bits a channel"
            )
        image = pillow.fromarray((levels >> 8).astype(np.uint8))
    if image.has_transparency_data:
        image = pillow.alpha_composite(pillow.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == mode else image.convert(mode)


class ImageFiles:
    """An index of image files. Reading a file that has changed since it was indexed raises an error."""

    def __init__(self, paths: Iterable[Path | str]) -> None:
        # Arrays, not lists: reference counting would trigger copy-on-write in every forked loader.
        self._paths = np.array([os.fsencode(path) for path in paths], dtype=bytes)
        stats = [self._size_and_mtime(index) for index in range(len(self))]
        self._stats = np.array(stats, np.int64).reshape(-1, 2)

    def __len__(self) -> int:
        return len(self._paths)

    def path(self, index: int) -> Path:
        return Path(os.fsdecode(self._paths[index]))

    def read(self, index: int, mode: str = "RGB", at_least: int | None = None) -> Image:
        """See `read_image`."""
        if self._size_and_mtime(index) != self._stats[index].tolist():
            raise StokerError(
                f"{self.path(index)} has changed since it was indexed, when the loaders started"
            )
        return read_image(self.path(index), mode, at_least)

    def fingerprint(self) -> str:
        """A hash of every file's size and bytes. In a large set, only every n-th file's bytes are hashed."""
        sizes = self._stats[:, 0]
        stride = 1 + max(int(sizes.sum()) // HASHED_BYTES, len(self) // HASHED_FILES)
        digests = bytearray()
        for index in range(0, len(self), stride):
            with self.path(index).open("rb") as file:
                digests += hashlib.file_digest(file, "sha256").digest()
        return fingerprint(sizes, np.frombuffer(digests, np.uint8))

    def _size_and_mtime(self, index: int) -> list[int]:
        try:
            status = os.stat(self._paths[index])
        except OSError as error:
            raise StokerError(f"{self.path(index)}: {error.strerror}") from None
        return [status.st_size, status.st_mtime_ns]


def class_folders(folder: Path) -> dict[str, list[str]]:
    """Each subfolder's name and the paths of the images anywhere below it, both sorted."""
    classes: dict[str, list[str]] = {}
    for entry in _entries(folder):
        if entry.is_dir():
            images = list(_images_below(entry.path))
            if not images:
                raise StokerError(f"the class folder {entry.path} holds no image ({' '.join(SUFFIXES)})")
            classes.setdefault(_normalised_name(entry), []).extend(images)
    if not classes:
        raise StokerError(f"{folder} has no class folders; arrange the images as {folder}/CLASS/NAME.jpg")
    return classes


def _images_below(folder: str, depth: int = 0) -> Iterator[str]:
    if depth > MAX_FOLDER_DEPTH:
        raise StokerError(f"{folder} is over {MAX_FOLDER_DEPTH} folders deep; check for a symlink loop")
    for entry in _entries(folder):
        if entry.is_dir():
            yield from _images_below(entry.path, depth + 1)
        elif entry.name.lower().endswith(SUFFIXES):
            yield entry.path
        elif entry.name.lower().endswith(UNREADABLE_SUFFIXES):
            raise StokerError(f"{entry.path} is in a format that cannot be read; convert it to JPEG")


def _entries(folder: Path | str) -> list[os.DirEntry[str]]:
    try:
        with os.scandir(folder) as entries:
            kept = [entry for entry in entries if not entry.name.startswith((".", "__MACOSX", "@eaDir"))]
    except OSError as error:
        raise StokerError(f"{folder}: {error.strerror}") from None
    return sorted(kept, key=_normalised_name)


def _normalised_name(entry: os.DirEntry[str]) -> str:
    # macOS may store names in decomposed Unicode (NFD), which would change names and their order.
    return unicodedata.normalize("NFC", os.fsencode(entry.name).decode(errors="backslashreplace"))
