"""JSON Lines files as a dataset, or as a stream if they are compressed."""

from __future__ import annotations

import os
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import islice
from typing import Any, Literal

import numpy as np

from ..._util.arrays import Ints, Keys, place, starts_of
from ..._util.randomness import derive
from ..._util.threads import ordered_map
from ..._util.validate import check_choice
from ...core.bad import BAD, BadSampleError
from ...core.collate import to_tensor
from ...core.dataset import Column, Dataset, Streamed
from ...core.field import FieldSpec
from ...core.lazy import MISSING, Lazy
from ...core.tables import read_rows
from ...errors import DataError, UsageError
from ...storage import Files, Shard, Spans
from ...storage.shard import is_command, is_local
from ..compressed import open_inflated
from .index import (
    HEAD,
    ROW,
    Summary,
    bad_rows_of,
    dtype_of,
    is_compressed,
    open_index,
    open_lines,
    summary_of,
)
from .lines import bad_line, lines, parse

_PARSED = 64  # lines that are read at once when samples are taken one by one
_REMOTE_SCANS = 16


def open_jsonl(
    shards: Sequence[Shard],
    fields: Sequence[str] | None = None,
    *,
    index: bool | Literal["auto"] = "auto",
) -> Dataset | Streamed:
    """The lines of these files as samples. Without `index`, they are streamed."""
    check_choice("index", index, "auto", True, False)
    why = "" if index else "Leave out index=False."
    if index == "auto" and (first := next(filter(is_compressed, shards), None)):
        why = f"{first.path} is compressed. Unpack it, or pass index=True to have that done."
    if first := next(filter(is_command, shards), None):
        why = f"{first.path} can only be streamed. Save its output to a file."
    if why:
        if index is True:
            raise UsageError(f"index=True is impossible: {why}")
        return Streamed(shards, partial(_stream, fields=fields), why, _object_fields(shards[0]))

    summaries = _summaries(shards)
    kinds: dict[str, Counter[str]] = defaultdict(Counter)
    for summary in summaries:
        for name, counts in summary.fields.items():
            kinds[name].update(counts)
    starts = starts_of([summary.rows for summary in summaries])
    bad = sum(summary.bad for summary in summaries)
    table = _LineReader(shards, starts, list(fields or kinds))
    if bad and not kinds:  # without a column, nothing else would read the bad lines and raise
        _JsonColumn(table, "", FieldSpec(ragged=True)).read(np.arange(starts[-1]))
    dtypes = {name: dtype_of(counts, int(starts[-1]) - bad) for name, counts in kinds.items()}
    columns: dict[str, Column] = {
        name: _JsonColumn(
            table, name, FieldSpec(ragged=True) if dtype is None else FieldSpec(dtype, ())
        )
        for name, dtype in dtypes.items()
    }
    identity = derive("jsonl", *(summary.checksum for summary in summaries))
    damaged = [(shards[n], starts[n]) for n, summary in enumerate(summaries) if summary.bad]
    bad_rows = partial(_bad_rows, damaged)
    return Dataset(
        shards, starts, columns, identity=identity, has_bad_samples=bool(bad), bad_rows=bad_rows
    )


def _bad_rows(damaged: Sequence[tuple[Shard, int]]) -> Ints:
    found = [first + bad_rows_of(shard) for shard, first in damaged]
    return np.concatenate([np.empty(0, np.int64), *found])


def _object_fields(shard: Shard) -> dict[str, FieldSpec]:
    """Find the fields that hold objects in the first lines, so that batches keep those whole."""
    if is_command(shard):  # a command is not run just to look
        return {}
    try:
        rows = list(islice(_stream(shard, None), _PARSED))
    except DataError:  # it is raised when this file is read
        return {}
    names = (name for row in rows for name, value in row.items() if type(value) is dict)
    return dict.fromkeys(names, FieldSpec(whole_dicts=True))


def _summaries(shards: Sequence[Shard]) -> list[Summary]:
    # Ranks start at different files, so that they share the work of indexing.
    cut = os.getpid() * 7919 % len(shards)
    turned, threads = [*shards[cut:], *shards[:cut]], 0 if is_local(shards[0]) else _REMOTE_SCANS
    found = list(ordered_map(lambda shard: summary_of(open_index(shard)), turned, threads))
    return found[-cut:] + found[:-cut]


