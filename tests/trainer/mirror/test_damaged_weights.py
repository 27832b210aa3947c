"""A command that uses a run's weights as they are gets those that it asked for, or none."""

import shutil

import pytest

from trainer import StokerError
from trainer.mirror.download import open_checkpoint


@pytest.mark.parametrize(("name", "form"), [("out", "{}"), ("mirror", "file://{}")])
def test_no_other_checkpoint_stands_in_for_a_damaged_one(first, tmp_path, name, form):
    folder = shutil.copytree(first / name, tmp_path / name, symlinks=True)
    location = form.format(folder)
    (folder / "checkpoints/step-00000002/state.bin").write_bytes(b"damaged")
    with pytest.raises(StokerError, match=r"such as \S+/step-00000008$"), open_checkpoint(location):
        pass
    (folder / "checkpoints/step-00000008/state.bin").write_bytes(b"damaged")
    with pytest.raises(StokerError, match=r"8 .*is damaged.*/step-00000006$"), open_checkpoint(location):
        pass
