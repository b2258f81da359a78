"""Locates the documents of flat token files, by a token that starts or ends each."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import partial
from typing import BinaryIO

import numpy as np

from ..._util.arrays import Ints, place, starts_of
from ...errors import DataError
from ...storage import File, Files, Shard, Spans
from ...storage.derived import derived_file
from ...storage.shard import open_file
from ..npy.header import StoredArray

_SCAN_BYTES = 8 << 20


class MarkedDocuments:
    """Finds the bytes of documents by their numbers. A machine scans each file once."""

    def __init__(
        self, shards: Sequence[Shard], arrays: Sequence[StoredArray], token: int, ends: bool
    ):
        self._data = Files(shards)
        opener = partial(_table, dict(zip(shards, arrays, strict=True)), token, ends)
        self._tables = Files(shards, opener)
        self.starts = starts_of([self._tables[n].size // 8 - 1 for n in range(len(shards))])

    def __call__(self, ids: Ints) -> Spans:
        file, number = place(self.starts, ids)
        bounds = np.empty((len(ids), 2), np.int64)
        Spans(self._tables, file, 8 * number, np.full(len(ids), 16)).gather(bounds.view(np.uint8))
        return Spans(self._data, file, bounds[:, 0], bounds[:, 1] - bounds[:, 0])


def _table(arrays: Mapping[Shard, StoredArray], token: int, ends: bool, shard: Shard) -> File:
    """Get a cached table of each document's start offset in a file, and the last one's end."""
    array = arrays[shard]
    itemsize = array.dtype.itemsize
    stop = array.offset + array.shape[0] * itemsize

    def make(out: BinaryIO) -> None:
        file, markers = open_file(shard), 0
        out.write(np.int64(array.offset).tobytes())
        for at in range(array.offset, stop, _SCAN_BYTES):
            tokens = file.read(at, min(_SCAN_BYTES, stop - at)).view(array.dtype)
            cuts = at + (np.flatnonzero(tokens == token) + ends) * itemsize
            out.write(cuts[(cuts > array.offset) & (cuts < stop)].tobytes())
            markers += len(cuts)
        if not markers and stop - array.offset > _SCAN_BYTES:
            raise DataError(f"{shard.path} never has the token {token}. Name the one that it uses.")
        if stop > array.offset:
            out.write(np.int64(stop).tobytes())

    return derived_file(shard, f"documents 1 {array.dtype.str} {token} {ends}", make)
