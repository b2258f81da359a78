"""The fields of indexed JSON Lines. Each line is parsed once for all of them."""

from __future__ import annotations

import contextlib
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import chain, pairwise
from operator import methodcaller
from typing import Any

import numpy as np

from ..._util.arrays import Ints, Keys, place
from ...core.bad import BadSampleError
from ...core.collate import to_tensor
from ...core.dataset import Column
from ...core.field import FieldSpec
from ...core.lazy import MISSING, Lazy
from ...core.tables import read_rows
from ...storage import Files, Shard, Spans
from .index import HEAD, ROW, open_index, open_lines
from .lines import bad_line, parse, parse_strictly

_STEP = 64  # lines of a remote file that are read at once when samples are taken one by one
_KEPT_BLOCKS = 16


@dataclass
class _Block:
    """Some parsed lines, from line `first` of a `_Lines` on."""

    first: int
    rows: list[Any]
    """A dict for each line, or the message for a bad one."""
    bad: list[int] = field(default_factory=list)
    given: dict[str, int] = field(default_factory=dict)
    """For each field, the line up to which its values were given out."""

    def values(self, name: str, start: int, stop: int) -> Iterator[Iterator[Any]]:
        """Yield an iterator of the values up to the first bad line, and then raise for that."""
        at = bisect_left(self.bad, start)
        self.given[name] = end = min([stop, *self.bad[at : at + 1]])
        rows = self.rows[start - self.first : end - self.first]
        yield map(methodcaller("get", name, MISSING), rows)
        if end < stop:
            raise BadSampleError(self.rows[end - self.first])


class _Lines:
    """The lines of some samples. They are located together, and parsed a block at a time."""

    def __init__(self, reader: LineReader, ids: Ints) -> None:
        self._reader, self.ids = reader, ids
        self._blocks: dict[tuple[int, int], _Block] = {}
        self._located: tuple[Spans, Ints, int] | None = None

    @property
    def located(self) -> tuple[Spans, Ints, int]:
        """The lines' ranges, their numbers, and the size of a block: 0 if files are not mapped."""
        if self._located is None:
            spans, numbers = self._reader.locate(self.ids)
            self._located = spans, numbers, spans.count_ahead()
        return self._located

    def values(self, name: str, start: int, stop: int) -> Iterator[Iterator[Any]]:
        """Yield one field's values in parts. None is given out twice, as callers may change it."""
        size, blocks = self.located[2], self._blocks
        cuts = [*range(start - start % size, stop + size, size)] if size else [start, stop]
        for first, last in pairwise(min(cut, len(self.ids)) for cut in cuts):
            begin, block = max(start, first), blocks.get((first, last))
            if block is None or block.given.get(name, first) > begin:
                for old in list(blocks)[:-_KEPT_BLOCKS] if begin == start else ():
                    blocks.pop(old, None)  # some field is not being read
                block = blocks[first, last] = self._parse(first, last)
            yield from block.values(name, begin, min(stop, last))
            if list(block.given.values()).count(last) == self._reader.field_count:
                blocks.pop((first, last), None)

    def _parse(self, start: int, stop: int) -> _Block:
        spans, numbers, _ = self.located
        with contextlib.suppress(ValueError, RecursionError):
            return _Block(start, list(map(parse_strictly, spans[start:stop].memoryviews())))
        block = _Block(start, [])
        for at, view in enumerate(spans[start:stop].memoryviews(), start):
            try:
                block.rows.append(parse(view))
            except ValueError as cause:
                path = spans.files.shards[spans.file[at]].path
                block.rows.append(bad_line(path, numbers[at], cause))
                block.bad.append(at)
        return block


class LineReader:
    """Finds lines through the indexes."""

    def __init__(self, shards: Sequence[Shard], starts: Ints, field_count: int) -> None:
        self._files, self._indexes = Files(shards, open_lines), Files(shards, open_index)
        self._starts, self.field_count = starts, field_count
        self._taken: _Lines | None = None

    def take(self, ids: Ints) -> _Lines:
        """Plan to read some lines. The fields of one record share the plan."""
        if (lines := self._taken) is None or not (
            lines.ids is ids or np.array_equal(lines.ids, ids)
        ):
            lines = self._taken = _Lines(self, ids)
        return lines

    def locate(self, ids: Ints) -> tuple[Spans, Ints]:
        """Find the byte ranges of these samples, and the numbers of their lines."""
        file, row = place(self._starts, ids)
        rows = read_rows(self._indexes, file, len(HEAD) + row * ROW.itemsize, ROW)
        return Spans(self._files, file, rows["offset"], rows["size"].astype(np.int64)), rows["line"]

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_taken": None}


@dataclass(frozen=True)
class JsonColumn(Column):
    reader: LineReader
    name: str
    spec: FieldSpec

    def take(self, ids: Ints, keys: Keys) -> Lazy:
        return _JsonValues(self, self.reader.take(ids), 0, len(ids))


@dataclass(frozen=True)
class _JsonValues(Lazy):
    """One field of `lines[start:stop]`."""

    column: JsonColumn
    lines: _Lines
    start: int
    stop: int

    def __len__(self) -> int:
        return self.stop - self.start

    def slice(self, start: int, stop: int) -> Lazy:
        return _JsonValues(self.column, self.lines, self.start + start, self.start + stop)

    def __iter__(self) -> Iterator[Any]:
        step = self.lines.located[2] or _STEP
        for start in range(self.start, self.stop, step):
            values = self._values(start, min(start + step, self.stop))
            yield from map(float, values) if self.column.spec.dtype == "f8" else values

    def stack(self) -> Any:
        values = self._values(self.start, self.stop)
        if self.column.spec.ragged:
            return [None if value is MISSING else value for value in values]
        return to_tensor(np.fromiter(values, self.column.spec.dtype))

    def prefetch(self) -> bool:
        return self.lines.located[0][self.start : self.stop].prefetch()

    def _values(self, start: int, stop: int) -> Iterator[Any]:
        return chain.from_iterable(self.lines.values(self.column.name, start, stop))
