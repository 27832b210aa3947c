"""`stoker export`: a checkpoint's model, for use without Stoker. Both functions return what they wrote."""

import shutil
import tempfile
from contextlib import suppress
from pathlib import Path

import torch

from loader_workers import StokerError
from loader_workers.command_line.user_options import UserOptions
from loader_workers.store.disk import replacing
from trainer.commands.trained_model import configure_alone, load_model
from trainer.mirror.download import open_checkpoint
from trainer.storage.checkpoint import WEIGHTS, Checkpoint
from trainer.storage.manifest import CHECKPOINT_FILE, MANIFEST
from trainer.storage.run_folder import local, writing
from trainer.storage.tensor_file import TensorFile

_PARTIAL = ".partial-export-"


def export_weights(path: str | Path, to: Path, raw: bool) -> str:
    """Write a safetensors file with the plain model's keys. It needs none of the job's code."""
    if CHECKPOINT_FILE.fullmatch(local(to).name) and (to.parent / MANIFEST).exists():
        raise StokerError(f"{to} would be a file of the checkpoint in that folder; give another place")
    if to.is_file() and to.stat().st_size and not _is_safetensors(to):
        raise StokerError(f"{to} is not an earlier export, so it is not replaced; give another file")
    with open_checkpoint(path) as checkpoint, writing(to):
        to.parent.mkdir(parents=True, exist_ok=True)
        with replacing(to) as partial:
            _write_weights(checkpoint, partial, raw)
    return _describe(checkpoint, raw)


def export_folder(path: str | Path, to: Path, raw: bool, given: UserOptions, job: str | None) -> str:
    """Write what `Job.export` writes, or else the weights. Nothing appears in `to` before all is written."""
    for left in local(to).glob(f"{_PARTIAL}*"):  # by an export that was killed
        shutil.rmtree(left)
    if to.exists() and (not to.is_dir() or any(to.iterdir())):
        # Files of an earlier export could be loaded in place of the new ones.
        raise StokerError(f"{to} is not an empty folder; delete it, or give another --to")
    with open_checkpoint(path) as checkpoint:
        _write_folder(checkpoint, to, raw, given, job)
    return _describe(checkpoint, raw)


def _write_folder(checkpoint: Checkpoint, to: Path, raw: bool, given: UserOptions, job: str | None) -> None:
    config = configure_alone(checkpoint, given, job)
    for key in given.flags:
        if not (config.job.export and key.startswith("job.")):
            raise StokerError(f"--{key} would have no effect on the export")
    with writing(to):
        to.mkdir(parents=True, exist_ok=True)
        partial = Path(tempfile.mkdtemp(prefix=_PARTIAL, dir=to))
    try:
        if config.job.export:
            model, data = load_model(checkpoint, config, raw)
            with torch.no_grad():
                config.job.export(model, data, partial)
        else:
            with writing(to):
                _write_weights(checkpoint, partial / WEIGHTS, raw)
        for file in partial.rglob("*.safetensors"):  # safetensors lets only a file's owner read it
            with suppress(OSError):
                file.chmod(to.stat().st_mode & 0o666)
        for file in list(partial.iterdir()):
            file.rename(to / file.name)
    finally:
        shutil.rmtree(partial)


def _write_weights(checkpoint: Checkpoint, path: Path, raw: bool) -> None:
    """Writes one tensor at a time. An averaged weight gets the dtype of the raw weight."""
    with checkpoint.reading():
        weights, values = checkpoint.stored_weights(), checkpoint.stored_weights(averaged=not raw)
        if unknown := sorted(values.keys() - weights.keys()):
            raise StokerError(f"the average has {unknown[0]}, which the weights lack; export with --raw")
        TensorFile(weights).save(path, lambda name: values[name][...])


def _is_safetensors(path: Path) -> bool:
    """Such a file begins with the length of its header, which is JSON."""
    with path.open("rb") as file:
        return file.read(9).endswith(b"\0\0\0{")


def _describe(checkpoint: Checkpoint, raw: bool) -> str:
    return f"the {'averaged ' * (checkpoint.has_average and not raw)}weights of step {checkpoint.step}"
