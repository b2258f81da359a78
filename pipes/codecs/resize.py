"""Resampling on the calling thread alone."""

import functools
from typing import Any

import numpy as np
import torch

from .._util.arrays import Bytes

# OpenCV hands larger outputs to a thread pool, which only a process-wide setting turns off.
LINEAR_PIXELS = 3 << 15


@functools.cache
def _opencv() -> Any:
    # Imported late: it is slow to load and starts a thread.
    import cv2

    return cv2


def antialiased(pixels: Bytes, shape: tuple[int, int]) -> Bytes:
    """Pillow's bilinear resize, to within rounding, at a third of its cost."""
    if pixels.shape[:2] == shape:
        return pixels
    # torch would make this copy on its thread pool.
    batch = torch.from_numpy(np.require(pixels, requirements=["C", "W"])[None]).permute(0, 3, 1, 2)
    resized = torch.nn.functional.interpolate(batch, shape, mode="bilinear", antialias=True)
    result: Bytes = resized.numpy()[0].transpose(1, 2, 0)
    return result


def linear(pixels: Bytes, out: Bytes) -> None:
    """A quicker resize that aliases, so for pixels that are enlarged or already softened."""
    _opencv().resize(pixels, out.shape[1::-1], out)


def mirror(pixels: Bytes) -> Bytes:
    """Swap left and right in place."""
    _opencv().flip(pixels, 1, pixels)
    return pixels
