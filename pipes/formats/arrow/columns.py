"""Converts the Arrow arrays of row groups to the values of samples and batches."""

from __future__ import annotations

import copy
from abc import abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import chain, islice, pairwise, repeat
from operator import getitem
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from ..._util.arrays import (
    Bytes,
    Ints,
    Keys,
    distinct,
    exact_floats,
    groups,
    place,
    renumbered,
    starts_of,
)
from ...core.collate import as_list, collate, to_tensor
from ...core.columns import stack_numbers
from ...core.dataset import Column
from ...core.field import FieldSpec
from ...core.lazy import Flat, Lazy, Table, TableField
from ...core.seekable import ends
from ...errors import DataError
from ...memory import pool
from ...storage import File
from ...storage.gather import copier, gather_columns, gather_runs
from ...storage.source import Source
from .groups import ERRORS, RANGE, Group, Groups, InMemory, Unpacked, as_data_error, value_bytes
from .json_values import json_parser
from .panels import PanelNumbers
from .schema import as_arrow, as_numbers, is_bytes, is_list, offset_type, stored_numbers

_STEP_ROWS, _STEP_BYTES = 4096, 256 << 10  # limits on one lookup for unbatched samples
_FEW_ROWS, _OBJECT_BYTES = 16, 1 << 20  # fewest rows, most bytes converted to objects at once
_LONG_LIST = 32  # above this mean length, slicing each list is faster than indexing each number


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


