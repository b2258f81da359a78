"""COCO's two forms of a mask: polygons, and run-length codes."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..._util.arrays import Bytes
from ...errors import DataError
from ..image.limits import MAX_SIDE, check_size


def fill_polygon(mask: Bytes, corners: NDArray[np.float64]) -> None:
    """Set the pixels whose centres are inside. OpenCV and Pillow would add the outline's too."""
    (x0, y0), (x1, y1) = corners.T, np.roll(corners, -1, 0).T
    first, stop = np.ceil(np.sort([y0, y1], 0) - 0.5).clip(0, len(mask)).astype(int)
    counts = stop - first  # how many rows each edge crosses
    edge = np.repeat(np.arange(len(counts)), counts)
    if not len(edge):
        return
    rows = np.arange(len(edge)) + (stop - counts.cumsum())[edge]
    x = x0[edge] + (rows + 0.5 - y0[edge]) * (x1 - x0)[edge] / (y1 - y0)[edge]
    columns = np.ceil(x - 0.5).clip(0, mask.shape[1]).astype(int)
    top, left, bottom, right = rows.min(), columns.min(), rows.max() + 1, columns.max()
    crossings = np.zeros((bottom - top, right + 1 - left), np.uint8)
    np.bitwise_xor.at(crossings, (rows - top, columns - left), 1)
    mask[top:bottom, left:right] |= np.bitwise_xor.accumulate(crossings, 1)[:, :-1]


def fill_polygon_as_coco(mask: Bytes, corners: NDArray[np.float64]) -> None:
    """Set the pixels that pycocotools sets, by which predictions are scored.

    It rounds the corners to a grid of fifths of a pixel, and steps along each edge on that grid.
    """
    height, width = mask.shape
    if np.abs(corners).max(initial=0) > 2 * MAX_SIDE:
        raise DataError("a polygon lies far outside its image")
    starts = np.trunc(5 * corners + 0.5)
    stops = np.roll(starts, -1, 0)
    spans = np.abs(stops - starts)
    steps = spans.max(1, initial=0).astype(int)
    # Rounding is the same in both directions, since each edge is drawn along its rising axis.
    is_backward = np.take_along_axis(starts > stops, spans.argmax(1)[:, None], 1)
    low, high = np.where(is_backward, stops, starts), np.where(is_backward, starts, stops)
    edge = np.repeat(np.arange(len(steps)), steps + 1)
    step = np.arange(len(edge)) - (np.cumsum(steps + 1) - steps - 1)[edge]
    step = np.where(is_backward[edge, 0], steps[edge] - step, step)
    slopes = (high - low) / np.maximum(steps, 1)[:, None]
    x, y = np.trunc(low[edge] + slopes[edge] * step[:, None] + 0.5).astype(int).T
    columns, fifth = np.divmod(np.where(x[1:] < x[:-1], x[1:], x[1:] - 1), 5)
    crosses = (x[1:] != x[:-1]) & (fifth == 2) & (columns >= 0) & (columns < width)
    rows = ((np.minimum(y[1:], y[:-1]) + 2) // 5).clip(0, height)
    crossings = np.zeros(height * width + 1, np.uint8)
    np.bitwise_xor.at(crossings, (columns * height + rows)[crosses], 1)
    mask |= np.bitwise_xor.accumulate(crossings)[:-1].reshape(width, height).T


def from_runs(code: Mapping[str, Any], max_pixels: int) -> Bytes:
    """Decode `{"size": [H, W], "counts": ...}` to an (H, W) mask.

    Runs go down the columns, and the first run is of zeros.
    """
    (height, width), counts = code["size"], code["counts"]
    check_size(height, width, max_pixels, "the mask")
    runs = _unpacked(counts) if isinstance(counts, str | bytes) else counts
    if min(runs, default=0) < 0 or sum(runs) != height * width:
        raise DataError(f"the runs of a mask do not add up to its {width} x {height} pixels")
    return np.repeat((np.arange(len(runs)) & 1).astype(np.uint8), runs).reshape(width, height).T


def _unpacked(text: str | bytes) -> list[int]:
    """Decode the text of run lengths.

    Each character holds 5 bits of a signed number, and a sixth if more follow.
    From the fourth on, a number is the difference from the run before the last.
    """
    runs: list[int] = []
    number = shift = 0
    for character in text.encode() if isinstance(text, str) else text:
        bits = character - ord("0")
        number, shift = number | (bits & 31) << shift, shift + 5
        if shift > 64:
            raise DataError("a run of a mask is too long")
        if not bits & 32:
            number -= (bits >> 4 & 1) << shift
            runs.append(number + (runs[-2] if len(runs) > 2 else 0))
            number = shift = 0
    return runs
