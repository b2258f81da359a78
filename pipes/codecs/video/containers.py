"""Identifies a video's container, checks that it is whole, and opens it safely with FFmpeg."""

import contextlib
import functools
import re
import struct
from collections.abc import Iterator
from typing import Any

from ..._util import validate
from ...errors import DataError
from ...storage.source import Source
from . import matroska

MAX_PIXELS = 8192 * 4320
MAX_FRAMES = 1 << 22  # 38 hours at 30 a second
REENCODE = "Store it with Video(), which re-encodes it."
CUT_SHORT = "the video is cut short. Restore it from a copy."

_STARTS = {
    "mov": rb".{4}(ftyp|moov|mdat|free|skip|wide)",
    "matroska": rb"\x1a\x45\xdf\xa3",
    "avi": rb"RIFF.{4}AVI ",
    "flv": rb"FLV\x01",
    "mpeg": rb"\0\0\x01\xba",
    "mpegts": rb"G.{187}G|.{4}G.{191}G",  # camcorders put a time before each packet
}
_MAX_PARTS = 4 * MAX_FRAMES
_MAX_BOXES = 1 << 20
_BUFFER = 256 << 10


@functools.cache
def pyav() -> Any:
    return validate.import_optional("av", "video", "video")


@functools.cache
def pyav_version() -> int:
    return int(pyav().__version__.partition(".")[0])


def _known_container(source: Source) -> str | None:
    head = source.read_at(0, 256).tobytes()
    return next((name for name, start in _STARTS.items() if re.match(start, head, re.DOTALL)), None)


def is_container(source: Source) -> bool:
    return _known_container(source) is not None


def container_of(source: Source) -> str:
    """Find FFmpeg's name for the container. None that we accept can refer to other files."""
    if (name := _known_container(source)) is None:
        head = source.read_at(0, 12).tobytes()
        raise DataError(f"it is not an MP4, MOV, Matroska, WebM or AVI video: it starts {head!r}")
    return name


def _check_whole(source: Source, name: str | None) -> None:
    """Refuse a cut, or damage between frames. FFmpeg skips both without an error."""
    if name == "mov" and [kind for kind, _, _ in top_boxes(source)][-1:] == [b"moof"]:
        raise DataError(CUT_SHORT)
    parse, at, end = {"matroska": matroska.element, "avi": _chunk}.get(name or ""), 0, source.size
    tracks: set[int] = set()
    for _ in range(_MAX_PARTS):
        if not parse or at >= end:
            return
        if (found := parse(head := source.read_at(at, 20).tobytes())) is None:
            raise _damaged(at)
        header, size, depth = found
        if at + header + size > source.size:
            raise DataError(CUT_SHORT)
        if name == "matroska" and not matroska.is_intact(source, head, at + header, size, tracks):
            raise _damaged(at)
        if depth == 2 and size:
            more = source.read_at(end := at + header + size, 4).tobytes() == b"RIFF"
            end = source.size if more else end  # anything else that follows is not the video's
        at += header + (0 if depth else size)
    raise DataError(f"the video has more than {_MAX_PARTS:,} parts. Cut it.")


def _damaged(at: int) -> DataError:
    return DataError(f"the video is damaged or cut short at byte {at:,}. Restore it.")


def _chunk(head: bytes) -> tuple[int, int, int] | None:
    """Read the sizes of an AVI chunk's header and content, and how many levels are in it."""
    size = int.from_bytes(head[4:8], "little")
    if head[:4] == b"RIFF" or (head[:4] == b"LIST" and head[8:12] in (b"movi", b"rec ")):
        size = 0 if size == 0xFFFFFFFF else size  # FFmpeg writes this size to a pipe
        return 12, max(0, size - 4), 1 + (head[:4] == b"RIFF")
    return (8, size + size % 2, 0) if re.match(rb"[\w ]{4}", head) else None


def top_boxes(source: Source) -> Iterator[tuple[bytes, int, int]]:
    """Yield the type of each top-level box of an mp4, and the offset and size of its content."""
    at = 0
    for _ in range(_MAX_BOXES):
        if len(head := source.read_at(at, 16).tobytes()) < 8:
            return
        (size, kind), skip = struct.unpack_from(">I4s", head), 8
        if size == 1:
            size, skip = int.from_bytes(head[8:]), 16
        size = size or source.size - at
        if size < skip or at + size > source.size:
            if kind in (b"moov", b"moof", b"mdat"):
                raise DataError(CUT_SHORT)
            return  # cameras append data of their own
        yield kind, at + skip, size - skip
        at += size
    raise DataError(f"the video has more than {_MAX_BOXES:,} boxes")


def open_file(source: Source, formats: str, options: dict[str, str] | None = None) -> Any:
    """Check a file's structure, and open it with FFmpeg. `formats` lists the allowed demuxers."""
    _check_whole(source, name := _known_container(source))
    source.seek(0)
    allowed = {"protocol_whitelist": "none", "format_whitelist": formats}
    settings: dict[str, Any] = {"container_options": allowed, "buffer_size": _BUFFER}
    if pyav_version() < 19:  # later versions accept any bytes in metadata, and lack the option
        settings["metadata_errors"] = "ignore"
    return pyav().open(source, "r", name, options or {}, **settings)


@contextlib.contextmanager
def opened(source: Source, name: str, max_pixels: int) -> Iterator[Any]:
    """Open the first video stream, in FFmpeg's demuxer for the container `name`."""
    source.prefetch(0, source.size)
    # Given options for decoders, PyAV 15 crashes on a container whose streams appear on the way.
    probing = {"max_pixels": str(max_pixels), "threads": "1"} if name in ("mov", "matroska") else {}
    with as_data_errors(), open_file(source, name, probing) as file:
        if not file.streams.video or not (codec := file.streams.video[0].codec_context):
            raise DataError("the file has no video that FFmpeg can decode")
        check_frame(codec.height, codec.width, max_pixels)
        codec.thread_count, codec.options = 1, decoder_options(max_pixels)
        yield file.streams.video[0]


def decoder_options(max_pixels: int) -> dict[str, str]:
    # FFmpeg counts the padding of its buffers too, so the true limit is checked by `check_frame`.
    return {"max_pixels": str(min(2 * max_pixels + (1 << 16), 2**31 - 1))}


def check_frame(height: int, width: int, max_pixels: int) -> None:
    if height * width > max_pixels:
        raise DataError(
            f"the video is {width} x {height} pixels, and the limit is {max_pixels:,} in all. To "
            "allow more, pass max_pixels="
        )


def check_count(frames: int) -> None:
    if frames > MAX_FRAMES:
        raise DataError(f"the video has more than {MAX_FRAMES:,} frames. Cut it into parts.")


@contextlib.contextmanager
def as_data_errors() -> Iterator[None]:
    try:
        yield
    except pyav().FFmpegError as error:
        # FFmpeg's error numbers do not show a machine fault: an absurd size gives "out of memory".
        raise DataError(
            f"the video is damaged, or too large for max_pixels= (FFmpeg: {error.strerror})"
        ) from error
