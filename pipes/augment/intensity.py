"""Batch operations on the values of volumes. Each volume gets random numbers of its own."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..errors import UsageError
from . import arguments
from .batch import Rng, described, fields_of, generator, image_key, replaced

Field = str | int | Sequence[str | int] | None

_TRUNCATE = 4  # the blur's radius in standard deviations, as in scipy
_TINY = 1e-30
_CPU_RUN = 1 << 18  # voxels that stay in the processor's cache


def volumes_in(batch: Any, field: Field) -> dict[Any, Tensor]:
    """Return the batch's image fields. Each must have a batch axis and at least three more."""
    fields, found = fields_of(batch), {}
    names: Sequence[Any] = field if isinstance(field, list | tuple) and field else [field]
    for name in names:
        key = image_key(fields, name)
        found[key] = values = fields[key]
        if not isinstance(values, Tensor) or values.ndim < 4:
            raise UsageError(
                f"{key!r} must be a batch of volumes, such as (B, C, D, H, W) or (B, D, H, W); not "
                f"{described(values)}. Volumes of different sizes need patch=."
            )
    return found


def float_type(values: Tensor) -> torch.dtype:
    """Choose the dtype to compute in. Half precision would lose sums and small steps."""
    return torch.float64 if values.dtype == torch.float64 else torch.float32


class _Intensity(ABC):
    p: float
    field: Field

    def __call__(self, batch: Any, rng: Rng | None = None) -> Any:
        rng, changed = generator(rng), {}
        for key, values in volumes_in(batch, self.field).items():
            changed[key] = values.to(
                float_type(values), copy=True, memory_format=torch.contiguous_format
            )
            for volume in changed[key]:
                if rng.random() < self.p:
                    self._change(volume, rng)
        return replaced(batch, changed)

    @abstractmethod
    def _change(self, volume: Tensor, rng: Rng) -> None:
        """Change one sample in place."""


@dataclass
class NormalizeVolume(_Intensity):
    """Give each channel of each volume a mean of 0 and a deviation of 1, as floats.

    Args:
        clip: First limit the values to this range, such as a window of Hounsfield units.
        field: The key of the volumes, or a list of keys. By default "image", or else the one field
            that has four axes or more.

    >>> NormalizeVolume()({"image": torch.tensor([10, 30]).view(1, 1, 1, 2)})["image"].flatten()
    tensor([-1.,  1.])
    """

    clip: Sequence[float] | None = None
    _: KW_ONLY
    field: Field = None

    def __post_init__(self) -> None:
        self.p = 1
        self._clip = None if self.clip is None else arguments.interval("clip", self.clip)

    def _change(self, volume: Tensor, rng: Rng) -> None:
        rows = (volume.clamp_(*self._clip) if self._clip else volume).flatten(-3)
        rows.sub_(rows[..., :1].clone())  # so that a constant volume becomes exactly 0
        rows.sub_(rows.mean(-1, keepdim=True))
        rows.div_(rows.square().mean(-1, keepdim=True).sqrt_().clamp_(min=_TINY))


@dataclass
class RandomIntensity(_Intensity):
    """Multiply each volume by a random factor, and add a random shift.

    Args:
        scale: The least and the greatest factor.
        shift: The least and the greatest shift.
        p: The chance for each volume.
        field: As for `NormalizeVolume`.

    >>> RandomIntensity((2, 2), (1, 1))(torch.ones(1, 1, 1, 1)).item()
    3.0
    """

    scale: Sequence[float] = (0.75, 1.25)
    shift: Sequence[float] = (0, 0)
    _: KW_ONLY
    p: float = 1.0
    field: Field = None

    def __post_init__(self) -> None:
        self._scale = arguments.interval("scale", self.scale)
        self._shift = arguments.interval("shift", self.shift)
        arguments.probability(self.p)

    def _change(self, volume: Tensor, rng: Rng) -> None:
        volume.mul_(rng.uniform(*self._scale)).add_(rng.uniform(*self._shift))


