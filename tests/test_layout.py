"""What the entry points import. `lint-imports` checks the layers."""

import subprocess
import sys

from tests.harness import ROOT


def test_a_rank_and_the_command_start_before_torch_is_loaded():
    """A rank sets its parent-death signal first, and `stoker status` should not take seconds."""
    code = "import sys, launch.cli, trainer.main; sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], cwd=ROOT, check=True)
