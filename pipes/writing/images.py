"""Converts a PIL image to the bytes of an image file."""

from __future__ import annotations

import contextlib
import io
import os
import re
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, PngImagePlugin

from ..codecs.image import pillow
from ..codecs.image.exif import exif_with, metadata_of
from ..codecs.image.jpeg.layout import START
from ..codecs.image.limits import MAX_PIXELS
from ..codecs.image.read import read_image
from ..errors import DataError

_PNG_MODES = ("1", "L", "LA", "P", "RGB", "RGBA", "I;16")
_TIFF_MODES = ("CMYK", "I", "F", "LAB", "PA", "I;16B", "I;16L", "I;16N")
_IMAGE_MAGIC = re.compile(
    rb"(?P<jpg>\xff\xd8\xff)|(?P<png>\x89PNG\r\n\x1a\n)|(?P<webp>RIFF....WEBP)|(?P<gif>GIF8[79]a)"
    rb"|(?P<tif>II\*\0|MM\0\*)|(?P<ppm>P6\n#shardpipes )",
    re.DOTALL,
)
_LOSSY = ("JPEG", "MPO", "WEBP", "AVIF", "JPEG2000")
_MAX_PNG_PROFILE = 1 << 20  # Pillow refuses to open a PNG with a larger one
_COLOUR_INFO = ("icc_profile", "transparency")

_ENCODED_AGAIN = (
    "holds PIL photos that were changed or have lost their file, so they are stored as PNG or "
    "TIFF, which is several times larger than JPEG and slower to decode. Pass the files' bytes, "
    "or images straight from Image.open(), or convert them with a Jpeg() in encode=."
)


def image_extension(data: bytes) -> str | None:
    """Return the usual extension of the image format whose signature starts `data`, or None."""
    if data[:2] == b"BM" and data[2:6] == len(data).to_bytes(8, "little")[:4]:
        return "bmp"
    return match.lastgroup if (match := _IMAGE_MAGIC.match(data)) else None


def looks_like_image(data: bytes) -> bool:
    return image_extension(data) is not None


def image_file(image: Image.Image) -> tuple[bytes, list[str]]:
    """Return an unmodified image's own file, or else a lossless encoding, and any warnings."""
    data = _original_file(image)
    if data is not None and _decodes(data, image):
        return data, []
    # Encoding loads the pixels. Leave the user's image unloaded, since it may be passed again.
    image = image if data is None else _reopen(data)
    photo = image.format in _LOSSY or image.info.keys() & {"jfif", "adobe", "exif"}
    return _lossless_file(image), [_ENCODED_AGAIN] if photo else []


def reduce_image(image: Image.Image) -> tuple[Any, tuple[Any, ...]]:
    """Return a function and its arguments that copy an image, here or in another process.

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
    """Return the bytes of the file that `image` came from, if they still give the same image."""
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
    """Read an image's file without moving its position, which forked workers share."""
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
    """Return the EXIF block as stored, or re-encoded if it was changed through `getexif()`."""
    stored: bytes = image.info.get("exif") or b""
    with contextlib.suppress(Exception):  # Pillow cannot parse or write every block
        before, now = Image.Exif(), Image.Image.getexif(image)  # PNG's getexif loads pixels
        before.load(stored)
        if now.tobytes() != before.tobytes():
            return now.tobytes()
    return stored


def _decodes(data: bytes, image: Image.Image) -> bool:
    """Whether our decoders can read this file, given a high enough limit on pixels."""
    decode = read_image if data.startswith(START) else pillow.loaded
    try:
        decode(memoryview(data), max(MAX_PIXELS, image.width * image.height))
    except DataError:
        return False
    return True


def _lossless_file(image: Image.Image) -> bytes:
    """Encode the pixels, their orientation and what describes their colours, and nothing else."""
    if image.mode not in _PNG_MODES + _TIFF_MODES:
        raise ValueError(f"no format holds the mode {image.mode}; convert it to RGB")
    bare, metadata = image.copy(), metadata_of(image)  # Pillow would save a TIFF's own tags.
    if image.mode == "I;16N":  # no format stores this mode, and Pillow's `convert` clips it
        bare = Image.fromarray(np.frombuffer(image.tobytes(), np.uint16).reshape(image.size[::-1]))
    bare.info = {key: image.info[key] for key in _COLOUR_INFO if key in image.info}
    is_turned, file = metadata.orientation > 1, io.BytesIO()
    options = {"exif": exif_with(metadata.orientation)} if is_turned else {}
    # Only our own decoders open a PNG with a large profile, but Pillow turns every TIFF upright.
    if image.mode in _PNG_MODES and (is_turned or len(metadata.icc_profile) <= _MAX_PNG_PROFILE):
        bare.save(file, "PNG", compress_level=1, pnginfo=_colour_chunks(image), **options)
    else:
        bare.save(file, "TIFF", compression="raw", **options)
    return file.getvalue()


def _colour_chunks(image: Image.Image) -> PngImagePlugin.PngInfo:
    chunks = PngImagePlugin.PngInfo()
    for key, name in [("gamma", b"gAMA"), ("chromaticity", b"cHRM")]:
        if isinstance(value := image.info.get(key), float | tuple):
            chunks.add(name, np.array(np.rint(np.multiply(value, 100_000)), ">u4").tobytes())
    return chunks
