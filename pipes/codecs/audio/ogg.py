"""Ogg Vorbis and Opus, whose pages are checked here: libsndfile leaves out the damaged ones."""

import re
import struct
import zlib
from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

from ...errors import DataError
from .sound import AudioStream, Samples, Sound, UnsuitedError, cut_short

_HEADER = struct.Struct("<4sxBqIIIB")
_MAX_PAGE = 65_307
_NEAR = 1 << 14  # a range this short is quicker to walk than to bisect
_LEAD_SECONDS = 3  # the decoder may start this long before a segment
_MIRRORED = bytes(int(f"{byte:08b}"[::-1], 2) for byte in range(256))


class _Page(NamedTuple):
    offset: int
    end: int
    is_last: bool
    granule: int
    """The time at the page's end, or -1 if no packet ends in the page."""
    serial: int
    number: int


class Ogg(Sound):
    magic = re.compile(b"OggS")

    def __init__(self, stream: AudioStream) -> None:
        first, codec = next(_walk(stream, 0)), stream.at(28, 8)
        is_multiplexed = stream.at(first.end + 5, 1) == b"\2"  # The next page starts a stream too.
        if is_multiplexed or not codec.startswith((b"\x01vorbis", b"OpusHead")):
            raise UnsuitedError
        self._last = _last_page(stream)
        if self._last.serial != first.serial:
            raise _several()
        # The first page of audio tells at what time the file starts.
        opening = next((page for page in _walk(stream, 0) if page.granule > 0), self._last)
        super().__init__(stream)
        self._is_opus = codec == b"OpusHead"
        self._granules = 48_000 // self.rate if self._is_opus else 1
        if (
            not (self._is_opus or opening.is_last)
            and _vorbis_samples(stream, opening) > opening.granule
        ):
            raise UnsuitedError  # It starts before its time 0, as after `ffmpeg -ss ... -c copy`.

    def read(self, start: int, out: Samples) -> None:
        stream, stop = self._stream, start + out.shape[1]
        begin, low, high = self._granule(start - _LEAD_SECONDS * self.rate), 0, stream.size
        while high - low > _NEAR:
            page = _page_in(stream, middle := (low + high) // 2, high)
            low, high = (page.offset, high) if page and page.granule < begin else (low, middle)
        latest = 0
        for page in _walk(stream, low):
            if page.is_last and page != self._last:
                raise _several()
            if page.granule > self._granule(stop):
                break
            if not page.is_last:
                latest = max(latest, page.granule - self._granule(0) - 1)
        if self._is_opus:
            # Opus needs a while to settle after a seek. Seek even to 0, or libsndfile keeps the
            # encoder's delay in a file whose times start late.
            at = self._seek(max(0, start - self.rate // 2))
        else:  # A libsndfile seek into the last page is off by as much as that page is trimmed.
            at = self._seek(min(start, latest))
        self.read_on(start - at, out)

    def _granule(self, sample: int) -> int:
        return self._last.granule - (self.frames - sample) * self._granules


def _several() -> DataError:
    return DataError("this Ogg file holds several streams. Make them one with ffmpeg.")


def _vorbis_samples(stream: AudioStream, page: _Page) -> int:
    """Count the samples of the first page of audio. Encoders give the long block mode 1."""
    data, sizes = stream.at(page.offset, page.end - page.offset), stream.at(56, 1)[0]
    at, blocks, starts = _HEADER.size + data[26], [], not data[5] & 1
    for length in data[_HEADER.size : at]:
        if starts and length and not data[at] & 1:
            blocks.append(1 << (sizes >> 4 if data[at] & 2 else sizes & 15))
        at, starts = at + length, length < 255
    return sum(a + b for a, b in pairwise(blocks if starts else blocks[:-1])) // 4


def _page(stream: AudioStream, offset: int) -> _Page | None:
    """Parse the page at `offset`. Return None unless it is whole and has the right checksum."""
    head = stream.at(offset, _HEADER.size + 255)
    if len(head) < _HEADER.size or not head.startswith(b"OggS"):
        return None
    _, flags, granule, serial, number, checksum, count = _HEADER.unpack_from(head)
    size = _HEADER.size + count + sum(head[_HEADER.size : _HEADER.size + count])
    data = head[:22] + bytes(4) + stream.at(offset + 26, size - 26)
    # Ogg's checksum is zlib's with the bits in the other order, and without its inversions.
    crc = zlib.crc32(data.translate(_MIRRORED), 0xFFFFFFFF) ^ 0xFFFFFFFF
    if int.from_bytes(crc.to_bytes(4, "little").translate(_MIRRORED)) != checksum:
        return None
    # Recorders need not mark the last page (RFC 7845, section 3).
    is_last = bool(flags & 4) or offset + size == stream.size
    return _Page(offset, offset + size, is_last, granule, serial, number)


def _walk(stream: AudioStream, offset: int) -> Iterator[_Page]:
    """Yield the pages from `offset` to the last one. Raise if one is damaged or missing."""
    before = None
    while not (before and before.is_last):
        page = _page(stream, offset)
        if page and before and page.serial != before.serial:
            raise _several()
        if not page or (before and page.number != before.number + 1):
            raise cut_short(f"the page at byte {offset:,} is wrong or missing")
        yield page
        before, offset = page, page.end


def _page_in(stream: AudioStream, start: int, stop: int) -> _Page | None:
    """Find the first page with a time that starts between these offsets, and close to `start`."""
    for offset in range(start, min(stop, start + 2 * _MAX_PAGE), _NEAR):
        data, at = stream.at(offset, min(_NEAR, stop - offset) + 3), -1
        while (at := data.find(b"OggS", at + 1)) >= 0:
            if (page := _page(stream, offset + at)) and page.granule >= 0:
                return page
    return None


def _last_page(stream: AudioStream) -> _Page:
    start = max(0, stream.size - _MAX_PAGE - 128)  # a tag may follow
    tail, page = stream.at(start, stream.size), None
    at = len(tail)
    while not page and (at := tail.rfind(b"OggS", 0, at)) >= 0:
        page = _page(stream, start + at)
    if not (page and page.is_last):
        raise cut_short("its last page is missing")
    return page
