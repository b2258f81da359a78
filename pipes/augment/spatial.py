"""Steps that move, blur or cover pixels."""

import functools
import math
import statistics
from dataclasses import dataclass

import numpy as np

from .._util.arrays import Bytes
from .._util.randomness import scramble
from ..codecs.jpeg.crop import Box
from ..codecs.operation import Spatial, run
from ..codecs.resize import _opencv
from .arguments import Fill, Interpolation
from .color import LUMA

Matrix = tuple[float, float, float, float, float, float]
"""(a, b, c, d, e, f): the result at (x, y) is the source at (ax + by + c, dx + ey + f).

As in Pillow, the top left pixel covers the square from (0, 0) to (1, 1).
"""

_FLAGS = {"nearest": 0, "bilinear": 1, "bicubic": 2}
_INVERSE_MAP = 16


def affine(
    center: tuple[float, float],
    angle: float,
    translate: tuple[float, float] = (0, 0),
    scale: float = 1,
    shear: tuple[float, float] = (0, 0),
) -> Matrix:
    """The matrix for the arguments of torchvision's `affine`. Angles are degrees, clockwise."""
    turn, tan_x, tan_y = math.radians(angle), *(math.tan(math.radians(s)) for s in shear)
    cos, sin = math.cos(turn) / scale, math.sin(turn) / scale
    d, e = tan_y * cos - sin, tan_y * sin + cos  # Undo the turn, the shear in y, and that in x.
    a, b = cos + tan_x * d, sin + tan_x * e
    x, y = center[0] + translate[0], center[1] + translate[1]
    return a, b, center[0] - a * x - b * y, d, e, center[1] - d * x - e * y


def _color(fill: Fill, channels: int) -> tuple[int, ...]:
    """A fill for this many channels. A colour turns gray, and is opaque unless it says."""
    if isinstance(fill, int):
        return (fill,) * channels
    if channels == 1:
        return (round(sum(value * share for value, share in zip(fill, LUMA, strict=False))),)
    return (*fill, 255)[:channels]


def _paint(pixels: Bytes, fill: Fill) -> None:
    if pixels.size:
        pixels[0] = _color(fill, pixels.shape[2])
        pixels[1:] = pixels[0]  # Whole rows are many times quicker than single pixels.


@dataclass(slots=True)
class Warp(Spatial):
    """An affine map. As in Pillow, a pixel is all `fill` if its centre comes from outside."""

    matrix: Matrix
    interpolation: Interpolation
    fill: Fill

    def __call__(self, pixels: Bytes) -> None:
        cv2, (height, width, channels) = _opencv(), pixels.shape
        a, b, c, d, e, f = self.matrix
        # OpenCV counts from the centre of a pixel. The nudge settles ties as Pillow does.
        nudge = 1e-4 - 0.5
        matrix = np.array(((a, b, c + (a + b) / 2 + nudge), (d, e, f + (d + e) / 2 + nudge)))
        size, color = (width, height), _color(self.fill, channels)
        if self.interpolation == "nearest":
            cv2.warpAffine(pixels.copy(), matrix, size, pixels, _INVERSE_MAP, 0, color)
            return
        flags = _FLAGS[self.interpolation] | _INVERSE_MAP
        moved = cv2.warpAffine(pixels, matrix, size, None, flags, cv2.BORDER_REPLICATE)
        inside = cv2.warpAffine(
            np.ones((height, width), np.uint8), matrix, size, None, _INVERSE_MAP
        )
        _paint(pixels, self.fill)
        cv2.copyTo(moved, inside, pixels)


@dataclass(slots=True)
class Blur(Spatial):
    """A Gaussian filter of at most `size` (width, height), with mirrored borders."""

    sigma: float
    size: tuple[int, int]

    def __call__(self, pixels: Bytes) -> None:
        # Weights beyond 3.3 sigma sum to 0.1%: a quarter of one level at the very most.
        taps = 2 * int(3.3 * self.sigma + 0.5) + 1
        if taps > 1:
            cv2 = _opencv()
            x, y = (cv2.getGaussianKernel(min(taps, n), self.sigma, cv2.CV_32F) for n in self.size)
            cv2.sepFilter2D(pixels, -1, x, y, pixels)


@dataclass(slots=True)
class Erase(Spatial):
    """A box of one colour."""

    box: Box
    fill: Fill

    def __call__(self, pixels: Bytes) -> None:
        _paint(self.box.of(pixels), self.fill)


@dataclass(slots=True)
class Noise(Spatial):
    """A box of normal noise, with a mean and a deviation from 0 to 1 for each colour."""

    box: Box
    key: int
    mean: tuple[float, ...]
    std: tuple[float, ...]

    def __call__(self, pixels: Bytes) -> None:
        target = self.box.of(pixels)[..., :3]
        if target.size:
            words = scramble(np.arange(target.size // 8 + 1), self.key).astype("<u8", copy=False)
            noise = words.view(np.uint8)[: target.size].reshape(target.shape)
            target[...] = run([_quantiles(self.mean, self.std, target.shape[2])], noise)


@functools.lru_cache(16)
def _quantiles(mean: tuple[float, ...], std: tuple[float, ...], channels: int) -> Bytes:
    """The table that turns uniform bytes into normal ones."""
    normal = [[statistics.NormalDist().inv_cdf((value + 0.5) / 256)] for value in range(256)]
    table = (np.array(normal) * std + mean) * 255
    table = table.mean(1) if channels == 1 else np.broadcast_to(table, (256, 3))
    return table.round().clip(0, 255).astype(np.uint8)
