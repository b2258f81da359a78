"""Reads a Parquet file's footer, either whole or only the part for one row group.

pyarrow parses a footer whole, so a shuffled epoch would take time in the square of a file's row
groups. Each group's description is found once, and pyarrow is then given a footer of two groups.
"""

import re
from collections.abc import Sequence

import pyarrow as pa
import pyarrow.parquet as pq

from ...storage import File

_MAGIC = b"PAR1"
_TAIL_BYTES = 16 << 10  # most footers come with the first request
_NEXT_IS_LIST = b"\x19"  # in Thrift's compact protocol
_FILE_OFFSET = b"\x26"  # how the description of a column chunk starts


def read_footer(file: File, once: bool = False) -> bytes:
    """Read the footer's Thrift bytes. With `once`, remote bytes are not kept in the cache."""
    read = file.read_once if once else file.read
    tail = read(max(0, file.size - _TAIL_BYTES), min(file.size, _TAIL_BYTES)).tobytes()
    if tail.endswith(b"PARE"):
        raise ValueError("it is encrypted")
    size = int.from_bytes(tail[-8:-4], "little") + 8
    if not tail.endswith(_MAGIC) or size + len(_MAGIC) > file.size:
        raise ValueError("it does not end with a footer, so it is cut short or still being written")
    return (tail[-size:] if size <= len(tail) else read(file.size - size, size).tobytes())[:-8]


def parse_footer(footer: bytes) -> pq.FileMetaData:
    size = len(footer).to_bytes(4, "little")
    return pq.read_metadata(pa.BufferReader(_MAGIC + footer + size + _MAGIC))


def group_offsets(file: File, footer: bytes, metadata: pq.FileMetaData) -> list[int]:
    """Find where in the file the footer, its list of row groups and each of those start.

    Empty if there are too few groups to gain from it, or if their count shows a false match.
    """
    count, header = metadata.num_row_groups, _list_header(metadata.num_row_groups)
    group = _NEXT_IS_LIST + _list_header(metadata.num_columns) + _FILE_OFFSET
    if count <= 2 or (at := footer.find(_NEXT_IS_LIST + header + group)) < 0:
        return []
    later = [match.start() + 1 for match in re.finditer(re.escape(b"\0" + group), footer)]
    if len(later) != count - 1:
        return []
    return [file.size - 8 - len(footer) + n for n in (0, at + 1, at + 1 + len(header), *later)]


def group_metadata(file: File, offsets: Sequence[int], group: int) -> tuple[pq.FileMetaData, int]:
    """Parse a footer that holds this row group, and give its number there."""
    if not offsets:
        return parse_footer(read_footer(file)), group
    # Always keep the last group, since nothing marks where it ends and the footer's tail starts.
    is_last = group == len(offsets) - 3
    ranges = [offsets[:2], *[offsets[group + 2 : group + 4]] * (not is_last)]
    ranges.append((offsets[-1], file.size - 8))
    head, *rest = (file.read(start, stop - start).tobytes() for start, stop in ranges)
    return parse_footer(b"".join([head, _list_header(len(rest)), *rest])), 0


def _list_header(count: int) -> bytes:
    """Encode Thrift's compact header for a list of `count` structs."""
    if count < 15:
        return bytes([count << 4 | 0x0C])
    digits = [count >> shift & 127 for shift in range(0, count.bit_length(), 7)]
    return bytes([0xFC, *(digit | 128 for digit in digits[:-1]), digits[-1]])
