"""Our index of one tar file, as docs/contributing/file-formats.md specifies it."""

from __future__ import annotations

import contextlib
import json
import struct
from array import array
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby
from operator import itemgetter
from typing import Any

import numpy as np
import xxhash
from numpy.typing import NDArray

from ..._util.arrays import Ints, starts_of
from ..._util.randomness import scramble
from ...errors import DataError
from ...storage import File
from .left_out import LeftOut
from .links import targets_of
from .members import Member, header_hash, members, padded, reader_of
from .names import KEY, MAX_FIELDS, check_dense, check_new_field, sample_members, too_many_fields

SUFFIX = ".sp.idx"
CELL = np.dtype([("offset", "<i8"), ("size", "<i8"), ("seal", "<u4"), ("check", "<u4")])
_MAGIC, _VERSION = b"SPTARIDX", 2
_DOTTED_KEYS, _HAS_NOTE = 1, 2
_NOTE_END = struct.Struct("<IQ")
_HEAD = struct.Struct("<8sHHIQQQQQ")
_CHECKSUM = struct.Struct("<Q")
_MAX_NAMES_BYTES = 1 << 20
_IDENTITY_BYTES = 64 << 10


@dataclass(frozen=True)
class TarSummary:
    """The header of an index: facts about the whole tar."""

    samples: int
    fields: tuple[str, ...]
    """The field names: `__key__` first, then those of the members."""
    dotted_keys: bool
    tar_size: int
    end: int
    """Where the last member of a sample ends."""
    identity: int
    cells: int
    """Where the table starts in the index."""
    left_out: LeftOut | None
    """The members that belong to no sample, or None if the index does not record them."""

    def cell(self, field: str) -> int:
        """Return the number of the first sample's cell for this field, or -1 if it is absent."""
        return self.fields.index(field) * self.samples if field in self.fields else -1


def checks_of(cells: NDArray[Any], numbers: Ints) -> NDArray[np.uint32]:
    """Compute each cell's checksum. With one per cell, an index need never be read whole."""
    state = scramble(numbers, 1)
    for part in ("offset", "size", "seal"):
        state = scramble(state ^ cells[part].astype(np.uint64), 1)
    return state.astype(np.uint32)


def cells_of(index: File, summary: TarSummary, *fields: str) -> NDArray[Any]:
    """Read and verify all cells of these fields, one field after the other."""
    parts = [np.empty(0, CELL)]
    for first in map(summary.cell, fields):
        data = index.read(summary.cells + first * CELL.itemsize, summary.samples * CELL.itemsize)
        parts.append(cells := np.frombuffer(data, CELL))
        if (checks_of(cells, first + np.arange(len(cells))) != cells["check"]).any():
            raise unusable(index.path, "an entry is damaged")
    return np.concatenate(parts)


def scan(tar: File, dotted_keys: bool) -> bytes:
    """Build the index of `tar` from its headers."""
    read = reader_of(tar)
    content = xxhash.xxh3_64_intdigest(read(0, _IDENTITY_BYTES))
    return build(list(members(read, tar.path)), tar.path, tar.size, dotted_keys, content)


def build(
    found: Sequence[Member], path: str, tar_size: int, dotted_keys: bool, content: int | None = None
) -> bytes:
    """Build an index's bytes. Without `content`, `found` may lack members, so write version 1."""
    targets = targets_of(found) if any(member.link for member in found) else {}
    left_out = LeftOut()
    named = sample_members(found, dotted_keys, targets.get, left_out)
    names, body, samples, end = _tabulate(named, path)
    identity = xxhash.xxh3_64_intdigest(names + body, content or 0)
    if targets:  # version 1 skipped links, and checkpoints hold its identity
        with contextlib.suppress(DataError):
            files = sample_members(found, dotted_keys, lambda _: None, LeftOut())
            identity = xxhash.xxh3_64_intdigest(b"".join(_tabulate(files, path)[:2]), content or 0)
    version, flags = 1 if content is None else _VERSION, _DOTTED_KEYS * dotted_keys
    if left_out and version > 1:
        note = json.dumps(left_out).encode()
        body += note + _NOTE_END.pack(len(note), xxhash.xxh3_64_intdigest(note))
        flags |= _HAS_NOTE
    size = _HEAD.size + len(names) + _CHECKSUM.size + len(body)
    head = _HEAD.pack(_MAGIC, version, flags, len(names), size, tar_size, end, samples, identity)
    return head + names + _CHECKSUM.pack(xxhash.xxh3_64_intdigest(head + names)) + body