class ArrowValues(Table):
    """Columns of any type, read a value at a time."""

    def __init__(self, groups: Groups, specs: Mapping[str, FieldSpec], type: pa.DataType) -> None:
        self.groups, self.specs, self._bytes = groups, specs, is_bytes(type)
        self._seeks, self._parse = False, json_parser(type)

    def seekable(self) -> Table:
        table = copy.copy(self)
        table._seeks = True
        return table

    def values(self, name: str, ids: Ints) -> Iterator[Any]:
        values = self.borrow(name, ids)
        if (self._bytes or self.specs[name].kind) and not self._seeks:
            return (v.tobytes() if isinstance(v, np.ndarray) else v for v in values)
        return values

    def borrow(self, name: str, ids: Ints) -> Iterator[Any]:
        spec = self.specs[name]
        convert = _media if spec.kind else _numbers if spec.dtype and spec.shape != () else None
        if convert or self._bytes or len(ids) < _FEW_ROWS:
            return self._one_by_one(name, ids, convert)
        return chain.from_iterable(self._many_at_once(name, ids))

    def _many_at_once(self, name: str, ids: Ints) -> Iterator[Iterable[Any]]:
        """Yield lists of values, converting all rows of one piece in one pyarrow call."""
        start, step = 0, _FEW_ROWS
        while len(some := ids[start : start + step]):
            start += step
            opened, starts = self._open(some)
            pieces = [piece for group in opened for piece in group.columns[name].chunks]
            values, (part, row), size = np.empty(len(some), object), place(starts, some), 1
            try:
                for number, where in groups(part):
                    taken = pieces[number].take(as_arrow(row[where]))
                    size += taken.get_total_buffer_size()
                    found = (
                        map(self._parse, taken.to_pylist()) if self._parse else taken.to_pylist()
                    )
                    values[where] = np.fromiter(found, object, len(where))
            except ERRORS:
                yield self._one_by_one(name, some, None)  # its error names the sample
            else:
                step = max(_FEW_ROWS, min(_STEP_ROWS, _OBJECT_BYTES * len(some) // size))
                yield values.tolist()

    def _open(self, ids: Ints) -> tuple[list[Group], Ints]:
        """Open the groups of these samples, and give the first sample of each of their pieces."""
        starts = self.groups.starts
        opened = self.groups.open(numbers := distinct(place(starts, ids)[0]))
        firsts = [starts[n] + group.starts[:-1] for n, group in zip(numbers, opened, strict=True)]
        return opened, np.concatenate([*firsts, starts[-1:]])

    def _one_by_one(self, name: str, ids: Ints, convert: Any) -> Iterator[Any]:
        spec = self.specs[name]
        for start in range(0, len(ids), _STEP_ROWS):
            group, row = place(self.groups.starts, ids[start : start + _STEP_ROWS])
            numbers = distinct(group)
            opened = zip(numbers, self.groups.open(numbers), strict=True)
            arrays = {number: each.columns[name] for number, each in opened}
            files = self._files(arrays)
            for number, index in zip(group.tolist(), row.tolist(), strict=True):
                try:
                    value = arrays[number][index]
                    if number in files:
                        place_in_file = files[number], value[0].as_py(), value[1].as_py()
                        value = (Source._within if self._seeks else File.read)(*place_in_file)
                    else:
                        value = convert(value, spec) if convert else value.as_py()
                        value = self._parse(value) if self._parse else value
                except ERRORS as error:
                    raise self._unreadable(name, number, index, error) from error
                yield value

    def _files(self, arrays: Mapping[int, pa.ChunkedArray]) -> dict[int, File]:
        """Return the files of the groups that store byte ranges instead of values."""
        files = {n: self.groups.source(n) for n, array in arrays.items() if array.type == RANGE}
        for file in set(files.values()):
            file.check()
        return files

    def _unreadable(self, name: str, number: int, row: int, error: Exception) -> DataError:
        path, sample = self.groups.source(number).path, self.groups.starts[number] + row
        return DataError(f"{path}, field {name!r} of sample {sample} of the dataset: {error}")

    def stack(self, names: Sequence[str], ids: Ints) -> list[Any]:
        batches = [list(self.values(name, ids)) for name in names]
        return [
            as_list(b) if self.specs[n].dtype else b for n, b in zip(names, batches, strict=True)
        ]

    def stacks(self, names: Sequence[str], ids: Ints, bounds: Sequence[int]) -> Iterator[list[Any]]:
        spec = self.specs[names[0]]
        # A file that is read in place must be checked before each batch.
        in_place = self._bytes or spec.kind or not isinstance(self.groups, Unpacked)
        if in_place or spec.shape is not None or len(names) > 1:
            return super().stacks(names, ids, bounds)
        values = self.values(names[0], ids[bounds[0] : bounds[-1]])
        batches = (list(islice(values, stop - start)) for start, stop in pairwise(bounds))
        return ([as_list(batch) if spec.dtype else batch] for batch in batches)

    def prefetch(self, names: Sequence[str], ids: Ints) -> bool:
        cached = self.groups.read_ahead(ids)
        # Do not wait for groups that another process is still scanning: that process reads their
        # bytes.
        if not (self._bytes or self.specs[names[0]].kind) or not self.groups.read_ahead(ids):
            return cached
        group, row = place(self.groups.starts, ids)
        for number, where in groups(group):
            array = self.groups.open([number])[0].columns[names[0]]
            if array.type == RANGE:
                file = self.groups.source(number)
                parts = (stored_numbers(array.chunk(0).field(n), np.dtype("i8")) for n in (0, 1))
                offsets, sizes = (part[row[where]] for part in parts)
                offsets, sizes = ends(offsets, sizes) if self._seeks else (offsets, sizes)
                if not file.is_cached(int(offsets[-1] + sizes[-1] // 2)):
                    file.prefetch(offsets, sizes)
                    cached = False
        return cached


def _media(value: pa.StructScalar, spec: FieldSpec) -> Any:
    if not value.is_valid:
        return None
    if (data := value["bytes"]).is_valid:
        return np.frombuffer(data.as_buffer(), np.uint8)
    if (path := value["path"].as_py()) is None:
        return None
    raise ValueError(
        f"it holds only the path {path!r}. Store the files' bytes with `save_to_disk` or "
        "`push_to_hub`, or give the `datasets.Dataset` itself to write_paged or from_iterable."
    )


def _numbers(value: pa.Scalar, spec: FieldSpec) -> Any:
    """Copy a list of numbers to an array, or to a list if it holds nulls."""
    if not value.is_valid:
        return None
    items = (value if is_list(value.type) else value.value).values
    shape = (len(items),) if spec.shape is None else spec.shape
    numbers = as_numbers(items, shape[1:] if is_list(items.type) else ())
    return items.to_pylist() if numbers is None else numbers.reshape(shape).copy()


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
        steps = range(0, len(ids), _STEP_ROWS)
        return chain.from_iterable(self._cut(name, ids[at : at + _STEP_ROWS]) for at in steps)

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
        step = max(1, min(_STEP_ROWS, _STEP_BYTES // value_bytes(self.specs[name])))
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
