"""What an image file holds besides its pixels. None of it, however odd, is an error."""

import struct
from dataclasses import dataclass, field
from typing import Any

from PIL import ExifTags, Image

from ..._util.arrays import Bytes
from ..decoder import is_bad_data

_TAG = ExifTags.Base.Orientation
EXIF_START = b"Exif\0\0"


@dataclass
class Metadata:
    orientation: int = 1
    """As EXIF numbers it, from 1 for upright to 8; 0 for any other value."""
    exif: bytes = b""
    xmp: bytes = b""
    icc_profile: bytes = b""
    comments: list[bytes] = field(default_factory=list)
    has_palette: bool = False


def metadata_of(image: Image.Image) -> Metadata:
    """The metadata of a PIL image that has been loaded."""
    info = image.info
    exif, xmp, icc_profile = (_bytes(info.get(name)) for name in ("exif", "xmp", "icc_profile"))
    comments = [_bytes(info.get("comment"))]
    if image.format == "PNG":
        texts = {n: t for n, t in info.items() if isinstance(t, str) and n != "XML:com.adobe.xmp"}
        comments = [_bytes(f"{name}: {text}") for name, text in texts.items()]
    exif, has_palette = exif.removeprefix(EXIF_START), image.mode in ("P", "PA")
    return Metadata(_orientation(image), exif, xmp, icc_profile, comments, has_palette)


def _bytes(value: Any) -> bytes:
    if isinstance(value, str):
        return value.encode(errors="replace")
    return value if isinstance(value, bytes) else b""


def _orientation(image: Image.Image) -> int:
    try:
        value = image.getexif().get(_TAG, 1)
    except Exception as error:  # Pillow raises errors of every type.
        if not is_bad_data(error):
            raise
        return 1
    return int(value) if value in range(1, 9) else 0


def orientation_in(exif: bytes, xmp: bytes = b"") -> int:
    """The orientation that Pillow finds in a file with this EXIF and XMP data."""
    image = Image.Image()
    image.info = {name: value for name, value in [("exif", exif), ("xmp", xmp)] if value}
    return _orientation(image)


def exif_with(orientation: int) -> bytes:
    """EXIF data that holds nothing but an orientation."""
    return struct.pack("<4sIHHHIII", b"II*\0", 8, 1, _TAG, 3, 1, orientation, 0)


def reset_orientation(exif: bytes, orientation: int) -> bytes:
    """`exif` with 1 in place of `orientation`. Writing all tags anew would fail on odd ones."""
    entry = struct.Struct(("<" if exif[:2] == b"II" else ">") + "HHIH")
    return exif.replace(entry.pack(_TAG, 3, 1, orientation), entry.pack(_TAG, 3, 1, 1))


def upright(pixels: Bytes, orientation: int) -> Bytes:
    """A view of (H, W, C) pixels, turned and mirrored as their orientation says."""
    if orientation > 4:
        pixels = pixels.swapaxes(0, 1)
    down = -1 if orientation in (3, 4, 7, 8) else 1
    across = -1 if orientation in (2, 3, 6, 7) else 1
    return pixels[::down, ::across]
