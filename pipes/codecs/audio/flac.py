"""FLAC files, whose last frame must end where their header says. libFLAC checks the frames."""

import re
from collections.abc import Iterator

from .sound import AudioStream, Sound, cut_short

_SYNC = re.compile(rb"\xff[\xf8\xf9]").finditer
_TAILS = (1 << 14, 1 << 17, 1 << 22)  # tail sizes to search; the last frame is usually in the first
_BLOCKS = (0, 192, 576, 1152, 2304, 4608, 0, 0, *(256 << n for n in range(8)))


class Flac(Sound):
    magic = re.compile(b"fLaC")

    def __init__(self, stream: AudioStream) -> None:
        super().__init__(stream)
        head = stream.at(0, 26)
        block, claimed = int.from_bytes(head[10:12]), int.from_bytes(head[21:26]) % (1 << 36)
        for size in _TAILS:
            ends = _frame_ends(stream.at(max(0, stream.size - size), size), block)
            if claimed and claimed in ends:
                return
            if not claimed and (last := _last(list(ends), block, size >= stream.size)):
                self.frames = last
                return
        raise cut_short("its last frame is missing")


def _last(ends: list[int], block: int, is_whole: bool) -> int:
    """Find the length of a file whose header has none, as if written to a pipe. 0 if not found."""
    # Audio data may look like one frame header, but hardly like two consecutive ones.
    for end, *earlier in (ends[n : n + 4] for n in range(len(ends))):
        if any(0 < end - other <= block for other in earlier):
            return end
    return ends[-1] if ends and ends[-1] <= block and is_whole else 0


def _frame_ends(data: bytes, block: int) -> Iterator[int]:
    """Yield the end sample of each frame whose header is in `data`, from the last one backwards."""
    for offset in reversed([found.start() for found in _SYNC(data)]):
        header = data[offset : offset + 16].ljust(16, b"\0")
        size_code, rate_code = divmod(header[2], 16)
        ones = 8 - (header[4] ^ 0xFF).bit_length()  # the number is coded as in UTF-8
        if not size_code or ones in (1, 8):
            continue
        number, at = header[4] & 0x7F >> ones, 4 + max(1, ones)
        for byte in header[5:at]:
            number = number << 6 | byte & 0x3F
        width = {6: 1, 7: 2}.get(size_code, 0)
        size = _BLOCKS[size_code] or int.from_bytes(header[at : at + width]) + 1
        if not _crc8(header[: at + width + {12: 1, 13: 2, 14: 2}.get(rate_code, 0) + 1]):
            yield (number if header[1] & 1 else number * block) + size


def _crc8(data: bytes) -> int:
    crc = 0
    for byte in data:
        crc ^= byte
        for _ in range(8):
            crc = crc << 1 ^ (0x107 if crc & 0x80 else 0)
    return crc
