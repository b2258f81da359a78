"""Orders in which to visit blocks of adjacent samples.

They must not change: checkpoints use them.
"""

from __future__ import annotations

import functools
from collections.abc import Callable

import numpy as np

from .._util.arrays import Ints, divide, groups, place, starts_of
from .._util.randomness import derive, permutation, scramble

Order = Callable[[int, Ints], Ints]
"""A function from the number of a pass or run, and indexes in it, to the permuted indexes."""
Permutation = Callable[[int, int], Callable[[Ints], Ints]]
"""A function from a size and a key to a permutation of `range(size)`."""

_STRATUM_BITS = 12
_LARGEST_TABLE = 1 << 17


def stratified(size: int, key: int) -> Callable[[Ints], Ints]:
    """Make a random permutation of `range(size)` in which every slice covers the range evenly.

    The range is halved again and again, into up to 4,096 strata. They come in the order of a
    scrambled van der Corput sequence: halves take turns, then quarters, and so on. Each round takes
    one random member of each. The larger half goes first, so a last, short round is a prefix.
    """
    starts, sizes = np.zeros(1, np.int64), np.full(1, size)
    for level in range(min(_STRATUM_BITS, size.bit_length() - 1)):
        is_right = (scramble(starts, derive(key, level)) >> np.uint64(63)).view(np.int64)
        larger, smaller = (sizes + 1) // 2, sizes // 2
        starts = np.concatenate([starts + is_right * smaller, starts + (1 - is_right) * larger])
        sizes = np.concatenate([larger, smaller])
    offsets = (scramble(starts, key) >> np.uint64(2)).view(np.int64)
    rounds = size // len(sizes)
    of_round = permutation(rounds, key)

    def permute(indexes: Ints) -> Ints:
        number, stratum = np.divmod(indexes, len(sizes))
        whole = number < rounds
        number[whole] = of_round(number[whole])
        within: Ints = (number + offsets[stratum]) % sizes[stratum]
        return starts[stratum] + within

    return permute(np.arange(size)).take if size <= _LARGEST_TABLE else permute


def even_blocks(count: int, block: int, key: int, permute: Permutation = permutation) -> Order:
    """Make an order that shuffles `count` items in blocks of one size, anew in each pass."""
    blocks, rest = divmod(count, block)
    order_of = functools.lru_cache(2)(lambda number: permute(blocks, derive(key, number)))

    def order(pass_index: int, indexes: Ints) -> Ints:
        # The last, short block is inserted between two full ones.
        gap = derive(key, pass_index, "rest") % (blocks + 1) * block
        number, within = divide(indexes - rest * (indexes >= gap), block)
        result = order_of(pass_index)(np.maximum(number, 0)) * block + within if blocks else indexes
        short = (indexes >= gap) & (indexes < gap + rest)
        return np.where(short, blocks * block - gap + indexes, result) if short.any() else result

    return order


def uneven_blocks(starts: Ints, key: int, permute: Permutation = permutation) -> Order:
    """Make an order that shuffles the blocks between `starts`, anew in each pass."""
    sizes = np.diff(starts)

    @functools.lru_cache(2)
    def layout(pass_index: int) -> tuple[Ints, Ints]:
        blocks = permute(len(sizes), derive(key, pass_index))(np.arange(len(sizes)))
        return starts[blocks], starts_of(sizes[blocks])

    def order(pass_index: int, indexes: Ints) -> Ints:
        old_starts, new_starts = layout(pass_index)
        number, within = place(new_starts, indexes)
        return old_starts[number] + within

    return order


def interleaved(whole: Order, count: int, band: int, piece: int, key: int) -> Order:
    """Cut the order `whole` into bands of `band` items, and shuffle pieces within each band."""

    @functools.lru_cache(4)
    def of_band(number: int) -> Order:
        return even_blocks(min(band, count - number * band), piece, derive(key, number), stratified)

    def order(pass_index: int, indexes: Ints) -> Ints:
        return whole(pass_index, within_runs(indexes, band, lambda n, i: of_band(n)(pass_index, i)))

    return order


def within_runs(positions: Ints, length: int, order: Order) -> Ints:
    """Move each position within its run of `length`, to `order(run, indexes)`."""
    first = int(positions.min()) // length
    if int(positions.max()) // length == first:
        return first * length + order(first, positions - first * length)
    runs, indexes = divide(positions, length)
    for run, where in groups(runs):
        indexes[where] = order(run, indexes[where])
    return runs * length + indexes
