"""After a failure, the ranks find out through the store which of them are left, and in what state."""

import json
import time
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

from trainer.ranks.rendezvous import RankInfo, Rendezvous

_ANSWER_SECONDS = 2.0
_REPLACEMENT_SECONDS = 10.0
"""A dead rank's connections close before the driver has freed its GPU, and its parent is told only then."""


class Offer(NamedTuple):
    """What a survivor could save."""

    step: int | None = None
    """None unless its state is that of a whole step."""
    checksum: str = ""
    sees_folder: bool = False


class RollCall:
    def __init__(self, info: RankInfo, rendezvous: Rendezvous, offer: Offer, comes_back: bool) -> None:
        """Answers for this rank, and waits a moment for the other ranks."""
        self.offers = {info.rank: offer}
        """Of the ranks that have answered."""
        self.has_store = False
        self._info, self._rendezvous = info, rendezvous
        self._all_come_back, self._replaced = comes_back, list[int]()
        with suppress(RuntimeError):
            rendezvous.line.append("answers", json.dumps([info.rank, comes_back, *offer]) + "\n")
            self.has_store = True
        self._listen(_ANSWER_SECONDS, lambda: self._replaced == self.missing)

    @property
    def missing(self) -> list[int]:
        return [rank for rank in range(self._info.size) if rank not in self.offers]

    @property
    def first_whole(self) -> int | None:
        """The lowest rank that has a whole step."""
        return min((rank for rank, offer in self.offers.items() if offer.step is not None), default=None)

    @property
    def is_complete(self) -> bool:
        """Every rank has answered, and none is about to leave."""
        return not self.missing and self._all_come_back

    def is_rank_replaced(self) -> bool:
        """Whether a parent has replaced a missing rank, and the survivors can come back too. This waits."""
        self._listen(
            _REPLACEMENT_SECONDS, lambda: self._replaced or not (self.missing and self._all_come_back)
        )
        return bool(self._replaced) and self._all_come_back and self.has_store

    def _listen(self, seconds: float, is_enough: Callable[[], object]) -> None:
        deadline = time.monotonic() + seconds
        while self._read() and not is_enough() and time.monotonic() < deadline:
            time.sleep(0.005 + 0.0002 * self._info.size)  # many ranks must not flood the store

    def _read(self) -> bool:
        if self.has_store:
            try:
                # A survivor answers before it exits, so in this order it never passes for a dead rank.
                replaced = self._rendezvous.replaced(self.missing)
                for line in self._rendezvous.line.get("answers").splitlines():
                    rank, comes_back, *offer = json.loads(line)
                    self.offers[rank] = Offer(*offer)
                    self._all_come_back &= comes_back
                self._replaced = [rank for rank in replaced if rank not in self.offers]
            except RuntimeError:
                self.has_store = False
        return self.has_store
