"""Tells the checkpoints that a run has gone back from, and so abandoned, from newer work done elsewhere.

Steps alone cannot: in both cases the mirror has later steps than the run's folder. So the folder records the
checkpoints that it has put in a mirror or found there. Any other checkpoint was written by another machine.
Everywhere, `local` is the folder's checkpoints, oldest first.
"""

import json
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from loader_workers.store.disk import sync
from trainer.storage.catalogue import Saved


class History:
    def __init__(self, checkpoints: Path) -> None:
        self.seen: dict[str, int] = {}
        """The step of each recorded checkpoint, by its id."""
        self.abandoned: set[str] = set()
        self._path = checkpoints / ".mirrored"
        for line in self._path.read_bytes().splitlines() if self._path.exists() else ():
            with suppress(ValueError, LookupError, TypeError):  # a kill can cut a line short
                self._apply(json.loads(line))

    def add(self, checkpoints: Iterable[Saved]) -> None:
        """Record checkpoints as part of the run, even if they were once abandoned."""
        new = [saved for saved in checkpoints if saved.id not in self.seen or saved.id in self.abandoned]
        self._append([{"id": saved.id, "step": saved.step} for saved in new])

    def go_on_from(self, step: int | None) -> None:
        """Abandon all later checkpoints. With None the folder begins another run, and forgets them all."""
        if step is None:
            self._path.unlink(missing_ok=True)
            self.seen, self.abandoned = {}, set()
        elif self._after(step) - self.abandoned:
            self._append([{"back_to": step}])

    def is_ahead(self, mirrored: Saved, local: Sequence[Saved]) -> bool:
        """Whether a checkpoint of the same run, which is not abandoned, is newer work than the folder's."""
        if self._knows(mirrored, local):
            return mirrored.step > local[-1].step
        return mirrored.step >= local[-1].step or mirrored.resumed_from != local[-1].resumed_from

    def has_forked(self, mirrored: Saved, local: Sequence[Saved]) -> bool:
        """Whether the folder went back without knowing of `mirrored`, so that each side has work to lose."""
        ours = local[-1].resumed_from
        if not ours or self._knows(mirrored, local) or mirrored.resumed_from == ours:
            return False
        return not any(saved.id in self.seen and saved.resumed_from == ours for saved in local)

    def _knows(self, mirrored: Saved, local: Sequence[Saved]) -> bool:
        return mirrored.id in self.seen or any(saved.id == mirrored.id for saved in local)

    def _after(self, step: int) -> set[str]:
        return {checkpoint for checkpoint, its_step in self.seen.items() if its_step > step}

    def _apply(self, entry: dict[str, Any]) -> None:
        if "back_to" in entry:
            self.abandoned |= self._after(entry["back_to"])
        else:
            self.seen[entry["id"]] = entry["step"]
            self.abandoned.discard(entry["id"])

    def _append(self, entries: list[dict[str, Any]]) -> None:
        if not entries:
            return
        with self._path.open("a") as file:
            file.writelines(f"\n{json.dumps(entry)}" for entry in entries)  # the last line may be cut short
        sync(self._path)
        for entry in entries:
            self._apply(entry)


def ancestors(newest: Saved, mirrored: Sequence[Saved], local: Sequence[Saved]) -> set[int]:
    """The steps in the folder from which the mirror's `newest` is known to descend."""
    ids = {saved.step: saved.id for saved in mirrored}
    return {
        saved.step
        for saved in local
        if saved.step < newest.step
        and (ids[saved.step] == saved.id if saved.step in ids else saved.resumed_from == newest.resumed_from)
    }
