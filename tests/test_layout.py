"""The limits that keep the tree readable. `lint-imports` checks the layers."""

import subprocess
import sys
from collections import Counter

from tests.harness import ROOT

SOURCES = [
    path
    for top in ("trainer", "loader_workers", "launch", "benchmarks", "tests")
    for path in (ROOT / top).rglob("*.py")
    if path.name != "__init__.py"
]


def test_no_folder_has_more_than_14_modules():
    assert {folder: count for folder, count in Counter(p.parent for p in SOURCES).items() if count > 14} == {}


def test_no_file_has_more_than_400_lines():
    assert [path for path in SOURCES if len(path.read_text().splitlines()) > 400] == []


def test_a_rank_and_the_command_start_before_torch_is_loaded():
    """A rank sets its parent-death signal first, and `stoker status` should not take seconds."""
    code = "import sys, launch.cli, trainer.main; sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], cwd=ROOT, check=True)
