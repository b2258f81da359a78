"""One field whose samples are in chunked arrays."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import Any

import numpy as np

from ..._util.arrays import Ints, place
from ..._util.threads import for_each
from ...core.boxes import Array, ArrayBoxes, Read, shaped
from ...core.columns import Arrays
from ...errors import PipeError
from ...storage import Files, Shard, Spans
from ...storage.gather import copying_threads
from .array import ChunkedArray, ChunkPart, Shape, is_in_memory, prefetch_part, read_part
from .codecs import Chunk
from .unpacked import CachedStore, Unpacker, stamp_of

_REQUESTS = 16  # chunks of distant storage that are read at once
_TILES = 4  # groups of distant chunks that are unpacked at once
_PROBES = 4
_SLOWER = 16  # decoding a byte takes about as long as copying this many
_THREAD_BYTES = 32 << 10  # smaller parts would have threads wait for the GIL
_AHEAD_SHARE = 8  # unpacking ahead fills at most 1/8 of the cache


class ChunkedBoxes(ArrayBoxes):
    """Reads boxes of the samples in chunked arrays.

    With `stacked`, each array holds samples along its first axis. Otherwise each is one sample.
    """

    def __init__(
        self,
        arrays: Sequence[ChunkedArray],
        starts: Ints,
        stacked: bool,
        dtype: np.dtype[Any],
        unpacker: Unpacker | None,
    ) -> None:
        self._arrays, self._starts, self._stacked, self.dtype = arrays, starts, stacked, dtype
        self._shapes = np.array([array.shape[stacked:] for array in arrays], np.int64)
        self._unpacker = unpacker
        self._unpacked: dict[int, ChunkedArray] = {}
        self.cache_bytes = unpacker.cache.room if unpacker else math.inf

    def shapes(self, ids: Ints) -> Ints:
        return self._shapes.take(place(self._starts, ids)[0], axis=0)

    def stamp(self, sample: int) -> int:
        ids = np.array([sample])
        ((row, corner),) = self._located(ids, 0 * self.shapes(ids))
        return stamp_of(self._arrays[row], corner, [1] * self._stacked + self._shapes[row].tolist())

    def path(self, sample: int) -> str:
        return self._arrays[place(self._starts, np.array([sample]))[0].item()].store.name

    def _located(self, ids: Ints, corners: Ints) -> list[tuple[int, list[int]]]:
        """Return the index of each box's array, and the box's corner in that array."""
        rows, indexes = place(self._starts, ids)
        corners = np.column_stack([indexes, corners]) if self._stacked else corners
        return list(zip(rows.tolist(), corners.tolist(), strict=True))

    def _array(self, row: int) -> ChunkedArray:
        if self._unpacker is None or self._unpacker.is_thrashing:
            return self._arrays[row]
        if (array := self._unpacked.get(row)) is None:
            array = self._unpacked.setdefault(row, self._unpacker(self._arrays[row]))
        return array

    def _parts(self, boxes: Sequence[tuple[int, list[int]]], outs: Any) -> Iterator[ChunkPart]:
        if not (self._stacked and isinstance(outs, np.ndarray)):
            for (row, corner), out in zip(boxes, outs, strict=True):
                yield from self._array(row).parts(corner, out[None] if self._stacked else out)
            return
        first = 0  # neighbouring samples, as those of a window, are read as one box
        for stop, (row, (index, *corner)) in enumerate(boxes, 1):
            if stop == len(boxes) or boxes[stop] != (row, [index + 1, *corner]):
                yield from self._array(row).parts(boxes[first][1], outs[first:stop])
                first = stop

    def reader(self, ids: Ints, corners: Ints) -> Read:
        boxes = self._located(ids, corners)

        def read(first: int, outs: Sequence[Array] | Array) -> None:
            if parts := list(self._parts(boxes[first : first + len(outs)], outs)):
                for_each(lambda index: read_part(parts[index]), len(parts), _threads(parts))

        return read

    def prefetch(self, ids: Ints, corners: Ints, shapes: Ints) -> bool:
        boxes = self._located(ids, corners)
        outs: Any = list(map(shaped, shapes.tolist()))
        if self._stacked and (shapes == shapes[0]).all():
            outs = shaped([len(ids), *outs[0].shape])
        if self._unpacker and isinstance(self._array(boxes[0][0]).store, CachedStore):
            return _unpack_ahead(self._parts(boxes, outs), self._unpacker.cache.room)
        with contextlib.suppress(PipeError, ValueError):  # the real read raises these errors
            step = -(-len(ids) // _PROBES)
            probes = (
                self._parts([boxes[n]], [shaped(shapes[n])]) for n in range(0, len(ids), step)
            )
            if all(is_in_memory(part) for parts in probes for part in islice(parts, 1)):
                return True
            parts = list(self._parts(boxes, outs))
            threads = _REQUESTS if parts[0].array.store.is_distant else 1
            for_each(lambda index: prefetch_part(parts[index]), len(parts), threads)
        return False

    def ranges(self, ids: Ints, corners: Ints, shape: tuple[int, ...]) -> Arrays | None:
        """Return the boxes as byte ranges, or None.

        The chunks must be uncompressed, and none may end inside the box's last axis.
        """
        arrays = [self._arrays[row] for row, _ in self._located(ids, corners)]
        dtype = arrays[0].stored_dtype
        if not shape or any(a.store.codecs or a.scale or a.stored_dtype != dtype for a in arrays):
            return None
        # `rows` stands in for the batch: each part's `out` holds the numbers of its rows.
        files = np.full((len(ids), *shape[:-1], 1), -1)
        offsets, shards = np.zeros_like(files), dict[Shard, int]()
        rows = np.broadcast_to(np.arange(files.size).reshape(files.shape), (len(ids), *shape))
        for array, coords, offset, out in self._parts(self._located(ids, corners), rows):
            chunk = array.store.locate(coords)
            whole_rows = out.shape[-1] == shape[-1] and array.strides[-1] == dtype.itemsize
            if not (whole_rows and isinstance(chunk, Chunk) and chunk.size == array.chunk_bytes):
                return None
            grid = np.ix_(*map(range, out.shape[:-1]))
            steps = sum(map(np.multiply, grid, array.strides), np.int64(chunk.start + offset))
            files.flat[out[..., 0]] = shards.setdefault(array.store.shard_of(coords), len(shards))
            offsets.flat[out[..., 0]] = steps
        sizes = np.full(files.size, shape[-1] * dtype.itemsize)
        spans = Spans(Files(list(shards)), files.ravel(), offsets.ravel(), sizes)
        return Arrays(spans, len(ids), dtype, shape)


def _unpack_ahead(parts: Iterator[ChunkPart], room: int) -> bool:
    """Decode the first chunks that nobody else is decoding. True if all were available already."""
    wanted, room = list[tuple[CachedStore, Shape]](), room // _AHEAD_SHARE
    for array, coords in dict.fromkeys((part.array, part.coords) for part in parts):
        if isinstance(array.store, CachedStore) and not array.store.is_mapped(coords) and room > 0:
            wanted.append((array.store, coords))
            room -= array.chunk_bytes

    def unpack(index: int) -> None:
        store, coords = wanted[index]
        with contextlib.suppress(BlockingIOError, PipeError):
            store.locate(coords, wait=False)

    for_each(unpack, len(wanted), _TILES if wanted and wanted[0][0].is_distant else 1)
    return not wanted


def _threads(parts: Sequence[ChunkPart]) -> int:
    array = parts[0].array
    if not isinstance(array.store, CachedStore) and array.store.is_distant:
        return _REQUESTS
    nbytes = sum(part.out.nbytes for part in parts) * (_SLOWER if array.store.codecs else 1)
    return copying_threads(nbytes) if nbytes > _THREAD_BYTES * len(parts) else 1
