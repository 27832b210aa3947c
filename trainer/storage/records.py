"""The files beside a run's checkpoints. `stoker status` and the mirror read them without loading torch."""

import json
from contextlib import suppress
from pathlib import Path
from typing import Any

CONFIG, METRICS, LOSSES, LOG = "config.yaml", "metrics.jsonl", "losses.jsonl", "train.log"
RECORDS = (CONFIG, METRICS, LOSSES, LOG)
"""These go to the mirror with each checkpoint."""
STATUS = "status.json"


def read_status(folder: Path) -> dict[str, Any]:
    """Empty if the file is missing or is not JSON."""
    with suppress(FileNotFoundError, NotADirectoryError, ValueError):
        return json.loads((folder / STATUS).read_bytes())
    return {}
