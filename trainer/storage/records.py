"""The files beside a run's checkpoints. `stoker status` and the mirror read them without loading torch."""

import json
import os
from contextlib import suppress
from datetime import datetime
from pathlib import Path
from time import time
from typing import Any

from loader_workers.store.disk import replacing

CONFIG, METRICS, LOSSES, LOG = "config.yaml", "metrics.jsonl", "losses.jsonl", "train.log"
RECORDS = (CONFIG, METRICS, LOSSES, LOG)
"""These go to the mirror with each checkpoint."""
STATUS = "status.json"
LIVE_STATES = ("running", "recovering")
SAVE_REQUEST, STOP_REQUEST = ".save-requested", ".stop-requested"
"""`stoker save` and `stoker stop` make these files, and rank 0 deletes each when it has obeyed."""


def read_status(folder: Path) -> dict[str, Any]:
    """Empty if the file is missing or is not a JSON object."""
    with suppress(FileNotFoundError, NotADirectoryError, ValueError):
        if isinstance(status := json.loads((folder / STATUS).read_bytes()), dict):
            return status
    return {}


def amend_status(folder: Path, **changes: Any) -> None:
    """For a parent or a survivor, when rank 0 cannot write. The status of an ended run stays as it is."""
    if (status := read_status(folder)).get("state") in LIVE_STATES:
        with replacing(folder / STATUS, folder / f".partial-{os.getpid()}-{STATUS}") as partial:
            partial.write_text(json.dumps(status | changes | {"updated": time()}))


def dated(line: str) -> str:
    """A line for the log."""
    return f"{datetime.now().astimezone().isoformat(timespec='seconds')} {line}"
