"""Groups of rows as Arrow arrays on mapped memory: in a file, or unpacked in the cache."""

from __future__ import annotations

import contextlib
import math
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, BinaryIO, Protocol

import numpy as np
import pyarrow as pa

from ..._util.arrays import Bytes, Ints, starts_of
from ..._util.lookahead import ahead
from ...core.chunked import Chunks
from ...core.field import FieldSpec
from ...errors import DataError
from ...storage import File, Files, Shard
from ...storage.cache import key_of
from ...storage.file import FileStream, MemoryFile
from ...storage.shard import open_file, settings_of
from .schema import as_numbers, is_time, specs_of
from .unify import as_type

ERRORS = (pa.ArrowException, OSError, ValueError, OverflowError)
"""What pyarrow raises for bad data."""
Opener = Callable[[Shard], File]
Piece = tuple[int, int, list[pa.Array]]
"""The index of a bundle of columns, a first row, and each column's values from that row on."""
RANGE = pa.struct([("offset in file", pa.int64()), ("size", pa.int64())])
"""The type that locates a value in the Parquet file, for bytes that are not copied to the cache."""
_LARGE_BYTES = 8 << 20


@dataclass(frozen=True)
class TableFooter:
    """The metadata of a table file, which is read before its rows."""

    schema: bytes
    counts: list[int]
    """The number of rows in each group."""
    nulls: list[str]
    """The columns of numbers, or of arrays of one shape, that hold a null."""
    offsets: list[int]
    """Where each group starts in an Arrow stream, or its description in a Parquet footer."""
    plain: bool = False
    """Whether the values are stored in the file as they are in memory."""
    dictionaries: Sequence[Sequence[Sequence[int]]] = ()
    """For each dictionary of an Arrow stream, its messages: start, stop, and count of deltas."""


class TableFiles(Files, ABC):
    """The Parquet, Arrow or CSV files of one dataset."""

    name: str
    variant = ""
    """Options that change the result of `cast`. They are part of the cache keys."""

    def __init__(
        self, shards: Sequence[Shard], footers: Sequence[TableFooter], opener: Opener = open_file
    ) -> None:
        super().__init__(shards, opener)
        self.footers = footers
        self.casts: Mapping[str, pa.DataType] = {}
        """The common type of each column that some file lacks or stores in another type."""
        self.conversions: Mapping[str, Callable[[pa.Array], pa.Array]] = {}
        """Each column's conversion, from the reader's options. Cache keys include its `repr`."""

    def cast(self, array: pa.Array, type: pa.DataType) -> pa.Array:
        return as_type(array, type)

    @staticmethod
    @abstractmethod
    def read_footer(file: File, fields: Sequence[str] | None) -> TableFooter:
        """Describe a file, looking for nulls only in `fields`."""

    @abstractmethod
    def read(
        self, shard: int, group: int, bundles: Sequence[Mapping[str, FieldSpec]]
    ) -> Iterator[Iterator[list[pa.Array]]]:
        """Yield, for each bundle of a group's columns, an iterator over its pieces of rows."""


class Group(MemoryFile):
    """Some columns of a group of rows, each in pieces, with the memory that holds them."""

    def __init__(self, path: str, data: Bytes | bytes, columns: dict[str, pa.ChunkedArray]) -> None:
        super().__init__(path, data)
        self.columns = columns
        self.starts = starts_of(list(map(len, next(iter(columns.values())).chunks)))
        """The first row of each piece, followed by the number of rows."""
        self.addresses: Ints | None = None
        """The memory address of each piece, once a column has looked it up."""
        self.buffers: list[Any] = []

    def numbers(self, specs: Mapping[str, FieldSpec]) -> Ints:
        """Return each column's memory address in each piece, or 0 if the piece holds a null."""
        pairs = ((self.columns[name].chunks, spec) for name, spec in specs.items())
        return np.array([[self._address(p, spec) for p in pieces] for pieces, spec in pairs])

    def _address(self, piece: pa.Array, spec: FieldSpec) -> int:
        dtype = spec.dtype
        if dtype is not None and not (spec.shape or piece.null_count or dtype.kind == "b"):
            address = int(piece.buffers()[1].address + piece.offset * dtype.itemsize)
            if not address % dtype.itemsize:
                return address
        if (array := as_numbers(piece, spec.shape or ())) is None:
            return 0
        self.buffers.append(array)  # it may be a copy, which must live as long as its address
        return int(array.ctypes.data)


class Groups(Protocol):
    """The groups of all files, numbered in order."""

    starts: Ints
    cache_bytes: float

    def open(self, numbers: Sequence[int]) -> list[Group]: ...

    def source(self, number: int) -> File:
        """Return the file that holds a group."""

    def read_ahead(self, ids: Ints) -> bool:
        """Start to load the groups of these samples. True if they were available."""


