"""Reads text, lists and numbers straight from Arrow's buffers, by their addresses."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from itertools import chain, repeat
from operator import getitem
from typing import Any

import numpy as np
import pyarrow as pa

from ..._util.arrays import (
    Bytes,
    Ints,
    distinct,
    place,
    renumbered,
    starts_of,
)
from ...core.collate import as_list, collate, to_tensor
from ...core.columns import stack_numbers
from ...core.field import FieldSpec
from ...core.lazy import Flat
from ...memory import pool
from ...storage.gather import copier, gather_columns, gather_runs
from .groups import RANGE, Group, Groups, InMemory, Unpacked, as_data_error, value_bytes
from .schema import as_numbers, offset_type
from .values import STEP_BYTES, STEP_ROWS, ArrowValues

_LONG_LIST = 32  # above this mean length, slicing each list is faster than indexing each number


class _Addressed(ArrowValues):
    """Columns whose values are looked up in the memory of their pieces, many at a time."""

    @abstractmethod
    def _addresses(self, group: Group) -> Ints:
        """Return a group's memory addresses, as a matrix with a column for each piece."""

    def _locate(self, ids: Ints) -> tuple[list[Group], Ints, Ints, Ints]:
        """Give the samples' groups, the pieces' addresses, and each sample's piece and row."""
        part, row = place(self.groups.starts, ids)
        numbers = distinct(part)
        opened, found = self.groups.open(numbers), []
        for group in opened:
            if group.addresses is None:
                with as_data_error(group.path, f"has a wrong column {next(iter(self.specs))!r}"):
                    group.addresses = self._addresses(group)
            found.append(group.addresses)
        addresses = np.concatenate(found, axis=1)
        if addresses.shape[1] == len(numbers):
            return opened, addresses, renumbered(part, numbers), row
        starts = self.groups.starts
        firsts = [starts[n] + group.starts[:-1] for n, group in zip(numbers, opened, strict=True)]
        return opened, addresses, *place(np.concatenate([*firsts, starts[-1:]]), ids)


class ArrowSequences(_Addressed):
    """A column of text, of bytes or of lists of numbers, cut out of its buffers by its offsets."""

    def __init__(self, groups: Groups, specs: Mapping[str, FieldSpec], type: pa.DataType) -> None:
        super().__init__(groups, specs, type)
        self._offset, self._dtype = offset_type(type), next(iter(specs.values())).dtype

    def values(self, name: str, ids: Ints) -> Iterator[Any]:
        values = super().values(name, ids)
        return (v.copy() if type(v) is np.ndarray else v for v in values) if self._dtype else values

    def borrow(self, name: str, ids: Ints) -> Iterator[Any]:
        steps = range(0, len(ids), STEP_ROWS)
        return chain.from_iterable(self._cut(name, ids[at : at + STEP_ROWS]) for at in steps)

    def flat(self, name: str, ids: Ints) -> Flat | None:
        if not (self._dtype and len(ids) and (found := self.runs(ids))):
            return None
        buffers, part, bounds = found
        offsets = starts_of(bounds[1] - bounds[0])
        if 0 < offsets[-1] <= _LONG_LIST * len(ids):
            return Flat(gather_runs(buffers, part, bounds[0], offsets), offsets, self._dtype)
        views = [buffer.view(np.uint8).data for buffer in buffers]
        rows = _slices(views, part, bounds * np.int64(self._dtype.itemsize))
        flat = Flat(list(rows), offsets, self._dtype)
        return flat if isinstance(self.groups, Unpacked | InMemory) else flat.detached()

    def end_to_end(self, ids: Ints) -> tuple[Bytes, Ints] | None:
        """Join the bytes of a column of text or bytes, and give their offsets."""
        if self._dtype or not (len(ids) and (found := self.runs(ids))):
            return None
        buffers, part, (first, stop) = found
        # Copy adjacent values as one slice.
        lasts = np.flatnonzero(np.append((first[1:] != stop[:-1]) | (part[1:] != part[:-1]), True))
        bounds = np.array([first[np.append(0, lasts[:-1] + 1)], stop[lasts]])
        data = bytearray().join(_slices(buffers, part[lasts], bounds))
        return np.frombuffer(data, np.uint8), starts_of(stop - first)

    def stored_bytes(self, name: str, ids: Ints, as_text: bool) -> tuple[Bytes, Ints] | None:
        if self._bytes == as_text or not (found := self.end_to_end(ids)):
            return None
        data, sizes = found[0], np.diff(found[1])
        return None if as_text and not _is_utf8(data, sizes) else (data, sizes)

    def _cut(self, name: str, ids: Ints) -> Iterator[Any]:
        if (found := self.runs(ids)) is None:
            return super().borrow(name, ids)
        runs = _slices(*found)
        return runs if self._bytes or self._dtype else self._texts(name, ids, runs)

    def runs(self, ids: Ints) -> tuple[list[Any], Ints, Ints] | None:
        """Return buffers, each sample's buffer index, and its start and stop there.

        Return None if a piece of these samples holds a null.
        """
        opened, bases, part, row = self._locate(ids)
        if not bases.all():
            return None
        bounds = np.empty((2, len(ids)), self._offset)
        gather_columns(np.vstack([bases, bases + bounds.itemsize]), part, row, bounds)
        return [buffer for group in opened for buffer in group.buffers], part, bounds

    def _texts(self, name: str, ids: Ints, runs: Iterator[memoryview]) -> Iterator[str]:
        try:
            return iter(list(map(str, runs, repeat("utf-8"))))
        except UnicodeDecodeError:
            return self._one_by_one(name, ids, None)  # its error names the sample

    def _addresses(self, group: Group) -> Ints:
        """Find the address of each piece's offsets, or 0 if the piece holds a null."""
        (column,) = group.columns.values()
        if column.type == RANGE:
            return np.zeros((1, column.num_chunks), np.int64)
        buffers, addresses, size = [], [], np.dtype(self._offset).itemsize
        for piece in (getattr(each, "storage", each) for each in column.chunks):
            if self._dtype:
                data = as_numbers(piece.values, ())
            else:
                data = np.frombuffer(piece.buffers()[2] or b"", np.uint8)
            buffers.append(data if data is None or self._bytes or self._dtype else data.data)
            address = piece.buffers()[1].address + piece.offset * size if len(piece) else 0
            addresses.append(0 if piece.null_count or data is None or address % size else address)
        group.buffers = buffers
        return np.array([addresses])


