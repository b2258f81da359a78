"""Arrow IPC files and streams. Their groups of rows are record batches."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np
import pyarrow as pa

from ..._util.arrays import Ints, distinct, groups, place, starts_of
from ...core.field import FieldSpec
from ...storage import File
from ...storage.cache.maps import Maps
from .groups import Group, TableFiles, TableFooter, as_data_error, as_stream, fixed_size_columns
from .messages import dictionary_messages, read_batch
from .schema import has_nulls, is_list, storage_type

_MAGIC = b"ARROW1"
_END = b"\0\0\0\0"
_AS_BYTES = {"string": pa.binary(), "large_string": pa.large_binary()}


class ArrowFiles(TableFiles):
    name = "arrow"

    @staticmethod
    def read_footer(file: File, fields: Sequence[str] | None) -> TableFooter:
        stream, is_stream = as_stream(file), _is_stream(file)
        if is_stream:
            batches = reader = pa.ipc.open_stream(stream)
        else:
            reader = pa.ipc.open_file(stream)
            batches = map(reader.get_batch, range(reader.num_record_batches))
        counts, offsets, plain = [], [stream.tell()], file.address is not None
        nulls = dict.fromkeys(fixed_size_columns(reader.schema, fields), False)
        for batch in batches:
            counts.append(batch.num_rows)
            offsets.append(stream.tell())
            plain = plain and all(_lies_in(file, column) for column in batch.columns)
            nulls = {name: seen or _has_nulls(batch, name) for name, seen in nulls.items()}
        schema = reader.schema.serialize().to_pybytes()
        footer = TableFooter(schema, counts, list(filter(nulls.get, nulls)), [], plain)
        if not is_stream:
            return footer
        # A stream that was truncated between two batches would otherwise look complete.
        if not (offsets[-1] < stream.tell() == file.size and _ends(file)):
            raise ValueError("it does not end with an end-of-stream marker, so it may be cut short")
        dictionaries = dictionary_messages(file) if reader.stats.num_dictionary_batches else []
        return replace(footer, offsets=offsets, dictionaries=dictionaries)

    def batch(self, shard: int, group: int) -> pa.RecordBatch:
        file, footer = self[shard], self.footers[shard]
        if footer.offsets:
            return read_batch(file, footer, group)
        return pa.ipc.open_file(as_stream(file)).get_batch(group)

    def read(
        self, shard: int, group: int, bundles: Sequence[Mapping[str, FieldSpec]]
    ) -> Iterator[Iterator[list[pa.Array]]]:
        self[shard].check()
        batch = self.batch(shard, group)
        return (iter([[_checked(batch, name) for name in specs]]) for specs in bundles)


def _is_stream(file: File) -> bool:
    return file.read(0, min(len(_MAGIC), file.size)).tobytes() != _MAGIC


def _ends(file: File) -> bool:
    return file.read(file.size - len(_END), len(_END)).tobytes() == _END


def _lies_in(file: File, array: pa.Array) -> bool:
    start = file.address or 0
    return all(0 <= b.address - start < file.size for b in array.buffers() if b and b.size)


def _has_nulls(batch: pa.RecordBatch, name: str) -> bool:
    column = batch.column(name)
    return has_nulls(_checked(batch, name) if is_list(storage_type(column.type)) else column)


def _checked(batch: pa.RecordBatch, name: str) -> pa.Array:
    """Validate a column's offsets, which pyarrow trusts. Text is checked when it is read."""
    array = batch.column(name)
    array.validate()
    as_bytes = _AS_BYTES.get(str(array.type))
    (array.view(as_bytes) if as_bytes else array).validate(full=True)
    if len(array) != batch.num_rows:
        raise ValueError(f"{name!r} has {len(array)} values in a batch of {batch.num_rows} rows")
    return array


class MappedBatches:
    """Record batches that are read in place."""

    cache_bytes = math.inf

    def __init__(self, files: ArrowFiles, specs: Mapping[str, FieldSpec]) -> None:
        self._files, self._names = files, list(specs)
        self._maps: Maps[Group] = Maps()
        self._firsts = starts_of([len(footer.counts) for footer in files.footers])
        self.starts = starts_of([count for footer in files.footers for count in footer.counts])

    def open(self, numbers: Sequence[int]) -> list[Group]:
        shards, batches = place(self._firsts, np.array(numbers, np.int64))
        for shard in distinct(shards):
            self._files[shard].check()
        return list(map(self._open, shards.tolist(), batches.tolist()))

    def _open(self, shard: int, group: int) -> Group:
        file = self._files[shard]
        if (found := self._maps.get(key := (file.stamp, group))) is None:
            with as_data_error(file.path, f"is damaged in its record batch {group}"):
                batch = self._files.batch(shard, group)
                columns = {name: pa.chunked_array([_checked(batch, name)]) for name in self._names}
            # If the file could not be mapped, the columns are copies.
            data = file.read(0, file.size) if file.address else b""
            copied = 0 if file.address else batch.nbytes
            found = self._maps.put(key, Group(file.path, data, columns), copied, None)
        return found

    def source(self, number: int) -> File:
        return self._files[int(np.searchsorted(self._firsts, number, "right")) - 1]

    def read_ahead(self, ids: Ints) -> bool:
        """Prefetch the part of each buffer in which these samples' rows are likely to be."""
        group, row = place(self.starts, ids)
        cached = True
        for number, where in groups(group):
            file, count = self.source(number), self.starts[number + 1] - self.starts[number]
            if file.address is None:
                continue
            low, high = row[where].min() / count, (row[where].max() + 1) / count
            columns = self.open([number])[0].columns.values()
            buffers = [b for column in columns for b in column.chunk(0).buffers() if b and b.size]
            starts = np.array([b.address - file.address + int(b.size * low) for b in buffers])
            if buffers and not file.is_cached(int(starts[-1])):
                file.prefetch(starts, np.array([int(b.size * (high - low)) + 1 for b in buffers]))
                cached = False
        return cached
