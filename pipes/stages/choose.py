"""Stages that choose samples: once for all passes, or by a new draw in each."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable
from dataclasses import field, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .._util.arrays import Ints, divide, groups, starts_of
from .._util.digest import digest_whole
from .._util.randomness import derive, permutation, scramble, uniform
from ..core.dataset import Measure
from ..core.plan import Context, Plan, Rows
from ..core.readahead import ReadHints
from ..errors import UsageError
from .node import Node, Stage, node
from .placement import as_array, length_of, read_at, read_field, values_of
from .reindex import drawn_rows
from .traits import Facts, Traits

_WHOLE = 1 << 22  # the longest columns that `where` holds without need
_PART = 1 << 18
_PROBES = 16


@node
class Chosen(Stage):
    """A stage that was planned while the chain was built, as arrays with a value for each item."""

    text: str
    """The stage as it was typed. Checkpoints hold it."""

    def call(self, shown: Any = None) -> str:
        return self.text

    def _details(self) -> dict[str, int]:
        arrays = [value for _, value in sorted(vars(self).items()) if type(value) is np.ndarray]
        return {"the samples that it chooses": derive(*map(digest_whole, arrays))}

    def _traits(self) -> Traits:
        return replace(self.upstream.traits, chosen=True)


@node
class Select(Chosen):
    """The items at `indexes`, in every pass."""

    name = "select"
    facts = Facts(fixed=True)
    indexes: NDArray[Any] = field(compare=False)
    distinct: bool
    """Whether `indexes` is known to hold no item twice."""
    hints: ReadHints

    @staticmethod
    def of(fixed: Node, text: str, which: Any) -> Select:
        """Keep the items at some positions, or those for which a mask is true."""
        plan, which = fixed.plan(Context()), as_array(which)
        if is_mask := which.dtype == bool:
            if which.shape != (plan.length,):
                raise UsageError(
                    f"{text} needs a mask with one value for each of the {plan.length:,} items, "
                    f"not one of shape {which.shape}"
                )
        elif which.ndim != 1 or (len(which) and which.dtype.kind not in "iu"):
            raise UsageError(f"select() takes a list of positions or a mask, not {which!r:.80}")
        elif len(outside := which[(which < 0) | (which >= plan.length)]):
            raise UsageError(
                f"select() got position {outside[0]}; give positions from 0 to {plan.length - 1}"
            )
        indexes = _true_at(which) if is_mask else which.astype(_index_type(plan.length))
        if is_mask or (indexes[1:] > indexes[:-1]).all():
            return Select(fixed, text, indexes, True, plan.hints.at(indexes, plan.length))
        return Select(fixed, text, indexes, False, plan.hints.scattered())

    def scan(self, name: Any, ids: Ints, measure: Measure) -> NDArray[Any]:
        return self.upstream.scan(name, self.indexes[ids].astype(np.int64), measure)

    def plan(self, ctx: Context) -> Plan:
        plan, key = self.upstream.plan(ctx), self.key(ctx, None)

        def select(positions: Ints) -> Rows:
            passes, indexes = divide(positions, len(self.indexes))
            if self.distinct:
                return plan.select(passes * plan.length + self.indexes.take(indexes))
            return drawn_rows(plan, positions, self.indexes.take(indexes), key)

        return Plan(len(self.indexes), select, hints=self.hints)


@node
class Sample(Chosen):
    """A weighted draw, of which any part can be computed alone.

    The weights lie end to end on a line, which is cut into `n` equal slots. Each slot draws one
    point, so neighbouring slots draw neighbouring samples. A weight above the mean is cut into
    pieces, which lie far apart, so that neighbouring slots seldom draw the same sample.
    """

    name = "sample"
    n: int
    seed: int | None
    owners: NDArray[Any] = field(compare=False)
    """The sample that each piece belongs to."""
    ends: NDArray[np.float64] = field(compare=False)
    """Where each piece ends on the line, which goes from 0 to 1."""

    @staticmethod
    def of(fixed: Node, text: str, weights: Any, n: int | None, seed: int | None) -> Sample:
        weights = values_of(fixed, weights)
        numbers = weights.ndim == 1 and weights.dtype.kind in "biuf"
        if not (numbers and np.isfinite(weights).all() and weights.any() and weights.min() >= 0):
            raise UsageError(
                f"{text} needs one finite number for each sample, none negative and not all zero; "
                f"not {weights!r:.80}"
            )
        weights = weights.astype(np.float64) / weights.max()
        pieces = np.ceil(weights * (len(weights) / weights.cumsum()[-1])).astype(np.int64)
        owners = np.repeat(np.arange(len(weights), dtype=_index_type(len(weights))), pieces)
        # First come the first pieces of all samples, then the second ones, and so on.
        turns = np.arange(len(owners)) - starts_of(pieces)[owners]
        owners = owners[np.argsort(turns, kind="stable")]
        ends = (weights[owners] / pieces[owners]).cumsum()
        return Sample(fixed, text, n or len(weights), seed, owners, ends / ends[-1])

    def _traits(self) -> Traits:
        return replace(super()._traits(), shuffled=True, permuted=True)

    def plan(self, ctx: Context) -> Plan:
        plan, key = self.upstream.plan(ctx), self.key(ctx, self.seed)
        # With more slots than samples, the line is gone through several times.
        rounds = -(-self.n // plan.length)
        block = max(1, min(plan.hints.block, plan.hints.block * self.n // plan.length))
        block = block if ctx.in_blocks else 1
        whole = self.n // block
        order = functools.lru_cache(2)(lambda number: permutation(whole, derive(key, number)))

        def select(positions: Ints) -> Rows:
            passes, slots = divide(positions, self.n)
            blocks, within = divide(slots, block)
            for pass_index, where in groups(passes):
                where = where[blocks[where] < whole]
                slots[where] = order(pass_index)(blocks[where]) * block + within[where]
            points = (slots + uniform(positions, key)) * (rounds / self.n)
            points -= np.floor(points)
            rising = np.argsort(points)  # a search in this order is several times as quick
            indexes = np.empty_like(positions)
            indexes[rising] = self.owners[np.searchsorted(self.ends, points[rising], "right")]
            return drawn_rows(plan, positions, indexes, key)

        return Plan(self.n, select, hints=replace(plan.hints, block=block, block_starts=None))


def split_parts(
    fixed: Node, fractions: list[float], key: int, group: Ints | None, stratum: Ints | None
) -> Ints:
    """The part that each sample falls in. Groups are put in a random order, which is then cut."""
    count = length_of(fixed)
    sizes = np.ones(count, np.int64) if group is None else np.bincount(group)
    order = np.argsort(scramble(np.arange(len(sizes)), key))
    if stratum is not None and count:
        if group is not None:
            stratum = stratum[np.unique(group, return_index=True)[1]]
        # Spread each stratum evenly over the order, so that any cut takes a fair share of it.
        order = order[np.argsort(stratum[order], kind="stable")]
        strata, totals = stratum[order], np.bincount(stratum, sizes).astype(np.int64)
        before = starts_of(sizes[order])[:-1] - starts_of(totals)[strata]
        places = (before + uniform(strata, derive(key)) * sizes[order]) / totals[strata]
        order = order[np.argsort(places, kind="stable")]
    middles = np.cumsum(sizes[order]) - sizes[order] / 2
    parts = np.empty(len(sizes), np.int64)
    parts[order] = np.searchsorted(np.cumsum(fractions[:-1]) * count, middles)
    return parts if group is None else parts[group]


def mask_of(fixed: Node, fn: Callable[[dict[Any, Any]], Any], names: list[Any]) -> NDArray[Any]:
    """What `fn` returns for whole columns. Long ones are not held, if it judges each row alone."""
    if (count := length_of(fixed)) > _WHOLE:
        mask = np.empty(count, bool)
        # Any error comes again below, unless `fn` only failed because it needs whole columns.
        with contextlib.suppress(Exception):
            for start in range(0, count, _PART):
                ids = np.arange(start, min(start + _PART, count))
                columns = {name: read_at(fixed, name, ids) for name in names}
                part = as_array(fn(columns))
                if part.dtype != bool or part.shape != ids.shape or _compares(fn, columns, part):
                    break
                mask[start : start + _PART] = part
            else:
                if mask.any() and not mask.all():  # else `_compares` had nothing to tell apart
                    return mask
    columns = {name: read_field(fixed, name) for name in names}
    try:
        return as_array(fn(columns))
    except TypeError as error:
        for name, column in columns.items():
            if column.dtype == object and any(value is None for value in column):
                error.add_note(f"{name!r} has nulls, as None. astype(float) makes them NaN.")
        raise


def _compares(fn: Callable[[Any], Any], columns: dict[Any, Any], mask: NDArray[Any]) -> bool:
    """Whether kept or dropped rows fare otherwise by themselves, as they do against a median."""
    spread = np.append(np.arange(0, len(mask), _PART // _PROBES), [mask.argmin(), mask.argmax()])
    for kept in (False, True):
        if len(rows := spread[mask[spread] == kept]):
            again = fn({name: column[rows] for name, column in columns.items()})
            if (as_array(again) != kept).any():
                return True
    return False


def _true_at(mask: NDArray[Any]) -> NDArray[Any]:
    """`np.flatnonzero`, in a third of the memory that it and a narrower copy would take."""
    indexes, done = np.empty(np.count_nonzero(mask), _index_type(len(mask))), 0
    for start in range(0, len(mask), _PART):
        found = start + np.flatnonzero(mask[start : start + _PART])
        indexes[done : done + len(found)] = found
        done += len(found)
    return indexes


def _index_type(count: int) -> type[np.signedinteger[Any]]:
    return np.int32 if count < 1 << 31 else np.int64
