"""A small job to mirror, and ways to look at a mirror and to hold up its requests."""

import json
import os
import re
import threading
from pathlib import Path

import torch
from torch import nn

from tests import harness
from tests.jobs import editable
from tests.object_store import STALL
from trainer.storage.checkpoint import Checkpoint


def best_at_2(lr):
    def model():
        return nn.Sequential(nn.Linear(4, 4).requires_grad_(False), nn.Dropout(0.2), nn.Linear(4, 4))

    def validate(run):
        if os.environ.get("FAIL_AT") == str(run.step):
            raise OSError("the validation failed")
        if os.environ.get("WAIT_AT") == str(run.step):
            harness.wait_until(Path(os.environ["WAIT_FOR"]).exists)
        return {"loss": abs(run.step - 2)}

    return {
        "model": model,
        "validate": validate,
        "predict": lambda model, data, lines: (model(torch.ones(4)).tolist() for _ in lines),
        "defaults": {"valid.every": 2, "checkpoint.every": 2, "report.every": 2, "metrics.port": 0},
    }


def start(out, *words, **how):
    return editable.start(best_at_2, out, *words, **how)


def train(out, *words, **how):
    return editable.train(best_at_2, out, *words, **how).output


def refusal(out, *words, **how):
    return editable.refusal(best_at_2, out, *words, **how)


def unmirrored(run, out, code=1):
    """The output of a run that has ended without completing its mirror."""
    result = run.finish()
    assert result.code == code and result.output.count("error:") == 1, result.output
    assert status_of(out)["state"] == "unmirrored" and not status_of(out)["mirror"]["complete"]
    return result.output


def status_of(out):
    return json.loads((out / "status.json").read_bytes())


def is_upload(request):
    """Any write but the one with which a start tries the store."""
    return request.method == "PUT" and ".upload-" not in request.path


def command(*words, **how):
    return harness.stoker(*words, env={"EDIT": f"{__name__}:best_at_2", **how.pop("env", {})}, **how)


def impatient(words):
    """The trainer, with short deadlines for a silent store."""
    from trainer.main import main
    from trainer.mirror import download

    download.SILENCE_SECONDS = download.BRIEF_SILENCE_SECONDS = 0.5
    return main(words)


def stored(out, which="latest"):
    return Checkpoint.open(out / "checkpoints" / which).weights()


def steps_in(names):
    return [int(step) for step in re.findall(r"checkpoints/step-(\d+)/manifest.json", " ".join(names))]


def files_of(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def children(pid):
    return [
        int(one) for task in Path(f"/proc/{pid}/task").iterdir() for one in _read(task / "children").split()
    ]


def store_process_of(run):
    (pid,) = (one for one in children(run.pids[0]) if "trainer.mirror" in _read(f"/proc/{one}/cmdline"))
    return pid


def has_ended(pid):
    return not _read(f"/proc/{pid}/cmdline")


def _read(path):
    try:
        return Path(path).read_text()
    except (FileNotFoundError, ProcessLookupError):
        return ""


class Gate:
    """Holds the requests that match: until it is opened, or if it `drops` them, for ever."""

    def __init__(self, store, method, pattern, drops=False):
        self._method, self._pattern, self._drops = method, pattern, drops
        self._reached, self._opened = threading.Event(), threading.Event()
        store.rule = self

    def __call__(self, request):
        if request.method == self._method and re.search(self._pattern, request.path):
            self._reached.set()
            if self._drops:
                return STALL
            self._opened.wait(harness.DEADLINE_SECONDS)
        return None

    def wait(self):
        harness.wait_until(self._reached.is_set, f"a request for {self._pattern}")

    def open(self):
        self._opened.set()
