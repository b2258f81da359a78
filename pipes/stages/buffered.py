"""Reorders a stream one buffer at a time, in a way that can be resumed."""

from collections.abc import Callable, Iterator
from itertools import islice
from typing import Any

from ..core.plan import Element, as_element

# Taking several items at once is quicker, and a small part of the buffer still keeps the work even.
_GROUPS, _LARGEST_GROUP = 64, 31


def buffered(
    open_at: Callable[[Any], Iterator[Element]],
    size: int,
    arrange: Callable[[list[Element]], list[Element]],
    state: Any,
) -> Iterator[Element]:
    """Apply `arrange` to each group of `size` elements of a stream.

    The state holds no items, only where the buffer began and how many of its items were yielded.
    The next buffer fills while this one drains, so the source works evenly, and memory stays at one
    buffer.
    """
    start, done = state or (None, 0)
    source = open_at(start)
    filling = list(islice(source, size))
    while filling:
        following, draining = filling[-1].state, arrange(filling)[::-1]
        filling, total = [], len(draining)
        group = 1 + min(total // _GROUPS, _LARGEST_GROUP)
        del draining[total - done :]
        while draining:
            done += 1
            after = (start, done) if done < total else (following, 0)
            item, key, origin, _ = draining.pop()
            yield as_element((item, key, origin, after))
            if not done % group:
                owed = size * done // total - len(filling)
                filling += islice(source, min(owed, 2 * group * size // total))
        filling += islice(source, size - len(filling))
        start, done = following, 0
