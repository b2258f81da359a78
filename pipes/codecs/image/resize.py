"""Resampling on the calling thread alone."""

import functools
from typing import Any, Literal

import numpy as np
import torch
from numpy.typing import NDArray

from ..._util.arrays import Bytes, Ints
from ..._util.threads import serial_torch

Interpolation = Literal["bilinear", "bicubic", "nearest"]

# OpenCV hands larger outputs to a thread pool, which only a process-wide setting turns off.
LINEAR_PIXELS = 3 << 15


@functools.cache
def _opencv() -> Any:
    # Imported late: it is slow to load and starts a thread.
    import cv2

    return cv2


def antialiased(
    pixels: NDArray[Any], shape: tuple[int, int], interpolation: Interpolation = "bilinear"
) -> NDArray[Any]:
    """Resize as Pillow does, to within rounding, at a third of its cost."""
    if pixels.shape[:2] == shape:
        return pixels
    dtype = pixels.dtype
    work = dtype if dtype == np.uint8 else np.promote_types(dtype, np.float32)
    batch = torch.from_numpy(np.require(pixels, work, ["C", "W"])[None]).permute(0, 3, 1, 2)
    with serial_torch():
        resized = torch.nn.functional.interpolate(batch, shape, mode=interpolation, antialias=True)
    result: NDArray[Any] = resized.numpy()[0].transpose(1, 2, 0)
    if work != dtype and dtype.kind in "iu":
        result = np.rint(result).clip(np.iinfo(dtype).min, np.iinfo(dtype).max)
    return result.astype(dtype, copy=False)


def within(pixels: Bytes, max_side: int | None) -> Bytes:
    """Shrink an image whose longer side exceeds `max_side`, keeping its proportions."""
    height, width, _ = pixels.shape
    if max_side is None or max(height, width) <= max_side:
        return pixels
    factor = max_side / max(height, width)
    return antialiased(pixels, (max(1, round(height * factor)), max(1, round(width * factor))))


def quick(pixels: Bytes, out: Bytes, interpolation: Interpolation = "bilinear") -> None:
    """Resize without antialiasing, which suits pixels that are enlarged or already softened."""
    cv2 = _opencv()
    flag = cv2.INTER_CUBIC if interpolation == "bicubic" else cv2.INTER_LINEAR
    cv2.resize(pixels, out.shape[1::-1], out, interpolation=flag)


def pick(pixels: NDArray[Any], rows: Ints, columns: Ints) -> NDArray[Any]:
    """The pixels where these rows and columns meet."""
    first = columns.min()
    band: NDArray[Any] = pixels[rows, first : columns.max() + 1]
    return np.asarray(band.take(columns - first, 1))


def mirror(pixels: NDArray[Any]) -> None:
    """Swap left and right in place."""
    if pixels.dtype == np.uint8 and pixels.shape[2] <= 4:
        _opencv().flip(pixels, 1, pixels)
    else:
        pixels[...] = pixels[:, ::-1]
