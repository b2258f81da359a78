"""Where a stage that plans from positions or from a column stands, and what it may ask there."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from .._util.arrays import Ints
from ..core.dataset import Measure
from ..core.plan import Context
from ..errors import UsageError
from .node import Node, Stage, linearize, rebase

_SCAN = 1 << 18


def fixed_part(chain: Node, method: str) -> tuple[Node, list[Stage]]:
    """The input for a stage that plans its items, and the stages that must then follow it.

    Those are the ones typed before the reader. What is left has the same item at each position in
    every pass and on every rank.
    """
    source, stages = linearize(chain)
    if source.shard_list and chain.traits.indexed:
        raise UsageError(f"{method}() works on samples; put it after the reader")
    if not chain.traits.indexed:
        raise UsageError(
            f"{method}() works on positions, and the chain before it is a stream, which has none. "
            "Put it before filter(), flat_map() and the like, and index the files."
        )
    later = [stage for stage in stages if stage.from_shards]
    fixed = rebase(source, [stage for stage in stages if not stage.from_shards]) if later else chain
    for stage in fixed.nodes():
        if not stage.is_fixed:
            raise UsageError(
                f"{method}() needs the same sample at each position in every pass and on every "
                f"rank, which {stage.call()} before it does not give. Put {method}() first."
            )
    return fixed, later


def length_of(fixed: Node) -> int:
    """How many items a fixed chain has."""
    return fixed.plan(Context()).length


def read_field(fixed: Node, name: Any) -> NDArray[Any]:
    """The value of a field for every item: an array of objects, unless they are numbers."""
    return _scan(fixed, name, lambda column, ids: column.read(ids))


def read_lengths(fixed: Node, name: Any) -> Ints:
    """`len(item[name])` for every item. Most formats tell it without reading the values."""
    try:
        return _scan(fixed, name, lambda column, ids: column.lengths(ids))
    except TypeError as error:
        raise UsageError(f"field {name!r} must hold sequences, but {error}") from error


def _scan(fixed: Node, name: Any, measure: Measure) -> NDArray[Any]:
    """Measure all items, a bounded number at a time."""
    count = length_of(fixed)
    out: NDArray[Any] = np.empty(0, np.int64)
    for start in range(0, count, _SCAN):
        part = fixed.scan(name, np.arange(start, min(start + _SCAN, count)), measure)
        if not start:
            out = np.empty((count, *part.shape[1:]), part.dtype)
        elif part.shape[1:] != out.shape[1:]:
            raise UsageError(f"the values of field {name!r} differ in shape; name a simpler field")
        out = out.astype(np.result_type(out, part), copy=False)
        out[start : start + _SCAN] = part
    return out
