"""Steps that move, blur or cover pixels."""

import functools
import itertools
import math
import statistics
from dataclasses import dataclass

import numpy as np

from .._util.arrays import Bytes
from .._util.randomness import scramble
from ..codecs.image.geometry import Box
from ..codecs.image.operation import WARP_VALUES, Spatial, bands, run
from ..codecs.image.resize import _opencv
from .arguments import Fill, Interpolation
from .color import luma

Matrix = tuple[float, float, float, float, float, float]
"""(a, b, c, d, e, f): the result at (x, y) is the source at (ax + by + c, dx + ey + f).

As in Pillow, the top left pixel covers the square from (0, 0) to (1, 1).
"""

_NUDGE = 1e-4  # so that a place between two pixels goes to the later one, as in Pillow
_PHASES = 8


def affine(
    center: tuple[float, float],
    angle: float,
    translate: tuple[float, float] = (0, 0),
    scale: float = 1,
    shear: tuple[float, float] = (0, 0),
) -> Matrix:
    """Build the matrix for the arguments of torchvision's `affine`.

    Angles are clockwise degrees.
    """
    turn, tan_x, tan_y = math.radians(angle), *(math.tan(math.radians(s)) for s in shear)
    cos, sin = math.cos(turn) / scale, math.sin(turn) / scale
    d, e = tan_y * cos - sin, tan_y * sin + cos  # Undo the turn, the shear in y, and that in x.
    a, b = cos + tan_x * d, sin + tan_x * e
    x, y = center[0] + translate[0], center[1] + translate[1]
    return a, b, center[0] - a * x - b * y, d, e, center[1] - d * x - e * y


def _color(fill: Fill, channels: int) -> tuple[int, ...]:
    """Convert a fill to this many channels: gray for one, and by default opaque for four."""
    if isinstance(fill, int):
        return (fill,) * channels
    if channels == 1:
        return (round(luma(fill)),)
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
        cv2, (a, b, c, d, e, f) = _opencv(), self.matrix
        whole = (a, b, c % 1, d, e, f % 1) == (1, 0, 0, 0, 1, 0)
        if whole or self.interpolation == "nearest":
            self._nearest(pixels.copy(), pixels, self.fill)
        elif (a, d, e, f) == (1, 0, 1, 0):
            self._nearest(_slid(pixels, b, c, self.interpolation), pixels, self.fill)
        elif (a, b, c, e) == (1, 0, 0, 1):
            turned = _slid(cv2.transpose(pixels), d, f, self.interpolation)
            self._nearest(cv2.transpose(turned), pixels, self.fill)
        else:
            moved = np.empty_like(pixels)
            if self.interpolation == "bilinear":
                self._warp(pixels, moved, cv2.INTER_LINEAR, cv2.BORDER_REPLICATE)
            else:
                self._bicubic(pixels, moved)
            inside = np.empty((*pixels.shape[:2], 1), np.uint8)
            self._nearest(np.ones_like(inside), inside, 0)
            _paint(pixels, self.fill)
            cv2.copyTo(moved, inside, pixels)

    def _nearest(self, source: Bytes, out: Bytes, fill: Fill) -> None:
        cv2 = _opencv()
        self._warp(source, out, cv2.INTER_NEAREST, cv2.BORDER_CONSTANT, _color(fill, out.shape[2]))

    def _warp(self, source: Bytes, out: Bytes, flags: int, *border: object) -> None:
        cv2 = _opencv()
        for rows in bands(out, WARP_VALUES):
            band, matrix = out[rows], self._from_row(rows.start)
            size = band.shape[1::-1]
            cv2.warpAffine(source, matrix, size, band, flags | cv2.WARP_INVERSE_MAP, *border)

    def _bicubic(self, source: Bytes, out: Bytes) -> None:
        # OpenCV keeps a bicubic warp off its thread pool only if the result is one row.
        cv2, channels = _opencv(), out.shape[2]
        for rows in bands(out, 32766 * channels):
            places = cv2.transform(_grid(*out[rows].shape[:2]), self._from_row(rows.start))
            row = out[rows].reshape(1, -1, channels)
            cv2.remap(source, places, None, cv2.INTER_CUBIC, row, cv2.BORDER_REPLICATE)

    def _from_row(self, top: int) -> np.ndarray:
        """Build OpenCV's matrix for the rows from `top` on. OpenCV counts from pixel centres."""
        a, b, c, d, e, f = self.matrix
        y, origin = top + 0.5, 0.5 - _NUDGE
        return np.array(((a, b, a / 2 + b * y + c - origin), (d, e, d / 2 + e * y + f - origin)))


