"""The columns of a paged dataset: where each value is, how long it is, and where it changes."""

from __future__ import annotations

import contextlib
import math
import struct
from bisect import bisect_right
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import repeat
from typing import Any

import numpy as np

from ..._util.arrays import Bytes, Ints, Keys, place, starts_of
from ..._util.randomness import scramble
from ...core.collate import as_sample
from ...core.columns import ArrayColumn, Arrays, BlobColumn, Blobs
from ...core.dataset import Column
from ...core.field import FieldSpec
from ...core.lazy import Flat, Lazy
from ...core.texts import Texts
from ...errors import DataError, UsageError
from ...storage import Files, Shard, Spans
from ...storage.file import MemoryFile
from .builder import PackedValues
from .classes import Names
from .pages import PagedFiles
from .schema import DTYPES, MAX_AXES, PARSERS, Field, parse_ragged, ragged_shape
from .shard import ABSENT, RESTORE

_SCAN = 1 << 18
_SMALL_FIELD = 64 << 20  # bytes; reading every shape in such a field takes only a moment
_EXAMPLES = 256


@dataclass(frozen=True)
class Locator:
    """Finds the bytes of one field. It has the fields of `Regions`, as arrays by shard."""

    files: PagedFiles
    starts: Ints
    field: Field
    row_bytes: int
    data: Ints
    data_size: Ints
    offsets: Ints
    offsets_size: Ints
    runs: Ints
    runs_size: Ints

    def __call__(self, ids: Ints, keys: Keys | None = None) -> Spans:
        shard, row = place(self.starts, ids)
        if self.row_bytes:
            offset = self.data[shard] + row * self.row_bytes
            return Spans(self.files, shard, offset, np.full(len(ids), self.row_bytes))
        entries = Spans(self.files, shard, self.offsets[shard] + 8 * row, np.full(len(ids), 16))
        bounds = np.empty((len(ids), 2), np.int64)
        self.files.request_pages(entries)
        entries.gather(bounds.view(np.uint8))
        start, stop = (bounds & ~ABSENT).T
        if (wrong := (start > stop) | (stop > self.data_size[shard])).any():
            raise self._impossible(shard[wrong.argmax()], "index")
        size = np.where(bounds[:, 1] < 0, -1, stop - start)
        return Spans(self.files, shard, self.data[shard] + start, size)

    def read(self, sample: int) -> Bytes | None:
        """Read the bytes of one sample's value. None if it is absent or its index is invalid."""
        shard = bisect_right(self.starts.data, sample) - 1
        row, first = sample - self.starts.item(shard), self.data.item(shard)
        if self.row_bytes:
            return self.files.read(shard, first + row * self.row_bytes, self.row_bytes)
        entry = self.files.read(shard, self.offsets.item(shard) + 8 * row, 16)
        start, stop = struct.unpack("<qq", entry.data)
        if not (start := start & ~ABSENT) <= stop <= self.data_size.item(shard):
            return None
        return self.files.read(shard, first + start, stop - start)

    def run_starts(self) -> Iterator[tuple[int, Ints | None]]:
        """Yield each shard's number and the rows at which its runs start, if it recorded them."""
        spans = Spans(self.files, np.arange(len(self.runs)), self.runs, self.runs_size)
        self.files.request(spans)
        for shard, count in enumerate(np.diff(self.starts).tolist()):
            if not self.runs_size[shard]:
                yield shard, None
                continue
            (view,) = spans[shard : shard + 1].views()
            rows = view.view(np.int64)
            if rows[0] or rows[-1] >= count or (rows[1:] <= rows[:-1]).any():
                raise self._impossible(shard, "list of runs")
            yield shard, rows

    def _impossible(self, shard: int, what: str) -> DataError:
        path = self.files.shards[shard].path
        return DataError(f"{path}: the {what} of {self.field.name!r} is impossible. {RESTORE}")


class _FixedSizeColumn(ArrayColumn):
    locate: Locator

    @cached_property
    def _layout(self) -> tuple[np.dtype[Any], tuple[int, ...]]:
        return self.dtype, self.shape

    def value(self, sample: int) -> Any:
        dtype, shape = self._layout
        if not dtype.isnative or (data := self.locate.read(sample)) is None:
            return super().value(sample)
        values = data.view(dtype)
        return as_sample(values.reshape(shape).copy()) if shape else values.item()


