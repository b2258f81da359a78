"""The base of the decoders that decode, crop, resize and flip in one step."""

import functools
from dataclasses import dataclass
from typing import Any, ClassVar, get_args

import numpy as np

from ..._util import validate
from ..._util.arrays import Bytes
from ...errors import DataError
from ..decoder import key_for
from . import resize
from .decoder import CHANNELS, ImageDecoder, Job, output
from .exif import orientation_in, stored_box, upright, upright_size
from .geometry import Geometry
from .jpeg.crop import excerpt
from .jpeg.layout import END, JpegLayout, layout_of
from .jpeg.metadata import exif_and_xmp
from .limits import check_size
from .read import file_bytes, is_stored_decoded
from .resize import Interpolation

UNSOFTENED_SHRINK = 1.15  # Up to this reduction, a resize without antialiasing loses little.


@dataclass(frozen=True, repr=False, kw_only=True)
class ResizingDecoder(ImageDecoder):
    """Carries out a `geometry`, by the quickest route that the source allows."""

    is_exact: ClassVar[bool] = False

    interpolation: Interpolation = "bilinear"

    def __post_init__(self) -> None:
        super().__post_init__()
        validate.check_choice("interpolation", self.interpolation, *get_args(Interpolation))

    def flips(self, key: int) -> bool:
        """Whether the result for `key` is mirrored.

        >>> import shardpipes as sp
        >>> sp.Resize(224).flips(key=7)
        False
        """
        return False

    def decode(self, source: Any, key: int | None = None, out: Bytes | None = None) -> Bytes:
        return self.prepare(source, key)(out)

    def prepare(self, source: Any, key: int | None = None) -> Job:
        key = key_for(self, key)
        data = file_bytes(source)
        if data is None or not (layout := self._layout(data)):
            return functools.partial(self._from_whole, source, key)
        turn, size = 1, (layout.height, layout.width)
        if layout.app1 and self.exif_transpose is not False:
            turn = orientation_in(*exif_and_xmp(layout.app1))
            size = upright_size(size, turn)
        try:
            check_size(*size, self.max_pixels)
            geometry = self._geometry_of(source, size, key)
        except DataError:
            return functools.partial(self._from_whole, source, key)
        box, shape, canvas, flip, _, _ = geometry
        is_padded = shape != canvas
        if turn > 1:
            box, shape = stored_box(box, size, turn), upright_size(shape, turn)
        part = excerpt(data, layout, box, shape, self.interpolation)
        full_shape = (*canvas, CHANNELS[self.mode])

        def partly(out: Bytes | None) -> Bytes:
            out = output(out, full_shape)
            visible = geometry.pad(out, getattr(self, "fill", 0)) if is_padded else out
            resized = np.empty((*shape, out.shape[2]), np.uint8) if turn > 1 else visible
            if not part.resize_into(resized):
                return self._from_whole(source, key, out)
            if turn > 1:
                visible[...] = upright(resized, turn)
            if flip:
                resize.mirror(visible)
            return out

        return partly

    def _layout(self, data: memoryview) -> JpegLayout | None:
        """Return a JPEG's layout if decoding only the crop is possible, and else None."""
        if self.is_exact or self.mode == "keep" or self.interpolation == "nearest":
            return None
        # A file that is cut short must fail even if the box is above the cut.
        return layout_of(data) if data[-2:] == END else None

    def _from_whole(self, source: Any, key: int, out: Bytes | None) -> Bytes:
        pixels = self._pixels(source, blends=self.interpolation != "nearest")
        size = pixels.shape[0], pixels.shape[1]
        geometry = self._geometry_of(source, size, key)
        out = output(out, (*geometry.canvas, pixels.shape[2]), pixels.dtype)
        visible = geometry.pad(out, getattr(self, "fill", 0))
        if self.interpolation == "nearest":
            visible[...] = resize.pick(pixels, *geometry.nearest(size, size))
            return out
        box = geometry.box.of(pixels)
        if self._suits_linear(geometry) and is_stored_decoded(source):
            resize.quick(box, visible)
        else:
            visible[...] = geometry.trim(
                resize.antialiased(box, geometry.shape, self.interpolation)
            )
        if geometry.flip:
            resize.mirror(visible)
        return out

    def _suits_linear(self, geometry: Geometry) -> bool:
        (height, width), box = geometry.shape, geometry.box
        return (
            not self.is_exact
            and self.mode != "keep"
            and self.interpolation == "bilinear"
            and max(box.height / height, box.width / width) <= UNSOFTENED_SHRINK
            and resize.suits_quick(box[2:], geometry.shape)
        )
