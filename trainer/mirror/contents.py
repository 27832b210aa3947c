"""What a mirror holds, as far as its listing and its manifests tell, and whether a run may write to it."""

from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any

from trainer.mirror.errors import Refused
from trainer.storage.catalogue import Saved

MARKER = "stoker-mirror.json"
"""The file that makes a URL a mirror. docs/reference/formats.md has its keys."""


@dataclass
class Contents:
    url: str
    marker: dict[str, Any]
    """Empty if the file is missing or cut short."""
    whole: list[Saved] = field(default_factory=list)
    """The checkpoints that have a manifest and every file that it names, oldest first."""
    damaged: dict[str, str] = field(default_factory=dict)
    """What is wrong with each other folder that has a manifest. A folder with no manifest is half copied."""
    in_the_way: str | None = None
    """If there is no marker: a file that mirroring to this URL could overwrite."""
    lost: bool = False
    """The mirror has had a whole checkpoint, and now has no manifest at all."""

    def live(self, abandoned: Collection[str] = ()) -> list[Saved]:
        """The whole checkpoints, except any that the run has gone back from."""
        gone = {*abandoned, *self.marker.get("abandoned", ())}
        return [saved for saved in self.whole if saved.id not in gone]

    def check_is_mirror(self) -> None:
        if self.in_the_way:
            raise Refused(
                f"{self.url} is not a mirror, as it has no {MARKER}, and mirroring to it could overwrite "
                f"its {self.in_the_way}; give another --mirror"
            )

    def check_belongs_to(self, run: str, seen: Collection[str]) -> None:
        """A mirror has no owner until its first checkpoint is complete. `seen` is the folder's `History`."""
        claimed = self.marker.get("run") == run
        if checkpoints := self.live() or self.whole:
            # A folder can hold checkpoints that lack its run's name: an earlier release's, which have no
            # lineage, and the best checkpoint that `--resume` copied.
            newest = checkpoints[-1]
            ours = newest.run == run or (
                newest.id in seen and (claimed or not newest.manifest.get("lineage"))
            )
        else:
            ours = claimed or not (self.damaged or self.lost)
        if not ours:
            raise Refused(
                f"the mirror {self.url} holds another run; give another --mirror, or to go on with that run "
                "give an empty --out and no --resume"
            )
