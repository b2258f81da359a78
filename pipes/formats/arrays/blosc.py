"""Decoding only the blocks of a Blosc chunk that are under a box.

A chunk is a header, the offset of each block, and the blocks, which are compressed one by one. So
some blocks can be put behind a new header and table, and decoded by the library in one call.
"""

from __future__ import annotations

import struct
import threading
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from ..._util.arrays import Bytes, Ints
from ..._util.validate import import_optional
from ...core.boxes import Array, copy_box, pieces
from ...storage import File

_HEADER = struct.Struct("<4sIII")  # versions, flags and item size; raw, block and stored size
_VERSION, _STORED_RAW = 2, 0x02
_SMALLEST_BLOCK = 32
_FIRST_READ = 4096
_DECODED_AT_ONCE = 4 << 20
_GAP = 32 << 10  # reading this many unwanted bytes costs less than another read

_kept = threading.local()


class Frame:
    """A Blosc chunk of `size` bytes at `start` that decodes to `nbytes`.

    Damage raises ValueError.
    """

    def __init__(self, file: File, start: int, size: int, nbytes: int) -> None:
        head = file.read(start, min(size, _FIRST_READ))
        self._lead, self._block, stored = checked_header(head, size, nbytes)
        self._file, self._start, self._nbytes = file, start, nbytes
        self.raw_start = start + _HEADER.size if self._lead[2] & _STORED_RAW else None
        """Where the values start, if they are not compressed."""
        if self.raw_start is not None:
            if stored != _HEADER.size + nbytes:
                raise ValueError(f"it has {stored - _HEADER.size} bytes, not {nbytes}")
            return
        if not min(_SMALLEST_BLOCK, nbytes) <= self._block <= nbytes:
            raise ValueError(f"its blocks have the impossible size {self._block}")
        end = _HEADER.size + 4 * -(-nbytes // self._block)
        if end > stored:
            raise ValueError("its table of blocks is cut short")
        table = (head if end <= len(head) else file.read(start, end))[_HEADER.size : end]
        self._starts = table.view("<i4")
        # Threads write blocks in any order, so each ends where the next larger offset is.
        self._bounds = np.empty(len(self._starts) + 1, np.int64)
        self._bounds[:-1], self._bounds[-1] = np.sort(self._starts), stored
        if self._bounds[0] != end or (self._bounds[1:] <= self._bounds[:-1]).any():
            raise ValueError("its table of blocks is damaged")

    def read_box(
        self, offset: int, strides: Sequence[int], dtype: np.dtype[Any], out: Array
    ) -> None:
        """Fill `out` from the strided box at `offset`. Strides must be in descending order."""
        for part, rows, blocks in self._plan(offset, strides, dtype.itemsize, out):
            missing = max(0, (blocks[-1] + 1) * self._block - self._nbytes)
            nbytes, frame = len(blocks) * self._block - missing, self._frame(blocks, missing)
            is_all = part.nbytes == nbytes and part.dtype == dtype and part.flags.c_contiguous
            if is_all:
                decode(frame, part.reshape(-1).view(np.uint8))
                continue
            data = decode(frame, _scratch("values", nbytes))
            first = rows // self._block
            rows = rows + (np.searchsorted(blocks, first) - first) * self._block
            steps = set(np.diff(rows).tolist()) if rows.ndim == 1 else set()
            if not rows.ndim or len(steps) == 1:
                copy_box(data, rows.item(0), [*steps, *strides[rows.ndim :]], dtype, part)
            else:  # in this view a row starts at every byte
                shape = (rows.max() + 1, *part.shape[rows.ndim :])
                part[...] = np.ndarray(shape, dtype, data, 0, (1, *strides[rows.ndim :]))[rows]

    def ranges(self, offset: int, strides: Sequence[int], itemsize: int, out: Array) -> Ints:
        """The start and size of each read that `read_box` would make."""
        plan = self._plan(offset, strides, itemsize, out)
        runs = [(self._start + a, b - a) for *_, blocks in plan for a, b in self._runs(blocks)[0]]
        return np.array(runs, np.int64).reshape(-1, 2)

    def _plan(
        self, offset: int, strides: Sequence[int], itemsize: int, out: Array
    ) -> Iterator[tuple[Array, Ints, list[int]]]:
        """Split `out` into parts. Yield each with its rows' offsets and the blocks they need.

        A row spans as many trailing axes as keep its gaps shorter than a block.
        """
        block, limit = self._block, max(_DECODED_AT_ONCE, 4 * self._block)
        for first, _, part in pieces(offset, strides, itemsize, out, lambda n, _: n <= limit):
            outer, reach = part.ndim, itemsize
            while outer and (part.shape[outer - 1] == 1 or strides[outer - 1] - reach < block):
                outer -= 1
                reach += (part.shape[outer] - 1) * strides[outer]
            rows = np.array(first)
            for size, stride in zip(part.shape[:outer], strides, strict=False):
                rows = rows[..., None] + np.arange(0, size * stride, stride)
            needed: set[int] = set()
            for row in rows.ravel().tolist():
                needed.update(range(row // block, (row + reach - 1) // block + 1))
            if min(needed) == self._nbytes // block:  # a short last block does not decode alone
                needed.add(min(needed) - 1)
            yield part, rows, sorted(needed)

    def _runs(self, blocks: list[int]) -> tuple[list[list[int]], list[int]]:
        """Return the stored ranges of these blocks, and each block's offset in the joined bytes."""
        starts = self._starts[blocks]
        stops = self._bounds[self._bounds.searchsorted(starts, "right")]
        runs: list[list[int]] = []
        places, before = [0] * len(blocks), 0
        for start, stop, index in sorted(
            zip(starts.tolist(), stops.tolist(), range(len(blocks)), strict=True)
        ):
            if not runs or start > runs[-1][1] + _GAP:
                before += runs[-1][1] - runs[-1][0] if runs else 0
                runs.append([start, stop])
            runs[-1][1], places[index] = stop, before + start - runs[-1][0]
        return runs, places

    def _frame(self, blocks: list[int], missing: int) -> Bytes:
        """Build a chunk of only these blocks. The last block is `missing` bytes short."""
        runs, places = self._runs(blocks)
        end = _HEADER.size + 4 * len(blocks)
        frame = _scratch("frame", end + sum(stop - start for start, stop in runs))
        nbytes = len(blocks) * self._block - missing
        _HEADER.pack_into(frame.data, 0, self._lead, nbytes, self._block, len(frame))
        struct.pack_into(f"<{len(places)}I", frame.data, _HEADER.size, *(end + at for at in places))
        for start, stop in runs:
            self._file.copy_to(self._start + start, frame[end : (end := end + stop - start)])
        return frame


def _scratch(name: str, size: int) -> Bytes:
    """Return a reused per-thread buffer. Fresh pages would cost as much as a fast codec."""
    kept: Bytes | None = vars(_kept).get(name)
    if kept is None or len(kept) < size:
        kept = np.empty(size, np.uint8)
        if size <= 2 * _DECODED_AT_ONCE:
            setattr(_kept, name, kept)
    return kept[:size]


def checked_header(head: Bytes, size: int, nbytes: int | None) -> tuple[bytes, int, int]:
    """Validate a header. Return its first four bytes, the block size and the stored size.

    The library trusts the stored size, so it must be checked here.
    """
    if size < _HEADER.size:
        raise ValueError(f"it has only {size} bytes")
    lead, raw, block, stored = _HEADER.unpack_from(head.data)
    if lead[0] != _VERSION:
        raise ValueError("it does not start with a Blosc 1 header")
    if stored > size:
        raise ValueError(f"it has {size} of its {stored} bytes")
    if nbytes not in (None, raw):
        raise ValueError(f"it holds {raw} bytes, not {nbytes}")
    return lead, block, stored


def decode(frame: Bytes, out: Bytes) -> Bytes:
    """Decode a whole frame whose header is valid into the start of `out`."""
    imagecodecs = import_optional("imagecodecs", "volumes", "Blosc")
    data: Bytes = imagecodecs.blosc_decode(frame, numthreads=1, out=out)
    return data
