"""Groups of rows as Arrow arrays on mapped memory: in a file, or unpacked in the cache."""

from __future__ import annotations

import contextlib
import io
import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, BinaryIO, Protocol

import numpy as np
import pyarrow as pa

from ..._util.arrays import Bytes, Ints, starts_of
from ...core.chunked import Chunks
from ...core.field import FieldSpec
from ...errors import DataError
from ...storage import File, Files, Shard
from ...storage.cache import key_of
from ...storage.file import MemoryFile
from .schema import as_numbers

ERRORS = (pa.ArrowException, OSError, ValueError, OverflowError)
"""What pyarrow raises for bad data."""
_LAYOUT = "arrow group 1"


@dataclass(frozen=True)
class Footer:
    """What is known of a file before its rows are read."""

    schema: bytes
    counts: list[int]
    """The rows of each group."""
    offsets: list[int]
    """Where each group starts in an Arrow stream."""
    plain: bool
    """Whether the values lie in the file as they do in memory."""


class TableFiles(Files, ABC):
    """The files of one dataset, in one of the two formats."""

    name: str

    def __init__(self, shards: Sequence[Shard], footers: Sequence[Footer]) -> None:
        super().__init__(shards)
        self.footers = footers

    @staticmethod
    @abstractmethod
    def read_footer(file: File) -> Footer: ...

    @abstractmethod
    def columns(
        self, shard: int, group: int, specs: Mapping[str, FieldSpec]
    ) -> Iterator[Iterator[pa.Array]]:
        """Each of these columns of a group, in pieces. Columns of numbers are cut alike."""


class Group(MemoryFile):
    """Some columns of a group of rows, each in pieces, with the memory that they lie in."""

    def __init__(self, path: str, data: Bytes, columns: dict[str, pa.ChunkedArray]) -> None:
        super().__init__(path, data)
        self.columns = columns
        self.addresses: tuple[Ints, Ints] | None = None
        self._arrays: list[Any] = []

    def numbers(self, specs: Mapping[str, FieldSpec]) -> tuple[Ints, Ints]:
        """The first row of each piece, and each column's address in it: 0 if it holds a null."""
        arrays = [
            [as_numbers(piece, spec.shape or ()) for piece in self.columns[name].chunks]
            for name, spec in specs.items()
        ]
        self._arrays.append(arrays)  # some are copies, which must live as long as their addresses
        addresses = [[0 if a is None else a.ctypes.data for a in pieces] for pieces in arrays]
        lengths = [len(piece) for piece in self.columns[next(iter(specs))].chunks]
        return starts_of(lengths)[:-1], np.array(addresses)


class Groups(Protocol):
    """The groups of all files, numbered in order."""

    starts: Ints
    cache_bytes: float

    def open(self, numbers: Sequence[int]) -> list[Group]: ...

    def source(self, number: int) -> File:
        """The file that a group is from."""

    def read_ahead(self, ids: Ints) -> bool:
        """Start to load the groups of these samples. True if they were at hand."""


class Unpacked(Chunks):
    """Groups that a machine unpacks once. An entry holds an IPC stream for each column."""

    def __init__(self, files: TableFiles, specs: Mapping[str, FieldSpec], limit: float) -> None:
        what = f"field {next(iter(specs))!r}" if len(specs) == 1 else "its columns of numbers"
        key = key_of(_LAYOUT, pa.__version__, *specs)
        super().__init__(what, key, files.shards, [footer.counts for footer in files.footers])
        self.originals, self._files, self._specs, self.cache_bytes = files, files, specs, limit

    def open(self, numbers: Sequence[int]) -> list[Any]:
        return [self[number] for number in numbers]

    def source(self, number: int) -> File:
        return self.place(number)[0]

    def read_ahead(self, ids: Ints) -> bool:
        return self.unpack_ahead(ids)

    def unpack(self, number: int, out: BinaryIO) -> None:
        _, group, rows = self.place(number)
        shard = int(np.searchsorted(self._firsts, number, "right")) - 1
        columns = self._files.columns(shard, group, self._specs)
        try:
            for name, pieces in zip(self._specs, columns, strict=True):
                if (count := _write_column(name, pieces, out)) != len(rows):
                    raise ValueError(f"{name!r} has {count} values")
        except (pa.ArrowException, OverflowError) as error:
            raise ValueError(error) from error
        finally:
            pa.default_memory_pool().release_unused()

    def as_file(self, path: str, data: Bytes) -> Group:
        stream = pa.BufferReader(pa.py_buffer(data))
        columns = {name: pa.ipc.open_stream(stream).read_all().column(0) for name in self._specs}
        return Group(path, data, columns)


def _write_column(name: str, pieces: Iterator[pa.Array], out: BinaryIO) -> int:
    count, writer = 0, None
    for piece in pieces:
        batch = pa.record_batch([piece], [name])
        writer = writer or pa.ipc.new_stream(out, batch.schema)
        writer.write_batch(batch)
        count += len(piece)
    if writer:
        writer.close()
    return count


def value_bytes(spec: FieldSpec) -> int:
    """The size of an array or a number, and 0 for values of any size."""
    return 0 if spec.shape is None else np.dtype(spec.dtype).itemsize * math.prod(spec.shape)


@contextlib.contextmanager
def blaming(path: str, problem: str) -> Iterator[None]:
    try:
        yield
    except ERRORS as error:
        raise DataError(f"{path} {problem}: {error}") from error


def as_stream(file: File) -> pa.NativeFile:
    """A file as pyarrow takes it. Only the bytes that it asks for are fetched."""
    if file.address is not None:
        return pa.BufferReader(pa.py_buffer(file.read(0, file.size)))
    return pa.PythonFile(_Stream(file), "r")


class _Stream(io.RawIOBase):
    def __init__(self, file: File) -> None:
        self._file, self._position = file, 0

    def readable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._file.size)[whence]
        return self._position

    def read(self, size: int = -1) -> bytes:
        size = max(0, min(size, self._file.size - self._position))
        self._position += size
        return self._file.read(self._position - size, size).tobytes() if size else b""
