"""`--checkpoint.sharded`: ranks write to one folder, and tell rank 0 when their files are on disk."""

import json
import secrets
import time
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

import torch.distributed as dist

from loader_workers import StokerError
from trainer.ranks.group import Group
from trainer.storage.run_folder import writing

_POLL_SECONDS = 0.02
_GRACE_SECONDS = 5.0
"""After a failure, how much longer than rank 0 the other ranks may take to write."""


class SharedFolder:
    """Reports go through torchrun's store, since the writers' threads cannot use the ranks' collectives."""

    def __init__(self, path: Path, group: Group) -> None:
        """Raises unless what each rank writes to `path`, rank 0 can read."""
        self.rank, self._size = group.rank, group.size
        self.label = group.broadcast(secrets.token_hex(4))
        """Of this start of the run, so that a rank that is left from another cannot write into its files."""
        self.failing = False
        """The run is ending on an error, so other ranks may never report."""
        self._store = dist.PrefixStore("shards", group.store)
        self._check(path / f".partial-{self.label}", group)

    def report(self, folder: Path, checksums: Mapping[str, str]) -> None:
        files = {name: [checksum, (folder / name).stat().st_size] for name, checksum in checksums.items()}
        self._store.set(f"{folder.name}/{self.rank}", json.dumps(files))

    def collect(self, folder: Path, own_seconds: float) -> dict[str, str]:
        """On rank 0: wait for the other ranks' files, and return their checksums."""
        keys, patience = (
            [f"{folder.name}/{rank}" for rank in range(1, self._size)],
            own_seconds + _GRACE_SECONDS,
        )
        while keys and not self._store.check(keys):
            if patience < 0:
                raise StokerError(f"cannot complete {folder}, since some ranks have not written their shards")
            time.sleep(_POLL_SECONDS)
            patience -= _POLL_SECONDS * self.failing
        checksums = {}
        for key in keys:
            for name, (checksum, size) in json.loads(self._store.get(key)).items():
                with (folder / name).open("rb") as file:  # on NFS, only opening a file refreshes its size
                    if file.seek(0, 2) != size:
                        raise OSError(f"{name} does not have the {size} bytes that its rank wrote")
                checksums[name] = checksum
            self._store.delete_key(key)
        return checksums

    def _check(self, probe: Path, group: Group) -> None:
        if group.rank == 0:
            with writing(probe.parent):
                probe.mkdir()
        group.barrier()
        problem = None
        try:
            (probe / str(group.rank)).write_text(self.label)
        except OSError as error:
            problem = f"rank {group.rank} cannot write there ({error.strerror})"
        problems = group.all_gather(problem)
        if group.rank == 0:
            for rank in range(group.size):
                try:
                    (probe / str(rank)).unlink()
                except OSError:
                    problems.append(f"rank 0 does not see what rank {rank} writes there")
            with suppress(OSError):
                probe.rmdir()
        if problem := group.broadcast(next(filter(None, problems), None)):
            raise StokerError(
                f"--checkpoint.sharded needs a folder that all ranks share, and {probe.parent} is not one: "
                f"{problem}; put --out on a shared file system, or give --checkpoint.sharded false"
            )
