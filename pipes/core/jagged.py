"""`Jagged`, a collate function that concatenates sequences."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from .._util.arrays import starts_of
from .._util.threads import serial_torch
from ..errors import DataError, UsageError
from .collate import alike, collate
from .field import FieldSpec
from .lazy import Flat
from .sequences import Columns, SequenceCollate, flat_arrays, is_sequence, tensors_of


@dataclass(frozen=True)
class Jagged(SequenceCollate):
    """A `collate` function that joins the sequences of a field into one flat tensor.

    Each such field `x` gains `x_offsets`: where each sample starts, and where the last one ends.
    `EmbeddingBag` takes the two with `include_last_offset=True`. A null counts as empty.

    Args:
        fields: The fields to join. By default, all arrays and lists of numbers, but for those that
            are stored with one shape.

    >>> import shardpipes as sp
    >>> samples = sp.from_iterable([{"ids": [5, 6]}, {"ids": []}, {"ids": [7]}])
    >>> samples.batch(3, collate=sp.Jagged()).peek()
    {'ids': tensor([5, 6, 7]), 'ids_offsets': tensor([0, 2, 2, 3])}
    """

    fields: Sequence[str] | None = None

    def _stacks_as_usual(self, name: Any, spec: FieldSpec) -> bool:
        return name not in self.fields if self.fields else spec.shape is not None

    def _of_columns(self, columns: Columns) -> dict[Any, Any]:
        if unknown := [name for name in self.fields or () if name not in columns]:
            raise UsageError(f"Jagged names {unknown[0]!r}, which no sample of a batch has")
        batch = {}
        for name, values in columns.items():
            if self.fields and name not in self.fields:
                batch[name] = collate(values)
            elif joined := _joined(f"join field {name!r}", values, required=bool(self.fields)):
                batch[name], batch[f"{name}_offsets"] = joined
            else:
                batch[name] = collate(values)
        return batch

    def _of_values(self, values: list[Any]) -> Any:
        return _joined("join the items", values, required=True)


def _joined(job: str, values: list[Any] | Flat, required: bool) -> tuple[Any, Any] | None:
    """Concatenate values into one tensor, and add their offsets. None if they are not sequences."""
    if isinstance(values, Flat):
        return torch.from_numpy(values.joined()), torch.from_numpy(values.offsets)
    present = [value for value in values if value is not None]
    if rows := flat_arrays(present):
        flat = torch.from_numpy(np.concatenate(rows))
    elif required or (present and all(map(is_sequence, present))):
        tensors = tensors_of(job, present)
        filled = [row for row in tensors if len(row)] or tensors[:1]
        if filled and not alike(filled, 1):
            raise DataError(f"cannot {job}: the values differ in type or in another axis")
        with serial_torch():
            flat = torch.cat(filled) if filled else torch.empty(0, dtype=torch.int64)
    else:
        return None
    return flat, torch.from_numpy(starts_of([0 if v is None else len(v) for v in values]))
