"""Runs the code of a release, taken from git, or today's code, in processes that have loaded no other."""

import importlib
import itertools
import multiprocessing
import os
import signal
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

from torch.optim.optimizer import register_optimizer_step_post_hook

from tests.harness import ROOT, Started

RELEASES = [
    "080d4e2",
    "0e2fe13",
]
"""Their commits, oldest first. A new release needs only a line here."""
PACKAGES = ("launch", "loader_workers", "trainer")
_LIBRARIES = [
    *("pytest", "torch._dynamo", "torch.distributed.fsdp", "torch.distributed.tensor", "numpy.ma", "msgpack"),
    *("jsonargparse", "docstring_parser", "attrs", "zmq.utils.monitor", "prometheus_client.core"),
    *("pyarrow.parquet", "sacrebleu", "sentencepiece", "peft", "transformers.models.llama.modeling_llama"),
]
"""Imported once, before the processes are forked."""


def since(first):
    """That release and the later ones."""
    return RELEASES[RELEASES.index(first) :]


@dataclass(frozen=True)
class Tree:
    """A folder that holds Stoker's packages."""

    path: Path
    bytecode: Path
    """A cache, since every process imports Stoker anew."""

    def call(self, entry, *words, cwd, ranks=1, stdin="", stop_after=0):
        """Run `module:function(words)`. It gets SIGTERM after `stop_after` updates, as on pre-emption."""
        path = os.pathsep.join([str(self.path), str(ROOT)])
        env = {"PYTHONPATH": path, "CUDA_VISIBLE_DEVICES": "", "HF_HUB_OFFLINE": 1}
        env |= {"PYTHONPYCACHEPREFIX": self.bytecode, "PYTHONDONTWRITEBYTECODE": ""}
        words = [self.path, entry, stop_after, *words]
        result = Started(f"{__name__}:_enter", words, ranks, env, cwd, stdin, split=True).finish()
        assert result.code == (128 + signal.SIGTERM if stop_after else 0), f"{words}:\n{result.output}"
        return result

    def train(self, *words, **how):
        return self.call("trainer.main:main", *words, **how).output

    def stoker(self, *words, **how):
        return self.call("launch.cli:main", *words, **how).stdout


def check_out(folder, commits=RELEASES):
    """Each commit's `Tree`, and the working tree's as `today`."""
    # The harness would load today's Stoker into the server that all processes are forked from.
    multiprocessing.set_forkserver_preload(_LIBRARIES)
    for commit in commits:
        archive = subprocess.check_output(["git", "archive", commit, *PACKAGES, "pyproject.toml"], cwd=ROOT)
        (folder / commit).mkdir(parents=True)
        subprocess.run(["tar", "-x"], input=archive, cwd=folder / commit, check=True)
    paths = {commit: folder / commit for commit in commits} | {"today": ROOT}
    return {name: Tree(path, folder / "bytecode") for name, path in paths.items()}


def _enter(words):
    tree, entry, stop_after, *words = words
    assert not sys.modules.keys() & PACKAGES, "run this check apart from the other tests"
    sys.path.insert(0, tree)
    multiprocessing.set_start_method(None, force=True)  # as in a script, and not the harness's
    sys.pycache_prefix, sys.dont_write_bytecode = os.environ["PYTHONPYCACHEPREFIX"], False
    updates = itertools.count(1)

    def count_update(*_):
        if next(updates) == int(stop_after):
            signal.raise_signal(signal.SIGTERM)

    if int(stop_after):
        register_optimizer_step_post_hook(count_update)
    module, function = entry.split(":")
    code = getattr(importlib.import_module(module), function)(words)
    # An editable install would supply any module that the release lacks from today's tree.
    files = [one.__file__ for name, one in list(sys.modules.items()) if name.partition(".")[0] in PACKAGES]
    assert files and [file for file in files if not Path(file).is_relative_to(tree)] == []
    return code
