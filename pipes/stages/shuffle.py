"""New orders for every pass."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from .._util.arrays import Ints, divide, groups
from .._util.randomness import derive, permutation
from ..core.plan import Context, Plan, Rows, Step
from ..errors import UsageError
from .buffered import buffered
from .node import Stage, Traits, node

_LONGEST_HINT = 1 << 20
_PROBES = 8  # samples that tell whether a window is already in memory
_HINT_RANGES = 1 << 15
_HINT_BYTES = 64 << 20


def _within_runs(positions: Ints, length: int, order: Callable[[int, Ints], Ints]) -> Ints:
    """Move each position within its run of `length`, to `order(run, indexes)`."""
    first = int(positions.min()) // length
    if int(positions.max()) // length == first:
        return first * length + order(first, positions - first * length)
    runs, indexes = divide(positions, length)
    for run, where in groups(runs):
        indexes[where] = order(run, indexes[where])
    return runs * length + indexes


def _reordered(plan: Plan, order: Callable[[int, Ints], Ints]) -> Plan:
    """`order` permutes each pass. Padding stays last, where a restore can drop it."""

    def of_pass(pass_index: int, indexes: Ints) -> Ints:
        if not plan.padding:
            return order(pass_index, indexes)
        last = plan.length - plan.padding - 1
        if last < 0:
            return indexes
        return np.where(indexes > last, indexes, order(pass_index, np.minimum(indexes, last)))

    def select(positions: Ints) -> Rows:
        return plan.select(_within_runs(positions, plan.length, of_pass))

    return replace(plan, select=select)


@node
class ShuffleShards(Stage):
    name = "shuffle_shards"
    block: int | None = None
    seed: int | None = None

    def _traits(self) -> Traits:
        traits = self.upstream.traits
        if not traits.indexed or traits.endless:
            raise UsageError(
                "shuffle_shards() needs to know how many items there are. Put it right after the "
                "source, or use shuffle(buffer_size) here."
            )
        return traits

    def plan(self, ctx: Context) -> Plan:
        plan, key = self.upstream.plan(ctx), self.key(ctx, self.seed)
        block = self.block or ctx.block or plan.block
        blocks, rest = divmod(plan.length - plan.padding, block)
        order_of = functools.lru_cache(2)(
            lambda pass_index: permutation(blocks, derive(key, pass_index))
        )

        def order(pass_index: int, indexes: Ints) -> Ints:
            # The last, short block is slipped in between two of the whole ones.
            gap = derive(key, pass_index, "rest") % (blocks + 1) * block
            number, within = divide(indexes - rest * (indexes >= gap), block)
            result = (
                order_of(pass_index)(np.maximum(number, 0)) * block + within if blocks else indexes
            )
            short = (indexes >= gap) & (indexes < gap + rest)
            return (
                np.where(short, blocks * block - gap + indexes, result) if short.any() else result
            )

        return _reordered(plan, order)


@node
class Shuffle(Stage):
    """Permutes one window after another. Unlike a reservoir, that can start anywhere."""

    name = "shuffle"
    buffer_size: int
    seed: int | None = None

    def plan(self, ctx: Context) -> Plan:
        plan, key = self.upstream.plan(ctx), self.key(ctx, self.seed)
        count = plan.length - plan.padding
        # Windows of nearly one size, so that the last is not left small and poorly mixed.
        size = max(1, -(-count // max(1, -(-count // self.buffer_size))))

        @functools.lru_cache(4)
        def order_of(pass_index: int, window: int) -> Callable[[Ints], Ints]:
            length = min(size, count - window * size)
            return permutation(length, derive(key, plan.rank, pass_index, window))

        def unread(pass_index: int, window: int, start: int) -> Iterator[None]:
            first, stop = pass_index * plan.length + window * size, min(size, count - window * size)
            last_due = order_of(pass_index, window)(np.arange(max(start, stop - _PROBES), stop))
            if not plan.select(first + last_due).items.prefetch():
                indexes = order_of(pass_index, window)(np.arange(start, stop))
                yield from _hint(plan, first + np.sort(indexes))

        hint = ctx.hint if _worth_hinting(plan, size) else None
        hinted = [(-1, -1)]

        def enter(pass_index: int, window: int, start: int) -> None:
            if hint and window * size < count and (pass_index, window) > hinted[0]:
                hinted[0] = (pass_index, window)
                hint(unread(pass_index, window, start))

        def of_window(pass_index: int, window: int, slots: Ints) -> Ints:
            enter(pass_index, window, int(slots.min()))
            if slots.max() >= size // 2:
                enter(pass_index, window + 1, 0)
            return order_of(pass_index, window)(slots)

        def order(pass_index: int, indexes: Ints) -> Ints:
            return _within_runs(indexes, size, functools.partial(of_window, pass_index))

        return replace(_reordered(plan, order), block=1, reads_ahead=plan.reads_ahead or bool(hint))

    def _stream(self, ctx: Context, pass_index: int, state: Any) -> Iterator[Step]:
        key = self.key(ctx, self.seed)
        return buffered(
            lambda start: self.upstream.stream(ctx, pass_index, start),
            self.buffer_size,
            lambda window: shuffled(window, key),
            state,
        )


def shuffled(steps: list[Step], key: int) -> list[Step]:
    order = permutation(len(steps), derive(key, steps[0].key))(np.arange(len(steps)))
    return [steps[index] for index in order.tolist()]


def _worth_hinting(plan: Plan, window: int) -> bool:
    """Whether windows are of stored blocks, and stay in the page cache until they are used."""
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    fits = window <= _LONGEST_HINT and window * plan.size <= memory // 4
    return fits and plan.block > 1 and window > plan.block


def _hint(plan: Plan, positions: Ints) -> Iterator[None]:
    step = max(1, min(_HINT_RANGES // plan.ranges, _HINT_BYTES // plan.size))
    for start in range(0, len(positions), step):
        plan.select(positions[start : start + step]).items.prefetch()
        yield
