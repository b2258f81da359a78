"""From a PIL image to the bytes of an image file."""

from __future__ import annotations

import contextlib
import io
import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from PIL import ExifTags, Image, PngImagePlugin

from ..codecs.image import pillow
from ..codecs.image.exif import exif_with, metadata_of
from ..codecs.image.jpeg.layout import START
from ..codecs.image.limits import MAX_PIXELS
from ..codecs.image.read import read_image
from ..errors import DataError

ImageWriter = Callable[[Image.Image], tuple[bytes, list[str]]]

_PNG_MODES = ("1", "L", "LA", "P", "RGB", "RGBA", "I;16")
_TIFF_MODES = ("CMYK", "I", "F", "LAB", "PA", "I;16B", "I;16L", "I;16N")
_IMAGE_MAGIC = re.compile(
    rb"(?P<jpg>\xff\xd8\xff)|(?P<png>\x89PNG\r\n\x1a\n)|(?P<webp>RIFF....WEBP)|(?P<gif>GIF8[79]a)"
    rb"|(?P<tif>II\*\0|MM\0\*)|(?P<ppm>P6\n#shardpipes )",
    re.DOTALL,
)
_LOSSY = ("JPEG", "MPO", "WEBP", "AVIF", "JPEG2000")
_MAX_PNG_PROFILE = 1 << 20  # Pillow refuses to open a PNG with a larger one
# These TIFF tags describe how the pixels of the old file were laid out.
_LAYOUT_TAGS = {*range(256, 267), 273, 277, 278, 279, 284, 317, 320, *range(322, 326), 330}
_LAYOUT_TAGS |= {338, 339, 347, *range(512, 533), 34675}

_ENCODED_AGAIN = (
    "holds PIL photos that were changed or have lost their file, so they are stored as PNG or "
    "TIFF, which is several times larger than JPEG and slower to decode. Pass the files' bytes, "
    "or images straight from Image.open(), or convert them with a Jpeg() in encode=."
)
_UPRIGHT = (
    "holds PIL images with an EXIF orientation that can only be stored as TIFF. Decoders always "
    "turn a TIFF upright, even without exif_transpose=True. Pass the files' bytes to avoid that."
)
_METADATA_LOST = (
    "holds PIL images with metadata that Pillow cannot write. Their pixels, orientation and "
    "colour profile are stored. Pass the files' bytes to keep the rest."
)


def image_extension(data: bytes) -> str | None:
    """The usual extension of the image file that `data` starts like."""
    if data[:2] == b"BM" and data[2:6] == len(data).to_bytes(8, "little")[:4]:
        return "bmp"
    return match.lastgroup if (match := _IMAGE_MAGIC.match(data)) else None


def looks_like_image(data: bytes) -> bool:
    return image_extension(data) is not None


def image_file(image: Image.Image) -> tuple[bytes, list[str]]:
    """The image's own file if it is untouched, or else a lossless one; and what to warn of."""
    data = _original_file(image)
    if data is not None and _decodes(data, image):
        return data, []
    # Encoding loads the pixels. The user's image must stay as it is, since it may come again.
    image = image if data is None else _reopen(data)
    photo = image.format in _LOSSY or image.info.keys() & {"jfif", "adobe", "exif"}
    data, warnings = _with_metadata(image)
    return data, [_ENCODED_AGAIN, *warnings] if photo else warnings


def pixels_only(image: Image.Image, *, copy: bool = True) -> tuple[bytes, list[str]]:
    """What the first release stored. A write that it began must end with the same bytes.

    It stored copies of its examples and of a stream's images, which lack a TIFF's own tags.
    """
    data = _save(image.copy() if copy else image, image.mode in _PNG_MODES)
    return data, [_ENCODED_AGAIN] if image.format in _LOSSY else []


def reduce_image(image: Image.Image) -> tuple[Any, tuple[Any, ...]]:
    """A function and its arguments that copy an image, here or in another process.

    Pillow's own `copy` and `pickle` forget the file, and changes made through `getexif()`.
    """
    filename = getattr(image, "filename", "")
    if (data := _original_file(image)) is not None:
        return _reopen, (data, filename)
    pixels = image.copy()
    if exif := _exif(image):
        pixels.info["exif"] = exif
    palette = pixels.palette and (pixels.getpalette(pixels.palette.mode), pixels.palette.mode)
    facts = {"info": pixels.info, "format": image.format, "filename": filename}
    return _rebuild, (pixels.mode, pixels.size, pixels.tobytes(), palette, facts)


def _reopen(data: bytes, filename: Any = "") -> Image.Image:
    image = Image.open(io.BytesIO(data))
    image.filename = filename
    return image


def _rebuild(mode: str, size: Any, pixels: bytes, palette: Any, facts: Any) -> Image.Image:
    image = Image.frombytes(mode, size, pixels)
    if palette:
        image.putpalette(*palette)
    vars(image).update(facts)
    return image


