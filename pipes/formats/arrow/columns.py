"""One field of Parquet, Arrow or CSV files, as a `Column`."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..._util.arrays import (
    Ints,
    Keys,
    exact_floats,
    groups,
    place,
)
from ...core.dataset import Column
from ...core.lazy import Flat, Lazy, TableField
from .buffers import ArrowSequences
from .groups import value_bytes
from .panels import PanelNumbers
from .values import ArrowValues


class ArrowColumn(Column):
    def __init__(self, table: ArrowValues | PanelNumbers, name: str) -> None:
        self._table, self._name, self.spec = table, name, table.specs[name]
        self.cache_bytes, self.unpacked_bytes = table.groups.cache_bytes, value_bytes(self.spec)

    def take(self, ids: Ints, keys: Keys) -> Lazy:
        return TableField(self._table, self._name, ids, 0, len(ids))

    def read_with_nans(self, ids: Ints) -> NDArray[Any]:
        if self.spec.ragged and isinstance(self._table, PanelNumbers) and len(ids):
            (batch,), nulls = self._table.read([self._name], ids)
            if (floats := exact_floats(batch.numpy())) is not None:
                return floats if nulls is None else np.where(nulls[0], np.nan, floats)
        return self.read(ids)

    def read_as_bytes(self, ids: Ints) -> Flat | None:
        found = self._table.end_to_end(ids) if isinstance(self._table, ArrowSequences) else None
        return found and Flat(*found, found[0].dtype)

    def lengths(self, ids: Ints) -> Ints:
        if self.spec.shape is not None or self.spec.dtype is None:
            return super().lengths(ids)
        if isinstance(self._table, ArrowSequences) and len(ids) and (runs := self._table.runs(ids)):
            first, stop = runs[2]
            return np.asarray(stop - first, np.int64)
        lengths = np.empty(len(ids), np.int64)
        group, row = place(self._table.groups.starts, ids)
        for number, where in groups(group):
            (opened,) = self._table.groups.open([number])
            pieces = [getattr(p, "storage", p) for p in opened.columns[self._name].chunks]
            found = [piece.value_lengths().fill_null(0).to_numpy() for piece in pieces]
            lengths[where] = np.concatenate(found)[row[where]]
        return lengths
