"""Locates the values of a plain, uncompressed Parquet column of bytes in its file.

This only saves a copy. Anything that it cannot parse, including damage, is left to pyarrow.
"""

import struct
import zlib
from typing import Any

from ...storage import File

LONG_VALUE = 1 << 20
"""For values this large, only the length prefixes are read, since a decoder may need little."""
_DATA_PAGE, _DATA_PAGE_V2 = 0, 3
_PLAIN, _RLE = 0, 3
_TRUE, _FALSE, _BINARY, _STRUCT = 1, 2, 8, 12
_INTEGERS = (4, 5, 6)
_HEADER_BYTES = 16 << 10  # a header may hold the page's least and greatest values
_DICTIONARY_HEADER = 64
_MAX_DEPTH = 4
_LENGTH = struct.Struct("<I")


def value_ranges(file: File, start: int, size: int, optional: bool) -> list[tuple[int, int]] | None:
    """Find the offset and size of each value in a column chunk. None if it must be unpacked.

    `optional` columns have definition levels. A chunk with nulls gives None.
    """
    ranges: list[tuple[int, int]] = []
    stop = start + size
    try:
        while start < stop:
            head = file.read(start, min(_HEADER_BYTES, stop - start)).data
            header, length = _struct(head, 0, 0)
            start += length
            if not 0 <= header[3] == header[2] <= stop - start:
                return None
            count, at = _first_value(header, file.read(start, min(4, header[3])).data, optional)
            is_sparse = 4 not in header and header[3] >= count * LONG_VALUE
            page = file.read(start, 0 if is_sparse else header[3]).data
            if 4 in header and zlib.crc32(page) != header[4] & 0xFFFFFFFF:
                return None
            for _ in range(count):
                if at + 4 > header[3]:
                    return None
                (length,) = _LENGTH.unpack(
                    file.read(start + at, 4).data if is_sparse else page[at : at + 4]
                )
                ranges.append((start + at + 4, length))
                at += 4 + length
            if at != header[3]:
                return None
            start += at
    except (ValueError, LookupError, TypeError, struct.error):
        return None
    return ranges


def dictionary_size(file: File, start: int) -> tuple[int, int]:
    """Return the value count and unpacked size of the dictionary page at `start`, or zeros."""
    try:
        header = _struct(file.read(start, min(_DICTIONARY_HEADER, file.size - start)).data, 0, 0)[0]
        return int(header[7][1]), int(header[2])
    except (ValueError, LookupError, TypeError):
        return 0, 0


def _first_value(header: dict[int, Any], page: memoryview, optional: bool) -> tuple[int, int]:
    """Count a page's values, and find where they start. The keys follow parquet.thrift."""
    if header[1] == _DATA_PAGE and header[5][2] == _PLAIN:
        if not optional:
            return header[5][1], 0
        if header[5][3] == _RLE:
            return header[5][1], 4 + _LENGTH.unpack_from(page)[0]
    elif (
        header[1] == _DATA_PAGE_V2 and header[8][4] == _PLAIN and header[8][5] >= header[8][6] == 0
    ):
        return header[8][1], header[8][5]
    raise ValueError("not a page of plain values")


def _struct(data: memoryview, at: int, depth: int) -> tuple[dict[int, Any], int]:
    """Parse a compact Thrift struct. Return its integers and inner structs, and its end offset."""
    fields: dict[int, Any] = {}
    number = 0
    while tag := data[at]:
        step, kind, at = tag >> 4, tag & 15, at + 1
        number += step
        if not step or depth > _MAX_DEPTH:
            raise ValueError("not a page header")
        if kind in _INTEGERS:
            value, at = _varint(data, at)
            fields[number] = (value >> 1) ^ -(value & 1)
        elif kind == _BINARY:
            length, at = _varint(data, at)
            at += length
        elif kind == _STRUCT:
            fields[number], at = _struct(data, at, depth + 1)
        elif kind not in (_TRUE, _FALSE):
            raise ValueError("not a page header")
    return fields, at + 1


def _varint(data: memoryview, at: int) -> tuple[int, int]:
    value = 0
    for index, byte in enumerate(data[at : at + 10]):
        value |= (byte & 127) << 7 * index
        if byte < 128:
            return value, at + index + 1
    raise ValueError("not an integer")
