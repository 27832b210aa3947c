"""One launch of two ranks runs all of a file's scenarios, because importing a framework takes seconds."""

import importlib
import json
import multiprocessing
import os
import runpy
import sys
import warnings
from contextlib import contextmanager
from pathlib import Path

from tests.harness import Started

RANKS = 2
_kept = []


def launch(module, folder, ranks=RANKS, function="main"):
    """What the module's `function(folder)` returns on each rank."""
    Started(
        "tests.examples.ranks:rank", [module, function, folder], ranks, {"CUDA_VISIBLE_DEVICES": ""}
    ).finish(check=True)
    return [json.loads(Path(folder, f"rank{rank}.json").read_text()) for rank in range(ranks)]


def rank(words):
    module, function, folder = words
    multiprocessing.set_start_method("fork", force=True)  # this process has inherited the harness's
    results = getattr(importlib.import_module(module), function)(Path(folder))
    Path(folder, f"rank{os.environ.get('RANK', 0)}.json").write_text(json.dumps(results))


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
