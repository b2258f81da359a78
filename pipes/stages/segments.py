"""Cuts a dataset into segments, which do not change when other files are added or removed.

A segment is a file, or `ROWS` samples of a long file. Checkpoints depend on these cuts.
"""

from __future__ import annotations

import numpy as np

from .._util.arrays import Ints, ranges, starts_of
from ..core.plan import Context
from .node import Node, linearize
from .selection import Select
from .sources import Items, Read

ROWS = 1 << 17


def selections(fixed: Node) -> list[Select] | None:
    """List the stages that drop samples of the source. None if any stage reorders them."""
    source, stages = linearize(fixed)
    found = [stage for stage in stages if not stage.facts.one_to_one]
    rising = [stage for stage in found if isinstance(stage, Select) and stage.distinct]
    return rising if isinstance(source, Items | Read) and len(rising) == len(found) else None


def file_starts(source: Node) -> Ints:
    """Return each file's first sample, then the total. Data without files counts as one file."""
    if isinstance(source, Read) and len(source.dataset.starts) == len(source.shards) + 1:
        return source.dataset.starts
    return np.array([0, source.plan(Context()).length])


def segment_starts(source: Node, selects: list[Select]) -> Ints:
    """Return each segment's start among the samples that `selects` keep, then their total."""
    files = file_starts(source)
    counts = -(-np.diff(files) // ROWS)
    within = ROWS * ranges(np.zeros_like(counts), starts_of(counts))
    starts = np.append(np.repeat(files[:-1], counts) + within, files[-1])
    for select in selects:
        starts = select.indexes.searchsorted(starts.astype(select.indexes.dtype))
    return starts