class _VariableSizeColumn(BlobColumn):
    locate: Locator

    def value(self, sample: int) -> Any:
        if (data := self.locate.read(sample)) is not None:
            with contextlib.suppress(DataError, ValueError, RecursionError):
                value = self.parse(data) if self.parse else data.tobytes()
                return as_sample(value) if isinstance(value, np.ndarray) else value
        return super().value(sample)  # the slow path names the file and sample in its error

    def take(self, ids: Ints, keys: Keys) -> Blobs:
        is_text = self.locate.field.type == "str"
        return Texts(self, self.locate(ids), _texts) if is_text else super().take(ids, keys)

    def read_as_bytes(self, ids: Ints) -> Flat | None:
        if self.locate.field.type not in ("str", "bytes") or not (ids[1:] > ids[:-1]).all():
            return None
        if (spans := self.locate(ids)).size.min(initial=0) < 0:
            return None
        data = np.concatenate([np.empty(0, np.uint8), *spans.coalesced().views()])
        return Flat(data, starts_of(spans.size), data.dtype)


class _ColumnWithRuns(Column):
    """A column that finds where its value changes without reading every value."""

    def changes(self, count: int) -> Ints:
        locator: Locator = vars(self)["locate"]
        seams = locator.starts[1:-1]
        found = [seams[self._differ(np.stack([seams - 1, seams], axis=1).ravel())[::2]]]
        for shard, rows in locator.run_starts():
            first, stop = locator.starts[shard : shard + 2].tolist()
            if rows is not None:
                found.append(first + rows[1:])
                continue
            for start in range(first, stop - 1, _SCAN):
                ids = np.arange(start, min(start + _SCAN + 1, stop))
                found.append(ids[1:][self._differ(ids)])
        changes = np.concatenate(found)
        changes.sort(kind="stable")
        return changes[: np.searchsorted(changes, count)]

    def _differ(self, ids: Ints) -> Ints:
        """Whether each of these samples but the first differs from the one before it."""
        lazy = self.take(ids, ids.astype(np.uint64))
        lazy.prefetch()
        batch = lazy.stack()
        values = np.array(batch, object) if isinstance(batch, list) else batch.numpy()
        differs: Ints = values[1:] != values[:-1]
        return differs


class _FixedSizeWithRuns(_ColumnWithRuns, _FixedSizeColumn):
    pass


class _VariableSizeWithRuns(_ColumnWithRuns, _VariableSizeColumn):
    pass


class _RaggedParser:
    """Parses ragged arrays, and tells their lengths from their stored sizes where it can."""

    def __init__(self, dtype: str) -> None:
        self._dtype = dtype
        self.examined = False
        self.row: tuple[int, ...] | None = None
        """The shape after the first axis, if lengths are computed from it."""

    def __call__(self, data: Bytes) -> Any:
        value = parse_ragged(self._dtype, data)
        if self.row is not None and np.shape(value)[1:] != self.row:
            length, fits = self.lengths(len(data))
            if fits and np.shape(value)[:1] != (length,):
                raise DataError(
                    f"its shape is {np.shape(value)}, unlike the others, so its length was taken "
                    f"to be {length}. Give all arrays the shape {self.row} after their first axis."
                )
        return value

    def lengths(self, sizes: Any) -> tuple[Any, Any]:
        """Compute lengths from stored sizes, and whether each size is a whole number of rows."""
        assert self.row is not None
        row_bytes = math.prod(self.row) * DTYPES[self._dtype].itemsize
        lengths, rest = divmod(sizes - 8 * (len(self.row) + 2), row_bytes)
        return lengths, (rest == 0) & (lengths >= 0)


