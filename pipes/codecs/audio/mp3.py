"""MP3 files, whose frames are found here.

libsndfile guesses the length of a file without a Xing tag and stops there, and its seek reads
everything before the target. So it is given a small file of just the frames that a segment needs.
"""

import functools
import re
from array import array
from collections.abc import Iterator, Sequence
from itertools import islice, pairwise

from ...errors import DataError
from ...storage.source import Source
from .sound import AudioStream, Samples, Sound, UnsuitedError, cut_short

_RATES = {3: (44_100, 48_000, 32_000), 2: (22_050, 24_000, 16_000), 0: (11_025, 12_000, 8_000)}
_MPEG1_KBPS = (0, 32, 40, 48, 56, 64, 80, 96, 112, 128, 160, 192, 224, 256, 320, 0)
_MPEG2_KBPS = (0, 8, 16, 24, 32, 40, 48, 56, 64, 80, 96, 112, 128, 144, 160, 0)
_DELAY = 529  # samples by which every decoder lags
_OVERLAP = 2  # frames whose audio reaches into the next
_CYCLE = 8  # frames after which the decoder rounds in the same way again
_PIECE = 1 << 16
_PADDING = 4096
_RUN = 4  # frames in a row that are needed, so that other bytes hardly match
_HEADER = re.compile(rb"\xff[\xe2\xe3\xf2\xf3\xfa\xfb]")
_TRAILER = re.compile(rb"\0*(?:TAG|APETAGEX|LYRICSBEGIN|\Z)").match


def after_tags(stream: AudioStream, offset: int) -> int:
    """Find where the ID3v2 tags that start here end, with the zeros that pad them."""
    for _ in range(64):
        head = stream.at(offset, 10)
        if len(head) < 10 or not head.startswith(b"ID3"):
            break
        size = sum((byte & 127) << 7 * n for n, byte in enumerate(head[:5:-1]))
        offset += size + (20 if head[5] & 16 else 10)
        rest = stream.at(offset, _PADDING)
        offset += len(rest) - len(rest.lstrip(b"\0"))
    return offset


