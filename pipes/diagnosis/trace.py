"""Finds the stored samples of a step from its plan, without reading them."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from ..checkpoints.state import Course
from ..core.plan import Context, DerivedOrigins, Origin, StoredOrigins
from ..epochs.counter import Start
from ..errors import UsageError
from ..stages.node import Node


@dataclass(frozen=True)
class Location:
    """Where a sample or a packed document is stored."""

    path: str | None
    """The file that holds the sample. None for data in memory."""
    index: int
    """The sample's position in its dataset, as `index_field` gives it."""
    row: int
    """The sample's position in its file."""
    source: str | None = None
    """The name of the sample's input in a `mix`."""


def trace(chain: Node, ctx: Context, start: Start) -> list[Location]:
    if not chain.traits.indexed:
        raise UsageError(
            "trace() works on positions, and this chain is a stream, which has none. Choose "
            "samples with where() in place of filter(), and index the files."
        )
    for stage in chain.nodes():
        stage.check(ctx)
    if not (course := Course(chain, ctx, *start)).is_known:
        raise UsageError(
            f"step {start.step} of epoch {start.epoch} ran before the ranks, the sizes or the data "
            "changed. Build the chain as it was then, restore a checkpoint of that time, and trace."
        )
    plan = course.plan()
    if start.step >= plan.length:
        raise UsageError(
            f"epoch {start.epoch} has {plan.length} steps, so there is no step {start.step}. Count "
            "steps from 0, and from the start of the epoch."
        )
    rows = plan.select(np.array([start.epoch * plan.length + start.step]))
    return list(_locations(rows.origin(0), None))


def _locations(origin: Origin, source: str | None) -> Iterator[Location]:
    describe, number = origin
    if isinstance(describe, DerivedOrigins):
        for each in describe.inputs(number):
            yield from _locations(each, source or describe.source)
    else:
        path, row = (
            describe.locate(number) if isinstance(describe, StoredOrigins) else (None, number)
        )
        yield Location(path, number, row, source)
