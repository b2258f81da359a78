"""Shuffles of a plan: first of blocks, so that reads are long, then within windows of many blocks.

A batch of sorted data is only as mixed as its window has blocks from different places. So where a
window shuffle follows, `shuffle_blocks` spreads the blocks evenly, and says in `ReadHints.window`
how many items make enough of them. The figures below decide orders, which checkpoints count on.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from .._util.arrays import Ints, divide, groups
from .._util.randomness import derive, permutation
from .blocks import (
    Order,
    Permutation,
    even_blocks,
    interleaved,
    stratified,
    uneven_blocks,
    within_runs,
)
from .plan import Context, Plan, Rows
from .readahead import BLOCK_BYTES, MAX_BLOCK, ReadHints, request_window, start_first

_FEWEST_BLOCKS = 256  # the fewest blocks in a window or in a rank's share
_MOST_BLOCKS = 1024  # the most blocks in a window
_WINDOW_BYTES = 256 << 20  # limits a window's size once it has `_FEWEST_BLOCKS`
_BAND_BYTES = 2 << 30  # most bytes of large blocks, such as row groups, in use at a time


def shuffle_blocks(plan: Plan, ctx: Context, key: int, block: int | None = None) -> Plan:
    """Shuffle the blocks in each pass. `block` is their size; by default it is chosen here."""
    count, hints = plan.length - plan.padding, ctx.layout or plan.hints
    if block:
        order, hints = even_blocks(count, block, key), replace(plan.hints, window=0)
    elif ctx.window and count and (hints.block > 1 or hints.block_starts is not None):
        order, block, window = _spread(count, hints, ctx.shares, key)
        hints = replace(plan.hints, block=max(2, block), window=window)
    else:
        order, hints = _whole_blocks(count, hints, key, permutation), plan.hints
    return replace(reordered(plan, order), hints=replace(hints, block_starts=None))


def _whole_blocks(count: int, hints: ReadHints, key: int, permute: Permutation) -> Order:
    if hints.block_starts is None or hints.block_starts[-1] != count:
        return even_blocks(count, hints.block, key, permute)
    return uneven_blocks(hints.block_starts, key, permute)


def _spread(count: int, hints: ReadHints, shares: int, key: int) -> tuple[Order, int, int]:
    """Choose a block order for a later window shuffle. Also return the block and window sizes."""
    stored = hints.stored_bytes
    usual = max(1, min(hints.block, MAX_BLOCK, 2 * BLOCK_BYTES // stored))
    window = usual * min(max(_WINDOW_BYTES // (usual * stored), _FEWEST_BLOCKS), _MOST_BLOCKS)
    piece = max(1, min(usual, count // (_FEWEST_BLOCKS * shares))) if shares > 1 else usual
    if piece == hints.block:
        order = _whole_blocks(count, hints, key, stratified)
    elif usual == hints.block or count * stored <= _BAND_BYTES:
        order = even_blocks(count, piece, key, stratified)
    else:  # large blocks are unpacked whole, so interleave only as many as a cache can hold
        most = max(hints.block, min(_FEWEST_BLOCKS * hints.block, _BAND_BYTES // stored))
        bands = shares * -(-count // (shares * most))
        whole = _whole_blocks(count, hints, key, stratified)
        order = interleaved(whole, count, -(-count // bands), piece, key)
    return order, piece, min(window, count)


def rotate(plan: Plan, step: int) -> Plan:
    """Rotate the order by `step` more items in each pass."""
    count = plan.length - plan.padding
    rotated = reordered(plan, lambda pass_index, indexes: (indexes + pass_index * step) % count)
    return replace(rotated, hints=replace(plan.hints, block_starts=None))


def even_window(count: int, most: int, wanted: int = 0) -> int:
    """Choose a size that makes all windows nearly equal. A small last one would mix poorly.

    Args:
        count: The items of a pass.
        most: The largest size, unless `wanted` is larger.
        wanted: About the size that mixes well.
    """
    windows = -(-count // most)
    if wanted:
        windows = min(windows, (2 * count + wanted) // (2 * wanted))
    return max(1, -(-count // max(1, windows)))


def shuffle_early(plan: Plan, ctx: Context) -> Plan:
    """Add a window shuffle here, if the later one cannot widen its window enough.

    The key is fixed, since ranks must agree here even if that shuffle has a seed for each.
    """
    if not ctx.window or plan.hints.window <= ctx.window or plan.lanes:
        return plan
    size = even_window(plan.length - plan.padding, ctx.window, plan.hints.window)
    return shuffle_windows(plan, ctx, size, derive("early"))


def shuffle_windows(plan: Plan, ctx: Context, size: int, key: int) -> Plan:
    """Permute one window of `size` items after another, and read each ahead in file order."""
    count = plan.length - plan.padding

    @functools.lru_cache(4)
    def order_of(pass_index: int, window: int) -> Callable[[Ints], Ints]:
        length = min(size, count - window * size)
        lanes = plan.lanes or [plan.rank]
        return _in_lanes(length, [derive(key, lane, pass_index, window) for lane in lanes])

    read_ahead = ctx.read_ahead if plan.hints.suit_window(size) else None
    latest = (-1, -1)

    def enter(pass_index: int, window: int, start: int, due: bool = False) -> None:
        nonlocal latest
        if not read_ahead or window * size >= count or (pass_index, window) <= latest:
            return
        # One window has few adjacent samples, so request the rest of a short pass with it.
        last = (count - 1) // size if plan.hints.suit_pass(count - window * size) else window
        latest, first = (pass_index, last), pass_index * plan.length
        job = request_window(
            plan.hints,
            range(window * size + start, min((last + 1) * size, count)),
            lambda at: first + within_runs(at, size, lambda n, i: order_of(pass_index, n)(i)),
            lambda positions: plan.select(positions).items,
        )
        if due and plan.hints.remote:
            start_first(read_ahead, job)
        else:
            read_ahead(job)

    def of_window(pass_index: int, window: int, slots: Ints) -> Ints:
        enter(pass_index, window, int(slots.min()), due=True)
        if slots.max() >= size // 2:
            enter(pass_index, window + 1, 0)
        return order_of(pass_index, window)(slots)

    def order(pass_index: int, indexes: Ints) -> Ints:
        return within_runs(indexes, size, functools.partial(of_window, pass_index))

    hints = replace(plan.hints.scattered(), requested=plan.hints.requested or bool(read_ahead))
    return replace(reordered(plan, order), hints=hints)


def _in_lanes(length: int, keys: list[int]) -> Callable[[Ints], Ints]:
    """Make a permutation of interleaved lanes that keeps each item in its lane."""
    lanes = len(keys)
    orders = [permutation(len(range(n, length, lanes)), key) for n, key in enumerate(keys)]

    def order(slots: Ints) -> Ints:
        indexes, which = divide(slots, lanes)
        for lane, where in groups(which):
            indexes[where] = orders[lane](indexes[where])
        return indexes * lanes + which

    return order if lanes > 1 else orders[0]


def reordered(plan: Plan, order: Order) -> Plan:
    """Permute each pass by `order`. Padding stays last, where a restore can drop it."""

    def of_pass(pass_index: int, indexes: Ints) -> Ints:
        if not plan.padding:
            return order(pass_index, indexes)
        last = plan.length - plan.padding - 1
        if last < 0:
            return indexes
        return np.where(indexes > last, indexes, order(pass_index, np.minimum(indexes, last)))

    def select(positions: Ints) -> Rows:
        return plan.select(within_runs(positions, plan.length, of_pass))

    return replace(plan, select=select)
