"""`stoker save` and `stoker stop`: leave a request in a live run's folder, and wait until it is obeyed."""

import time
from pathlib import Path
from typing import Any

from launch.status import BAD_STATES, status_of
from loader_workers.errors import StokerError
from trainer.storage.ownership import is_locked
from trainer.storage.records import LIVE_STATES, SAVE_REQUEST, STOP_REQUEST, read_status

_POLL_SECONDS = 0.1
_NOTICE_SECONDS, _EXIT_SECONDS = 10.0, 30.0


def save(folder: Path) -> str:
    request = _file_request(folder, SAVE_REQUEST)
    while (status := _settled_status(folder))["state"] in LIVE_STATES and request.exists():
        time.sleep(_POLL_SECONDS)
    if status["state"] in BAD_STATES:
        raise _has_failed(folder, request, status)
    return f"step {status_of(folder)['checkpoint_step']} is saved in {folder}"


def stop(folder: Path) -> str:
    request = _file_request(folder, STOP_REQUEST)
    while (status := _settled_status(folder))["state"] in LIVE_STATES:
        time.sleep(_POLL_SECONDS)
    deadline = time.monotonic() + _EXIT_SECONDS
    while is_locked(folder) and time.monotonic() < deadline:  # so that the same command can follow at once
        time.sleep(_POLL_SECONDS)
    if status["state"] in BAD_STATES:
        raise _has_failed(folder, request, status)
    request.unlink(missing_ok=True)
    return f"{status['state']} at step {status['step']}; the checkpoint is in {folder}"


def _file_request(folder: Path, name: str) -> Path:
    """A run that is still starting has the lock, and has written no status of its own yet."""
    while is_locked(folder) and read_status(folder).get("state") not in LIVE_STATES:
        time.sleep(_POLL_SECONDS)
    if (state := status_of(folder).get("state")) not in LIVE_STATES:
        raise StokerError(f"nothing is training in {folder}: the state of its run is {state}")
    (folder / name).touch()
    return folder / name


def _settled_status(folder: Path) -> dict[str, Any]:
    """A run whose rank 0 has just died looks killed, until that rank's parent has noticed."""
    deadline = time.monotonic() + _NOTICE_SECONDS
    while (status := status_of(folder))["state"] == "killed" and time.monotonic() < deadline:
        time.sleep(_POLL_SECONDS)
    return status


def _has_failed(folder: Path, request: Path, status: dict[str, Any]) -> StokerError:
    request.unlink(missing_ok=True)
    return StokerError(f"the run has ended as {status['state']} meanwhile; see `stoker status {folder}`")
