"""Converts decoded frames to pixels. Planes are cropped and resized before conversion to RGB."""

import functools
import re
import threading
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..._util.arrays import Bytes
from ...errors import DataError
from ..image.decoder import Augmented, FullImage, ImageDecoder
from ..image.geometry import Geometry, Shape
from ..image.operation import WARP_VALUES, bands
from ..image.resize import _opencv, mirror
from ..image.resizing import UNSOFTENED_SHRINK, ResizingDecoder
from .containers import pyav, pyav_version
from .packets import Turn

_PLANAR = re.compile(r"yuvj?4[0-4][0-4]p(?:(\d+)le)?")
_FULL_RANGE = 2
# The shares of red and blue in luma, by FFmpeg's number of the colour space.
_LUMA = {1: (0.2126, 0.0722), 4: (0.30, 0.11), 7: (0.212, 0.087), 9: (0.2627, 0.0593)}
_LUMA |= dict.fromkeys([2, 3, 5, 6], (0.299, 0.114))  # BT.601, also if none is given
_last = threading.local()


class Scaler:
    """FFmpeg's scaler on the calling thread. It is quick while its arguments stay the same."""

    def __init__(self) -> None:
        self._reformat = pyav().video.reformatter.VideoReformatter().reformat
        self._options = {"threads": 1} if pyav_version() >= 17 else {}

    def __call__(self, frame: Any, **options: Any) -> Any:
        return self._reformat(frame, **options, **self._options)

    def rgb(self, frame: Any) -> Bytes:
        # PyAV 15 heeds a frame's colour space and range only if they differ from the result's.
        options = {"src_color_range": frame.color_range, "dst_colorspace": 5}
        try:
            result = self(frame, format="rgb24", **options)
        except pyav().FFmpegError as error:
            raise DataError(
                f"FFmpeg cannot convert the video's {frame.format.name} frames of colour space "
                f"{frame.colorspace} to RGB ({error.strerror})"
            ) from error
        return pixels_of(result.planes[0], np.uint8, 3).reshape(frame.height, frame.width, 3)


def _scaler_for(frame: Any) -> Scaler:
    """Reuse this thread's last scaler if it suits, since a new one costs as much as a frame."""
    kind = frame.format.name, frame.height, frame.width, frame.colorspace, frame.color_range
    if getattr(_last, "kind", None) != kind:
        _last.scaler, _last.kind = Scaler(), kind
    scaler: Scaler = _last.scaler
    return scaler


def pixels_of(plane: Any, dtype: Any = np.uint8, channels: int = 1) -> NDArray[Any]:
    """View a plane as an array, without the padding of its rows."""
    return np.frombuffer(plane, dtype).reshape(plane.height, -1)[:, : channels * plane.width]


def upright(pixels: NDArray[Any], turn: Turn) -> NDArray[Any]:
    pixels = _opencv().transpose(pixels) if turn.transpose else pixels
    if turn.mirror or turn.upside_down:
        pixels = _opencv().flip(pixels, turn.mirror - 2 * (turn.mirror and turn.upside_down))
    return pixels


