"""The structure of a JPEG file, and `Jpeg`'s index (docs/contributing/file-formats.md)."""

import struct
from dataclasses import dataclass

import numpy as np

from ...._util.arrays import Ints

SIZE = struct.Struct(">HH")
START, END = memoryview(b"\xff\xd8"), memoryview(b"\xff\xd9")
FRAMES = frozenset(range(0xC0, 0xD0)) - {0xC4, 0xC8, 0xCC}

_SEGMENT = struct.Struct(">BBH")
_FRAME = struct.Struct(">BHHBBBB")
_ORDINARY_FRAMES, _PROGRESSIVE = (0xC0, 0xC1, 0xC2), 0xC2
_SCAN, _QUANTISATION, _RESTART_INTERVAL, _EXIF, _INDEX = 0xDA, 0xDB, 0xDD, 0xE1, 0xE9
_WITH_LENGTH = frozenset([*range(0xC0, 0xD0), *range(0xDA, 0xFF)])
_PASSED = _WITH_LENGTH - {*_ORDINARY_FRAMES, _SCAN, _QUANTISATION, _RESTART_INTERVAL, _EXIF, _INDEX}
_SAMPLINGS = (0x11, 0x12, 0x21, 0x22)  # luma samplings; chroma must have one block a tile
_MAX_SEGMENTS = 1024

_SIGNATURE = b"shardpipes\0\x01"  # The last byte is the version.
_INDEX_HEAD = len(_SIGNATURE) + SIZE.size
_INDEX_BYTES = 64_000
_INDEX_ENTRY = np.dtype(">u2")


@dataclass(slots=True)
class JpegLayout:
    """A JPEG's header. A tile is what the standard calls a minimum coded unit."""

    height: int = 0
    width: int = 0
    channels: int = 3
    tile_height: int = 8
    tile_width: int = 8
    interval: int = 0  # tiles between restart markers; 0 without any
    one_scan: bool = False
    app1: tuple[memoryview, ...] = ()  # the segments that hold EXIF and XMP data
    size_at: int = 0
    luma_table_at: int = 0
    scan_at: int = 0
    index: bytes = b""

    @property
    def tiles(self) -> tuple[int, int]:
        return -(-self.height // self.tile_height), -(-self.width // self.tile_width)


def layout_of(data: memoryview) -> JpegLayout | None:
    """Parse an ordinary grey or colour JPEG's header. None for anything else, damaged or not."""
    try:
        return _parse(data) if data[:2] == START else None
    except (struct.error, IndexError):
        return None


def _parse(data: memoryview) -> JpegLayout | None:
    layout, end, parts = JpegLayout(), 2, []
    tables: dict[int, int] = {}
    frame, size, unpack = 0, len(data), _SEGMENT.unpack_from
    for _ in range(_MAX_SEGMENTS):
        lead, marker, length = unpack(data, end)
        start, end = end + 4, end + 2 + length
        if lead != 0xFF or length < 2 or end > size:
            return None
        if marker in _PASSED:
            continue
        if marker == _QUANTISATION:
            for at in range(start, end, 65):
                if data[at] > 3 or at + 65 > end:  # 16-bit tables are not ordinary
                    return None
                tables[data[at]] = at + 1
        elif marker == _INDEX:
            parts.append(data[start:end])
        elif marker in _ORDINARY_FRAMES:
            frame, layout.one_scan = start, marker != _PROGRESSIVE
        elif marker == _RESTART_INTERVAL:
            layout.interval = data[start] << 8 | data[start + 1]
        elif marker == _SCAN:
            break
        elif marker == _EXIF:
            layout.app1 += (data[start:end],)
        else:
            return None
    else:
        return None

    bits, height, width, channels, _, sampling, table = _FRAME.unpack_from(data, frame)
    if (
        not (frame and height and width)
        or bits != 8
        or channels not in (1, 3)
        or table not in tables
    ):
        return None
    if channels == 3:
        if sampling not in _SAMPLINGS or not data[frame + 10] == data[frame + 13] == 0x11:
            return None
        layout.tile_height, layout.tile_width = 8 * (sampling & 15), 8 * (sampling >> 4)
    layout.height, layout.width, layout.channels = height, width, channels
    layout.one_scan &= length > 2 and data[start] == channels
    layout.size_at, layout.luma_table_at, layout.scan_at = frame + 1, tables[table], end
    head = _SIGNATURE + SIZE.pack(height, width)
    for part in map(bytes, parts):
        layout.index += part[_INDEX_HEAD:] if part.startswith(head) else b""
    return layout


def intervals(data: memoryview, layout: JpegLayout) -> tuple[Ints, Ints] | None:
    """Find the size of each restart interval, its marker included, and where it ends.

    Both arrays start with one more value: where the scan starts. Return None unless every row of
    tiles is a whole number of intervals and all of them are there.
    """
    rows, columns = layout.tiles
    if not layout.interval or columns % layout.interval:
        return None
    count = rows * columns // layout.interval
    if len(layout.index) == 2 * count:
        sizes = np.frombuffer(b"\0\0" + layout.index, _INDEX_ENTRY).astype(np.int64)
        sizes[0] = layout.scan_at
        if (ends := np.add.accumulate(sizes)).item(-1) == len(data):
            return sizes, ends
    ends = _search_ends(data, layout.scan_at)
    is_whole = len(ends) == count + 1 and ends[-1] == len(data)
    return (np.diff(ends, prepend=0), ends) if is_whole else None


def _search_ends(data: memoryview, scan_at: int) -> Ints:
    scan = np.frombuffer(data, np.uint8, offset=scan_at)
    marks = np.flatnonzero(scan[:-1] == 0xFF)
    return np.concatenate([[scan_at], marks[scan[marks + 1] != 0] + scan_at + 2])


def segment(marker: int, body: bytes) -> bytes:
    return _SEGMENT.pack(0xFF, marker, len(body) + 2) + body


def with_index(jpeg: bytes, metadata: bytes) -> bytes:
    """Add the index, and segments of metadata, to a JFIF file fresh from the encoder."""
    data = memoryview(jpeg)
    layout = layout_of(data)
    assert layout is not None
    index = np.diff(_search_ends(data, layout.scan_at)).astype(_INDEX_ENTRY).tobytes()
    head = _SIGNATURE + SIZE.pack(layout.height, layout.width)
    parts = [head + index[at : at + _INDEX_BYTES] for at in range(0, len(index), _INDEX_BYTES)]
    segments = [segment(_INDEX, part) for part in parts]
    after_jfif = 4 + _SEGMENT.unpack_from(data, 2)[2]
    return b"".join([data[:after_jfif], *segments, metadata, data[after_jfif:]])
