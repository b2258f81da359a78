"""The base of `Pad` and `Jagged`, and helpers that detect and convert sequences."""

from __future__ import annotations

import array
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from ..errors import DataError
from .collate import as_list, columns_of, has_tensor_type
from .field import FieldSpec

Columns = dict[Any, Any]
"""The values of one batch, as a list for each field."""


class SequenceCollate(ABC):
    """A `collate` function for sequences. It works field by field, so samples need not be dicts."""

    fields: Sequence[str] | None

    def __call__(self, items: Sequence[Any]) -> Any:
        if not isinstance(items[0], Mapping):
            return self._of_values(list(items))
        return self._of_columns(columns_of(items))

    def __post_init__(self) -> None:
        if isinstance(self.fields, str):
            object.__setattr__(self, "fields", (self.fields,))

    @abstractmethod
    def _stacks_as_usual(self, name: Any, spec: FieldSpec) -> bool:
        """Tell whether this function leaves a stored field to the default collation."""

    @abstractmethod
    def _of_columns(self, columns: Columns) -> dict[Any, Any]:
        """Make a batch from the values of each field. Arrays may be read-only views of files."""

    @abstractmethod
    def _of_values(self, values: list[Any]) -> Any:
        """Make a batch from items that are sequences, not dicts."""


def is_sequence(value: Any) -> bool:
    if isinstance(value, list):
        return all(isinstance(part, int | float) for part in value)
    is_array = isinstance(value, np.ndarray) and has_tensor_type(value.dtype)
    return (is_array or isinstance(value, torch.Tensor)) and value.ndim > 0


def flat_arrays(values: list[Any]) -> list[NDArray[Any]] | None:
    """Convert to 1-D arrays of one dtype. None unless all are such arrays or lists of ints."""
    kinds = set(map(type, values))
    if kinds == {list}:
        return _integers(values)
    if kinds != {np.ndarray} or len({(value.dtype, value.ndim) for value in values}) > 1:
        return None
    first = values[0]
    is_plain = first.dtype.isnative and first.dtype.kind != "V" and has_tensor_type(first.dtype)
    return values if first.ndim == 1 and is_plain else None


def _integers(lists: list[list[Any]]) -> list[NDArray[Any]] | None:
    numbers, ends = array.array("q"), [0]
    try:
        for values in lists:
            if values and type(values[0]) is not int:
                return None
            numbers.fromlist(values)
            ends.append(len(numbers))
    except (TypeError, OverflowError):
        return None
    flat = np.frombuffer(numbers, np.int64)
    return [flat[start:stop] for start, stop in pairwise(ends)]


def tensors_of(job: str, values: Sequence[Any]) -> list[torch.Tensor]:
    """Convert sequences to tensors. If one list holds a float, all lists become floats."""
    if not all(map(is_sequence, values)):
        raise DataError(f"cannot {job}: each value must be an array or a list of numbers")
    try:
        rows = [torch.as_tensor(v) if isinstance(v, list) else v for v in as_list(values)]
    except (ValueError, RuntimeError, OverflowError) as error:
        raise DataError(f"cannot {job}: an integer does not fit 64 bits") from error
    lists = [n for n, value in enumerate(values) if isinstance(value, list) and value]
    if any(rows[n].is_floating_point() for n in lists):
        for n in lists:
            rows[n] = rows[n].to(torch.get_default_dtype())
            check_exact(job, values[n], rows[n])
    return rows


def check_exact(job: str, numbers: list[Any], converted: torch.Tensor) -> None:
    for old, new in zip(numbers, converted.flatten().tolist(), strict=True):
        if isinstance(old, int) and old != new:
            raise DataError(
                f"cannot {job}: {converted.dtype} would change {old} to {new}. Convert the "
                "values to arrays of a dtype that holds them and any padding."
            )
