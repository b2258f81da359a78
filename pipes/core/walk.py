"""Turns a plan into a stream: the only place where an indexed chain does its work."""

import math
from collections.abc import Iterator
from itertools import islice

import numpy as np

from .._util.lookahead import ahead
from .plan import Context, Element, Plan, Rows, as_element
from .readahead import request_chunk


def walk(plan: Plan, ctx: Context, pass_index: int, indexes: range) -> Iterator[Element]:
    """Yield the items at `indexes` of a pass. The state after each is the next index."""
    elements = _elements(plan, ctx, pass_index, indexes)
    return (
        ahead(elements, math.ceil(plan.hints.prefetch))
        if plan.hints.prefetch and ctx.prefetch
        else elements
    )


def _elements(plan: Plan, ctx: Context, pass_index: int, indexes: range) -> Iterator[Element]:
    states = iter(range(indexes.start + indexes.step, indexes.stop + indexes.step, indexes.step))
    chunks = _chunks(plan, ctx, pass_index, indexes)
    rows = next(chunks, None)
    while rows is not None:
        following = next(chunks, None)
        if following is not None and ctx.read_ahead and plan.hints.suit_chunks():
            ctx.read_ahead(request_chunk(following.items))
        parts = rows.items, rows.keys.tolist(), rows.origins, islice(states, len(rows.keys))
        yield from map(as_element, zip(*parts, strict=True))
        rows = following


def _chunks(plan: Plan, ctx: Context, pass_index: int, indexes: range) -> Iterator[Rows]:
    sizes = plan.hints.chunk_sizes(ctx.workers * ctx.placement.on_machine)
    while indexes:
        count = next(sizes)
        chunk, indexes = indexes[:count], indexes[count:]
        yield plan.select(pass_index * plan.length + np.arange(chunk.start, chunk.stop, chunk.step))
