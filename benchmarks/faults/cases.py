"""The chaos benchmark's runs, and how often each draws each fault. Restarts are slow, so they are rare."""

from collections.abc import Callable
from typing import NamedTuple

from benchmarks.faults import loader_faults as loaders
from benchmarks.faults import rank_faults as ranks
from benchmarks.faults.disturbed_run import DisturbedRun

Fault = Callable[[DisturbedRun], None]

_LOADERS = {
    loaders.loader_killed: 22,
    loaders.all_loaders_killed: 10,
    loaders.loader_frozen_then_woken: 6,
    loaders.loader_hung: 3,
    loaders.supervisor_killed: 10,
}
_HOSTS = {
    loaders.loader_host_slow: 12,
    loaders.loader_host_frozen_then_woken: 5,
    loaders.loader_host_killed: 5,
    loaders.loader_host_drained: 5,
}
_PROBES = {loaders.loader_host_slow_until_probed: 2}
_NETWORK = {
    loaders.loader_host_cut_off: 6,
    loaders.loader_host_cut_off_and_reset: 4,
    loaders.connections_reset: 10,
}
_DATA_NETWORK = {
    loaders.data_port_cut_off: 6,
    loaders.data_connections_reset: 10,
    loaders.loader_host_cut_off_for_25_s: 0.15,
}
_RANKS = {
    ranks.rank_killed: 3,
    ranks.rank_killed_during_a_recovery: 1.5,
    ranks.rank_killed_while_validating: 0.4,
    ranks.rank_0_killed_while_saving: 0.7,
    ranks.rank_frozen_then_woken: 1,
    ranks.rank_sent_sigterm: 0.8,
    ranks.machine_lost: 0.4,
    ranks.all_ranks_killed: 0.5,
}
_FLIPS = {ranks.bit_flipped: 1.5}
_DISK = {
    ranks.disk_full_during_a_save: 1.0,
    ranks.disk_full_during_a_log_write: 1.0,
    ranks.disk_still_full_at_the_restart: 0.4,
}
_RESIZES = {ranks.stopped_and_resized: 4, ranks.killed_and_resized: 2}
# A stream's partitions wait 6 s for a silent host.
_STREAMS = {
    **_LOADERS,
    **_HOSTS,
    **_RANKS,
    **_FLIPS,
    loaders.loader_host_frozen_then_woken: 2,
    loaders.loader_host_cut_off: 2,
    loaders.connections_reset: 6,
}

NEED_NETWORK, NEED_DISK = {*_NETWORK, *_DATA_NETWORK}, {*_DISK}


class Case(NamedTuple):
    about: str
    faults: int
    weights: dict[Fault, float]
    job: str = "indexed"
    flags: tuple[object, ...] = ("--loaders.local", 2)
    ranks: int = 4
    hosts: int = 2
    """How many addresses the run is given. At the start the first two have a host."""
    exact: bool = False
    """With `--parallel exact`. The undisturbed run then has one rank."""


CASES = {
    "indexed": Case(
        "a data set with a length", 400, _LOADERS | _HOSTS | _PROBES | _NETWORK | _RANKS | _FLIPS | _DISK
    ),
    "large": Case(
        "batches of 1.1 MiB with --keys, where host faults hit a batch that is half sent",
        720,
        {fault: weight / 2 for fault, weight in _LOADERS.items()}
        | _HOSTS
        | _PROBES
        | _NETWORK
        | _DATA_NETWORK
        | _RANKS,
        job="large",
        flags=("--loaders.local", 1, "--batch.per_step", 3),
        ranks=2,
    ),
    "resized": Case(
        "1 to 4 ranks and 1 to 4 loader hosts, with no local loader",
        350,
        _LOADERS
        | _RESIZES
        | {loaders.loader_host_added: 10, loaders.loader_host_removed: 10}
        | {loaders.loader_host_slow: 10, loaders.connections_reset: 10},
        flags=("--batch.per_step", 4),
        hosts=4,
        exact=True,
    ),
    "scaled": Case(
        "1 to 4 ranks, whose local loaders grow and shrink by themselves",
        150,
        {loaders.loader_killed: 25, loaders.all_loaders_killed: 12, loaders.supervisor_killed: 12}
        | {loaders.loader_frozen_then_woken: 3, loaders.local_loaders_grew: 20}
        | {loaders.local_loaders_grew_then_shrank: 8}
        | _RESIZES,
        # One rank with four permits cannot keep three loaders busy, so it would never get a fourth.
        flags=("--batch.per_step", 4, "--queue.size", 8),
        ranks=2,
        hosts=0,
        exact=True,
    ),
    "stream": Case(
        "a hand-written stream with no state", 100, _STREAMS, job="stream", flags=("--batch.partitions", 8)
    ),
    "shards": Case("`Shards` of tars", 100, _STREAMS, job="stream"),
    "sharded": Case(
        "--checkpoint.sharded, with faults of ranks and of the disk",
        40,
        _RANKS | _FLIPS | _DISK | {ranks.other_rank_killed_while_saving: 1},
        flags=("--loaders.local", 2, "--checkpoint.sharded", True),
    ),
    "ranks": Case(
        "only faults of ranks, one of which is frozen until it is replaced",
        100,
        _RANKS | _FLIPS | {ranks.rank_frozen_until_replaced: 0.01},
        hosts=0,
    ),
    "fsdp": Case(
        "--parallel fsdp, which goes back to a copy after a kill",
        40,
        _RANKS,
        flags=("--loaders.local", 2, "--parallel", "fsdp"),
        ranks=3,
        hosts=0,
    ),
}
