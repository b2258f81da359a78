"""Lays encoded samples out as one shard, in bounded memory."""

from __future__ import annotations

import tempfile
from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import numpy as np
import xxhash

from ..._util.arrays import Bytes, Ints, starts_of
from .schema import Field, Schema
from .shard import ABSENT, ALIGN, HEADER, Regions, pack_footer

_COPY_BYTES = 1 << 20
_SPOOL_BYTES = 4 << 20  # memory for all fields together; the rest is spooled to disk
_MEAN_RUN = 8  # shorter runs are found about as quickly by reading the values


@dataclass(frozen=True)
class PackedValues:
    """The stored bytes of one field, for one or more consecutive samples."""

    data: Bytes
    sizes: Ints | None = None
    """Each value's size, or -1 where the sample lacks it. None for a fixed field."""


@dataclass(frozen=True)
class Block:
    """Consecutive samples, field by field."""

    start: int
    """The index of the first sample in the whole input."""
    count: int
    fields: Sequence[PackedValues]
    warnings: frozenset[str] = frozenset()
    """Warnings about how these samples were stored."""

    def digest(self, *, last: bool = False) -> bytes:
        """Hash the first sample, or the last one."""
        digest = xxhash.xxh3_64()
        for values in self.fields:
            total = len(values.data)
            size = total // self.count if values.sizes is None else int(values.sizes[-last])
            digest.update(b"%d:" % size)
            digest.update(
                (values.data[total - size :] if last else values.data[: max(size, 0)]).data
            )
        return digest.digest()


def edges_of(first: bytes, last: bytes) -> str:
    """Hash the digests of a shard's first and last samples, for its footer."""
    return xxhash.xxh3_64_hexdigest(first + last)


class _Body:
    """Writes to the shard, hashing each page as it passes."""

    def __init__(self, file: IO[bytes], page: int) -> None:
        self._file, self._page = file, page
        self._hash = xxhash.xxh3_64()
        self._table = bytearray()
        self.size = 0

    def write(self, data: Any) -> None:
        view = memoryview(data)
        self._file.write(view)
        while len(view):
            room = self._page - self.size % self._page
            self._hash.update(view[:room])
            self.size += min(room, len(view))
            if len(view) >= room:
                self._end_page()
            view = view[room:]

    def append(self, spool: IO[bytes] | None) -> tuple[int, int]:
        """Copy a spool into a new region. Return the region's offset and size."""
        if spool is None:
            return 0, 0
        self.align()
        start = self.size
        spool.seek(0)
        while data := spool.read(_COPY_BYTES):
            self.write(data)
        return start, self.size - start

    def align(self) -> None:
        self.write(bytes(-self.size % ALIGN))

    def close(self) -> bytes:
        """End the last page, and return the checksums of all pages."""
        self.align()
        if self.size % self._page:
            self._end_page()
        return bytes(self._table)

    def _end_page(self) -> None:
        self._table += self._hash.intdigest().to_bytes(8, "little")
        self._hash.reset()


class _FieldBuilder:
    """The regions of one field, while a shard is being built."""

    def __init__(
        self, field: Field, data: IO[bytes] | _Body, index: IO[bytes], runs: IO[bytes]
    ) -> None:
        self.field, self.data, self.size = field, data, 0
        self.index = None if field.type == "fixed" else index
        self._runs = runs
        self._last: Any = ()  # equal to no value
        index.write(bytes(8))

    def add(self, values: PackedValues, row: int) -> None:
        self.data.write(values.data.data)
        if values.sizes is not None and self.index:
            ends = self.size + np.maximum(values.sizes, 0).cumsum()
            self.index.write(np.where(values.sizes < 0, ends | ABSENT, ends).data)
        self.size += len(values.data)
        if self.field.has_runs:
            self._runs.write((row + self._run_starts(values)).data)

    def runs(self, count: int) -> IO[bytes] | None:
        """Return the spool of run starts, if they are worth storing."""
        return self._runs if 0 < self._runs.tell() // 8 * _MEAN_RUN <= count else None

    def _run_starts(self, values: PackedValues) -> Ints:
        if values.sizes is None:
            items = values.data.view(f"u{self.field.row_bytes}")
            first, last, differs = items.item(0), items.item(-1), items[1:] != items[:-1]
        else:
            sizes, data = values.sizes, values.data.tobytes()
            at, differs = starts_of(np.maximum(sizes, 0)).tolist(), sizes[1:] != sizes[:-1]
            alike = np.flatnonzero(~differs).tolist()  # only values of one size can be equal
            differs[alike] = [data[at[n] : at[n + 1]] != data[at[n + 1] : at[n + 2]] for n in alike]
            first = None if sizes[0] < 0 else data[: at[1]]
            last = None if sizes[-1] < 0 else data[at[-2] :]
        starts, self._last = np.append(first != self._last, differs), last
        return np.flatnonzero(starts)


def build_shard(path: Path, schema: Schema, blocks: Iterable[Block], largest: int) -> None:
    """Write `blocks` to `path`. Field number `largest` is written directly, the others spooled."""
    with ExitStack() as stack:
        file = stack.enter_context(open(path, "wb"))
        room = max(_SPOOL_BYTES // len(schema.fields), 64 << 10)

        def spool() -> IO[bytes]:
            return stack.enter_context(tempfile.SpooledTemporaryFile(room, dir=str(path.parent)))

        body = _Body(file, schema.page)
        body.write(HEADER)
        columns = [
            _FieldBuilder(field, body if number == largest else spool(), spool(), spool())
            for number, field in enumerate(schema.fields)
        ]
        count, first, last = 0, b"", b""
        for block in blocks:
            for column, values in zip(columns, block.fields, strict=True):
                column.add(values, count)
            count += block.count
            first, last = first or block.digest(), block.digest(last=True)
        # Indexes are stored together, next to the checksums: a remote reader needs those first.
        data = [
            (ALIGN, c.size) if isinstance(c.data, _Body) else body.append(c.data) for c in columns
        ]
        regions = [
            Regions(*where, *body.append(column.index), *body.append(column.runs(count)))
            for column, where in zip(columns, data, strict=True)
        ]
        table = body.close()
        hashes = {"table": xxhash.xxh3_64_hexdigest(table), "edges": edges_of(first, last)}
        file.write(
            table + pack_footer(schema, count=count, body=body.size, regions=regions, **hashes)
        )