@dataclass
class RandomGamma(_Intensity):
    """Raise each volume to a random power, between its own least and greatest value.

    Args:
        gamma: The least and the greatest power.
        p: The chance for each volume.
        field: As for `NormalizeVolume`.

    >>> RandomGamma((2, 2))(torch.tensor([0, 2, 4]).view(1, 1, 1, 3)).flatten()
    tensor([0., 1., 4.])
    """

    gamma: Sequence[float] = (0.7, 1.5)
    _: KW_ONLY
    p: float = 1.0
    field: Field = None

    def __post_init__(self) -> None:
        self._gamma = arguments.interval("gamma", self.gamma, 1e-3)
        arguments.probability(self.p)

    def _change(self, volume: Tensor, rng: Rng) -> None:
        low, high = volume.aminmax()
        span = (high - low).clamp_(min=_TINY)
        volume.sub_(low).div_(span).log_().mul_(
            rng.uniform(*self._gamma)
        ).exp_()  # quicker than pow
        volume.mul_(span).add_(low)


@dataclass
class RandomNoise(_Intensity):
    """Add Gaussian noise. It is drawn on the batch's device, so a CPU and a GPU give other values.

    Args:
        std: The least and the greatest standard deviation, in the units of the values.
        p: The chance for each volume.
        field: As for `NormalizeVolume`.

    >>> round(RandomNoise((2, 2))(torch.zeros(1, 32, 32, 32)).std().item())
    2
    """

    std: Sequence[float] = (0, 0.1)
    _: KW_ONLY
    p: float = 1.0
    field: Field = None

    def __post_init__(self) -> None:
        self._std = arguments.interval("std", self.std, 0)
        arguments.probability(self.p)

    def _change(self, volume: Tensor, rng: Rng) -> None:
        source = torch.Generator("cpu" if volume.is_meta else volume.device)
        source.manual_seed(int(rng.integers(1 << 62)))
        noise = torch.empty_like(volume).normal_(generator=source)
        volume.add_(noise, alpha=rng.uniform(*self._std))


@dataclass
class RandomBlur(_Intensity):
    """Blur each volume with a Gaussian. The edges repeat.

    Args:
        sigma: The least and the greatest standard deviation, in voxels.
        planar: Blur only along the last two axes.
        p: The chance for each volume.
        field: As for `NormalizeVolume`.

    >>> bool(RandomBlur()(torch.eye(8).expand(1, 8, 8, 8)).max() < 1)
    True
    """

    sigma: Sequence[float] = (0.5, 1.0)
    _: KW_ONLY
    planar: bool = False
    p: float = 1.0
    field: Field = None

    def __post_init__(self) -> None:
        self._sigma = arguments.interval("sigma", self.sigma, 0, 100)
        arguments.probability(self.p)

    def _change(self, volume: Tensor, rng: Rng) -> None:
        sigma = rng.uniform(*self._sigma)
        if not (radius := int(_TRUNCATE * sigma + 0.5)):
            return
        weights = np.exp(-((np.arange(-radius, radius + 1) / sigma) ** 2) / 2)
        weights = (weights / weights.sum()).tolist()
        depth = volume.shape[-3]
        step = max(1, _CPU_RUN * depth // volume.numel()) if volume.is_cpu else depth
        source = volume if self.planar else _extended(volume, -3, radius)
        for start in range(0, depth, step):
            out = volume.narrow(-3, start, count := min(step, depth - start))
            if not self.planar:
                _convolve(source.narrow(-3, start, count + 2 * radius), -3, weights, out)
            for axis in (-2, -1):
                _convolve(_extended(out, axis, radius), axis, weights, out)


def _extended(values: Tensor, axis: int, count: int) -> Tensor:
    """Pad an axis at both ends by repeating its first and last entry `count` times."""
    shape = list(values.shape)
    shape[axis] = count
    first, last = (values.narrow(axis, at, 1).expand(shape) for at in (0, -1))
    return torch.cat([first, values, last], axis)


def _convolve(extended: Tensor, axis: int, weights: Sequence[float], out: Tensor) -> None:
    torch.mul(extended.narrow(axis, 0, out.shape[axis]), weights[0], out=out)
    for start, weight in enumerate(weights[1:], 1):
        out.add_(extended.narrow(axis, start, out.shape[axis]), alpha=weight)
