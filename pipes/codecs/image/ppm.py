"""Decoded pixels as stored: a binary PPM file with a comment of ours (docs/image-storage.md)."""

import re

import numpy as np

from ..._util.arrays import Bytes

_HEADER = re.compile(rb"P6\n#shardpipes 1 orientation ([0-8])\n(\d{1,5}) (\d{1,5})\n255\n")


def pack(pixels: Bytes, orientation: int) -> bytes:
    height, width, _ = pixels.shape
    header = f"P6\n#shardpipes 1 orientation {orientation}\n{width} {height}\n255\n"
    return header.encode() + pixels.tobytes()


def unpack(data: memoryview) -> tuple[Bytes, int] | None:
    """A read-only view of the pixels, and their orientation. None for any other file."""
    if not (header := _HEADER.match(data)):
        return None
    orientation, width, height = map(int, header.groups())
    if len(data) != header.end() + height * width * 3:
        return None
    return np.ndarray((height, width, 3), np.uint8, data.toreadonly(), header.end()), orientation
