"""The image decoders that crop and resize. Each only computes a `Geometry`."""

import math
import numbers
import struct
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import xxhash

from ..._util import validate
from ...errors import UsageError
from .geometry import Box, Geometry, Shape
from .limits import MAX_PIXELS, check_size
from .operation import Draws
from .resizing import ResizingDecoder

Size = int | Sequence[int]

_ATTEMPTS = 10
_DRAWS = struct.Struct(">4I")


@dataclass(frozen=True, repr=False)
class Resize(ResizingDecoder):
    """The whole image, resized.

    Args:
        size: (height, width); or an int for the shorter side, which keeps the proportions.
        interpolation: "bilinear" or "bicubic", both antialiased, or "nearest".
        mode: "RGB", "L", "RGBA", or "keep" for the stored values and their dtype.
        exif_transpose: False leaves photos as stored. True says that targets describe them upright.
        max_pixels: Larger images are a `DataError`.

    >>> import numpy as np, shardpipes as sp
    >>> sp.Resize(15)(np.zeros((30, 40, 3), np.uint8)).shape
    torch.Size([3, 15, 20])
    """

    size: Size

    def __post_init__(self) -> None:
        super().__post_init__()
        self._set(size=_size("size", self.size))

    @property
    def shape(self) -> Shape | None:
        return None if isinstance(self.size, int) else _pair(self.size)

    def geometry(self, height: int, width: int, key: int) -> Geometry:
        shape = _resized(height, width, self.size, self.max_pixels)
        return Geometry(Box(0, 0, height, width), shape, shape)


