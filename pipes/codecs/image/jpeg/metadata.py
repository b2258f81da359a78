"""Reading and writing the segments of a JPEG that hold metadata."""

import re
import warnings
from itertools import takewhile

from ..exif import EXIF_START, Metadata, exif_with, orientation_in, reset_orientation
from .layout import segment
from .whole import segments

_APP1, _APP2, _COMMENT, _SCAN = 0xE1, 0xE2, 0xFE, 0xDA
_XMP_START, _ICC_START = b"http://ns.adobe.com/xap/1.0/\0", b"ICC_PROFILE\0"
_XMP_ORIENTATION = re.compile(rb'(tiff:Orientation(?:="|>))[0-9]')
_BODY_BYTES = 65_533
_PIECE_BYTES = _BODY_BYTES - len(_ICC_START) - 2
_MAX_PIECES = 255  # of a colour profile, and of comments


def read_metadata(data: memoryview) -> Metadata:
    header = list(takewhile(lambda part: part.marker != _SCAN, segments(data)))

    def bodies(marker: int, start: bytes = b"") -> list[bytes]:
        found = (part.body for part in header if part.marker == marker)
        return [body.removeprefix(start) for body in found if body.startswith(start)]

    exif, xmp = b"".join(bodies(_APP1, EXIF_START)), b"".join(bodies(_APP1, _XMP_START)[-1:])
    profile = b"".join(piece[2:] for piece in sorted(bodies(_APP2, _ICC_START)))
    return Metadata(orientation_in(exif, xmp), exif, xmp, profile, bodies(_COMMENT))


def metadata_segments(metadata: Metadata, is_turned: bool) -> bytes:
    """The segments for an RGB copy of an image. `is_turned` if its pixels were made upright."""
    exif, xmp, orientation = metadata.exif, metadata.xmp, metadata.orientation
    if is_turned and orientation > 1:
        exif, xmp = reset_orientation(exif, orientation), _XMP_ORIENTATION.sub(rb"\g<1>1", xmp)
        orientation = 1
    if len(_XMP_START + xmp) > _BODY_BYTES:
        xmp = _left_out("XMP data")
    if len(EXIF_START + exif) > _BODY_BYTES or orientation_in(exif, xmp) != orientation:
        exif = exif and _left_out("EXIF data, but for the orientation,")
        if orientation_in(exif, xmp) != orientation:
            exif = exif_with(orientation)
    bodies = {EXIF_START: exif, _XMP_START: xmp}
    parts = [segment(_APP1, start + body) for start, body in bodies.items() if body]

    # A profile of other colours does not describe the RGB pixels.
    if metadata.icc_profile[16:20] not in (b"CMYK", b"GRAY", b"Lab "):
        pieces = _pieces("colour profile", [metadata.icc_profile])
        for number, piece in enumerate(pieces, 1):
            parts.append(segment(_APP2, _ICC_START + bytes([number, len(pieces)]) + piece))
    parts += [segment(_COMMENT, piece) for piece in _pieces("text", metadata.comments)]
    return b"".join(parts)


def _pieces(what: str, values: list[bytes]) -> list[bytes]:
    pieces = [v[at : at + _PIECE_BYTES] for v in values for at in range(0, len(v), _PIECE_BYTES)]
    if len(pieces) > _MAX_PIECES:
        _left_out(what)
        return []
    return pieces


def _left_out(what: str) -> bytes:
    warnings.warn(f"an image's {what} does not fit in a JPEG and is left out", stacklevel=1)
    return b""
