"""The base of all image decoders, `FullImage`, and the decoder that `then` returns."""

from __future__ import annotations

import functools
from abc import abstractmethod
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass, field, fields
from typing import Any, get_args

import numpy as np
from numpy.typing import NDArray

from ..._util import validate
from ..._util.arrays import Bytes
from ...core.collate import collate
from ...core.field import UNKNOWN, FieldSpec
from ...errors import UsageError
from ..decoder import Decoder, Spec, filled, key_for, present
from . import png
from .exif import upright
from .geometry import Box, Geometry, Shape
from .limits import MAX_PIXELS
from .operation import Operation, run
from .read import Mode, Paired, Shared, file_bytes, read_image
from .then import Function, OperationList, as_pixels, checked_pixels

Job = Callable[[Bytes | None], Bytes]

CHANNELS = {"RGB": 3, "L": 1, "RGBA": 4}
_QUICK_SIDE = 48
_UINT8 = np.dtype(np.uint8)


@dataclass(frozen=True, repr=False)
class ImageDecoder(Decoder):
    """Turns an image file, PIL image, array or tensor into pixels.

    Args:
        mode: "RGB", "L", "RGBA", or "keep" for the stored values and their dtype.
        exif_transpose: False leaves photos as stored. True says that targets describe them upright.
        max_pixels: Larger images are a `DataError`.
    """

    releases_gil = channels_last = zero_copy = True
    is_random = False

    _: KW_ONLY
    mode: Mode = "RGB"
    exif_transpose: bool | None = None
    # Not in repr: a resumed job may raise it.
    max_pixels: int = field(default=MAX_PIXELS, repr=False)

    def __post_init__(self) -> None:
        validate.check_choice("mode", self.mode, *get_args(Mode))
        validate.check_choice("exif_transpose", self.exif_transpose, None, False, True)
        validate.check_int("max_pixels", self.max_pixels)

    @property
    def shape(self) -> Shape | None:
        """The height and width of every result, or None if they vary."""
        return None

    @functools.cached_property
    def spec(self) -> FieldSpec:  # type: ignore[override]
        if self.mode == "keep":
            return UNKNOWN
        return FieldSpec(_UINT8, self.shape and (*self.shape, CHANNELS[self.mode]))

    def spec_for(self, source: Any) -> Spec:
        """Return the spec of the result for one value. It is unknown for a list of frames.

        >>> FullImage().spec_for([b"a file", b"another"]).dtype is None
        True
        """
        return UNKNOWN if is_clip(source) else self.spec

    def is_quick(self, source: Any) -> bool:
        """Whether `source` is a tiny PNG, and the result is tiny too.

        >>> FullImage().is_quick(b"not a file")
        False
        """
        data = file_bytes(source)
        if data is None or not (header := png.header_of(data)):
            return False
        return max(header.height, header.width, *(self.base.shape or ())) <= _QUICK_SIDE

    @abstractmethod
    def decode(self, source: Any, key: int | None = None, out: Bytes | None = None) -> Bytes:
        """Decode to (H, W, C) pixels, in `out` if given, which must be contiguous."""

    def __call__(self, source: Any, key: int | None = None) -> Any:
        """Decode to a (C, H, W) tensor, or (T, C, H, W) for the frames of a clip.

        Args:
            source: A file's bytes, a PIL image, a uint8 array or tensor; or a list of frames.
            key: Equal keys give equal results. By default one is drawn from torch's global
                generator, if the decoder is random.

        >>> import shardpipes as sp
        >>> sp.Resize((4, 6))([np.zeros((30, 40, 3), np.uint8)] * 5).shape
        torch.Size([5, 3, 4, 6])
        """
        key = key_for(self, key)
        if is_clip(source) and not len(source):
            shape = 0, *(self.base.shape or (0, 0)), CHANNELS.get(self.mode, 0)
            return present(self, np.empty(shape, np.uint8))
        if is_clip(source):  # one key, so that all its frames are cropped alike
            return collate([self(frame, key) for frame in source])
        return present(self, self.decode(source, key))

    def then(self, *operations: Any) -> ImageDecoder:
        """Return a decoder that also applies `operations`, in order, in the batch's memory.

        Args:
            operations: From `shardpipes.augment`; or functions of a (C, H, W) tensor, such as
                torchvision's transforms. Those run with the global generators seeded for the
                sample, and may change its dtype and shape.

        >>> import shardpipes as sp
        >>> train = sp.RandomResizedCrop(16).then(sp.augment.RandAugment(), lambda x: x / 255)
        >>> train(np.zeros((30, 40, 3), np.uint8), key=7).dtype
        torch.float32
        """
        if not operations:
            return self
        earlier = self.operations if isinstance(self, Augmented) else ()
        options = {f.name: getattr(self, f.name) for f in fields(ImageDecoder)}
        return Augmented(self.base, (*earlier, *operations), **options)

    @property
    def base(self) -> ImageDecoder:
        """This decoder without the operations of `then`."""
        return self.decoder if isinstance(self, Augmented) else self

    def geometry(self, height: int, width: int, key: int) -> Geometry:
        """Return the crop, resize, flip and padding that `key` gives an image of this size.

        >>> FullImage().geometry(30, 40, key=7).box
        Box(top=0, left=0, height=30, width=40)
        """
        return Geometry(Box(0, 0, height, width), (height, width), (height, width))

    def _geometry_of(self, source: Any, size: Shape, key: int) -> Geometry:
        """Return the geometry for `source`. A paired image takes the crop of its partner."""
        source = source.source if type(source) is Shared else source
        if type(source) is Paired and source.reference:
            return self.geometry(*source.reference, key).rescaled(source.reference, size)
        return self.geometry(*size, key)

    def _pixels(self, source: Any, blends: bool = False) -> NDArray[Any]:
        """Decode all the pixels of an image. They may be a view of `source`."""
        pixels, metadata = read_image(source, self.max_pixels, self.mode)
        if blends and self.mode == "keep" and (pixels.dtype == bool or metadata().has_palette):
            raise UsageError(
                f"{self} would blend a palette's indexes or booleans into values that mean "
                'something else. Pass interpolation="nearest".'
            )
        return pixels if self.exif_transpose is False else upright(pixels, metadata().orientation)

    def __repr__(self) -> str:
        # Checkpoints hold this text. Leaving defaults out lets later versions add arguments, and
        # stored texts never have exif_transpose=False.
        given = [f for f in fields(self) if f.repr and getattr(self, f.name) != f.default]
        given = [f for f in given if f.name != "exif_transpose" or self.exif_transpose]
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
        exif_transpose: False leaves photos as stored. True says that targets describe them upright.
        max_pixels: Larger images are a `DataError`.

    >>> import shardpipes as sp
    >>> sp.FullImage()(sp.Jpeg()(np.zeros((30, 40, 3), np.uint8))).shape
    torch.Size([3, 30, 40])
    """

    def decode(self, source: Any, key: int | None = None, out: Bytes | None = None) -> Bytes:
        pixels = self._pixels(source)
        if out is None and file_bytes(source) is not None:
            return pixels if pixels.flags.carray else pixels.copy()
        out = output(out, pixels.shape, pixels.dtype)
        out[...] = pixels
        return out


@dataclass(frozen=True, repr=False)
class Augmented(ImageDecoder):
    """An image decoder followed by operations: the result of `decoder.then(*operations)`."""

    is_random = True

    decoder: ImageDecoder
    operations: tuple[Operation | Function, ...]

    def __post_init__(self) -> None:
        self.operation_list.check(keeps_values=self.mode == "keep")

    @functools.cached_property
    def operation_list(self) -> OperationList:
        return OperationList(self.operations)

    @functools.cached_property
    def functions(self) -> list[Any]:  # type: ignore[override]
        return [step for step in self.operations if not isinstance(step, Operation)]

    @property
    def shape(self) -> Shape | None:
        return None if self.functions else self.decoder.shape

    @property
    def spec(self) -> FieldSpec:  # type: ignore[override]
        # A user's function may return any dtype and shape.
        return UNKNOWN if self.functions else self.decoder.spec

    def geometry(self, height: int, width: int, key: int) -> Geometry:
        return self.decoder.geometry(height, width, key)

    def __call__(self, source: Any, key: int | None = None) -> Any:
        if is_clip(source) or not self.functions:
            return super().__call__(source, key)
        key = key_for(self, key)  # A function's result need not have the three axes of an image.
        return self.operation_list.apply(self.decoder.decode(source, key), key)

    def decode(self, source: Any, key: int | None = None, out: Bytes | None = None) -> Bytes:
        return self.prepare(source, key)(out)

    def prepare(self, source: Any, key: int | None = None) -> Job:
        key, operations = key_for(self, key), self.operation_list
        job = self.decoder.prepare(source, key)
        if (shape := self.shape) is None:
            return lambda out: filled(out, as_pixels(operations.apply(job(None), key)))
        steps = operations.steps(key, *shape)
        return lambda out: run(steps, checked_pixels(job(out)))

    def __repr__(self) -> str:
        return f"{self.decoder!r}.then({self.operation_list})"


def is_clip(value: Any) -> bool:
    """Whether `value` is several images: a list of them, or a 4-D array."""
    return isinstance(value, list) or getattr(value, "ndim", 0) == 4


def output(out: Bytes | None, shape: tuple[int, ...], dtype: np.dtype[Any] = _UINT8) -> Bytes:
    """Return `out` after checking it, or new memory if it is None."""
    if out is None:
        return np.empty(shape, dtype)
    if out.shape != shape or out.dtype != dtype or not out.flags.carray:
        raise UsageError(f"out must be a writable, contiguous {dtype} array of shape {shape}")
    return out
