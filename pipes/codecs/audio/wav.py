"""WAV files, whose header must agree with their size."""

import re
from typing import Literal

import numpy as np

from ...errors import DataError
from .sound import Samples, Sound, Stream, cut_short

_MAX_CHUNKS = 1024
_PADDING = 4096
_CHUNK_OR_TAG = re.compile(rb"\0?(?:[A-Za-z_][ -~]{3}...\0|ID3|TAG|APETAGEX)", re.DOTALL).match


class Wav(Sound):
    magic = re.compile(rb"(?:RIFF|RIFX|RF64)....WAVE", re.DOTALL)

    def __init__(self, stream: Stream) -> None:
        _check_size(stream)
        super().__init__(stream)
        if self._file.subtype.startswith("MPEG"):
            raise DataError("it is MP3 inside WAV. Unwrap it: ffmpeg -i a.wav -c copy a.mp3")

    def read(self, start: int, out: Samples) -> None:
        with np.errstate(all="ignore"):
            super().read(start, out)
        if self._file.subtype in ("FLOAT", "DOUBLE") and not np.isfinite(out).all():
            raise DataError("some of its samples are NaN or infinite. Write the file again.")


def _check_size(stream: Stream) -> None:
    head, offset = stream.at(0, 36), 12
    order: Literal["big", "little"] = "big" if head.startswith(b"RIFX") else "little"
    for _ in range(_MAX_CHUNKS):
        chunk = stream.at(offset, 8)
        offset, size = offset + 8, int.from_bytes(chunk[4:], order)
        if chunk[:4] == b"data" or not chunk:
            break
        offset += size + size % 2
    if chunk[:4] != b"data":
        raise cut_short("it has no data chunk")
    if head[12:16] == b"ds64":
        size = int.from_bytes(head[28:36], order)
    elif 0x7FFF0000 <= size <= 0x80000000 or size >= 0xFFFF0000:
        return  # What programs write to a pipe, where they cannot go back to give the size.
    rest = stream.size - offset - size
    is_padding = rest < 8 or (rest < _PADDING and offset + size >= int.from_bytes(head[4:8], order))
    if rest < 0 or not (is_padding or _CHUNK_OR_TAG(stream.at(offset + size, 9))):
        raise cut_short(f"its header counts {size:,} bytes of sound, and {size + rest:,} follow")
