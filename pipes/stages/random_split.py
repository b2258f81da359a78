"""Splits items into parts of given sizes. A split's result must never change."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
import xxhash
from numpy.typing import NDArray

from .._util.arrays import Ints, starts_of
from .._util.parts import Parts, count_each, id_parts, stable_order
from .._util.randomness import derive, scramble, uniform
from ..errors import UsageError
from .fixed_input import length_of
from .node import Node
from .shared_plans import Arrays, shared_plan

Array = NDArray[Any]


def split_parts(
    fixed: Node, fractions: list[float], key: int, group: Parts | None, stratum: Parts | None
) -> Array:
    """Assign each sample to a part, by shuffling the groups and cutting that order."""
    count = length_of(fixed)

    def make() -> Arrays:
        groups = None if group is None else group.joined()
        sizes = None if groups is None else count_each(groups)
        units = count if sizes is None else len(sizes)
        order = stable_order(units, lambda ids: scramble(ids, key))
        if stratum is not None and count:
            strata = stratum.joined() if groups is None else _of_first(stratum, groups, units)
            order = _sorted(order, lambda at: strata[order[at]])
            order = _sorted(order, _places(order, strata, sizes, key))
        parts = _cut(order, sizes, np.cumsum(fractions[:-1]) * count)
        return [[parts] if groups is None or not count else Parts.of(groups).map(parts.take)]

    return shared_plan(fixed, count, ["random_split", fractions, key, group, stratum], make)[0]


def _of_first(labels: Parts, groups: Array, count: int) -> Array:
    """Return the label of each group's first sample."""
    found, done = np.full(count, -1), 0
    for part in labels:
        some, firsts = np.unique(groups[done : done + len(part)], return_index=True)
        is_new = found[some] < 0
        found[some[is_new]] = part[firsts[is_new]]
        done += len(part)
    return found


def _sorted(order: Array, keys: Callable[[Ints], Array]) -> Array:
    """Sort `order` by a key for each of its positions."""
    positions = stable_order(len(order), keys)
    for ids in id_parts(len(order)):
        positions[ids] = order[positions[ids]]
    return positions


def _places(order: Array, strata: Array, sizes: Ints | None, key: int) -> Callable[[Ints], Array]:
    """Make sort keys that spread each stratum evenly over 0 to 1, so any cut gets a fair share."""
    totals = count_each(strata, sizes)
    firsts, starts = starts_of(totals), None if sizes is None else starts_of(sizes[order])

    def places(at: Ints) -> Array:
        own = strata[order[at]].astype(np.int64)
        before, size = (at, 1) if starts is None else (starts[at], starts[at + 1] - starts[at])
        return np.asarray((before - firsts[own] + uniform(own, derive(key)) * size) / totals[own])

    return places


def _cut(order: Array, sizes: Ints | None, bounds: Array) -> Array:
    """Assign each sample or group to the part that holds its middle."""
    parts, done = np.empty(len(order), np.min_scalar_type(len(bounds))), 0
    for ids in id_parts(len(order)):
        units = order[ids]
        size = np.ones_like(ids) if sizes is None else sizes[units]
        ends = done + size.cumsum()
        parts[units], done = np.searchsorted(bounds, ends - size / 2), ends[-1]
    return parts


def hashed_parts(fractions: list[float], key: int, values: Parts) -> Array:
    """Assign each sample to a part by a hash of its value alone."""
    bounds, dtype = np.cumsum(fractions[:-1]), np.min_scalar_type(len(fractions))

    def parts(some: Array) -> Array:
        if some.dtype.kind not in "iu" or some.ndim > 1:
            some = np.fromiter(map(_as_number, some.tolist()), np.uint64, len(some))
        return bounds.searchsorted(uniform(some, key), "right").astype(dtype)

    return values.map(parts).joined()


def _as_number(value: Any) -> int:
    if isinstance(value, str):
        value = value.encode(errors="surrogatepass")
    if isinstance(value, bytes):
        return xxhash.xxh3_64_intdigest(value)
    if isinstance(value, int | np.integer):
        return int(value) % (1 << 64)
    raise UsageError(f"key= needs an integer or a text for every sample, but finds {value!r:.80}")
