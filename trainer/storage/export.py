"""`stoker export`: a checkpoint's weights, for use without Stoker."""

from pathlib import Path

from trainer.storage.checkpoint import write_weights
from trainer.storage.checkpoint_folder import find_checkpoint
from trainer.storage.run_folder import local, writing


def export(path: Path, to: Path, raw: bool) -> str:
    """Write a safetensors file with the plain model's keys. Returns what it holds."""
    checkpoint = find_checkpoint(path, best=True)
    with writing(local(to)):
        to.parent.mkdir(parents=True, exist_ok=True)
        write_weights(checkpoint.weights(averaged=not raw), to)
    return f"the {'averaged ' * (checkpoint.has_average and not raw)}weights of step {checkpoint.step}"
