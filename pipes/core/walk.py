"""Turns a plan into a stream: the only place where an indexed chain does its work."""

import math
from collections.abc import Iterator

import numpy as np

from .._util.background import ahead
from .._util.threads import local_ranks
from .plan import Context, Plan, Rows, Step

# Planning costs much the same for one item as for thousands, so it is done for many at a time.
_MOST_RANGES = 1 << 14
_MOST_BYTES = 256 << 20
_FIRST_SHARE = 32  # of those, for a quick first item
# What is planned is read ahead. Two chunks for each reader must leave the cache to the windows.
_ROOM_SHARE = 16


def walk(plan: Plan, ctx: Context, pass_index: int, indexes: range) -> Iterator[Step]:
    """These items of pass `pass_index`. The state after each is the next index."""
    steps = _steps(plan, ctx, pass_index, indexes)
    return ahead(steps, math.ceil(plan.prefetch)) if plan.prefetch else steps


def _steps(plan: Plan, ctx: Context, pass_index: int, indexes: range) -> Iterator[Step]:
    states = iter(range(indexes.start + indexes.step, indexes.stop + indexes.step, indexes.step))
    chunks = _chunks(plan, ctx, pass_index, indexes)
    rows = next(chunks, None)
    while rows is not None:
        following = next(chunks, None)
        if following is not None and ctx.hint and not plan.reads_ahead:
            ctx.hint(_prefetch(following))
        for item, key, origin in zip(rows.items, rows.keys.tolist(), rows.origins, strict=True):
            yield Step(item, key, origin, next(states))
        rows = following


def _chunks(plan: Plan, ctx: Context, pass_index: int, indexes: range) -> Iterator[Rows]:
    most_bytes = int(min(_MOST_BYTES, plan.room / (_ROOM_SHARE * ctx.workers * local_ranks())))
    most = max(1, min(_MOST_RANGES // plan.ranges, most_bytes // plan.size))
    count = max(1, most // _FIRST_SHARE)
    while indexes:
        chunk, indexes = indexes[:count], indexes[count:]
        yield plan.select(pass_index * plan.length + np.arange(chunk.start, chunk.stop, chunk.step))
        count = min(6 * count, most)


def _prefetch(rows: Rows) -> Iterator[None]:
    rows.items.prefetch()
    yield
