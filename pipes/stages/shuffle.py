"""New orders for every pass."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from .._util.arrays import Ints, divide, groups, place, starts_of
from .._util.randomness import derive, permutation
from ..core.plan import Context, Element, Plan, Rows
from ..core.readahead import request_window
from ..errors import UsageError
from .buffered import buffered
from .node import Reordering, Stage, node
from .traits import Traits

_LEAST_IN_LANE = 64  # lanes share a buffer, but a small one must still shuffle


def _within_runs(positions: Ints, length: int, order: Callable[[int, Ints], Ints]) -> Ints:
    """Move each position within its run of `length`, to `order(run, indexes)`."""
    first = int(positions.min()) // length
    if int(positions.max()) // length == first:
        return first * length + order(first, positions - first * length)
    runs, indexes = divide(positions, length)
    for run, where in groups(runs):
        indexes[where] = order(run, indexes[where])
    return runs * length + indexes


def _in_lanes(length: int, keys: list[int]) -> Callable[[Ints], Ints]:
    """A permutation of items that lanes give in turn, which keeps each in its lane."""
    lanes = len(keys)
    orders = [permutation(len(range(n, length, lanes)), key) for n, key in enumerate(keys)]

    def order(slots: Ints) -> Ints:
        indexes, which = divide(slots, lanes)
        for lane, where in groups(which):
            indexes[where] = orders[lane](indexes[where])
        return indexes * lanes + which

    return order if lanes > 1 else orders[0]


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
    before_reader = True
    block: int | None = None
    seed: int | None = None

    def _traits(self) -> Traits:
        traits = self.upstream.traits
        if not traits.indexed or traits.endless:
            raise UsageError(
                "shuffle_shards() needs to know how many items there are. Put it right after the "
                "source, or use shuffle(buffer_size) here."
            )
        if traits.scheduled:
            raise UsageError(
                "shuffle_shards() would undo the order in time of mix(length=). Shuffle each of "
                "its inputs instead."
            )
        return replace(traits, shuffled=True)

    def reordering(self, ctx: Context) -> Reordering:
        return self._shuffling(self.upstream.unit(ctx), self.seed)

    def plan(self, ctx: Context) -> Plan:
        plan, key = self.upstream.plan(replace(ctx, in_blocks=True)), self.key(ctx, self.seed)
        count, starts = plan.length - plan.padding, plan.hints.block_starts
        if self.block or ctx.block or starts is None or starts[-1] != count:
            order = _even_blocks(count, self.block or ctx.block or plan.hints.block, key)
        else:
            order = _uneven_blocks(starts, key)
        return replace(_reordered(plan, order), hints=replace(plan.hints, block_starts=None))


def _even_blocks(count: int, block: int, key: int) -> Callable[[int, Ints], Ints]:
    blocks, rest = divmod(count, block)
    order_of = functools.lru_cache(2)(lambda number: permutation(blocks, derive(key, number)))

    def order(pass_index: int, indexes: Ints) -> Ints:
        # The last, short block is slipped in between two of the whole ones.
        gap = derive(key, pass_index, "rest") % (blocks + 1) * block
        number, within = divide(indexes - rest * (indexes >= gap), block)
        result = order_of(pass_index)(np.maximum(number, 0)) * block + within if blocks else indexes
        short = (indexes >= gap) & (indexes < gap + rest)
        return np.where(short, blocks * block - gap + indexes, result) if short.any() else result

    return order


def _uneven_blocks(starts: Ints, key: int) -> Callable[[int, Ints], Ints]:
    sizes = np.diff(starts)

    @functools.lru_cache(2)
    def layout(pass_index: int) -> tuple[Ints, Ints]:
        blocks = permutation(len(sizes), derive(key, pass_index))(np.arange(len(sizes)))
        return starts[blocks], starts_of(sizes[blocks])

    def order(pass_index: int, indexes: Ints) -> Ints:
        old_starts, new_starts = layout(pass_index)
        number, within = place(new_starts, indexes)
        return old_starts[number] + within

    return order


@node
class Shuffle(Stage):
    """Permutes one window after another. Unlike a reservoir, that can start anywhere."""

    name = "shuffle"
    buffer_size: int
    seed: int | None = None

    def _traits(self) -> Traits:
        return replace(self.upstream.traits, shuffled=True)

    def reordering(self, ctx: Context) -> Reordering:
        unit = self.upstream.unit(ctx)
        if not self.traits.indexed:  # the order then depends on the keys, and on what made those
            unit += " of " + ", ".join(s.name for s in self.upstream.nodes() if not s.one_to_one)
        return self._shuffling(unit, self.seed)

    def _length_from(self, count: int, ctx: Context) -> int:
        return count

    @property
    def keeps_lanes(self) -> bool:
        return not self.upstream.traits.batched

    def _window(self, plan: Plan) -> int:
        """Windows have nearly one size, so that the last is not left small and poorly mixed."""
        most, count, lanes = self.buffer_size, plan.length - plan.padding, 1
        if plan.lanes and self.traits.lanes:  # a window is made of one for each lane of the rank
            most = max(-(-most // self.traits.lanes), min(most, _LEAST_IN_LANE))
            count, lanes = plan.length // len(plan.lanes), len(plan.lanes)
        if self.traits.scheduled:  # or the past would depend on the length of the run
            return lanes * most
        return lanes * max(1, -(-count // max(1, -(-count // most))))

    def unchanged(self, saved: Any, count: int, ctx: Context) -> int:
        size, other = (stage._window(stage.upstream.plan(ctx)) for stage in (self, saved))
        return count - count % size if size == other else 0

    def plan(self, ctx: Context) -> Plan:
        plan, key = self.upstream.plan(ctx), self.key(ctx, self.seed)
        count, size = plan.length - plan.padding, self._window(plan)

        @functools.lru_cache(4)
        def order_of(pass_index: int, window: int) -> Callable[[Ints], Ints]:
            length = min(size, count - window * size)
            lanes = plan.lanes or [plan.rank]
            return _in_lanes(length, [derive(key, lane, pass_index, window) for lane in lanes])

        read_ahead = ctx.read_ahead if plan.hints.suit_window(size) else None
        latest = (-1, -1)

        def enter(pass_index: int, window: int, start: int) -> None:
            nonlocal latest
            if not read_ahead or window * size >= count or (pass_index, window) <= latest:
                return
            latest, first = (pass_index, window), pass_index * plan.length + window * size
            job = request_window(
                plan.hints,
                range(start, min(size, count - window * size)),
                lambda slots: first + order_of(pass_index, window)(slots),
                lambda positions: plan.select(positions).items,
            )
            read_ahead(job)

        def of_window(pass_index: int, window: int, slots: Ints) -> Ints:
            enter(pass_index, window, int(slots.min()))
            if slots.max() >= size // 2:
                enter(pass_index, window + 1, 0)
            return order_of(pass_index, window)(slots)

        def order(pass_index: int, indexes: Ints) -> Ints:
            return _within_runs(indexes, size, functools.partial(of_window, pass_index))

        hints = replace(plan.hints.scattered(), requested=plan.hints.requested or bool(read_ahead))
        return replace(_reordered(plan, order), hints=hints)

    def _stream(self, ctx: Context, pass_index: int, state: Any) -> Iterator[Element]:
        key = self.key(ctx, self.seed)
        return buffered(
            lambda start: self.upstream.stream(ctx, pass_index, start),
            self.buffer_size,
            lambda window: shuffled(window, key),
            state,
        )


def shuffled(elements: list[Element], key: int) -> list[Element]:
    order = permutation(len(elements), derive(key, elements[0].key))(np.arange(len(elements)))
    return [elements[index] for index in order.tolist()]
