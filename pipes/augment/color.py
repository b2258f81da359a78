"""Steps that change colours. Their tables are Pillow's, value for value."""

import functools
import math
from collections.abc import Sequence

import numpy as np

from .._util.arrays import Bytes
from ..codecs.image.operation import Step, bands
from ..codecs.image.resize import _opencv

_LUMA = (0.299, 0.587, 0.114)
_VALUES = np.arange(256, dtype=np.uint8)
_FLOATS = _VALUES.astype(np.float32)
_TO_GRAY = np.array([_LUMA] * 3, np.float32)
_TO_COLOR = np.eye(3, dtype=np.float32) - _TO_GRAY

INVERT: Step = ~_VALUES


def _table(values: np.ndarray) -> Bytes:
    np.minimum(np.maximum(values, 0, out=values), 255, out=values)  # quicker than clip
    return values.astype(np.uint8)


def luma(color: Sequence[float]) -> float:
    return color[0] * _LUMA[0] + color[1] * _LUMA[1] + color[2] * _LUMA[2]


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
        total = 0.0
        for rows in bands(pixels):
            sums = _opencv().sumElems(pixels[rows])
            total += sums[0] if pixels.shape[2] == 1 else luma(sums)
        mean = int(total / (pixels.shape[0] * pixels.shape[1]) + 0.5)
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
    counts = np.zeros((pixels.shape[2], 256))
    for rows in bands(pixels):
        for channel, total in enumerate(counts):
            total += _opencv().calcHist([pixels[rows]], [channel], None, [256], [0, 256]).ravel()
    below = counts.cumsum(1) - counts
    # The pixels below a channel's highest value are spread over 255 steps.
    step = (below * (counts > 0)).max(1, keepdims=True) // 255
    return _table(np.where(step, (below + step // 2) / np.maximum(step, 1), _VALUES).T)


def grayscale(pixels: Bytes) -> None:
    if pixels.shape[2] == 3:
        cv2 = _opencv()
        for rows in bands(pixels):
            gray = cv2.cvtColor(pixels[rows], cv2.COLOR_RGB2GRAY)
            cv2.cvtColor(gray, cv2.COLOR_GRAY2RGB, pixels[rows])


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
        for rows in bands(pixels):
            hsv = cv2.cvtColor(pixels[rows], cv2.COLOR_RGB2HSV_FULL)
            # Adding to whole rows is quicker than adding to every third value. Hue wraps around.
            shift = np.zeros(hsv.shape[1:], np.uint8)
            shift[:, 0] = int(turn * 255) % 256
            hsv += shift
            cv2.cvtColor(hsv, cv2.COLOR_HSV2RGB_FULL, pixels[rows])


def sharpness(factor: float) -> Step:
    def step(pixels: Bytes) -> None:
        # Pillow's smooth image is 9/13 of a 3 x 3 mean and 4/13 of the pixel, except for the
        # border.
        cv2, share = _opencv(), (1 - factor) * 9 / 13
        means = cv2.blur(pixels, (3, 3)).reshape(pixels.shape)
        for edge in (0, -1):
            means[edge], means[:, edge] = pixels[edge], pixels[:, edge]
        for rows in bands(pixels, 1 << 17):
            cv2.addWeighted(means[rows], share, pixels[rows], 1 - share, 0, pixels[rows])

    return step


ENHANCERS = {
    "Brightness": brightness,
    "Color": saturation,
    "Contrast": contrast,
    "Sharpness": sharpness,
}
"""The steps that take a factor, by their names in the policies."""
