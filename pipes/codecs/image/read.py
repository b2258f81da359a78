"""Decodes any kind of image to all of its pixels, as Pillow does."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Literal

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image

from ..._util.hf_datasets import embedded_bytes
from ...core.collate import has_tensor_type, to_array
from ...errors import DataError
from . import pillow, png, ppm, tiff
from .exif import Metadata, metadata_of
from .geometry import Shape
from .jpeg.layout import START, layout_of
from .jpeg.metadata import read_metadata
from .jpeg.whole import decode_whole
from .limits import check_size

Mode = Literal["RGB", "L", "RGBA", "keep"]
Read = tuple[NDArray[Any], Callable[[], Metadata]]


@dataclass(frozen=True)
class Paired:
    """An image that shows the same scene as another field of its sample."""

    source: Any
    orientation: int
    """The orientation to use in place of the image's own."""
    reference: Shape | None
    """The size of the image whose crop it takes, if that is not its own size."""


class Shared:
    """An image that several decoders share, so that it is decoded only once."""

    def __init__(self, source: Any) -> None:
        self.source, self._read = source, dict[tuple[int, Mode], Read]()

    def read(self, max_pixels: int, mode: Mode) -> Read:
        if (max_pixels, mode) not in self._read:
            self._read[max_pixels, mode] = read_image(self.source, max_pixels, mode)
        return self._read[max_pixels, mode]


def unpaired(source: Any) -> Any:
    return source.source if type(source) is Paired else source


def file_bytes(source: Any) -> memoryview | None:
    """Return the bytes of `source` if it is an image file, and None if it is anything else."""
    if isinstance(source, np.ndarray):
        is_file = source.ndim == 1 and source.dtype == np.uint8
        return np.ascontiguousarray(source).data if is_file else None
    if isinstance(source, bytes | bytearray | memoryview):
        return memoryview(source)
    if isinstance(source, torch.Tensor) and source.ndim == 1 and source.dtype == torch.uint8:
        return file_bytes(source.cpu().numpy())
    if isinstance(source, Paired):
        return file_bytes(source.source)
    return memoryview(data) if isinstance(data := embedded_bytes(source), bytes) else None


def is_stored_decoded(source: Any) -> bool:
    """Whether `source` is an array of pixels, or a file that `Pixels` wrote."""
    if isinstance(source, Shared | Paired):
        return is_stored_decoded(source.source)
    data = file_bytes(source)
    return isinstance(source, np.ndarray) if data is None else ppm.unpack(data) is not None


def read_image(source: Any, max_pixels: int, mode: Mode = "RGB") -> Read:
    """Read a file, PIL image, array or tensor. Return (H, W, C) pixels and a metadata getter.

    The pixels may be a view of `source`.
    """
    if isinstance(source, Shared):
        return source.read(max_pixels, mode)
    if isinstance(source, Paired):
        pixels, metadata = read_image(source.source, max_pixels, mode)
        return pixels, lambda: replace(metadata(), orientation=source.orientation)
    data = file_bytes(source)
    if data is None and not isinstance(source, Image.Image):
        return _from_array(source, max_pixels, mode), Metadata
    if data is not None and data[:2] == START:
        return _from_jpeg(data, max_pixels, mode), partial(read_metadata, data)
    if data is not None and (stored := ppm.unpack(data)):
        return _from_array(stored[0], max_pixels, mode), lambda: stored[1]
    if data is not None and (plain := png.decode_plain(data, max_pixels)) is not None:
        return _from_array(plain, max_pixels, mode), Metadata
    is_tiff = mode == "keep" and data is not None and bytes(data[:4]) in tiff.STARTS
    if is_tiff and data is not None and not tiff.suits_pillow(data):
        return _from_array(tiff.decode_all(data, max_pixels), max_pixels, mode), Metadata
    image = pillow.loaded(source if data is None else data, max_pixels)
    pixels = pillow.stored(image, data) if mode == "keep" else pillow.converted(image, mode)
    return pixels, partial(metadata_of, image)


def read_header(source: Any, max_pixels: int) -> tuple[Shape, Metadata]:
    """Return the stored height and width, and the orientation, decoding only if need be."""
    if isinstance(source, Paired):
        size, metadata = read_header(source.source, max_pixels)
        return size, replace(metadata, orientation=source.orientation)
    data = file_bytes(source)
    if data is not None and (layout := layout_of(data)):
        size, metadata = (layout.height, layout.width), read_metadata(data)
    elif data is not None and not is_photo(data) and (found := pillow.size_and_orientation(data)):
        size, metadata = found[0], Metadata(found[1])
    else:
        pixels, read = read_image(source, max_pixels, "keep")
        size, metadata = (pixels.shape[0], pixels.shape[1]), read()
    check_size(*size, max_pixels)
    return size, metadata


def is_photo(source: Any) -> bool:
    """Whether `source` is a JPEG or a file from `Pixels`, and so not a mask or depth map."""
    data = file_bytes(source)
    return data is not None and (data[:2] == START or ppm.unpack(data) is not None)


def _from_jpeg(data: memoryview, max_pixels: int, mode: Mode) -> NDArray[Any]:
    pixels = decode_whole(data, max_pixels)  # This also finds the damage that Pillow ignores.
    if mode != "keep":
        return _from_array(pixels, max_pixels, mode)
    if layout := layout_of(data):
        return pixels[..., : layout.channels]
    return pillow.stored(pillow.loaded(data, max_pixels), data)


def _from_array(source: Any, max_pixels: int, mode: Mode) -> NDArray[Any]:
    array, keep = source, mode == "keep"
    if isinstance(source, torch.Tensor) and (keep or source.dtype == torch.uint8):
        array = to_array(source.cpu())
        if array.ndim == 3 and (keep or len(array) in (1, 3, 4)):
            array = array.transpose(1, 2, 0)
    if isinstance(array, np.ndarray) and array.ndim in (2, 3):
        array = array[..., None] if array.ndim == 2 else array
        height, width, channels = array.shape
        if keep and channels and has_tensor_type(array.dtype):
            check_size(height, width, max_pixels)
            return array if array.dtype.isnative else array.astype(array.dtype.newbyteorder())
        if array.dtype == np.uint8 and 1 <= channels <= 4:
            check_size(height, width, max_pixels)
            if mode == "RGB" and channels in (1, 3):
                return array if channels == 3 else array.repeat(3, 2)
            return pillow.converted(Image.fromarray(array if channels > 1 else array[..., 0]), mode)
    found = type(source).__name__
    if isinstance(source, np.ndarray | torch.Tensor):
        found += f" of {source.dtype} and shape {tuple(source.shape)}"
    raise DataError(
        "an image must be a file's bytes, a PIL image, a uint8 (H, W) or (H, W, C) array or a "
        f'uint8 (C, H, W) tensor, not {found}. Other dtypes need mode="keep"'
    )
