"""Tar files as a dataset if they have indexes, and as a stream if not."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import compress
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from ..._util import validate
from ..._util.arrays import Bytes, Ints, Keys, place, starts_of
from ..._util.randomness import derive
from ..._util.wording import option
from ...core.columns import BlobColumn, Blobs
from ...core.dataset import Column, Dataset, Streamed
from ...core.field import FieldSpec, chosen_fields
from ...core.lazy import MISSING, Lazy
from ...core.seekable import Sources
from ...core.tables import read_rows
from ...errors import DataError, UsageError
from ...storage import File, Files, Shard, Spans
from ...storage.shard import open_file
from .catalog import NoIndex, TarIndex, indexes_of
from .gaps import unlisted
from .index import CELL, TarSummary, cells_of, checks_of, unusable
from .left_out import Reporter
from .members import BLOCK, MAX_NAME, has_seal, header_hash, members, reader_of
from .merge import checked, merged, stored_fields, stream_merged
from .names import KEY, MAX_FIELDS, DottedKeys, kind_of, split_name, too_many_fields
from .patterns import with_chosen_members
from .stream import stream_samples


def open_tar(
    shards: Sequence[Shard],
    fields: Sequence[str] | None = None,
    *,
    index: bool | Literal["auto"] = "auto",
    dotted_keys: bool = False,
    merge: Mapping[str, Sequence[str]] | None = None,
) -> Dataset | Streamed:
    """Open WebDataset shards. A sample has `__key__` and the bytes of each member.

    `index=True` scans every file that has no index, however long that takes; False streams.
    """
    validate.check_choice("index", index, "auto", True, False)
    merges = checked(merge) if merge else {}
    stored = stored_fields(fields, merges)
    stream = partial(stream_samples, fields=stored, dotted_keys=dotted_keys, reporter=Reporter())
    stream = partial(stream_merged, stream, merges, fields) if merges else stream
    if not index:
        why = "index=False was passed. Leave it out, and run `shardpipes index` on large files."
        return Streamed(shards, stream, why)
    try:
        indexes = indexes_of(shards, always_scan=index != "auto", dotted_keys=dotted_keys)
    except NoIndex as why:
        if index != "auto":
            raise UsageError(f"index=True is impossible: {why}") from None
        return Streamed(shards, stream, str(why))
    return dataset_of(indexes, fields, merges)


def dataset_of(
    indexes: list[TarIndex], fields: Sequence[str] | None, merges: dict[str, tuple[str, ...]]
) -> Dataset:
    """Build the dataset of the samples that `indexes` list."""
    shards, stored = [each.tar for each in indexes], stored_fields(fields, merges)
    names = dict.fromkeys([KEY, *(name for each in indexes for name in each.fields)])
    if len(names) > MAX_FIELDS:
        raise too_many_fields(shards[0].path)
    patterns, stored = stored, stored and chosen_fields(stored, names)
    table = _MemberIndex(indexes, stored or (), expected=None if stored else frozenset(names))
    if stored and names.keys() & stored and not all(each.fields for each in indexes):
        # A DALI index that is not parsed yet may have the other fields.
        names |= dict.fromkeys(stored)
    columns: dict[str, Column] = {
        name: _MemberColumn(table, parts, FieldSpec(kind=kind_of(parts)))
        for name, parts in merged(names, merges, fields, shards[0].path).items()
    }
    dataset = Dataset(
        shards,
        table.starts,
        columns,
        nbytes=sum(shard.size for shard in shards),
        identity=derive("tar", *(each.identity for each in indexes), *map(str, merges.items())),
    ).only(fields)
    return with_chosen_members(
        dataset, patterns, stored or (), lambda name, ids: table.cells(name, ids)[1]["size"] >= 0
    )


class _MemberIndex:
    """Finds members through the indexes. A tar is first opened when one of its members is read."""

    def __init__(
        self, indexes: list[TarIndex], wanted: Sequence[str], expected: frozenset[str] | None
    ) -> None:
        self._wanted, self._reporter = wanted, Reporter()
        self._reporter.report({each.tar.path: each.left_out for each in indexes if each.left_out})
        self._indexes = {each.tar.path: each for each in indexes}
        self._expected = expected
        self._summaries: dict[str, TarSummary] = {}
        shards = [each.tar for each in indexes]
        self.starts = starts_of([each.samples for each in indexes])
        self.tars, self.indexes = Files(shards, self._open_tar), Files(shards, self._open_index)
        for each in indexes:
            if not each.samples:  # never read later, so check now that its index is not stale
                self._open_tar(each.tar)

    def cells(self, field: str, ids: Ints) -> tuple[Ints, NDArray[Any]]:
        """Return each sample's shard, and its verified cell for this field."""
        file, row = place(self.starts, ids)
        numbers, which = np.unique(file, return_inverse=True)
        summaries = [self._summary(self.tars.shards[number]) for number in numbers.tolist()]
        first = np.array([summary.cell(field) for summary in summaries], np.int64)[which]
        table = np.array([summary.cells for summary in summaries], np.int64)[which]
        cells = np.zeros(len(ids), CELL)
        cells["size"] = -1
        has = np.flatnonzero(first >= 0)
        number = first[has] + row[has]
        stored = read_rows(self.indexes, file[has], table[has] + number * CELL.itemsize, CELL)
        most = MAX_NAME if field == KEY else 1 << 60
        if (bad := (checks_of(stored, number) != stored["check"]) | (stored["size"] > most)).any():
            sample = has[bad.argmax()]
            path = self.indexes[file[sample]].path
            raise unusable(
                path, f"the entry for field {field!r} of sample {row[sample]} is damaged"
            )
        cells[has] = stored
        return file, cells

    def _summary(self, shard: Shard) -> TarSummary:
        if shard.path not in self._summaries:
            self._open_index(shard)
        return self._summaries[shard.path]

    def _open_index(self, shard: Shard) -> File:
        file, summary = self._indexes[shard.path].open()
        if self._expected and (new := sorted(set(summary.fields) - self._expected)):
            raise DataError(
                f"{shard.path} has the field {new[0]!r}, which the first DALI indexes lack. Name "
                f"the fields to read with {option('fields')}, or run `shardpipes index` on the "
                "files."
            )
        _check_dots(shard.path, file, summary, self._wanted)
        self._summaries[shard.path] = summary
        return file

    def _open_tar(self, shard: Shard) -> File:
        """Open the tar, and check that the index lists every member."""
        file, summary = open_file(shard), self._summary(shard)
        try:
            rest = members(reader_of(file), shard.path, summary.end)
            files = (member.name for member in rest if member.type == "file")
            lacking = next((name for name in files if split_name(name, summary.dotted_keys)), None)
            if not lacking and summary.left_out is None:
                self._reporter.report(
                    {shard.path: unlisted(file, self._open_index(shard), summary)}
                )
        except DataError as error:
            raise _stale(
                shard.path, f"its headers are not where the index says ({error})"
            ) from error
        if lacking:
            raise _stale(shard.path, f"the index lacks {lacking!r}")
        return file


