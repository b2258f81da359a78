"""The crop, resize, flip and padding of an image, which its masks, boxes and keypoints follow."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..._util.arrays import Ints

Shape = tuple[int, int]


def has_proportions(size: Shape, other: Shape) -> bool:
    """Whether one size is the other, scaled and rounded to whole pixels."""
    return abs(size[0] * other[1] - size[1] * other[0]) <= max(*size, *other)


class Box(NamedTuple):
    top: int
    left: int
    height: int
    width: int

    def of(self, pixels: NDArray[Any]) -> NDArray[Any]:
        top, left, height, width = self
        return pixels[top : top + height, left : left + width]


class Geometry(NamedTuple):
    """Describes how a box of an image is resized, perhaps mirrored, and placed on a canvas."""

    box: Box
    shape: Shape
    """The size that the box is resized to."""
    canvas: Shape
    flip: bool = False
    top: int = 0
    """`top` and `left` place the resized box on the canvas. They are negative if it overhangs."""
    left: int = 0

    @property
    def visible(self) -> Box:
        """The part of the canvas that is not padding."""
        top, left = max(0, self.top), max(0, self.left)
        bottom = min(self.canvas[0], self.top + self.shape[0])
        right = min(self.canvas[1], self.left + self.shape[1])
        return Box(top, left, bottom - top, right - left)

    def rescaled(self, size: Shape, other: Shape) -> "Geometry":
        """Convert the geometry of an image of `size` to that of the same scene at `other`."""
        starts, sides = [], []
        for axis in (0, 1):
            factor, first = other[axis] / size[axis], self.box[axis]
            starts.append(min(round(first * factor), other[axis] - 1))
            sides.append(max(1, round((first + self.box[axis + 2]) * factor) - starts[-1]))
        return self._replace(box=Box(*starts, *sides))

    def pad(self, canvas: NDArray[Any], fill: Any) -> NDArray[Any]:
        """Fill the canvas's padding, and return a view of the visible part."""
        if self.shape == self.canvas:
            return canvas
        top, left, height, width = visible = self.visible
        canvas[:top] = canvas[top + height :] = fill
        canvas[top : top + height, :left] = canvas[top : top + height, left + width :] = fill
        return visible.of(canvas)

    def trim(self, resized: NDArray[Any]) -> NDArray[Any]:
        """Cut off the parts of the resized and mirrored box that overhang the canvas."""
        top, left, height, width = self.visible
        return Box(top - self.top, left - self.left, height, width).of(resized)

    def nearest(self, image: Shape, stored: Shape) -> tuple[Ints, Ints]:
        """Find the row and column of a map, such as a mask, under each visible pixel's centre.

        Args:
            image: The image's size.
            stored: The map's size, which may be another.
        """
        found = []
        for axis, offset in enumerate((self.top, self.left)):
            count, first = self.shape[axis], self.visible[axis] - offset
            at = np.arange(first, first + self.visible[axis + 2])
            at = count - 1 - at if axis and self.flip else at
            centres = 2 * count * self.box[axis] + (2 * at + 1) * self.box[axis + 2]
            found.append(centres * stored[axis] // (2 * count * image[axis]))
        return found[0], found[1]

    def points(self, xy: NDArray[Any]) -> NDArray[np.float64]:
        """Move (..., 2) points to the canvas. Pixel `i` reaches from `i` to `i + 1`."""
        top, left, height, width = self.box
        moved: NDArray[np.float64] = (xy - (left, top)) * self.shape[::-1] / (width, height)
        if self.flip:
            moved[..., 0] = self.shape[1] - moved[..., 0]
        moved += (self.left, self.top)
        return moved
