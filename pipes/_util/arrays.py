"""Small array helpers that every layer uses."""

from collections.abc import Iterable, Iterator
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

Bytes = NDArray[np.uint8]
Ints = NDArray[np.int64]
Keys = NDArray[np.uint64]
Range = tuple[int, int]

_MANY = 1024


def groups(labels: Ints) -> Iterator[tuple[int, Ints]]:
    """Yield each distinct label, in ascending order, with the indexes where it occurs."""
    if not len(labels):
        return
    low, high = int(labels.min()), int(labels.max())
    if low == high:
        yield low, np.arange(len(labels))
        return
    order = sort_order(labels - low)
    ordered = labels[order]
    starts = [0, *(np.flatnonzero(ordered[1:] != ordered[:-1]) + 1).tolist(), len(labels)]
    for start, stop in pairwise(starts):
        yield ordered.item(start), order[start:stop]


def sort_order(labels: Ints) -> Ints:
    """A stable `argsort` of labels that are not negative."""
    # numpy sorts integers of up to 16 bits by radix, several times faster.
    return labels.astype(np.min_scalar_type(labels.max(initial=0))).argsort(kind="stable")


def distinct(labels: Ints) -> list[int]:
    """List the distinct labels in ascending order. Labels must be small and not negative."""
    return np.bincount(labels).nonzero()[0].tolist()


def renumbered(labels: Ints, known: list[int]) -> Ints:
    """Replace each label with its index in `known`, the result of `distinct`."""
    places = np.empty(known[-1] + 1, np.int64)
    places[known] = np.arange(len(known))
    return places.take(labels)


def starts_of(counts: Any) -> Ints:
    """Compute the start of each run from the runs' lengths, followed by the total."""
    return np.concatenate([[0], np.cumsum(counts, dtype=np.int64)])


def ranges(firsts: Ints, bounds: Ints) -> Ints:
    """Concatenate ranges: range `i` starts at `firsts[i]` and fills `bounds[i]:bounds[i + 1]`."""
    return np.repeat(firsts - bounds[:-1], np.diff(bounds)) + np.arange(bounds[-1])


def merged(starts: Ints, stops: Ints, gap: int = 0) -> tuple[Ints, Ints]:
    """Sort ranges, and join those that are at most `gap` apart. Return their starts and stops."""
    if not len(starts):
        return starts, stops
    # Sorting both alone is quicker than `argsort`, and leaves the same stretches uncovered.
    starts, stops = np.sort(starts), np.sort(stops)
    apart = starts[1:] > stops[:-1] + gap
    return starts[np.append(True, apart)], stops[np.append(apart, True)]


def merge_ranges(pairs: Iterable[Range]) -> list[Range]:
    """Like `merged`, for a few (start, stop) pairs, on which arrays would be slower."""
    joined: list[Range] = []
    for start, stop in sorted(pairs):
        if joined and start <= joined[-1][1]:
            joined[-1] = joined[-1][0], max(stop, joined[-1][1])
        else:
            joined.append((start, stop))
    return joined


def place(starts: Ints, positions: Ints) -> tuple[Ints, Ints]:
    """Find the run that holds each position, and its offset in that run. Skip empty runs."""
    if 1 < len(starts) <= len(positions) >> 6 and starts[0] == 0 and starts[1] > 0:
        # Usually all shards but the last have one length, and division is ten times as fast.
        even = np.arange(len(starts)) * starts[1]
        if np.array_equal(starts[:-1], even[:-1]) and positions.max() < min(starts[-1], even[-1]):
            return divide(positions, int(starts[1]))
    run: Ints | None = None
    if len(positions) >= _MANY:
        low, high = int(positions.min()), int(positions.max())
        if starts[0] <= low and high < min(starts[-1], low + 8 * len(positions)):
            # Positions that are close together, as in a shuffle window, are looked up in a table.
            first, last = np.searchsorted(starts, [low, high], side="right") - 1
            sizes = np.diff(starts[first : last + 2].clip(low, high + 1))
            run = np.repeat(np.arange(first, last + 1), sizes).take(positions - low)
    if run is None:
        run = np.searchsorted(starts, positions, side="right") - 1
    return run, positions - starts[run]


def exact_floats(numbers: NDArray[Any]) -> NDArray[np.float64] | None:
    """Convert to float64, unless there are integers so large that it may round them."""
    floats = numbers.astype(np.float64)
    large = numbers[np.abs(floats) >= 2**53] if numbers.dtype.kind != "f" else ()
    return None if any(isinstance(number, int | np.integer) for number in large) else floats


def divide(values: Ints, divisor: int) -> tuple[Ints, Ints]:
    """Compute `np.divmod`, several times faster: numpy vectorises only the floor division."""
    quotient = values // divisor
    return quotient, values - quotient * divisor
