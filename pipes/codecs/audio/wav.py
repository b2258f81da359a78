"""WAV files. Plain samples are copied directly, and libsndfile decodes the others."""

import re
import struct
from typing import Any

import numpy as np

from .sound import AudioStream, Samples, Sound, UnsuitedError, check_finite, cut_short, put_channels

_MAX_CHUNKS = 1024
_PADDING = 4096
_BLOCK_BYTES = 1 << 19
_CHUNK_OR_TAG = re.compile(rb"\0?(?:[A-Za-z_][ -~]{3}...\0|ID3|TAG|APETAGEX)", re.DOTALL).match
_MPEG, _EXTENSIBLE = (0x50, 0x55), 0xFFFE
_PLAIN: dict[tuple[int, int], tuple[np.dtype[Any], np.float32]] = {  # by format tag and bits
    (1, 16): (np.dtype("<i2"), np.float32(2**-15)),
    (1, 32): (np.dtype("<i4"), np.float32(2**-31)),
    (3, 32): (np.dtype("<f4"), np.float32(1)),
}


class Wav(Sound):
    magic = re.compile(rb"(?:RIFF|RIFX|RF64)....WAVE", re.DOTALL)

    def __init__(self, stream: AudioStream) -> None:
        head = stream.at(0, 36)
        order = ">" if head.startswith(b"RIFX") else "<"
        description, self._offset, claimed = _chunks(stream, order)
        tag, channels, rate, _, step, bits = struct.unpack_from(order + "HHIIHH", description)
        if tag == _EXTENSIBLE:
            (tag,) = struct.unpack_from(order + "H", description, 24)
        if tag in _MPEG:
            raise UnsuitedError
        size = _size_of_sound(stream, head, self._offset, claimed)
        is_plain = order == "<" and channels > 0 and step == channels * bits // 8
        self.plain = _PLAIN.get((tag, bits)) if is_plain else None
        """The type and the scale of samples that need no decoder."""
        if self.plain:
            self._stream, self.rate, self.channels = stream, rate, channels
            self.frames = size // step
        elif size and not claimed:  # libsndfile would believe the header.
            raise UnsuitedError
        else:
            super().__init__(stream)

    def read(self, start: int, out: Samples) -> None:
        if not self.plain:
            return super().read(start, out)
        dtype, scale = self.plain
        step = dtype.itemsize * self.channels
        for done in range(0, out.shape[1], count := max(1, _BLOCK_BYTES // step)):
            part = out[:, done : done + count]
            data = self._stream.view(self._offset + (start + done) * step, part.shape[1] * step)
            block = np.frombuffer(data, dtype)
            if dtype.kind == "f":
                check_finite(block)
            if self.channels == 1:
                part[0] = block  # Converting and scaling in one call takes longer.
                part *= scale
            else:
                put_channels((block.astype(np.float32) * scale).reshape(-1, self.channels), part)


def _chunks(stream: AudioStream, order: str) -> tuple[bytes, int, int]:
    """Find the description of the samples, their offset, and the size that the header claims."""
    offset, description = 12, b""
    for _ in range(_MAX_CHUNKS):
        if len(chunk := stream.at(offset, 40)) < 8:
            break
        name, size = struct.unpack_from(order + "4sI", chunk)
        if name == b"data":
            return description.ljust(26, b"\0"), offset + 8, size
        description = chunk[8 : 8 + size] if name == b"fmt " else description
        offset += 8 + size + size % 2
    raise cut_short("it has no data chunk")


def _size_of_sound(stream: AudioStream, head: bytes, offset: int, size: int) -> int:
    """Check the claimed `size` against the file's, and return the bytes of audio."""
    available = stream.size - offset
    if head[12:16] == b"ds64":
        size = int.from_bytes(head[28:36], "little")
    elif 0x7FFF0000 <= size <= 0x80000000 or size >= 0xFFFF0000:
        return available  # A placeholder size from a program that wrote to a pipe.
    # Some writers count the header too.
    if size == available or size in (stream.size, stream.size - 8):
        return available
    rest, whole = (
        available - size,
        int.from_bytes(head[4:8], "big" if head[3:4] == b"X" else "little"),
    )
    is_followed = rest > 0 and _CHUNK_OR_TAG(stream.at(offset + size, 9))
    if not size and not is_followed:  # A recorder stopped before it finished the header.
        return available
    if rest < 0 or not (is_followed or rest < 8 or (rest < _PADDING and offset + size >= whole)):
        raise cut_short(f"its header counts {size:,} bytes of sound, and {available:,} follow")
    return size
