"""Interleaves the lazy values of several sources, as `mix` and `concat` need."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice, pairwise
from typing import Any

import numpy as np
import torch

from .._util.arrays import Ints, groups, sort_order
from .._util.threads import serial_torch
from .collate import alike, as_list, collate, empty_like_rows, uncollate
from .lazy import MISSING, Lazy, Record, prefetch_all


def merge(parts: dict[int, Lazy], which: Ints) -> Lazy:
    """Interleave `parts`: value `i` is the next one of `parts[which[i]]`."""
    if len(parts) == 1:
        return next(iter(parts.values()))
    order = np.empty_like(which)
    order[sort_order(which)] = np.arange(len(which))
    return _merge(dict(sorted(parts.items())), which, order)


def _merge(parts: dict[int, Any], which: Ints, order: Ints) -> Lazy:
    each: list[Any] = list(parts.values())
    first: Lazy = each[0]
    if len(set(map(type, each))) > 1:
        return _Merged(parts, which)
    if isinstance(first, Record) and all(p.fields.keys() == first.fields.keys() for p in each):
        fields = {
            name: {n: part.fields[name] for n, part in parts.items()} for name in first.fields
        }
        return Record({name: _merge(f, which, order) for name, f in fields.items()}, len(which))
    return first.joined(each, order) or _Merged(parts, which)


@dataclass(frozen=True)
class _Merged(Lazy):
    """Interleaved values of several parts, each of which is read separately."""

    parts: dict[int, Lazy]
    which: Ints

    @functools.cached_property
    def _indexes(self) -> Ints:
        """The index of each value within its part."""
        indexes = np.empty_like(self.which)
        for _, where in groups(self.which):
            indexes[where] = np.arange(len(where))
        return indexes

    def __len__(self) -> int:
        return len(self.which)

    def slice(self, start: int, stop: int) -> Lazy:
        which, indexes = self.which[start:stop], self._indexes[start:stop]
        parts = {}
        for number, where in groups(which):
            first = indexes.item(where[0])
            parts[number] = self.parts[number].slice(first, first + len(where))
        return next(iter(parts.values())) if len(parts) == 1 else _Merged(parts, which)

    def __iter__(self) -> Iterator[Any]:
        return self._interleave({number: iter(part) for number, part in self.parts.items()})

    def borrow(self) -> Iterator[Any]:
        return self._interleave({number: part.borrow() for number, part in self.parts.items()})

    def seekable(self) -> Lazy:
        return _Merged({n: part.seekable() for n, part in self.parts.items()}, self.which)

    def stack(self) -> Any:
        # Each part stacks itself, so a field has one type whether or not a batch spans parts.
        stacks = {number: part.stack() for number, part in self.parts.items()}
        batches = list(stacks.values())
        if len(batches) == 1:
            return batches[0]
        if all(isinstance(batch, list) for batch in batches):
            return list(self._interleave({n: iter(batch) for n, batch in stacks.items()}))
        if not (all(type(batch) is torch.Tensor for batch in batches) and alike(batches, 1)):
            rows = {number: iter(uncollate(batch)) for number, batch in stacks.items()}
            return collate(list(self._interleave(rows)))
        rows = {number: iter(batch) for number, batch in stacks.items()}
        out = empty_like_rows(batches[0][0], len(self))
        with serial_torch():
            return torch.stack(list(self._interleave(rows)), out=out)

    @property
    def listed(self) -> bool:
        return all(part.listed for part in self.parts.values())

    def stacks(self, bounds: Sequence[int], fields: int = 1) -> Iterator[Any]:
        if not self.listed:
            return super().stacks(bounds)
        values = (None if v is MISSING else v for v in self.slice(bounds[0], bounds[-1]))
        return (as_list(list(islice(values, stop - start))) for start, stop in pairwise(bounds))

    def prefetch(self) -> bool:
        return prefetch_all(self.parts.values())

    def _interleave(self, values: dict[int, Iterator[Any]]) -> Iterator[Any]:
        return (next(values[number]) for number in self.which.tolist())
