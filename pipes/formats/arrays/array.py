"""An array that is stored in chunks, and the part of each chunk that a box needs."""

from __future__ import annotations

import contextlib
import itertools
import math
import operator
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from ..._util.arrays import Ints
from ..._util.wording import option
from ...core.boxes import Array, c_strides, pieces, shaped
from ...errors import DataError, PipeError
from ...storage import Files, Shard
from ...storage.cache import key_of
from ...storage.cache.maps import Maps
from ...storage.shard import is_distant, settings_of
from ..npy.reader import probe
from . import blosc
from .codecs import WHOLE_BYTES, Chunk, Codec, is_seekable, read_box

Shape = tuple[int, ...]

MOST_AXES = 32
MOST_CHUNK_BYTES = 2 << 30
"""The size limit for a compressed chunk. It is Blosc's own limit."""
MOST_CHUNKS = 1 << 26
"""The most chunks in a single-file array, whose chunks are listed in a table."""
_MOST_BYTES = 1 << 60
_PLANNED_BYTES = 2 << 20  # a smaller Blosc chunk is prefetched whole

_tables: Maps[Ints] = Maps()


class ChunkStore(ABC):
    """Finds the chunks of one array. It is pickled to workers."""

    shard: Shard
    """The array's file, or its store's metadata."""
    name: str
    """The array's name, for error messages."""
    codecs: tuple[Codec, ...] = ()
    has_ranges = True
    """False if `locate` itself reads the values."""

    @abstractmethod
    def locate(self, coords: Shape) -> Chunk | Array | None:
        """Return the chunk at these grid coordinates, or its values. None if never written."""

    @abstractmethod
    def stamp(self, coords: Shape) -> int:
        """Return a key that changes whenever the chunk may have changed."""

    def glimpse(self, coords: Shape) -> bytes:
        """Return a few stored bytes, by which a checkpoint identifies the data."""
        return b""

    def shard_of(self, coords: Shape) -> Shard:
        """The file of a chunk that exists."""
        return self.shard

    @cached_property
    def is_distant(self) -> bool:
        return is_distant(self.shard)


class InFile(ChunkStore):
    """An array inside `files[0]`."""

    def __init__(self, files: Files, name: str, codecs: tuple[Codec, ...] = ()) -> None:
        self.files, self.shard, self.codecs = files, files.shards[0], codecs
        self.name = f"{self.shard.path}, {name}" if name else self.shard.path

    def stamp(self, coords: Shape) -> int:
        (file := self.files[0]).check()
        return file.stamp

    def glimpse(self, coords: Shape) -> bytes:
        return probe(self.files[0])


class OneChunk(InFile):
    """An array stored as one byte range, or in a compressed file from decoded offset `start`."""

    def __init__(
        self, files: Files, name: str, start: int, nbytes: int, codecs: tuple[Codec, ...] = ()
    ) -> None:
        super().__init__(files, name, codecs)
        self.start, self._nbytes = start, nbytes
        if not codecs and not 0 <= start <= self.shard.size - nbytes:
            raise ValueError(f"it is cut short: it needs {start + nbytes} bytes")

    def locate(self, coords: Shape) -> Chunk:
        (file := self.files[0]).check()
        if self.codecs:
            return Chunk(file, 0, file.size, self.codecs, self.start)
        return Chunk(file, self.start, self._nbytes)


class ListedChunks(InFile):
    """An array whose file has an index of chunks, which each machine reads on first use."""

    def __init__(self, files: Files, name: str, codecs: tuple[Codec, ...], grid: Shape) -> None:
        super().__init__(files, name, codecs)
        self.grid, self._steps, self._label = grid, c_strides(grid, 1), name
        if math.prod(grid) > MOST_CHUNKS:
            raise ValueError(f"it has {math.prod(grid):,} chunks; the limit is {MOST_CHUNKS:,}")

    @abstractmethod
    def fill_table(self, table: Ints) -> None:
        """Fill in each written chunk's row: its offset, its size and a number for `codecs_of`."""

    def codecs_of(self, number: int) -> tuple[Codec, ...]:
        return self.codecs

    def locate(self, coords: Shape) -> Chunk | None:
        (file := self.files[0]).check()
        if (table := _tables.get((file.stamp, self._label))) is None:
            table = self._load(file.stamp)
        start, size, number = table[sum(map(operator.mul, coords, self._steps))].tolist()
        return Chunk(file, start, size, self.codecs_of(number)) if size else None

    def _load(self, stamp: int) -> Ints:
        def make(out: Any) -> None:
            table = np.zeros((math.prod(self.grid), 3), "<i8")
            with describing(self.name):
                self.fill_table(table)
            self.files[0].check()
            out.write(table.reshape(-1).view(np.uint8))

        cache = settings_of(self.shard).cache()
        entry = cache.get(key_of("chunk table 1", stamp, self._label, str(self.grid)), make)
        table = np.frombuffer(entry.data, "<i8").reshape(-1, 3)
        return _tables.put((stamp, self._label), table, table.nbytes, cache.room_to_map(entry))


