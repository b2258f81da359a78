"""Zip files, whose members are grouped into samples as those of a tar are."""

from __future__ import annotations

import json
import struct
import zipfile
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, BinaryIO, Literal

import numpy as np
from isal import isal_zlib as zlib

from .._util.arrays import Ints, Keys, place, starts_of
from ..core.columns import BlobColumn, Blobs
from ..core.dataset import Column, Dataset
from ..core.field import FieldSpec, chosen_fields
from ..core.lazy import MISSING, Lazy
from ..core.tables import read_rows
from ..errors import DataError
from ..storage import File, Files, Shard, Spans
from ..storage.derived import derived_file
from ..storage.shard import name_of
from ..storage.source import UnreadableError
from .format import Format
from .tar.left_out import LeftOut, Reporter
from .tar.merge import Merges, checked, merged, stored_fields
from .tar.names import (
    KEY,
    DottedKeys,
    check_dense,
    check_new_field,
    kind_of,
    split_name,
    why_no_sample,
)
from .tar.patterns import with_chosen_members
from .text.stream import without_notes

KeyEnd = Literal["first dot", "last dot", "end"]
"""Where in a member's name its sample's key ends."""
_CELL = np.dtype(
    [(name, "<i8") for name in ("offset", "span", "packed", "size", "crc", "method", "name_crc")]
)
"""A member's index entry: the span from its local header to the next, and its directory data."""
_ABSENT = (0, -1, 0, 0, 0, 0, 0)
_LOCAL_HEADER = struct.Struct("<4s22xHH")
_ENCRYPTED, _UTF8 = 1, 1 << 11
_END = b"PK\5\6"
_END_BYTES = 22 + 0xFFFF  # the last record, with the longest comment
_ERRORS: tuple[Any, ...] = (struct.error, zlib.error)
_MAX_RATIO = 1040  # the highest compression ratio that deflate can reach


def open_zip(
    shards: Sequence[Shard],
    fields: Sequence[str] | None = None,
    *,
    dotted_keys: bool = False,
    merge: Mapping[str, Sequence[str]] | None = None,
) -> Dataset:
    shards, merges = without_notes(shards, [".zip"]), checked(merge) if merge else {}
    return _open(shards, fields, "last dot" if dotted_keys else "first dot", merges)


def open_members(shard: Shard) -> Dataset:
    """Open each member that is not hidden as a sample, with its name as the key and its `data`."""
    return _open([shard], None, "end", {})


def _open(
    shards: Sequence[Shard], fields: Sequence[str] | None, key_end: KeyEnd, merges: Merges
) -> Dataset:
    indexes = Files(shards, partial(_index, key_end))
    summaries = [_summary(indexes[number]) for number in range(len(shards))]
    starts = starts_of([summary["samples"] for summary in summaries])
    Reporter().report({s.path: each["left out"] for s, each in zip(shards, summaries, strict=True)})
    for shard, summary in zip(shards, summaries, strict=True):
        dots = DottedKeys(shard.path, stored_fields(fields, merges))
        for sample_fields in summary["shapes"]:
            dots.check(sample_fields)
    names = dict.fromkeys(name for summary in summaries for name in summary["fields"])
    index = _ZipIndex(indexes, starts, [summary["fields"] for summary in summaries])
    columns: dict[str, Column] = {KEY: BlobColumn(KEY, index.keys, _key)}
    archives = Files(shards)
    for name, parts in merged(names, merges, fields, shards[0].path).items():
        if name != KEY:
            columns[name] = _ZipColumn(archives, index, parts, FieldSpec(kind=kind_of(parts)))
    patterns = stored_fields(fields, merges)
    return with_chosen_members(
        Dataset(shards, starts, columns),
        patterns,
        chosen_fields(patterns or (), names),
        lambda name, ids: index.cells(name, ids)[1]["span"] >= 0,
    )


