"""Where a stage that plans from positions or from a column stands, and what it may ask there."""

from __future__ import annotations

from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from .._util.arrays import Ints
from ..core.collate import to_array
from ..core.dataset import Column, Measure
from ..core.plan import Context
from ..errors import UsageError
from .durations import SOUND_HEADERS
from .node import Node, Stage, linearize, rebase
from .sources import ShardList

_SCAN = 1 << 18


def fixed_part(chain: Node, method: str, replacing: bool = False) -> tuple[Node, list[Stage]]:
    """The input for a stage that plans its items, and the stages that must then follow it.

    Those are the ones typed before the reader. What is left has the same item at each position in
    every pass and on every rank. With `replacing`, its last stages may replace bad samples: the
    new stage must then tell them with which, in `Context.peers`.
    """
    source, stages = linearize(chain)
    if isinstance(source, ShardList) and chain.traits.indexed:
        raise UsageError(f"{method}() works on samples; put it after the reader")
    if not chain.traits.indexed:
        raise UsageError(
            f"{method}() works on positions, and the chain before it is a stream, which has none. "
            "Put it before filter(), flat_map() and the like, and index the files."
        )
    later = [stage for stage in stages if stage.from_shards]
    fixed = rebase(source, [stage for stage in stages if not stage.from_shards]) if later else chain
    checked = fixed
    while replacing and checked.facts.one_to_one:
        (checked,) = checked.inputs
    for stage in checked.nodes():
        if not stage.facts.fixed:
            raise UsageError(
                f"{method}() needs the same sample at each position in every pass and on every "
                f"rank, which {stage.call()} before it does not give. Put {method}() first. To "
                "weigh samples, select() their positions with repeats, or mix() several pipes."
            )
    return fixed, later


def length_of(fixed: Node) -> int:
    """How many items a fixed chain has."""
    return fixed.plan(Context()).length


def read_field(fixed: Node, name: Any) -> NDArray[Any]:
    """The value of a field for every item: an array of objects, unless they are numbers."""
    return _scan(fixed, name, Measure(_read))


def read_at(fixed: Node, name: Any, ids: Ints) -> NDArray[Any]:
    """The same for the items `ids`."""
    return fixed.scan(name, ids, Measure(_read))


def _read(column: Column, ids: Ints) -> NDArray[Any]:
    return column.read(ids)


def values_of(fixed: Node, given: Any) -> NDArray[Any]:
    """A value for every item: from the field of this name, or as the user has listed them."""
    if isinstance(given, str | int):
        return read_field(fixed, given)
    values, count = as_array(given), length_of(fixed)
    if values.shape[:1] != (count,):
        raise UsageError(
            f"give the name of a field, or one value for each of the {count:,} items; not values "
            f"of shape {values.shape}"
        )
    return values


def as_array(values: Any) -> NDArray[Any]:
    try:
        return to_array(values.cpu()) if isinstance(values, torch.Tensor) else np.asarray(values)
    except ValueError as error:
        raise UsageError(f"give values of one shape, not {values!r:.80}") from error


def labels_of(fixed: Node, given: Any) -> Ints:
    """Like `values_of`, with the distinct values numbered from 0."""
    values = values_of(fixed, given)
    if values.dtype == object and len(values) and isinstance(values[0], list | torch.Tensor):
        if len({np.shape(value) for value in values}) > 1:
            raise UsageError(
                "samples are grouped by numbers, text or tuples, not by sequences of different "
                "lengths. To batch those, give bucket() max_tokens=."
            )
        values = np.array([as_array(value) for value in values])
    if values.ndim > 1 and values.dtype != object:
        values = np.unique(values, axis=0, return_inverse=True)[1].reshape(len(values))
    if values.dtype == object:
        seen: dict[Any, int] = {}
        try:
            return np.fromiter((seen.setdefault(v, len(seen)) for v in values), np.int64)
        except TypeError as error:
            raise UsageError(f"samples are grouped by numbers, text or tuples: {error}") from error
    if values.dtype.kind in "iu" and len(values) and 0 <= values.min() <= values.max() < _SCAN:
        values = values.astype(np.int64, copy=False)  # labels are counted, which needs no sorting
        return np.asarray((np.cumsum(np.bincount(values) > 0) - 1)[values])
    return np.unique(values, return_inverse=True)[1]


def read_lengths(fixed: Node, name: Any) -> Ints:
    """`len(item[name])` for every item. Most formats tell it without reading the values."""
    return _scan(fixed, name, Measure(partial(_lengths, name)))


def lengths_at(fixed: Node, name: Any, ids: Ints) -> Ints:
    """`read_lengths` for the items `ids` alone."""
    return fixed.scan(name, ids, Measure(partial(_lengths, name)))


def read_headers(fixed: Node, name: Any) -> Ints:
    """For every item, the samples of one channel and the rate of a field of sound."""
    return _scan(fixed, name, SOUND_HEADERS).reshape(-1, 2)


def _lengths(name: Any, column: Column, ids: Ints) -> Ints:
    try:
        return column.lengths(ids)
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
