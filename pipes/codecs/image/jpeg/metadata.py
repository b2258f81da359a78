"""Reading and writing the segments of a JPEG that hold metadata."""

from collections.abc import Iterable

from ....errors import DataError
from ..exif import (
    EXIF_START,
    XMP_ORIENTATION,
    Metadata,
    exif_with,
    orientation_in,
    reset_orientation,
)
from ..geometry import Shape
from .layout import FRAMES, SIZE, segment
from .whole import segments

_APP1, _APP2, _APP10, _COMMENT = 0xE1, 0xE2, 0xEA, 0xFE
_SCAN = 0xDA
_WITHOUT_METADATA = FRAMES | {0xC4, 0xDB, 0xDD, 0xE0, 0xE9}  # tables, restarts, JFIF and our index
_XMP_START, _ICC_START = b"http://ns.adobe.com/xap/1.0/\0", b"ICC_PROFILE\0"
_SIZES_START = b"shardpipes size\0\1"  # The last byte is the version.
_BODY_BYTES = 65_533
_PIECE_BYTES = _BODY_BYTES - len(_ICC_START) - 2
_MAX_PIECES = 255  # the most segments for a colour profile, and for comments


def read_metadata(data: memoryview) -> Metadata:
    if _is_bare(data):
        return Metadata()
    header: dict[int, list[bytes]] = {}
    for marker, body, _ in segments(data, header_only=True):
        header.setdefault(marker, []).append(body)

    def bodies(marker: int, start: bytes = b"") -> list[bytes]:
        return [body[len(start) :] for body in header.get(marker, ()) if body.startswith(start)]

    exif, xmp = exif_and_xmp(header.get(_APP1, ()))
    profile = b"".join(piece[2:] for piece in sorted(bodies(_APP2, _ICC_START)))
    metadata = Metadata(orientation_in(exif, xmp), exif, xmp, profile, bodies(_COMMENT))
    # Another program may have copied the segment to an image of another size.
    for frame in (header[marker][0] for marker in FRAMES & header.keys()):
        for first in bodies(_APP10, _SIZES_START + frame[1:5]):
            if len(first) == SIZE.size and all(size := SIZE.unpack(first)):
                metadata.first_size = size
    return metadata


def exif_and_xmp(app1: Iterable[bytes | memoryview]) -> tuple[bytes, bytes]:
    """Extract the EXIF and XMP data from the bodies of a JPEG's APP1 segments."""
    exif, xmp = [], b""
    for body in map(bytes, app1):
        if body.startswith(EXIF_START):
            exif.append(body.removeprefix(EXIF_START))
        elif body.startswith(_XMP_START):
            xmp = body.removeprefix(_XMP_START)
    return b"".join(exif), xmp


def _is_bare(data: memoryview) -> bool:
    """Whether the header is regular and has no metadata. This is quicker than `segments`."""
    at, last = 2, len(data) - 4
    while at <= last and data[at] == 0xFF and data[at + 1] in _WITHOUT_METADATA:
        at += 2 + (data[at + 2] << 8 | data[at + 3])
    return at <= last and data[at] == 0xFF and data[at + 1] == _SCAN


def first_size_segment(size: Shape, first_size: Shape) -> bytes:
    """Record the size that an image had before it was shrunk to `size`."""
    return segment(_APP10, _SIZES_START + SIZE.pack(*size) + SIZE.pack(*first_size))


def metadata_segments(metadata: Metadata, is_turned: bool) -> bytes:
    """Make the segments for an RGB copy of an image. `is_turned` says that it was made upright."""
    exif, xmp, orientation = metadata.exif, metadata.xmp, metadata.orientation
    if is_turned and orientation > 1:
        exif, xmp = reset_orientation(exif, orientation), XMP_ORIENTATION.sub(rb"\g<1>1", xmp)
        orientation = 1
    if orientation_in(exif, xmp) != orientation:  # The EXIF data is missing or unreadable.
        exif = exif_with(orientation)
    parts = []
    for name, start, body in [("EXIF data", EXIF_START, exif), ("XMP data", _XMP_START, xmp)]:
        if len(start + body) > _BODY_BYTES:
            raise _too_large(name, "Leave out keep_metadata=True")
        parts += [segment(_APP1, start + body)] if body else []

    # A profile for another colour space does not describe the RGB pixels.
    if metadata.icc_profile[16:20] not in (b"CMYK", b"GRAY", b"Lab "):
        if len(pieces := _pieces([metadata.icc_profile])) > _MAX_PIECES:
            raise _too_large("colour profile", "Convert the image to sRGB")
        for number, piece in enumerate(pieces, 1):
            parts.append(segment(_APP2, _ICC_START + bytes([number, len(pieces)]) + piece))
    if len(pieces := _pieces(metadata.comments)) > _MAX_PIECES:
        raise _too_large("text", "Leave out keep_metadata=True")
    return b"".join(parts + [segment(_COMMENT, piece) for piece in pieces])


def _pieces(values: list[bytes]) -> list[bytes]:
    return [v[at : at + _PIECE_BYTES] for v in values for at in range(0, len(v), _PIECE_BYTES)]


def _too_large(what: str, fix: str) -> DataError:
    return DataError(f"the image's {what} does not fit in a JPEG. {fix}, or store the file itself.")