def _index(key_end: KeyEnd, shard: Shard) -> File:
    """Open a zip's index: a `_CELL` for each field and sample, the keys, and a JSON summary."""

    def write(out: BinaryIO) -> None:
        samples = _samples(shard, key_end, left_out := LeftOut())
        names = list(dict.fromkeys([KEY, *(name for s in samples.values() for name in s)]))
        check_dense(shard.path, len(names), len(samples), sum(map(len, samples.values())))
        keys = [key.encode(errors="surrogateescape") for key in samples]
        cells = np.zeros((len(names), len(samples)), _CELL)
        cells[0]["span"] = list(map(len, keys))
        cells[0]["offset"] = cells.nbytes + starts_of(cells[0]["span"])[:-1]
        for row, name in zip(cells[1:], names[1:], strict=True):
            row[:] = [sample.get(name, _ABSENT) for sample in samples.values()]
        shapes = list(dict.fromkeys(map(tuple, samples.values())))
        summary = json.dumps(
            {"samples": len(samples), "fields": names, "shapes": shapes, "left out": left_out}
        ).encode()
        out.writelines([cells.tobytes(), *keys, summary, len(summary).to_bytes(8, "little")])

    return derived_file(shard, f"zip index 1 {key_end}", write)


def _summary(index: File) -> Any:
    size = int.from_bytes(index.read(index.size - 8, 8).tobytes(), "little")
    return json.loads(index.read(index.size - 8 - size, size).tobytes())


def _samples(
    shard: Shard, key_end: KeyEnd, left_out: LeftOut
) -> dict[str, dict[str, tuple[int, ...]]]:
    """Read the central directory, and give each key's cells by field."""
    try:
        with shard.open() as stream:
            stream.seek(max(0, shard.size - _END_BYTES))
            if (tail := stream.read()).startswith(_END) and len(tail) == shard.size:
                return {}
            with zipfile.ZipFile(stream) as archive:
                members, end = archive.infolist(), archive.start_dir
        _check_count(tail, len(members))
    except (zipfile.BadZipFile, NotImplementedError, ValueError, OverflowError, OSError) as error:
        raise DataError(
            f"{shard.path} cannot be read as a zip: {error}. It may be cut short, or one part of "
            "a split archive."
        ) from error
    offsets = sorted({member.header_offset for member in members})
    ends = dict(zip(offsets, [*offsets[1:], end], strict=False))
    samples: dict[str, dict[str, tuple[int, ...]]] = {}
    for member in members:
        if (name := _name(member)).endswith("/") and not member.file_size:
            continue
        if not (parts := _split(name, key_end)):
            left_out.add("hidden" if key_end == "end" else why_no_sample(name), name)
            continue
        offset, packed, size = member.header_offset, member.compress_size, member.file_size
        if member.flag_bits & _ENCRYPTED or member.compress_type not in (0, zipfile.ZIP_DEFLATED):
            how = zipfile.compressor_names.get(member.compress_type)  # type: ignore[attr-defined]
            raise DataError(
                f"{shard.path}: {name!r} is "
                f"{'encrypted' if member.flag_bits & _ENCRYPTED else f'compressed with {how}'}. "
                "Unpack the archive, or pack it again with plain `zip`."
            )
        if not 0 <= offset < offset + packed + 1 <= ends[offset] <= shard.size or (
            size > _MAX_RATIO * (packed + 1)
        ):
            raise DataError(f"{shard.path} is damaged: the entry of {name!r} is impossible")
        sample = samples.setdefault(parts[0], {})
        check_new_field(shard.path, *parts, sample)
        span = ends[offset] - offset
        sample[parts[1]] = (
            offset,
            span,
            packed,
            size,
            member.CRC,
            member.compress_type,
            zlib.crc32(_stored_name(member)),
        )
    return samples


def _split(name: str, key_end: KeyEnd) -> tuple[str, str] | None:
    if key_end == "end":
        return split_name(f"{name}.data", dotted_keys=True)
    return split_name(name, dotted_keys=key_end == "last dot")


def _check_count(tail: bytes, found: int) -> None:
    """Raise if the end record counts other than `found`: zipfile takes damage for the end."""
    at = tail.rfind(_END) + 10
    if (stated := int.from_bytes(tail[at : at + 2], "little")) not in (found & 0xFFFF, 0xFFFF):
        raise ValueError(f"its directory lists {found} of {stated} members")


