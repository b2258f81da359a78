"""Randomness as pure functions of 64-bit keys.

Checkpoints store positions, not orders, so these functions must never change. They avoid numpy's
generators, whose streams may differ between releases.
"""

from __future__ import annotations

import struct
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
import xxhash
from numpy.random.bit_generator import ISpawnableSeedSequence
from numpy.typing import NDArray
from xxhash import xxh3_128_digest

from .arrays import Ints, Keys

_GOLDEN = np.uint64(0x9E3779B97F4A7C15)
_ROUNDS = np.array([(30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)], np.uint64)
LARGEST_TABLE = 1 << 20
_FEISTEL_ROUNDS = 6
_PCG64_WORDS, _UINT64 = 4, np.dtype(np.uint64)
_PAIR = struct.Struct("<QQ")


def derive(*parts: int | str) -> int:
    """Hash names and numbers into a 64-bit key. Similar inputs give unrelated keys."""
    return xxhash.xxh3_64_intdigest("\0".join(map(str, parts)).encode(errors="replace"))


def derive_each(key: int, indexes: Iterable[int]) -> Iterator[int]:
    """Give `derive(key, index)` for each index, several times as fast."""
    return map(xxhash.xxh3_64_intdigest, map((b"%d\0%%d" % key).__mod__, indexes))


def combine(root: int, key: int) -> int:
    """Hash two keys into one, much faster than `derive`."""
    return xxhash.xxh3_64_intdigest(_PAIR.pack(root, key))


def seed_sequence(root: int, key: int) -> Any:
    """Make a seed for numpy's bit generators. numpy's own would take several times as long."""
    return _Seed(_PAIR.pack(root, key))


def generator(root: int, key: int) -> np.random.Generator:
    """Make the generator of one item."""
    return np.random.Generator(np.random.PCG64(_Seed(_PAIR.pack(root, key))))  # type: ignore[arg-type]


@ISpawnableSeedSequence.register
class _Seed(bytes):
    """A seed that gives the four words of a PCG64 quickly."""

    _spawned = 0

    def generate_state(self, n_words: int, dtype: Any = np.uint32) -> NDArray[Any]:
        if n_words != _PCG64_WORDS or dtype is not np.uint64:
            return np.random.SeedSequence(list(self)).generate_state(n_words, dtype)
        return np.frombuffer(xxh3_128_digest(self, 0) + xxh3_128_digest(self, 1), _UINT64)

    def spawn(self, n_children: int) -> list[_Seed]:
        first, self._spawned = self._spawned, self._spawned + n_children
        return [_Seed(self + _PAIR.pack(0, n)) for n in range(first, self._spawned)]


def scramble(values: NDArray[Any], key: int) -> Keys:
    """Hash each integer under `key` with SplitMix64. Distinct values stay distinct."""
    x: Keys = values.astype(np.uint64)
    x *= _GOLDEN
    x += np.uint64(key)
    for shift, factor in _ROUNDS:
        x ^= x >> shift
        x *= factor
    x ^= x >> np.uint64(31)
    return x


def uniform(values: NDArray[Any], key: int) -> NDArray[np.float64]:
    """Hash each integer to a uniform random float in [0, 1)."""
    return (scramble(values, key) >> np.uint64(11)).view(np.int64).astype(np.float64) / (1 << 53)


def permutation(size: int, key: int) -> Callable[[Ints], Ints]:
    """Make a random permutation of `range(size)`, as a function of positions, in bounded memory."""
    if size <= LARGEST_TABLE:
        # Sorting hashes with the index in their low bits is much quicker than argsort.
        low, indexes = np.uint64(LARGEST_TABLE - 1), np.arange(size, dtype=np.uint64)
        table: Ints = (np.sort(scramble(indexes, key) & ~low | indexes) & low).view(np.int64)
        return table.take

    half = np.uint64(((size - 1).bit_length() + 1) // 2)
    mask = np.uint64((1 << int(half)) - 1)
    round_keys = [derive(key, number) for number in range(_FEISTEL_ROUNDS)]

    def feistel(values: Ints) -> Ints:
        left, right = values.astype(np.uint64) >> half, values.astype(np.uint64) & mask
        for round_key in round_keys:
            left, right = right, left ^ (scramble(right, round_key) & mask)
        return np.asarray((left << half) | right, np.int64)

    def permute(positions: Ints) -> Ints:
        # The network permutes a range whose size is a power of four. Reapply it until results are
        # in range.
        result = feistel(positions)
        while len(outside := np.flatnonzero(result >= size)):
            result[outside] = feistel(result[outside])
        return result

    return permute
