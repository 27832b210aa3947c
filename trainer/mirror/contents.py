"""What a mirror holds, and what a run's own folder holds, as far as their manifests tell."""

import json
import re
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from trainer.mirror.errors import Unreachable
from trainer.mirror.store import Stat, Store
from trainer.storage.manifest import (
    FROZEN,
    MANIFEST,
    STEP_NAME,
    Damaged,
    manifest_checksum,
    parse_manifest,
    read_manifest,
    run_of,
)

MARKER = "stoker-mirror.json"
"""Makes a URL a mirror. docs/reference/formats.md has its keys."""
RECORDS = ("config.yaml", "metrics.jsonl", "losses.jsonl", "train.log")
SPARE = ".replaced-"
"""The prefix of a folder that holds a step while the step's own folder is written again."""
STEP_FOLDER = re.compile(rf"(?:{re.escape(SPARE)})?{STEP_NAME.pattern}")
_LISTINGS = 5


@dataclass(frozen=True)
class Saved:
    """A checkpoint, by the name of its folder in `checkpoints`."""

    folder: str
    manifest: dict[str, Any]

    @cached_property
    def id(self) -> str:
        """Tells it from any other save of its step."""
        return manifest_checksum(self.manifest)

    @property
    def step(self) -> int:
        return self.manifest["step"]

    @property
    def best_step(self) -> int | None:
        return self.manifest.get("best_step")

    @property
    def run(self) -> str:
        return run_of(self.manifest)

    @property
    def lineage(self) -> dict[str, Any]:
        return self.manifest.get("lineage") or {}

    @property
    def went_back_to(self) -> int | None:
        """The step of its run's own checkpoint that `--resume` named, which is not pruned."""
        source = self.lineage.get("resume")
        return source["step"] if source and source["run"] == self.run and source["via"] != "latest" else None

    @property
    def files(self) -> dict[str, str]:
        """The checksum of each file that it needs, by its path in `checkpoints`."""
        own = {f"{self.folder}/{name}": checksum for name, checksum in self.manifest["sha256"].items()}
        return {f"{FROZEN}/{one}.safetensors": one for one in self.manifest.get(FROZEN, ())} | own


@dataclass
class Contents:
    url: str
    marker: dict[str, Any] | None = None
    whole: list[Saved] = field(default_factory=list)
    """Those with a manifest and every file that it names, oldest first."""
    damaged: dict[str, str] = field(default_factory=dict)
    """What is wrong with each other folder that has a manifest. One without is only half copied."""
    in_the_way: str | None = None
    """With no marker: a file that mirroring to this URL could overwrite."""
    lost: bool = False
    """It has had a whole checkpoint, and now has no manifest at all."""

    def live(self, abandoned: Collection[str] = ()) -> list[Saved]:
        """The whole checkpoints, without those that the run has gone back from."""
        gone = {*abandoned, *(self.marker or {}).get("abandoned", ())}
        return [one for one in self.whole if one.id not in gone]

    def url_of(self, folder: str) -> str:
        return f"{self.url}/checkpoints/{folder}"

    def to_plain(self) -> dict[str, Any]:
        return {**vars(self), "whole": [[one.folder, one.manifest] for one in self.whole]}

    @classmethod
    def from_plain(cls, plain: dict[str, Any]) -> "Contents":
        return cls(**{**plain, "whole": [Saved(*one) for one in plain["whole"]]})


class Lister:
    """Reads a mirror's `Contents`, and each manifest only once, since a run may have many milestones."""

    def __init__(self, store: Store) -> None:
        self.files: dict[str, Stat] = {}
        """All those in `checkpoints` at the last listing."""
        self._store = store
        self._manifests: dict[tuple[str, Stat], bytes | None] = {}

    def contents(self) -> Contents:
        for _ in range(_LISTINGS):
            self.files = self._store.files("checkpoints")
            self._manifests = {
                (path, stat): (stat.version and self._manifests.get((path, stat)))
                or self._store.read(f"checkpoints/{path}")
                for path, stat in self.files.items()
                if STEP_FOLDER.fullmatch(path.removesuffix(f"/{MANIFEST}")) and "/" in path
            }
            # If one has been pruned since the listing, the listing may lack the one that took its place.
            if None not in self._manifests.values():
                return self._sorted_out()
        raise Unreachable(f"{self._store.url}: it lists checkpoints that it does not have")

    def marker(self) -> dict[str, Any] | None:
        if (content := self._store.read(MARKER)) is None:
            return None
        with suppress(ValueError):
            if isinstance(marker := json.loads(content), dict):
                return marker
        return {}  # a store without atomic writes has cut it short

    def _sorted_out(self) -> Contents:
        contents = Contents(self._store.url, self.marker())
        for (path, _), content in self._manifests.items():
            folder = path.partition("/")[0]
            try:
                contents.whole.append(self._checked(folder, content or b"", contents.url_of(folder)))
            except Damaged as error:
                contents.damaged[folder] = str(error)
        contents.whole.sort(key=lambda one: (one.step, one.folder.startswith(SPARE)))
        if contents.marker is None:
            ours = [path for path in self.files if re.match(rf"{STEP_FOLDER.pattern}/|{FROZEN}/", path)]
            names = self._store.existing(RECORDS)
            contents.in_the_way = next(iter(names + [f"checkpoints/{path}" for path in ours]), None)
        elif not self._manifests:
            # Release 0e2fe13's marker does not tell. It wrote the records just before the first manifest.
            had_one = contents.marker.get("has_saved")
            contents.lost = bool(self._store.existing(RECORDS) if had_one is None else had_one)
        return contents

    def _checked(self, folder: str, content: bytes, url: str) -> Saved:
        saved = Saved(folder, parse_manifest(content, url))
        for path in saved.files:
            # A name with a slash would be downloaded to somewhere else.
            if path not in self.files or path.count("/") != 1:
                raise Damaged(f"the checkpoint {url} is damaged: {path} is missing")
        return saved


def local_checkpoints(checkpoints: Path) -> list[Saved]:
    """Those whose manifests can be read, oldest first."""
    found = []
    for path in checkpoints.glob("step-*"):
        with suppress(Damaged):
            if STEP_FOLDER.fullmatch(path.name):
                found.append(Saved(path.name, read_manifest(path)))
    return sorted(found, key=lambda one: one.step)
