"""Keeps decoded chunks in the machine's cache, if a pass would decode them several times."""

from __future__ import annotations

import math
from abc import abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, BinaryIO

import numpy as np

from ..._util.arrays import Bytes
from ...core.boxes import Array, shaped
from ...errors import DataError
from ...storage.cache import Cache, key_of
from ...storage.cache.maps import Maps
from ...storage.file import MemoryFile
from .array import ChunkedArray, ChunkStore, Shape, decoding, prefetch_part, read_part
from .codecs import WHOLE_BYTES, Chunk, is_seekable, unpacked

_BLOSC_BLOCK = 128 << 10  # a usual size; the real one is known only from a chunk
_LEAST_READS = 1.5  # reads for each written chunk, below which the cache is thrashing
_SMALLEST_TILE = 1 << 20


def decoded_share(array: ChunkedArray, box: Sequence[int]) -> float:
    """Estimate the fraction of an array that is decoded to read a box at a random place."""
    if not array.store.codecs or array.stored_dtype.hasobject:
        return 0
    unit = list(array.chunks)
    if is_seekable(array.store.codecs):
        unit = [min(n, max(1, _BLOSC_BLOCK // s)) for n, s in zip(unit, array.strides, strict=True)]
    axes = zip(box, unit, array.shape, strict=True)
    return math.prod(min(1, (size + step - 1) / max(extent, 1)) for size, step, extent in axes)


def stamp_of(array: ChunkedArray, corner: Sequence[int], shape: Sequence[int]) -> int:
    """Return a key that changes whenever the values of a box may have changed."""
    stamps = [array.store.stamp(part.coords) for part in array.parts(corner, shaped(shape))]
    layout = (array.shape, array.stored_dtype, array.chunks, array.strides, array.axes, array.picks)
    meaning = (array.store.name, array.store.codecs, array.fill, array.scale, corner, shape)
    return key_of("unpacked 1", str(layout), str(meaning), *stamps)


class Unpacker:
    """Wraps arrays so that their decoded chunks come from the cache. One process decodes each."""

    def __init__(self, cache: Cache, box: Sequence[int | None]) -> None:
        """Take `box`, the shape that an item reads, with None where it reads a whole axis."""
        self.cache, self._box = cache, box
        self.maps: Maps[Bytes] = Maps()
        self.reads = self.writes = self.written_bytes = 0

    @property
    def is_thrashing(self) -> bool:
        """Whether chunks are evicted before they are read again, so the cache only costs time."""
        return self.written_bytes > 2 * self.cache.room and self.reads < _LEAST_READS * self.writes

    def __call__(self, array: ChunkedArray) -> ChunkedArray:
        if not array.store.codecs or array.chunk_bytes > self.cache.room // 4:
            return array
        if array.chunk_bytes > WHOLE_BYTES:
            return replace(array, store=_LargeChunks(self, array))
        tile = self._tile(array)
        return ChunkedArray(_Tiles(self, array, tile), array.shape, array.dtype, tile)

    def _tile(self, array: ChunkedArray) -> Shape:
        """Choose a tile shape that joins small chunks, and chunks that are always read together."""
        tile = [max(1, min(pair)) for pair in zip(array.chunks, array.shape, strict=True)]
        for axis in reversed(range(len(tile))):
            most = WHOLE_BYTES if self._box[axis] is None else _SMALLEST_TILE
            times = max(1, most // (math.prod(tile) * array.dtype.itemsize))
            tile[axis] = max(1, min(array.shape[axis], times * tile[axis]))
        return tuple(tile)


class CachedStore(ChunkStore):
    """A store of cached chunks, decoded from the chunks of `source`."""

    def __init__(self, unpacker: Unpacker, source: ChunkedArray) -> None:
        self._unpacker, self._maps, self._source = unpacker, unpacker.maps, source
        self.shard, self.name = source.store.shard, source.store.name

    @abstractmethod
    def locate(self, coords: Shape, wait: bool = True) -> Chunk | Array | None:
        """Get a decoded chunk from the cache, decoding it first if needed.

        Without `wait`, raise BlockingIOError if another process is decoding it.
        """

    def is_mapped(self, coords: Shape) -> bool:
        return self._maps.get((self, coords)) is not None

    def _entry(self, coords: Shape, make: Callable[[BinaryIO], None], wait: bool) -> Bytes:
        unpacker = self._unpacker
        unpacker.reads += wait
        if (data := self._maps.get((self, coords))) is not None:
            return data
        key = self.stamp(coords)

        def make_current(out: BinaryIO) -> None:
            make(out)
            unpacker.writes += 1
            unpacker.written_bytes += out.tell()
            if self.stamp(coords) != key:  # newer values must not be kept under the older key
                raise DataError(f"{self.name} was written to while it was read. Read it again.")

        entry = unpacker.cache.get(key, make_current, wait=wait)
        data = np.frombuffer(entry.data, np.uint8)
        return self._maps.put((self, coords), data, len(data), unpacker.cache.room_to_map(entry))


class _Tiles(CachedStore):
    """Caches groups of chunks as tiles, with their final values in C order."""

    def __init__(self, unpacker: Unpacker, source: ChunkedArray, tile: Shape) -> None:
        super().__init__(unpacker, source)
        self._tile = tile

    def _box(self, coords: Shape) -> tuple[list[int], list[int]]:
        corner = [n * size for n, size in zip(coords, self._tile, strict=True)]
        axes = zip(self._tile, self._source.shape, corner, strict=True)
        return corner, [min(size, extent - at) for size, extent, at in axes]

    def stamp(self, coords: Shape) -> int:
        return key_of(stamp_of(self._source, *self._box(coords)), str(self._tile))

    def locate(self, coords: Shape, wait: bool = True) -> Any:
        def make(out: BinaryIO) -> None:
            corner, shape = self._box(coords)
            tile = (np.empty if tuple(shape) == self._tile else np.zeros)(
                self._tile, self._source.dtype
            )
            parts = list(self._source.parts(corner, tile[tuple(map(slice, shape)) or ...]))
            for part in parts if self._source.store.is_distant else ():
                prefetch_part(part)
            for part in parts:
                read_part(part)
            out.write(tile.reshape(-1).view(np.uint8).data)

        return self._entry(coords, make, wait).view(self._source.dtype)


class _LargeChunks(CachedStore):
    """Caches chunks that are too large for memory, decoded but in their stored layout."""

    def stamp(self, coords: Shape) -> int:
        store = self._source.store
        return key_of("streamed 1", store.name, str((coords, store.codecs)), store.stamp(coords))

    def locate(self, coords: Shape, wait: bool = True) -> Any:
        store, nbytes = self._source.store, self._source.chunk_bytes
        if not isinstance(chunk := store.locate(coords), Chunk):
            return chunk
        # Undoing a byte shuffle needs the whole chunk, so leave it to the read of each box.
        left = chunk.codecs[-1:] if chunk.codecs and chunk.codecs[-1].name == "shuffle" else ()
        stored = chunk._replace(codecs=chunk.codecs[: len(chunk.codecs) - len(left)])

        def make(out: BinaryIO) -> None:
            pieces = partial(unpacked, stored, nbytes)
            decoding(store, coords, stored, lambda: out.writelines(pieces()))

        return Chunk(MemoryFile(self.name, self._entry(coords, make, wait)), 0, nbytes, left)