@functools.lru_cache(8)
def _grid(height: int, width: int) -> np.ndarray:
    """Return the (x, y) of every pixel, in one row."""
    return np.indices((height, width), np.float32)[::-1].reshape(2, 1, -1).transpose(1, 2, 0).copy()


def _slid(pixels: Bytes, slope: float, start: float, interpolation: Interpolation) -> Bytes:
    """Move row y of a copy left by `start + slope * y`, less the nearest whole number.

    Rows that move alike, to an eighth of a pixel, share one filter. For shears and moves, that
    and a warp to the nearest pixel take a third of the time of a bicubic warp.
    """
    moves = (np.arange(len(pixels)) + 0.5) * slope + start
    rests = (moves + (0.5 + _NUDGE)) % 1
    order = rests.argsort()
    cv2, rests, lines = _opencv(), rests[order], pixels.take(order, 0)
    ends = rests.searchsorted(np.arange(_PHASES + 1) / _PHASES).tolist()
    for first, last in itertools.pairwise(ends):
        if first < last:
            weights = _weights(float(rests[(first + last) // 2]) - 0.5, interpolation)
            for rows in bands(group := lines[first:last]):
                cv2.filter2D(group[rows], -1, weights, group[rows], borderType=cv2.BORDER_REPLICATE)
    return lines.take(order.argsort(), 0)


def _weights(move: float, interpolation: Interpolation) -> np.ndarray:
    """Return the weights of Pillow's filter for a move of at most half a pixel."""
    distances = [abs(tap - move) for tap in range(-2, 3)]
    if interpolation == "bilinear":
        return np.array([[max(0, 1 - d) for d in distances]], np.float32)
    cubic = [(d - 2) * d * d + 1 if d < 1 else (1 - d) * max(0, 2 - d) ** 2 for d in distances]
    return np.array([cubic], np.float32)


@dataclass(slots=True)
class Blur(Spatial):
    """A Gaussian filter of at most `size` (width, height), with mirrored borders."""

    sigma: float
    size: tuple[int, int]

    def __call__(self, pixels: Bytes) -> None:
        # The weights further out sum to under 0.3%, which is less than one level.
        if not (reach := int(3 * self.sigma + 0.5)):
            return
        cv2, parts = _opencv(), bands(pixels, 1 << 19)
        across, down = (
            cv2.getGaussianKernel(min(2 * reach + 1, n), self.sigma, cv2.CV_32F) for n in self.size
        )
        if len(parts) == 1:
            cv2.sepFilter2D(pixels, -1, across, down, pixels)
            return
        source, reach = pixels.copy(), len(down) // 2
        for rows in parts:
            top = max(0, rows.start - reach)
            blurred = cv2.sepFilter2D(source[top : rows.stop + reach], -1, across, down)
            pixels[rows] = np.atleast_3d(blurred)[rows.start - top : rows.stop - top]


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
    """Build the lookup table that turns uniform bytes into normally distributed ones."""
    normal = [[statistics.NormalDist().inv_cdf((value + 0.5) / 256)] for value in range(256)]
    table = (np.array(normal) * std + mean) * 255
    table = table.mean(1) if channels == 1 else np.broadcast_to(table, (256, 3))
    return table.round().clip(0, 255).astype(np.uint8)
