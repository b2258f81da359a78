"""The index of one JSON Lines file. docs/contributing/file-formats.md gives its layout."""

import json
import shutil
import struct
from collections import Counter
from collections.abc import Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, BinaryIO

import numpy as np
import xxhash

from ..._util.arrays import Ints
from ...errors import DataError
from ...storage import File, Shard
from ...storage.derived import derived_file
from ...storage.shard import name_of, open_file
from ..compressed import ENDINGS, open_inflated
from .lines import lines, parse

VERSION = 1
HEAD = b"SPLINES" + bytes([VERSION])
ROW = np.dtype([("offset", "<i8"), ("line", "<i8"), ("size", "<u4")])
MAX_FIELDS = 4096
_ASKED_AGAIN = 4  # bad lines, so that a server's wrong answer does not stay in the cache
_PACK = struct.Struct("<qqI").pack
_EXACT_IN_FLOAT = range(-(1 << 53), 1 << 53)
_INT64 = range(-(1 << 63), 1 << 63)
_KINDS = {bool: "bool", int: "int", float: "float"}


@dataclass(frozen=True)
class Summary:
    rows: int
    """The lines that are not blank."""
    bad: int
    """The lines that hold no JSON object."""
    fields: Mapping[str, Mapping[str, int]]
    """For each field, how many of its values are of each kind."""
    checksum: int


def is_compressed(shard: Shard) -> bool:
    return name_of(shard).lower().endswith(ENDINGS)


def open_lines(shard: Shard) -> File:
    """Open the file, or a copy in the machine's cache that is not compressed."""

    def write(out: BinaryIO) -> None:
        with open_inflated(shard) as stream:
            shutil.copyfileobj(stream, out)
        out.write(b"\n")  # the cache holds no empty entry

    return derived_file(shard, "inflated 1", write) if is_compressed(shard) else open_file(shard)


def _stream(shard: Shard) -> AbstractContextManager[BinaryIO]:
    return open_inflated(shard) if is_compressed(shard) else shard.open()


def open_index(shard: Shard) -> File:
    """The index, which one process of the machine makes for each version of the file."""
    return derived_file(shard, f"jsonl index {VERSION}", lambda out: write_index(shard, out))


def write_index(shard: Shard, out: BinaryIO) -> None:
    kinds: Counter[tuple[str, str]] = Counter()
    rows, bad, content = 0, 0, xxhash.xxh3_64()
    file = open_lines(shard)
    out.write(HEAD)
    with _stream(shard) as stream:
        for offset, number, line in lines(stream, shard.path):
            out.write(_PACK(offset, number, len(line)))
            content.update(line)
            rows += 1
            try:
                row = parse(line)
            except ValueError:
                bad += 1
                if bad <= _ASKED_AGAIN and file.read_once(offset, len(line)).tobytes() != line:
                    raise DataError(
                        f"{shard.path}, line {number} was damaged on its way."
                    ) from None
                continue
            kinds.update(zip(row, map(_kind, row.values()), strict=True))
            if len(kinds) > MAX_FIELDS and len({name for name, _ in kinds}) > MAX_FIELDS:
                raise DataError(
                    f"{shard.path} has over {MAX_FIELDS} fields by line {number}. Nest them in one "
                    "field, or stream the file with read_jsonl(index=False)."
                )
    fields: dict[str, dict[str, int]] = {}
    for (name, kind), count in kinds.items():
        fields.setdefault(name, {})[kind] = count
    out.write(json.dumps(vars(Summary(rows, bad, fields, content.intdigest()))).encode())
    out.write(rows.to_bytes(8, "little"))


def bad_rows_of(shard: Shard) -> Ints:
    """Find the rows that hold no JSON object, once for each machine."""

    def write(out: BinaryIO) -> None:
        with _stream(shard) as stream:
            for row, (_, _, line) in enumerate(lines(stream, shard.path)):
                try:
                    parse(line)
                except ValueError:
                    out.write(row.to_bytes(8, "little"))

    file = derived_file(shard, "jsonl bad rows 1", write)
    return np.frombuffer(file.read(0, file.size), "<i8")


def summary_of(index: File) -> Summary:
    end = index.size - 8
    start = len(HEAD) + int.from_bytes(index.read(end, 8).tobytes(), "little") * ROW.itemsize
    return Summary(**json.loads(index.read(start, end - start).tobytes()))


def _kind(value: Any) -> str:
    if type(value) is int and value not in _EXACT_IN_FLOAT:
        return "long" if value in _INT64 else "other"
    return _KINDS.get(type(value), "other")


def dtype_of(kinds: Mapping[str, int], rows: int) -> np.dtype[Any] | None:
    """The type that holds a field without loss, if each of the rows has a number in it."""
    if sum(kinds.values()) == rows:
        for dtype, held in (("?", {"bool"}), ("i8", {"int", "long"}), ("f8", {"int", "float"})):
            if kinds.keys() <= held:
                return np.dtype(dtype)
    return None