class Unpacking(Chunks):
    """Columns that each machine unpacks into its cache, one row group at a time."""

    def __init__(self, layout: str, files: TableFiles, specs: Mapping[str, FieldSpec]) -> None:
        what = f"field {next(iter(specs))!r}" if len(specs) == 1 else "its columns of numbers"
        self._casts = {name: files.casts[name] for name in specs if name in files.casts}
        self._conversions = {n: files.conversions[n] for n in specs if n in files.conversions}
        kinds, changes = (spec.kind for spec in specs.values()), [self._casts, self._conversions]
        key = key_of(layout, pa.__version__, *specs, *kinds, str(changes), files.variant)
        super().__init__(what, key, files.shards, [footer.counts for footer in files.footers])
        self.originals, self._files, self.specs = files, files, specs
        self._file_rows = np.diff(self.starts[self._firsts]).tolist()
        self.cache_bytes: float = settings_of(files.shards[0]).cache().room

    def source(self, number: int) -> File:
        return self.place(number)[0]

    def read_ahead(self, ids: Ints) -> bool:
        return self.unpack_ahead(ids)

    def pieces(self, number: int, bundles: Sequence[Sequence[str]]) -> Iterator[Piece]:
        """Read one bundle of columns after another. A thread decodes large groups ahead."""
        file, group, rows = self.place(number)
        shard = int(self._firsts.searchsorted(number, "right")) - 1
        pieces = self._pieces(shard, group, bundles)
        if file.size * len(rows) < _LARGE_BYTES * self._file_rows[shard]:
            yield from pieces
            return
        try:
            yield from ahead(pieces, 2)
        finally:
            pa.default_memory_pool().release_unused()

    def _pieces(self, shard: int, group: int, bundles: Sequence[Sequence[str]]) -> Iterator[Piece]:
        rows = self._files.footers[shard].counts[group]
        try:
            for bundle, pieces in enumerate(self._read(shard, group, bundles)):
                count = 0
                for arrays in pieces:
                    first, count = count, count + len(arrays[0])
                    if count > rows or len(set(map(len, arrays))) > 1:
                        raise ValueError("its columns differ from it in their counts of values")
                    yield bundle, first, arrays
                if count < rows:
                    raise ValueError(f"it has {count} values")
        except (pa.ArrowException, OverflowError) as error:
            raise ValueError(error) from error

    def _read(
        self, shard: int, group: int, bundles: Sequence[Sequence[str]]
    ) -> Iterator[Iterator[list[pa.Array]]]:
        """Read bundles in the columns' common types, with nulls for columns that the file lacks."""
        footer = self._files.footers[shard]
        stored = set(parse_schema(footer.schema).names if self._casts else self.specs)
        specs = [{name: self.specs[name] for name in names if name in stored} for names in bundles]
        found = self._files.read(shard, group, list(filter(None, specs)))
        for names, own in zip(bundles, specs, strict=True):
            if own:
                yield (self._cast(names, dict(zip(own, p, strict=True))) for p in next(found))
            else:
                yield iter([self._cast(names, {names[0]: pa.nulls(footer.counts[group])})])

    def _cast(self, names: Sequence[str], arrays: dict[str, pa.Array]) -> list[pa.Array]:
        count = len(next(iter(arrays.values())))
        for name in self._casts.keys() & names:
            if (array := arrays.get(name, pa.nulls(count))).type != RANGE:
                arrays[name] = self._files.cast(array, self._casts[name])
        for name in self._conversions.keys() & names:
            if arrays[name].type != RANGE:
                arrays[name] = self._conversions[name](arrays[name])
        return [arrays[name] for name in names]


class Unpacked(Unpacking):
    """One unpacked column. Each cache entry is an IPC stream."""

    def __init__(self, files: TableFiles, specs: Mapping[str, FieldSpec]) -> None:
        (self._name,) = specs
        super().__init__("arrow group 2", files, specs)

    def unpack(self, number: int, out: BinaryIO) -> None:
        writer = None
        for _, _, arrays in self.pieces(number, [[self._name]]):
            batch = pa.record_batch(arrays, [self._name])
            writer = writer or pa.ipc.new_stream(out, batch.schema)
            writer.write_batch(batch)
        assert writer is not None  # no sample is in an empty group
        writer.close()

    def as_file(self, path: str, data: Bytes) -> Group:
        table = pa.ipc.open_stream(pa.py_buffer(data)).read_all()
        return Group(path, data, {self._name: table.column(0)})


class InMemory:
    """The `Groups` of an in-memory table, one for each record batch."""

    cache_bytes = math.inf

    def __init__(self, batches: Sequence[pa.RecordBatch], specs: Mapping[str, FieldSpec]) -> None:
        self._batches, self._specs = batches, specs
        self.starts = starts_of([batch.num_rows for batch in batches])
        self._groups = [
            Group("the table", b"", {name: pa.chunked_array([batch[name]]) for name in specs})
            for batch in batches
        ]

    def __reduce__(self) -> tuple[Any, ...]:
        return InMemory, (self._batches, self._specs)  # drop per-process addresses

    def open(self, numbers: Sequence[int]) -> list[Group]:
        return [self._groups[number] for number in numbers]

    def source(self, number: int) -> File:
        return self._groups[number]

    def read_ahead(self, ids: Ints) -> bool:
        return True


def parse_schema(stored: bytes) -> pa.Schema:
    return pa.ipc.read_schema(pa.py_buffer(stored))


def fixed_size_columns(schema: pa.Schema, fields: Sequence[str] | None) -> list[str]:
    """List the columns among `fields` that batch as one tensor, unless they have nulls."""
    chosen = pa.schema([f for f in schema if fields is None or f.name in fields], schema.metadata)
    specs, counts = specs_of(chosen), Counter(chosen.names)
    fixed = (f.name for f in chosen if specs[f.name].shape is not None or is_time(f.type))
    return [name for name in fixed if counts[name] == 1]


def value_bytes(spec: FieldSpec) -> int:
    """Return the bytes of one fixed-size value, or 0 if values vary in size."""
    return 0 if spec.shape is None else np.dtype(spec.dtype).itemsize * math.prod(spec.shape)


@contextlib.contextmanager
def as_data_error(path: str, problem: str) -> Iterator[None]:
    try:
        yield
    except ERRORS as error:
        raise DataError(f"{path} {problem}: {error}") from error


def as_stream(file: File) -> pa.NativeFile:
    """Wrap a file for pyarrow. Only the bytes that pyarrow asks for are fetched."""
    if file.address is not None:
        return pa.BufferReader(pa.py_buffer(file.read(0, file.size)))
    return pa.PythonFile(FileStream(file), "r")
