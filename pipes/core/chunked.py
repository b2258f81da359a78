"""A field that is stored in compressed chunks, which each machine unpacks once into its cache."""

from __future__ import annotations

import contextlib
import math
import mmap
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, BinaryIO

import cloudpickle
import numpy as np
import xxhash
from numpy.typing import NDArray

from .._util.arrays import Bytes, Ints, Keys, distinct, place, starts_of
from .._util.pickling import picklable
from ..errors import DataError, UsageError
from ..storage import File, Files, Shard, Spans
from ..storage.cache import key_of
from ..storage.cache.entry import TooLargeError
from ..storage.cache.maps import Maps
from ..storage.file import MemoryFile
from ..storage.shard import settings_of
from .columns import ArrayColumn, BlobColumn
from .dataset import Column, Selection
from .field import FieldSpec
from .lazy import Lazy
from .tables import read_rows, spans_of

_PLACE = np.dtype(("<i8", (2,)))  # the offset and size of a variable-length value
_LAYOUT = "chunk 1"
# A chunk may always unpack to `_ANY_RATIO_BYTES`, and to `_MOST_BYTES` if that is at most
# `_MOST_RATIO` times the size of its file.
_ANY_RATIO_BYTES, _MOST_BYTES, _MOST_RATIO = 2 << 30, 64 << 30, 1000


class ChunkedColumn(Column):
    """A field whose values can only be read a chunk at a time, such as a compressed row group.

    One process unpacks a chunk into the machine's cache, ahead of its use, and all workers and
    ranks read it from there. Chunks of 1 to 100 MB do well.

    Args:
        name: The field's name.
        spec: With `dtype` and `shape`, the values are such arrays. With `dtype` alone, they are
            arrays of one axis and any length. Otherwise they are bytes.
        shards: The dataset's files.
        chunks: For each file, the number of samples in each of its chunks.
        unpack: From a shard, a chunk's number in it and the range of its rows, to its values:
            one array, or else a list, in which None stands for a sample that lacks the field.
        parse: For bytes, a function from a read-only uint8 array to the value to deliver.
        version: Raise it when `unpack` changes what it returns, so that the cache is not used.

    >>> import pathlib, zlib, numpy as np, shardpipes as sp
    >>> from shardpipes.extend import ChunkedColumn, Dataset, FieldSpec, Format
    >>> _ = pathlib.Path("a.zz").write_bytes(zlib.compress(bytes([5, 6, 7])))
    >>> def unpack(shard, chunk, rows):
    ...     with shard.open() as file:
    ...         return np.frombuffer(zlib.decompress(file.read()), "u1")
    >>> def open_zz(shards):
    ...     column = ChunkedColumn("x", FieldSpec(np.dtype("u1"), ()), shards, [[3]], unpack)
    ...     return Dataset(shards, np.array([0, 3]), {"x": column})
    >>> list(sp.list_shards("a.zz", cache_dir="cache").read(Format("zz", [], None, open_zz)))
    [{'x': 5}, {'x': 6}, {'x': 7}]
    """

    def __init__(
        self,
        name: str,
        spec: FieldSpec,
        shards: Sequence[Shard],
        chunks: Sequence[Sequence[int]],
        unpack: Callable[[Shard, int, range], Any],
        *,
        parse: Callable[[Bytes], Any] | None = None,
        version: int = 0,
    ) -> None:
        if len(chunks) != len(shards):
            raise UsageError(f"chunks must hold a list of counts for each of {len(shards)} shards")
        fixed = spec.dtype is not None and spec.shape is not None
        self.spec = spec if fixed else replace(spec, shape=None, ragged=True)
        # Hash what `unpack` has captured, such as a reader's options, since that affects the
        # result.
        function = xxhash.xxh3_128_intdigest(cloudpickle.dumps(picklable(unpack)))
        key = key_of(_LAYOUT, name, str(spec.dtype), str(self.spec.shape), function, version)
        self._chunks = _FieldChunks(f"field {name!r}", key, shards, chunks, self.spec, unpack)
        self.cache_bytes = settings_of(shards[0]).cache().room
        self._values: Column
        if fixed:
            self.unpacked_bytes = _bytes_of_one(spec)
            self._values = ArrayColumn(self.spec, self._chunks.locate_arrays)
        else:
            parse = parse if spec.dtype is None else partial(_array, spec.dtype)
            self._values = BlobColumn(name, self._chunks.locate_blobs, parse, self.spec)

    def take(self, ids: Ints, keys: Keys) -> Lazy:
        return _ChunkedSelection(self, ids, keys)


