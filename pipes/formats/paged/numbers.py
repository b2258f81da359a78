"""Many fields of single numbers, planned and gathered in one step."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any

import numpy as np

from ..._util.arrays import Ints, Keys, distinct, place, renumbered
from ...core.collate import has_tensor_type
from ...core.columns import ArrayColumn, stack_numbers
from ...core.dataset import Dataset
from ...core.lazy import Record, Table, TableField
from ...storage import Spans
from ...storage.spans import check
from .columns import Locator

_FEWEST = 8  # fewer fields are quicker one by one
_WIDEST = 8


def with_joined_numbers(dataset: Dataset, page: int) -> Dataset:
    """Wrap a dataset to read its single-number fields as one table, if it has many of them."""
    columns = dataset.columns.items()
    numbers = {n: c for n, c in columns if isinstance(c, ArrayColumn) and _is_number(c)}
    if len(numbers) < _FEWEST:
        return dataset
    given = {field.name: getattr(dataset, field.name) for field in fields(Dataset)}
    return _WideDataset(**given, table=_PagedNumbers(numbers, page))


def _is_number(column: ArrayColumn) -> bool:
    """Whether a column is single numbers that can be gathered by address: aligned and in bounds."""
    size, where = column.dtype.itemsize, column.locate
    if column.shape or size > _WIDEST or not has_tensor_type(column.dtype):
        return False
    assert isinstance(where, Locator)
    inside = where.data + np.diff(where.starts) * size <= where.files.sizes
    return bool((inside & (where.data >= 0) & (where.data % size == 0)).all())


@dataclass(frozen=True, kw_only=True)
class _WideDataset(Dataset):
    table: _PagedNumbers

    def take(self, ids: Ints, keys: Keys) -> Record:
        own = self.table.columns  # some columns may have been replaced, as on a GPU
        values = {
            name: TableField(self.table, name, ids, 0, len(ids))
            if own.get(name) is column
            else column.take(ids, keys)
            for name, column in self.columns.items()
        }
        return Record(values, len(ids))

    def _fields_alone(self) -> int:
        return super()._fields_alone() - len(self.columns.keys() & self.table.columns.keys())


class _PagedNumbers(Table):
    def __init__(self, columns: Mapping[str, ArrayColumn], page: int) -> None:
        self.columns, self.specs = columns, {name: c.spec for name, c in columns.items()}
        locators: list[Any] = [column.locate for column in columns.values()]
        self._files, self._starts = locators[0].files, locators[0].starts
        self._order = {name: number for number, name in enumerate(columns)}
        self._offsets = np.stack([locator.data for locator in locators])
        self._dtypes = [column.dtype for column in columns.values()]
        self._sizes = np.array([dtype.itemsize for dtype in self._dtypes])
        self._gap = page // _WIDEST

    def values(self, name: str, ids: Ints) -> Iterator[Any]:
        return iter(self.columns[name].take(ids, ids.astype(np.uint64)))

    def stack(self, names: Sequence[str], ids: Ints) -> list[Any]:
        shard, row = place(self._starts, ids)
        numbers, chosen = distinct(shard), [self._order[name] for name in names]
        opened = [self._files[number] for number in numbers]
        if not opened or any(file.address is None for file in opened):
            self._files.request(self._spans(names, ids))
            return [self.columns[name].take(ids, ids.astype(np.uint64)).stack() for name in names]
        check(opened)
        if not self._files.are_verified(numbers):
            self._files.verify(self._spans(names, ids))
        bases = self._offsets[chosen][:, numbers] + [file.address for file in opened]
        return stack_numbers(
            [self._dtypes[n] for n in chosen], bases, renumbered(shard, numbers), row
        )

    def prefetch(self, names: Sequence[str], ids: Ints) -> bool:
        return self._spans(names, ids).prefetch()

    def _spans(self, names: Sequence[str], ids: Ints) -> Spans:
        """Make a few ranges that cover the same pages as these values."""
        shard, row = place(self._starts, np.sort(ids))
        first = np.flatnonzero(np.diff(shard, prepend=-1) | (np.diff(row, prepend=0) > self._gap))
        count = np.append(row[first[1:] - 1], row[-1:]) + 1 - row[first]
        chosen = [self._order[name] for name in names]
        sizes = self._sizes[chosen, None]
        offsets = self._offsets[chosen][:, shard[first]] + sizes * row[first]
        file = np.tile(shard[first], len(chosen))
        return Spans(self._files, file, offsets.ravel(), (sizes * count).ravel())
