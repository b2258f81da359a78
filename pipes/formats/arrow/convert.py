"""Fills nulls, encodes categories and converts times to integers as a column is unpacked."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from itertools import repeat
from types import NoneType
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch

from ...core.field import FieldSpec
from ...core.pad import dtype_holding
from ...errors import UsageError
from .options import TableOptions
from .schema import as_arrow, is_list, is_time, spec_of, stored_numbers
from .unify import CommonColumn, as_type, decoded

_NANOSECONDS = {"day": 86_400 * 10**9, "s": 10**9, "ms": 10**6, "us": 10**3, "ns": 1}
_TEXT, _BYTES = (pa.string(), pa.large_string()), (pa.binary(), pa.large_binary())


def conversion_of(
    name: str, column: CommonColumn, options: TableOptions, read: Callable[[], list[Any]]
) -> Conversion | None:
    """Return the conversion that `options` apply to a column, if any.

    `read` returns the column's distinct values.
    """
    leaf, spec = leaf_type(column.type), column.spec
    fill, categories = options.fills.get(name), options.categories.get(name)
    unit = options.timestamps if is_time(leaf) else None
    if name in options.categories:
        _check_categories(name, leaf, categories or ())
        if categories is None:
            found: set[Any] = {fill if value is None and fill != [] else value for value in read()}
            _check_categories(name, leaf, found)
            categories = (*sorted(found - {None}), *found & {None})
    elif fill is None and options.default_fill is not None and (spec.dtype or unit):
        is_ragged = is_list(column.type) and spec.shape is None
        fill = [] if is_ragged else options.default_fill if column.has_nulls else None
    if fill is None and categories is None and unit is None:
        return None
    if fill is not None:
        _check_fill(name, column, pa.int64() if unit else leaf, fill)
    return Conversion(name, fill, categories, unit, spec.shape or ())


@dataclass
class Conversion:
    name: str
    fill: Any
    """The value that replaces nulls. With [], only null lists are filled."""
    categories: tuple[Any, ...] | None
    unit: str | None
    shape: tuple[int, ...]
    _id_of: dict[Any, int] = field(init=False, repr=False)

    def __post_init__(self) -> None:
        self._id_of = {value: number for number, value in enumerate(self.categories or ())}

    def __call__(self, array: pa.Array) -> pa.Array:
        return self._convert(as_type(array, decoded(array.type)), self.shape)

    def of_column(self, column: CommonColumn) -> CommonColumn:
        """Describe the column as it is after this conversion."""
        type = self(pa.nulls(0, column.type)).type
        spec: FieldSpec = spec_of(type, {})
        if self.categories is not None:
            names = tuple(map(str, self.categories)) if self.name == "label" else None
            spec = replace(spec, categories=self.categories, classes=names)
        elif column.spec.shape is not None:
            spec = replace(column.spec, dtype=spec.dtype)
        is_filled = self.fill is not None or (self.categories is not None and not is_list(type))
        return replace(column, type=type, spec=spec, has_nulls=column.has_nulls and not is_filled)

    def _convert(self, array: pa.Array, shape: tuple[int, ...]) -> pa.Array:
        if not is_list(array.type):
            return (
                self._filled(self._counted(array)) if self.categories is None else self._ids(array)
            )
        size = getattr(array.type, "list_size", None)
        if self.fill is not None and array.null_count:
            empty = [None] * (size or (shape[0] if shape else 0))
            array = array.fill_null(pa.scalar(empty, array.type))
        nulls = array.is_null() if array.null_count else None
        if size is not None:
            values = self._convert(array.values.slice(array.offset * size, len(array) * size), ())
            return pa.FixedSizeListArray.from_arrays(values, size, mask=nulls)
        offsets = np.from_dlpack(array.offsets)
        values = self._convert(array.values[offsets[0] : offsets[-1]], shape[1:])
        return type(array).from_arrays(as_arrow(offsets - offsets[0]), values, mask=nulls)

    def _filled(self, array: pa.Array) -> pa.Array:
        if self.fill is None or self.fill == []:
            return array
        if array.type == pa.null():
            return pa.repeat(self.fill, len(array))
        if isinstance(self.fill, str | bytes):
            return array.fill_null(self.fill)
        stored = torch.from_numpy(np.empty(0, array.type.to_pandas_dtype())).dtype
        fill = torch.tensor([self.fill], dtype=dtype_holding(self.fill, stored)).numpy()
        return array.cast(pa.from_numpy_dtype(fill.dtype)).fill_null(pa.scalar(fill[0]))

    def _counted(self, array: pa.Array) -> pa.Array:
        """Convert times to integer counts of `unit`, rounding down."""
        if self.unit is None:
            return array
        is_days = array.type == pa.date32()
        counts = array.view(pa.int32()).cast(pa.int64()) if is_days else array.view(pa.int64())
        stored = _NANOSECONDS["day" if is_days else getattr(array.type, "unit", "ms")]
        wanted = _NANOSECONDS[self.unit]
        if stored >= wanted:
            return pc.multiply_checked(counts, stored // wanted)
        rounded = as_arrow(stored_numbers(counts, np.dtype(np.int64)) // (wanted // stored))
        return pc.if_else(counts.is_null(), None, rounded)

    def _ids(self, array: pa.Array) -> pa.Array:
        """Map values to category ids, looking up each distinct value once."""
        encoded = array.dictionary_encode(null_encoding="encode")
        values = encoded.dictionary.to_pylist()
        if self.fill not in (None, []):
            values = [self.fill if value is None else value for value in values]
        other = repeat(self._id_of.get(None, -1))
        ids = np.fromiter(map(self._id_of.get, values, other), np.int64, len(values))
        if (ids < 0).any():
            raise ValueError(
                f"{self.name!r} holds {values[ids.argmin()]!r:.80}, which is not among its "
                "categories. List it, or list None, whose id all other values then get"
            )
        return as_arrow(ids).take(encoded.indices)


def distinct_values(arrays: Iterable[pa.Array]) -> list[Any]:
    """Find the distinct values of a column, or of its lists."""
    found: set[Any] = set()
    for array in arrays:
        array = as_type(array, decoded(array.type))
        while is_list(array.type):
            array = array.flatten()
        found.update(array.unique().to_pylist())
    return list(found)


def leaf_type(type: pa.DataType) -> pa.DataType:
    type = decoded(type)
    return leaf_type(type.value_type) if is_list(type) else type


def _check_categories(name: str, type: pa.DataType, values: Iterable[Any]) -> None:
    kinds = (str,) if type in _TEXT else (int,) if _is_whole(type) else ()
    if type == pa.null():
        return
    if not kinds:
        raise UsageError(f"categories are texts, integers or booleans, but {name!r} holds {type}")
    if wrong := [value for value in values if not isinstance(value, (*kinds, NoneType))]:
        raise UsageError(f"{name!r} holds {type}, so {wrong[0]!r} cannot be one of its categories")


def _check_fill(name: str, column: CommonColumn, leaf: pa.DataType, fill: Any) -> None:
    if fill == []:
        fits = is_list(column.type) and column.spec.shape is None
    elif isinstance(fill, str | bytes):
        fits = leaf in (_TEXT if isinstance(fill, str) else _BYTES)
    else:
        fits = _is_whole(leaf) or pa.types.is_floating(leaf)
    if not fits and (fill == [] or leaf != pa.null()):
        hint = " Pass timestamps= to make numbers of it." if is_time(leaf) else ""
        raise UsageError(
            f"{name!r} holds {column.type}, which cannot be filled with {fill!r}.{hint}"
        )


def _is_whole(type: pa.DataType) -> bool:
    return bool(pa.types.is_integer(type) or type == pa.bool_())
