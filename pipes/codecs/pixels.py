"""The plain route: any image to all of its RGB pixels, as Pillow decodes them."""

import io
import re
from typing import Any

import numpy as np
import simplejpeg
import torch
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError

from .._util.arrays import Bytes
from ..errors import DataError
from .jpeg.layout import START

MAX_PIXELS = 80_000_000
MAX_SIDE = 65_500  # as in libjpeg

# Pillow knows many more, but some are little tested and one runs an outside program.
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "PPM", "JPEG2000", "AVIF")
# libjpeg's warnings that pixels were lost. Pillow would fill those in with grey.
_LOST_PIXELS = re.compile("premature end|bad huffman|bad arithmetic|instead of RST", re.IGNORECASE)


def file_bytes(source: Any) -> memoryview | None:
    """The bytes of `source` if it is an image file, None if it is anything else."""
    if isinstance(source, np.ndarray):
        is_file = source.ndim == 1 and source.dtype == np.uint8
        return np.ascontiguousarray(source).data if is_file else None
    if isinstance(source, torch.Tensor) and source.ndim == 1:
        return file_bytes(source.cpu().numpy()) if source.dtype == torch.uint8 else None
    return memoryview(source) if isinstance(source, bytes | bytearray | memoryview) else None


def check_size(height: int, width: int, what: str = "the image") -> None:
    if not 0 < height * width <= MAX_PIXELS or height > MAX_SIDE or width > MAX_SIDE:
        raise DataError(
            f"{what} is {width} x {height} pixels; it must have 1 to {MAX_PIXELS:,} in all "
            f"and at most {MAX_SIDE:,} on a side"
        )


def pixels_of(source: Any, exif_transpose: bool = False) -> Bytes:
    """The (H, W, 3) pixels of a file, PIL image, array or tensor. They may be a view of it."""
    data = file_bytes(source)
    if data is None and not isinstance(source, Image.Image):
        return _from_array(source)
    if data is not None and data[:2] == START:
        pixels = _from_jpeg(data)
        if pixels is not None and not (exif_transpose and is_turned(data)):
            return pixels
    try:
        return _from_pillow(source if data is None else _open(data), exif_transpose)
    except DataError:
        raise
    except UnidentifiedImageError:
        raise DataError(
            f"not an image, or one with a damaged header: it starts with "
            f"{bytes((data or b'')[:12])!r}. The known formats are {', '.join(_FORMATS)}"
        ) from None
    except Exception as error:  # Pillow's plugins raise errors of every type.
        raise DataError(f"the image cannot be decoded: {error}") from error


def is_turned(data: memoryview) -> bool:
    """Whether a JPEG's EXIF data asks for it to be turned or mirrored."""
    try:
        return bool(_open(data).getexif().get(ExifTags.Base.Orientation, 1) != 1)
    except Exception:  # The plain route meets the same error and reports it.
        return True


def _open(data: memoryview) -> Image.Image:
    Image.init()
    return Image.open(io.BytesIO(data), formats=[name for name in _FORMATS if name in Image.OPEN])


def _from_jpeg(data: memoryview) -> Bytes | None:
    """Quicker than Pillow, and stricter. None if the file is odd enough to need Pillow."""
    try:
        height, width, colorspace, _ = simplejpeg.decode_jpeg_header(data)
        check_size(height, width)
        pixels: Bytes = simplejpeg.decode_jpeg(data)
    except (ValueError, KeyError) as error:  # KeyError: a subsampling that has no name
        if _LOST_PIXELS.search(str(error)):
            raise DataError(f"the JPEG is cut short or damaged: {error}") from None
        return None
    return None if colorspace in ("CMYK", "YCCK") else pixels


def _from_pillow(image: Image.Image, exif_transpose: bool) -> Bytes:
    check_size(image.height, image.width)
    if exif_transpose:
        image = ImageOps.exif_transpose(image)
    if image.mode == "P" and "transparency" in image.info:
        image = image.convert("RGBA")  # The same colours, without Pillow's warning.
    return np.asarray(image if image.mode == "RGB" else image.convert("RGB"))


def _from_array(source: Any) -> Bytes:
    array = source
    if isinstance(source, torch.Tensor) and source.dtype == torch.uint8:
        array = source.cpu().numpy()
        if array.ndim == 3 and len(array) in (1, 3, 4):
            array = array.transpose(1, 2, 0)
    if isinstance(array, np.ndarray) and array.dtype == np.uint8:
        array = array[..., None] if array.ndim == 2 else array
        if array.ndim == 3 and 1 <= array.shape[2] <= 4:
            check_size(*array.shape[:2])
            pixels: Bytes = array[..., :3] if array.shape[2] > 2 else array[..., :1].repeat(3, 2)
            return pixels
    found = type(source).__name__
    if isinstance(source, np.ndarray | torch.Tensor):
        found += f" of {source.dtype} and shape {tuple(source.shape)}"
    raise DataError(
        "an image must be a file's bytes, a PIL image, a uint8 (H, W) or (H, W, C) array or a "
        f"uint8 (C, H, W) tensor, not {found}"
    )
