"""Pixels as a binary PPM file with a comment of ours (docs/contributing/file-formats.md)."""

import re

import numpy as np

from ..._util.arrays import Bytes
from .exif import Metadata
from .geometry import Shape

_SIZE = rb"([1-9]\d{0,4}) ([1-9]\d{0,4})"
_HEADER = re.compile(
    rb"P6\n#shardpipes [12] orientation ([0-8])(?: from %b)?\n%b\n255\n" % (_SIZE, _SIZE)
)


def pack(pixels: Bytes, orientation: int, first_size: Shape | None) -> bytes:
    height, width, _ = pixels.shape
    comment = f"1 orientation {orientation}"
    if first_size:
        comment = f"2 orientation {orientation} from {first_size[1]} {first_size[0]}"
    return f"P6\n#shardpipes {comment}\n{width} {height}\n255\n".encode() + pixels.tobytes()


def unpack(data: memoryview) -> tuple[Bytes, Metadata] | None:
    """Return a read-only view of the pixels, and their metadata. None for any other file."""
    if not (header := _HEADER.match(data)):
        return None
    orientation, first_width, first_height, width, height = map(int, header.groups(b"0"))
    if len(data) != header.end() + height * width * 3:
        return None
    first_size = (first_height, first_width) if first_width else None
    pixels: Bytes = np.ndarray((height, width, 3), np.uint8, data.toreadonly(), header.end())
    return pixels, Metadata(orientation, first_size=first_size)
