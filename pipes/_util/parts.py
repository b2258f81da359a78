"""Processes very long arrays in parts, to bound memory."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
import xxhash
from numpy.typing import NDArray

from .arrays import Ints, groups, starts_of
from .randomness import scramble

PART = 1 << 15
_HELD = 1 << 20  # an array up to this length is computed once and kept
_EDGES, _PROBES = 127, 32  # bin edges of a sort, and keys sampled for each edge


def id_parts(count: int) -> Iterator[Ints]:
    """Yield `np.arange(count)` in parts."""
    return (np.arange(start, min(start + PART, count)) for start in range(0, count, PART))


def index_type(count: int) -> type[np.signedinteger[Any]]:
    return np.int32 if count < 1 << 31 else np.int64


class ShapeError(ValueError):
    """The parts of an array differ in the shape of their values."""


class Parts:
    """An array that is produced in parts. A long one is recomputed each time it is iterated."""

    def __init__(self, count: int, make: Callable[[], Iterable[NDArray[Any]]]) -> None:
        self._count, self._make = count, make if count > _HELD else list(make()).__iter__

    @staticmethod
    def of(array: NDArray[Any]) -> Parts:
        return Parts(len(array), lambda: (array[a : a + PART] for a in range(0, len(array), PART)))

    def __len__(self) -> int:
        return self._count

    def __iter__(self) -> Iterator[NDArray[Any]]:
        return iter(self._make())

    def map(self, fn: Callable[[NDArray[Any]], NDArray[Any]]) -> Parts:
        return Parts(self._count, lambda: map(fn, self))

    def digest(self) -> int:
        """Hash all values, which must be numbers."""
        digest = xxhash.xxh3_128()
        for part in self:
            digest.update(part.dtype.str.encode())
            digest.update(np.ascontiguousarray(part).view(np.uint8).data)
        return digest.intdigest()

    def joined(self) -> NDArray[Any]:
        """Concatenate all parts, in a dtype that holds them all."""
        out: NDArray[Any] = np.empty(0, np.int64)
        done = 0
        for part in self:
            if not done:
                out = np.empty((self._count, *part.shape[1:]), part.dtype)
            elif part.shape[1:] != out.shape[1:]:
                raise ShapeError
            out = out.astype(np.result_type(out, part), copy=False)
            out[done : done + len(part)] = part
            done += len(part)
        return out


def narrowed(counts: NDArray[Any]) -> NDArray[Any]:
    """Convert integers that are not negative to the narrowest type that holds them."""
    return counts.astype(np.min_scalar_type(counts.max(initial=0)))


def count_each(labels: NDArray[Any], weights: NDArray[Any] | None = None) -> Ints:
    """Compute `np.bincount`, without its 64-bit copy of the labels."""
    totals = np.zeros(int(labels.max()) + 1 if len(labels) else 0, np.int64)
    for ids in id_parts(len(labels)):
        np.add.at(totals, labels[ids].astype(np.int64), 1 if weights is None else weights[ids])
    return totals


def running_sums(parts: Iterable[NDArray[Any]]) -> Iterator[NDArray[Any]]:
    """Yield the `np.cumsum` of all parts, part by part, with identical rounding."""
    total = 0
    for part in parts:
        sums = np.append(total, part).cumsum()
        total = sums[-1]
        yield sums[1:]


def stable_order(count: int, keys: Callable[[Ints], NDArray[Any]]) -> NDArray[Any]:
    """Compute a stable argsort of `keys(np.arange(count))`, in 5 bytes per item instead of 24.

    Items are dealt into bins by a sample of their keys, and each bin is sorted by itself. Keys that
    equal an edge get a bin of their own, which needs no sorting however large it is.
    """
    if count <= PART:
        return np.argsort(keys(np.arange(count)), kind="stable").astype(np.int32)
    probes = (scramble(np.arange(_EDGES * _PROBES), 0) % np.uint64(count)).astype(np.int64)
    edges = np.unique(np.sort(keys(probes))[_PROBES // 2 :: _PROBES])
    bins = np.empty(count, np.uint8)
    for ids in id_parts(count):
        below = edges.searchsorted(values := keys(ids))
        bins[ids] = 2 * below + (edges.take(below, mode="clip") == values)
    starts = starts_of(count_each(bins)).tolist()
    order, filled = np.empty(count, index_type(count)), starts.copy()
    for first in range(0, count, PART):
        for number, where in groups(bins[first : first + PART].astype(np.int64)):
            order[filled[number] : filled[number] + len(where)] = first + where
            filled[number] += len(where)
    del bins
    for start, stop in zip(starts[::2], starts[1::2], strict=False):
        ids = order[start:stop].astype(np.int64)
        order[start:stop] = ids[np.argsort(keys(ids), kind="stable")]
    return order
