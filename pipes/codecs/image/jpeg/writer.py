"""Storing photos so that a crop can be decoded alone."""

import io
from dataclasses import KW_ONLY, dataclass, field
from typing import Any

import numpy as np
from PIL import Image

from ...._util import validate
from ....errors import UsageError
from .. import resize
from ..exif import Metadata, upright
from ..limits import MAX_PIXELS
from ..read import read_image
from .layout import with_index
from .metadata import metadata_segments

_TILE = 16


@dataclass(frozen=True)
class Jpeg:
    """Encode images as JPEGs of which any crop can be decoded without the rest.

    The result is an ordinary JPEG that every other program reads too.

    Args:
        quality: From 1 to 100, as in Pillow.
        max_side: Shrink images whose longer side exceeds this, keeping their proportions.
        exif_transpose: Turn images upright first, as their EXIF orientation says.
        keep_metadata: Keep EXIF, XMP, the colour profile and text. If false, only the
            orientation is kept, which saves space and leaves out where a photo was taken.
        max_pixels: Larger images are a `DataError`.

    >>> import shardpipes as sp
    >>> jpeg = sp.Jpeg(quality=90, max_side=40)(np.zeros((60, 80, 3), np.uint8))
    >>> sp.FullImage()(jpeg).shape
    torch.Size([3, 30, 40])
    """

    quality: int = 90
    max_side: int | None = None
    _: KW_ONLY
    exif_transpose: bool = False
    # An interrupted write goes on only with an encoder of the same repr.
    keep_metadata: bool = field(default=True, repr=False)
    max_pixels: int = field(default=MAX_PIXELS, repr=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "quality", validate.check_int("quality", self.quality))
        if self.quality > 100:
            raise UsageError(f"quality must be at most 100, not {self.quality}")
        if self.max_side is not None:
            object.__setattr__(self, "max_side", validate.check_int("max_side", self.max_side))
        validate.check_choice("exif_transpose", self.exif_transpose, False, True)
        validate.check_choice("keep_metadata", self.keep_metadata, False, True)
        validate.check_int("max_pixels", self.max_pixels)

    def __call__(self, image: Any) -> bytes:
        """Encode a file's bytes, a PIL image, a uint8 (H, W, C) array or a (C, H, W) tensor.

        >>> Jpeg()(Image.new("RGB", (40, 30)))[:2].hex()
        'ffd8'
        """
        pixels, read_metadata = read_image(image, self.max_pixels)
        metadata = read_metadata() if self.keep_metadata else Metadata(read_metadata().orientation)
        if self.exif_transpose:
            pixels = upright(pixels, metadata.orientation)
        pixels = resize.within(pixels, self.max_side)
        # Each row of tiles must be a whole number of restart intervals.
        interval = 1 if -(-pixels.shape[1] // _TILE) % 2 else 2
        file = io.BytesIO()
        Image.fromarray(np.ascontiguousarray(pixels)).save(
            file, "JPEG", quality=self.quality, subsampling="4:2:0", restart_marker_blocks=interval
        )
        return with_index(file.getvalue(), metadata_segments(metadata, self.exif_transpose))
