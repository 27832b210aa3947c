"""The loader benchmarks."""

import subprocess
import sys

from benchmarks.harness.settings import ROOT


def test_the_code_that_runs_in_the_peers_environment_does_not_import_stoker():
    script = (
        "import sys; sys.modules.update(trainer=None, loader_workers=None); "  # importing either now fails
        "from benchmarks.loaders import consumer, datasets, peers; from benchmarks.cache import epochs"
    )
    subprocess.run([sys.executable, "-c", script], cwd=ROOT, check=True)
