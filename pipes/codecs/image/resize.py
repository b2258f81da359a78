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
# For each `cv2.flip` code, the corner that it moves to the top left, as (is_bottom, is_right).
_CORNERS = {0: (True, False), 1: (False, True), -1: (True, True)}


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


def suits_quick(size: tuple[int, ...], shape: tuple[int, ...]) -> bool:
    """Whether `quick` can resize an image of `size` to `shape` on this thread alone."""
    if shape[0] * shape[1] < LINEAR_PIXELS:
        return True
    rows, columns = (_needed(size[axis], shape[axis]) * shape[axis] / size[axis] for axis in (0, 1))
    return (rows + 1) * (columns + 1) < LINEAR_PIXELS


def _needed(side: int, target: int) -> int:
    """Count the source pixels of a side that half of `target` needs, with the filter's reach."""
    return min(side, (target + 1) // 2 * side // target + 3)


def quick(pixels: Bytes, out: Bytes, interpolation: Interpolation = "bilinear") -> None:
    """Resize without antialiasing, which suits pixels that are enlarged or already softened."""
    cv2, (height, width, _) = _opencv(), out.shape
    flag = cv2.INTER_CUBIC if interpolation == "bicubic" else cv2.INTER_LINEAR
    if height * width < LINEAR_PIXELS:
        cv2.resize(pixels, (width, height), out, 0, 0, flag)
        return
    # Resize a quarter at a time. OpenCV aligns only the top left corner, so mirror each to there.
    factors = width / pixels.shape[1], height / len(pixels)
    needed = _needed(len(pixels), height), _needed(pixels.shape[1], width)
    rows, columns = (height + 1) // 2, (width + 1) // 2
    out[:rows, :columns] = np.atleast_3d(
        cv2.resize(pixels[: needed[0], : needed[1]], None, None, *factors, flag)[:rows, :columns]
    )
    for code, corner in _CORNERS.items():
        mirrored = cv2.flip(_corner(pixels, corner, *needed), code)
        quarter = cv2.resize(mirrored, None, None, *factors, flag)[:rows, :columns]
        cv2.flip(quarter, code, _corner(out, corner, rows, columns))


def _corner(pixels: Bytes, corner: tuple[bool, bool], rows: int, columns: int) -> Bytes:
    is_bottom, is_right = corner
    band = pixels[-rows:] if is_bottom else pixels[:rows]
    return band[:, -columns:] if is_right else band[:, :columns]


def pick(pixels: NDArray[Any], rows: Ints, columns: Ints) -> NDArray[Any]:
    """Select the pixels at these rows and columns."""
    first = columns.min()
    band: NDArray[Any] = pixels[rows, first : columns.max() + 1]
    return np.asarray(band.take(columns - first, 1))


def mirror(pixels: NDArray[Any]) -> None:
    """Swap left and right in place."""
    if pixels.dtype == np.uint8 and pixels.shape[2] <= 4:
        _opencv().flip(pixels, 1, pixels)
    else:
        pixels[...] = pixels[:, ::-1]
