"""The sample tables of an ordinary mp4 (ISO 14496-12).

FFmpeg tells when frames are shown only by reading them all, and decodes some to open a file.
"""

import struct
from collections.abc import Iterator
from fractions import Fraction

import numpy as np

from ..._util.arrays import Ints, starts_of
from ...errors import DataError
from ...storage.source import Source
from .containers import CUT_SHORT, check_count, top_boxes
from .packets import Coding, Packets, Turn

Boxes = dict[bytes, memoryview]

_CODECS = {
    b"avc1": ("h264", b"avcC"),
    b"hvc1": ("hevc", b"hvcC"),
    b"hev1": ("hevc", b"hvcC"),
    b"av01": ("libdav1d", b"av1C"),
    b"vp09": ("vp9", b""),
}
_NESTED = (b"edts", b"mdia", b"minf", b"stbl")
_MAX_INDEX_BYTES = 256 << 20
_MAX_CHILDREN = 4096
_ENTRY_BYTES = 78  # bytes of a visual sample entry before its own boxes


def read_tables(source: Source) -> Packets | None:
    """Read the packets of the first video track. Return None if FFmpeg must find them."""
    found = next((box for box in top_boxes(source) if box[0] == b"moov"), None)
    if found is None:
        raise DataError(f"it has no index, so {CUT_SHORT}")
    if found[2] > _MAX_INDEX_BYTES:
        raise DataError(
            f"the video's index is over {_MAX_INDEX_BYTES >> 20} MiB. Cut it into parts."
        )
    try:
        movie = list(_children(source.read_at(*found[1:]).data))
        if b"mvex" in dict(movie):  # fragments have their own tables
            return None
        tracks = (_leaves(content) for kind, content in movie if kind == b"trak")
        track = next((t for t in tracks if bytes(t[b"hdlr"][8:12]) == b"vide"), None)
        return (track and _packets(track, _timescale(dict(movie)[b"mvhd"]), source.size)) or None
    except (LookupError, ValueError, ZeroDivisionError, OverflowError, struct.error) as error:
        raise DataError(f"the video's index is damaged ({error!r}). Restore it.") from error


def _children(data: memoryview) -> Iterator[tuple[bytes, memoryview]]:
    for _ in range(_MAX_CHILDREN):
        if len(data) < 8:
            return
        (size, kind), skip = struct.unpack_from(">I4s", data), 8
        if size == 1:
            size, skip = int.from_bytes(data[8:16]), 16
        if size < skip:
            return
        yield kind, data[skip:size]
        data = data[size:]


def _leaves(data: memoryview, nested: tuple[bytes, ...] = _NESTED) -> Boxes:
    """Collect a track's boxes by type. An outer box hides an inner one, such as a second `hdlr`."""
    boxes = dict(_children(data))
    for at, kind in enumerate(nested):
        if kind in boxes:
            boxes = {**_leaves(boxes[kind], nested[at + 1 :]), **boxes}
    return boxes


def _timescale(header: memoryview) -> int:
    return int(struct.unpack_from(">I", header, 20 if header[0] else 12)[0])


def _table(box: memoryview, dtype: str, columns: int = 1, start: int = 4) -> Ints:
    """Read the columns of a table that starts with its number of rows."""
    (count,) = struct.unpack_from(">I", box, start)
    values = np.frombuffer(box, dtype, count * columns, start + 4)
    return values.astype(np.int64).reshape(count, columns).T


def _expanded(counts: Ints, values: Ints, total: int) -> Ints:
    """Expand run-length coded values, and return the first `total`."""
    values = values.repeat(np.diff(np.minimum(starts_of(counts), total)))
    if len(values) < total:
        raise ValueError("a table is too short")
    return values


def _packets(track: Boxes, movie_scale: int, file_size: int) -> Packets | None:
    coding, scale = _coding(track[b"stsd"]), _timescale(track[b"mdhd"])
    if coding is None or b"stsz" not in track:
        return None
    each, count = struct.unpack_from(">II", track[b"stsz"], 4)
    check_count(count)
    if not count:
        return None
    size = np.full(count, each) if each else _table(track[b"stsz"], ">u4", start=8)[0]
    offset = _offsets(track, size)
    if offset.min() < 0 or offset.max() > file_size or (offset + size).max() > file_size:
        raise DataError(CUT_SHORT)

    counts, durations = _table(track[b"stts"], ">u4", 2)
    pts = starts_of(_expanded(counts, durations, count))[:-1]
    if b"ctts" in track:
        counts, delays = _table(track[b"ctts"], ">u4", 2)
        pts += _expanded(counts, delays.astype(np.int32), count)
    is_key = np.full(count, b"stss" not in track)
    if b"stss" in track:
        is_key[_table(track[b"stss"], ">u4")[0] - 1] = True

    is_shown = np.ones(count, bool)
    if b"elst" in track:
        if (edit := _edit(track[b"elst"], Fraction(scale, movie_scale))) is None:
            return None
        delay, start, duration = edit
        is_shown = (start <= pts) & (pts < start + duration)
        pts += delay - pts[is_shown].min()
    matrix = np.frombuffer(track[b"tkhd"], ">i4", 9, 52 if track[b"tkhd"][0] else 40)
    return Packets(coding, Turn.of(matrix), Fraction(1, scale), offset, size, pts, is_key, is_shown)


def _offsets(track: Boxes, size: Ints) -> Ints:
    """Find each packet's offset.

    Chunks hold consecutive packets; their counts are run-length coded.
    """
    (chunks,) = _table(track[b"co64"], ">u8") if b"co64" in track else _table(track[b"stco"], ">u4")
    firsts, lengths, _ = _table(track[b"stsc"], ">u4", 3)
    lengths = _expanded(np.diff(firsts, append=len(chunks) + 1), lengths, len(chunks))
    chunk, before = _expanded(lengths, np.arange(len(chunks)), len(size)), starts_of(size)
    offset: Ints = chunks[chunk] + before[:-1] - before[starts_of(lengths)[chunk]]
    return offset


def _edit(box: memoryview, to_media: Fraction) -> tuple[int, int, int] | None:
    """Parse an edit list into (delay, start, duration), if it plays one stretch at normal speed."""
    layout = struct.Struct(">Qqi" if box[0] else ">Iii")
    if not 1 <= (count := int.from_bytes(box[4:8])) <= 2:
        return None
    edits = [layout.unpack_from(box, 8 + n * layout.size) for n in range(count)]
    delay = edits.pop(0)[0] if edits[0][1] == -1 else 0
    if len(edits) != 1 or edits[0][1] < 0 or not edits[0][0] or edits[0][2] != 1 << 16:
        return None
    delay, duration = (int(time * to_media + Fraction(1, 2)) for time in (delay, edits[0][0]))
    return delay, edits[0][1], duration


def _coding(descriptions: memoryview) -> Coding | None:
    (kind, entry), *others = _children(descriptions[8:])
    if others:
        raise DataError("the video changes its coding on the way. Store it with Video().")
    if kind not in _CODECS:
        return None
    (codec, config), boxes = _CODECS[kind], dict(_children(entry[_ENTRY_BYTES:]))
    width, height = struct.unpack_from(">HH", entry, 24)
    coding = Coding(codec, bytes(boxes.get(config, b"")), height, width)
    if (colours := bytes(boxes.get(b"colr", b"")))[:4] in (b"nclx", b"nclc"):
        coding = coding._replace(colorspace=colours[9])
    if colours[:4] == b"nclx":
        coding = coding._replace(color_range=1 + (colours[10] >> 7))
    return coding