class FrameResizer:
    """Applies an image decoder, with one key, to the frames of one video."""

    def __init__(self, image: ImageDecoder | None, key: int, turn: Turn) -> None:
        self._image, self._key, self._turn = image or FullImage(), key, turn
        self._is_whole = image is None
        self._base, self._then = self._image.base, None
        if isinstance(image, Augmented):
            self._then = replace(image, decoder=FullImage())
        self._size: Shape | None = None
        self._geometry: Geometry | None = None
        self._shrinkers: dict[tuple[Shape, Shape], tuple[Any, Bytes, Scaler]] = {}

    def __call__(self, frame: Any, out: Bytes | None) -> NDArray[Any]:
        """Convert one frame to (H, W, C) pixels, in `out` if given."""
        size = (frame.height, frame.width)[:: -1 if self._turn.transpose else 1]
        if size != self._size:
            self._size, self._geometry = size, self._resizing(*size)
        planar = _PLANAR.fullmatch(frame.format.name)
        if not (planar and (geometry := self._geometry)) or frame.colorspace not in _LUMA:
            whole = upright(_scaler_for(frame).rgb(frame), self._turn)
            return whole if self._is_whole else self._image.decode(whole, self._key, out)
        pixels = np.empty((*geometry.canvas, 3), np.uint8) if out is None else out
        visible = geometry.pad(pixels, getattr(self._base, "fill", 0))
        bits, planes = int(planar[1] or 8), []
        for plane in frame.planes:
            stored = upright(pixels_of(plane, np.uint8 if bits == 8 else np.uint16), self._turn)
            planes.append(self._resized(stored, bits, geometry, size))
        is_full = frame.color_range == _FULL_RANGE or "j" in planar[0]
        cv2 = _opencv()
        cv2.transform(cv2.merge(planes), _to_rgb(frame.colorspace, is_full), visible)
        if geometry.flip:
            mirror(visible)
        return self._then.decode(pixels, self._key, out) if self._then else pixels

    def _resizing(self, height: int, width: int) -> Geometry | None:
        """Return the geometry if it can be applied to each plane, and None otherwise."""
        base = self._base
        if not isinstance(base, ResizingDecoder) or base.mode != "RGB":
            return None
        geometry = base.geometry(height, width, self._key)
        is_plain = base.interpolation == "nearest" or geometry.box[2:] == geometry.shape
        return None if is_plain else geometry

    def _resized(self, plane: NDArray[Any], bits: int, geometry: Geometry, size: Shape) -> Bytes:
        """Crop and resize one plane to the visible part of the result."""
        base, cv2, box = self._base, _opencv(), geometry.box
        assert isinstance(base, ResizingDecoder)
        # A chroma plane is smaller, so the box may start and end within its pixels.
        down, across = plane.shape[0] / size[0], plane.shape[1] / size[1]
        top, left, height, width = (
            box.top * down,
            box.left * across,
            box.height * down,
            box.width * across,
        )
        y, x = int(top), int(left)
        plane = plane[y : int(top + height + 0.99), x : int(left + width + 0.99)]
        if bits > 8:
            plane = cv2.convertScaleAbs(plane, alpha=2.0 ** (8 - bits))
        down, across = height / geometry.shape[0], width / geometry.shape[1]
        aliases = max(down, across) > (1 if base.is_exact else UNSOFTENED_SHRINK)
        if aliases or (base.interpolation == "bicubic" and plane.shape == box[2:]):
            return geometry.trim(self._filtered(plane, geometry.shape, base.interpolation))
        visible = geometry.visible
        top += (visible.top - geometry.top + 0.5) * down - 0.5 - y
        left += (visible.left - geometry.left + 0.5) * across - 0.5 - x
        out, flags = np.empty(visible[2:], np.uint8), cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP
        for rows in bands(out, WARP_VALUES):
            matrix = np.array([[across, 0, left], [0, down, top + rows.start * down]])
            cv2.warpAffine(
                plane, matrix, out[rows].shape[::-1], out[rows], flags, cv2.BORDER_REPLICATE
            )
        return out

    def _filtered(self, plane: Bytes, shape: Shape, interpolation: str) -> Bytes:
        """Resize one plane with antialiasing."""
        if (key := (plane.shape, shape)) not in self._shrinkers:
            grey = pyav().VideoFrame(plane.shape[1], plane.shape[0], "gray")
            self._shrinkers[key] = grey, pixels_of(grey.planes[0]), Scaler()
        grey, pixels, scaler = self._shrinkers[key]
        pixels[...] = plane
        result = scaler(grey, height=shape[0], width=shape[1], interpolation=interpolation.upper())
        return pixels_of(result.planes[0]).copy() if result is grey else pixels_of(result.planes[0])


@functools.lru_cache(32)
def _to_rgb(colorspace: int, is_full: bool) -> NDArray[np.float32]:
    """Build the affine map from Y, U and V to R, G and B."""
    red, blue = _LUMA[colorspace]
    v, u, green = 2 * (1 - red), 2 * (1 - blue), 1 - red - blue
    matrix = np.array([[1, 0, v], [1, -u * blue / green, -v * red / green], [1, u, 0]])
    matrix *= 1 if is_full else 255 / np.array([219, 224, 224])
    return np.column_stack([matrix, -matrix @ [0 if is_full else 16, 128, 128]]).astype(np.float32)
