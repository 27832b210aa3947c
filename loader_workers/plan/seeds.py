"""Randomness that is derived from a key, never stored.

Everything here is plain integer arithmetic, so no library upgrade can reorder a run's data.
"""

import hashlib

import numpy as np

_BLAKE = hashlib.blake2b(digest_size=8)
_ROUNDS = 6
_SMALL = 1 << 14


def derive(*key: int | str) -> int:
    """A 63-bit seed that depends on every part of `key`."""
    hashed = _BLAKE.copy()  # quicker than making one
    hashed.update("\0".join(map(str, key)).encode())
    return int.from_bytes(hashed.digest(), "little") >> 1


def scramble(numbers: np.ndarray, seed: int) -> np.ndarray:
    """A uniform 64-bit hash of each number (the SplitMix64 finaliser)."""
    x = numbers.astype(np.uint64) * np.uint64(0x9E3779B97F4A7C15) + np.uint64(seed)
    x = (x ^ (x >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ (x >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return x ^ (x >> np.uint64(31))


def permute(positions: np.ndarray, size: int, seed: int) -> np.ndarray:
    """The values at `positions` of the seed's shuffle of `range(size)`, in constant memory."""
    if size <= _SMALL:  # a Feistel network mixes a few bits poorly
        return np.argsort(scramble(np.arange(size), seed), kind="stable")[positions]
    bits = (size - 1).bit_length()
    keys = [derive(seed, round_) for round_ in range(_ROUNDS)]
    result = _feistel(positions.astype(np.uint64), bits, keys)
    # The network permutes a power of two. Following it from a value that is too large until it
    # comes back in range permutes `range(size)`.
    outside = np.flatnonzero(result >= size)
    while outside.size:
        result[outside] = _feistel(result[outside], bits, keys)
        outside = outside[result[outside] >= size]
    return result.astype(np.int64)


def _feistel(x: np.ndarray, bits: int, keys: list[int]) -> np.ndarray:
    low_bits, high_bits = np.uint64(bits // 2), np.uint64(bits - bits // 2)
    low_mask = np.uint64((1 << bits // 2) - 1)
    for key in keys:
        low = x & low_mask
        x = (low << high_bits) | ((x >> low_bits) ^ (scramble(low, key) >> (np.uint64(64) - high_bits)))
    return x
