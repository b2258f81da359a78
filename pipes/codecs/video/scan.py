"""Finds the packets of a video that has no table of them, by reading all of it once."""

from array import array
from fractions import Fraction
from typing import Any

import numpy as np

from ...errors import DataError
from ...storage.source import Source
from .containers import CUT_SHORT, REENCODE, check_count, opened
from .packets import Coding, Packets, Turn

_CODECS = {"h264", "hevc", "libdav1d", "vp8", "vp9", "mpeg4", "mpeg2video", "mpeg1video", "h263"}
_CODECS |= {"msmpeg4", "msmpeg4v2", "mjpeg", "prores", "ffv1"}
_HEADER_BYTES = 32  # the most that a container puts between a packet's position and its bytes


def scan(source: Source, container: str, max_pixels: int) -> Packets:
    if container not in ("mov", "matroska", "avi"):
        raise DataError(f"frames cannot be found in its container, {container}. {REENCODE}")
    rows, turn = array("q"), None
    with opened(source, container, max_pixels) as stream:
        if (name := stream.codec_context.name) not in _CODECS:
            raise DataError(f"its codec, {name}, is not supported. {REENCODE}")
        coding = _coding(stream.codec_context)
        for packet in stream.container.demux(stream):
            if packet.size:
                check_count(len(rows) // 5 + 1)
                rows.extend(_row(source, packet, name, rows[-3] if rows else 0))
            if turn is None and (frames := packet.decode()):
                turn = turn_of(frames[0])
        time_base = Fraction(stream.time_base.numerator, stream.time_base.denominator)
    offset, size, pts, is_key, is_shown = np.array(rows).reshape(-1, 5).T.copy()
    return Packets(coding, turn or Turn(), time_base, offset, size, pts, is_key > 0, is_shown > 0)


def turn_of(frame: Any) -> Turn:
    matrix = frame.side_data.get("DISPLAYMATRIX")
    return Turn() if matrix is None else Turn.of(np.frombuffer(bytes(matrix), np.int32))


def _coding(codec: Any) -> Coding:
    try:
        # These decoders use the tag.
        tag = codec.codec_tag if codec.name in ("mpeg4", "prores") else ""
    except UnicodeDecodeError as error:
        raise DataError("the video's header is damaged. Restore it.") from error
    extradata = codec.extradata or b""
    return Coding(
        codec.name, extradata, codec.height, codec.width, tag, codec.colorspace, codec.color_range
    )


def _row(source: Source, packet: Any, codec: str, last_pts: int) -> tuple[int, ...]:
    if packet.is_corrupt:
        raise DataError(CUT_SHORT)
    data, position = bytes(packet), packet.pos or 0
    skip = source.read_at(position, len(data) + _HEADER_BYTES).tobytes().find(data)
    # Repeated times are not trusted: `Track` then finds the order by decoding the whole video.
    pts = next(time for time in (packet.pts, packet.dts, last_pts) if time is not None)
    if skip < 0:
        raise DataError(f"the frames of the video are not stored plainly. {REENCODE}")
    is_hidden = packet.is_discard or (codec == "vp8" and not data[0] & 0x10)
    return position + skip, len(data), pts, packet.is_keyframe, not is_hidden
