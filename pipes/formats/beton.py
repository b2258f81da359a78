"""FFCV's .beton files, version 2: field descriptions, a row for each sample, pages, allocations."""

from __future__ import annotations

import json
import math
import re
import struct
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import xxhash
from numpy.typing import NDArray

from .._util.arrays import Bytes, Ints, Keys, groups, place, starts_of
from .._util.randomness import derive
from ..core.collate import as_list
from ..core.columns import ArrayColumn, BlobColumn
from ..core.dataset import Column, Dataset
from ..core.field import FieldSpec
from ..core.lazy import Lazy
from ..core.tables import read_rows, scan_rows, spans_of
from ..errors import DataError
from ..storage import File, Files, Shard, Spans
from ..storage.shard import open_file
from .format import Format

_HEADER = struct.Struct("<HHIQQ")
_FIELD = struct.Struct("<B16s1024s")
_ARRAY = struct.Struct("<32QQ")
_ALLOCATION = np.dtype([("sample", "<i8"), ("pointer", "<i8"), ("size", "<i8")])
_SIZED = np.dtype([("pointer", "<i8"), ("size", "<i8")])
_PICTURE = np.dtype([("mode", "u1"), ("width", "<u2"), ("height", "<u2"), ("pointer", "<i8")])
_JPEG, _RAW = 0, 1
_FLOAT, _INT, _IMAGE, _BYTES, _NDARRAY, _JSON, _TENSOR = range(7)
_ENTRIES: dict[int, np.dtype[Any]] = {
    _FLOAT: np.dtype("<f8"),
    _INT: np.dtype("<i8"),
    _IMAGE: _PICTURE,
    _BYTES: _SIZED,
    _NDARRAY: np.dtype("<i8"),
    _JSON: _SIZED,
    _TENSOR: np.dtype("<i8"),
}
_IDENTITY_BYTES = 64 << 10


def open_beton(shards: Sequence[Shard]) -> Dataset:
    """Open beton files that have the same fields as one dataset."""
    parts = [_BetonFile(open_file(shard)) for shard in shards]
    for shard, part in zip(shards, parts, strict=True):
        if part.fields != parts[0].fields:
            raise DataError(
                f"{shard.path} has other fields than {shards[0].path}. Read them as two pipes."
            )
    table = _FileTables(shards, parts)
    return Dataset(
        shards,
        table.starts,
        {field.name: table.column(field) for field in parts[0].fields},
        nbytes=sum(shard.size for shard in shards),
        identity=derive("beton", *(part.identity for part in parts)),
    )


BETON = Format("beton", [".beton"], None, open_beton)


def _damaged(path: str, cause: str) -> DataError:
    return DataError(f"{path}: {cause}. It is cut short or damaged; restore it or write it again.")


@dataclass(frozen=True)
class _BetonField:
    name: str
    type: int
    dtype: np.dtype[Any]
    shape: tuple[int, ...] = ()


def _parse_field(path: str, type: int, label: bytes, arguments: bytes) -> _BetonField:
    name = label.partition(b"\0")[0].decode("ascii", "replace")
    if type not in _ENTRIES:
        raise DataError(
            f"{path}: field {name!r} has the custom or unknown type {type}, whose layout only its "
            "own class knows. Write it again with FFCV's built-in fields."
        )
    if type not in (_NDARRAY, _TENSOR):
        return _BetonField(name, type, _ENTRIES[type])
    *shape, length = _ARRAY.unpack_from(arguments)
    while shape and not shape[-1]:
        shape.pop()
    description = arguments[_ARRAY.size :][:length]
    plain = re.fullmatch(rb'\[\["", "([<>|][biufcSU]\d{1,6})"\]\]', description)
    try:
        dtype = np.dtype(plain[1].decode() if plain else "not plain")
    except TypeError:
        raise DataError(
            f"{path}: field {name!r} has the dtype {description[:80]!r}. Only arrays of numbers, "
            "bools and fixed-width text can be read."
        ) from None
    if not 0 < math.prod(shape) * dtype.itemsize < 1 << 32:  # it must fit a page
        raise _damaged(path, f"field {name!r} has the impossible shape {tuple(shape)}")
    return _BetonField(name, type, dtype, tuple(shape))


