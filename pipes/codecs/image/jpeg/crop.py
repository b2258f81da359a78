"""Decodes one box of a JPEG, and little more, ready for a quick resize.

libjpeg is handed an edited copy of the file. The edits drop the tiles outside the box and make the
decoder blur what is about to shrink.
"""

import functools
import threading
from typing import NamedTuple

import numpy as np
import simplejpeg
from numpy.typing import NDArray

from ...._util.arrays import Bytes, Ints
from .. import resize
from ..geometry import Box
from .layout import END, SIZE, JpegLayout, intervals

# Up to this reduction, blurring within 8 x 8 blocks replaces antialiasing.
_MAX_LINEAR_SHRINK = 2
# The largest reduction without antialiasing for large results, which are chosen for their detail.
_MAX_LARGE_SHRINK = 1.35
# Beyond this, the resize hides most of the error of libjpeg's quick inverse DCT and upsampling.
_ROUGH_SHRINK = 1.6
# How far, in output pixels, an edge of the box may move so that libjpeg can shrink the image.
_MAX_SHIFT = 0.125
_SCRATCH_BYTES = 4 << 20
_COLOURS = {1: "GRAY", 3: "RGB", 4: "RGBA"}

_RESTARTS = np.arange(0xD0, 0xD8, dtype=np.uint8)
_INT64 = np.dtype(np.int64)
# The vertical and horizontal frequency of each entry of a quantisation table.
_ZIGZAG = sorted(np.ndindex(8, 8), key=lambda at: (sum(at), at[1 - sum(at) % 2]))
_DOWN, _ACROSS = np.array(_ZIGZAG).T

Covered = tuple[int, int, int, int]
"""A `Box` as a plain tuple, which is quicker to make."""


class _Scratch(threading.local):
    """Memory to decode into. Fresh memory for each image would cost page faults."""

    @functools.cached_property
    def bytes(self) -> Bytes:
        return np.empty(_SCRATCH_BYTES, np.uint8)


_scratch = _Scratch()


class Excerpt(NamedTuple):
    """An edited JPEG, the size to decode it at, and the position of the box in the result."""

    jpeg: bytearray
    height: int
    width: int
    rows: slice
    columns: slice
    has_tail: bool  # data below the box that the decoder will skip
    is_softened: bool
    is_rough: bool  # whether libjpeg may use its fast inverse DCT and upsampling
    interpolation: resize.Interpolation

    def resize_into(self, out: Bytes) -> bool:
        """Decode the excerpt and resize it into `out`. Return False if libjpeg complains.

        The caller then decodes the whole file, to find out why.
        """
        jpeg, height, width, rows, columns, has_tail, is_softened, is_rough, interpolation = self
        channels = out.shape[2]
        size = height * width * channels
        buffer = _scratch.bytes if size <= _SCRATCH_BYTES else np.empty(size, np.uint8)
        try:
            simplejpeg.decode_jpeg(
                jpeg,
                _COLOURS[channels],
                fastdct=is_rough,
                fastupsample=is_rough,
                min_height=height,
                min_width=width,
                min_factor=2,  # Else a tiny image may come out at 7/8, rounded up.
                buffer=buffer,
            )
        except ValueError as error:
            # Decoding stops at the first warning, and this one comes after the last pixel.
            if not (has_tail and str(error).endswith("extraneous bytes before marker 0xd9")):
                return False
        pixels = np.ndarray((height, width, channels), np.uint8, buffer)[rows, columns]
        if is_softened:
            resize.quick(pixels, out, interpolation)
        else:
            out[...] = resize.antialiased(pixels, (out.shape[0], out.shape[1]), interpolation)
        return True


