"""Image metadata, such as the EXIF orientation. Malformed metadata is never an error."""

import contextlib
import re
import struct
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image

from ..._util.arrays import Bytes
from ..decoder import is_bad_data
from .geometry import Box, Shape

_TAG = ExifTags.Base.Orientation.value
EXIF_START = b"Exif\0\0"
XMP_ORIENTATION = re.compile(rb'(tiff:Orientation(?:="|>))([0-9])')
_WHOLE_NUMBERS = {3: "H", 4: "I"}  # by their TIFF type


@dataclass
class Metadata:
    orientation: int = 1
    """The EXIF orientation, from 1 for upright to 8; 0 for any other value."""
    exif: bytes = b""
    xmp: bytes = b""
    icc_profile: bytes = b""
    comments: list[bytes] = field(default_factory=list)
    has_palette: bool = False
    first_size: Shape | None = None
    """The height and width before `Jpeg` or `Pixels` shrank the image."""


def metadata_of(image: Image.Image) -> Metadata:
    """Extract the metadata of a PIL image that has been loaded."""
    info = image.info
    exif, xmp, icc_profile = (_bytes(info.get(name)) for name in ("exif", "xmp", "icc_profile"))
    comments = [_bytes(info.get("comment"))]
    if image.format == "PNG":
        texts = {n: t for n, t in info.items() if isinstance(t, str) and n != "XML:com.adobe.xmp"}
        comments = [_bytes(f"{name}: {text}") for name, text in texts.items()]
    exif, has_palette = exif.removeprefix(EXIF_START), image.mode in ("P", "PA")
    return Metadata(orientation_of(image), exif, xmp, icc_profile, comments, has_palette)


def _bytes(value: Any) -> bytes:
    if isinstance(value, str):
        return value.encode(errors="replace")
    return value if isinstance(value, bytes) else b""


def orientation_of(image: Image.Image) -> int:
    try:
        value = image.getexif().get(_TAG, 1)
    except Exception as error:  # Pillow raises errors of every type.
        if not is_bad_data(error):
            raise
        return 1
    return _valid(value)


def orientation_in(exif: bytes, xmp: bytes = b"") -> int:
    """Find the orientation in EXIF data, or else in XMP data. This is quicker than Pillow."""
    order = {b"II": "<", b"MM": ">"}.get(exif[:2])
    with contextlib.suppress(struct.error, KeyError):
        if order:
            (at,) = struct.unpack_from(order + "I", exif, 4)
            (count,) = struct.unpack_from(order + "H", exif, at)
            for entry in range(at + 2, at + 2 + 12 * count, 12):
                tag, kind = struct.unpack_from(order + "HH", exif, entry)
                if tag == _TAG:
                    (value,) = struct.unpack_from(order + _WHOLE_NUMBERS[kind], exif, entry + 8)
                    return _valid(value)
    return _valid(int(found[2])) if (found := XMP_ORIENTATION.search(xmp)) else 1


def _valid(orientation: Any) -> int:
    return int(orientation) if orientation in range(1, 9) else 0


def exif_with(orientation: int) -> bytes:
    """Build EXIF data that holds only an orientation."""
    return struct.pack("<4sIHHHIII", b"II*\0", 8, 1, _TAG, 3, 1, orientation, 0)


def reset_orientation(exif: bytes, orientation: int) -> bytes:
    """Replace `orientation` with 1 in `exif`. Writing all tags anew would fail on odd ones."""
    entry = struct.Struct(("<" if exif[:2] == b"II" else ">") + "HHIH")
    return exif.replace(entry.pack(_TAG, 3, 1, orientation), entry.pack(_TAG, 3, 1, 1))


def _steps(orientation: int) -> tuple[bool, bool, bool]:
    """Return an orientation's steps, in order: swap axes, reverse rows, reverse columns."""
    return orientation > 4, orientation in (3, 4, 7, 8), orientation in (2, 3, 6, 7)


def is_mirrored(orientation: int) -> bool:
    return sum(_steps(orientation)) % 2 == 1


def upright(pixels: Bytes, orientation: int) -> Bytes:
    """Return a view of (H, W, ...) pixels, turned and mirrored as their orientation says."""
    if orientation <= 1:
        return pixels
    swaps, down, across = _steps(orientation)
    return (pixels.swapaxes(0, 1) if swaps else pixels)[:: 1 - 2 * down, :: 1 - 2 * across]


def upright_size(size: Shape, orientation: int) -> Shape:
    """Convert a stored size to the upright one, or back."""
    return (size[1], size[0]) if orientation > 4 else size


def upright_points(xy: NDArray[Any], size: Shape, orientation: int) -> NDArray[Any]:
    """Move (..., 2) points of a stored image to the upright one, whose size is `size`."""
    if orientation <= 1:
        return xy
    swaps, down, across = _steps(orientation)
    xy = xy[..., ::-1] if swaps else xy
    return np.where((across, down), size[::-1] - xy, xy)


def stored_box(box: Box, size: Shape, orientation: int) -> Box:
    """Find a box of the upright image, whose size is `size`, in the stored one."""
    (top, left, height, width), (swaps, down, across) = box, _steps(orientation)
    top = size[0] - top - height if down else top
    left = size[1] - left - width if across else left
    return Box(left, top, width, height) if swaps else Box(top, left, height, width)