@dataclass(frozen=True, repr=False)
class RandomResizedCrop(ResizingDecoder):
    """A random box, drawn as torchvision draws it, resized to `size`.

    Args:
        size: (height, width), or an int for a square.
        scale: The least and the greatest share of the image's area in the box.
        ratio: The least and the greatest width of the box over its height.
        flip: Mirror half of the results, left to right.
        interpolation: "bilinear" or "bicubic", both antialiased, or "nearest".
        mode: "RGB", "L", "RGBA", or "keep" for the stored values and their dtype.
        exif_transpose: False leaves photos as stored. True says that targets describe them upright.
        max_pixels: Larger images are a `DataError`.

    >>> import numpy as np, shardpipes as sp
    >>> sp.RandomResizedCrop(16, flip=True)(np.zeros((30, 40, 3), np.uint8), key=7).shape
    torch.Size([3, 16, 16])
    """

    is_random = True

    size: Size
    scale: tuple[float, float] = (0.08, 1.0)
    ratio: tuple[float, float] = (3 / 4, 4 / 3)
    flip: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        validate.check_choice("flip", self.flip, False, True)
        scale, ratio = _range("scale", self.scale), _range("ratio", self.ratio)
        self._set(size=_size("size", self.size), scale=scale, ratio=ratio, flip=bool(self.flip))

    @property
    def shape(self) -> Shape:
        return _pair(self.size)

    def flips(self, key: int) -> bool:
        """Whether the result for `key` is mirrored.

        >>> RandomResizedCrop(224, flip=True).flips(key=7)
        True
        """
        return self.flip and _heads(key)

    def box(self, height: int, width: int, key: int) -> Box:
        """Return the (top, left, height, width) that `key` picks from an image of this size.

        >>> RandomResizedCrop(224).box(375, 500, key=0)
        Box(top=19, left=3, height=350, width=364)
        """
        (least, most), (narrow, wide) = self.scale, self.ratio
        for attempt in range(_ATTEMPTS):
            a, b, y, x = _DRAWS.unpack(xxhash.xxh3_128_digest(bytes((attempt,)), int(key)))
            area = height * width * (least + (most - least) * a / 2**32)
            ratio = narrow * (wide / narrow) ** (b / 2**32)
            h, w = round(math.sqrt(area / ratio)), round(math.sqrt(area * ratio))
            if 0 < h <= height and 0 < w <= width:
                box = Box(y * (height - h + 1) >> 32, x * (width - w + 1) >> 32, h, w)
                return box if h == height or w == width else self._aligned(box)
        h = min(height, max(1, round(width / narrow)))
        w = min(width, max(1, round(height * wide)))
        return Box((height - h) // 2, (width - w) // 2, h, w)

    def _aligned(self, box: Box) -> Box:
        """Move a large box by less than an output pixel, to where libjpeg can shrink it."""
        height, width = self.shape
        shrink = min(box.height // height, box.width // width, 8)
        if shrink < 2 or min(box.height, box.width) < 256:
            return box
        step = 1 << shrink.bit_length() - 1
        return Box(*(value - value % step for value in box))

    def geometry(self, height: int, width: int, key: int) -> Geometry:
        shape = self.shape
        return Geometry(self.box(height, width, key), shape, shape, self.flips(key))


@dataclass(frozen=True, repr=False)
class CenterCrop(ResizingDecoder):
    """The middle of the image, padded with black where the image is too small.

    It takes no short cuts, so that validation scores can be compared with torchvision's.

    Args:
        size: (height, width), or an int for a square.
        resize: Resize first: to (height, width), or the shorter side to an int.
        interpolation: "bilinear" or "bicubic", both antialiased, or "nearest".
        mode: "RGB", "L", "RGBA", or "keep" for the stored values and their dtype.
        exif_transpose: False leaves photos as stored. True says that targets describe them upright.
        max_pixels: Larger images are a `DataError`.

    >>> import numpy as np, shardpipes as sp
    >>> sp.CenterCrop(16, resize=20)(np.zeros((30, 40, 3), np.uint8)).shape
    torch.Size([3, 16, 16])
    """

    is_exact = True

    size: Size
    resize: Size | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        self._set(size=_size("size", self.size))
        if self.resize is not None:
            self._set(resize=_size("resize", self.resize))

    @property
    def shape(self) -> Shape:
        return _pair(self.size)

    def geometry(self, height: int, width: int, key: int) -> Geometry:
        shape = height, width
        if self.resize is not None:
            shape = _resized(height, width, self.resize, self.max_pixels)
        top, left = map(_centred, shape, self.shape)
        return Geometry(Box(0, 0, height, width), shape, self.shape, False, top, left)


@dataclass(frozen=True, repr=False)
class _PaddedDecoder(ResizingDecoder):
    """Keeps the proportions, and pads at the right and the bottom."""

    size: Size
    fill: int = field(default=0, kw_only=True)

    def __post_init__(self) -> None:
        super().__post_init__()
        self._set(size=_size("size", self.size), fill=validate.check_int("fill", self.fill, 0))
        if self.fill > 255:
            raise UsageError(f"fill must be at most 255, not {self.fill}")

    @property
    def shape(self) -> Shape:
        return _pair(self.size)

    def _fitting(self, height: int, width: int) -> float:
        """Return the scale factor at which an image just fits the result."""
        return min(self.shape[0] / height, self.shape[1] / width)

    def _scaled(self, box: Box, factor: float, flip: bool = False) -> Geometry:
        canvas = self.shape
        height = min(canvas[0], max(1, round(box.height * factor)))
        width = min(canvas[1], max(1, round(box.width * factor)))
        return Geometry(box, (height, width), canvas, flip)


@dataclass(frozen=True, repr=False)
class ScaleJitter(_PaddedDecoder):
    """Scale by a random factor, crop at a random place, and pad at the right and the bottom.

    The defaults are large-scale jitter, as in detection.

    Args:
        size: (height, width) of the result, or an int for a square.
        scale: The least and the greatest factor.
        flip: Mirror half of the images, left to right.
        fit: Whether a factor of 1 makes the image just fit `size`. Else it keeps its own size.
        fill: The value of the padding.
        interpolation: "bilinear" or "bicubic", both antialiased, or "nearest".
        mode: "RGB", "L", "RGBA", or "keep" for the stored values and their dtype.
        exif_transpose: False leaves photos as stored. True says that targets describe them upright.
        max_pixels: Larger images are a `DataError`.

    >>> import numpy as np, shardpipes as sp
    >>> sp.ScaleJitter(16, flip=True)(np.zeros((30, 40, 3), np.uint8), key=7).shape
    torch.Size([3, 16, 16])
    """

    is_random = True

    scale: tuple[float, float] = (0.1, 2.0)
    flip: bool = False
    fit: bool = field(default=True, kw_only=True)

    def __post_init__(self) -> None:
        super().__post_init__()
        validate.check_choice("flip", self.flip, False, True)
        validate.check_choice("fit", self.fit, False, True)
        self._set(scale=_range("scale", self.scale), flip=bool(self.flip))

    def flips(self, key: int) -> bool:
        """Whether the result for `key` is mirrored.

        >>> ScaleJitter(224, flip=True).flips(key=7)
        True
        """
        return self.flip and _heads(key)

    def geometry(self, height: int, width: int, key: int) -> Geometry:
        draws = Draws(int(key), b"scale jitter")
        factor = draws.uniform(*self.scale) * (self._fitting(height, width) if self.fit else 1)
        h, w = self._box_size(height, width, factor)
        box = Box(draws.below(height - h + 1), draws.below(width - w + 1), h, w)
        return self._scaled(box, factor, self.flips(key))

    def _box_size(self, height: int, width: int, factor: float) -> Shape:
        # Cropping comes before scaling, so that only the pixels that stay are decoded.
        down, across = (math.ceil(side / factor) for side in self.shape)
        return min(height, down), min(width, across)


@dataclass(frozen=True, repr=False)
class ResizeAndPad(_PaddedDecoder):
    """The whole image, resized to fit, and padded at the right and the bottom.

    Like `CenterCrop`, it is for validation and takes no short cuts.

    Args:
        size: (height, width) of the result, or an int for a square.
        enlarge: If false, an image that fits keeps its own size.
        fill: The value of the padding.
        interpolation: "bilinear" or "bicubic", both antialiased, or "nearest".
        mode: "RGB", "L", "RGBA", or "keep" for the stored values and their dtype.
        exif_transpose: False leaves photos as stored. True says that targets describe them upright.
        max_pixels: Larger images are a `DataError`.

    >>> import numpy as np, shardpipes as sp
    >>> sp.ResizeAndPad(2, fill=9)(np.ones((4, 8, 3), np.uint8))[0].tolist()
    [[1, 1], [9, 9]]
    """

    is_exact = True

    enlarge: bool = field(default=True, kw_only=True)

    def __post_init__(self) -> None:
        super().__post_init__()
        validate.check_choice("enlarge", self.enlarge, False, True)

    def geometry(self, height: int, width: int, key: int) -> Geometry:
        factor = self._fitting(height, width)
        return self._scaled(Box(0, 0, height, width), factor if self.enlarge else min(1, factor))


def _heads(key: int) -> bool:
    return xxhash.xxh3_64_intdigest(b"flip", int(key)) >> 63 == 1


def _centred(side: int, target: int) -> int:
    """Find the offset that centres `side` pixels in `target`, rounded as in torchvision."""
    return -round((side - target) / 2) if side > target else (target - side) // 2


def _resized(height: int, width: int, size: Size, max_pixels: int) -> Shape:
    if not isinstance(size, int):
        return _pair(size)
    shorter = min(height, width)
    shape = size * height // shorter, size * width // shorter
    check_size(*shape, max_pixels, "the resized image")  # A thin strip grows without bound.
    return shape


def _pair(size: Size) -> Shape:
    return (size, size) if isinstance(size, int) else (size[0], size[1])


def _size(name: str, value: Any) -> Size:
    sides = list(value) if isinstance(value, tuple | list) else [value]
    if len(sides) not in (1, 2):
        raise UsageError(f"{name} must be an int or (height, width), not {value!r}")
    sides = [validate.check_int(name, side) for side in sides]
    if sides[0] * sides[-1] > MAX_PIXELS:
        raise UsageError(f"{name} must be at most {MAX_PIXELS:,} pixels in all, not {value!r}")
    return sides[0] if len(sides) == 1 else tuple(sides)


def _range(name: str, value: Any) -> tuple[float, float]:
    match value:
        case [numbers.Real(), numbers.Real()] if 1e-6 <= value[0] <= value[1] <= 1e6:
            return float(value[0]), float(value[1])
    raise UsageError(f"{name} must be two positive numbers, the smaller first, not {value!r}")
