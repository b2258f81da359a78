"""Parquet files: their footers, and a row group's columns a few megabytes at a time."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from ...core.field import FieldSpec
from ...storage import File, Spans
from .columns import RANGE
from .groups import Footer, TableFiles, as_stream, value_bytes
from .pages import LONG_VALUE, value_ranges
from .schema import is_bytes

_MAGIC = b"PAR1"
_TAIL_BYTES = 16 << 10  # most footers come with the first request
_PIECE_BYTES = 4 << 20
_VARYING_ROWS = 1 << 13  # a dictionary hides how large the values are
_RANGE_BYTES = 1024  # smaller values are quicker to copy than to find


class ParquetFiles(TableFiles):
    name = "parquet"

    @staticmethod
    def read_footer(file: File) -> Footer:
        metadata = _metadata(file, once=True)  # most files are other ranks' to read
        counts = [metadata.row_group(n).num_rows for n in range(metadata.num_row_groups)]
        schema = _open(file, metadata).schema_arrow
        return Footer(schema.serialize().to_pybytes(), counts, [], False)

    def read(
        self, shard: int, group: int, bundles: Sequence[Mapping[str, FieldSpec]]
    ) -> Iterator[Iterator[list[pa.Array]]]:
        file = self[shard]
        file.check()
        parquet = _open(file, _recent_metadata(file))
        row_group = parquet.metadata.row_group(group)
        # By path, since names may hold dots.
        leaves: dict[str, dict[tuple[str, ...], int]] = {n: {} for specs in bundles for n in specs}
        for number, path in enumerate(parquet.reader.column_paths):
            if path[0] in leaves:
                leaves[path[0]][tuple(path[1:])] = number
        chunks = {n: row_group.column(n) for found in leaves.values() for n in found.values()}
        extents = np.array([_extent(chunk) for chunk in chunks.values()], np.int64).reshape(-1, 2)
        if (extents < 0).any() or (extents.sum(axis=1) > file.size).any():
            raise ValueError("a column lies outside the file")
        long = np.flatnonzero(extents[:, 1] >= LONG_VALUE * row_group.num_rows).tolist()
        listed = list(chunks.values())
        wanted = np.delete(extents, [n for n in long if listed[n].compression == "UNCOMPRESSED"], 0)
        self.prefetch(Spans(self, np.full(len(wanted), shard), *wanted.T))
        for specs in bundles:
            numbers = [number for name in specs for number in leaves[name].values()]
            rows = _PIECE_BYTES // max(1, sum(map(value_bytes, specs.values())))
            name, spec = next(iter(specs.items()))
            if spec.shape is None:  # such a column stands alone
                size = sum(chunks[n].total_uncompressed_size for n in numbers) // row_group.num_rows
                rows = min(_VARYING_ROWS, _PIECE_BYTES // max(size, 1))
                if size >= _RANGE_BYTES and (
                    spec.kind or is_bytes(parquet.schema_arrow.field(name).type)
                ):
                    leaf = leaves[name][("bytes",) if spec.kind else ()]
                    optional = parquet.schema.column(leaf).max_definition_level > 0
                    if (ranges := _ranges(file, chunks[leaf], optional)) is not None:
                        yield iter([[ranges]])
                        continue
            batches = parquet.reader.iter_batches(max(rows, 1), [group], numbers, use_threads=False)
            yield ([batch.column(name) for name in specs] for batch in batches)


def _metadata(file: File, once: bool = False) -> pq.FileMetaData:
    read = file.read_once if once else file.read
    tail = read(max(0, file.size - _TAIL_BYTES), min(file.size, _TAIL_BYTES)).tobytes()
    if tail.endswith(b"PARE"):
        raise ValueError("it is encrypted")
    size = int.from_bytes(tail[-8:-4], "little") + 8
    if not tail.endswith(_MAGIC) or size + len(_MAGIC) > file.size:
        raise ValueError("it does not end with a footer, so it is cut short or still being written")
    footer = tail[-size:] if size <= len(tail) else read(file.size - size, size).tobytes()
    return pq.read_metadata(pa.BufferReader(_MAGIC + footer))


_recent_metadata = functools.lru_cache(4)(_metadata)


def _open(file: File, metadata: pq.FileMetaData) -> pq.ParquetFile:
    return pq.ParquetFile(
        as_stream(file),
        metadata=metadata,
        buffer_size=0 if file.address else 1 << 20,
        pre_buffer=False,
        page_checksum_verification=True,
    )


def _extent(chunk: Any) -> tuple[int, int]:
    """The offset and size of a column chunk. Some writers put an absent dictionary at 0."""
    first = chunk.data_page_offset
    return min(chunk.dictionary_page_offset or first, first), chunk.total_compressed_size


def _ranges(file: File, chunk: Any, optional: bool) -> pa.Array | None:
    if chunk.compression != "UNCOMPRESSED":
        return None
    if not (ranges := value_ranges(file, *_extent(chunk), optional)):
        return None
    # `pa.array` would import pandas, which costs each worker half a second.
    buffers = map(pa.py_buffer, np.array(ranges, np.int64).T.copy())
    parts = [pa.Array.from_buffers(pa.int64(), len(ranges), [None, each]) for each in buffers]
    return pa.StructArray.from_arrays(parts, fields=list(RANGE))
