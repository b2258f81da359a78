"""Reads Parquet footers, and a row group's columns a few megabytes at a time."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Container, Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from ...core.field import FieldSpec
from ...storage import File, Spans
from .footer import group_metadata, group_offsets, parse_footer, read_footer
from .groups import RANGE, TableFiles, TableFooter, as_stream, fixed_size_columns, value_bytes
from .pages import LONG_VALUE, dictionary_size, value_ranges
from .schema import as_arrow, has_nulls, is_bytes

_PIECE_BYTES = 4 << 20
_VARYING_ROWS = 1 << 13
_WIDE = 32  # with this many columns, the last opened group is kept for reuse
_REPEATED_BYTES = 16 << 20  # most bytes of a piece if every value is its dictionary's longest
_RANGE_BYTES = 1024  # smaller values are faster to copy than to locate


class _OpenGroup:
    """A reader for one row group, and the numbers of each column's leaves."""

    def __init__(self, file: File, metadata: pq.FileMetaData, group: int) -> None:
        self.file, self.parquet, self.group = file, _open(file, metadata), group
        self.metadata = metadata.row_group(group)
        # By path, since names may hold dots.
        self.leaves: dict[str, dict[tuple[str, ...], int]] = defaultdict(dict)
        for number, (name, *path) in enumerate(self.parquet.reader.column_paths):
            self.leaves[name][tuple(path)] = number


class ParquetFiles(TableFiles):
    name = "parquet"

    @staticmethod
    def read_footer(file: File, fields: Sequence[str] | None) -> TableFooter:
        stored = read_footer(file, once=True)  # other ranks will read most files
        metadata = parse_footer(stored)
        groups = [metadata.row_group(n) for n in range(metadata.num_row_groups)]
        counts = [group.num_rows for group in groups]
        if metadata.num_rows not in (sum(counts), 0):  # some writers leave the total at 0
            raise ValueError(
                f"its footer counts {metadata.num_rows:,} rows, but its row groups have "
                f"{sum(counts):,}, so it is damaged"
            )
        parquet = _open(file, metadata)
        schema = parquet.schema_arrow
        nulls = _with_nulls(parquet, groups, set(fixed_size_columns(schema, fields)))
        offsets = group_offsets(file, stored, metadata)
        return TableFooter(schema.serialize().to_pybytes(), counts, nulls, offsets)

    def read(
        self, shard: int, group: int, bundles: Sequence[Mapping[str, FieldSpec]]
    ) -> Iterator[Iterator[list[pa.Array]]]:
        file = self[shard]
        file.check()
        # Opening takes time for each column of the file, so the columns of a group share that.
        opened = self._idle.pop((file, group), None) or _OpenGroup(
            file, *group_metadata(file, self.footers[shard].offsets, group)
        )
        try:
            yield from self._read(shard, opened, bundles)
        finally:
            if len(opened.leaves) >= _WIDE:
                self._idle = {(file, group): opened}

    @cached_property
    def _idle(self) -> dict[tuple[File, int], _OpenGroup]:
        """The last opened row group, kept for reuse while no thread uses it."""
        return {}

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in super().__getstate__().items() if name != "_idle"}

    def _read(
        self, shard: int, opened: _OpenGroup, bundles: Sequence[Mapping[str, FieldSpec]]
    ) -> Iterator[Iterator[list[pa.Array]]]:
        file, parquet, group, leaves = opened.file, opened.parquet, opened.group, opened.leaves
        row_group = opened.metadata
        wanted_leaves = [n for specs in bundles for name in specs for n in leaves[name].values()]
        _check_chunks(parquet, group, wanted_leaves)
        chunks = {n: row_group.column(n) for n in wanted_leaves}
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
            if spec.shape is None:  # a variable-size column has its own bundle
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
            # Category columns are variable-size text until they are converted.
            varying = [
                n for n in numbers if spec.shape is None or chunks[n].physical_type == "BYTE_ARRAY"
            ]
            if varying:
                repeated = sum(_repeated_bytes(opened, n) for n in varying)
                most = _REPEATED_BYTES * row_group.num_rows // max(repeated, 1)
                rows = min(rows, _VARYING_ROWS, most)
            batches = parquet.reader.iter_batches(max(rows, 1), [group], numbers, use_threads=False)
            yield ([batch.column(name) for name in specs] for batch in batches)


