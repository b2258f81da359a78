"""Decodes all pages and bands of a TIFF with their stored type, which Pillow may change or drop."""

import io
import math
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from ..._util.validate import import_optional
from ...errors import DataError
from ..decoder import is_bad_data
from . import pillow
from .exif import upright
from .limits import check_size

STARTS = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")

_BITS, _PHOTOMETRIC, _ORIENTATION, _SAMPLES = 258, 262, 274, 277  # the numbers of tags
_PLANAR, _EXTRA, _FORMAT = 284, 338, 339
_EXACT = {(1, 1), (1, 2), (1, 4), (1, 8), (1, 12), (1, 16), (2, 32), (3, 32)}  # by format and bits


def suits_pillow(data: memoryview) -> bool:
    """Whether Pillow decodes this TIFF without changing or dropping values."""
    try:
        image: Any = pillow.open_file(data)
    except Exception:  # Pillow's TIFF plugin raises errors of every type.
        return False
    tags = image.tag_v2
    kind = int(np.max(tags.get(_FORMAT, 1))), int(np.max(tags.get(_BITS, 1)))
    is_deep_colour = kind[1] > 8 and tags.get(_SAMPLES, 1) > 1
    return (
        not image.is_animated
        and kind in _EXACT
        and tags.get(_SAMPLES, 1) == Image.getmodebands(image.mode)
        and tags.get(_PHOTOMETRIC) != 0  # Pillow inverts white-is-zero images
        and 1 not in np.ravel(tags.get(_EXTRA, ()))  # Pillow divides these by their alpha
        and not (is_deep_colour and (tags.get(_PLANAR) == 2 or tags.get(_SAMPLES) > 3))
    )


def decode_all(data: memoryview, max_pixels: int) -> NDArray[Any]:
    """Decode to upright (H, W, C) values, with the bands of one page after those of another."""
    tifffile = import_optional("tifffile", "tiff", 'Decoding this TIFF with mode="keep"')
    try:
        with tifffile.TiffFile(io.BytesIO(data)) as file:
            stacks = [each for each in file.series if not each.keyframe.is_reduced] or file.series
            first = stacks[0].keyframe
            height, width = first.imagelength, first.imagewidth
            if any(each.keyframe.hash != first.hash for each in stacks):
                raise DataError("the TIFF's pages differ in size or type. Save each kind apart")
            check_size(height, width, max_pixels)
            if (count := sum(math.prod(each.shape) for each in stacks)) > 4 * max_pixels:
                raise DataError(
                    f"the TIFF holds {count:,} values. To allow that, raise max_pixels="
                )
            if first.compression not in (1, 8, 32946):  # tifffile alone decodes only deflate
                import_optional("imagecodecs", "tiff", "Decoding this TIFF")
            _check_whole(file, data)
            parts = [each.asarray(maxworkers=1).reshape(-1, *first.shaped[2:]) for each in stacks]
            orientation = int(first.tags.valueof(_ORIENTATION, 1))
    except Exception as error:  # tifffile raises errors of every type.
        if isinstance(error, DataError) or not is_bad_data(error):
            raise
        raise DataError(f"the TIFF cannot be decoded: {error}") from error
    values = np.concatenate(parts).transpose(1, 2, 0, 3).reshape(height, width, -1)
    return upright(values.view(np.uint8) if values.dtype == bool else values, orientation)


def _check_whole(file: Any, data: memoryview) -> None:
    """Refuse a file that is cut short, which tifffile takes for one of fewer pages."""
    link, size = file.pages.next_page_offset, file.tiff.offsetsize
    ends = (max(np.add(page.dataoffsets, page.databytecounts)) for page in file.pages)
    if data[link : link + size] != bytes(size) or max(ends) > len(data):
        raise DataError("the TIFF is cut short. Restore it from a copy")
