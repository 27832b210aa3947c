"""Whose a mirror is, whether it is ahead of the run's folder, and what it keeps. Nothing here does I/O.

`local` is the folder's checkpoints, oldest first, and `seen` has the ids in its `History`.
"""

from collections.abc import Collection, Sequence

from trainer.mirror.contents import MARKER, Contents, Saved
from trainer.mirror.errors import Refused


def check_is_mirror(contents: Contents) -> None:
    if contents.in_the_way:
        raise Refused(
            f"{contents.url} is not a mirror, as it has no {MARKER}, and mirroring to it could overwrite "
            f"its {contents.in_the_way}; give another --mirror"
        )


def check_not_lost(contents: Contents) -> None:
    if contents.lost:
        raise Refused(
            f"the mirror {contents.url} has had checkpoints, but their manifests are gone; put those back, "
            "or to start over give another --mirror"
        )


def check_belongs_to(run: str, contents: Contents, seen: Collection[str]) -> None:
    """A mirror has no owner until its first checkpoint is complete, since until then a run has no name."""
    claimed = (contents.marker or {}).get("run") == run
    if newest := (contents.live() or contents.whole)[-1:]:
        # A folder can hold checkpoints without its run's name: old ones, and the best that `--resume` copied.
        ours = newest[0].run == run or (newest[0].id in seen and (claimed or not newest[0].lineage))
    else:
        ours = claimed or not (contents.damaged or contents.lost)
    if not ours:
        raise Refused(
            f"the mirror {contents.url} holds another run; give another --mirror, or to go on with that run "
            "give an empty --out and no --resume"
        )


def is_ahead(mirrored: Saved, local: Sequence[Saved], seen: Collection[str]) -> bool:
    """Whether a checkpoint of the same run, and not abandoned, is newer work than any in the folder."""
    if _is_known(mirrored, local, seen):
        return mirrored.step > local[-1].step
    return mirrored.step >= local[-1].step or _resumed(mirrored) != _resumed(local[-1])


def check_not_forked(url: str, newest: Saved, local: Sequence[Saved], seen: Collection[str]) -> None:
    """If the folder went back without knowing of the mirror's latest work, only the user can choose."""
    ours = _resumed(local[-1])
    if _is_known(newest, local, seen) or _resumed(newest) == ours:
        return
    if ours and not any(one.id in seen and _resumed(one) == ours for one in local):
        raise Refused(
            f"the mirror {url} has work up to step {newest.step} that this folder has never had, and this "
            f"folder has since gone back and reached step {local[-1].step}; to go on from the mirror give an "
            "empty --out, or to go on from the folder give another --mirror"
        )


def to_prune(mirrored: Sequence[Saved], local: Sequence[Saved]) -> list[Saved]:
    """A restored folder lacks the older checkpoints, so the mirror cannot simply keep what the folder has."""
    newest, steps = mirrored[-1], sorted({one.step for one in mirrored})
    kept = {*steps[-newest.manifest["options"]["checkpoint.keep"] :], *(one.step for one in local)}
    kept |= {one.step for one in mirrored if one.step in (newest.best_step, newest.went_back_to)}
    if newest.best_step not in steps:  # until it arrives, the best before it stays
        kept.update([one.step for one in mirrored if one.step == one.best_step][-1:])
    return [one for one in mirrored if one.step not in kept and not one.manifest["milestone"]]


def _is_known(mirrored: Saved, local: Sequence[Saved], seen: Collection[str]) -> bool:
    return mirrored.id in seen or any(one.id == mirrored.id for one in local)


def _resumed(checkpoint: Saved) -> object:
    """It changes whenever the run goes back."""
    return checkpoint.lineage.get("resume")
