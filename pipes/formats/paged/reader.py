"""Builds a `Dataset` from paged shards."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import xxhash

from ..._util.arrays import starts_of
from ...core.dataset import Dataset
from ...core.patch import fields_to_cut, patch_from
from ...core.patched import cut
from ...errors import DataError
from ...storage.shard import Shard, map_shards, name_of, open_file, sibling
from .boxes import boxes_of
from .classes import LABEL, Names, read_classes
from .columns import Locator, column_of
from .manifest import MANIFEST, UNFINISHED, Manifest, read_manifest, unfinished
from .numbers import with_joined_numbers
from .pages import PagedFiles
from .schema import Schema
from .shard import RESTORE, ShardEntry, read_footer


def open_paged(
    shards: Sequence[Shard], fields: Sequence[str] | None = None, *, patch: Any = None
) -> Dataset:
    """Open all or some shards of a dataset, or the shards of several with the same schema."""
    schemas, entries = zip(*_describe(shards), strict=True)
    for shard, schema in zip(shards, schemas, strict=True):
        if schema is not schemas[0] and schema != schemas[0]:
            raise DataError(
                f"{shard.path} ({schema}) and {shards[0].path} ({schemas[0]}) differ in their "
                "fields. Read them with a pipe each, and join those with concat or mix."
            )
    schema = schemas[0]
    labelled = any(field.name == LABEL for field in schema.fields)
    classes = read_classes({_folder(s): s for s in shards}.values()) if labelled else None
    dataset = assemble(PagedFiles(shards, entries, schema.page), schema, entries, classes)
    if (patch := patch_from(patch)) is None:
        return dataset
    boxes = map(boxes_of, (chosen := dataset.only(fields_to_cut(fields, patch)).columns).values())
    return cut(dataset, patch, {name: b for name, b in zip(chosen, boxes, strict=True) if b})


def assemble(
    files: PagedFiles, schema: Schema, entries: Sequence[ShardEntry], classes: Names | None
) -> Dataset:
    """Build the `Dataset` of shards whose entries are known."""
    starts = starts_of([entry.count for entry in entries])
    regions = np.array([entry.regions for entry in entries], np.int64).transpose(1, 2, 0).copy()
    columns = {
        field.name: column_of(
            Locator(files, starts, field, field.row_bytes, *where),
            classes if field.name == LABEL else None,
        )
        for field, where in zip(schema.fields, regions, strict=True)
    }
    identity = xxhash.xxh3_64_intdigest(np.array([e.digest for e in entries], "<u8").data)
    dataset = Dataset(files.shards, starts, columns, sum(e.size for e in entries), identity)
    return with_joined_numbers(dataset, schema.page)


def _describe(shards: Sequence[Shard]) -> Iterator[tuple[Schema, ShardEntry]]:
    """Yield each shard's schema and entry, from its folder's manifest or else from its footer."""
    folders = list(map(_folder, shards))
    manifests = {
        folder: _manifest_beside(shard)
        for folder, shard in dict(zip(folders, shards, strict=True)).items()
    }
    unlisted = [s for folder, s in zip(folders, shards, strict=True) if manifests[folder] is None]
    footers = map_shards(lambda shard: read_footer(open_file(shard)), unlisted)
    for folder, shard in zip(folders, shards, strict=True):
        if manifest := manifests[folder]:
            yield manifest.schema, _listed(manifest, shard)
        else:
            footer = next(footers)
            yield footer.schema, footer.entry


def _folder(shard: Shard) -> str:
    return shard.path.partition("?")[0].rpartition("/")[0]


def _manifest_beside(shard: Shard) -> Manifest | None:
    if manifest := sibling(shard, MANIFEST):
        return read_manifest(manifest)
    if marker := sibling(shard, UNFINISHED):
        raise unfinished(marker)
    return None


def _listed(manifest: Manifest, shard: Shard) -> ShardEntry:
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