@contextlib.contextmanager
def describing(name: str) -> Iterator[None]:
    """Turn errors from reading metadata into a `DataError` that names the file."""
    try:
        yield
    except PipeError:
        raise
    except Exception as error:  # the libraries raise a dozen types between them
        cause = f"it lacks {error}" if isinstance(error, KeyError) else str(error)
        raise DataError(
            f"{name} cannot be read: {cause:.400}. Restore it from a copy, write it again, or "
            f"choose other arrays with {option('fields')}."
        ) from error


class Scale(NamedTuple):
    """Turns stored numbers into the values that they stand for."""

    dtype: np.dtype[Any]
    factor: Any = 1
    offset: Any = 0
    missing: tuple[Any, ...] = ()
    """Stored numbers that stand for NaN."""

    def __call__(self, stored: Array) -> Array:
        values = stored.astype(self.dtype)
        if self.factor != 1:
            values *= self.factor
        if self.offset != 0:
            values += self.offset
        for missing in self.missing:
            values[stored == missing] = np.nan
        return values


class ChunkPart(NamedTuple):
    """The part of one chunk that a box needs: its offset in the decoded bytes, and its output."""

    array: ChunkedArray
    coords: Shape
    offset: int
    out: Array


@dataclass(frozen=True, eq=False)
class ChunkedArray:
    """An array stored in chunks that all have the same shape, also at the edges.

    It may be a view of the stored array, with axes reordered, added, or limited to some entries.
    """

    store: ChunkStore
    shape: Shape
    stored_dtype: np.dtype[Any]
    chunks: Shape
    fill: Any = 0
    strides: Shape = ()
    """The byte strides within a decoded chunk. The default is C order."""
    scale: Scale | None = None
    axes: Shape | None = None
    """For each stored axis, its index among this array's axes."""
    picks: Mapping[int, Sequence[int]] = field(default_factory=dict)
    """For some axes, the stored index of each of their entries."""

    def __post_init__(self) -> None:
        if not self.strides:
            self._check()
            object.__setattr__(self, "strides", c_strides(self.chunks, self.stored_dtype.itemsize))

    def _check(self) -> None:
        sizes, itemsize = (*self.shape, *self.chunks), self.stored_dtype.itemsize
        whole = all(type(n) is int for n in sizes) and len(self.shape) == len(self.chunks)
        if not (whole and min(self.shape, default=0) >= 0 < min((itemsize, *self.chunks))):
            raise ValueError(f"its shape {self.shape} or that of its chunks is impossible")
        largest = max(math.prod(n or 1 for n in self.shape) * itemsize, self.chunk_bytes)
        if len(self.shape) > MOST_AXES or largest > _MOST_BYTES:
            raise ValueError(f"its shape {self.shape} passes {MOST_AXES} axes or 2**60 bytes")
        is_limited = self.store.codecs and not isinstance(self.store, OneChunk)
        if is_limited and self.chunk_bytes > MOST_CHUNK_BYTES:
            raise ValueError(f"its chunks have {self.chunk_bytes:,} bytes; the limit is 2 GiB")

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.scale.dtype if self.scale else self.stored_dtype.newbyteorder("=")

    @property
    def chunk_bytes(self) -> int:
        return math.prod(self.chunks) * self.stored_dtype.itemsize

    def glimpse(self) -> bytes:
        middle = self.parts([n // 2 for n in self.shape], shaped([min(n, 1) for n in self.shape]))
        return b"".join(self.store.glimpse(part.coords) for part in middle)

    def transposed(self, order: Sequence[int | None]) -> ChunkedArray:
        """Return a view with the axes in this order. None adds an axis of size 1."""

        def ordered(sizes: Shape, new: int) -> Shape:
            return tuple(new if axis is None else sizes[axis] for axis in order)

        return replace(
            self,
            shape=ordered(self.shape, 1),
            chunks=ordered(self.chunks, 1),
            strides=ordered(self.strides, self.chunk_bytes),
            axes=tuple(
                map(order.index, range(len(self.shape)) if self.axes is None else self.axes)
            ),
            picks={order.index(axis): picks for axis, picks in self.picks.items()},
        )

    def picked(self, axis: int, indexes: Sequence[int]) -> ChunkedArray:
        """Return a view with only these entries of an axis."""
        shape = (*self.shape[:axis], len(indexes), *self.shape[axis + 1 :])
        return replace(self, shape=shape, picks={**self.picks, axis: indexes})

    def repeated(self, times: int) -> ChunkedArray:
        """Return a view with a new first axis, along which the values repeat."""
        return self.transposed([None, *range(len(self.shape))]).picked(0, (0,) * times)

    def parts(self, corner: Sequence[int], out: Array) -> Iterator[ChunkPart]:
        """Split the box at `corner`, which has the shape of `out`, among its chunks."""
        axes = map(self._along, range(out.ndim), corner, out.shape)
        for each in itertools.product(*axes):
            coords, offsets, box = zip(*each, strict=True) if each else ((), (), ())
            if self.axes is not None:
                coords = tuple(coords[axis] for axis in self.axes)
            yield ChunkPart(self, coords, sum(offsets), out[(*box, ...)])

    def _along(self, axis: int, low: int, size: int) -> list[tuple[int, int, slice]]:
        """List the chunks that a box covers on one axis, as (number, byte offset, box slice)."""
        step, stride = self.chunks[axis], self.strides[axis]
        if axis in self.picks:
            picked = enumerate(self.picks[axis][low : low + size])
            return [(i // step, i % step * stride, slice(n, n + 1)) for n, i in picked]
        return [
            (at // step, max(low - at, 0) * stride, slice(max(at - low, 0), at + step - low))
            for at in (range(low - low % step, low + size, step) if size else ())
        ]

    def in_stored_order(self, out: Array) -> tuple[list[int], Array]:
        order = sorted(range(out.ndim), key=self.strides.__getitem__, reverse=True)
        return [self.strides[axis] for axis in order], out.transpose(order)


def read_part(part: ChunkPart) -> None:
    array, coords, offset, out = part
    chunk, dtype = array.store.locate(coords), array.stored_dtype
    values = np.empty(out.shape, dtype) if array.scale else out
    if chunk is None:
        values[...] = array.fill
    elif isinstance(chunk, np.ndarray):
        values[...] = np.ndarray(out.shape, dtype, chunk, offset, array.strides)
    else:
        strides, target = array.in_stored_order(values)
        nbytes = array.chunk_bytes
        decoding(
            array.store,
            coords,
            chunk,
            lambda: read_box(chunk, nbytes, offset, strides, dtype, target),
        )
    if array.scale:
        out[...] = array.scale(values)


def decoding(store: ChunkStore, coords: Shape, chunk: Chunk, decode: Callable[[], None]) -> None:
    """Call `decode`, and name the chunk in its errors."""

    def named() -> None:
        try:
            if not 0 <= chunk.start <= chunk.start + chunk.size <= chunk.file.size:
                raise ValueError(f"it lies outside the file's {chunk.file.size} bytes")
            decode()
        except (PipeError, MemoryError):
            raise
        except Exception as error:  # each codec has errors of its own
            where = "" if store.name.startswith(chunk.file.path) else f" ({chunk.file.path})"
            raise DataError(
                f"{store.name}: chunk {list(coords)}{where} cannot be decoded: {error}. It is cut "
                "short or damaged; restore it from a copy."
            ) from error

    chunk.file.checked(named, (chunk.start, chunk.start + chunk.size))


def is_in_memory(part: ChunkPart) -> bool:
    """Probe the page cache for this part, by checking one byte near its stored bytes."""
    array, coords, offset, _ = part
    if not (array.store.has_ranges and isinstance(chunk := array.store.locate(coords), Chunk)):
        return True
    return chunk.file.is_cached(chunk.start + chunk.size * offset // array.chunk_bytes)


def prefetch_part(part: ChunkPart) -> None:
    """Start loading the stored bytes of a part."""
    array, coords, offset, out = part
    if not (array.store.has_ranges and isinstance(chunk := array.store.locate(coords), Chunk)):
        return
    file, start, size, codecs, _ = chunk
    ranges = np.array([[start, min(size, 2 * WHOLE_BYTES)]])
    strides, out = array.in_stored_order(out)
    itemsize = array.stored_dtype.itemsize
    if codecs and size > _PLANNED_BYTES and is_seekable(codecs) and codecs[0].name == "blosc":
        frame = blosc.Frame(file, start, size, array.chunk_bytes)
        if frame.raw_start is None:
            ranges = frame.ranges(offset, strides, itemsize, out)
        else:
            start, codecs = frame.raw_start, ()
    if not codecs:
        ranges = np.array([p[:2] for p in pieces(start + offset, strides, itemsize, out)])
    file.prefetch(*ranges.T)