def _check_dots(path: str, index: File, summary: TarSummary, wanted: Sequence[str]) -> None:
    """Run `DottedKeys` on each distinct set of fields among this index's samples."""
    names = [name for name in summary.fields if name != KEY]
    known = wanted or names
    if any("." in name and name.rpartition(".")[2] in known for name in names):
        dots = DottedKeys(path, wanted)
        has = cells_of(index, summary, *names)["size"].reshape(len(names), -1) >= 0
        for row in np.unique(has.T, axis=0):
            dots.check(list(compress(names, row)))


def _stale(path: str, cause: str) -> DataError:
    return DataError(
        f"{path} does not match its index: {cause}. The index is stale, or the tar is damaged or "
        "cut short. Run `shardpipes index` on it again."
    )


@dataclass(frozen=True)
class _MemberColumn(Column):
    table: _MemberIndex
    fields: list[str]
    """The stored fields to try. Each sample uses the first one that it has."""
    spec: FieldSpec

    def take(self, ids: Ints, keys: Keys) -> Lazy:
        file, cells = self.table.cells(self.fields[0], ids)
        for field in self.fields[1:]:
            if len(lacking := np.flatnonzero(cells["size"] < 0)):
                cells[lacking] = self.table.cells(field, ids[lacking])[1]
        offset, size = cells["offset"].astype(np.int64), cells["size"].astype(np.int64)
        if self.fields == [KEY]:
            return _Keys(Spans(self.table.indexes, file, offset, size), cells["seal"])
        # Each member is read with its header, so that a stale index never delivers wrong bytes.
        size = np.where(size < 0, -1, size + BLOCK)
        return _MemberBytes(Spans(self.table.tars, file, offset - BLOCK, size), cells["seal"])


@dataclass(frozen=True)
class _Sealed(Lazy):
    spans: Spans
    seals: NDArray[np.uint32]

    def __len__(self) -> int:
        return len(self.spans)

    def slice(self, start: int, stop: int) -> Lazy:
        return replace(self, spans=self.spans[start:stop], seals=self.seals[start:stop])

    def stack(self) -> Any:
        return [None if value is MISSING else value for value in self]

    def prefetch(self) -> bool:
        return self._blobs().prefetch()

    def _blobs(self) -> Blobs:
        return Blobs(BlobColumn("", self.spans.__getitem__), self.spans)

    def _views(self) -> Iterator[tuple[int, tuple[Bytes, int]]]:
        return enumerate(zip(self._blobs().borrow(), self.seals.tolist(), strict=True))


class _Keys(_Sealed):
    def __iter__(self) -> Iterator[Any]:
        for at, (view, expected) in self._views():
            if view is MISSING or header_hash(key := view.tobytes()) != expected:
                raise unusable(self.spans.files[self.spans.file[at]].path, "a key is damaged")
            yield key.decode("utf-8", "surrogateescape")


class _MemberBytes(_Sealed):
    def __iter__(self) -> Iterator[Any]:
        return (view if view is MISSING else view.tobytes() for view in self.borrow())

    def borrow(self) -> Iterator[Any]:
        for at, (view, expected) in self._views():
            if view is not MISSING and not has_seal(view[:BLOCK].tobytes(), expected):
                path = self.spans.files.shards[self.spans.file[at]].path
                raise _stale(path, f"the header at offset {self.spans.offset[at]} differs")
            yield view if view is MISSING else view[BLOCK:]

    def seekable(self) -> Lazy:
        return _MemberSources(self.spans, self.seals)


class _MemberSources(_Sealed):
    def __iter__(self) -> Iterator[Any]:
        spans = self.spans
        headers = _MemberBytes(replace(spans, size=np.minimum(spans.size, BLOCK)), self.seals)
        bodies = Sources(replace(spans, offset=spans.offset + BLOCK, size=spans.size - BLOCK))
        return (body for _, body in zip(headers.borrow(), bodies, strict=True))

    def prefetch(self) -> bool:
        return Sources(self.spans).prefetch()
