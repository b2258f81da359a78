"""Policies: operations that are drawn from a list, with a magnitude."""

import functools
from dataclasses import KW_ONLY, dataclass
from typing import NamedTuple

import numpy as np

from .._util import validate
from ..codecs.image.operation import Draws, Operation, Step
from ..errors import UsageError
from . import arguments, color, spatial, timm
from .arguments import Fill, Interpolation

_NAMES = (
    *("Identity", "ShearX", "ShearY", "TranslateX", "TranslateY", "Rotate", "Brightness"),
    *("Color", "Contrast", "Sharpness", "Posterize", "Solarize", "AutoContrast", "Equalize"),
)


class _Limits(NamedTuple):
    """The strength of each operation at the greatest magnitude of a torchvision policy."""

    shear: float
    x: float
    y: float
    degrees: float
    factor: float
    bits: int


@functools.lru_cache(1024)
def _linspace(start: float, end: float, index: int, bins: int) -> float:
    """Compute `torch.linspace(start, end, bins)[index]`, whose rounding decides thresholds."""
    first, last = np.float32(start), np.float32(end)
    step = float((last - first) / np.float32(bins - 1))
    origin, steps = (first, index) if index < bins // 2 else (last, index + 1 - bins)
    return float(np.float32(float(origin) + step * steps))


def _torchvision_steps(
    policy: "RandAugment | TrivialAugmentWide",
    draws: Draws,
    magnitude: int,
    limits: _Limits,
    center: tuple[float, float],
) -> list[Step]:
    name, sign, bins = draws.choice(_NAMES), draws.choice((1, -1)), policy.num_magnitude_bins

    def signed(limit: float) -> float:
        return sign * _linspace(0, limit, magnitude, bins)

    match name:
        case "Identity":
            return []
        case "ShearX":
            matrix: spatial.Matrix = 1, signed(limits.shear), 0, 0, 1, 0
        case "ShearY":
            matrix = 1, 0, 0, signed(limits.shear), 1, 0
        case "TranslateX":
            matrix = 1, 0, -int(signed(limits.x)), 0, 1, 0
        case "TranslateY":
            matrix = 1, 0, 0, 0, 1, -int(signed(limits.y))
        case "Rotate":
            matrix = spatial.affine(center, -signed(limits.degrees))
        case "Posterize":
            return [color.posterize(round(8 - magnitude / ((bins - 1) / limits.bits)))]
        case "Solarize":
            return [color.solarize(255 * _linspace(1, 0, magnitude, bins))]
        case "AutoContrast":
            return [color.autocontrast]
        case "Equalize":
            return [color.equalize]
        case _:
            return [color.ENHANCERS[name](1 + signed(limits.factor))]
    return [spatial.Warp(matrix, policy.interpolation or "nearest", policy.fill or 0)]


def _check(policy: "RandAugment | TrivialAugmentWide") -> None:
    bins = validate.check_int("num_magnitude_bins", policy.num_magnitude_bins, 2)
    policy._set(num_magnitude_bins=bins, p=arguments.probability(policy.p))
    if policy.fill is not None:
        policy._set(fill=arguments.fill("fill", policy.fill))
    if policy.interpolation is not None:
        policy._set(interpolation=arguments.interpolation(policy.interpolation))


@dataclass(frozen=True, repr=False)
class RandAugment(Operation):
    """A few operations, drawn from a list, all at one magnitude: torchvision's policy, or timm's.

    Args:
        num_ops: How many operations an image gets. Or a policy string of timm's, such as
            "rand-m9-mstd0.5-inc1", which also holds the magnitude.
        magnitude: From 0 to `num_magnitude_bins - 1`.
        num_magnitude_bins: How many magnitudes there are.
        interpolation: "nearest", "bilinear" or "bicubic", or torchvision's constant for one. By
            default "nearest"; for timm's policies, "bilinear" or "bicubic" at random.
        fill: The value of uncovered pixels, or one for each channel. By default black; for
            timm's policies, ImageNet's mean colour (124, 116, 104).
        p: The chance that the policy is applied to an image.

    >>> import numpy as np, shardpipes as sp
    >>> train = sp.RandomResizedCrop(16).then(RandAugment("rand-m9-mstd0.5-inc1"))
    >>> train(np.zeros((30, 40, 3), np.uint8), key=7).shape
    torch.Size([3, 16, 16])
    """

    _is_geometric = True

    num_ops: int | str = 2
    magnitude: int = 9
    num_magnitude_bins: int = 31
    interpolation: Interpolation | None = None
    fill: Fill | None = None
    _: KW_ONLY
    p: float = 1.0

    def __post_init__(self) -> None:
        _check(self)
        if isinstance(self.num_ops, str):
            timm.parse(self.num_ops)
            if (self.magnitude, self.num_magnitude_bins) != (9, 31):
                raise UsageError("a policy string holds its own magnitude, as in 'rand-m7'")
            return
        self._set(
            num_ops=validate.check_int("num_ops", self.num_ops, 0),
            magnitude=validate.check_int("magnitude", self.magnitude, 0),
            interpolation=None if self.interpolation == "nearest" else self.interpolation,
        )
        arguments.number("magnitude", self.magnitude, 0, self.num_magnitude_bins - 1)

    def _steps(self, draws: Draws, height: int, width: int) -> list[Step]:
        if isinstance(self.num_ops, str):
            policy = timm.parse(self.num_ops)
            return policy.steps(draws, height, width, self.interpolation, self.fill)
        limits = _Limits(0.3, 150 / 331 * width, 150 / 331 * height, 30, 0.9, 4)
        steps = []
        for _ in range(self.num_ops):
            steps += _torchvision_steps(
                self, draws, self.magnitude, limits, (width / 2, height / 2)
            )
        return steps


@dataclass(frozen=True, repr=False)
class TrivialAugmentWide(Operation):
    """One operation, drawn from a list, at a random magnitude.

    Args:
        num_magnitude_bins: How many magnitudes there are.
        interpolation: "nearest", "bilinear" or "bicubic", or torchvision's constant for one.
        fill: The value of uncovered pixels, or one for each channel. By default black.
        p: The chance that the policy is applied to an image.

    >>> import shardpipes as sp
    >>> sp.RandomResizedCrop(176).then(TrivialAugmentWide(interpolation="bilinear"))
    RandomResizedCrop(176).then(TrivialAugmentWide(interpolation='bilinear'))
    """

    _is_geometric = True

    num_magnitude_bins: int = 31
    interpolation: Interpolation = "nearest"
    fill: Fill | None = None
    _: KW_ONLY
    p: float = 1.0

    def __post_init__(self) -> None:
        _check(self)

    def _steps(self, draws: Draws, height: int, width: int) -> list[Step]:
        magnitude, limits = (
            draws.below(self.num_magnitude_bins),
            _Limits(0.99, 32, 32, 135, 0.99, 6),
        )
        return _torchvision_steps(self, draws, magnitude, limits, (width / 2, height / 2))
