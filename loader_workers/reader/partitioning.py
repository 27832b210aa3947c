"""How the ranks agree on cutting a stream into partitions, from the user's wishes and the first rows."""

import logging
from collections.abc import Callable, Mapping
from typing import Any

from loader_workers.client.feed import Feed
from loader_workers.errors import Starved, StokerError
from loader_workers.plan.partitioned import MAX_PARTITIONS, ORDER, BatchId, Layout, default_partitions
from loader_workers.reader.base import Values
from loader_workers.reader.peers import Peers
from loader_workers.reader.permits import PartitionPermits
from loader_workers.streams.partition_batches import UNCHECKED
from loader_workers.streams.probe import Traits
from loader_workers.streams.resumable import SEED_CURE

log = logging.getLogger("stoker")


class Partitioning:
    def __init__(
        self,
        name: str,
        description: Mapping[str, Any],
        peers: Peers,
        *,
        partitions: int | None,
        split: str | None,
        per_step: int,
        lanes: bool = False,
    ) -> None:
        """Unless `partitions` or `split` is given, the stream gets one partition if there is any doubt that
        several would give each row once. With `lanes`, each of a step's micro-batches has its own partitions.
        """
        if partitions is not None and (type(partitions) is not int or not 1 <= partitions <= MAX_PARTITIONS):
            raise StokerError(
                f"the partitions of {name} must be a whole number from 1 to {MAX_PARTITIONS}, "
                f"not {partitions!r}"
            )
        if split not in (None, "source", "stride"):
            raise StokerError(f"the split of {name} must be 'source' or 'stride', not {split!r}")
        self.layout: Layout | None = None
        """None until it has been resumed or settled."""
        self._name, self._library, self._peers = name, description["library"], peers
        self._is_settled, self._is_given, self._split = False, bool(partitions), split
        self._order = ORDER
        shards = description["shards"]
        self._wanted = partitions or default_partitions(per_step, shards, split)
        self._lanes = per_step if lanes else 1
        if lanes and (partitions or shards or split):
            self._wanted = partitions or per_step * max(1, self._wanted // per_step)
            self._split = split or ("stride" if 0 < shards < self._wanted else None)
            if self._wanted % per_step:
                raise StokerError(f"a job with {per_step} lanes needs a multiple of {per_step} partitions")

    def resume(self, layout: Layout, trusted: bool) -> None:
        """Keep a saved layout's cuts. Unless the layout is `trusted`, the source is probed again."""
        self.layout, self._is_settled = layout, trusted
        self._wanted, self._is_given, self._split = layout.partitions, True, layout.split
        self._order = layout.order

    def keep(self, partitions: int, order: int) -> None:
        """Use this order, and this number unless the user has given one."""
        self._order = order
        if not self._is_given:
            self._wanted, self._is_given = partitions, True

    def settle(
        self,
        feed: Feed,
        permits_of: Callable[[Layout], PartitionPermits],
        values: Values,
        may_fail: bool = False,
    ) -> str:
        """A collective, until it has succeeded. Rank 0's loader reads the source's first rows.

        Returns a warning if those rows have just shown that the stream does not repeat itself.
        """
        if self._is_settled:
            return ""
        found, error, starved = None, "", False
        if self._peers.rank == 0:
            try:
                found = self._probe(feed, permits_of, values)
            except StokerError as failure:
                error, starved = str(failure), isinstance(failure, Starved)
        found, error, starved = self._peers.all_gather((found, error, starved))[0]
        if error and (starved or not may_fail):
            raise (Starved if starved else StokerError)(error)
        if not found:
            return ""
        layout, note, warning = found
        if note:
            log.info(note)
        if layout.partitions % self._lanes:
            raise StokerError(
                f"each of the job's {self._lanes} lanes needs a partition, and {self._name} has only one by "
                f"default. Give --batch.partitions {self._lanes} or a multiple of it, if the source splits "
                "its rows by `get_worker_info()` or ignores that"
            )
        self.layout, self._is_settled = layout, True
        return warning

    def _probe(
        self, feed: Feed, permits_of: Callable[[Layout], PartitionPermits], values: Values
    ) -> tuple[Layout, str, str]:
        """The layout, a note on why the stream is not read in parallel, and the warning."""
        name, partitions, split = self._name, self._wanted, self._split
        keeps_rows = self.layout.keeps_rows if self.layout else True
        permits = permits_of(Layout(partitions, split or "source", True, True, keeps_rows, self._order))
        permit = permits.permit(BatchId(0, 0, 0), values, reader=0, strict=False, probes=True)
        feed.describe()
        traits, note = Traits(*feed.call(permit._replace(task="probe"))), ""
        if not self._is_given and not split:
            doubt = "it declares no shards" if partitions == 1 else traits.doubt or self._doubt(traits)
            if doubt and (partitions > 1 or not self._library):
                note = (
                    f"{name} is read by one loader, since {doubt}. To read it in parallel, make it right for "
                    f"several workers (see `get_worker_info`), and give {self._how_to_give('N')}"
                )
            partitions = 1 if doubt else partitions
        if partitions > 1:
            split = split or ("source" if traits.splits else "stride")
            self._require_independent_copies(traits, split, permits.strict)
            if split == "stride":
                note = (
                    f"{name} does not split itself among workers, so it is split by stride: each of its "
                    f"{partitions} partitions reads all of it. To read faster, split it by "
                    "`get_worker_info()`"
                )
        layout = Layout(partitions, split or "source", traits.repeats, traits.jumps, keeps_rows, self._order)
        return layout, note, self._warning(traits, permits.strict)

    def _doubt(self, traits: Traits) -> str:
        """A library is known to split before it shuffles. Of other code, the first rows cannot show that."""
        if traits.remembers or traits.interferes:
            return "its copies share some state, such as a set of the rows seen or an open file"
        if not traits.splits:
            return "it does not split itself among workers"
        if not self._library and (traits.draws or not traits.repeats):
            return "it draws random numbers, and may shuffle before it splits"
        return ""

    def _require_independent_copies(self, traits: Traits, split: str, strict: bool) -> None:
        if traits.interferes or (traits.remembers and strict):
            raise StokerError(
                f"copies of the {self._name} data set disturb each other in one process, through a shared "
                f"file, set or generator. Make that in `__iter__`, or give {self._how_to_give('1')}"
            )
        if split == "stride" and not traits.repeats:
            raise StokerError(
                f"copies of the {self._name} data differ, so it cannot be split by stride. Give "
                f"{self._how_to_give('1')}; or split='source' if each copy may give all its rows; "
                f"or {SEED_CURE}"
            )

    def _how_to_give(self, partitions: str) -> str:
        option = f"--batch.partitions {partitions}, or " if self._name == "train" else ""
        return f"{option}partitions={partitions} in its Stream or BatchQueue"

    def _warning(self, traits: Traits, strict: bool) -> str:
        if traits.repeats:
            return ""
        outcome = f"is refused unless you {UNCHECKED}" if strict else "may repeat or miss rows"
        cure = "have it keep nothing outside the data set from row to row" if traits.remembers else SEED_CURE
        return (
            f"the {self._name} data gave other rows when it was read again, so going on within an epoch "
            f"after a resume or a loader's death {outcome}; {cure}"
        )
