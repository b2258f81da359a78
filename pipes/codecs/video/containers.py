"""Which container some bytes are, whether it is whole, and how FFmpeg may open it."""

import contextlib
import functools
import struct
from collections.abc import Iterator
from typing import Any

from ..._util import validate
from ...errors import DataError
from ...storage.source import Source

MAX_PIXELS = 8192 * 4320
MAX_FRAMES = 1 << 22  # 38 hours at 30 a second
REENCODE = "Store it with Video(), which re-encodes it."
CUT_SHORT = "the video is cut short. Restore it from a copy."

_FIRST_BOXES = (b"ftyp", b"moov", b"mdat", b"free", b"skip", b"wide")
_MAX_BOXES = 1 << 20
_BUFFER = 256 << 10


@functools.cache
def pyav() -> Any:
    return validate.import_optional("av", "video", "video")


def container_of(source: Source) -> str:
    """FFmpeg's name for the container. None of these can name other files, as playlists do."""
    head = source.read_at(0, 256).tobytes()
    if head[4:8] in _FIRST_BOXES:
        return "mov"
    if head.startswith(b"\x1a\x45\xdf\xa3"):
        name, size = "matroska", _matroska_size(head)
    elif head.startswith(b"RIFF") and head[8:12] == b"AVI ":
        name, size = "avi", 8 + int.from_bytes(head[4:8], "little")
    elif head.startswith(b"FLV\x01"):
        name, size = "flv", 0
    elif head.startswith(b"\0\0\x01\xba"):
        name, size = "mpeg", 0
    elif head[:1] == head[188:189] == b"G":
        name, size = "mpegts", 0
    else:
        raise DataError(
            f"it is not an MP4, MOV, Matroska, WebM or AVI video: it starts {head[:12]!r}"
        )
    if source.size < size:
        raise DataError(CUT_SHORT)
    return name


def _matroska_size(head: bytes) -> int:
    """Where the segment says that it ends. A live recording does not say, and gives 0."""
    at = 0
    for _ in ("the header", "the segment"):
        width = 9 - int.from_bytes(head[at + 4 : at + 5]).bit_length()
        unknown = (1 << 7 * width) - 1
        size = int.from_bytes(head[at + 4 : at + 4 + width]) & unknown
        at += 4 + width + size
    return 0 if size == unknown else at


def top_boxes(source: Source) -> Iterator[tuple[bytes, int, int]]:
    """The type of each outermost box of an mp4, and the offset and size of its content."""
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


@contextlib.contextmanager
def opened(source: Source, name: str, max_pixels: int) -> Iterator[Any]:
    """The first video stream, in FFmpeg's demuxer for the container `name`."""
    if name == "mov":
        list(top_boxes(source))  # FFmpeg takes a cut for the end
    source.seek(0)
    source.prefetch(0, source.size)
    options = {"protocol_whitelist": "none", "threads": "1", "max_pixels": str(max_pixels)}
    with (
        as_data_errors(),
        pyav().open(
            source, "r", name, options, metadata_errors="ignore", buffer_size=_BUFFER
        ) as file,
    ):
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
        # Its error numbers say nothing of the machine: an absurd size gives "out of memory".
        raise DataError(
            f"the video is damaged, or too large for max_pixels= (FFmpeg: {error.strerror})"
        ) from error
