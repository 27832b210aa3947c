"""Virtual environments for the libraries that Stoker is compared with."""

import subprocess
import sys
from pathlib import Path

from benchmarks.harness.settings import ROOT


def installed(name: str) -> Path | None:
    """The Python of the environment `.venv-NAME`, if that is ready."""
    folder = ROOT / f".venv-{name}"
    return folder / "bin/python" if (folder / ".ready").exists() else None


def install(name: str, requirements: str) -> Path:
    """Makes that environment at its first use. Returns its Python."""
    folder = ROOT / f".venv-{name}"
    python = folder / "bin/python"
    if not installed(name):
        subprocess.run([sys.executable, "-m", "venv", folder], check=True)
        subprocess.run([python, "-m", "pip", "install", "--quiet", "-r", ROOT / requirements], check=True)
        (folder / ".ready").touch()
    return python
