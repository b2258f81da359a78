"""Locates the documents of Megatron's `.bin` files, by their `.idx` files.

An index is a header and three arrays: each sequence's length in tokens (int32) and offset in bytes
(int64), and the sequence with which each document starts, followed by the count of all (int64).
Only its ends are read when it is opened. Other entries are checked when they are used.
"""

from __future__ import annotations

import struct
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..._util.arrays import Ints, groups, place, starts_of
from ...errors import DataError
from ...storage import Files, Shard, Spans
from ...storage.shard import name_of, open_file, sibling
from ..token_headers import MEGATRON_MAGIC

_HEADER = struct.Struct("<9sQBQQ")
_DTYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}
_RESTORE = "Restore both from a copy."


def index_of(shard: Shard) -> Shard | None:
    """Find the `.idx` file beside a `.bin` file."""
    name = name_of(shard)
    return sibling(shard, name.removesuffix("bin") + "idx") if name.endswith(".bin") else None


class MegatronIndex(NamedTuple):
    shard: Shard
    dtype: np.dtype[Any]
    sequences: int
    documents: int
    """The number of documents. If the writer ended none, it is 0 and each sequence is one."""


def read_index(index: Shard, data: Shard) -> MegatronIndex:
    file = open_file(index)

    def number(dtype: str, offset: int) -> int:
        return int(file.read(offset, np.dtype(dtype).itemsize).view(dtype)[0])

    head = file.read(0, min(file.size, _HEADER.size)).tobytes()
    if len(head) < _HEADER.size or not head.startswith(MEGATRON_MAGIC):
        raise DataError(
            f"{index.path} does not start as Megatron's index does. If it is another tool's, read "
            f"{data.path} with read_npy(dtype=)."
        )
    _, version, code, sequences, bounds = _HEADER.unpack(head)
    if version != 1 or code not in _DTYPES:
        raise DataError(
            f"{index.path} has version {version} and type code {code}; only version 1 and the "
            f"integer types {list(_DTYPES)} are known. Write the tokens again as integers."
        )
    dtype, offsets = np.dtype(_DTYPES[code]), _HEADER.size + 4 * sequences
    end = offsets + 8 * (sequences + bounds)
    if not bounds or file.size not in (end, end + sequences):  # each sequence may have a mode
        raise DataError(f"{index.path} has {file.size} bytes, not {end} as it says. {_RESTORE}")
    first = number("<i8", offsets) if sequences else 0
    last = number("<i8", offsets + 8 * sequences - 8) if sequences else 0
    size = last + dtype.itemsize * (number("<i4", offsets - 4) if sequences else 0)
    if (first, size) != (0, data.size):
        raise DataError(
            f"{index.path} describes bytes {first} to {size}, but {data.path} has {data.size}. "
            + _RESTORE
        )
    covered = number("<i8", end - 8 * bounds), number("<i8", end - 8)
    if bounds > 1 and covered != (0, sequences):
        raise DataError(
            f"the documents of {index.path} cover sequences {covered[0]} to {covered[1]} of "
            f"{sequences}. Write it again, with end_document() after the last sequence."
        )
    return MegatronIndex(index, dtype, sequences, bounds - 1)


class Documents:
    """Finds the bytes of documents by their numbers."""

    def __init__(self, shards: Sequence[Shard], indexes: Sequence[MegatronIndex]) -> None:
        self._data, self._indexes = Files(shards), indexes
        self._files = Files([index.shard for index in indexes])
        self.starts = starts_of([index.documents or index.sequences for index in indexes])

    def __call__(self, ids: Ints) -> Spans:
        file, documents = place(self.starts, ids)
        start, end = np.empty((2, len(ids)), np.int64)
        for number, where in groups(file):
            start[where], end[where] = self._in_file(number, documents[where])
        return Spans(self._data, file, start, end - start)

    def lengths_of_run(self, ids: Ints) -> Ints | None:
        """Read document lengths quickly, if they are close together in one file.

        Return None if they are not, if one is not exactly one sequence, or if the index is bad.
        """
        first = int(ids.min())
        number, low = (found.item() for found in place(self.starts, np.array([first])))
        index, count = self._indexes[number], int(ids.max()) - first + 1
        if count > 2 * len(ids) or first + count > self.starts[number + 1]:
            return None
        (file := self._files[number]).check()

        def entries(array: int, dtype: str, count: int) -> NDArray[Any]:
            size, start = np.dtype(dtype).itemsize, _HEADER.size + array * index.sequences
            return file.read(start + low * size, count * size).view(dtype)

        if index.documents:
            low = int((bounds := entries(12, "<i8", count + 1))[0])
            if not 0 <= low <= index.sequences - count or (np.diff(bounds) != 1).any():
                return None
        lengths = entries(0, "<i4", count).astype(np.int64)
        offsets = entries(4, "<i8", count + (low + count < index.sequences))
        sizes = np.diff(offsets, append=self._data.shards[number].size)[:count]
        in_order = lengths.min() >= 0 and (sizes == lengths * index.dtype.itemsize).all()
        return lengths.take(ids - first) if in_order else None

    def _in_file(self, number: int, documents: Ints) -> tuple[Ints, Ints]:
        """Return the start and end offsets of these documents in one file."""
        index, data = self._indexes[number], self._data.shards[number]
        self._files[number].check()
        count, itemsize = index.sequences, index.dtype.itemsize
        lengths = partial(self._entries, number, _HEADER.size, "<i4")
        offsets = partial(self._entries, number, _HEADER.size + 4 * count, "<i8")
        bounds = partial(self._entries, number, _HEADER.size + 12 * count, "<i8")
        sequences = np.stack([documents, documents + 1])
        first, stop = sequences = bounds(sequences) if index.documents else sequences
        if first.min() >= 0 and stop.max() <= count and (first <= stop).all():
            start, end = np.where(sequences < count, offsets(sequences), data.size)
            # A document ends where the next starts, and its last sequence must end there too.
            last = end - offsets(stop - 1) == lengths(stop - 1) * np.int64(itemsize)
            inside = start.min() >= 0 and end.max() <= data.size and (start <= end).all()
            if (
                inside
                and (last | (first == stop)).all()
                and not ((start | end) & itemsize - 1).any()
            ):
                return start, end
        raise DataError(
            f"the entries of {index.shard.path} do not follow each other through {data.path}. "
            + _RESTORE
        )

    def _entries(self, number: int, array: int, dtype: str, at: Ints) -> NDArray[Any]:
        """Read the entries `at` of the index array that starts at byte offset `array`."""
        file, out = self._files[number], np.empty(at.shape, dtype)
        low, size = int(at.min()), out.itemsize
        span = int(at.max()) + 1 - low
        if file.address or span <= at.size:
            return file.read(array + low * size, span * size).view(dtype)[at - low]
        ranges = np.full(at.size, number), array + at.ravel() * size, np.full(at.size, size)
        Spans(self._files, *ranges).gather(out.reshape(-1, 1).view(np.uint8))
        return out