@functools.cache
def _frame_sizes(version: int, rate_code: int) -> list[int]:
    """List the frame size for each value of a header's third byte. Invalid values get 0."""
    factor, kbps = (144_000, _MPEG1_KBPS) if version == 3 else (72_000, _MPEG2_KBPS)
    sizes = [factor * kbps[byte >> 4] // _RATES[version][rate_code] for byte in range(256)]
    return [
        size + (byte >> 1 & 1) if size and byte >> 2 & 3 == rate_code else 0
        for byte, size in enumerate(sizes)
    ]


def first_frame(stream: AudioStream, offset: int = 0) -> int | None:
    """Find the first run of frames that starts soon after `offset`."""
    data = stream.at(offset, _PIECE // 2)
    for found in _HEADER.finditer(data, 0, len(data) - 3):
        at, version, rate_code = found.start(), found[0][1] >> 3 & 3, data[found.end()] >> 2 & 3
        for _ in range(_RUN if rate_code < 3 else 0):
            is_header = data[at : at + 2] == found[0] and at + 3 < len(data)
            if not (size := is_header and _frame_sizes(version, rate_code)[data[at + 2]]):
                break
            at += size
        else:
            if rate_code < 3:
                return offset + found.start()
    return None


class Mp3(Sound):
    magic = _HEADER

    def __init__(self, stream: AudioStream, is_excerpt: bool = False) -> None:
        """Read the header. An excerpt of a broadcast may end within a frame."""
        self._stream, self._head = stream, stream.at(0, 256).ljust(256, b"\0")
        self._is_excerpt = is_excerpt
        version, rate_code = self._head[1] >> 3 & 3, self._head[2] >> 2 & 3
        if rate_code == 3 or not _frame_sizes(version, rate_code)[self._head[2]]:
            raise UnsuitedError
        self._sizes, self._is_mpeg1 = _frame_sizes(version, rate_code), version == 3
        self.rate, self.channels = _RATES[version][rate_code], 1 if self._head[3] >= 0xC0 else 2
        self._samples = 1152 if self._is_mpeg1 else 576
        self._side = ((9, 17), (17, 32))[self._is_mpeg1][self.channels - 1]
        self._first = self._delay = self._count = padding = size = 0
        if self._head.startswith((b"Xing", b"Info"), 4 + self._side):
            padding, size = self._read_tag(self._head[8 + self._side :])
        self._known: Sequence[int] = ()
        self._end = size
        if not (self._count and self._first < size <= stream.size and self._ends_at(size)):
            self._known = array("q", self._walk(self._first))
            # Some encoders count the tag's frame too, but then no bytes are missing either.
            found, is_whole = len(self._known) - 1, self._known[-1] >= min(size, stream.size)
            if found + is_whole < self._count:
                raise cut_short(f"it has {found:,} of its {self._count:,} frames")
            self._count = found
        self.frames = self._count * self._samples - self._delay - max(0, padding - _DELAY)

    def _read_tag(self, tag: bytes) -> tuple[int, int]:
        """Parse a Xing tag.

        Return the samples of padding, and the file's size if that is certain.
        """
        flags, at, fields = tag[3], 4, []
        for bit, width in enumerate((4, 4, 100, 4)):
            width *= flags >> bit & 1
            fields.append(int.from_bytes(tag[at : at + width]))
            at += width
        self._first, self._count, self._delay = self._sizes[self._head[2]], fields[0], _DELAY
        if not tag[at] or 8 + self._side + at + 24 > self._first:  # it lacks LAME's part
            return 0, 0
        delay, padding = divmod(int.from_bytes(tag[at + 21 : at + 24]), 1 << 12)
        self._delay += delay
        return padding, fields[1]

    def read(self, start: int, out: Samples) -> None:
        start += self._delay
        first = start // self._samples - _OVERLAP
        # A frame's data may start in earlier frames, by up to 511 bytes.
        step = self._step()
        smallest = int(step) or self._sizes[0x10 | self._head[2] & 12]
        lead = (511 if self._is_mpeg1 else 255) // (smallest - 6 - self._side) + 1
        begin = max(0, first - lead) // _CYCLE * _CYCLE
        offsets = self._offsets(begin, -(-(start + out.shape[1]) // self._samples), step)
        frames = bytearray(self._stream.at(offsets[0], offsets[-1] - offsets[0]))
        self._mute(frames, [offset - offsets[0] for offset in offsets], first - begin)
        # After a silent frame of the smallest size, libsndfile guesses too great a length.
        header = bytes([0xFF, self._head[1] | 1, 0x10 | self._head[2] & 12, self._head[3] & 0xC0])
        silent = header.ljust(self._sizes[header[2]], b"\0")
        excerpt = Sound(AudioStream(Source(silent + frames + silent)))
        excerpt.read_on(start - (begin - 1) * self._samples, out)

    def _mute(self, frames: bytearray, offsets: list[int], leading: int) -> None:
        """Silence the `leading` frames, and those whose data starts before the first frame."""
        earlier = 0
        for number, (offset, end) in enumerate(pairwise(offsets)):
            if number >= leading and earlier >= 511:
                break
            side = offset + (4 if frames[offset + 1] & 1 else 6)
            # The first 9 or 8 bits say how far back the data starts. They stay for later frames.
            back = int.from_bytes(frames[side : side + 2]) >> 8 - self._is_mpeg1
            if number < leading or back > earlier:
                frames[side + 1] &= 0x80 * self._is_mpeg1
                frames[side + 2 : side + self._side] = bytes(self._side - 2)
            earlier += end - side - self._side

    def _step(self) -> float:
        """Return the mean frame size if the tag shows a constant bit rate, and else 0."""
        code = self._stream.at(self._first + 2, 1) or b"\0"
        kbps = (_MPEG1_KBPS if self._is_mpeg1 else _MPEG2_KBPS)[code[0] >> 4]
        step = self._samples * 125 * kbps / self.rate
        is_even = abs(self._first + self._count * step - self._end) < 2
        return step if is_even and self._head.startswith(b"Info", 4 + self._side) else 0

    def _offsets(self, begin: int, stop: int, step: float) -> Sequence[int]:
        """Find where frames `begin` to `stop` start, both included."""
        if self._known:
            return self._known[begin : stop + 1]
        offset, skipped = self._first, begin
        if step and begin:
            near = self._first + round(begin * step) - 2
            if (at := self._stream.at(near, 6).find(b"\xff" + self._head[1:2])) >= 0:
                offset, skipped = near + at, 0
        offsets = array("q", islice(self._walk(offset), skipped, skipped + stop - begin + 1))
        if len(offsets) <= stop - begin or (stop == self._count and offsets[-1] != self._end):
            raise cut_short(f"it does not have the {self._count:,} frames that its tag counts")
        return offsets

    def _walk(self, offset: int) -> Iterator[int]:
        """Yield where each frame from here on starts, and then where the last one ends."""
        sizes, second, is_mono = self._sizes, self._head[1] | 1, self.channels == 1
        while True:
            data, at = self._stream.at(offset, _PIECE), 0
            last = len(data) - 4
            while at <= last and data[at] == 0xFF and data[at + 1] | 1 == second:
                if not (size := sizes[data[at + 2]]) or (data[at + 3] >= 0xC0) != is_mono:
                    break
                yield offset + at
                at += size
            if (offset := offset + at) > self._stream.size:
                if self._is_excerpt:
                    return
                raise cut_short("it ends within a frame")
            if not at:
                break
        if not self._ends_at(offset):
            raise DataError(
                f"there is no MP3 frame at byte {offset:,}. The file is damaged, or several were "
                "joined. Restore it, or encode it again."
            )
        yield offset

    def _ends_at(self, offset: int) -> bool:
        """Whether the audio ends at `offset`.

        Only tags may follow or, if the Xing tag counts the frames, a few stray bytes.
        """
        offset = after_tags(self._stream, offset)
        found = _TRAILER(rest := self._stream.at(offset, _PADDING))
        if found and found[0].endswith(b"TAG"):  # Another file may follow these 128 bytes.
            offset = after_tags(self._stream, offset + found.end() + 125)
        elif found and found.end() < _PADDING:
            return True
        elif not self._count or len(rest) == _PADDING:  # The bytes may be damaged frames.
            return False
        return first_frame(self._stream, offset) is None
