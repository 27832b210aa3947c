"""One process imports a framework, which takes seconds, and forks the ranks of all of a file's scenarios."""

import json
import multiprocessing
import os
import pkgutil
import runpy
import sys
import warnings
from contextlib import contextmanager
from pathlib import Path

from tests import harness
from tests.harness import Started

RANKS = 2
_kept = []


def in_one_process(entry, folder):
    """What `module:function(folder)` returns. Processes that it starts share the module's imports."""
    words = [entry, folder, "result"]
    Started("tests.examples.ranks:call", words, env={"CUDA_VISIBLE_DEVICES": ""}).finish(check=True)
    return json.loads(Path(folder, "result0.json").read_text())


def on_ranks(entry, folder):
    """What `module:function(folder)` returns on each rank."""
    Started("tests.examples.ranks:call", [entry, folder, "rank"], RANKS).finish(check=True)
    return [json.loads(Path(folder, f"rank{rank}.json").read_text()) for rank in range(RANKS)]


def call(words):
    entry, folder, name = words
    multiprocessing.set_start_method("fork", force=True)  # this process has inherited the harness's
    harness.fork_from_here()
    harness.running.clear()  # a rank has inherited its siblings
    try:
        results = pkgutil.resolve_name(entry)(Path(folder))
    finally:
        while harness.running:
            harness.running.pop().end()
    Path(folder, f"{name}{os.environ.get('RANK', 0)}.json").write_text(json.dumps(results))


def run_example(name, *words):
    """Returns the script's globals."""
    sys.argv = [f"examples/{name}.py", *map(str, words)]
    # Freeing a DDP model straight after its last gloo collective can hang, so it is kept until the exit.
    _kept.append(runpy.run_path(sys.argv[0], run_name="__main__"))
    return _kept[-1]


def outcome(model, loss):
    return {"weights": [one.tolist() for one in model.parameters()], "loss": float(loss)}


@contextmanager
def warnings_into(results, name):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield
    results[name] = "\n".join(str(warning.message) for warning in caught)