def _with_nulls(parquet: pq.ParquetFile, groups: Sequence[Any], names: Container[str]) -> list[str]:
    """Find the columns among `names` that hold a null. Those without statistics are read."""

    def has_null(leaf: int, group: int) -> bool:
        chunk = groups[group].column(leaf)
        if chunk.physical_type != types[leaf]:  # pyarrow would abort on its statistics
            raise ValueError(f"its footer gives column {chunk.path_in_schema!r} two types")
        stated = chunk.statistics
        if stated is not None and stated.has_null_count:
            return bool(stated.null_count)
        batches = parquet.reader.iter_batches(_VARYING_ROWS, [group], [leaf], use_threads=False)
        return any(has_nulls(batch.column(0)) for batch in batches)

    paths = {
        leaf: path
        for leaf, path in enumerate(parquet.reader.column_paths)
        if path[0] in names and parquet.schema.column(leaf).max_definition_level
    }
    types = {leaf: parquet.schema.column(leaf).physical_type for leaf in paths}
    filled = [number for number, group in enumerate(groups) if group.num_rows]
    for number in filled if paths else ():
        _check_chunks(parquet, number, list(paths))
    return [path[0] for leaf, path in paths.items() if any(has_null(leaf, n) for n in filled)]


def _check_chunks(parquet: pq.ParquetFile, group: int, leaves: list[int]) -> None:
    """Raise if these chunks have damaged metadata, on which `column()` would abort the process."""
    next(parquet.reader.iter_batches(0, [group], leaves, use_threads=False), None)  # reads no page


def _repeated_bytes(opened: _OpenGroup, leaf: int) -> int:
    """Bound the bytes that repeated dictionary values add to a column's stated size."""
    file, group, chunk = opened.file, opened.group, opened.metadata.column(leaf)
    if chunk.physical_type != "BYTE_ARRAY" or not chunk.has_dictionary_page:
        return 8 * int(chunk.num_values)
    count, size = dictionary_size(file, _extent(chunk)[0])
    if (most := (chunk.num_values - count) * size) <= _REPEATED_BYTES:
        return int(most)
    reader = _open(file, opened.parquet.metadata, read_dictionary=[chunk.path_in_schema]).reader
    array = next(reader.iter_batches(1, [group], [leaf], use_threads=False)).column(0)
    while pa.types.is_nested(array.type):
        array = array.field(0) if pa.types.is_struct(array.type) else array.values
    if not (pa.types.is_dictionary(array.type) and len(array := array.dictionary)):
        return int(chunk.num_values) * size // max(count, 1)
    wide = pa.types.is_large_string(array.type) or pa.types.is_large_binary(array.type)
    offsets = np.frombuffer(array.buffers()[1], "i8" if wide else "i4", len(array) + 1)
    return int(chunk.num_values) * int(np.diff(offsets).max())


def _open(file: File, metadata: pq.FileMetaData, **options: Any) -> pq.ParquetFile:
    return pq.ParquetFile(
        as_stream(file),
        metadata=metadata,
        buffer_size=0 if file.address else 1 << 20,
        pre_buffer=False,
        page_checksum_verification=True,
        **options,
    )


def _extent(chunk: Any) -> tuple[int, int]:
    """Return a column chunk's offset and size. Some writers put an absent dictionary at 0."""
    first = chunk.data_page_offset
    return min(chunk.dictionary_page_offset or first, first), chunk.total_compressed_size


def _ranges(file: File, chunk: Any, optional: bool) -> pa.Array | None:
    if chunk.compression != "UNCOMPRESSED":
        return None
    if not (ranges := value_ranges(file, *_extent(chunk), optional)):
        return None
    parts = list(map(as_arrow, np.array(ranges, np.int64).T.copy()))
    return pa.StructArray.from_arrays(parts, fields=list(RANGE))
