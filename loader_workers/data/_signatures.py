"""Formats that are given to a reader by mistake, known by their first bytes. Used only to refuse them."""

import re

from loader_workers.errors import StokerError

__all__ = ["SIGNATURE_BYTES", "format_of", "refuse_other_formats"]

SIGNATURE_BYTES = 512

_LFS_POINTER = "a Git LFS pointer"
# Each signature is long, or holds a control character, so that no text starts with it by chance.
_SIGNATURES = {
    _LFS_POINTER: rb"version https://git-lfs\.github\.com/spec/v1\r?\n",
    "a gzip file": rb"\x1f\x8b\x08",
    "a bzip2 file": rb"BZh[1-9]1AY&SY",
    "an xz file": rb"\xfd7zXZ\x00",
    "a Zstandard file": rb"\x28\xb5\x2f\xfd",
    "a zip archive (as .xlsx, .npz and .pt files are)": rb"PK\x03\x04",
    "a tar archive": rb"(?s:.{257})ustar(?:\x0000|  \x00)",
    "a Parquet file": rb"PAR1\x15",
    "an Arrow file": rb"ARROW1\x00",
    "an HDF5 file": rb"\x89HDF\r\n",
    "a NumPy .npy file": rb"\x93NUMPY",
    "a safetensors file": rb'(?s:.{4})\x00{4}\{"',
    "a token file with llm.c's header": rb"\x88\xd8\x34\x01\x01\x00\x00\x00",
    "an image": (
        rb"\xff\xd8\xff[\xdb\xe0-\xef]|\x89PNG\r\n|GIF8[79]a(?s:.{0,7})[\x00-\x08]"
        rb"|II\*\x00\x08\x00\x00\x00|MM\x00\*\x00|RIFF(?s:.{4})WEBPVP8"
        rb"|BM(?s:.{4})\x00{4}(?s:.{4})[\x0c\x28\x6c\x7c]\x00{3}"
    ),
}
_ANY_SIGNATURE = re.compile(b"(" + b")|(".join(_SIGNATURES.values()) + b")")


def format_of(head: bytes) -> str | None:
    """What a file is, such as "an image", going by its first `SIGNATURE_BYTES`."""
    match = _ANY_SIGNATURE.match(head)
    return list(_SIGNATURES)[match.lastindex - 1] if match and match.lastindex else None


def refuse_other_formats(head: bytes, name: str, expected: str, cure: str) -> None:
    if found := format_of(head):
        cure = "fetch the file with `git lfs pull`" if found == _LFS_POINTER else cure
        raise StokerError(f"{name} is {found}, not {expected}; {cure}")
