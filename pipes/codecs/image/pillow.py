"""Decoding with Pillow, with the same results whatever other code has made of its settings."""

import contextlib
import io
import os
import struct
import threading
import warnings
import zlib
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageFile

from ..._util.arrays import Bytes
from ...errors import DataError, UsageError
from ..decoder import is_bad_data
from .limits import check_size
from .resize import _opencv

# Pillow knows more, but some are little tested, one runs an outside program, and ICO decodes
# before its size can be checked. The last two have no signature.
_FORMATS = "JPEG PNG WEBP GIF BMP TIFF PPM JPEG2000 AVIF DDS PCX SGI DIB TGA".split()  # noqa: SIM905
_PNG = b"\x89PNG\r\n\x1a\n"
_PNG_CHUNK = struct.Struct(">I4s")
_TIFF_BITS = 258


def loaded(source: Image.Image | memoryview, max_pixels: int) -> Image.Image:
    """A PIL image, or the one in a file, with all of its pixels decoded."""
    try:
        return _load(source, max_pixels)
    except DataError:
        if isinstance(source, Image.Image) or not (bare := _without_metadata(source)):
            raise
    return _load(memoryview(bare), max_pixels)


def _load(source: Image.Image | memoryview, max_pixels: int) -> Image.Image:
    try:
        with _refusing_truncated():
            image = source if isinstance(source, Image.Image) else _open(source)
            check_size(image.height, image.width, max_pixels)
            image.load()
        return image
    except Exception as error:  # Pillow's plugins raise errors of every type.
        if isinstance(error, DataError) or not is_bad_data(error):
            raise
        # A few plugins make this check themselves.
        is_too_large = isinstance(error, Image.DecompressionBombError)
        if is_too_large and 2 * (Image.MAX_IMAGE_PIXELS or 0) < max_pixels:
            fix = "Raise PIL.Image.MAX_IMAGE_PIXELS, or lower max_pixels to twice its value."
            raise UsageError(f"{error} {fix}") from None
        raise DataError(f"the image cannot be decoded: {error}") from error


def _open(data: memoryview) -> Image.Image:
    """Like `Image.open`, but without the limit of `Image.MAX_IMAGE_PIXELS`."""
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
    """A copy with only pixels and orientation, for the formats whose metadata Pillow may refuse."""
    if bytes(data[4:8]) == b"ftyp":  # AVIF. An item of an unknown type is passed over.
        return data.tobytes().replace(b"Exif", b"none", 1)
    if data[:8] != _PNG:
        return None
    parts, at = [_PNG], len(_PNG)
    while at + _PNG_CHUNK.size <= len(data):
        length, name = _PNG_CHUNK.unpack_from(data, at)
        chunk, at = data[at : at + length + 12].tobytes(), at + length + 12
        if name == b"eXIf":
            parts.append(chunk[:-4] + struct.pack(">I", zlib.crc32(chunk[4:-4])))
        elif not name[:1].islower():
            parts.append(chunk)
        if name == b"IEND":
            break
    return b"".join(parts)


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
    """The (H, W, C) pixels of a loaded image in the mode "RGB", "L" or "RGBA"."""
    if image.mode == "F" or image.mode.startswith("I"):
        image = Image.fromarray(_eight_bits(image))
    if mode not in (image.mode, "RGBA") and "transparency" in image.info:
        image = image.copy()  # Alpha is dropped anyway, and Pillow warns or fails on some.
        del image.info["transparency"]
    try:
        return np.atleast_3d(np.asarray(image if image.mode == mode else image.convert(mode)))
    except ValueError as error:
        raise DataError(f"the image has no {mode} form: {error}") from error


def stored(image: Image.Image, data: memoryview | None) -> NDArray[Any]:
    """The (H, W, C) values of a loaded image, as its file `data` holds them."""
    values: NDArray[Any] = np.atleast_3d(np.asarray(image))
    png = png_header(data) if data else None
    bits = png.bits if png else np.max(getattr(image, "tag_v2", {}).get(_TIFF_BITS, 8))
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
    if image.mode == "L" and bits < 8:  # It stretches these too.
        return np.asarray(values // (255 // (2 ** int(bits) - 1)))
    dtype = np.uint8 if image.mode == "1" else values.dtype.newbyteorder("=")
    return values.astype(dtype, copy=False)


class PngHeader(NamedTuple):
    width: int
    height: int
    bits: int


def png_header(data: memoryview) -> PngHeader | None:
    is_png = len(data) > 24 and data[:8] == _PNG and bytes(data[12:16]) == b"IHDR"
    return PngHeader(*struct.unpack_from(">IIB", data, 16)) if is_png else None


def _eight_bits(image: Image.Image) -> Bytes:
    """A grey image of 16 or 32 bits. Pillow's own conversion would clip it."""
    values = np.asarray(image)
    low, high = values.min(), values.max()
    fits = 0 <= low <= high < 256
    if fits and (image.mode != "F" or not (values % 1).any()):
        return values.astype(np.uint8)  # Exact, as the labels of a mask need.
    # Pillow opens a 16-bit PGM with 32 bits.
    if image.mode.startswith("I;16") or (image.mode == "I" and image.format == "PPM"):
        values, change = values >> 8, "16-bit grey images with values over 255 are divided by 256"
    elif fits and high <= 1:
        values, change = np.rint(values * 255), "float images from 0 to 1 are multiplied by 255"
    elif fits:
        change = "float images from 0 to 255 lose their fractions"
    else:
        raise DataError(
            f"the image holds {values.dtype} values from {low} to {high}, which have no 8-bit "
            'form. Decode this field with mode="keep", and store it without Jpeg'
        )
    warnings.warn(
        f"{change} to fit 8 bits. For depth maps, labels or measurements, decode the field with "
        'mode="keep", and store it without Jpeg.',
        stacklevel=1,
    )
    return values.astype(np.uint8)
