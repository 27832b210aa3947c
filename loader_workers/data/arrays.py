"""Arrays in .npz files."""

import hashlib
import os
import zipfile
import zlib
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from loader_workers.errors import StokerError

__all__ = ["DAMAGE", "MAX_UNPACKED_BYTES", "fingerprint", "read_npz"]

MAX_UNPACKED_BYTES = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // 2

# What zipfile and NumPy raise for a corrupt or truncated file.
DAMAGE = (zipfile.BadZipFile, zlib.error, EOFError, ValueError, MemoryError, RuntimeError, OSError)


def read_npz(path: Path, *names: str, optional: Sequence[str] = ()) -> dict[str, np.ndarray]:
    """The named arrays, and the `optional` ones that exist, in C order and native byte order.

    They are read into memory, so later changes to the file have no effect. NaN and infinity are refused.
    """
    try:
        archive = zipfile.ZipFile(path)
    except OSError as error:
        raise StokerError(f"{path}: {error.strerror}") from None
    except DAMAGE:
        raise StokerError(f"{path} is not a whole .npz file; save it with numpy.savez") from None
    with archive:
        members = {member.filename.removesuffix(".npy"): member for member in archive.infolist()}
        for name in names:
            if name not in members:
                raise StokerError(
                    f"{path} has no array named {name!r}, only {list(members)}; "
                    f"save it with numpy.savez(path, {name}=...)"
                )
        wanted = [name for name in (*names, *optional) if name in members]
        size = sum(members[name].file_size for name in wanted)
        if size > MAX_UNPACKED_BYTES:
            raise StokerError(
                f"{path} unpacks to {size:,} bytes, and the limit is {MAX_UNPACKED_BYTES:,}, half of this "
                "machine's memory; write a data set that maps its arrays with numpy.load(mmap_mode='r')"
            )
        return {name: _read(archive, members[name], name, path) for name in wanted}


def _read(archive: zipfile.ZipFile, member: zipfile.ZipInfo, name: str, path: Path) -> np.ndarray:
    try:
        with archive.open(member) as file:
            array = np.lib.format.read_array(file, allow_pickle=False)
    except DAMAGE as error:
        if "allow_pickle" in str(error):
            raise StokerError(
                f"{path}: the array {name!r} holds Python objects, which only unpickling could read; "
                "save plain numbers or strings, with rows of equal length"
            ) from None
        raise StokerError(f"{path}: the array {name!r} is damaged: {error}") from None
    if array.dtype.kind in "fc" and not (finite := np.isfinite(array)).all():
        where = np.unravel_index(finite.argmin(), array.shape)
        raise StokerError(f"{path}: {name}{[*map(int, where)]} is {array[where]}; numbers must be finite")
    return array.astype(array.dtype.newbyteorder("="), order="C", copy=False)


def fingerprint(*arrays: np.ndarray) -> str:
    """A digest of the arrays' types, shapes and values, for a data set's `fingerprint()`."""
    digest = hashlib.sha256()
    for array in arrays:
        digest.update(f"{array.dtype.str}{array.shape}".encode())
        digest.update(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)
    return digest.hexdigest()[:32]