def _bytes_of_one(spec: FieldSpec) -> int:
    assert spec.dtype is not None and spec.shape is not None
    return spec.dtype.itemsize * math.prod(spec.shape)


def _array(dtype: np.dtype[Any], data: Bytes) -> NDArray[Any]:
    return data.view(dtype).astype(dtype.newbyteorder("="))


@dataclass(frozen=True)
class _ChunkedSelection(Selection):
    """Selected values of a chunked column.

    They are located when read, so planning unpacks nothing.
    """

    column: ChunkedColumn

    def __iter__(self) -> Iterator[Any]:
        return iter(self._located())

    def borrow(self) -> Iterator[Any]:
        return self._located().borrow()

    def stack(self) -> Any:
        return self._located().stack()

    def stacks(self, bounds: Sequence[int], fields: int = 1) -> Iterator[Any]:
        if self.column.spec.ragged:
            return super().stacks(bounds)
        return self._located().stacks(bounds, fields)

    def prefetch(self) -> bool:
        return self.column._chunks.unpack_ahead(self.ids)

    def _located(self) -> Lazy:
        return self.column._values.take(self.ids, self.keys)


class Chunks(Files, ABC):
    """Presents each chunk of some shards as a file, which one process unpacks into the cache.

    Args:
        what: What is unpacked, for messages.
        key: Changes with all that decides the unpacked bytes, other than the shard.
        shards: The dataset's files.
        chunks: For each file, the number of samples in each of its chunks.
    """

    def __init__(
        self, what: str, key: int, shards: Sequence[Shard], chunks: Sequence[Sequence[int]]
    ) -> None:
        super().__init__([s for s, counts in zip(shards, chunks, strict=True) for _ in counts])
        self._what, self._key = what, key
        self.originals = Files(shards)
        self._firsts = starts_of([len(counts) for counts in chunks])
        self.starts = starts_of([count for counts in chunks for count in counts])
        self._maps: Maps[File] = Maps()

    @abstractmethod
    def unpack(self, number: int, out: BinaryIO) -> None:
        """Write a chunk's unpacked bytes."""

    def as_file(self, path: str, data: Bytes) -> File:
        """Wrap an unpacked chunk. The process keeps the result while the chunk is mapped."""
        return MemoryFile(path, data)

    def unpack_ahead(self, ids: Ints) -> bool:
        """Unpack the chunks that no other process is unpacking. True if all were open already."""
        chunk = place(self.starts, ids)[0]
        missing = [n for n in distinct(chunk) if self._maps.get(n) is None]
        for number in sorted(missing, key=lambda n: (chunk == n).argmax()):  # in order of need
            self._load_unless_busy(number)
        return not missing

    def open(self, numbers: Sequence[int]) -> list[Any]:
        """Open the chunks that one batch needs."""
        files = list(map(self._maps.get, numbers))
        if all(files):
            return files
        # Wait last for chunks that other processes are unpacking, so that the work is shared.
        files = [f or self._load_unless_busy(n) for f, n in zip(files, numbers, strict=True)]
        return [file or self[number] for file, number in zip(files, numbers, strict=True)]

    def __getitem__(self, number: int) -> File:
        return self._maps.get(number) or self._load(number, wait=True)

    def place(self, number: int) -> tuple[File, int, range]:
        """Return a chunk's file, its index in that file, and its rows."""
        shard = int(np.searchsorted(self._firsts, number, "right")) - 1
        first = int(self._firsts[shard])
        rows = range(*(self.starts[number : number + 2] - self.starts[first]).tolist())
        return self.originals[shard], int(number) - first, rows

    def _load_unless_busy(self, number: int) -> File | None:
        with contextlib.suppress(BlockingIOError):
            return self._load(number, wait=False)
        return None

    def _load(self, number: int, wait: bool) -> File:
        original, chunk, rows = self.place(number)
        original.check()
        cache = settings_of(self.shards[number]).cache()
        key = key_of(self._key, original.stamp, chunk, str(rows))
        most = min(_MOST_BYTES, max(_ANY_RATIO_BYTES, _MOST_RATIO * original.size))
        make = partial(self._write, number)
        entry = original.checked(lambda: cache.get(key, make, wait=wait, most=most))
        file = self.as_file(original.path, _aligned(entry.data))
        return self._maps.put(number, file, len(entry.data), cache.room_to_map(entry))

    def _write(self, number: int, out: BinaryIO) -> None:
        original, _, rows = self.place(number)
        where = f"{original.path}, {self._what}, rows {rows.start} to {rows.stop}"
        try:
            self.unpack(number, out)
            out.flush()
        except TooLargeError as error:
            raise DataError(
                f"{where} cannot be unpacked: {error}, which is the limit for a chunk of this "
                "file. Write it again in smaller chunks or row groups."
            ) from None
        except (OSError, ValueError, EOFError) as error:
            raise DataError(f"{where} cannot be unpacked: {error}") from error
        except Exception as error:
            error.add_note(f"while unpacking {where}")
            raise
        original.check()  # do not cache a changed file's values under its old key


