"""Our index of one tar file, as docs/formats.md specifies it."""

from __future__ import annotations

import struct
from array import array
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import xxhash
from numpy.typing import NDArray

from ..._util.arrays import Ints, starts_of
from ..._util.randomness import scramble
from ...errors import DataError
from ...storage import File
from .members import Member, members, padded, reader_of, seal
from .names import KEY, MAX_FIELDS, check_new_field, split_name, too_many_fields

SUFFIX = ".sp.idx"
CELL = np.dtype([("offset", "<i8"), ("size", "<i8"), ("seal", "<u4"), ("check", "<u4")])
_MAGIC, _VERSION = b"SPTARIDX", 1
_HEAD = struct.Struct("<8sHHIQQQQQ")
_CHECKSUM = struct.Struct("<Q")
_MAX_NAMES_BYTES = 1 << 20
_ANY_DENSITY_CELLS, _MAX_CELLS_A_MEMBER = 1 << 20, 32
_IDENTITY_BYTES = 64 << 10


@dataclass(frozen=True)
class Summary:
    """What an index says of its tar as a whole."""

    samples: int
    fields: tuple[str, ...]
    """The key, then the members' fields."""
    dotted_keys: bool
    tar_size: int
    end: int
    """Where the last member of a sample ends."""
    identity: int
    cells: int
    """Where the table starts in the index."""

    def cell(self, field: str) -> int:
        """The number of the first sample's cell for this field, or -1."""
        return self.fields.index(field) * self.samples if field in self.fields else -1


def checks_of(cells: NDArray[Any], numbers: Ints) -> NDArray[np.uint32]:
    """Each cell has a checksum of its own, so that an index never needs to be read whole."""
    state = scramble(numbers, 1)
    for part in ("offset", "size", "seal"):
        state = scramble(state ^ cells[part].astype(np.uint64), 1)
    return state.astype(np.uint32)


def scan(tar: File, dotted_keys: bool) -> bytes:
    """The index of `tar`, from its headers."""
    read = reader_of(tar)
    content = xxhash.xxh3_64_intdigest(read(0, _IDENTITY_BYTES))
    return build(members(read, tar.path), tar.path, tar.size, dotted_keys, content)


def build(
    found: Iterable[Member], path: str, tar_size: int, dotted_keys: bool, content: int = 0
) -> bytes:
    fields, keys, table = _group(found, path, dotted_keys)
    sample, column, offset, size, sealed = np.frombuffer(table, np.int64).reshape(-1, 5).T
    names = "".join(f"{name}\0" for name in fields).encode("utf-8", "surrogateescape")
    most_cells = max(_ANY_DENSITY_CELLS, _MAX_CELLS_A_MEMBER * len(sample))
    if len(fields) * len(keys) > most_cells or len(names) > _MAX_NAMES_BYTES:
        raise too_many_fields(path)

    cells = np.zeros((len(fields), len(keys)), CELL)
    cells["size"] = -1
    for part, values in (("offset", offset), ("size", size), ("seal", sealed)):
        cells[part][column, sample] = values
    keys_at = _HEAD.size + len(names) + _CHECKSUM.size + cells.nbytes
    cells["size"][0] = [len(key) for key in keys]
    cells["offset"][0] = keys_at + starts_of(cells["size"][0])[:-1]
    cells["seal"][0] = [seal(key) for key in keys]
    flat = cells.reshape(-1)
    flat["check"] = checks_of(flat, np.arange(flat.size))

    body = flat.tobytes() + b"".join(keys)
    end = padded(int((offset + size).max(initial=0)))
    identity = xxhash.xxh3_64_intdigest(names + body, content)
    numbers = len(names), keys_at - cells.nbytes + len(body), tar_size, end, len(keys), identity
    head = _HEAD.pack(_MAGIC, _VERSION, dotted_keys, *numbers) + names
    return head + _CHECKSUM.pack(xxhash.xxh3_64_intdigest(head)) + body


def _group(
    found: Iterable[Member], path: str, dotted_keys: bool
) -> tuple[list[str], list[bytes], array[int]]:
    """The fields, the keys, and for each member its sample, field, offset, size and seal."""
    columns, table = {KEY: 0}, array("q")
    keys: list[bytes] = []
    latest: dict[str, tuple[int, int]] = {}  # a key's sample, and its fields as bits
    for key, run in _runs(found, path, dotted_keys):
        bits = sum(1 << columns.setdefault(field, len(columns)) for field in run)
        if len(columns) > MAX_FIELDS:
            raise too_many_fields(path)
        sample, present = latest.get(key, (0, bits))
        if present == bits:  # a new key, or a whole sample under an old one, as WebDataset has it
            sample, present = len(keys), 0
            keys.append(key.encode("utf-8", "surrogateescape"))
        for field, member in run.items():
            if present >> columns[field] & 1:
                check_new_field(path, key, field, run)
            table.extend((sample, columns[field], *member[1:]))
        latest[key] = sample, present | bits
    return list(columns), keys, table


def _runs(
    found: Iterable[Member], path: str, dotted_keys: bool
) -> Iterator[tuple[str, dict[str, Member]]]:
    """Adjacent members of one key, by field."""
    key = ""
    run: dict[str, Member] = {}
    for member in found:
        if parts := split_name(member.name, dotted_keys):
            if parts[0] != key and run:
                yield key, run
                run = {}
            key, field = parts
            check_new_field(path, key, field, run)
            run[field] = member
    if run:
        yield key, run


def summary_of(index: File) -> Summary:
    head = index.read(0, min(index.size, _HEAD.size)).tobytes()
    if len(head) < _HEAD.size or not head.startswith(_MAGIC):
        raise unusable(index.path, "it is no tar index")
    _, version, dotted, names_size, size, tar_size, end, samples, identity = _HEAD.unpack(head)
    if version != _VERSION:
        raise unusable(index.path, f"it has version {version}, and this release reads {_VERSION}")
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
    return Summary(samples, fields, bool(dotted), tar_size, end, identity, cells)


def unusable(path: str, cause: str) -> DataError:
    return DataError(
        f"{path} cannot be used: {cause}. Index the tar again with `shardpipes index`, or delete "
        "this file."
    )
