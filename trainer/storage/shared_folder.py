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
_GRACE_SECONDS = 3.0
"""After a failure, how long rank 0 goes on waiting once no other rank is writing."""
_HEARTBEATS = "heartbeats"


class SharedFolder:
    """Reports go through torchrun's store, since the writers' threads cannot use the ranks' collectives."""

    def __init__(self, path: Path, group: Group) -> None:
        """Raises unless rank 0 can read what each rank writes to `path`."""
        self.rank, self._size, self._group = group.rank, group.size, group
        self.label = group.broadcast(secrets.token_hex(4))
        """Names this start, so that a rank left over from an earlier start cannot write into its files."""
        self.failing = False
        """The run is ending on an error, so other ranks may never report."""
        self._store = dist.PrefixStore("shards", group.store)
        self._check(path / f".partial-{self.label}", group)

    def report(self, folder: Path, checksums: Mapping[str, str]) -> None:
        files = {name: [checksum, (folder / name).stat().st_size] for name, checksum in checksums.items()}
        self._store.set(f"{folder.name}/{self.rank}", json.dumps(files))

    def barrier(self) -> None:
        """Only the training thread may call this."""
        self._group.barrier()

    def heartbeat(self) -> None:
        """After a failure, tell rank 0 that this rank is still writing."""
        self._store.add(_HEARTBEATS, 1)

    def collect(self, folder: Path) -> dict[str, str]:
        """On rank 0: wait for the other ranks' files, and return their checksums."""
        keys, heartbeats, silence = [f"{folder.name}/{rank}" for rank in range(1, self._size)], 0, 0.0
        while keys and not self._store.check(keys):
            if silence > _GRACE_SECONDS:
                raise StokerError("some ranks have not written their shards")
            time.sleep(_POLL_SECONDS)
            if self.failing:
                before, heartbeats = heartbeats, self._store.add(_HEARTBEATS, 0)
                silence = silence + _POLL_SECONDS if heartbeats == before else 0.0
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
