"""Names a rank that has gone silent, long before the stall timeout would."""

import logging
from contextlib import suppress

from loader_workers import StokerError
from trainer.ranks.failure import Cause
from trainer.ranks.rank import Rank
from trainer.ranks.watchdog import TICK_SECONDS, Watchdog
from trainer.reporting.status import RunStatus

log = logging.getLogger("stoker")

SILENT_SECONDS = 5.0
_WATCHERS = 8
"""The first ranks, and the last rank, read all heartbeats. If all ranks did, they would flood the store."""


def frozen_warning(name: str) -> str:
    return (
        f"warning: {name} is frozen, is cut off or holds the GIL: it has been silent for {SILENT_SECONDS:g} s"
    )


class FrozenWatch:
    """Each rank's watchdog beats in the store. Silence counts in ticks, so a suspended run has none."""

    def __init__(self, rank: Rank, watchdog: Watchdog, status: RunStatus) -> None:
        """This is a collective."""
        group = rank.group
        self._rank, self._stopper, self._watchdog, self._status = group.rank, rank.stopper, watchdog, status
        self._keys = [f"heartbeat/{one}" for one in range(group.size)]
        self._watches = group.rank < _WATCHERS or group.rank == group.size - 1
        self._beats, self._silent_seconds = [b""] * group.size, [0.0] * group.size
        watchdog.store.add(self._keys[self._rank], 0)
        group.barrier()  # reading a key that is missing would block
        watchdog.on_tick.append(self._tick)

    def _tick(self) -> None:
        watchdog = self._watchdog
        # torchrun kills a rank soon after its signal, and a silent rank would keep the others from saving.
        is_silent = watchdog.store_is_silent or max(self._silent_seconds) > 2 * SILENT_SECONDS
        if is_silent and self._stopper.is_signalled:
            return watchdog.end("the run was told to stop while a rank was silent", Cause.STALL)
        watchdog.store.add(self._keys[self._rank], 1)
        if self._watches:
            before, self._beats = self._beats, watchdog.store.multi_get(self._keys)
            self._silent_seconds = [
                seconds + TICK_SECONDS if old == new else 0.0
                for seconds, old, new in zip(self._silent_seconds, before, self._beats, strict=True)
            ]
            self._report(
                [rank for rank, seconds in enumerate(self._silent_seconds) if seconds >= SILENT_SECONDS]
            )

    def _report(self, frozen: list[int]) -> None:
        failure, before = self._watchdog.failure, list(self._status.frozen)
        if frozen == before:
            return
        self._status.frozen = {rank: failure.hosts[rank] for rank in frozen}
        with suppress(StokerError):  # a full disk, which the training thread will find out by itself
            self._status.write()
            if all(rank in frozen for rank in range(min(self._rank, _WATCHERS))):  # so that one rank speaks
                for rank in frozen:
                    if rank not in before:
                        log.warning(frozen_warning(failure.name([rank])))
            if woken := [rank for rank in before if rank not in frozen]:
                log.info(f"{failure.name(woken)} answers again")
