import sys
from importlib.machinery import PathFinder

import pytest
import torch

from loader_workers import DataLoader
from tests.examples.ranks import in_one_process, run_example
from tests.harness import ROOT

# PyPI's torchvision does not import beside a CPU build of torch, and would take Lightning and transformers
# with it. So .ci/tools installs it apart, and only this test's process sees it.
APART = str(ROOT / ".tools" / "torchvision")


def import_torchvision():
    """Its transforms are pure Python, but its import registers fakes of two compiled operators."""
    sys.path.append(APART)
    register_fake = torch.library.register_fake
    torch.library.register_fake = lambda *_, **__: lambda function: function
    try:
        import torchvision  # noqa: F401
    finally:
        torch.library.register_fake = register_fake


def main(folder):
    import_torchvision()
    script = run_example("with_torchvision")
    loader = script["loader"]
    batches = iter(loader)
    next(batches)
    state, rest = loader.state_dict(), list(batches)
    assert any(labels.max() < 1 for _, labels in rest), "nothing was mixed"

    resumed = DataLoader(loader.dataset, loader.batch_size, shuffle=True, collate_fn=loader.collate_fn)
    resumed.load_state_dict(state)
    torch.testing.assert_close(list(resumed), rest, rtol=0, atol=0)
    return script["right"] / len(loader.dataset)


@pytest.mark.skipif(not PathFinder.find_spec("torchvision", [*sys.path, APART]), reason="run .ci/tools")
def test_the_example_learns_and_its_crops_and_mixup_resume_without_workers(tmp_path):
    assert in_one_process("tests.examples.test_torchvision:main", tmp_path) > 0.8
