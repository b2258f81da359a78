"""Samples that are stored as they are computed, in any order and by any number of processes.

Each process appends to a file of its own, so this also works on a network mount. A file is a series
of records, all of little-endian 64-bit numbers and bytes:

    head     the count of samples, and a checksum of the table
    table    for each sample, its number and the size of its row
    rows     for each sample, a checksum of the rest, the size of each field, and their bytes

A record that a kill has cut short is ignored, and a damaged row counts as missing.
"""

from __future__ import annotations

import contextlib
import os
import struct
import uuid
from collections.abc import Iterator, Sequence
from itertools import pairwise
from pathlib import Path

import numpy as np
from xxhash import xxh3_64_digest

from .._util.arrays import Ints, groups, starts_of
from ..formats.paged.builder import Block, PackedValues
from ..formats.paged.schema import Schema

SUFFIX = ".journal"
_HEAD = struct.Struct("<Q8s")
_PLACE = np.dtype([("file", np.int32), ("size", np.int64), ("offset", np.int64)])


class Journal:
    """One process's view of the journals in a folder."""

    def __init__(self, folder: Path, count: int) -> None:
        self.missing = count
        """How many samples are in no journal, as far as this process has seen."""
        self._folder, self._own = folder, uuid.uuid4().hex + SUFFIX
        self._places = np.zeros(count, _PLACE)  # the size is 0 for a missing sample
        self._names: list[str] = []
        self._scanned: dict[str, int] = {}

    def lacking(self, ids: Ints) -> Ints:
        lacking: Ints = ids[self._places["size"][ids] == 0]
        return lacking

    def read(self, ids: Ints) -> dict[int, bytes]:
        """Read the rows of these distinct samples, skipping missing and damaged ones."""
        ids = ids[self._places["size"][ids] > 0]
        rows, places = {}, self._places[ids]
        for number, where in groups(places["file"].astype(np.int64)):
            path = self._folder / self._names[number]
            # Journals are deleted once the dataset is whole.
            with contextlib.suppress(OSError), open(path, "rb", buffering=0) as file:
                for id_, (_, size, at) in zip(
                    ids[where].tolist(), places[where].tolist(), strict=True
                ):
                    row = os.pread(file.fileno(), size, at)
                    if xxh3_64_digest(memoryview(row)[8:], id_) == row[:8]:
                        rows[id_] = row
        if len(rows) < len(ids):
            self._places["size"][[id_ for id_ in ids.tolist() if id_ not in rows]] = 0
            self.missing += len(ids) - len(rows)
        return rows

    def append(self, ids: Ints, block: Block) -> dict[int, bytes]:
        """Store these distinct samples, and return their rows."""
        rows = dict(zip(ids.tolist(), _rows_of(ids, block), strict=True))
        table = np.array([ids, list(map(len, rows.values()))], "<i8").T.tobytes()
        record = b"".join([_HEAD.pack(len(ids), xxh3_64_digest(table)), table, *rows.values()])
        # If the write fails, switch to a new file: nothing may follow a truncated record.
        name, self._own = self._own, uuid.uuid4().hex + SUFFIX
        with open(self._folder / name, "ab") as file:
            file.write(record)
        self._own = name
        self._scan(name)
        return rows

    def refresh(self) -> None:
        """Scan the records that other processes have appended."""
        for name in os.listdir(self._folder):
            if name.endswith(SUFFIX) and name != self._own:
                self._scan(name)

    def _scan(self, name: str) -> None:
        if name not in self._scanned:
            self._names.append(name)
        number, at = self._names.index(name), self._scanned.setdefault(name, 0)
        with contextlib.suppress(OSError), open(self._folder / name, "rb", buffering=0) as file:
            end = os.fstat(descriptor := file.fileno()).st_size
            while at + _HEAD.size < end:
                count, checksum = _HEAD.unpack(os.pread(descriptor, _HEAD.size, at))
                if (first := at + _HEAD.size + 16 * count) > end:
                    return
                table = os.pread(descriptor, 16 * count, at + _HEAD.size)
                if xxh3_64_digest(table) != checksum:
                    return
                ids, sizes = np.frombuffer(table, "<i8").reshape(-1, 2).T
                offsets = first + starts_of(sizes)
                if offsets[-1] > end:
                    return
                self.missing -= len(self.lacking(ids))
                for field, values in zip(
                    _PLACE.names or (), (number, sizes, offsets[:-1]), strict=True
                ):
                    self._places[field][ids] = values
                at = self._scanned[name] = int(offsets[-1])


def _rows_of(ids: Ints, block: Block) -> Iterator[bytes]:
    count = block.count
    sizes = [
        np.full(count, len(v.data) // count) if v.sizes is None else v.sizes for v in block.fields
    ]
    columns = [
        _cut(values.data.tobytes(), starts_of(np.maximum(each, 0)))
        for values, each in zip(block.fields, sizes, strict=True)
    ]
    heads = _cut(np.array(sizes, "<i8").T.tobytes(), 8 * len(sizes) * np.arange(count + 1))
    for id_, row in zip(
        ids.tolist(), map(b"".join, zip(heads, *columns, strict=True)), strict=True
    ):
        yield xxh3_64_digest(row, id_) + row


def _cut(data: bytes, bounds: Ints) -> list[bytes]:
    return [data[start:stop] for start, stop in pairwise(bounds.tolist())]


def block_of(rows: Sequence[bytes], schema: Schema, start: int = 0) -> Block:
    """Convert journal rows to a block, which stores its values field by field."""
    first = 8 + 8 * len(schema.fields)
    sizes = np.frombuffer(b"".join([row[8:first] for row in rows]), "<i8").reshape(len(rows), -1)
    ends = first + np.maximum(sizes, 0).cumsum(1)
    fields = []
    for field, size, end in zip(schema.fields, sizes.T, ends.T, strict=True):
        spans = zip(rows, (end - np.maximum(size, 0)).tolist(), end.tolist(), strict=True)
        data = np.frombuffer(b"".join([row[a:b] for row, a, b in spans]), np.uint8)
        fields.append(PackedValues(data, None if field.type == "fixed" else size.copy()))
    return Block(start, len(rows), fields)
