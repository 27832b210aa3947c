"""Which checkpoints are pruned. `CheckpointFolder.prune` and `MirrorUpdater` do the deleting.

Every list is oldest first. A damaged checkpoint is in no list, and so stays: someone may repair it.
"""

from collections.abc import Collection, Sequence

from trainer.storage.catalogue import Saved


def to_prune(checkpoints: Sequence[Saved], keep: int, pinned: Collection[int]) -> list[Saved]:
    """All but the latest `keep` steps, the best, the permanent checkpoints and the `pinned` steps."""
    newest, steps = checkpoints[-1], sorted({saved.step for saved in checkpoints})
    kept = {*steps[-keep:], newest.best_step, *pinned}
    return [saved for saved in checkpoints if saved.step not in kept and not is_permanent(saved, newest)]


def is_permanent(saved: Saved, newest: Saved) -> bool:
    """A milestone, or a checkpoint that the run went back to or was amended at, and may go back to again."""
    return saved.is_milestone or saved.step == newest.went_back_to or saved.step in newest.amended_at


def to_prune_in_mirror(mirrored: Sequence[Saved], local: Sequence[Saved]) -> list[Saved]:
    """A restored folder lacks the older checkpoints, so the mirror cannot simply keep what the folder has."""
    newest, pinned = mirrored[-1], [saved.step for saved in local]
    if all(saved.step != newest.best_step for saved in mirrored):  # the old best stays until the new arrives
        pinned += [saved.step for saved in mirrored if saved.step == saved.best_step][-1:]
    return to_prune(mirrored, newest.manifest["options"]["checkpoint.keep"], pinned)
