"""Image files, and data sets with one folder for each class."""

from __future__ import annotations

import hashlib
import io
import os
import struct
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from loader_workers.cache import SharedList
from loader_workers.data._folders import visible_entries
from loader_workers.data._signatures import SIGNATURE_BYTES, format_of
from loader_workers.data.arrays import fingerprint
from loader_workers.errors import StokerError, reading, require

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
# Such a file raises an error. It is an image, so skipping it like other files would silently drop data.
UNREADABLE_SUFFIXES = (".heic", ".heif", ".avif")
# A file with a rare suffix is left out if a common image has the same stem, as a camera's JPEG and raw file
# do. Otherwise `_RARE_SUFFIXES` are read, and `_RARE_UNREADABLE_SUFFIXES` raise an error.
_RARE_SUFFIXES = (".jpe", ".jif", ".mpo", ".apng", ".pbm", ".pnm")
_RARE_UNREADABLE_SUFFIXES = (
    *(".jxl", ".jp2", ".j2k", ".hif", ".tga", ".pcx", ".dib", ".psd", ".svg", ".exr", ".hdr", ".dcm"),
    *(".dng", ".cr2", ".cr3", ".nef", ".arw", ".orf", ".raf", ".rw2"),
)
_ARCHIVE_SUFFIXES = (".zip", ".tar", ".tgz", ".tar.gz", ".7z", ".rar", ".jpg.gz", ".jpeg.gz", ".png.gz")
# Such files are not opened to see whether they are images, since a data set may have one for each image.
_SIDECAR_SUFFIXES = (".txt", ".json", ".xml", ".xmp", ".cls", ".csv", ".npy", ".thm", ".db")
_LEAVE_OUT = "or leave it out by moving it away or starting its name with a dot"
MAX_FOLDER_DEPTH = 32
HASHED_BYTES = 64 << 20
HASHED_FILES = 4096

_BITS_PER_SAMPLE, _PHOTOMETRIC, _SAMPLE_FORMAT = 258, 262, 339  # TIFF tags
_WHITE_IS_ZERO, _SIGNED = 0, 2


def read_image(
    path: Path | bytes,
    mode: str = "RGB",
    at_least: int | None = None,
    *,
    formats: Sequence[str] | None = FORMATS,
) -> Image:
    """The image in 8-bit `mode` ("RGB" or "L"), with EXIF rotation applied and transparency made white.

    `path` may also be the file's content, as a tar's row holds it.
    With `at_least`, a JPEG is decoded faster, at 1/2 to 1/8 of its size, if each side keeps that many pixels.
    `formats` holds Pillow's names of the formats to accept. None accepts all that Pillow reads.
    """
    pillow, image_ops = require("PIL.Image", "images"), require("PIL.ImageOps", "images")
    name = "the file" if isinstance(path, bytes) else str(path)
    try:
        with io.BytesIO(path) if isinstance(path, bytes) else open(path, "rb") as file:
            image = pillow.open(file, formats=formats and tuple(formats))
            if at_least:
                image.draft(None, (at_least, at_least))
            image.load()
            image_ops.exif_transpose(image, in_place=True)
        image = _with_8_bits(image, name)
        if image.mode in ("LAB", "La"):  # Pillow converts each of these to one mode only
            image = image.convert("RGB" if image.mode == "LAB" else "LA")
        if image.has_transparency_data:
            image = pillow.alpha_composite(pillow.new("RGBA", image.size, "white"), image.convert("RGBA"))
    except pillow.UnidentifiedImageError:
        known = ", ".join(formats or ["Pillow's formats"])
        raise StokerError(f"{name} is not an image, or not one of {known}") from None
    except pillow.DecompressionBombError:
        raise StokerError(
            f"{name} has more than the limit of {2 * pillow.MAX_IMAGE_PIXELS:,} pixels"
        ) from None
    except (OSError, SyntaxError, ValueError, EOFError, struct.error) as error:
        cause = getattr(error, "strerror", None) or f"cannot be decoded: {error}"
        raise StokerError(f"{name}: {cause}") from None
    return image if image.mode == mode else image.convert(mode)


