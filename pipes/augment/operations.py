"""Single operations, with the arguments and the distributions of torchvision's."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, Literal

from .._util import validate
from ..codecs.image.geometry import Box
from ..codecs.image.operation import Draws, Operation, Step
from ..errors import UsageError
from . import arguments, color, spatial
from .arguments import Fill, Interpolation

_JITTERS = (color.brightness, color.contrast, color.saturation, color.hue)
_ORDERS = list(itertools.permutations(range(4)))
_ERASE_ATTEMPTS = 10


@dataclass(frozen=True, repr=False)
class ColorJitter(Operation):
    """Change brightness, contrast, saturation and hue by random amounts, in a random order.

    Args:
        brightness: The (least, greatest) factor, or a number `x` for (1 - x, 1 + x).
        contrast: The factor for contrast, in the same form as `brightness`.
        saturation: The factor for saturation, in the same form as `brightness`.
        hue: The (least, greatest) share of a full turn, from -0.5 to 0.5; or `x` for (-x, x).
        p: The chance that an image is changed.

    >>> import shardpipes as sp
    >>> sp.Resize((8, 8)).then(ColorJitter(0.5, hue=0.1, p=0.8))
    Resize((8, 8)).then(ColorJitter(brightness=(0.5, 1.5), hue=(-0.1, 0.1), p=0.8))
    """

    brightness: float | Sequence[float] | None = None
    contrast: float | Sequence[float] | None = None
    saturation: float | Sequence[float] | None = None
    hue: float | Sequence[float] | None = None
    _: KW_ONLY
    p: float = 1.0

    def __post_init__(self) -> None:
        self._set(p=arguments.probability(self.p))
        for name in ("brightness", "contrast", "saturation", "hue"):
            if (value := getattr(self, name)) is not None:
                center, *bounds = (0.0, -0.5, 0.5) if name == "hue" else (1.0, 0.0, 1e6)
                value = arguments.around(name, value, center, *bounds)
                self._set(**{name: None if value == (center, center) else value})

    def _steps(self, draws: Draws, height: int, width: int) -> list[Step]:
        ranges: Any = self.brightness, self.contrast, self.saturation, self.hue
        return [_JITTERS[i](draws.uniform(*ranges[i])) for i in draws.choice(_ORDERS) if ranges[i]]


@dataclass(frozen=True, repr=False)
class RandomGrayscale(Operation):
    """Turn the image gray. It keeps its number of channels.

    Args:
        p: The chance that an image is changed.

    >>> import numpy as np, shardpipes as sp
    >>> red = np.array([[[255, 0, 0]]], np.uint8)
    >>> sp.FullImage().then(RandomGrayscale(p=1))(red).flatten().tolist()
    [76, 76, 76]
    """

    p: float = 0.1

    def __post_init__(self) -> None:
        self._set(p=arguments.probability(self.p))

    def _steps(self, draws: Draws, height: int, width: int) -> list[Step]:
        return [color.grayscale]


@dataclass(frozen=True, repr=False)
class GaussianBlur(Operation):
    """Blur with a Gaussian kernel of a random width.

    Args:
        kernel_size: An odd number, or (width, height).
        sigma: The (least, greatest) standard deviation in pixels, or one number.
        p: The chance that an image is changed.

    >>> import shardpipes as sp
    >>> sp.Resize((8, 8)).then(GaussianBlur(23, p=0.5))
    Resize((8, 8)).then(GaussianBlur(kernel_size=(23, 23), p=0.5))
    """

    kernel_size: int | Sequence[int]
    sigma: float | Sequence[float] = (0.1, 2.0)
    _: KW_ONLY
    p: float = 1.0

    def __post_init__(self) -> None:
        size = tuple(validate.check_int("kernel_size", n) for n in _twice(self.kernel_size))
        if len(size) != 2 or not all(n % 2 for n in size):
            raise UsageError(f"kernel_size must be one or two odd numbers, not {self.kernel_size}")
        sigma = arguments.interval("sigma", _twice(self.sigma), 1e-6, 1e6)
        self._set(kernel_size=size, sigma=sigma, p=arguments.probability(self.p))

    def _steps(self: Any, draws: Draws, height: int, width: int) -> list[Step]:
        return [spatial.Blur(draws.uniform(*self.sigma), self.kernel_size)]


@dataclass(frozen=True, repr=False)
class RandomSolarize(Operation):
    """Invert the values that reach a threshold.

    Args:
        threshold: On the scale of 0 to 255.
        p: The chance that an image is changed.

    >>> import numpy as np, shardpipes as sp
    >>> pixel = np.array([[[127, 128, 255]]], np.uint8)
    >>> sp.FullImage().then(RandomSolarize(128, p=1))(pixel).flatten().tolist()
    [127, 127, 0]
    """

    threshold: float
    p: float = 0.5

    def __post_init__(self) -> None:
        threshold = arguments.number("threshold", self.threshold, 0, 256)
        if 0 < threshold < 1:
            raise UsageError(f"threshold is on the scale of 0 to 255: multiply {threshold} by 255")
        self._set(threshold=threshold, p=arguments.probability(self.p))

    def _steps(self, draws: Draws, height: int, width: int) -> list[Step]:
        return [color.solarize(self.threshold)]


@dataclass(frozen=True, repr=False)
class RandomAffine(Operation):
    """Turn, move, scale and shear the image. It keeps its size.

    Args:
        degrees: The (least, greatest) clockwise angle, or a number `x` for (-x, x).
        translate: The greatest (horizontal, vertical) move, as shares of the width and height.
        scale: The (least, greatest) factor.
        shear: Angles along x, given as `degrees` is; or four, the last two along y.
        interpolation: "nearest", "bilinear" or "bicubic", or torchvision's constant for one.
        fill: The value of uncovered pixels, or one for each channel.
        center: The (x, y) that stays in place, in pixels. By default the middle.
        p: The chance that an image is changed.

    >>> import numpy as np, shardpipes as sp
    >>> square = np.array([[1, 2], [3, 4]], np.uint8)
    >>> sp.FullImage().then(RandomAffine((90, 90)))(square)[0].tolist()
    [[3, 1], [4, 2]]
    """

    _is_geometric = True

    degrees: float | Sequence[float]
    translate: Sequence[float] | None = None
    scale: Sequence[float] | None = None
    shear: float | Sequence[float] | None = None
    interpolation: Interpolation = "nearest"
    fill: Fill = 0
    center: Sequence[float] | None = None
    _: KW_ONLY
    p: float = 1.0

    def __post_init__(self) -> None:
        self._set(
            degrees=arguments.around("degrees", self.degrees, 0.0),
            interpolation=arguments.interpolation(self.interpolation),
            fill=arguments.fill("fill", 0 if self.fill is None else self.fill),
            p=arguments.probability(self.p),
        )
        if self.translate is not None:
            self._set(translate=arguments.pair("translate", self.translate, 0, 1))
        if self.scale is not None:
            self._set(scale=arguments.interval("scale", self.scale, 1e-3, 1e3))
        if self.center is not None:
            self._set(center=arguments.pair("center", self.center))
        if (shear := self.shear) is not None:
            four = isinstance(shear, Sequence) and len(shear) == 4
            axes = (shear[:2], shear[2:]) if four else (shear,)  # type: ignore[index]
            self._set(shear=sum((arguments.around("shear", a, 0.0, -89, 89) for a in axes), ()))

    @property
    def _keeps_values(self) -> bool:
        return self.interpolation == "nearest"

    def _steps(self: Any, draws: Draws, height: int, width: int) -> list[Step]:
        x, y = self.translate or (0, 0)
        shear = (*(self.shear or ()), 0, 0, 0, 0)
        matrix = spatial.affine(
            self.center or (width / 2, height / 2),
            draws.uniform(*self.degrees),
            (round(draws.uniform(-x, x) * width), round(draws.uniform(-y, y) * height)),
            draws.uniform(*self.scale or (1, 1)),
            (draws.uniform(*shear[:2]), draws.uniform(*shear[2:4])),
        )
        return [spatial.Warp(matrix, self.interpolation, self.fill)]


@dataclass(frozen=True, repr=False)
class RandomErasing(Operation):
    """Cover a random box with one colour, or with noise.

    Args:
        p: The chance that an image is changed.
        scale: The least and the greatest share of the image's area in the box.
        ratio: The least and the greatest height of the box over its width.
        value: From 0 to 255, or one for each channel. "random" is noise that is standard normal
            once it is normalized with `mean` and `std`, but clipped: timm's "pixel" mode.
        inplace: Has no effect. The source of an image is never changed.
        mean: For "random": one number from 0 to 1, or one for each colour. By default ImageNet's.
        std: The standard deviation, in the same form as `mean`.

    >>> import numpy as np, shardpipes as sp
    >>> erase = sp.FullImage().then(RandomErasing(1, (0.25, 0.25), (1, 1), value=9))
    >>> int((erase(np.zeros((8, 8), np.uint8))[0] == 9).sum())
    16
    """

    p: float = 0.5
    scale: Sequence[float] = (0.02, 0.33)
    ratio: Sequence[float] = (0.3, 3.3)
    value: Fill | Literal["random"] = 0
    inplace: bool = field(default=False, repr=False)
    _: KW_ONLY
    mean: float | Sequence[float] = (0.485, 0.456, 0.406)
    std: float | Sequence[float] = (0.229, 0.224, 0.225)

    def __post_init__(self) -> None:
        self._set(
            p=arguments.probability(self.p),
            scale=arguments.interval("scale", self.scale, 0, 1),
            ratio=arguments.interval("ratio", self.ratio, 1e-6, 1e6),
            mean=arguments.channels("mean", self.mean, 1, (1, 3)),
            std=arguments.channels("std", self.std, 1, (1, 3)),
        )
        if isinstance(self.value, str):
            validate.check_choice("value, if it is text,", self.value, "random")
        else:
            self._set(value=arguments.fill("value", self.value))

    def _steps(self: Any, draws: Draws, height: int, width: int) -> list[Step]:
        flat, tall = self.ratio
        for _ in range(_ERASE_ATTEMPTS):
            area = height * width * draws.uniform(*self.scale)
            ratio = flat * (tall / flat) ** draws.uniform()
            h, w = round(math.sqrt(area * ratio)), round(math.sqrt(area / ratio))
            if h < height and w < width:
                box = Box(draws.below(height - h + 1), draws.below(width - w + 1), h, w)
                if self.value == "random":
                    return [spatial.Noise(box, draws.key(), self.mean, self.std)]
                return [spatial.Erase(box, self.value)]
        return []


def _twice(value: Any) -> Sequence[Any]:
    """Repeat a single value, bare or in a sequence, to make a pair."""
    values = value if isinstance(value, Sequence) else [value]
    return [*values, *values] if len(values) == 1 else values
