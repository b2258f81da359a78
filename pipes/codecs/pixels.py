"""From any image to all of its RGB pixels, as Pillow decodes them."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from PIL import Image

from .._util.arrays import Bytes
from ..errors import DataError
from . import pillow
from .jpeg.layout import START
from .jpeg.metadata import read_metadata
from .jpeg.whole import decode_whole
from .limits import check_size
from .metadata import Metadata, metadata_of


def file_bytes(source: Any) -> memoryview | None:
    """The bytes of `source` if it is an image file, None if it is anything else."""
    if isinstance(source, np.ndarray):
        is_file = source.ndim == 1 and source.dtype == np.uint8
        return np.ascontiguousarray(source).data if is_file else None
    if isinstance(source, torch.Tensor) and source.ndim == 1:
        return file_bytes(source.cpu().numpy()) if source.dtype == torch.uint8 else None
    return memoryview(source) if isinstance(source, bytes | bytearray | memoryview) else None


def read_image(source: Any, max_pixels: int) -> tuple[Bytes, Callable[[], Metadata]]:
    """The (H, W, 3) pixels of a file, PIL image, array or tensor, and a way to get its metadata.

    The pixels may be a view of `source`.
    """
    data = file_bytes(source)
    if data is None and not isinstance(source, Image.Image):
        return _from_array(source, max_pixels), Metadata
    if data is not None and data[:2] == START:
        return decode_whole(data, max_pixels), partial(read_metadata, data)
    image = pillow.loaded(source if data is None else data, max_pixels)
    return pillow.rgb(image), partial(metadata_of, image)


def _from_array(source: Any, max_pixels: int) -> Bytes:
    array = source
    if isinstance(source, torch.Tensor) and source.dtype == torch.uint8:
        array = source.cpu().numpy()
        if array.ndim == 3 and len(array) in (1, 3, 4):
            array = array.transpose(1, 2, 0)
    if isinstance(array, np.ndarray) and array.dtype == np.uint8:
        array = array[..., None] if array.ndim == 2 else array
        if array.ndim == 3 and 1 <= array.shape[2] <= 4:
            check_size(array.shape[0], array.shape[1], max_pixels)
            pixels: Bytes = array[..., :3] if array.shape[2] > 2 else array[..., :1].repeat(3, 2)
            return pixels
    found = type(source).__name__
    if isinstance(source, np.ndarray | torch.Tensor):
        found += f" of {source.dtype} and shape {tuple(source.shape)}"
    raise DataError(
        "an image must be a file's bytes, a PIL image, a uint8 (H, W) or (H, W, C) array or a "
        f"uint8 (C, H, W) tensor, not {found}"
    )
