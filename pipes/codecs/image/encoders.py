"""Storing images decoded."""

from dataclasses import KW_ONLY, dataclass, field
from typing import Any

from ..._util import validate
from . import ppm, resize
from .exif import upright
from .limits import MAX_PIXELS
from .read import read_image


@dataclass(frozen=True)
class Pixels:
    """Store images as their RGB pixels, so that reading them needs no decoding.

    The result is an ordinary PPM file of 3 bytes a pixel. Of the metadata, only the orientation
    is kept.

    Args:
        max_side: Shrink images whose longer side exceeds this, keeping their proportions.
        exif_transpose: Turn images upright first, as their EXIF orientation says.
        max_pixels: Larger images are a `DataError`.

    >>> import numpy as np, shardpipes as sp
    >>> stored = sp.Pixels(max_side=40)(np.zeros((60, 80, 3), np.uint8))
    >>> sp.FullImage()(stored).shape
    torch.Size([3, 30, 40])
    """

    max_side: int | None = None
    _: KW_ONLY
    exif_transpose: bool = False
    max_pixels: int = field(default=MAX_PIXELS, repr=False)  # A resumed write may raise it.

    def __post_init__(self) -> None:
        if self.max_side is not None:
            object.__setattr__(self, "max_side", validate.check_int("max_side", self.max_side))
        validate.check_choice("exif_transpose", self.exif_transpose, False, True)
        validate.check_int("max_pixels", self.max_pixels)

    def __call__(self, image: Any) -> bytes:
        """Encode a file's bytes, a PIL image, a uint8 (H, W, C) array or a (C, H, W) tensor.

        >>> from PIL import Image
        >>> Pixels()(Image.new("RGB", (40, 30)))[:2]
        b'P6'
        """
        pixels, metadata = read_image(image, self.max_pixels)
        orientation = metadata().orientation
        if self.exif_transpose:
            pixels, orientation = upright(pixels, orientation), 1
        return ppm.pack(resize.within(pixels, self.max_side), orientation)
