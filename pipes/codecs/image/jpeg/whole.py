"""Decoding all of a JPEG, and telling a damaged file from one that is only odd.

libjpeg fills lost pixels with grey and only warns. Pillow ignores its warnings. simplejpeg stops at
the first, so a harmless one would hide the rest: an odd file is cleaned and then judged again.
"""

import re
import struct
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import simplejpeg

from ...._util.arrays import Bytes
from ....errors import DataError
from ...decoder import is_bad_data
from .. import pillow
from ..limits import check_size
from .layout import END, FRAMES, START, segment

_LOST_PIXELS = re.compile("premature end|bad huffman|bad arithmetic|instead of RST", re.IGNORECASE)
_UNUSED_BYTES = re.compile(r"(\d+) extraneous bytes before marker 0xd9")
_MARKER = re.compile(rb"\xff[^\x00\xd0-\xd7\xff]")
_BEFORE_RESTART = re.compile(rb"(?<!\xff)(?=\xff++[\xd0-\xd7])")

_SEQUENTIAL, _PROGRESSIVE = (0xC0, 0xC1, 0xC9), (0xC2, 0xCA)
_FIRST_ARITHMETIC, _SCAN, _JFIF, _ADOBE = 0xC9, 0xDA, 0xE0, 0xEE
_PLAIN_JFIF = b"JFIF\0\1\1\0\0\1\0\1\0\0"
_PROBE = b"\x5a\xa7\x33\xc9" * 4


class Segment(NamedTuple):
    marker: int
    body: bytes
    scan: bytes = b""
    """The coded pixels that follow a scan's header."""


def segments(data: memoryview, header_only: bool = False) -> Iterator[Segment]:
    """Yield the segments of any JPEG up to its end marker, skipping the bytes between them."""
    at = len(START)
    while found := _MARKER.search(data, at):
        marker, start = data[found.end() - 1], found.end()
        if marker == END[1] or (header_only and marker == _SCAN):
            yield Segment(marker, b"")
            return
        at = start + max(2, int.from_bytes(data[start : start + 2]))
        body, scan = data[start + 2 : at].tobytes(), b""
        if marker == _SCAN:
            end = found.start() if (found := _MARKER.search(data, at)) else len(data)
            scan, at = data[at:end].tobytes().rstrip(b"\xff"), end
        yield Segment(marker, body, scan)


def decode_whole(data: memoryview, max_pixels: int) -> Bytes:
    """Decode a JPEG to the (H, W, 3) pixels that Pillow gives. Raise if pixels are missing."""
    pixels, complaint = _by_libjpeg(data, max_pixels)
    if pixels is not None:
        return pixels
    parts, has_end = _cleaned(data)
    jpeg = _joined(parts)
    # libjpeg reads ahead, so at first it may count too few unused bytes.
    for _ in range(4 if complaint else 0):
        pixels, complaint = _by_libjpeg(jpeg, max_pixels)
        if not (unused := _UNUSED_BYTES.search(complaint)):
            break
        jpeg = jpeg[: -len(END) - int(unused[1])] + END

    if _LOST_PIXELS.search(complaint):
        raise DataError(f"the JPEG is cut short or damaged: {complaint}")
    # Filler after a cut, such as the zeros of an unfinished download, decodes without complaint.
    if not has_end and (complaint or len(set(jpeg[-18:-2])) == 1):
        raise DataError("the JPEG is cut short or damaged: it has no end marker")
    if pixels is not None:
        return pixels
    pixels = _by_pillow(jpeg, max_pixels)
    # libjpeg could not tell whether pixels are missing. So append bytes to the coded pixels: they
    # change the result only if those are cut short. Arithmetic coding may end short by design.
    if complaint and not any(p.marker in FRAMES and p.marker >= _FIRST_ARITHMETIC for p in parts):
        probed = _by_pillow(_joined(parts, _PROBE), max_pixels)
        if not np.array_equal(pixels, probed):
            raise DataError("the JPEG is cut short or damaged: some of its pixels are missing")
    return pixels


def _by_libjpeg(data: memoryview | bytes, max_pixels: int) -> tuple[Bytes | None, str]:
    """Return the pixels, or libjpeg's first warning. Neither for valid CMYK, which needs Pillow."""
    try:
        height, width, colorspace, _ = simplejpeg.decode_jpeg_header(data)
        check_size(height, width, max_pixels)
        pixels: Bytes = simplejpeg.decode_jpeg(data)
    except (ValueError, KeyError) as error:  # KeyError: a subsampling that has no name
        if not is_bad_data(error):
            raise
        return None, repr(error) if isinstance(error, KeyError) else str(error)
    return None if colorspace in ("CMYK", "YCCK") else pixels, ""


def _by_pillow(jpeg: bytes, max_pixels: int) -> Bytes:
    return pillow.converted(pillow.loaded(memoryview(jpeg), max_pixels), "RGB")


def _cleaned(data: memoryview) -> tuple[list[Segment], bool]:
    """Return the segments that the pixels need, with harmless faults repaired.

    Also return whether the file has its end marker.
    """
    parts: list[Segment] = []
    frame, missing = 0, 1  # `missing` counts the coefficients of a pixel that are not yet final
    for marker, body, scan in segments(data):
        if marker == END[1]:
            return parts, True
        if missing <= 0:
            continue
        if marker in FRAMES and len(body) > 5:
            frame, missing = marker, 64 * body[5]
        elif marker == _SCAN and len(body) > 3:
            first, last, precision = struct.unpack("3B", body[-3:])
            if frame not in _PROGRESSIVE:
                missing -= 64 * body[0]
            elif precision & 15 == 0:
                missing -= (last - first + 1) * body[0]
            if frame in _SEQUENTIAL:
                body = body[:-3] + b"\0\x3f\0"
        elif marker == _JFIF and body.startswith(b"JFIF\0") and len(body) >= len(_PLAIN_JFIF):
            body = _PLAIN_JFIF
        elif marker >= _JFIF and not (marker == _ADOBE and len(body) >= 12):
            continue  # Skip metadata, except JFIF and Adobe, which give the colour space.
        parts.append(Segment(marker, body, scan))
    if missing > 0:
        raise DataError("the JPEG is cut short or damaged: it ends before its last scan")
    return parts, False


def _joined(parts: list[Segment], filler: bytes = b"") -> bytes:
    """Join segments into a file, with `filler` after each run of coded pixels."""
    pieces = [bytes(START)]
    for marker, body, scan in parts:
        pieces.append(segment(marker, body))
        if marker == _SCAN:
            pieces += [_BEFORE_RESTART.sub(filler, scan) if filler else scan, filler]
    return b"".join([*pieces, END])