def _aligned(data: memoryview) -> Bytes:
    """Return the bytes at a page-aligned address. A mapped cache entry needs no copy for that."""
    array = np.frombuffer(data, np.uint8)
    if array.ctypes.data % mmap.PAGESIZE:
        memory = np.empty(len(array) + mmap.PAGESIZE, np.uint8)
        array = memory[-memory.ctypes.data % mmap.PAGESIZE :][: len(array)]
        array.data[:] = data
        array.flags.writeable = False
    return array


class _FieldChunks(Chunks):
    """The chunks of one field.

    Each holds one array, or a table of `_PLACE`s and then the values.
    """

    def __init__(
        self,
        what: str,
        key: int,
        shards: Sequence[Shard],
        chunks: Sequence[Sequence[int]],
        spec: FieldSpec,
        unpack: Callable[[Shard, int, range], Any],
    ) -> None:
        super().__init__(what, key, shards, chunks)
        self._spec, self._unpack = spec, unpack

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_unpack": picklable(self._unpack)}

    def locate_arrays(self, ids: Ints, keys: Keys) -> Spans:
        size = _bytes_of_one(self._spec)
        chunk, row = place(self.starts, ids)
        return spans_of(self, chunk, row * size, size)

    def locate_blobs(self, ids: Ints) -> Spans:
        chunk, row = place(self.starts, ids)
        return Spans(self, chunk, *read_rows(self, chunk, row * _PLACE.itemsize, _PLACE).T)

    def unpack(self, number: int, out: BinaryIO) -> None:
        _, chunk, rows = self.place(number)
        out.writelines(self._parts(self._unpack(self.shards[number], chunk, rows), len(rows)))

    def _parts(self, values: Any, count: int) -> list[Any]:
        if len(values) != count:
            raise ValueError(f"unpack gave {len(values)} values, not {count}")
        if self._spec.shape is not None:
            return [self._bytes_of(values, (count, *self._spec.shape))]
        if self._spec.dtype is not None:
            values = [v if v is None else self._bytes_of(v, (len(v),)) for v in values]
        sizes = np.array([-1 if v is None else memoryview(v).nbytes for v in values], np.int64)
        offsets = count * _PLACE.itemsize + starts_of(np.maximum(sizes, 0))[:-1]
        return [np.stack([offsets, sizes], 1).data, *(v for v in values if v is not None)]

    def _bytes_of(self, values: Any, shape: tuple[int, ...]) -> memoryview:
        array, dtype = np.asarray(values), np.dtype(self._spec.dtype)
        if array.shape != shape or (array.size and not np.can_cast(array.dtype, dtype)):
            raise ValueError(f"unpack gave {array.dtype} {array.shape}, not {dtype} {shape}")
        return np.ascontiguousarray(array, dtype).reshape(-1).view(np.uint8).data
