"""Image decoders: decode, crop, resize and flip in one step."""

import functools
import math
import numbers
import struct
from abc import abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass, field, fields
from typing import Any

import numpy as np
import xxhash

from .._util import validate
from .._util.arrays import Bytes
from ..core.collate import collate
from ..core.field import FieldSpec
from ..errors import DataError, UsageError
from . import resize
from .decoder import Decoder
from .jpeg.crop import Box, excerpt
from .jpeg.layout import END, layout_of
from .jpeg.metadata import read_metadata
from .limits import MAX_PIXELS, check_size
from .metadata import upright
from .pixels import file_bytes, read_image

Size = int | Sequence[int]
Shape = tuple[int, int]
Job = Callable[[Bytes | None], Bytes]

_ATTEMPTS = 10
_DRAWS = struct.Struct(">4I")


@dataclass(frozen=True, repr=False)
class ImageDecoder(Decoder):
    """Turns an image file, PIL image, array or tensor into RGB pixels.

    Args:
        exif_transpose: Turn images upright first, as their EXIF orientation says.
        max_pixels: Larger images are a `DataError`.
    """

    releases_gil = channels_last = zero_copy = True
    _is_random = False

    _: KW_ONLY
    exif_transpose: bool = False
    max_pixels: int = field(default=MAX_PIXELS, repr=False)  # A resumed job may raise it.

    def __post_init__(self) -> None:
        validate.check_choice("exif_transpose", self.exif_transpose, False, True)
        validate.check_int("max_pixels", self.max_pixels)

    @property
    def shape(self) -> Shape | None:
        """The height and width of every result, or None if they vary."""
        return None

    @property
    def spec(self) -> FieldSpec:  # type: ignore[override]
        return FieldSpec(np.dtype(np.uint8), self.shape and (*self.shape, 3))

    @abstractmethod
    def decode(self, source: Any, key: int | None = None, out: Bytes | None = None) -> Bytes:
        """The uint8 (H, W, 3) result, in `out` if given, which must be contiguous."""

    def __call__(self, source: Any, key: int | None = None) -> Any:
        """The result as a uint8 (3, H, W) tensor, or (T, 3, H, W) for the frames of a clip.

        Args:
            source: A file's bytes, a PIL image, a uint8 array or tensor; or a list of frames.
            key: Equal keys give equal results. By default one is drawn from torch's global
                generator, if the decoder is random.

        >>> Resize((4, 6))([np.zeros((30, 40, 3), np.uint8)] * 5).shape
        torch.Size([5, 3, 4, 6])
        """
        key = self._key(key)
        if _is_clip(source):  # one key, so that all its frames are cropped alike
            return collate([self(frame, key) for frame in source])
        return self._present(self.decode(source, key))

    def then(self, *operations: Any) -> "ImageDecoder":
        """A decoder that also applies these, in order, in the batch's memory.

        Args:
            operations: From `shardpipes.augment`; or functions of a (C, H, W) tensor, such as
                torchvision's transforms. Those run with the global generators seeded for the
                sample, and may change its dtype and shape.

        >>> import shardpipes as sp
        >>> train = sp.RandomResizedCrop(16).then(sp.augment.RandAugment(), lambda x: x / 255)
        >>> train(np.zeros((30, 40, 3), np.uint8), key=7).dtype
        torch.float32
        """
        from .then import augmented  # It builds on this module.

        return augmented(self, operations)

    def _pixels(self, source: Any) -> Bytes:
        """All the pixels of an image. They may be a view of `source`."""
        pixels, metadata = read_image(source, self.max_pixels)
        return upright(pixels, metadata().orientation) if self.exif_transpose else pixels

    def _resized(self, height: int, width: int, size: Size) -> Shape:
        if not isinstance(size, int):
            return _pair(size)
        shorter = min(height, width)
        shape = size * height // shorter, size * width // shorter
        # A thin strip grows without bound.
        check_size(*shape, self.max_pixels, "the resized image")
        return shape

    def _fits(self, source: Any) -> bool:
        return self.shape is not None and not _is_clip(source)

    def __repr__(self) -> str:
        # Checkpoints hold this text. Leaving defaults out lets later versions add arguments.
        given = [f for f in fields(self) if f.repr and getattr(self, f.name) != f.default]
        arguments = [
            f"{f.name + '=' if f.name != 'size' else ''}{getattr(self, f.name)}"
            for f in sorted(given, key=lambda f: f.kw_only is True)
        ]
        return f"{type(self).__name__}({', '.join(arguments)})"

    def _set(self, **values: Any) -> None:
        for name, value in values.items():
            object.__setattr__(self, name, value)


@dataclass(frozen=True, repr=False)
class FullImage(ImageDecoder):
    """The whole image at its own size, with the pixels that Pillow gives.

    Args:
        exif_transpose: Turn images upright first, as their EXIF orientation says.
        max_pixels: Larger images are a `DataError`.

    >>> import shardpipes as sp
    >>> sp.FullImage()(sp.Jpeg()(np.zeros((30, 40, 3), np.uint8))).shape
    torch.Size([3, 30, 40])
    """

    def decode(self, source: Any, key: int | None = None, out: Bytes | None = None) -> Bytes:
        pixels = self._pixels(source)
        if out is None and file_bytes(source) is not None:
            return np.require(pixels, requirements=["C", "W"])
        out = _output(out, (pixels.shape[0], pixels.shape[1]))
        out[...] = pixels
        return out


