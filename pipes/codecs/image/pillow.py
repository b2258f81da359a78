"""Decodes with Pillow, with the same results however other code has changed its settings."""

import contextlib
import io
import os
import struct
import threading
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageFile

from ..._util.arrays import Bytes
from ...errors import DataError, UsageError
from ..decoder import is_bad_data
from . import png
from .exif import orientation_of
from .geometry import Shape
from .limits import check_size
from .resize import _opencv

# Pillow knows more formats, but some are little tested, one runs an outside program, and ICO
# decodes before its size can be checked. The last two here have no signature.
_FORMATS = "JPEG PNG WEBP GIF BMP TIFF PPM JPEG2000 AVIF DDS PCX SGI DIB TGA".split()  # noqa: SIM905
_TIFF_BITS = 258


def loaded(source: Image.Image | memoryview, max_pixels: int) -> Image.Image:
    """Decode all the pixels of a PIL image, or of a file."""
    try:
        return _load(source, max_pixels)
    except DataError:
        if isinstance(source, Image.Image) or not (bare := _without_metadata(source)):
            raise
    return _load(memoryview(bare), max_pixels)


def _load(source: Image.Image | memoryview, max_pixels: int) -> Image.Image:
    try:
        with _refusing_truncated():
            image = source if isinstance(source, Image.Image) else open_file(source)
            check_size(image.height, image.width, max_pixels)
            image.load()
        return image
    except Exception as error:  # Pillow's plugins raise errors of every type.
        if isinstance(error, DataError) or not is_bad_data(error):
            raise
        # A few plugins check the image's size themselves.
        is_too_large = isinstance(error, Image.DecompressionBombError)
        if is_too_large and 2 * (Image.MAX_IMAGE_PIXELS or 0) < max_pixels:
            fix = "Raise PIL.Image.MAX_IMAGE_PIXELS, or lower max_pixels to twice its value."
            raise UsageError(f"{error} {fix}") from None
        raise DataError(f"the image cannot be decoded: {error}") from error


def open_file(data: memoryview) -> Image.Image:
    """Open an image like `Image.open`, but without the limit of `Image.MAX_IMAGE_PIXELS`."""
    Image.init()
    file, start = io.BytesIO(data), bytes(data[:16])
    for plugin, accepts in (Image.OPEN[name] for name in _FORMATS if name in Image.OPEN):
        # With these errors a plugin says that the file is not of its format.
        with contextlib.suppress(SyntaxError, IndexError, TypeError, struct.error):
            if accepts is None or accepts(start) is True:
                file.seek(0)
                return plugin(file, "")
    raise DataError(
        f"not an image, or one with a damaged header: it starts with {start[:12]!r}. "
        f"The known formats are {', '.join(_FORMATS)}"
    )


def _without_metadata(data: memoryview) -> bytes | None:
    """Copy a PNG or an AVIF without the metadata that Pillow may refuse."""
    if bytes(data[4:8]) == b"ftyp":  # AVIF. An item of an unknown type is skipped.
        return data.tobytes().replace(b"Exif", b"none", 1)
    return png.without_metadata(data) if data[:8] == png.SIGNATURE else None


class _TrueElsewhere:
    """Stands in for a true `LOAD_TRUNCATED_IMAGES`, and is false on the threads that decode here.

    The setting is global. To turn it off would break the code on other threads that relies on it.
    """

    def __init__(self) -> None:
        self.lock, self.threads = threading.Lock(), set[int]()

    def __bool__(self) -> bool:
        return threading.get_ident() not in self.threads


_stand_in = _TrueElsewhere()
os.register_at_fork(after_in_child=_stand_in.__init__)  # type: ignore[misc]


@contextlib.contextmanager
def _refusing_truncated() -> Iterator[None]:
    settings = vars(ImageFile)
    with _stand_in.lock:
        if settings["LOAD_TRUNCATED_IMAGES"]:
            settings["LOAD_TRUNCATED_IMAGES"] = _stand_in
        _stand_in.threads.add(threading.get_ident())
    try:
        yield
    finally:
        with _stand_in.lock:
            _stand_in.threads.remove(threading.get_ident())
            if not _stand_in.threads and settings["LOAD_TRUNCATED_IMAGES"] is _stand_in:
                settings["LOAD_TRUNCATED_IMAGES"] = True


