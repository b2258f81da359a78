"""What all image decoders share: decode, crop, resize and flip in one step."""

import functools
from abc import abstractmethod
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass, field, fields
from typing import Any, ClassVar, get_args

import numpy as np
from numpy.typing import NDArray

from ..._util import validate
from ..._util.arrays import Bytes
from ...core.collate import collate
from ...core.field import UNKNOWN, FieldSpec
from ...errors import DataError, UsageError
from ..decoder import Decoder
from . import resize
from .exif import upright
from .geometry import Box, Geometry, Shape
from .jpeg.crop import excerpt
from .jpeg.layout import END, Layout, layout_of
from .jpeg.metadata import read_metadata
from .limits import MAX_PIXELS, check_size
from .read import Mode, file_bytes, is_stored_decoded, read_image
from .resize import Interpolation

Job = Callable[[Bytes | None], Bytes]

_CHANNELS = {"RGB": 3, "L": 1, "RGBA": 4}
_UINT8 = np.dtype(np.uint8)
_UNSOFTENED_SHRINK = 1.15  # Up to here, a resize without antialiasing loses little.


@dataclass(frozen=True, repr=False)
class ImageDecoder(Decoder):
    """Turns an image file, PIL image, array or tensor into pixels.

    Args:
        mode: "RGB", "L", "RGBA", or "keep" for the stored values and their dtype.
        exif_transpose: Turn images upright first, as their EXIF orientation says.
        max_pixels: Larger images are a `DataError`.
    """

    releases_gil = channels_last = zero_copy = True
    _is_random = False

    _: KW_ONLY
    mode: Mode = "RGB"
    exif_transpose: bool = False
    max_pixels: int = field(default=MAX_PIXELS, repr=False)  # A resumed job may raise it.

    def __post_init__(self) -> None:
        validate.check_choice("mode", self.mode, *get_args(Mode))
        validate.check_choice("exif_transpose", self.exif_transpose, False, True)
        validate.check_int("max_pixels", self.max_pixels)

    @property
    def shape(self) -> Shape | None:
        """The height and width of every result, or None if they vary."""
        return None

    @property
    def spec(self) -> FieldSpec:  # type: ignore[override]
        if self.mode == "keep":
            return UNKNOWN
        return FieldSpec(_UINT8, self.shape and (*self.shape, _CHANNELS[self.mode]))

    @abstractmethod
    def decode(self, source: Any, key: int | None = None, out: Bytes | None = None) -> Bytes:
        """The (H, W, C) result, in `out` if given, which must be contiguous."""

    def __call__(self, source: Any, key: int | None = None) -> Any:
        """The result as a (C, H, W) tensor, or (T, C, H, W) for the frames of a clip.

        Args:
            source: A file's bytes, a PIL image, a uint8 array or tensor; or a list of frames.
            key: Equal keys give equal results. By default one is drawn from torch's global
                generator, if the decoder is random.

        >>> import shardpipes as sp
        >>> sp.Resize((4, 6))([np.zeros((30, 40, 3), np.uint8)] * 5).shape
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

    @property
    def _base(self) -> "ImageDecoder":
        """This decoder without the operations of `then`."""
        return self

    def _geometry(self, height: int, width: int, key: int) -> Geometry:
        """Where the pixels of an upright image of this size go."""
        return Geometry(Box(0, 0, height, width), (height, width), (height, width))

    def _layout(self, data: memoryview) -> Layout | None:
        """The layout of a file of which this decoder can decode its box alone."""
        return None

    def _pixels(self, source: Any, blends: bool = False) -> NDArray[Any]:
        """All the pixels of an image. They may be a view of `source`."""
        pixels, metadata = read_image(source, self.max_pixels, self.mode)
        if blends and self.mode == "keep" and (pixels.dtype == bool or metadata().has_palette):
            raise UsageError(
                f"{self} would blend a palette's indexes or booleans into values that mean "
                'something else. Pass interpolation="nearest".'
            )
        return upright(pixels, metadata().orientation) if self.exif_transpose else pixels

    def _fits(self, source: Any) -> bool:
        return self.mode != "keep" and self.shape is not None and not _is_clip(source)

    def __repr__(self) -> str:
        # Checkpoints hold this text. Leaving defaults out lets later versions add arguments.
        given = [f for f in fields(self) if f.repr and getattr(self, f.name) != f.default]
        values = {
            f.name: getattr(self, f.name) for f in sorted(given, key=lambda f: f.kw_only is True)
        }
        arguments = [
            f"{name}=" * (name != "size") + (repr if isinstance(value, str) else str)(value)
            for name, value in values.items()
        ]
        return f"{type(self).__name__}({', '.join(arguments)})"

    def _set(self, **values: Any) -> None:
        for name, value in values.items():
            object.__setattr__(self, name, value)


@dataclass(frozen=True, repr=False)
class FullImage(ImageDecoder):
    """The whole image at its own size, with the pixels that Pillow gives.

    Args:
        mode: "RGB", "L", "RGBA", or "keep" for the stored values and their dtype.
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
        out = _output(out, pixels.shape, pixels.dtype)
        out[...] = pixels
        return out


