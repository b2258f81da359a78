"""The chunks of a PNG, and a quick decode of the plainest kinds."""

import struct
import zlib
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from ..._util.arrays import Bytes
from .limits import check_size
from .resize import _opencv

SIGNATURE = b"\x89PNG\r\n\x1a\n"

_CHUNK = struct.Struct(">I4s")
_HEADER = struct.Struct(">IIBB")
_PIXELS = frozenset([b"IHDR", b"IDAT", b"IEND"])
_IGNORED = frozenset([b"pHYs", b"gAMA", b"cHRM", b"sRGB", b"tIME", b"bKGD", b"sBIT"])
_METADATA = frozenset([b"eXIf", b"tEXt", b"zTXt", b"iTXt"])  # chunks that may hold an orientation
_GREY, _RGB = 0, 2


class Header(NamedTuple):
    width: int
    height: int
    bits: int
    colour_type: int


def header_of(data: memoryview) -> Header | None:
    is_png = len(data) > 25 and bytes(data[:16]) == SIGNATURE + b"\0\0\0\rIHDR"
    return Header(*_HEADER.unpack_from(data, 16)) if is_png else None


def chunks(data: memoryview) -> Iterator[tuple[bytes, memoryview]]:
    """Yield the name of each chunk, and the chunk with its length and checksum."""
    at, name = len(SIGNATURE), b""
    while at + _CHUNK.size <= len(data) and name != b"IEND":
        length, name = _CHUNK.unpack_from(data, at)
        yield name, data[at : at + length + 12]
        at += length + 12


def may_be_turned(data: memoryview) -> bool:
    return any(name in _METADATA for name, _ in chunks(data))


def without_metadata(data: memoryview) -> bytes:
    """Copy a PNG with only its pixels, transparency and orientation."""
    parts = [SIGNATURE]
    for name, chunk in chunks(data):
        if name == b"eXIf":
            parts.append(chunk[:-4].tobytes() + struct.pack(">I", zlib.crc32(chunk[4:-4])))
        elif not name[:1].islower() or name == b"tRNS":
            parts.append(chunk.tobytes())
    return b"".join(parts)


def decode_plain(data: memoryview, max_pixels: int) -> Bytes | None:
    """Decode a whole, opaque PNG of 8 bits without metadata. None leaves the file to Pillow."""
    header, cv2 = header_of(data), _opencv()
    if not header or header.bits != 8 or header.colour_type not in (_GREY, _RGB):
        return None
    parts, name = [memoryview(SIGNATURE)], b""
    for name, chunk in chunks(data):
        if name in _PIXELS:
            parts.append(chunk)
        elif name not in _IGNORED:
            return None
    flag = getattr(cv2, "IMREAD_COLOR_RGB", None) if header.colour_type else cv2.IMREAD_GRAYSCALE
    if name != b"IEND" or len(parts[-1]) != 12 or flag is None:
        return None
    check_size(header.height, header.width, max_pixels)
    try:
        pixels: Bytes | None = cv2.imdecode(np.frombuffer(b"".join(parts), np.uint8), flag)
    except cv2.error:
        return None
    return pixels if pixels is None or pixels.ndim == 3 else pixels[..., None]