def _tabulate(named: Iterable[tuple[str, str, Member]], path: str) -> tuple[bytes, bytes, int, int]:
    """Return the field names, the cells and keys, the sample count and the last member's end."""
    fields, keys, table = _group(named, path)
    sample, column, offset, size, sealed = np.frombuffer(table, np.int64).reshape(-1, 5).T
    names = "".join(f"{name}\0" for name in fields).encode("utf-8", "surrogateescape")
    check_dense(path, len(fields), len(keys), len(sample))
    if len(names) > _MAX_NAMES_BYTES:
        raise too_many_fields(path)

    cells = np.zeros((len(fields), len(keys)), CELL)
    cells["size"] = -1
    for part, values in (("offset", offset), ("size", size), ("seal", sealed)):
        cells[part][column, sample] = values
    keys_at = _HEAD.size + len(names) + _CHECKSUM.size + cells.nbytes
    cells["size"][0] = [len(key) for key in keys]
    cells["offset"][0] = keys_at + starts_of(cells["size"][0])[:-1]
    cells["seal"][0] = [header_hash(key) for key in keys]
    flat = cells.reshape(-1)
    flat["check"] = checks_of(flat, np.arange(flat.size))

    end = padded(int((offset + size).max(initial=0)))
    return names, flat.tobytes() + b"".join(keys), len(keys), end


def _group(
    named: Iterable[tuple[str, str, Member]], path: str
) -> tuple[list[str], list[bytes], array[int]]:
    """Group members into samples. Return the fields, the keys and a table of the members.

    Each member's row holds its sample, field, offset, size and seal.
    """
    columns, table = {KEY: 0}, array("q")
    keys: list[bytes] = []
    latest: dict[str, tuple[int, int]] = {}  # a key's sample, and its fields as bits
    for key, run in _runs(named, path):
        bits = sum(1 << columns.setdefault(field, len(columns)) for field in run)
        if len(columns) > MAX_FIELDS:
            raise too_many_fields(path)
        sample, present = latest.get(key, (0, bits))
        # A new key, or a repeated key with a whole new sample, as in WebDataset.
        if present == bits:
            sample, present = len(keys), 0
            keys.append(key.encode("utf-8", "surrogateescape"))
        for field, member in run.items():
            if present >> columns[field] & 1:
                check_new_field(path, key, field, run)
            table.extend((sample, columns[field], member.offset, member.size, member.seal))
        latest[key] = sample, present | bits
    return list(columns), keys, table


def _runs(
    named: Iterable[tuple[str, str, Member]], path: str
) -> Iterator[tuple[str, dict[str, Member]]]:
    """Yield each run of adjacent members with one key, as the key and the members by field."""
    for key, adjacent in groupby(named, itemgetter(0)):
        run: dict[str, Member] = {}
        for _, field, member in adjacent:
            check_new_field(path, key, field, run)
            run[field] = member
        yield key, run


def summary_of(index: File) -> TarSummary:
    head = index.read(0, min(index.size, _HEAD.size)).tobytes()
    if len(head) < _HEAD.size or not head.startswith(_MAGIC):
        raise unusable(index.path, "it is no tar index")
    _, version, flags, names_size, size, tar_size, end, samples, identity = _HEAD.unpack(head)
    if not 1 <= version <= _VERSION:
        raise unusable(index.path, f"it has version {version}, and the latest known is {_VERSION}")
    cells = _HEAD.size + names_size + _CHECKSUM.size
    if size != index.size or names_size > _MAX_NAMES_BYTES or cells > size:
        raise unusable(index.path, "it is cut short or damaged")
    names, checksum = struct.unpack(
        f"<{names_size}sQ", index.read(_HEAD.size, cells - _HEAD.size).tobytes()
    )
    fields = tuple(names.decode("utf-8", "surrogateescape").split("\0")[:-1])
    if (
        checksum != xxhash.xxh3_64_intdigest(head + names)
        or fields[:1] != (KEY,)
        or len(fields) > MAX_FIELDS
        or cells + samples * len(fields) * CELL.itemsize > size
    ):
        raise unusable(index.path, "its header is damaged")
    left_out = None if version == 1 else _note_of(index) if flags & _HAS_NOTE else LeftOut()
    dotted_keys = bool(flags & _DOTTED_KEYS)
    return TarSummary(samples, fields, dotted_keys, tar_size, end, identity, cells, left_out)


def _note_of(index: File) -> LeftOut:
    stop = index.size - _NOTE_END.size
    size, checksum = _NOTE_END.unpack(index.read(stop, _NOTE_END.size).tobytes())
    size = min(size, stop, _MAX_NAMES_BYTES)
    if xxhash.xxh3_64_intdigest(note := index.read(stop - size, size).tobytes()) != checksum:
        raise unusable(index.path, "its count of the members left out is damaged")
    return LeftOut(json.loads(note))


def unusable(path: str, cause: str) -> DataError:
    return DataError(
        f"{path} cannot be used: {cause}. Index the tar again with `shardpipes index`, or delete "
        "this file."
    )