def _with_8_bits(image: Image, name: str) -> Image:
    """Scale grey levels of over 8 bits, which convert() would clip at 255. The header gives white's level."""
    tags = getattr(image, "tag_v2", {})
    signed = _SIGNED in tags.get(_SAMPLE_FORMAT, ())
    if not (signed or image.mode.startswith(("I", "F"))):
        return image
    levels, bits = np.asarray(image), tags.get(_BITS_PER_SAMPLE, (16,))[0]
    if image.mode == "F" or signed or bits > 16 or levels.min() < 0 or levels.max() >= 1 << bits:
        kind = "floats" if image.mode == "F" else "32-bit integers" if bits > 16 else "signed integers"
        raise StokerError(
            f"{name} has pixels with no fixed white level ({kind}); "
            "save it with 8 or 16 unsigned bits a channel"
        )
    grey = (levels >> (bits - 8)).astype(np.uint8)
    if tags.get(_PHOTOMETRIC) == _WHITE_IS_ZERO:  # Pillow inverts only up to 8 bits
        grey = 255 - grey
    if "transparency" in image.info:
        grey[levels == image.info["transparency"]] = 255
    return require("PIL.Image", "images").fromarray(grey)


class ImageFiles:
    """An index of image files. Reading a file that has changed since it was indexed raises an error."""

    def __init__(self, paths: Iterable[Path | str]) -> None:
        self._paths = SharedList(map(os.fsencode, paths))
        stats = [self._size_and_mtime(index) for index in range(len(self))]
        self._stats = np.array(stats, np.int64).reshape(-1, 2)

    def __len__(self) -> int:
        return len(self._paths)

    def path(self, index: int) -> Path:
        return Path(os.fsdecode(self._paths[index]))

    def read(self, index: int, mode: str = "RGB", at_least: int | None = None) -> Image:
        """See `read_image`."""
        return read_image(self.unchanged_path(index), mode, at_least)

    def unchanged_path(self, index: int) -> Path:
        """As `path`, but it raises if the file has changed."""
        if self._size_and_mtime(index) != self._stats[index].tolist():
            raise StokerError(
                f"{self.path(index)} has changed since it was indexed, when the loaders started"
            )
        return self.path(index)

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
    entries = _entries(folder)
    stems = None
    for entry in entries:
        if entry.is_dir():
            yield from _images_below(entry.path, depth + 1)
        elif (name := entry.name.lower()).endswith(SUFFIXES):
            yield entry.path
        elif name.endswith(UNREADABLE_SUFFIXES):
            raise _unreadable(entry)
        elif name.endswith((*_RARE_SUFFIXES, *_RARE_UNREADABLE_SUFFIXES)):
            if stems is None:
                stems = {Path(other.name).stem for other in entries if other.name.lower().endswith(SUFFIXES)}
            if Path(entry.name).stem in stems:
                continue
            if name.endswith(_RARE_UNREADABLE_SUFFIXES):
                raise _unreadable(entry)
            yield entry.path
        elif name.endswith(_ARCHIVE_SUFFIXES):
            raise StokerError(f"{entry.path} is an archive, which is not read; unpack it, {_LEAVE_OUT}")
        elif not name.endswith(_SIDECAR_SUFFIXES) and _starts_as_an_image(entry):
            raise StokerError(
                f"{entry.path} is an image without a suffix that says so; add one, such as .jpg, {_LEAVE_OUT}"
            )


def _unreadable(entry: os.DirEntry[str]) -> StokerError:
    return StokerError(f"{entry.path} is in a format that cannot be read; convert it to JPEG")


def _starts_as_an_image(entry: os.DirEntry[str]) -> bool:
    if not entry.is_file():
        return False
    with reading(entry.path), open(entry, "rb") as file:
        return format_of(file.read(SIGNATURE_BYTES)) == "an image"


def _entries(folder: Path | str) -> list[os.DirEntry[str]]:
    return sorted(visible_entries(folder), key=_normalised_name)


def _normalised_name(entry: os.DirEntry[str]) -> str:
    # macOS may store names in decomposed Unicode (NFD), which would change names and their order.
    return unicodedata.normalize("NFC", os.fsencode(entry.name).decode(errors="backslashreplace"))
