"""The layout of one shard: header, regions, page checksums, footer and trailer."""

from __future__ import annotations

import struct
from dataclasses import dataclass
from typing import Any, NamedTuple

import xxhash

from ...storage import File
from .document import VERSION, Damaged, natural, require, seal, text, unsealed
from .schema import Schema

MAGIC = b"\x89PAGES\r\n"
ALIGN = 4096
HEADER = (MAGIC + struct.pack("<I", VERSION)).ljust(ALIGN, b"\0")
TRAILER = struct.Struct("<QQ8s")  # the footer's size, its digest, and the magic again
ABSENT = -1 << 63  # the top bit of the index entry that ends a sample's value
MAX_FOOTER = 16 << 20
RESTORE = "Restore it from a copy, or save the good samples with `shardpipes repair`."


class Regions(NamedTuple):
    """The byte ranges of one field in a shard. An unused region has size 0."""

    data: int
    data_size: int
    offsets: int
    offsets_size: int
    runs: int
    runs_size: int


@dataclass(frozen=True)
class ShardEntry:
    """Everything that a reader needs to know about a shard. Both footer and manifest store it."""

    count: int
    body: int
    """The number of bytes that pages cover. The page checksums follow them."""
    regions: tuple[Regions, ...]
    size: int
    digest: int

    def to_json(self) -> dict[str, Any]:
        return {**vars(self), "digest": f"{self.digest:016x}"}

    @classmethod
    def from_json(cls, content: Any, schema: Schema) -> ShardEntry:
        count, body, size = (natural(content[key]) for key in ("count", "body", "size"))
        regions = tuple(Regions(*map(natural, sizes)) for sizes in content["regions"])
        digest = int(text(content["digest"]), 16)
        require(count and 0 <= digest < 1 << 64, "impossible count or digest")
        require(body + table_bytes(body, schema.page) + TRAILER.size < size, "impossible size")
        require(len(regions) == len(schema.fields), "the regions do not match the fields")
        for field, at in zip(schema.fields, regions, strict=True):
            end = max(at.data + at.data_size, at.offsets + at.offsets_size, at.runs + at.runs_size)
            if field.type == "fixed":
                fits = at.data_size == count * field.row_bytes
            else:
                fits = at.offsets_size == 8 * (count + 1)
            if not fits or end > body or at.runs_size % 8 or at.runs_size > 8 * count:
                raise ValueError(f"impossible regions of {field.name!r:.40}")
        return cls(count, body, regions, size, digest)


@dataclass(frozen=True)
class Footer:
    schema: Schema
    entry: ShardEntry
    table: str
    """The hash of the page checksums, through which the digest depends on every byte."""
    edges: str
    """The hash of the first and last samples, by which a writer recognises its own work."""


def table_bytes(body: int, page: int) -> int:
    return 8 * -(-body // page)


def pack_footer(schema: Schema, **content: Any) -> bytes:
    """Encode the footer and the trailer."""
    footer = seal("footer", {**schema.to_json(), **content})
    return footer + TRAILER.pack(len(footer), xxhash.xxh3_64_intdigest(footer), MAGIC)


def read_trailer(file: File) -> tuple[int, int]:
    """Read the size of the footer and the digest of the shard."""
    if file.size >= ALIGN + TRAILER.size:
        tail = file.read(file.size - TRAILER.size, TRAILER.size)
        size, digest, magic = TRAILER.unpack(tail.tobytes())
        if magic == MAGIC and size <= min(MAX_FOOTER, file.size - TRAILER.size):
            return size, digest
    raise Damaged(f"{file.path} does not end as a paged shard: it is cut or damaged. {RESTORE}")


def read_footer(file: File) -> Footer:
    return file.checked(lambda: _read_footer(file), (file.size - MAX_FOOTER, file.size))


def _read_footer(file: File) -> Footer:
    size, digest = read_trailer(file)
    start = file.size - TRAILER.size - size
    data = file.read(start, size).tobytes()
    with unsealed("footer", data, file.path, RESTORE) as content:
        require(xxhash.xxh3_64_intdigest(data) == digest, "its digest does not match")
        schema = Schema.from_json(content)
        entry = ShardEntry.from_json(
            {**content, "size": file.size, "digest": f"{digest:x}"}, schema
        )
        require(entry.body + table_bytes(entry.body, schema.page) == start, "it is misplaced")
        return Footer(schema, entry, text(content["table"]), text(content["edges"]))