def _is_utf8(texts: Bytes, sizes: Ints) -> bool:
    try:
        str(texts.data, "utf-8")
    except UnicodeDecodeError:
        return False
    firsts = texts[starts_of(sizes)[:-1][sizes > 0]]
    return not (firsts >> 6 == 0b10).any()  # no text starts within a character


def _slices(buffers: list[Any], part: Ints, bounds: Ints) -> Iterator[Any]:
    return map(getitem, map(buffers.__getitem__, part.tolist()), map(slice, *bounds.tolist()))


class ArrowNumbers(_Addressed):
    """Columns of single numbers, or one of arrays of one shape, gathered a batch at a time."""

    def __init__(self, groups: Groups, specs: Mapping[str, FieldSpec], type: pa.DataType) -> None:
        super().__init__(groups, specs, type)
        self._order = {name: number for number, name in enumerate(specs)}

    def values(self, name: str, ids: Ints) -> Iterator[Any]:
        step = max(1, min(STEP_ROWS, STEP_BYTES // value_bytes(self.specs[name])))
        for start in range(0, len(ids), step):
            (batch,) = self._gather([name], some := ids[start : start + step])
            if batch is None:
                yield from super().borrow(name, some)
            else:
                yield from batch.tolist() if batch.ndim == 1 else map(np.copy, batch.numpy())

    def borrow(self, name: str, ids: Ints) -> Iterator[Any]:
        return self.values(name, ids)

    def stack(self, names: Sequence[str], ids: Ints) -> list[Any]:
        if not len(ids):
            return [[] for _ in names]
        batches = self._gather(names, ids)
        for number, name in enumerate(names):
            if self.specs[name].ragged:  # some sample of the column is null
                batches[number] = as_list(list(self.values(name, ids)))
            elif batches[number] is None:
                samples = [{name: value} for value in super().borrow(name, ids)]
                batches[number] = collate(samples, self.specs)[name]
        return batches

    def _gather(self, names: Sequence[str], ids: Ints) -> list[Any]:
        """Gather a tensor for each field, or None where a piece of these samples holds a null."""
        opened, addresses, part, row = self._locate(ids)
        bases = addresses[[self._order[name] for name in names]]
        whole = bases.min(axis=1) > 0
        specs = [self.specs[name] for name, ok in zip(names, whole.tolist(), strict=True) if ok]
        if specs and specs[0].shape:
            found = [_stack_arrays(specs[0], each[part], row, opened) for each in bases]
        else:
            found = stack_numbers([np.dtype(spec.dtype) for spec in specs], bases[whole], part, row)
        batches = iter(found)
        return [next(batches) if ok else None for ok in whole.tolist()]

    def _addresses(self, group: Group) -> Ints:
        return group.numbers(self.specs)


def _stack_arrays(spec: FieldSpec, bases: Ints, row: Ints, owner: object) -> Any:
    out, size = pool.empty((len(row), *(spec.shape or ())), np.dtype(spec.dtype)), value_bytes(spec)
    copier(bases + row * size, size, owner)(0, len(row), out.reshape(len(row), -1).view(np.uint8))
    return to_tensor(out)
