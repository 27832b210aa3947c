"""Notices that another rank has died."""

import threading
from collections.abc import Callable

from trainer.ranks.group import Group

_CLOSE_SECONDS = 2.0


class PeerMonitor:
    """Notices that the previous rank has died, by its closed connection, even from within a collective.

    NCCL does not: over NVLink or shared memory, its kernels wait for a dead rank for ever.
    """

    def __init__(self, group: Group, on_loss: Callable[[], object] = lambda: None) -> None:
        self.lost_rank: int | None = None
        self.expecting_exit = False
        self._group, self._on_loss = group, on_loss
        self._thread = threading.Thread(target=self._watch, name="stoker-peer-monitor", daemon=True)
        if group.size > 1:
            self._thread.start()

    def finish_together(self) -> None:
        """Wait until every rank has finished. From then on, any of them may exit."""
        self.expecting_exit = True
        self._group.barrier()

    def close(self) -> None:
        """Also closes the group, since a thread that woke during shutdown would abort the process."""
        self.expecting_exit = True
        if self._thread.is_alive():
            self._group.disconnect()
            self._thread.join(_CLOSE_SECONDS)

    def _watch(self) -> None:
        rank = (self._group.rank - 1) % self._group.size
        self._group.wait_for_disconnect(rank)
        if not self.expecting_exit:
            self.lost_rank = rank
            self._on_loss()
