"""Reads checkpoints from a URL: for a restore, for `--init` and `--resume`, and for the commands."""

import logging
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager, nullcontext
from functools import partial
from pathlib import Path
from typing import TypeVar

from loader_workers import StokerError
from trainer.mirror import urls
from trainer.mirror.contents import Contents
from trainer.mirror.folder import MirrorFolder
from trainer.mirror.store_process import StoreProcess
from trainer.storage.catalogue import Saved
from trainer.storage.checkpoint import Checkpoint
from trainer.storage.checkpoint_folder import find_checkpoint, no_substitute
from trainer.storage.manifest import Damaged, step_name

log = logging.getLogger("stoker")

SILENCE_SECONDS = 60.0
"""How long a store may be silent when the run cannot do without it."""
BRIEF_SILENCE_SECONDS = 15.0
"""How long a store may be silent when the run can go on without it."""
_Result = TypeVar("_Result")


class RemoteRun:
    """A run's folder at a URL."""

    def __init__(self, store: StoreProcess, tick: Callable[[], None]) -> None:
        """`tick` is called several times a second during every wait."""
        self.url, self._store, self._tick = store.url, store, tick
        self._damaged: set[tuple[str, str]] = set()
        self.lost_steps: set[int] = set()
        """The steps that a download has found damaged."""

    def call(self, work: Callable[[MirrorFolder], _Result], needed: bool = True) -> _Result:
        silence = SILENCE_SECONDS if needed else BRIEF_SILENCE_SECONDS
        return self._store.call(work, silence, lambda _: self._tick())

    def download(
        self, contents: Contents, choose: Callable[[Contents], Sequence[Saved]], to: Path
    ) -> Checkpoint | None:
        """The first chosen checkpoint that proves whole. `to` is laid out like a run's `checkpoints`."""
        while chosen := [one for one in choose(contents) if (one.folder, one.id) not in self._damaged]:
            saved = chosen[0]
            try:
                self.call(partial(MirrorFolder.download, saved=saved, to=to.absolute()))
                return Checkpoint(to / step_name(saved.step), saved.manifest)
            except Damaged as error:
                self._damaged.add((saved.folder, saved.id))
                contents = self.call(MirrorFolder.contents)
                # A checkpoint that its run has pruned or replaced meanwhile is not lost.
                if saved in contents.whole or saved.folder in contents.damaged:
                    log.warning(f"warning: {error}; it is not used")
                    self.lost_steps.add(saved.step)
        return None

    def download_step(self, contents: Contents, step: int | None, to: Path) -> Checkpoint | None:
        return self.download(contents, lambda now: [one for one in now.live()[::-1] if one.step == step], to)


class CheckpointUrl:
    """A URL that stands for one checkpoint, as a path does for `find_checkpoint`."""

    def __init__(self, url: str, best: bool, tick: Callable[[], None] = lambda: None) -> None:
        self.url, self._tick = urls.checked(url), tick
        self._root, self._name = urls.split(self.url)
        self._best = self._name == "best" or (best and not self._name)
        self._is_exact = best or self._best
        """The weights are used as they are. Only a run that resumes may start further back."""

    def url_of(self, checkpoint: Checkpoint) -> str:
        return f"{self._root}/checkpoints/{step_name(checkpoint.step)}"

    def manifests(self) -> list[Checkpoint]:
        """The checkpoints that `download` would try, in its order. Only their manifests are fetched."""
        with closing(StoreProcess(self._root)) as store:
            chosen = self._choose(RemoteRun(store, self._tick).call(MirrorFolder.contents, needed=False))
        if not chosen:
            raise StokerError(f"{self.url} holds no checkpoint")
        return [Checkpoint(Path(self._root, "checkpoints", one.folder), one.manifest) for one in chosen]

    def download(self, to: Path, with_best: bool = False) -> Checkpoint:
        """`with_best` also downloads the run's best checkpoint, into the same folder."""
        with closing(StoreProcess(self._root)) as store:
            remote = RemoteRun(store, self._tick)
            contents = remote.call(MirrorFolder.contents)
            if not (found := remote.download(contents, self._choose, to)):
                why = (
                    contents.damaged.get(self._name)
                    if self._name
                    else next(iter(contents.damaged.values()), "")
                )
                raise StokerError(why or f"{self.url} holds no whole checkpoint")
            if not self._name.startswith("step-"):
                lost = max([*warn_of_damage(contents, found.step), *remote.lost_steps], default=-1)
                is_best = self._best and any(
                    one.step > lost and one.best_step == found.step for one in contents.live()
                )
                if self._is_exact and lost > found.step and not is_best:
                    raise no_substitute(f"step {lost} in {self._root} is damaged", self.url_of(found))
            if (with_best or self._best) and (step := found.best_step) not in (None, found.step):
                best = remote.download_step(contents, step, to)
                if self._best and not best:
                    problem = f"{self._root} has no whole copy of step {step}, which had the best score"
                    raise no_substitute(problem, self.url_of(found))
                return best if best and self._best else found
        return found

    def _choose(self, contents: Contents) -> list[Saved]:
        if self._name.startswith("step-"):
            return [one for one in contents.whole[::-1] if one.step == int(self._name[5:])]
        live = contents.live()[::-1]
        return sorted(live, key=lambda one: not (self._best and one.step == live[0].best_step))


def warn_of_damage(contents: Contents, after_step: int) -> list[int]:
    """Warn of each later checkpoint that the listing shows to be damaged. Returns their steps."""
    steps = []
    for folder, problem in contents.damaged.items():
        if (step := int(folder.rpartition("-")[2])) > after_step:
            log.warning(f"warning: {problem}; it is not used")
            steps.append(step)
    return steps


def open_location(
    location: str, best: bool, downloads: Path, tick: Callable[[], None], with_best: bool = False
) -> tuple[Checkpoint, str]:
    """The checkpoint at a path or a URL, and the path or URL of that very checkpoint."""
    if not urls.is_url(location):
        checkpoint = find_checkpoint(urls.as_path(location), best)
        return checkpoint, str(checkpoint.path)
    url = CheckpointUrl(location, best, tick)
    checkpoint = url.download(downloads, with_best)
    return checkpoint, url.url_of(checkpoint)


@contextmanager
def open_checkpoint(location: str | Path, tick: Callable[[], None] = lambda: None) -> Iterator[Checkpoint]:
    """The checkpoint named, or a run's best, or else its newest. A download is deleted afterwards."""
    is_remote = urls.is_url(str(location))
    with tempfile.TemporaryDirectory(prefix="stoker-") if is_remote else nullcontext("") as folder:
        yield open_location(str(location), True, Path(folder, "checkpoints"), tick)[0]