def excerpt(
    data: memoryview,
    layout: JpegLayout,
    box: Box,
    shape: tuple[int, int],
    interpolation: resize.Interpolation = "bilinear",
) -> Excerpt:
    """Cut out the part of a JPEG that is needed to resize `box` to `shape`."""
    down, across = box.height / shape[0], box.width / shape[1]
    step = _step(box, down, across) if down >= 2 <= across else 1
    jpeg, (top, left, height, width), has_tail = _cut(data, layout, box)
    SIZE.pack_into(jpeg, layout.size_at, height, width)

    most = _MAX_LINEAR_SHRINK if shape[0] * shape[1] < resize.LINEAR_PIXELS else _MAX_LARGE_SHRINK
    soften = step == 1 and down <= most >= across and interpolation != "nearest"
    soften = soften and resize.suits_quick(box[2:], shape)
    if soften and (down > 1 or across > 1):
        table = slice(layout.luma_table_at, layout.luma_table_at + 64)
        eighths = max(8, round(8 * down)), max(8, round(8 * across))
        jpeg[table] = _softened(data[table].tobytes(), *eighths, interpolation)

    top, left = box.top - top + step // 2, box.left - left + step // 2
    rows = slice(top // step, (top + box.height) // step)
    columns = slice(left // step, (left + box.width) // step)
    height, width = -(-height // step), -(-width // step)
    is_rough = soften and (down > _ROUGH_SHRINK or across > _ROUGH_SHRINK)
    return Excerpt(jpeg, height, width, rows, columns, has_tail, soften, is_rough, interpolation)


def pixels_decoded(layout: JpegLayout, box: Box) -> int:
    """Estimate how many pixels libjpeg decodes for the excerpt of `box`."""
    if not layout.one_scan or layout.tiles[1] % (layout.interval or 1):
        return layout.height * layout.width
    if not layout.interval:
        return (box.top + box.height) * layout.width
    width = min(layout.width, box.width + layout.tile_width * layout.interval)
    return min(layout.height, box.height + layout.tile_height) * width


def _step(box: Box, down: float, across: float) -> int:
    """Choose the largest of libjpeg's quick reductions (8, 4, 2 or 1) that suits the box."""
    shrink = min(down, across)
    if min(box.height, box.width) >= 64:
        edges = (box.top, box.left, box.top + box.height, box.left + box.width)
        for step in (8, 4, 2):
            shift = max(min(edge % step, -edge % step) for edge in edges)
            if step <= shrink and shift <= _MAX_SHIFT * shrink:
                return step
    return 1


def _cut(data: memoryview, layout: JpegLayout, box: Box) -> tuple[bytearray, Covered, bool]:
    """Return a JPEG that covers `box`, the area that it covers, and whether unused data follows."""
    if layout.one_scan:
        if not layout.interval:
            return bytearray(data), (0, 0, box.top + box.height, layout.width), True
        if found := intervals(data, layout):
            return *_splice(data, layout, *found, box), False
    return bytearray(data), (0, 0, layout.height, layout.width), False


def _splice(
    data: memoryview, layout: JpegLayout, sizes: Ints, ends: Ints, box: Box
) -> tuple[bytearray, Covered]:
    """Join the header and the restart intervals under `box`.

    This runs for every photo with the GIL held, so it makes as few calls of numpy as it can.
    """
    (y, x, height, width), tall = box, layout.tile_height
    wide = layout.tile_width * layout.interval
    top, left, across = y // tall, x // wide, -(-layout.width // wide)
    rows, columns = -(-(y + height) // tall) - top, -(-(x + width) // wide) - left
    first = 8 * (top * across + left)  # in bytes, as the strides are
    bounds = np.ndarray((rows, 2), _INT64, ends, first, (8 * across, 8 * columns)).tolist()
    jpeg = bytearray().join([data[: layout.scan_at], *[data[start:stop] for start, stop in bounds]])

    # Restart markers must count from 0 to 7 and round again, and the last must end the file.
    marks = np.ndarray((rows, columns), _INT64, sizes, first + 8, (8 * across, 8)).cumsum()
    np.frombuffer(jpeg, np.uint8, -1, layout.scan_at - 1).put(marks, _RESTARTS)
    jpeg[-1] = END[1]
    # The last tiles are converted to RGB only as far as the box and its neighbours reach.
    top, left, full = top * tall, left * wide, columns * wide
    width = min(full, max(x + width + 2 - left, full - layout.tile_width + 1))
    return jpeg, (top, left, min(rows * tall, y + height + 2 - top), width)


@functools.lru_cache(maxsize=4096)
def _softened(table: bytes, down: int, across: int, interpolation: str) -> bytes:
    """Make a quantisation table that also blurs, for a reduction given in eighths.

    The decoder multiplies each frequency by its entry anyway, so this filter is free.
    """
    gain = _gain(down, interpolation)[_DOWN] * _gain(across, interpolation)[_ACROSS]
    return bytes(np.rint(np.frombuffer(table, np.uint8) * gain).astype(np.uint8))


@functools.cache
def _gain(eighths: int, interpolation: str) -> NDArray[np.float64]:
    """Find factors for a block's 8 frequencies that bring OpenCV's resize nearest to Pillow's.

    Pillow widens its filter to shrink, and OpenCV does not. This is the least-squares fit of one's
    response to the other's, over each frequency and its aliases.
    """
    frequencies = np.arange(8)[:, None] / 16 + np.arange(-2, 3)
    if interpolation == "bicubic":
        actual, ideal = _cubic(frequencies, -0.75), _cubic(frequencies * eighths / 8, -0.5)
    else:
        actual, ideal = np.sinc(frequencies) ** 2, np.sinc(frequencies * eighths / 8) ** 2
    gain: NDArray[np.float64] = (actual * ideal).sum(1) / (actual * actual).sum(1)
    return np.minimum(gain, 1)


def _cubic(frequencies: NDArray[np.float64], a: float) -> NDArray[np.float64]:
    """Compute the frequency response of Keys's cubic filter. `a` differs between libraries."""
    x = (np.arange(128) + 0.5) / 64
    weights = np.where(x < 1, ((a + 2) * x - a - 3) * x * x + 1, a * (x - 1) * (x - 2) ** 2)
    response: NDArray[np.float64] = np.cos(2 * np.pi * frequencies[..., None] * x) @ weights / 32
    return response
