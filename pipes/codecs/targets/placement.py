"""Records how decoding moved an image, so that its masks, boxes and keypoints can follow."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ...errors import DataError
from ..image import resize
from ..image.decoder import ImageDecoder
from ..image.exif import is_mirrored, upright, upright_points, upright_size
from ..image.geometry import Geometry, Shape, has_proportions
from ..image.read import read_image


class ImagePlacement(NamedTuple):
    """How an image was decoded: first turned upright, then transformed by `geometry`."""

    decoder: ImageDecoder
    size: Shape
    """The size of the upright image."""
    geometry: Geometry
    orientation: int
    """The EXIF orientation to apply to targets, so that they are upright too."""
    canvas_size: tuple[float, float]
    """The size in which the coordinates of targets are given."""
    is_stated: bool = False
    """Whether the user gave `canvas_size`."""
    earlier: ImagePlacement | None = None
    """The placement from an earlier `decode` that moved the image but not the target."""

    @property
    def first(self) -> ImagePlacement:
        """The placement of the image as it was stored."""
        return self.earlier.first if self.earlier else self

    @property
    def mirrors(self) -> bool:
        before = self.earlier.mirrors if self.earlier else False
        return before ^ is_mirrored(self.orientation) ^ self.geometry.flip

    def points(self, xy: NDArray[Any]) -> NDArray[np.float64]:
        """Move (..., 2) points to the pixels of the decoded image."""
        xy = self.earlier.points(xy) if self.earlier else xy
        xy = xy * np.divide(upright_size(self.size, self.orientation), self.canvas_size)[::-1]
        return self.geometry.points(upright_points(xy, self.size, self.orientation))

    def read(self, source: Any, stretch: bool, fill: float = 0) -> NDArray[Any]:
        """Decode a map with a value for each pixel, and return its visible part."""
        if earlier := self.earlier:
            visible = earlier.read(source, stretch, fill)
            values = np.empty(
                earlier.geometry.canvas, np.result_type(visible, np.min_scalar_type(fill))
            )
            earlier.geometry.pad(values, fill)[...] = visible
        else:
            values = self._upright_map(source)
        (height, width), stored = self.size, (values.shape[0], values.shape[1])
        if not (stretch or has_proportions(stored, self.size)):
            raise DataError(
                f"the mask is {stored[1]} x {stored[0]} pixels and its image {width} x {height}, "
                "which are other proportions. If both show the same scene, pass stretch=True"
            )
        return resize.pick(values, *self.geometry.nearest(self.size, stored))

    def _upright_map(self, source: Any) -> NDArray[Any]:
        values, metadata = read_image(source, self.decoder.max_pixels, "keep")
        if values.shape[2] != 1:
            raise DataError(
                "the mask has colours or layers. Save class numbers as a grey or palette PNG, and "
                "decode a stack of masks with InstanceMasks()"
            )
        own = 1 if self.decoder.exif_transpose is False else metadata().orientation
        return upright(values[..., 0], own if own > 1 else self.orientation)
