"""Finds values in MDS shards, which hold a count, offsets, the settings and the samples."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from ..._util.arrays import Ints, Keys, place, starts_of
from ..._util.randomness import derive
from ..._util.wording import option
from ...core.columns import ArrayColumn, BlobColumn
from ...core.dataset import Column, Dataset
from ...core.field import FieldSpec
from ...core.mixed import MixedColumn, common_dtype
from ...core.tables import read_rows
from ...errors import DataError, UsageError
from ...storage import File, Files, Shard, Spans
from ...storage.shard import open_file
from .encodings import Fixed, encoding_named, value_type
from .index import INDEX, Columns, MdsEntry, ShardFile, entries_of
from .unpack import check_packing, unpacked

_BOUNDS = np.dtype(("<u4", (2,)))


def open_mds(
    shards: Sequence[Shard], fields: Sequence[str] | None = None, *, allow_pickle: bool = False
) -> Dataset:
    """Open MDS shards as a dataset. No shard's file is opened until it is read.

    A column is refused, unless `fields` leaves it out, if it holds pickles, has an unknown
    encoding, or gives other values in some shards than in others.
    """
    listed = entries_of(shards)
    entries = [entry for entry, _ in listed]
    for shard, (entry, form) in zip(shards, listed, strict=True):
        if form is entry.packed:
            check_packing(shard, entry)
    files, starts = _ShardFiles(shards, listed), starts_of([entry.samples for entry in entries])
    # The first shard of each set of columns. Empty shards are ignored.
    firsts: dict[Columns, int] = {}
    for number, entry in enumerate(entries):
        if entry.samples or not starts[-1]:
            firsts.setdefault(entry.columns, number)
    layouts = [_SampleLayout(files, starts, entries, first) for first in firsts.values()]
    numbers = {columns: number for number, columns in enumerate(firsts)}
    layout_of = np.array([numbers.get(entry.columns, 0) for entry in entries])
    columns = {}
    for name in dict.fromkeys(name for layout in layouts for name in layout.names):
        try:
            columns[name] = _column(name, layouts, layout_of, allow_pickle)
        except (DataError, UsageError):
            if fields is None or name in fields:
                raise
    return Dataset(
        shards,
        starts,
        columns,
        nbytes=sum(shard.size for shard in shards),
        identity=derive(
            "mds",
            str(entries[0].columns),
            *(f"{e.samples} {e.plain.size} {sorted(e.plain.hashes.items())}" for e in entries),
        ),
        block=max((entry.samples for entry in entries if entry.packed), default=0),
    )


def _column(name: str, layouts: list[_SampleLayout], layout_of: Ints, allow_pickle: bool) -> Column:
    if len(layouts) == 1:
        return layouts[0].column(name, allow_pickle)
    first, parts = layouts[0], []
    for layout in layouts:
        if name in first.names and name in layout.names:
            parts.append(layout.column(name, allow_pickle))
            dtypes = [part.spec.dtype for part in parts if part.spec.dtype is not None]
            spec = replace(parts[0].spec, dtype=common_dtype(dtypes) if dtypes else None)
            alike = value_type(layout.encoding(name)) == value_type(first.encoding(name))
            if alike and (spec.dtype is not None or not dtypes):
                continue
        other = layout if name in first.names else next(x for x in layouts if name in x.names)
        raise DataError(
            f"{other.path} has other columns than {first.path}: {name!r} is "
            f"{other.encoding(name)} in one and {first.encoding(name)} in the other. Leave it out "
            f"with {option('fields')}, or read them as two pipes."
        )
    return MixedColumn(spec, parts, first.starts, layout_of)


class _ShardFiles(Files):
    """Opens shards in their plain form, decompressing them if needed."""

    def __init__(self, shards: Sequence[Shard], listed: list[tuple[MdsEntry, ShardFile]]) -> None:
        super().__init__(shards, self._open_plain)
        self._listed = {shard.path: found for shard, found in zip(shards, listed, strict=True)}
        for shard, (entry, _) in zip(shards, listed, strict=True):
            if not entry.samples:  # never read later, so check it against the index now
                self._open_plain(shard)

    def _open_plain(self, shard: Shard) -> File:
        entry, form = self._listed[shard.path]
        file = unpacked(shard, entry) if form is entry.packed else open_file(shard)
        (count,) = np.frombuffer(file.read(0, 4), "<u4")
        (end,) = np.frombuffer(file.read(4 + 4 * entry.samples, 4), "<u4")
        if (count, end) != (entry.samples, entry.plain.size):
            raise DataError(
                f"{shard.path} does not hold the {entry.samples} samples that {INDEX} announces. "
                "One of them is damaged or replaced; restore it from a copy."
            )
        return file


class _SampleLayout:
    """Locates values in samples. A sample stores its variable columns' lengths, then all values."""

    def __init__(self, files: Files, starts: Ints, entries: list[MdsEntry], first: int) -> None:
        """Describe the shards that have the same columns as shard number `first`."""
        self.files, self.starts, self.columns = files, starts, entries[first].columns
        self.path = files.shards[first].path
        self.names = {name: number for number, (name, _, _) in enumerate(self.columns)}
        self._ends = np.array([entry.plain.size for entry in entries])
        self._sizes = np.array([size or 0 for _, _, size in self.columns])
        self._variable = [n for n, (_, _, size) in enumerate(self.columns) if size is None]
        self._last: tuple[Ints, Ints, Ints] | None = None

    def encoding(self, name: str) -> str:
        return self.columns[self.names[name]][1] if name in self.names else "missing"

    def column(self, name: str, allow_pickle: bool) -> Column:
        _, text, size = self.columns[number := self.names[name]]
        where = f"{self.path}: column {name!r}"
        encoding = encoding_named(text)
        if encoding is None:
            raise DataError(
                f"{where} has the unknown encoding {text[:100]!r}. Leave it out with "
                f"{option('fields')}, or write it again as bytes."
            )
        if encoding.size != size:
            raise DataError(f"{where} has a size of {size} in {INDEX}, which does not fit {text}.")
        if text == "pkl" and not allow_pickle:
            raise UsageError(
                f"{where} holds pickles, which can run any code. Pass "
                f"{option('allow_pickle', True)} if you trust the files, or leave it out with "
                f"{option('fields')}."
            )
        locate = partial(self.locate, number)
        if isinstance(encoding, Fixed):
            return ArrayColumn(FieldSpec(encoding.dtype, encoding.shape), locate)
        return BlobColumn(name, locate, encoding.parse, FieldSpec(ragged=True, kind=encoding.kind))

    def locate(self, column: int, ids: Ints, keys: Keys | None = None) -> Spans:
        last = self._last  # every column asks for the same samples in turn
        if last is None or not np.array_equal(last[0], ids):
            last = self._last = (ids.copy(), *self._edges(ids))
        _, file, edges = last
        return Spans(self.files, file, edges[column], edges[column + 1] - edges[column])

    def _edges(self, ids: Ints) -> tuple[Ints, Ints]:
        """Return each sample's shard, and for each column the offsets at which its values start."""
        file, row = place(self.starts, ids)
        start, stop = read_rows(self.files, file, 4 + 4 * row, _BOUNDS).T.astype(np.int64)
        head = 4 * len(self._variable)
        table_end = 4 * (self.starts[file + 1] - self.starts[file] + 2)
        self._refuse(
            (start < table_end) | (start + head > stop) | (stop > self._ends[file]), file, row
        )
        steps = np.empty((len(self.columns) + 1, len(ids)), np.int64)
        steps[0], steps[1:] = start + head, self._sizes[:, None]
        if head:
            lengths = np.dtype(("<u4", (len(self._variable),)))
            steps[1:][self._variable] = read_rows(self.files, file, start, lengths).T
        edges = steps.cumsum(axis=0)
        self._refuse(edges[-1] != stop, file, row)
        return file, edges

    def _refuse(self, bad: np.ndarray, file: Ints, row: Ints) -> None:
        if bad.any():
            raise DataError(
                f"{self.files.shards[file[bad.argmax()]].path}, sample {row[bad.argmax()]}: its "
                "offsets and lengths do not add up. The shard is damaged; restore it from a copy."
            )
