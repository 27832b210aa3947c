"""Which loader hosts a rank connects to. Hosts and ranks lie on a ring, and a rank takes the next hosts."""

import hashlib
import math
from collections.abc import Container, Iterable, Sequence

SUBSET_HOSTS = 32
"""A rank connects to this many hosts, or to more if some host would otherwise have fewer than two ranks."""


def ring_of(addresses: Iterable[str]) -> list[str]:
    """The hosts in an order that all ranks share, and in which neighbours are unlikely to fail together."""
    return sorted(addresses, key=lambda address: hashlib.sha256(address.encode()).digest())


def subset(ring: Sequence[str], rank: int, ranks: int, failing: Container[str] = ()) -> list[str]:
    """A rank's hosts. Failing hosts stay in the list, since they may recover, but do not fill a place.

    A host that is added or removed shifts a rank's subset by one host at most.
    """
    missing, first = max(SUBSET_HOSTS, math.ceil(2 * len(ring) / ranks)), rank * len(ring) // ranks
    chosen: list[str] = []
    while missing and len(chosen) < len(ring):
        chosen.append(ring[(first + len(chosen)) % len(ring)])
        missing -= chosen[-1] not in failing
    return chosen