class _Lines:
    """The lines of some samples. They are located together, when the first is read."""

    def __init__(self, reader: _LineReader, ids: Ints) -> None:
        self._reader, self.ids = reader, ids
        self._located: tuple[Spans, Ints] | None = None

    @property
    def located(self) -> tuple[Spans, Ints]:
        self._located = self._located or self._reader.locate(self.ids)
        return self._located

    def parse(self, start: int, stop: int) -> list[Any]:
        """Parse these lines. A bad line gives its error in place of a dict."""
        spans, numbers = self.located
        rows: list[Any] = []
        for view in spans[start:stop].views():
            try:
                rows.append(parse(view))
            except ValueError as cause:
                at = start + len(rows)
                path = spans.files.shards[spans.file[at]].path
                rows.append(BadSampleError(bad_line(path, numbers[at], cause)))
        return rows


class _LineReader:
    """Reads lines through the indexes, and parses each once for all fields."""

    def __init__(self, shards: Sequence[Shard], starts: Ints, names: list[str]) -> None:
        self._files, self._indexes = Files(shards, open_lines), Files(shards, open_index)
        self._starts, self._names = starts, names
        self._taken: _Lines | None = None
        self._latest: tuple[bytes, list[Any], dict[str, bool]] = b"", [], {}

    def take(self, ids: Ints) -> _Lines:
        """Plan to read some lines. The fields of one record share the plan."""
        if (lines := self._taken) is None or lines.ids is not ids:
            lines = self._taken = _Lines(self, ids)
        return lines

    def locate(self, ids: Ints) -> tuple[Spans, Ints]:
        """Find the byte ranges of these samples, and the numbers of their lines."""
        file, row = place(self._starts, ids)
        rows = read_rows(self._indexes, file, len(HEAD) + row * ROW.itemsize, ROW)
        return Spans(self._files, file, rows["offset"], rows["size"].astype(np.int64)), rows["line"]

    def values(self, name: str, lines: _Lines, start: int, stop: int) -> Iterator[Any]:
        """The values of one field. No value is given out twice, as callers may change it."""
        key, rows, unused = self._latest
        if key != (ids := lines.ids[start:stop].tobytes()) or not unused.pop(name, False):
            rows = lines.parse(start, stop)
            self._latest = ids, rows, {other: other != name for other in self._names}
        for row in rows:
            if type(row) is not dict:
                raise BadSampleError(str(row))
            yield row.get(name, MISSING)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_taken": None, "_latest": (b"", [], {})}


@dataclass(frozen=True)
class _JsonColumn(Column):
    table: _LineReader
    name: str
    spec: FieldSpec

    def take(self, ids: Ints, keys: Keys) -> Lazy:
        return _JsonValues(self, self.table.take(ids), 0, len(ids))


@dataclass(frozen=True)
class _JsonValues(Lazy):
    """One field of `lines[start:stop]`."""

    field: _JsonColumn
    lines: _Lines
    start: int
    stop: int

    def __len__(self) -> int:
        return self.stop - self.start

    def slice(self, start: int, stop: int) -> Lazy:
        return _JsonValues(self.field, self.lines, self.start + start, self.start + stop)

    def __iter__(self) -> Iterator[Any]:
        for start in range(self.start, self.stop, _PARSED):
            values = self._values(start, min(start + _PARSED, self.stop))
            yield from map(float, values) if self.field.spec.dtype == "f8" else values

    def stack(self) -> Any:
        values = self._values(self.start, self.stop)
        if self.field.spec.ragged:
            return [None if value is MISSING else value for value in values]
        return to_tensor(np.fromiter(values, self.field.spec.dtype, len(self)))

    def prefetch(self) -> bool:
        return self.lines.located[0][self.start : self.stop].prefetch()

    def _values(self, start: int, stop: int) -> Iterator[Any]:
        return self.field.table.values(self.field.name, self.lines, start, stop)


def _stream(shard: Shard, fields: Sequence[str] | None) -> Iterator[dict[Any, Any]]:
    unseen, row = set(fields or ()), None
    with open_inflated(shard) as stream:
        for _, number, line in lines(stream, shard.path):
            try:
                row = parse(line)
            except ValueError as cause:
                yield {BAD: bad_line(shard.path, number, cause)}
                continue
            if unseen:
                unseen -= row.keys()
            yield row if fields is None else {name: row[name] for name in fields if name in row}
    if fields and row is not None and unseen == set(fields):
        raise UsageError(f"{shard.path} has no field {fields[0]!r}; choose from {list(row)}")
