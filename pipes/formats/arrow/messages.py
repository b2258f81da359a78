"""Reads one record batch of an Arrow stream, without the batches before it.

pyarrow is given a short stream: the schema, the dictionaries that are in force, and the batch.
"""

import io
import struct
from bisect import bisect_left
from collections.abc import Sequence
from typing import Any

import pyarrow as pa

from ...storage import File
from .groups import TableFooter, as_stream


def dictionary_messages(file: File) -> list[list[list[int]]]:
    """Find each dictionary's messages: start, stop, and how many deltas lead up to this one."""
    stream, start = as_stream(file), 0
    found: dict[int, list[list[int]]] = {}
    for message in pa.ipc.MessageReader.open_stream(stream):
        if message.type == "dictionary":
            number, is_delta = _dictionary_header(message.metadata.to_pybytes())
            earlier = found.setdefault(number, [])
            earlier.append([start, stream.tell(), earlier[-1][2] + 1 if is_delta else 0])
        start = stream.tell()
    return list(found.values())


def read_batch(file: File, footer: TableFooter, group: int) -> pa.RecordBatch:
    start, stop = footer.offsets[group : group + 2]
    wholes, deltas = [], []  # pyarrow wants every dictionary whole before any delta
    for messages in footer.dictionaries:
        if count := bisect_left(messages, start, key=lambda message: message[0]):
            whole, *added = messages[count - 1 - messages[count - 1][2] : count]
            wholes.append(whole)
            deltas += added
    ranges = [(0, footer.offsets[0]), *wholes, *deltas, (start, stop)]
    return pa.ipc.open_stream(pa.PythonFile(_Ranges(file, ranges), "r")).read_next_batch()


def _dictionary_header(metadata: bytes) -> tuple[int, bool]:
    """Read `id` and `isDelta`, which pyarrow does not show, from a flatbuffer that it verified."""

    def number(kind: str, at: int) -> Any:
        return struct.unpack_from(f"<{kind}", metadata, at)[0]

    def field(table: int, slot: int) -> int:
        """Return the offset of a table's field, or 0 if the field has its default."""
        slots, entry = table - number("i", table), 4 + 2 * slot
        offset = number("H", slots + entry) if entry < number("H", slots) else 0
        return int(offset and table + offset)

    header = field(number("I", 0), 2)
    id_at, delta_at = (field(header + number("I", header), slot) for slot in (0, 2))
    return id_at and number("q", id_at), bool(delta_at and number("?", delta_at))


class _Ranges(io.RawIOBase):
    """Whole messages of a file, one after another. pyarrow never reads across two messages."""

    def __init__(self, file: File, ranges: Sequence[Sequence[int]]) -> None:
        self._parts = (file.read(start, stop - start).data for start, stop, *_ in ranges)
        self._left = memoryview(b"")

    def readable(self) -> bool:
        return True

    def read(self, size: int = -1) -> Any:
        self._left = self._left or next(self._parts, self._left)
        data, self._left = self._left[:size], self._left[size:]
        return data
