"""Steps that change colours. Their tables are Pillow's, value for value."""

import functools
import math

import numpy as np

from .._util.arrays import Bytes
from ..codecs.operation import Step, strips
from ..codecs.resize import _opencv

LUMA = (0.299, 0.587, 0.114)

_VALUES = np.arange(256, dtype=np.uint8)
_FLOATS = _VALUES.astype(np.float32)
_TO_GRAY = np.array([LUMA] * 3, np.float32)
_TO_COLOR = np.eye(3, dtype=np.float32) - _TO_GRAY

INVERT: Step = ~_VALUES


def _table(values: np.ndarray) -> Bytes:
    np.minimum(np.maximum(values, 0, out=values), 255, out=values)  # quicker than clip
    return values.astype(np.uint8)


def brightness(factor: float) -> Step:
    return _table(_FLOATS * factor)


def posterize(bits: int) -> Step:
    return _VALUES & np.uint8(0xFF00 >> min(8, max(0, bits)) & 0xFF)


def solarize(threshold: float) -> Step:
    table, first = _VALUES.copy(), max(0, math.ceil(threshold))
    table[first:] ^= 255
    return table


def solarize_add(amount: int) -> Step:
    """Brighten the darker half of the values by at most 128."""
    table = _VALUES.copy()
    table[:128] += amount
    return table


def contrast(factor: float) -> Step:
    def step(pixels: Bytes) -> Bytes:
        red, green, blue, _ = _opencv().mean(pixels)
        gray = red if pixels.shape[2] == 1 else red * LUMA[0] + green * LUMA[1] + blue * LUMA[2]
        mean = int(gray + 0.5)
        return _table((_FLOATS - mean) * factor + mean)

    return step


def autocontrast(pixels: Bytes) -> Bytes:
    # numpy is quick along whole rows, and slow along three channels.
    lows, highs = pixels.min(0).T.min(1).tolist(), pixels.max(0).T.max(1).tolist()
    tables = np.empty((256, len(lows)))
    for channel, (low, high) in enumerate(zip(lows, highs, strict=True)):
        scale, low = (255 / (high - low), low) if low < high else (1, 0)
        tables[:, channel] = _VALUES * scale - low * scale
    return _table(tables)


def equalize(pixels: Bytes) -> Bytes:
    tables = np.empty((256, pixels.shape[2]), np.int64)
    for channel in range(pixels.shape[2]):
        counts = sum(
            _opencv().calcHist([strip], [channel], None, [256], [0, 256]).ravel().astype(np.int64)
            for strip in strips(pixels)
        )
        below = np.cumsum(counts) - counts
        step = int(below[np.flatnonzero(counts)[-1]]) // 255
        tables[:, channel] = (below + step // 2) // step if step else _VALUES
    return _table(tables)


def grayscale(pixels: Bytes) -> None:
    if pixels.shape[2] == 3:
        cv2 = _opencv()
        for strip in strips(pixels):
            cv2.cvtColor(cv2.cvtColor(strip, cv2.COLOR_RGB2GRAY), cv2.COLOR_GRAY2RGB, strip)


def saturation(factor: float) -> Step:
    return functools.partial(_mix_channels, _TO_COLOR * factor + _TO_GRAY)


def _mix_channels(matrix: np.ndarray, pixels: Bytes) -> None:
    if pixels.shape[2] == 3:
        _opencv().transform(pixels, matrix, pixels)


def hue(turn: float) -> Step:
    return functools.partial(_turn_hue, turn)


def _turn_hue(turn: float, pixels: Bytes) -> None:
    if pixels.shape[2] == 3:
        cv2 = _opencv()
        for strip in strips(pixels):
            hsv = cv2.cvtColor(strip, cv2.COLOR_RGB2HSV_FULL)
            hsv[..., 0] += round(turn * 256) % 256
            cv2.cvtColor(hsv, cv2.COLOR_HSV2RGB_FULL, strip)


def sharpness(factor: float) -> Step:
    def step(pixels: Bytes) -> None:
        # Pillow's smooth image is 9/13 of a 3 x 3 mean and 4/13 of the pixel, but for the border.
        if min(pixels.shape[:2]) > 2:
            cv2, share, inner = _opencv(), (1 - factor) * 9 / 13, pixels[1:-1, 1:-1]
            cv2.addWeighted(cv2.blur(pixels, (3, 3))[1:-1, 1:-1], share, inner, 1 - share, 0, inner)

    return step


ENHANCERS = {
    "Brightness": brightness,
    "Color": saturation,
    "Contrast": contrast,
    "Sharpness": sharpness,
}
"""The steps that take a factor, by their names in the policies."""