def _original_file(image: Image.Image) -> bytes | None:
    """The file that `image` was opened from, if opening it again gives the very same image."""
    # Every change of pixels loads them first. Should Pillow drop `_im`, all images are compared.
    loaded = getattr(image, "_im", True) is not None
    with contextlib.suppress(Exception):  # the file is gone, or is no longer an image
        data = _read_file(image, loaded) if image.format and not image.tell() else b""
        if looks_like_image(data):
            fresh = _reopen(data)
            same = not loaded or _pixels(fresh) == _pixels(image)
            if same and _header(fresh) == _header(image):
                return data
    return None


def _read_file(image: Any, loaded: bool) -> bytes:
    """This leaves the open file where it is: forked workers share its position."""
    if loaded and image.filename:
        return Path(image.filename).read_bytes()
    if isinstance(getattr(image.fp, "raw", None), io.FileIO):
        return os.pread(image.fp.fileno(), os.fstat(image.fp.fileno()).st_size, 0)
    position = image.fp.tell()
    image.fp.seek(0)
    data: bytes = image.fp.read()
    image.fp.seek(position)
    return data


def _pixels(image: Image.Image) -> tuple[Any, ...]:
    return image.tobytes(), image.getpalette("RGBA")


def _header(image: Image.Image) -> tuple[Any, ...]:
    exif = _exif(image)  # first, since reading it may add to `info`
    palette = image.palette and (image.palette.mode, bytes(image.palette.palette))
    return image.mode, image.size, exif, palette, repr(image.info)  # as text, NaN equals NaN


def _exif(image: Image.Image) -> bytes:
    """The EXIF block: as it was stored, unless it was changed through `getexif()`."""
    stored: bytes = image.info.get("exif") or b""
    with contextlib.suppress(Exception):  # Pillow cannot parse or write every block
        before, now = Image.Exif(), Image.Image.getexif(image)  # a PNG's own would load it
        before.load(stored)
        if now.tobytes() != before.tobytes():
            return now.tobytes()
    return stored


def _decodes(data: bytes, image: Image.Image) -> bool:
    """Whether our decoders take this file, given a high enough limit on pixels."""
    decode = read_image if data.startswith(START) else pillow.loaded
    try:
        decode(memoryview(data), max(MAX_PIXELS, image.width * image.height))
    except DataError:
        return False
    return True


def _with_metadata(image: Image.Image) -> tuple[bytes, list[str]]:
    image.load()
    metadata = metadata_of(image)
    turned = metadata.orientation > 1
    # Only our own decoders open a PNG with a large profile, but a TIFF is always turned upright.
    png = image.mode in _PNG_MODES and (turned or len(metadata.icc_profile) <= _MAX_PNG_PROFILE)
    warnings = [_UPRIGHT] if turned and not png else []
    lost = "photoshop" in image.info if png else _lost_in_tiff(image)
    try:
        data = _save(image, png, **(_png_options(image) if png else _tiff_options(image)))
    except Exception:  # Pillow's plugins raise errors of every type
        data, lost = _save(image, png, exif=exif_with(metadata.orientation or 1)), True
    return data, [*warnings, _METADATA_LOST] if lost else warnings


def _lost_in_tiff(image: Image.Image) -> bool:
    texts = {key for key, value in image.info.items() if isinstance(value, str)}
    others = image.info.keys() & {"photoshop", "transparency", "gamma", "chromaticity"}
    return bool(others | texts - {"comment", "compression", "XML:com.adobe.xmp"})


def _png_options(image: Image.Image) -> dict[str, Any]:
    texts = PngImagePlugin.PngInfo()
    for key, value in image.info.items():
        if key == "xmp" and "XML:com.adobe.xmp" not in image.info:
            texts.add_itxt("XML:com.adobe.xmp", value)
        elif isinstance(value, str) or key == "comment":
            texts.add_text(str(key), value)
        elif key in ("gamma", "chromaticity"):
            numbers = np.rint(np.multiply(value, 100_000))
            texts.add(b"gAMA" if key == "gamma" else b"cHRM", np.array(numbers, ">u4").tobytes())
    return {"pnginfo": texts, "exif": _exif(image), "dpi": image.info.get("dpi")}


def _tiff_options(image: Image.Image) -> dict[str, Any]:
    tags = Image.Exif()
    tags.load(_exif(image))
    for tag in _LAYOUT_TAGS.intersection(tags):
        del tags[tag]
    for tag, key in ((ExifTags.Base.XMLPacket, "xmp"), (ExifTags.Base.ImageDescription, "comment")):
        if key in image.info:
            tags.setdefault(tag, image.info[key])
    return {"exif": tags, "dpi": image.info.get("dpi")}


def _save(image: Image.Image, png: bool, **options: Any) -> bytes:
    if image.mode not in _PNG_MODES + _TIFF_MODES:
        raise ValueError(f"no format holds the mode {image.mode}; convert it to RGB")
    if image.mode == "I;16N":  # which no format has, and Pillow's `convert` clips
        image = Image.fromarray(np.frombuffer(image.tobytes(), np.uint16).reshape(image.size[::-1]))
    file = io.BytesIO()
    if png:
        image.save(file, "PNG", compress_level=1, **options)
    else:
        image.save(file, "TIFF", compression="raw", **options)
    return file.getvalue()
