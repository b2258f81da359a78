"""index.json, which lists a dataset's shards and their columns."""

from __future__ import annotations

import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from ...errors import DataError, UsageError
from ...storage import Shard
from ...storage.names import check_name, is_url
from ...storage.shard import name_of, open_file, parent_of, sibling

INDEX = "index.json"
_MAX_INDEX_BYTES = 1 << 30  # about a million shards
_MAX_COLUMNS = 4096
_MAX_SHARD_BYTES = 1 << 32  # offsets have 32 bits
_MAX_DEPTH = 4  # how many folders above a shard its index may be

Columns = tuple[tuple[str, str, int | None], ...]
"""The name, encoding and fixed size of each column."""


@dataclass(frozen=True)
class ShardFile:
    """One form of a shard: plain or compressed."""

    name: str
    size: int
    hashes: dict[str, str]


@dataclass(frozen=True)
class MdsEntry:
    samples: int
    columns: Columns
    compression: str
    plain: ShardFile
    packed: ShardFile | None

    @property
    def forms(self) -> list[ShardFile]:
        return [self.packed, self.plain] if self.packed else [self.plain]


def expand_if_mds(index: Shard) -> list[Shard] | None:
    """Like `expand`, but None for the index.json of another tool."""
    head = open_file(index).read(0, min(index.size, 4096)).tobytes()
    return expand(index) if b'"shards"' in head else None


def expand(index: Shard) -> list[Shard]:
    """Find the shards that `index` lists, in its order."""
    shards = []
    for entry in _read(index):
        # Streaming unpacks in place and deletes the compressed file, so either may be there.
        found = (sibling(index, form.name, form.size) for form in entry.forms)
        shard = next((shard for shard in found if shard is not None), None)
        if shard is None:
            raise DataError(
                f"{index.path} lists {entry.forms[0].name!r}, which is missing. Copy the whole "
                "dataset; the cache folder of a StreamingDataset may hold only a part."
            )
        shards.append(shard)
    return shards


def entries_of(shards: Sequence[Shard]) -> list[tuple[MdsEntry, ShardFile]]:
    """Find each shard's entry in the nearest index, and its form: compressed or plain."""
    indexes: dict[str, dict[str, tuple[MdsEntry, ShardFile]]] = {}

    def find(shard: Shard) -> tuple[MdsEntry, ShardFile]:
        name, below = name_of(shard), shard
        for _ in range(_MAX_DEPTH + 1):
            folder = below.path.rpartition("/")[0]
            if folder not in indexes:
                index = sibling(below, INDEX)
                entries = _read(index) if index else []
                indexes[folder] = {form.name: (e, form) for e in entries for form in e.forms}
            if name in indexes[folder]:
                return indexes[folder][name]
            if "/" not in (folder.partition("://")[2] if is_url(folder) else folder):
                break
            # A merged index names the shards of the folders below it.
            below = parent_of(below)
            name = f"{name_of(below)}/{name}"
        raise UsageError(
            f"{shard.path} is listed by no {INDEX} beside or above it. Give list_shards the "
            "folder of a finished MDS dataset."
        )

    found = [find(shard) for shard in shards]
    forms: dict[int, ShardFile] = {}
    for shard, (entry, form) in zip(shards, found, strict=True):
        if shard.size != form.size:
            raise DataError(
                f"{shard.path} has {shard.size} bytes, but {INDEX} says {form.size}. It is cut "
                "short or replaced; restore it from a copy."
            )
        if forms.setdefault(id(entry), form) is not form:
            raise UsageError(
                f"{shard.path} is listed both compressed and plain. Give list_shards the folder."
            )
    return found


def _read(index: Shard) -> list[MdsEntry]:
    if index.size > _MAX_INDEX_BYTES:
        raise DataError(f"{index.path} is larger than the limit of {_MAX_INDEX_BYTES} bytes.")
    schemas: dict[Columns, Columns] = {}
    try:
        document = json.loads(open_file(index).read(0, index.size).tobytes())
        if document["version"] != 2:
            raise ValueError(f"its version is {document['version']!r}, not 2")
        return [_entry(shard, schemas, index.path) for shard in _typed(document["shards"], list)]
    except (ValueError, TypeError, KeyError, RecursionError) as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else str(error)
        raise DataError(
            f"{index.path} is not a sound MDS index: {cause[:200]}. Restore it from a copy, or "
            "write the dataset again with MDSWriter."
        ) from error


def _entry(shard: Any, schemas: dict[Columns, Columns], path: str) -> MdsEntry:
    if shard["format"] in ("json", "csv", "tsv", "xsv"):
        raise DataError(
            f"{path} lists shards in Streaming's {shard['format']} format, and only its MDS format "
            "can be read. Write the samples again with MDSWriter or write_paged."
        )
    if (shard["format"], shard["version"]) != ("mds", 2):
        raise ValueError(f"a shard has the format {shard['format']!r}, version {shard['version']}")
    lists = [_typed(shard[f"column_{part}"], list) for part in ("names", "encodings", "sizes")]
    columns = tuple(zip(*lists, strict=True))
    if columns not in schemas:
        for name, encoding, size in columns:
            _typed(name, str), _typed(encoding, str), size is None or _count(size)
        if not 0 < len(set(lists[0])) == len(columns) <= _MAX_COLUMNS:
            raise ValueError(f"a shard must have from 1 to {_MAX_COLUMNS} distinct columns")
    compression = _typed(shard["compression"] or "", str).partition(":")[0]
    plain = _stored(shard["raw_data"], path)
    samples = _count(shard["samples"])
    if 4 * (samples + 2) > plain.size:
        raise ValueError(f"{samples} samples cannot fit the {plain.size} bytes of {plain.name}")
    packed = _stored(shard["zip_data"], path) if compression else None
    return MdsEntry(samples, schemas.setdefault(columns, columns), compression, plain, packed)


def _stored(data: Any, path: str) -> ShardFile:
    name = check_name(data["basename"], path)
    return ShardFile(name, _count(data["bytes"]), _typed(data["hashes"], dict))


def _count(value: Any) -> int:
    if type(value) is not int or not 0 <= value <= _MAX_SHARD_BYTES:
        raise ValueError(f"{value!r} is not a count from 0 to {_MAX_SHARD_BYTES}")
    return value


def _typed(value: Any, kind: type) -> Any:
    if not isinstance(value, kind):
        raise ValueError(f"a {type(value).__name__} stands where a {kind.__name__} belongs")
    return value