def _stored_name(member: zipfile.ZipInfo) -> bytes:
    return member.orig_filename.encode("utf-8" if member.flag_bits & _UTF8 else "cp437")


def _name(member: zipfile.ZipInfo) -> str:
    """Decode a name as UTF-8 if possible: macOS and Linux do not always set the UTF-8 flag."""
    try:
        return _stored_name(member).decode().replace("\\", "/")
    except UnicodeError:
        return member.filename.replace("\\", "/")


def _key(data: Any) -> str:
    return str(data.data, "utf-8", "surrogateescape")


@dataclass(frozen=True)
class _ZipIndex:
    files: Files
    starts: Ints
    fields: Sequence[Sequence[str]]
    """The field names of each file, in the order of their cells."""

    def cells(self, field: str, ids: Ints) -> tuple[Ints, Any]:
        """Find each sample's file, and its cell for this field."""
        file, row = place(self.starts, ids)
        numbers, which = np.unique(file, return_inverse=True)
        known = (self.fields[number] for number in numbers.tolist())
        column = np.array([n.index(field) if field in n else -1 for n in known], np.int64)[which]
        cells, has = np.full(len(ids), np.array(_ABSENT, _CELL)), column >= 0
        number = column * np.diff(self.starts)[file] + row
        cells[has] = read_rows(self.files, file[has], number[has] * _CELL.itemsize, _CELL)
        return file, cells

    def keys(self, ids: Ints) -> Spans:
        file, cells = self.cells(KEY, ids)
        return Spans(self.files, file, cells["offset"].copy(), cells["span"].copy())


@dataclass(frozen=True)
class _ZipColumn(Column):
    archives: Files
    index: _ZipIndex
    fields: list[str]
    """The stored fields to try in order. Each sample uses the first one that it has."""
    spec: FieldSpec

    def take(self, ids: Ints, keys: Keys) -> Lazy:
        file, cells = self.index.cells(self.fields[0], ids)
        for field in self.fields[1:]:
            lacking = cells["span"] < 0
            cells[lacking] = self.index.cells(field, ids[lacking])[1]
        spans = Spans(self.archives, file, cells["offset"].copy(), cells["span"].copy())
        return _Members(BlobColumn(self.fields[0], spans.__getitem__), spans, cells)


@dataclass(frozen=True)
class _Members(Blobs):
    cells: Any

    def slice(self, start: int, stop: int) -> _Members:
        return _Members(self.column, self.spans[start:stop], self.cells[start:stop])

    def __iter__(self) -> Iterator[Any]:
        return (data if data is MISSING else data.tobytes() for data in self.borrow())

    def borrow(self) -> Iterator[Any]:
        return map(self._unpack, super().borrow(), self.cells.tolist(), self.spans.file)

    def seekable(self) -> Lazy:
        return self

    def _unpack(self, stored: Any, cell: tuple[int, ...], file: int) -> Any:
        if stored is MISSING:
            return MISSING
        offset, _, packed, size, crc, method, name_crc = cell
        try:
            magic, name, extra = _LOCAL_HEADER.unpack_from(stored)
            data = stored[(start := _LOCAL_HEADER.size + name + extra) : start + packed]
            if method:
                data = np.frombuffer(zlib.decompressobj(-15).decompress(data, size + 1), np.uint8)
            named = zlib.crc32(stored[_LOCAL_HEADER.size : start - extra]) == name_crc
            if magic == b"PK\3\4" and named and len(data) == size and zlib.crc32(data) == crc:
                return data
        except _ERRORS:
            pass
        raise UnreadableError(
            f"{self.spans.files.shards[file].path}: the {self.column.name!r} member at offset "
            f"{offset} does not match its checksum. Restore the file from a copy."
        )


# Other zips, such as npz files, start with the same bytes, so detect this format by name.
ZIP = Format(
    "zip", [], None, open_zip, claims=lambda shard, _: name_of(shard).lower().endswith(".zip")
)