@dataclass(frozen=True, repr=False, kw_only=True)
class ResizingDecoder(ImageDecoder):
    """Carries out a `_geometry`, by the quickest route that the source allows."""

    _is_exact: ClassVar[bool] = False

    interpolation: Interpolation = "bilinear"

    def __post_init__(self) -> None:
        super().__post_init__()
        validate.check_choice("interpolation", self.interpolation, *get_args(Interpolation))

    @property
    def _fill(self) -> float:
        """The value of the padding."""
        return 0

    def flips(self, key: int) -> bool:
        """Whether the result for `key` is mirrored.

        >>> import shardpipes as sp
        >>> sp.Resize(224).flips(key=7)
        False
        """
        return False

    def decode(self, source: Any, key: int | None = None, out: Bytes | None = None) -> Bytes:
        return self.prepare(source, key)(out)

    def prepare(self, source: Any, key: int | None = None) -> Job:
        key = self._key(key)
        whole = functools.partial(self._from_whole, source, key)
        data = file_bytes(source)
        if data is None or not (layout := self._layout(data)):
            return whole
        try:
            check_size(layout.height, layout.width, self.max_pixels)
            geometry = self._geometry(layout.height, layout.width, key)
        except DataError:
            return whole
        part = excerpt(data, layout, geometry.box, geometry.shape, self.interpolation)

        def partly(out: Bytes | None) -> Bytes:
            out = _output(out, (*geometry.canvas, _CHANNELS[self.mode]))
            visible = geometry.pad(out, self._fill)
            if not part.resize_into(visible):
                return whole(out)
            if geometry.flip:
                resize.mirror(visible)
            return out

        return partly

    def _layout(self, data: memoryview) -> Layout | None:
        if self._is_exact or self.mode == "keep" or self.interpolation == "nearest":
            return None
        # A file that is cut short must fail even if the box lies above the cut.
        if data[-2:] != END or not (layout := layout_of(data)):
            return None
        is_turned = self.exif_transpose and layout.has_exif and read_metadata(data).orientation != 1
        return None if is_turned else layout

    def _from_whole(self, source: Any, key: int, out: Bytes | None) -> Bytes:
        pixels = self._pixels(source, blends=self.interpolation != "nearest")
        size = pixels.shape[0], pixels.shape[1]
        geometry = self._geometry(*size, key)
        out = _output(out, (*geometry.canvas, pixels.shape[2]), pixels.dtype)
        visible = geometry.pad(out, self._fill)
        if self.interpolation == "nearest":
            visible[...] = resize.pick(pixels, *geometry.nearest(size, size))
            return out
        box = geometry.box.of(pixels)
        if self._suits_linear(geometry) and is_stored_decoded(source):
            resize.quick(box, visible)
        else:
            visible[...] = geometry.trim(
                resize.antialiased(box, geometry.shape, self.interpolation)
            )
        if geometry.flip:
            resize.mirror(visible)
        return out

    def _suits_linear(self, geometry: Geometry) -> bool:
        (height, width), box = geometry.shape, geometry.box
        return (
            not self._is_exact
            and self.mode != "keep"
            and self.interpolation == "bilinear"
            and height * width < resize.LINEAR_PIXELS
            and max(box.height / height, box.width / width) <= _UNSOFTENED_SHRINK
        )


def _is_clip(value: Any) -> bool:
    """Whether `value` is several images: a list of them, or a 4-D array."""
    return (isinstance(value, list) or getattr(value, "ndim", 0) == 4) and len(value) > 0


def _output(out: Bytes | None, shape: tuple[int, ...], dtype: np.dtype[Any] = _UINT8) -> Bytes:
    if out is None:
        return np.empty(shape, dtype)
    if out.shape != shape or out.dtype != dtype or not out.flags.carray:
        raise UsageError(f"out must be a writable, contiguous {dtype} array of shape {shape}")
    return out
