"""A run folder's record of the checkpoints that it has put in a mirror or found there.

Steps alone cannot tell a mirror with newer work, done on another machine, from one with steps that this
folder has gone back from. A checkpoint that is not in this record was written by somebody else.
"""

import json
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

from trainer.mirror.contents import Saved
from trainer.storage.files import sync


class History:
    def __init__(self, checkpoints: Path) -> None:
        self.seen: dict[str, int] = {}
        """The step of each, by its id."""
        self.abandoned: set[str] = set()
        self._path = checkpoints / ".mirrored"
        for line in self._path.read_bytes().splitlines() if self._path.exists() else ():
            with suppress(ValueError, LookupError, TypeError):  # a kill can cut a line short
                self._apply(json.loads(line))

    def add(self, checkpoints: Iterable[Saved]) -> None:
        """They are a part of the run, even if they were once abandoned."""
        new = [one for one in checkpoints if one.id not in self.seen or one.id in self.abandoned]
        self._append([{"id": one.id, "step": one.step} for one in new])

    def go_on_from(self, step: int) -> None:
        """Abandon all that are later."""
        if any(later > step and one not in self.abandoned for one, later in self.seen.items()):
            self._append([{"back_to": step}])

    def clear(self) -> None:
        self._path.unlink(missing_ok=True)
        self.seen, self.abandoned = {}, set()

    def _apply(self, entry: dict[str, Any]) -> None:
        if "back_to" in entry:
            self.abandoned |= {one for one, step in self.seen.items() if step > entry["back_to"]}
        else:
            self.seen[entry["id"]] = entry["step"]
            self.abandoned.discard(entry["id"])

    def _append(self, entries: list[dict[str, Any]]) -> None:
        if not entries:
            return
        with self._path.open("a") as file:
            file.writelines(f"\n{json.dumps(entry)}" for entry in entries)  # after any line that was cut
        sync(self._path)
        for entry in entries:
            self._apply(entry)
