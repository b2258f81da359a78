"""The manifest: the schema and every shard's entry, so that opening a dataset opens no shard."""

from __future__ import annotations

import functools
import re
from collections.abc import Mapping
from dataclasses import dataclass

from ...errors import DataError
from ...storage.shard import Shard, name_of, open_file, sibling
from .document import Damaged, require, seal, text, unsealed
from .schema import Schema
from .shard import RESTORE, ShardEntry

MANIFEST = "paged-manifest.json"
UNFINISHED = "paged-unfinished.json"
"""The marker file that exists in a folder while a write is unfinished."""
MAX_MANIFEST = 256 << 20
SHARD_NAME = re.compile(r"[^./\\\x00-\x1f\ud800-\udfff][^/\\\x00-\x1f\ud800-\udfff]{0,200}\.pages")
_REBUILD = "Rebuild it from the shards with `shardpipes repair`."


class MissingShardsError(DataError):
    """A manifest lists files that are not there."""

    found: list[Shard]
    missing: list[str]


@dataclass(frozen=True)
class Manifest:
    schema: Schema
    entries: Mapping[str, ShardEntry]
    """Each shard's entry by file name, in the order of the samples."""

    def to_bytes(self) -> bytes:
        shards = [{"name": name, **entry.to_json()} for name, entry in self.entries.items()]
        return seal("manifest", {**self.schema.to_json(), "shards": shards})

    @classmethod
    @functools.lru_cache(1)  # both listing and opening a dataset call this
    def from_bytes(cls, data: bytes, path: str) -> Manifest:
        with unsealed("manifest", data, path, _REBUILD) as content:
            schema, shards = Schema.from_json(content), content["shards"]
            entries = {text(shard["name"]): ShardEntry.from_json(shard, schema) for shard in shards}
            require(0 < len(entries) == len(shards), "it lists no shard, or one twice")
            require(sum(e.count for e in entries.values()) < 1 << 60, "too many samples")
            for name in entries:
                require(SHARD_NAME.fullmatch(name), f"{name!r:.80} is not the name of a shard")
            return cls(schema, entries)


def read_manifest(manifest: Shard) -> Manifest:
    if name_of(manifest) == UNFINISHED:
        raise unfinished(manifest)
    if manifest.size > MAX_MANIFEST:
        raise Damaged(f"{manifest.path} is past the limit of {MAX_MANIFEST} bytes. {_REBUILD}")
    file = open_file(manifest)
    return file.checked(lambda: Manifest.from_bytes(file.read(0, file.size).tobytes(), file.path))


def expand(manifest: Shard) -> list[Shard]:
    """Find the shards that a manifest lists, in order."""
    entries = read_manifest(manifest).entries
    found = {name: sibling(manifest, name, entry.size) for name, entry in entries.items()}
    shards = [shard for shard in found.values() if shard]
    if missing := [name for name, shard in found.items() if shard is None]:
        error = MissingShardsError(
            f"{manifest.path} lists {missing[0]}, which is missing. {RESTORE} To go on without "
            "it, give list_shards() on_error='skip'."
        )
        error.found = shards
        error.missing = [manifest.path.removesuffix(MANIFEST) + name for name in missing]
        raise error
    return shards


def unfinished(marker: Shard) -> DataError:
    return DataError(
        f"{marker.path}: this dataset is unfinished. Run the same write_paged call or `shardpipes "
        "convert` command again (every part, if it had parts); it goes on from the finished shards."
    )
