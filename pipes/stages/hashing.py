"""Splits by the hash of a key. The part that a key falls in must never change."""

from __future__ import annotations

from typing import Any

import numpy as np
import xxhash
from numpy.typing import NDArray

from .._util.randomness import uniform
from ..errors import UsageError
from .node import Node
from .placement import length_of, read_at, values_of

_SCAN = 1 << 18


def hashed_parts(fixed: Node, fractions: list[float], seed: int, key: Any) -> NDArray[Any]:
    """The part that each sample falls in. `key` is a field, or a value for each sample."""
    count, bounds = length_of(fixed), np.cumsum(fractions[:-1])
    listed = None if isinstance(key, str | int) else values_of(fixed, key)
    parts = np.empty(count, np.min_scalar_type(len(fractions)))
    for start in range(0, count, _SCAN):
        ids = np.arange(start, min(start + _SCAN, count))
        values = read_at(fixed, key, ids) if listed is None else listed[ids]
        if values.dtype.kind not in "iu" or values.ndim > 1:
            values = np.fromiter(map(_as_number, values.tolist()), np.uint64, len(values))
        parts[start : start + _SCAN] = bounds.searchsorted(uniform(values, seed), "right")
    return parts


def _as_number(value: Any) -> int:
    if isinstance(value, str):
        value = value.encode(errors="surrogatepass")
    if isinstance(value, bytes):
        return xxhash.xxh3_64_intdigest(value)
    if isinstance(value, int | np.integer):
        return int(value) % (1 << 64)
    raise UsageError(f"key= needs an integer or a text for every sample, but finds {value!r:.80}")