class _RaggedColumn(_VariableSizeColumn):
    """A column of ragged arrays. The index stores their sizes in bytes, but not their shapes.

    For a large field, the shape of a row is inferred from a few values, and the parser checks the
    others as they are read.
    """

    parse: _RaggedParser

    def view(self, data: Bytes) -> Any:
        """Parse a value without copying a flat array: a packed row may need only part of it."""
        dtype: Any = self.spec.dtype
        count, rest = divmod(len(data) - 16, dtype.itemsize)
        flat = not rest and count >= 0 and struct.unpack_from("<qq", data.data) == (1, count)
        return data[16:].view(dtype) if flat and dtype.kind in "iuf" else self.parse(data)

    def _flat(self, spans: Spans) -> Flat | None:
        dtype: Any = self.spec.dtype
        counts, rest = np.divmod(spans.size - 16, dtype.itemsize)
        if dtype.kind not in "iuf" or not len(spans) or rest.any() or counts.min() < 0:
            return None
        stored = [view.data for view in spans.views()]
        shapes = np.frombuffer(b"".join([data[:16] for data in stored]), "<i8")
        if (shapes[::2] != 1).any() or (shapes[1::2] != counts).any():
            return None
        return Flat([data[16:] for data in stored], starts_of(counts), dtype).detached()

    def lengths(self, ids: Ints) -> Ints:
        if not self.parse.examined:
            self.parse.row, self.parse.examined = self._row_shape(), True
        lengths = np.zeros(len(ids), np.int64)
        for start in range(0, len(ids), _SCAN):
            spans, out = self.locate(ids[start : start + _SCAN]), lengths[start : start + _SCAN]
            unknown = spans.size > 0
            if self.parse.row is not None:
                computed, fits = self.parse.lengths(spans.size)
                np.copyto(out, computed, where=fits)
                unknown &= ~fits
            out[unknown] = self._first_axes(spans[np.flatnonzero(unknown)])
        return lengths

    def _row_shape(self) -> tuple[int, ...] | None:
        if self.locate.data_size.sum() <= _SMALL_FIELD:
            return None
        ids = np.unique(scramble(np.arange(_EXAMPLES), 0) % np.uint64(self.locate.starts[-1]))
        spans = self.locate(ids.astype(np.int64))
        spans = spans[np.flatnonzero(spans.size > 0)]
        heads = replace(spans, size=np.minimum(spans.size, 8 * (MAX_AXES + 1)))
        heads.prefetch()
        try:
            shapes = [ragged_shape(head) for head in heads.views()]
        except ValueError:  # reading the value will name its file
            return None
        rows = {shape[1:] for shape in shapes if all(shape)}
        return rows.pop() if len(rows) == 1 and all(shapes) else None

    def _first_axes(self, spans: Spans) -> Ints:
        heads = np.empty((len(spans), 2), np.int64)
        replace(spans, size=np.full(len(spans), 16)).gather(heads.view(np.uint8))
        if not heads[:, 0].all():
            raise UsageError(f"field {self.name!r} holds single numbers, which have no length")
        return heads[:, 1]


def _texts(stored: Iterator[memoryview], count: int) -> list[str]:
    return list(map(str, stored, repeat("utf-8")))


def spec_of(field: Field, classes: Names | None) -> FieldSpec:
    spec = FieldSpec(DTYPES.get(field.dtype), ragged=True, kind=field.kind, classes=classes)
    return replace(spec, shape=field.shape, ragged=False) if field.type == "fixed" else spec


def values_in_memory(field: Field, packed: PackedValues, count: int, spec: FieldSpec) -> Lazy:
    """Make a `Lazy` of `count` encoded values that are in memory, not in a shard."""
    file = MemoryFile("memory", packed.data)
    sizes = np.full(count, field.row_bytes) if packed.sizes is None else packed.sizes
    files, offsets = Files([Shard(file.path, file.size)], lambda _: file), starts_of(sizes.clip(0))
    spans = Spans(files, np.zeros(count, np.int64), offsets[:-1], sizes)
    if field.type == "fixed":
        return Arrays(spans, count, DTYPES[field.dtype], field.shape)
    parse = _RaggedParser(field.dtype) if field.type == "ragged" else PARSERS[field.type]
    return Blobs(BlobColumn(field.name, spans.__getitem__, parse, spec), spans)


def column_of(locator: Locator, classes: Names | None) -> Column:
    field, spec = locator.field, spec_of(locator.field, classes)
    if field.type == "fixed":
        arrays = _FixedSizeWithRuns if field.has_runs else _FixedSizeColumn
        return arrays(spec, locator, in_order=True)
    if field.type == "ragged":
        return _RaggedColumn(field.name, locator, _RaggedParser(field.dtype), spec)
    blobs = _VariableSizeWithRuns if field.has_runs else _VariableSizeColumn
    return blobs(field.name, locator, PARSERS[field.type], spec)
