"""Calling the function of `where` on columns."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from types import NoneType
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .._util.arrays import exact_floats
from ..core.dataset import Measure
from ..errors import UsageError
from .fixed_input import as_array, length_of, measure_all, read_at
from .node import Node

_WHOLE = 1 << 22  # longer columns are processed in parts, if possible
_PART = 1 << 18
_PROBES = 16
_NANS = Measure(lambda column, ids: column.read_with_nans(ids))


class _Floats(np.ndarray[Any, Any]):
    """Floats with NaN for null. `== None` finds the nulls, as it does in a column of text."""

    def __eq__(self, other: Any) -> Any:
        return np.isnan(self) if other is None else super().__eq__(other)

    def __ne__(self, other: Any) -> Any:
        return ~np.isnan(self) if other is None else super().__ne__(other)

    def __array_wrap__(self, array: Any, context: Any = None, return_scalar: bool = False) -> Any:
        return array[()] if return_scalar else array.view(np.ndarray)


def _as_numbers(column: NDArray[Any]) -> NDArray[Any]:
    """Convert numbers with nulls to floats, unless that would round an integer."""
    if column.dtype == object and set(map(type, column)) <= {int, float, bool, NoneType}:
        with contextlib.suppress(OverflowError):
            if (floats := exact_floats(column)) is not None:
                return floats.view(_Floats)
        return np.where(column != column, np.array(None), column)
    return column.view(_Floats) if column.dtype == np.float64 else column


def mask_of(fixed: Node, fn: Callable[[dict[Any, Any]], Any], names: list[Any]) -> NDArray[Any]:
    """Call `fn` on the columns. Do so in parts if they are long and it works row by row."""
    if (count := length_of(fixed)) > _WHOLE:
        mask = np.empty(count, bool)
        # Ignore errors here: the call below raises them again, unless `fn` needs whole columns.
        with contextlib.suppress(Exception):
            for start in range(0, count, _PART):
                ids = np.arange(start, min(start + _PART, count))
                columns = {name: _as_numbers(fixed.scan(name, ids, _NANS)) for name in names}
                part = as_array(fn(columns))
                if part.dtype != bool or part.shape != ids.shape or _compares(fn, columns, part):
                    break
                mask[start : start + _PART] = part
            else:
                if mask.any() and not mask.all():  # `_compares` needs both kept and dropped rows
                    return mask
    columns = {name: _as_numbers(measure_all(fixed, name, _NANS)) for name in names}
    try:
        return as_array(fn(columns))
    except TypeError as error:
        for name, column in columns.items():
            if column.dtype == object and any(value is None for value in column):
                error.add_note(
                    f"{name!r} has nulls, as None. c[{name!r}] != None finds the others."
                )
        raise


def _compares(fn: Callable[[Any], Any], columns: dict[Any, Any], mask: NDArray[Any]) -> bool:
    """Tell whether a row's result depends on other rows, as in a comparison with the median."""
    spread = np.append(np.arange(0, len(mask), _PART // _PROBES), [mask.argmin(), mask.argmax()])
    for kept in (False, True):
        if len(rows := spread[mask[spread] == kept]):
            again = fn({name: column[rows] for name, column in columns.items()})
            if (as_array(again) != kept).any():
                return True
    return False


class _StrictBytes(bytes):
    """Bytes that raise when compared with text or numbers, which they can never equal."""

    def __eq__(self, other: object) -> bool:
        if isinstance(other, str | int | float):
            raise BytesWarning
        return super().__eq__(other)

    def __ne__(self, other: object) -> bool:
        return not self == other

    __hash__ = bytes.__hash__


def refuse_undecoded(fixed: Node, text: str, fn: Callable[[Any], Any], names: list[Any]) -> None:
    """Raise if `fn` compares stored bytes with text or numbers."""
    columns = {name: read_at(fixed, name, np.zeros(1, np.int64)).copy() for name in names}
    if raw := [name for name, column in columns.items() if isinstance(column[0], bytes)]:
        for name in raw:
            columns[name][0] = _StrictBytes(columns[name][0])
        try:
            fn(columns)
        except BytesWarning:
            raise UsageError(
                f"{text} compares the bytes of {raw}; put decode() before it"
            ) from None
