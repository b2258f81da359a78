"""Checks every byte of a shard, and tells which samples the damage affects."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import xxhash

from ..._util.arrays import Ints, Range, merge_ranges
from ...errors import DataError
from ...storage import File
from ...storage.shard import Shard, open_file
from .pages import damaged_pages
from .schema import Field, Schema
from .shard import ABSENT, Regions, ShardEntry, read_footer, table_bytes

_ROWS = 1 << 18
_AHEAD_BYTES = 32 << 20
_MOST_FAULTS = 64  # a failed read may take seconds; with more, the whole shard counts as lost


@dataclass(frozen=True)
class Damage:
    cause: str
    rows: list[Range]
    """The shard's samples that are lost, as half-open ranges. Damage to padding loses none."""
    page: int | None = None
    fields: tuple[str, ...] = ()


def examine(shard: Shard, schema: Schema, entry: ShardEntry) -> list[Damage]:
    """List all damage to `shard`, checking it against its manifest `entry`."""
    everything, faults = [(0, entry.count)], dict[int, str]()
    if shard.size != entry.size:
        return [Damage(f"it has {shard.size} bytes, not {entry.size}", everything)]
    try:
        file = open_file(shard, checksummed=True, mapped=False)
        pages = np.fromiter(_bad_pages(file, entry.body, schema.page, faults), np.int64)
        found = _lost_samples(file, schema, entry, pages, faults) if len(pages) else []
        table = file.read(entry.body, table_bytes(entry.body, schema.page))
    except DataError as error:
        return [Damage(str(error), everything)]
    try:
        footer = read_footer(file)
    except DataError:
        return [*found, Damage("its footer is damaged", [])]
    if (footer.schema, footer.entry) != (schema, entry):
        return [Damage("it is not the shard that the manifest lists", everything)]
    if not found and xxhash.xxh3_64_hexdigest(table.data) != footer.table:
        return [Damage("its pages belong to another shard", everything)]
    return found


def _bad_pages(file: File, body: int, page: int, faults: dict[int, str]) -> Iterator[int]:
    file.request(np.array([body]), np.array([file.size - body]))
    for start in range(0, body, _AHEAD_BYTES):
        stop = min(start + _AHEAD_BYTES, body)
        file.request(np.array([start]), np.array([stop - start]))
        file.check()
        yield from _among(file, body, page, range(start // page, -(-stop // page)), faults)


def _among(file: File, body: int, page: int, pages: range, faults: dict[int, str]) -> list[int]:
    """List the bad pages among `pages`. Unreadable ones are found by bisection."""
    try:
        return list(damaged_pages(file, body, page, pages))
    except DataError as error:
        file.check()
        if len(faults) >= _MOST_FAULTS:
            raise
        if len(pages) == 1:
            faults[pages[0]] = getattr(error.__cause__, "strerror", None) or str(error)
            return list(pages)
    halves = pages[: len(pages) // 2], pages[len(pages) // 2 :]
    return [bad for half in halves for bad in _among(file, body, page, half, faults)]


def _lost_samples(
    file: File, schema: Schema, entry: ShardEntry, pages: Ints, faults: dict[int, str]
) -> list[Damage]:
    hits: list[list[tuple[str, Range]]] = [[] for _ in pages]
    for field, at in zip(schema.fields, entry.regions, strict=True):
        for start in range(0, entry.count, _ROWS):
            chunk = np.arange(start, min(start + _ROWS, entry.count))
            for rows, low, high in _extents(file, field, at, chunk, pages, schema.page):
                first = np.searchsorted(high, pages * schema.page, side="right")
                stop = np.searchsorted(low, (pages + 1) * schema.page)
                for n in np.flatnonzero(first < stop).tolist():
                    hits[n].append((field.name, (int(rows[first[n]]), int(rows[stop[n] - 1]) + 1)))
    return [
        Damage(
            f"page {page}, at offset {page * schema.page}, "
            + (
                f"cannot be read: {faults[page]}"
                if page in faults
                else "does not match its checksum"
            ),
            merge_ranges(rows for _, rows in hit),
            page,
            tuple(dict.fromkeys(name for name, _ in hit)),
        )
        for page, hit in zip(pages.tolist(), hits, strict=True)
    ]


def _extents(
    file: File, field: Field, at: Regions, rows: Ints, bad: Ints, page: int
) -> Iterator[tuple[Ints, Ints, Ints]]:
    """Yield the byte ranges that these rows depend on, as ascending (rows, starts, stops)."""
    if field.type == "fixed":
        start = at.data + rows * field.row_bytes
        yield rows, start, start + field.row_bytes
        return
    start = at.offsets + 8 * rows
    yield rows, start, start + 16
    bounds = at.data + (file.read(int(start[0]), 8 * len(rows) + 8).view(np.int64) & ~ABSENT)
    trusted = ~np.isin(start // page, bad) & ~np.isin((start + 8) // page, bad)
    kept = np.flatnonzero(trusted & (bounds[1:] > bounds[:-1]))
    yield rows[kept], bounds[kept], bounds[kept + 1]