def converted(image: Image.Image, mode: str) -> Bytes:
    """Convert a loaded image to (H, W, C) pixels in the mode "RGB", "L" or "RGBA"."""
    if image.mode == "F" or image.mode.startswith("I"):
        image = Image.fromarray(_eight_bits(image))
    try:
        if mode != "RGBA" and image.has_transparency_data:
            image = _over_white(image)
        return np.atleast_3d(np.asarray(image if image.mode == mode else image.convert(mode)))
    except ValueError as error:
        raise DataError(f"the image has no {mode} form: {error}") from error


def _over_white(image: Image.Image) -> Image.Image:
    # A PNG text chunk that is named "transparency".
    if isinstance(image.info.get("transparency"), str):
        image = image.copy()
        del image.info["transparency"]
    image = image if image.mode == "RGBA" else image.convert("RGBA")
    white = Image.new("RGB", image.size, "white")
    white.paste(image, mask=image)
    return white


def stored(image: Image.Image, data: memoryview | None) -> NDArray[Any]:
    """Return a loaded image's (H, W, C) values exactly as its file `data` stores them."""
    values: NDArray[Any] = np.atleast_3d(np.asarray(image))
    header = png.header_of(data) if data else None
    bits = header.bits if header else np.max(getattr(image, "tag_v2", {}).get(_TIFF_BITS, 8))
    # Pillow cuts deep colours to 8 bits, and stretches a PPM's range.
    if (
        data
        and image.mode not in ("1", "F")
        and (image.format == "PPM" or (bits > 8 and values.dtype == np.uint8))
    ):
        cv2 = _opencv()
        deep: NDArray[Any] | None = cv2.imdecode(
            np.frombuffer(data, np.uint8), cv2.IMREAD_UNCHANGED
        )
        if deep is None:
            raise DataError(f"this kind of {image.format} file cannot be read with all its bits")
        return deep[..., [2, 1, 0, 3][: deep.shape[2]]] if deep.ndim == 3 else deep[..., None]
    if image.mode == "L" and bits < 8:  # Pillow also stretches grey values of under 8 bits.
        return np.asarray(values // (255 // (2 ** int(bits) - 1)))
    dtype = np.uint8 if image.mode == "1" else values.dtype.newbyteorder("=")
    return values.astype(dtype, copy=False)


def size_and_orientation(data: memoryview) -> tuple[Shape, int] | None:
    """Read the size and orientation from a file's header. None if that needs decoding."""
    if header := png.header_of(data):
        return None if png.may_be_turned(data) else ((header.height, header.width), 1)
    try:
        image = open_file(data)
    except Exception:  # Decoding raises the same error, with an explanation.
        return None
    # Pillow turns a TIFF upright as it loads it.
    return (image.height, image.width), 1 if image.format == "TIFF" else orientation_of(image)


def _eight_bits(image: Image.Image) -> Bytes:
    """Scale a grey image of 12 to 32 bits by its type alone. Pillow's conversion would clip it."""
    values = np.asarray(image)
    # Pillow opens a 16-bit PGM with 32 bits.
    if image.mode.startswith("I;16") or (image.mode == "I" and image.format == "PPM"):
        bits = np.max(getattr(image, "tag_v2", {}).get(_TIFF_BITS, 16))
        return np.asarray(values >> int(bits) - 8, np.uint8)
    white = 1 if image.mode == "F" else 255
    scaled = np.rint(values * 255.0) if image.mode == "F" else values
    if not 0 <= scaled.min() <= scaled.max() <= 255:
        raise DataError(
            f"the image holds {values.dtype} values from {values.min()} to {values.max()}, and "
            f'those outside 0 to {white} have no 8-bit form. Decode this field with mode="keep", '
            "and store it without Jpeg"
        )
    return scaled.astype(np.uint8)