class _BetonFile:
    """The layout of one beton file. This object's size does not grow with the number of samples."""

    def __init__(self, file: File) -> None:
        header = _HEADER.unpack(file.read(0, _HEADER.size).tobytes())
        version, field_count, self.page_size, self.count, self.allocations = header
        if version != 2:
            raise DataError(f"{file.path} is not a beton file of version 2, which FFCV 1 writes.")
        described = file.read(_HEADER.size, field_count * _FIELD.size).tobytes()
        self.fields = [_parse_field(file.path, *entry) for entry in _FIELD.iter_unpack(described)]
        if len({field.name for field in self.fields}) != field_count or not field_count:
            raise DataError(
                f"{file.path} has no fields, or two of one name (FFCV keeps only 16 characters). "
                "Write it again with distinct names."
            )
        entries = [(f"f{n}", _ENTRIES[field.type]) for n, field in enumerate(self.fields)]
        self.row = np.dtype(entries, align=True)
        self.rows = _HEADER.size + len(described)
        self.pages = self.rows + self.count * self.row.itemsize
        table_bytes = file.size - self.allocations
        if self.allocations < self.pages or table_bytes < 0 or table_bytes % _ALLOCATION.itemsize:
            raise _damaged(file.path, f"its tables do not fit its {file.size} bytes")
        self.allocation_count = table_bytes // _ALLOCATION.itemsize
        paged = sum(field.type not in (_FLOAT, _INT) for field in self.fields)
        if self.allocation_count < paged * self.count or not self.page_size:
            raise _damaged(file.path, "its allocation table is incomplete")

        self.pictures = {
            f.name: self._image_sizes(file, f) for f in self.fields if f.type == _IMAGE
        }
        has_jpeg = any(kind is None for kinds in self.pictures.values() for kind in kinds)
        self.stretches = self._map_allocations(file) if has_jpeg else np.empty((3, 0), np.int64)
        self.identity = self._fingerprint(file)

    def entry(self, field: _BetonField) -> str:
        return f"f{self.fields.index(field)}"

    def _image_sizes(self, file: File, field: _BetonField) -> set[tuple[int, int] | None]:
        """Return an image field's smallest and largest sizes, or {None} if it has a JPEG."""
        kinds: set[tuple[int, int] | None] = set()
        for _, rows in scan_rows(file, self.rows, self.count, self.row):
            pictures = rows[self.entry(field)]
            if (pictures["mode"] != _RAW).any():
                return {None}
            for pick in (np.min, np.max):
                kinds.add((int(pick(pictures["height"])), int(pick(pictures["width"]))))
        return kinds

    def _map_allocations(self, file: File) -> Ints:
        """Return the first pointer, first row and last row of each page's run of allocations.

        The table as a whole is unsorted, but one writer fills a page, so each run is sorted.
        """
        found = [np.empty((3, 0), np.int64)]
        for start, rows in scan_rows(file, self.allocations, self.allocation_count, _ALLOCATION):
            if len(used := np.flatnonzero(rows["size"])):
                pointer = rows["pointer"][used]
                first = np.flatnonzero(np.append(True, np.diff(pointer // self.page_size) != 0))
                last = np.append(first[1:], len(used)) - 1
                found.append(np.stack([pointer[first], start + used[first], start + used[last]]))
        stretches = np.concatenate(found, axis=1)
        if not stretches.size:
            raise _damaged(file.path, "its allocation table is blank")
        return stretches[:, np.argsort(stretches[0])]

    def _fingerprint(self, file: File) -> int:
        first_page = min(-(-self.pages // self.page_size) * self.page_size, file.size)
        digest = xxhash.xxh3_64(seed=file.size)
        for start in (0, max(0, self.pages - _IDENTITY_BYTES), first_page):
            digest.update(file.read(start, min(_IDENTITY_BYTES, file.size - start)).data)
        return digest.intdigest()


class _FileTables:
    """Locates values through the files' own tables, without loading those into memory."""

    def __init__(self, shards: Sequence[Shard], parts: list[_BetonFile]) -> None:
        self.files, self.parts = Files(shards), parts
        self.starts = starts_of([part.count for part in parts])
        self.heaps = np.array([(part.pages, part.allocations) for part in parts]).T

    def column(self, field: _BetonField) -> Column:
        if field.type in (_FLOAT, _INT):
            return ArrayColumn(FieldSpec(field.dtype, ()), partial(self.entries, field))
        if field.type in (_BYTES, _JSON):
            parse = _parse_json if field.type == _JSON else None
            return BlobColumn(field.name, partial(self.blobs, field), parse)
        if field.type != _IMAGE:
            size = math.prod(field.shape) * field.dtype.itemsize
            return ArrayColumn(
                FieldSpec(field.dtype, field.shape), partial(self.arrays, field, size)
            )
        kinds = set().union(*(part.pictures[field.name] for part in self.parts))
        if len(kinds) == 1 and (shape := kinds.pop()):
            locate = partial(self.arrays, field, 3 * math.prod(shape))
            return ArrayColumn(FieldSpec(np.dtype(np.uint8), (*shape, 3), kind="image"), locate)
        return _PictureColumn(self, field)

    def entries(self, field: _BetonField, ids: Ints, keys: Keys | None = None) -> Spans:
        """Find this field's place in the rows of the samples."""
        part = self.parts[0]
        file, row = place(self.starts, ids)
        assert part.row.fields
        entry, offset = part.row.fields[part.entry(field)][:2]
        at = part.rows + row * part.row.itemsize + offset
        return spans_of(self.files, file, at, entry.itemsize)

    def read(self, field: _BetonField, ids: Ints) -> tuple[Ints, NDArray[Any]]:
        spans = self.entries(field, ids)
        return spans.file, read_rows(self.files, spans.file, spans.offset, _ENTRIES[field.type])

    def arrays(self, field: _BetonField, size: int, ids: Ints, keys: Keys) -> Spans:
        file, entries = self.read(field, ids)
        pointer = entries["pointer"] if field.type == _IMAGE else entries
        return self._in_pages(field, ids, spans_of(self.files, file, pointer, size))

    def blobs(self, field: _BetonField, ids: Ints) -> Spans:
        file, entries = self.read(field, ids)
        spans = Spans(self.files, file, entries["pointer"], entries["size"])
        return self._in_pages(field, ids, spans)

    def pictures(self, field: _BetonField, ids: Ints) -> Spans:
        file, entries = self.read(field, ids)
        pointer = entries["pointer"].astype(np.int64)
        raw_size = entries["width"].astype(np.int64) * entries["height"] * 3
        size = np.where(entries["mode"] == _RAW, raw_size, -1)
        jpegs = np.flatnonzero(entries["mode"] == _JPEG)
        for number, where in groups(file[jpegs]):
            these = jpegs[where]
            size[these] = self._allocated(number, ids[these] - self.starts[number], pointer[these])
        return self._in_pages(field, ids, Spans(self.files, file, pointer, size))

    def _allocated(self, number: int, samples: Ints, pointers: Ints) -> Ints:
        """Return the allocation size at each pointer, or -1. Nothing else gives a JPEG's length."""
        part, file = self.parts[number], np.full(len(pointers), number)

        def at(rows: Ints) -> NDArray[Any]:
            offset = part.allocations + rows * _ALLOCATION.itemsize
            return read_rows(self.files, file, offset, _ALLOCATION)

        stretch = np.searchsorted(part.stretches[0], pointers, side="right") - 1
        _, low, high = part.stretches[:, stretch]
        while (low < high).any():
            middle = (low + high + 1) // 2
            passed = (at(middle)["pointer"] > pointers) & (low < high)
            low, high = np.where(passed, low, middle), np.where(passed, middle - 1, high)
        found = at(low)
        agrees = (found["pointer"] == pointers) & (found["sample"] == samples)
        return np.where(agrees, found["size"], -1)

    def _in_pages(self, field: _BetonField, ids: Ints, spans: Spans) -> Spans:
        low, high = self.heaps[:, spans.file]
        outside = (spans.offset < low) | (spans.offset > high) | (spans.size > high - spans.offset)
        if (bad := (spans.size < 0) | (outside & (spans.size > 0))).any():
            number = spans.file[bad.argmax()]
            sample = ids[bad.argmax()] - self.starts[number]
            cause = f"the entry for field {field.name!r} of sample {sample} leads to no value"
            raise _damaged(self.files.shards[number].path, cause)
        # FFCV gives an empty value any pointer, even one before the first page.
        offset = np.where(spans.size > 0, spans.offset, 0)
        return Spans(self.files, spans.file, offset, spans.size.astype(np.int64))


def _parse_json(data: Bytes) -> Any:
    return json.loads(data.tobytes().removesuffix(b"\0"))


@dataclass(frozen=True)
class _PictureColumn(Column):
    """Images of which each is either JPEG bytes or an HWC array of its own size."""

    table: _FileTables
    field: _BetonField
    spec = FieldSpec(kind="image")

    def take(self, ids: Ints, keys: Keys) -> Lazy:
        stored = BlobColumn(self.field.name, partial(self.table.pictures, self.field))
        return _Pictures(stored.take(ids, keys), self.table.read(self.field, ids)[1])


@dataclass(frozen=True)
class _Pictures(Lazy):
    stored: Lazy
    entries: NDArray[Any]

    def __len__(self) -> int:
        return len(self.entries)

    def slice(self, start: int, stop: int) -> Lazy:
        return _Pictures(self.stored.slice(start, stop), self.entries[start:stop])

    def __iter__(self) -> Iterator[Any]:
        return (view.tobytes() if view.ndim == 1 else view.copy() for view in self.borrow())

    def borrow(self) -> Iterator[Any]:
        entries = self.entries.tolist()
        for view, (mode, width, height, _) in zip(self.stored.borrow(), entries, strict=True):
            yield view.reshape(height, width, 3) if mode == _RAW else view

    def stack(self) -> Any:
        return as_list(list(self))

    def prefetch(self) -> bool:
        return self.stored.prefetch()
