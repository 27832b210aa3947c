"""Folder listings. An entry that cannot be reached is an error, so that no data is silently left out."""

import os
import re
from pathlib import Path

from loader_workers.errors import StokerError, reading

__all__ = ["SYSTEM_FOLDER", "visible_entries"]

SYSTEM_FOLDER = (
    r"__MACOSX|lost\+found|\$RECYCLE\.BIN|RECYCLER|System Volume Information"
    r"|@eaDir|#recycle|#snapshot|@__thumb|@Recycle|@Recently-Snapshot"  # Synology's and QNAP's
)
"""Where file systems and file servers keep thumbnails, deleted files and old copies."""
_HIDDEN = re.compile(rf"\.|({SYSTEM_FOLDER})$", re.I)


def visible_entries(folder: Path | str) -> list[os.DirEntry[str]]:
    """The entries that are not hidden, in no fixed order. A broken symlink is an error."""
    with reading(folder), os.scandir(folder) as entries:
        visible = [entry for entry in entries if not _HIDDEN.match(entry.name)]
    for link in filter(os.DirEntry.is_symlink, visible):
        try:
            link.stat()  # cached, so the caller's is_dir() costs nothing more
        except OSError as error:
            raise StokerError(
                f"{link.path} is a broken link to {os.readlink(link)}: {error.strerror}; "
                "restore or mount its target, or remove the link"
            ) from None
    return visible
