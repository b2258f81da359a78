"""From paged shards to a Dataset."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import xxhash

from ..._util.arrays import Ints, Keys, place, starts_of
from ..._util.threads import ordered_map
from ...core.columns import ArrayColumn, BlobColumn
from ...core.dataset import Column, Dataset
from ...core.field import FieldSpec
from ...errors import DataError
from ...storage import Spans
from ...storage.shard import Shard, name_of, open_file, sibling
from .manifest import MANIFEST, UNFINISHED, Manifest, read_manifest, unfinished
from .pages import PagedFiles
from .schema import DTYPES, Field, Schema
from .shard import ABSENT, RESTORE, Entry, read_footer

_SCAN = 1 << 18


def open_paged(shards: Sequence[Shard]) -> Dataset:
    """The samples of these shards: all or some of a dataset's, or those of several alike."""
    schemas, entries = zip(*_describe(shards), strict=True)
    for shard, schema in zip(shards, schemas, strict=True):
        if schema is not schemas[0] and schema != schemas[0]:
            raise DataError(
                f"{shard.path} ({schema}) and {shards[0].path} ({schemas[0]}) differ in their "
                "fields. Read them with a pipe each, and join those with concat or mix."
            )
    return assemble(PagedFiles(shards, entries, schemas[0].page), schemas[0], entries)


def assemble(files: PagedFiles, schema: Schema, entries: Sequence[Entry]) -> Dataset:
    """The Dataset of shards whose entries are known."""
    starts = starts_of([entry.count for entry in entries])
    regions = np.array([entry.regions for entry in entries], np.int64).transpose(1, 2, 0).copy()
    columns = {
        field.name: _column(Locator(files, starts, field, field.row_bytes, *where))
        for field, where in zip(schema.fields, regions, strict=True)
    }
    identity = xxhash.xxh3_64_intdigest(np.array([e.digest for e in entries], "<u8").data)
    return Dataset(files.shards, starts, columns, sum(entry.size for entry in entries), identity)


def _describe(shards: Sequence[Shard]) -> Iterator[tuple[Schema, Entry]]:
    """Each shard's schema and entry: from its folder's manifest, or else from its footer."""
    folders = [shard.path.partition("?")[0].rpartition("/")[0] for shard in shards]
    manifests = {
        folder: _manifest_beside(shard)
        for folder, shard in dict(zip(folders, shards, strict=True)).items()
    }
    unlisted = [s for folder, s in zip(folders, shards, strict=True) if manifests[folder] is None]
    footers = ordered_map(
        lambda s: read_footer(open_file(s)), unlisted, min(16, len(unlisted) // 2)
    )
    for folder, shard in zip(folders, shards, strict=True):
        if manifest := manifests[folder]:
            yield manifest.schema, _listed(manifest, shard)
        else:
            footer = next(footers)
            yield footer.schema, footer.entry


def _manifest_beside(shard: Shard) -> Manifest | None:
    if manifest := sibling(shard, MANIFEST):
        return read_manifest(manifest)
    if marker := sibling(shard, UNFINISHED):
        raise unfinished(marker)
    return None


def _listed(manifest: Manifest, shard: Shard) -> Entry:
    entry = manifest.entries.get(name_of(shard))
    if entry is None:
        raise DataError(
            f"{shard.path} is not in the manifest beside it: it belongs to an unfinished write or "
            "to another dataset. Name the folder instead, or move the file to a folder of its own."
        )
    if entry.size != shard.size:
        raise DataError(
            f"{shard.path} has {shard.size} bytes, and its manifest says {entry.size}. {RESTORE}"
        )
    return entry


@dataclass(frozen=True)
class Locator:
    """Finds the bytes of one field. Its arrays are those of `Regions`, with a value a shard."""

    files: PagedFiles
    starts: Ints
    field: Field
    row_bytes: int
    data: Ints
    data_size: Ints
    offsets: Ints
    offsets_size: Ints
    runs: Ints
    runs_size: Ints

    def __call__(self, ids: Ints, keys: Keys | None = None) -> Spans:
        shard, row = place(self.starts, ids)
        if self.row_bytes:
            offset = self.data[shard] + row * self.row_bytes
            return Spans(self.files, shard, offset, np.full(len(ids), self.row_bytes))
        entries = Spans(self.files, shard, self.offsets[shard] + 8 * row, np.full(len(ids), 16))
        bounds = np.empty((len(ids), 2), np.int64)
        self.files.approach(entries)
        entries.gather(bounds.view(np.uint8))
        start, stop = (bounds & ~ABSENT).T
        if (wrong := (start > stop) | (stop > self.data_size[shard])).any():
            raise self._impossible(shard[wrong.argmax()], "index")
        size = np.where(bounds[:, 1] < 0, -1, stop - start)
        return Spans(self.files, shard, self.data[shard] + start, size)

    def run_starts(self) -> Iterator[tuple[int, Ints | None]]:
        """Each shard's number, with the rows at which its runs start if it has recorded them."""
        spans = Spans(self.files, np.arange(len(self.runs)), self.runs, self.runs_size)
        self.files.want(spans)
        for shard, count in enumerate(np.diff(self.starts).tolist()):
            if not self.runs_size[shard]:
                yield shard, None
                continue
            (view,) = spans[shard : shard + 1].views()
            rows = view.view(np.int64)
            if rows[0] or rows[-1] >= count or (rows[1:] <= rows[:-1]).any():
                raise self._impossible(shard, "list of runs")
            yield shard, rows

    def _impossible(self, shard: int, what: str) -> DataError:
        path = self.files.shards[shard].path
        return DataError(f"{path}: the {what} of {self.field.name!r} is impossible. {RESTORE}")


class _Runs(Column):
    """Tells where the value changes without reading every value."""

    def changes(self, count: int) -> Ints:
        locator: Locator = vars(self)["locate"]
        seams = locator.starts[1:-1]
        found = [seams[self._differ(np.stack([seams - 1, seams], axis=1).ravel())[::2]]]
        for shard, rows in locator.run_starts():
            first, stop = locator.starts[shard : shard + 2].tolist()
            if rows is not None:
                found.append(first + rows[1:])
                continue
            for start in range(first, stop - 1, _SCAN):
                ids = np.arange(start, min(start + _SCAN + 1, stop))
                found.append(ids[1:][self._differ(ids)])
        changes = np.concatenate(found)
        changes.sort(kind="stable")
        return changes[: np.searchsorted(changes, count)]

    def _differ(self, ids: Ints) -> Ints:
        """Whether each of these samples but the first differs from the one before it."""
        lazy = self.take(ids, ids.astype(np.uint64))
        lazy.prefetch()
        batch = lazy.stack()
        values = np.array(batch, object) if isinstance(batch, list) else batch.numpy()
        differs: Ints = values[1:] != values[:-1]
        return differs


class _ArrayRuns(_Runs, ArrayColumn):
    pass


class _BlobRuns(_Runs, BlobColumn):
    pass


def _column(locator: Locator) -> Column:
    field = locator.field
    if field.type == "fixed":
        arrays = _ArrayRuns if field.has_runs else ArrayColumn
        return arrays(
            FieldSpec(DTYPES[field.dtype], field.shape, kind=field.kind), locator, in_order=True
        )
    blobs = _BlobRuns if field.has_runs else BlobColumn
    return blobs(field.name, locator, field.parser(), FieldSpec(ragged=True, kind=field.kind))
