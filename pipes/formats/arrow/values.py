"""Converts the Arrow arrays of row groups to the values of samples and batches."""

from __future__ import annotations

import copy
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import chain, islice, pairwise
from typing import Any

import numpy as np
import pyarrow as pa

from ..._util.arrays import (
    Ints,
    distinct,
    groups,
    place,
)
from ...core.collate import as_list
from ...core.field import FieldSpec
from ...core.lazy import Table
from ...core.seekable import ends
from ...errors import DataError
from ...storage import File
from ...storage.source import Source
from .groups import ERRORS, RANGE, Group, Groups, Unpacked
from .json_values import json_parser
from .schema import as_arrow, as_numbers, is_bytes, is_list, stored_numbers

STEP_ROWS, STEP_BYTES = 4096, 256 << 10  # limits on one lookup for unbatched samples
_FEW_ROWS, _OBJECT_BYTES = 16, 1 << 20  # fewest rows, most bytes converted to objects at once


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
                step = max(_FEW_ROWS, min(STEP_ROWS, _OBJECT_BYTES * len(some) // size))
                yield values.tolist()

    def _open(self, ids: Ints) -> tuple[list[Group], Ints]:
        """Open the groups of these samples, and give the first sample of each of their pieces."""
        starts = self.groups.starts
        opened = self.groups.open(numbers := distinct(place(starts, ids)[0]))
        firsts = [starts[n] + group.starts[:-1] for n, group in zip(numbers, opened, strict=True)]
        return opened, np.concatenate([*firsts, starts[-1:]])

    def _one_by_one(self, name: str, ids: Ints, convert: Any) -> Iterator[Any]:
        spec = self.specs[name]
        for start in range(0, len(ids), STEP_ROWS):
            group, row = place(self.groups.starts, ids[start : start + STEP_ROWS])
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
