"""Files of text as a dataset with one sample for each line."""

from __future__ import annotations

import codecs
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import BinaryIO

import numpy as np

from ..._util.arrays import Bytes, Ints, Keys, place, starts_of
from ...core.columns import BlobColumn
from ...core.dataset import Dataset
from ...core.tables import read_rows
from ...core.texts import Texts
from ...errors import DataError
from ...storage import File, Files, Shard, Spans
from ...storage.derived import derived_file
from ...storage.shard import open_file
from ..compressed import codec_of
from .stream import encoding_of, not_text, open_text

_STEP = 1 << 20
_HEAD_BYTES = 64 << 10
_BOUNDS = np.dtype(("<i8", (2,)))  # where a line starts, and where the next does


def open_lines(shards: Sequence[Shard], encoding: str | None) -> Dataset:
    texts = Files(shards, partial(_as_utf8, encoding))
    indexes = Files(shards, partial(_index, encoding))
    starts = starts_of([indexes[n].size // 8 - 1 for n in range(len(shards))])
    column = _LineColumn("text", _LineLocator(texts, indexes, starts), _text)
    return Dataset(shards, starts, {"text": column})


@dataclass(frozen=True)
class _LineLocator:
    """Maps line numbers to byte ranges, using each file's line index."""

    texts: Files
    indexes: Files
    starts: Ints

    def __call__(self, ids: Ints) -> Spans:
        file, row = place(self.starts, ids)
        start, stop = read_rows(self.indexes, file, row * 8, _BOUNDS).T
        return Spans(self.texts, file, start, stop - start)


class _LineColumn(BlobColumn):
    def take(self, ids: Ints, keys: Keys) -> Texts:
        return Texts(self, self.locate(ids), _texts)


def _texts(lines: Iterator[memoryview], count: int) -> list[str]:
    joined = b"".join(lines).decode()
    *texts, rest = joined.split("\n")
    if rest or len(texts) != count:
        raise ValueError("the last line of a file has no line break")
    if "\r" in joined or "\ufeff" in joined:
        return [text.rstrip("\r").removeprefix("\ufeff") for text in texts]
    return texts


def _text(line: Bytes) -> str:
    try:
        # Joined files have a byte order mark on later lines too.
        return line.tobytes().decode().rstrip("\r\n").removeprefix("\ufeff")
    except UnicodeError as error:
        raise DataError(not_text(error)) from None


def _as_utf8(encoding: str | None, shard: Shard) -> File:
    """Open the file if it is plain UTF-8 with line feeds, and else a converted, cached copy."""
    file = open_file(shard)
    head = file.read(0, min(file.size, _HEAD_BYTES)).tobytes()
    is_utf8 = encoding_of(head, encoding).startswith("utf-8") and not codec_of(head)
    # In other files a CR does not end a line, or the lines of a parallel corpus would shift.
    old_mac = is_utf8 and b"\r" in head and b"\n" not in head
    if is_utf8 and not old_mac:
        return file

    def write(out: BinaryIO) -> None:
        out.write(codecs.BOM_UTF8)  # so that the cache entry is never empty
        with open_text(shard, encoding, None if old_mac else "\n") as text:
            out.writelines(part.encode() for part in iter(partial(text.read, _STEP), ""))

    return derived_file(shard, f"utf-8 copy 1 {encoding}", write)


def _index(encoding: str | None, shard: Shard) -> File:
    """Open a file's cached index: the offset of each line, followed by the end of the last."""

    def write(out: BinaryIO) -> None:
        file = _as_utf8(encoding, shard)
        head = file.read(0, min(file.size, _HEAD_BYTES)).tobytes()
        if b"\0" in head:
            raise DataError(f"{shard.path} holds NUL characters, so it is not text")
        last = len(head) - len(head.removeprefix(codecs.BOM_UTF8))
        out.write(last.to_bytes(8, "little"))
        for at in range(0, file.size, _STEP):
            ends = np.flatnonzero(file.read(at, min(_STEP, file.size - at)) == ord("\n")) + at + 1
            out.write(ends.astype("<i8").data)
            last = int(ends[-1]) if len(ends) else last
        if last < file.size:
            out.write(file.size.to_bytes(8, "little"))

    return derived_file(shard, f"line index 1 {encoding}", write)
