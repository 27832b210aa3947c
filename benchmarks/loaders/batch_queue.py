"""`BatchQueue` as an endless stream of shuffled batches, with its default settings."""

import socket
import subprocess
import sys
import tempfile
from collections.abc import Generator
from pathlib import Path
from typing import Any

from benchmarks.loaders.peers import PRODUCERS
from loader_workers import BatchQueue
from loader_workers.protocol.keys import make_keys


def local(
    dataset: Any, batch_size: int, loaders: int | list[str] = PRODUCERS, **options: Any
) -> Generator[Any, None, None]:
    with BatchQueue(dataset, batch_size=batch_size, shuffle=True, loaders=loaders, **options) as queue:
        while True:
            yield from queue


def over_tcp(dataset: Any, batch_size: int, served: str, curve: bool = False) -> Generator[Any, None, None]:
    """From a loader host on loopback. `served` names the function that opens `dataset` on the host."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"tcp://127.0.0.1:{probe.getsockname()[1]}"
    command = [sys.executable, "-m", "loader_workers", served, "--bind", address, "--workers", str(PRODUCERS)]
    with tempfile.TemporaryDirectory() as folder:
        keys = Path(folder, "keys") if curve else None
        if keys:
            make_keys(keys)
            command += ["--keys", str(keys)]
        with subprocess.Popen(command) as host:
            try:
                yield from local(dataset, batch_size, [address], keys=keys)
            finally:
                host.terminate()
