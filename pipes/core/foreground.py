"""Finds points in the foreground of a mask, and caches them on the machine."""

from __future__ import annotations

from typing import BinaryIO

import numpy as np
from numpy.typing import NDArray

from .._util.arrays import Ints
from ..storage.cache import Cache, key_of
from ..storage.cache.maps import Maps
from .boxes import ArrayBoxes, c_strides, pieces, shaped

_POINTS = 1000
_SLAB = 32 << 20  # voxels that are in memory at a time


class Foreground:
    """Maps a sample to at most 1,000 points, spread evenly over its mask's voxels above 0."""

    def __init__(self, mask: ArrayBoxes, axes: int, cache: Cache) -> None:
        self._mask, self._axes, self._cache = mask, axes, cache
        self._known: Maps[Ints] = Maps()

    def __getitem__(self, sample: int) -> Ints:
        if (points := self._known.get(sample)) is not None:
            return points

        def make(out: BinaryIO) -> None:
            out.write(self._scan(sample)[:, -self._axes :].astype("<i8").tobytes())

        key = key_of("foreground 1", self._mask.stamp(sample), self._axes)
        points = (
            np.frombuffer(self._cache.get(key, make).data, "<i8").reshape(-1, self._axes).copy()
        )
        return self._known.put(sample, points, 8 * points.nbytes, None)

    def _scan(self, sample: int) -> Ints:
        ids = np.array([sample])
        shape = self._mask.shapes(ids)[0].tolist()
        slabs = pieces(0, c_strides(shape, 1), 1, shaped(shape), lambda reach, _: reach <= _SLAB)
        points, weights = [np.empty((0, len(shape)), np.int64)], [np.empty(0)]
        for first, _, slab in slabs:
            corner = np.array([np.unravel_index(first, shape)])
            values = np.empty(slab.shape, self._mask.dtype.newbyteorder("="))
            self._mask.reader(ids, corner)(0, [values])
            if total := int(np.count_nonzero(mask := values > 0)):
                points.append(corner + _spread_over(mask, count := min(total, _POINTS)))
                weights.append(np.full(count, total / count))
        ends = np.concatenate(weights).cumsum()
        count = min(len(ends), _POINTS)
        wanted = (np.arange(count) + 0.5) * (ends[-1:].sum() / max(count, 1))
        chosen: Ints = np.concatenate(points)[ends.searchsorted(wanted)]
        return chosen


def _spread_over(mask: NDArray[np.bool_], count: int) -> Ints:
    """Return the coordinates of `count` evenly spaced true voxels, without listing them all."""
    rows = mask.reshape(-1, mask.shape[-1])
    ends = np.count_nonzero(rows, axis=1).cumsum()
    wanted = (2 * np.arange(count) + 1) * ends[-1] // (2 * count)
    row = ends.searchsorted(wanted, "right")
    column = [np.flatnonzero(rows[r])[n - ends[r]] for r, n in zip(row, wanted, strict=True)]
    return np.stack(np.unravel_index(row * rows.shape[1] + column, mask.shape), axis=1)
