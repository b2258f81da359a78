"""The encoders for `write_paged`: JPEGs of which any crop decodes alone, and plain pixels."""

import io
from dataclasses import KW_ONLY, dataclass, field, replace
from typing import Any

import numpy as np
from PIL import Image

from ..._util import validate
from ..._util.arrays import Bytes
from ...errors import UsageError
from . import ppm, resize
from .exif import Metadata, upright, upright_size
from .jpeg.layout import with_index
from .jpeg.metadata import first_size_segment, metadata_segments
from .limits import MAX_PIXELS
from .read import read_image

_TILE = 16


@dataclass(frozen=True)
class Jpeg:
    """Encode images as JPEGs of which any crop can be decoded without the rest.

    The result is an ordinary JPEG that every other program reads too.

    Args:
        quality: From 1 to 100, as in Pillow.
        max_side: Shrink images whose longer side exceeds this, keeping their proportions.
        exif_transpose: Store the pixels upright. By default the orientation is kept for decoders.
        keep_metadata: Also keep EXIF, XMP and text, which may say where a photo was taken. The
            orientation and the colour profile are always kept.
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
    # The next two are not in repr, since an interrupted write resumes only with the same repr.
    keep_metadata: bool = field(default=False, repr=False)
    max_pixels: int = field(default=MAX_PIXELS, repr=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "quality", validate.check_int("quality", self.quality))
        if self.quality > 100:
            raise UsageError(f"quality must be at most 100, not {self.quality}")
        validate.check_choice("keep_metadata", self.keep_metadata, False, True)
        _check_options(self)

    def __call__(self, image: Any) -> bytes:
        """Encode a file's bytes, a PIL image, a uint8 (H, W, C) array or a (C, H, W) tensor.

        >>> Jpeg()(Image.new("RGB", (40, 30)))[:2].hex()
        'ffd8'
        """
        pixels, metadata = _shrunk(self, image)
        kept = Metadata(metadata.orientation, icc_profile=metadata.icc_profile)
        segments = metadata_segments(metadata if self.keep_metadata else kept, self.exif_transpose)
        if metadata.first_size:
            segments += first_size_segment(pixels.shape[:2], metadata.first_size)
        # Each row of tiles must be a whole number of restart intervals.
        interval = 1 if -(-pixels.shape[1] // _TILE) % 2 else 2
        file = io.BytesIO()
        Image.fromarray(np.ascontiguousarray(pixels)).save(
            file, "JPEG", quality=self.quality, subsampling="4:2:0", restart_marker_blocks=interval
        )
        return with_index(file.getvalue(), segments)


@dataclass(frozen=True)
class Pixels:
    """Store images as their RGB pixels, so that reading them needs no decoding.

    The result is an ordinary PPM file of 3 bytes a pixel. It keeps the orientation, but has no
    place for a colour profile.

    Args:
        max_side: Shrink images whose longer side exceeds this, keeping their proportions.
        exif_transpose: Store the pixels upright. By default the orientation is kept for decoders.
        max_pixels: Larger images are a `DataError`.

    >>> import numpy as np, shardpipes as sp
    >>> stored = sp.Pixels(max_side=40)(np.zeros((60, 80, 3), np.uint8))
    >>> sp.FullImage()(stored).shape
    torch.Size([3, 30, 40])
    """

    max_side: int | None = None
    _: KW_ONLY
    exif_transpose: bool = False
    # Not in repr: a resumed write may raise it.
    max_pixels: int = field(default=MAX_PIXELS, repr=False)

    def __post_init__(self) -> None:
        _check_options(self)

    def __call__(self, image: Any) -> bytes:
        """Encode a file's bytes, a PIL image, a uint8 (H, W, C) array or a (C, H, W) tensor.

        >>> from PIL import Image
        >>> Pixels()(Image.new("RGB", (40, 30)))[:2]
        b'P6'
        """
        pixels, metadata = _shrunk(self, image)
        orientation = 1 if self.exif_transpose else metadata.orientation
        return ppm.pack(pixels, orientation, metadata.first_size)


def _check_options(encoder: Jpeg | Pixels) -> None:
    if encoder.max_side is not None:
        vars(encoder)["max_side"] = validate.check_int("max_side", encoder.max_side)
    validate.check_choice("exif_transpose", encoder.exif_transpose, False, True)
    validate.check_int("max_pixels", encoder.max_pixels)


def _shrunk(encoder: Jpeg | Pixels, image: Any) -> tuple[Bytes, Metadata]:
    """Return the pixels to store, and metadata with the size that boxes and keypoints refer to."""
    pixels, read_metadata = read_image(image, encoder.max_pixels)
    metadata = read_metadata()
    turn = metadata.orientation if encoder.exif_transpose else 1
    first_size = upright_size(metadata.first_size or pixels.shape[:2], turn)
    pixels = resize.within(upright(pixels, turn), encoder.max_side)
    is_shrunk = first_size != pixels.shape[:2]
    return pixels, replace(metadata, first_size=first_size if is_shrunk else None)
