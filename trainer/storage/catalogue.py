"""The checkpoints of a run's folder or of its mirror, as their manifests describe them. It needs no torch."""

from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from loader_workers import StokerError
from trainer.storage.manifest import FROZEN, STEP_NAME, Damaged, manifest_checksum, read_manifest, run_of


@dataclass(frozen=True)
class Saved:
    """A checkpoint whose other files have not been verified."""

    folder: str
    """The name of its folder in `checkpoints`."""
    manifest: dict[str, Any]

    @cached_property
    def id(self) -> str:
        """Differs between two saves of the same step."""
        return manifest_checksum(self.manifest)

    @property
    def step(self) -> int:
        return self.manifest["step"]

    @property
    def best_step(self) -> int | None:
        return self.manifest.get("best_step")

    @property
    def is_milestone(self) -> bool:
        return self.manifest["milestone"]

    @property
    def run(self) -> str:
        return run_of(self.manifest)

    @property
    def resumed_from(self) -> dict[str, Any] | None:
        """The checkpoint that `--resume` led to. This changes whenever the run goes back."""
        return (self.manifest.get("lineage") or {}).get("resume")

    @property
    def went_back_to(self) -> int | None:
        """The step of the run's own checkpoint that `--resume` named."""
        source = self.resumed_from
        return source["step"] if source and source["run"] == self.run and source["via"] != "latest" else None

    @property
    def amended_at(self) -> set[int]:
        return {amendment["step"] for amendment in self.manifest.get("amendments", ())}

    @property
    def files(self) -> dict[str, str]:
        """The checksum of each file that the checkpoint needs, by the file's path in `checkpoints`."""
        own = {f"{self.folder}/{name}": checksum for name, checksum in self.manifest["sha256"].items()}
        return {f"{FROZEN}/{one}.safetensors": one for one in self.manifest.get(FROZEN, ())} | own

    def is_in(self, checkpoints: Path) -> bool:
        """False if the run has since pruned the checkpoint or saved its step again."""
        with suppress(Damaged):
            return read_manifest(checkpoints / self.folder) == self.manifest
        return False


def step_folders(checkpoints: Path) -> dict[int, Path]:
    """By step, oldest first. No manifest is read."""
    found = (path for path in checkpoints.glob("step-*") if STEP_NAME.fullmatch(path.name))
    return dict(sorted((int(path.name[5:]), path) for path in found))


def read_catalogue(checkpoints: Path, skipping: type[StokerError] = Damaged) -> list[Saved]:
    """The checkpoints whose manifests can be read, oldest first."""
    found = []
    for path in step_folders(checkpoints).values():
        with suppress(skipping):
            found.append(Saved(path.name, read_manifest(path)))
    return sorted(found, key=lambda saved: saved.step)
