"""Takes a PIL image apart into plain data, and puts it together again without decoding any file format."""

import sys
from numbers import Real
from typing import Any

from loader_workers.errors import require


def is_image(node: Any) -> bool:
    pillow = sys.modules.get("PIL.Image")
    return pillow is not None and isinstance(node, pillow.Image)


def take_apart(image: Any) -> tuple[str, int, int, bytes, tuple[str, bytes] | None, dict[str, Any]]:
    """The mode, width, height, pixels and palette, and the plain entries of `info`, such as EXIF's bytes."""
    pixels = image.tobytes()  # this loads a file that has only been opened, and so comes first
    palette = (image.palette.mode, bytes(image.getpalette(None))) if image.mode in ("P", "PA") else None
    info = {key: plain for key, value in image.info.items() if (plain := _plain(value)) is not None}
    return image.mode, image.width, image.height, pixels, palette, info


def put_together(mode: str, width: int, height: int, pixels: Any, palette: Any, info: dict[str, Any]) -> Any:
    if width * height > 8 * len(pixels) or max(width, height) >> 31:
        raise ValueError("an image with too few pixels")
    image = require("PIL.Image", "images").new(mode, (width, height), None)
    if width and height:
        image.frombytes(pixels)
    if palette:
        image.putpalette(palette[1], palette[0])
    image.info = dict(info)
    return image


def _plain(value: Any) -> Any:
    """None if it has no plain form. EXIF's fractions, as in `dpi`, become floats."""
    if type(value) is tuple:
        return tuple(map(_plain, value))
    if isinstance(value, str | bytes | int):
        return value
    return float(value) if isinstance(value, Real) else None
