"""Finds the fixed input of planning stages such as `where` and `pack`, and reads its fields."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from .._util.arrays import Ints
from .._util.parts import Parts, ShapeError, id_parts, narrowed
from ..core.collate import to_array
from ..core.dataset import Column, Measure
from ..core.plan import Context
from ..errors import UsageError
from .durations import SOUND_HEADERS
from .node import Node, Stage, linearize, rebase
from .sources import ShardList

_LOOKED_UP = 1 << 18  # integer labels below this are numbered with a lookup table


def fixed_part(chain: Node, method: str, replacing: bool = False) -> tuple[Node, list[Stage]]:
    """Split a chain into the fixed input of a planning stage, and the stages that must follow it.

    Those are the stages typed before the reader. The fixed input has the same item at each position
    in every pass and on every rank. With `replacing`, its last stages may replace bad samples; the
    new stage must then name the candidates in `Context.peers`.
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
    """Read one field of every item, as an array: of objects, unless the values are numbers."""
    return measure_all(fixed, name, Measure(_read))


def read_at(fixed: Node, name: Any, ids: Ints) -> NDArray[Any]:
    """Read one field of the items `ids`, as an array."""
    return fixed.scan(name, ids, Measure(_read))


def _read(column: Column, ids: Ints) -> NDArray[Any]:
    return column.read(ids)


def values_of(fixed: Node, given: Any) -> NDArray[Any]:
    """Get a value for every item. `given` is a field's name, or the values themselves."""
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


def parts_of(fixed: Node, given: Any) -> Parts:
    """Get a value for every item, in parts. `given` is a field's name, or the values themselves."""
    if isinstance(given, str | int):
        return _measured(fixed, given, Measure(_read))
    return Parts.of(values_of(fixed, given))


def labels_of(fixed: Node, given: Any) -> Parts:
    """Get a label for every item, in parts, by numbering the distinct values of `given` from 0."""
    values = parts_of(fixed, given)
    first = next(iter(values), np.empty(0))
    if first.dtype == object and isinstance(first[0], list | torch.Tensor):
        listed = [value for part in values for value in part]
        if len(set(map(np.shape, listed))) > 1:
            raise UsageError(
                "samples are grouped by numbers, text or tuples, not by sequences of different "
                "lengths. To batch those, give bucket() max_tokens=."
            )
        values = Parts.of(first := np.array(list(map(as_array, listed))))
    if first.ndim > 1 and first.dtype != object:
        rows = np.unique(_joined(values, given), axis=0, return_inverse=True)[1]
        return Parts.of(rows.reshape(len(values)))
    if (known := _sorted_values(values)) is None:
        return Parts(len(values), partial(_in_order_of_appearance, values))
    dtype = np.min_scalar_type(len(known))
    if known.dtype.kind in "iu" and len(known) and known[0] >= 0 and known[-1] < _LOOKED_UP:
        table = known.searchsorted(np.arange(int(known[-1]) + 1)).astype(dtype)
        return values.map(lambda part: table.take(part.astype(np.int64)))
    return values.map(lambda part: known.searchsorted(part).astype(dtype))


def _sorted_values(values: Parts) -> NDArray[Any] | None:
    """Find the distinct values, unless some are objects."""
    found: list[NDArray[Any]] = []
    for part in values:
        if part.dtype == object:
            return None
        found.append(np.unique(part))
        if sum(map(len, found)) > 2 * len(found[0]):  # merge rarely, to bound the total work
            found = [np.unique(np.concatenate(found))]
    return np.unique(np.concatenate(found)) if found else np.empty(0)


def _in_order_of_appearance(values: Parts) -> Iterator[NDArray[Any]]:
    seen: dict[Any, int] = {}
    for part in values:
        try:
            labels = [seen.setdefault(value, len(seen)) for value in part.tolist()]
        except TypeError as error:
            raise UsageError(f"samples are grouped by numbers, text or tuples: {error}") from error
        yield narrowed(np.array(labels))


def read_lengths(fixed: Node, name: Any) -> Parts:
    """Get `len(item[name])` for every item. Most formats know it without reading the values."""
    return _measured(fixed, name, Measure(partial(_lengths, name)))


def lengths_at(fixed: Node, name: Any, ids: Ints) -> Ints:
    """Get `len(item[name])` for the items `ids`."""
    return fixed.scan(name, ids, Measure(partial(_lengths, name)))


def read_headers(fixed: Node, name: Any) -> Ints:
    """Get the number of frames and the sample rate of an audio field, for every item."""
    return measure_all(fixed, name, SOUND_HEADERS).reshape(-1, 2)


def _lengths(name: Any, column: Column, ids: Ints) -> Ints:
    try:
        return column.lengths(ids)
    except TypeError as error:
        raise UsageError(f"field {name!r} must hold sequences, but {error}") from error


def measure_all(fixed: Node, name: Any, measure: Measure) -> NDArray[Any]:
    """Measure all items, a bounded number at a time."""
    return _joined(_measured(fixed, name, measure), name)


def _measured(fixed: Node, name: Any, measure: Measure) -> Parts:
    count = length_of(fixed)
    return Parts(count, lambda: (fixed.scan(name, ids, measure) for ids in id_parts(count)))


def _joined(values: Parts, name: Any) -> NDArray[Any]:
    try:
        return values.joined()
    except ShapeError:
        raise UsageError(
            f"the values of field {name!r} differ in shape; name a simpler field"
        ) from None