class _BoxDecoder(ImageDecoder):
    """Resizes one box of the image, by the quickest route that the source allows."""

    @abstractmethod
    def _box_and_shape(self, height: int, width: int, key: int) -> tuple[Box, Shape]:
        """The box, and the size that it is resized to."""

    def flips(self, key: int) -> bool:
        """Whether the result for `key` is mirrored."""
        return False

    def decode(self, source: Any, key: int | None = None, out: Bytes | None = None) -> Bytes:
        return self.prepare(source, key)(out)

    def prepare(self, source: Any, key: int | None = None) -> Job:
        key = self._key(key)
        whole = functools.partial(self._from_whole, source, key)
        data = file_bytes(source)
        # A file that is cut short must fail even if the box lies above the cut.
        if data is None or data[-2:] != END or not (layout := layout_of(data)):
            return whole
        if self.exif_transpose and layout.has_exif and read_metadata(data).orientation != 1:
            return whole
        try:
            check_size(layout.height, layout.width, self.max_pixels)
            box, shape = self._box_and_shape(layout.height, layout.width, key)
        except DataError:
            return whole
        part, flip = excerpt(data, layout, box, shape), self.flips(key)

        def partly(out: Bytes | None) -> Bytes:
            out = _output(out, shape)
            if not part.resize_into(out):
                return whole(out)
            return resize.mirror(out) if flip else out

        return partly

    def _from_whole(self, source: Any, key: int, out: Bytes | None) -> Bytes:
        pixels = self._pixels(source)
        box, shape = self._box_and_shape(pixels.shape[0], pixels.shape[1], key)
        out = _output(out, shape)
        out[...] = resize.antialiased(box.of(pixels), shape)
        return resize.mirror(out) if self.flips(key) else out


@dataclass(frozen=True, repr=False)
class Resize(_BoxDecoder):
    """The whole image, resized.

    Args:
        size: (height, width); or an int for the shorter side, which keeps the proportions.
        exif_transpose: Turn images upright first, as their EXIF orientation says.
        max_pixels: Larger images are a `DataError`.

    >>> import shardpipes as sp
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

    def _box_and_shape(self, height: int, width: int, key: int) -> tuple[Box, Shape]:
        return Box(0, 0, height, width), self._resized(height, width, self.size)


@dataclass(frozen=True, repr=False)
class RandomResizedCrop(_BoxDecoder):
    """A random box, drawn as torchvision draws it, resized to `size`.

    Args:
        size: (height, width), or an int for a square.
        scale: The least and the greatest share of the image's area in the box.
        ratio: The least and the greatest width of the box over its height.
        flip: Mirror half of the results, left to right.
        exif_transpose: Turn images upright first, as their EXIF orientation says.
        max_pixels: Larger images are a `DataError`.

    >>> import shardpipes as sp
    >>> sp.RandomResizedCrop(16, flip=True)(np.zeros((30, 40, 3), np.uint8), key=7).shape
    torch.Size([3, 16, 16])
    """

    _is_random = True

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
        return self.flip and xxhash.xxh3_64_intdigest(b"flip", int(key)) >> 63 == 1

    def box(self, height: int, width: int, key: int) -> Box:
        """The (top, left, height, width) that `key` picks from an image of this size.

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

    def _box_and_shape(self, height: int, width: int, key: int) -> tuple[Box, Shape]:
        return self.box(height, width, key), self.shape


@dataclass(frozen=True, repr=False)
class CenterCrop(ImageDecoder):
    """The middle of the image, padded with black where the image is too small.

    It takes no short cuts, so that validation scores can be compared with torchvision's.

    Args:
        size: (height, width), or an int for a square.
        resize: Resize first: to (height, width), or the shorter side to an int.
        exif_transpose: Turn images upright first, as their EXIF orientation says.
        max_pixels: Larger images are a `DataError`.

    >>> import shardpipes as sp
    >>> sp.CenterCrop(16, resize=20)(np.zeros((30, 40, 3), np.uint8)).shape
    torch.Size([3, 16, 16])
    """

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

    def decode(self, source: Any, key: int | None = None, out: Bytes | None = None) -> Bytes:
        pixels = self._pixels(source)
        if self.resize is not None:
            shape = self._resized(pixels.shape[0], pixels.shape[1], self.resize)
            pixels = resize.antialiased(pixels, shape)
        out = _output(out, self.shape)
        (rows, to_rows), (columns, to_columns) = map(_centred, pixels.shape, self.shape)
        middle = pixels[rows, columns]
        if middle.shape != out.shape:
            out.fill(0)
        out[to_rows, to_columns] = middle
        return out


def _is_clip(value: Any) -> bool:
    """Whether `value` is several images: a list of them, or a 4-D array."""
    return (isinstance(value, list) or getattr(value, "ndim", 0) == 4) and len(value) > 0


def _centred(have: int, want: int) -> tuple[slice, slice]:
    """What to take along one axis and where to put it, rounded as torchvision rounds."""
    take, put = max(0, round((have - want) / 2)), max(0, (want - have) // 2)
    return slice(take, take + want), slice(put, put + have)


def _output(out: Bytes | None, shape: Shape) -> Bytes:
    if out is None:
        return np.empty((*shape, 3), np.uint8)
    if out.shape != (*shape, 3) or out.dtype != np.uint8 or not out.flags.carray:
        raise UsageError(f"out must be a writable, contiguous uint8 array of shape {(*shape, 3)}")
    return out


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
