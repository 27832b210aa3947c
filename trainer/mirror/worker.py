"""The program that talks to the store for a `StoreProcess`. It does not import torch.

Each request is a line of JSON. Its answer is any number of lines of news, and then a result or an error.
"""

import json
import os
import signal
import sys
import threading
from functools import cached_property
from pathlib import Path
from time import monotonic
from typing import Any

from loader_workers import StokerError
from loader_workers.server.processes import die_with_parent
from trainer.mirror import transfer
from trainer.mirror.contents import Lister, Saved
from trainer.mirror.errors import Refused
from trainer.mirror.store import Speed, Store, describe, open_store
from trainer.mirror.update import MirrorUpdater
from trainer.mirror.urls import is_url

_PROGRESS_SECONDS = 0.2


class Worker:
    def __init__(self, url: str) -> None:
        self._url, self._lock, self._told = url, threading.Lock(), 0.0
        self._answers = os.fdopen(os.dup(1), "w")
        os.dup2(2, 1)  # so that nothing that a library prints is taken for an answer
        self._updater: MirrorUpdater | None = None

    def serve(self) -> None:
        for line in sys.stdin:
            name, arguments = json.loads(line)
            try:
                self._tell(result=getattr(self, name)(**arguments))
            except StokerError as error:
                self._tell(error=str(error), kind=type(error).__name__)
            except Exception as error:
                self._tell(error=f"{self._url}: {describe(error)}", kind="Unreachable")

    def contents(self, out: str | None) -> dict[str, Any]:
        """`out` is the folder of a run that would write here."""
        if out and not is_url(self._url):  # here, since resolving a path on a dead mount can hang
            mirror, folder = Path(self._url).resolve(), Path(out).resolve()
            if mirror.is_relative_to(folder) or folder.is_relative_to(mirror / "checkpoints"):
                raise Refused(f"the mirror {self._url} must lie apart from the run's own folder, {out}")
        return self._lister.contents().to_plain()

    def download(self, folder: str, manifest: dict[str, Any], to: str) -> None:
        transfer.download(self._store, Saved(folder, manifest), Path(to))

    def download_records(self, names: list[str], to: str) -> None:
        for name in names:
            if (content := self._store.read(name)) is not None:
                Path(to, name).write_bytes(content)

    def try_writing(self, with_bytes: bool) -> Speed:
        return self._store.try_writing(with_bytes)

    def update(self, out: str, run: str, start: str, in_place: bool, has_claimed: bool) -> bool:
        self._updater = self._updater or MirrorUpdater(
            self._store, self._tell, Path(out), run, start, in_place
        )
        return self._updater.update(has_claimed)

    @cached_property
    def _store(self) -> Store:
        store = open_store(self._url, self._progress)
        self._progress()
        return store

    @cached_property
    def _lister(self) -> Lister:
        return Lister(self._store)

    def _progress(self) -> None:
        if monotonic() - self._told > _PROGRESS_SECONDS:
            self._tell()

    def _tell(self, **news: Any) -> None:
        with self._lock:
            self._told = monotonic()
            print(json.dumps(news), file=self._answers, flush=True)


def main(url: str, parent: int) -> None:
    die_with_parent(parent)
    # A scheduler may signal every process of a run, whose last checkpoint is then still to be copied.
    for number in signal.SIGTERM, signal.SIGINT, signal.SIGHUP:
        signal.signal(number, signal.SIG_IGN)
    Worker(url).serve()
    os._exit(0)
