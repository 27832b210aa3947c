"""Where a run came from. Each checkpoint records the lineage, so folders may be moved or renamed."""

import secrets
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from trainer.migrations import recorded_run
from trainer.storage.checkpoint import Checkpoint


@dataclass(frozen=True)
class SourceCheckpoint:
    """The checkpoint that `--resume` or `--init` led to."""

    weights: str
    """Their checksum, which unlike the manifest's stays when a step is saved again. If it is empty, only the
    path that was given is known, and `name` has all of that path."""
    step: int
    name: str
    """The last part of the path that was given, which is all there is to compare once the source is gone."""
    run: str
    via: str
    """`latest` or `best` if the path leads to another checkpoint as its run goes on, and otherwise empty."""
    branch: str | None = None

    @classmethod
    def of(cls, checkpoint: Checkpoint, given: Path, branch: str | None = None) -> "SourceCheckpoint":
        via = given.name if given.name in ("latest", "best") else ""
        via = via or ("" if given.resolve() == checkpoint.path.resolve() else "latest")
        run = recorded_run(checkpoint.manifest)
        return cls(checkpoint.weights_checksum, checkpoint.step, given.name, run, via, branch)

    def is_what_gave(self, other: "SourceCheckpoint") -> bool:
        """Whether the `--resume` that gave this source would give `other` now."""
        moved_on = bool(self.via and self.run) and (self.via, self.run) == (other.via, other.run)
        return other.branch in (None, self.branch) and (
            moved_on or (self.weights, self.step) == (other.weights, other.step)
        )


@dataclass(frozen=True)
class Lineage:
    run: str = field(default_factory=lambda: secrets.token_hex(8))
    """The run's random name. It is the same in all checkpoints that follow each other in one folder."""
    resume: SourceCheckpoint | None = None
    init: SourceCheckpoint | None = None

    @classmethod
    def of(cls, checkpoint: Checkpoint) -> "Lineage":
        saved = checkpoint.metadata["lineage"]
        return cls(
            saved["run"], *(saved[key] and SourceCheckpoint(**saved[key]) for key in ("resume", "init"))
        )

    @property
    def branch(self) -> str:
        """A label that changes when the run goes back with `--resume`, but not after a crash."""
        return f"{self.resume.step} {self.resume.weights} {self.resume.branch}" if self.resume else ""

    def wrote(self, manifest: Mapping[str, Any]) -> bool:
        """Whether this run wrote a checkpoint in its folder. `--resume` may have copied another's there."""
        if run := recorded_run(manifest):
            return run == self.run
        return not self.resume or self.resume.run == self.run

    def state_dict(self) -> Mapping[str, Any]:
        return asdict(self)
