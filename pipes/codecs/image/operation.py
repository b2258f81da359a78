"""The base of image operations, which turn random numbers into steps that change pixels."""

import itertools
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, TypeVar

import numpy as np
from xxhash import xxh3_64_intdigest

from ..._util.arrays import Bytes
from ..._util.wording import typed_repr
from .resize import _opencv

T = TypeVar("T")

Step = Bytes | Callable[[Bytes], Bytes | None]
"""A table of the 256 new values, as (256,) or as (256, C); or a function of (H, W, C) pixels.

The function changes them in place, or returns a table. Consecutive tables are applied as one.
"""


class Draws:
    """Random numbers from a key and a label. Checkpoints rely on them, so they never change."""

    __slots__ = ("_label", "_state")

    def __init__(self, key: int, label: bytes) -> None:
        self._state, self._label = key, label

    def key(self) -> int:
        self._state = xxh3_64_intdigest(self._label, self._state)
        return self._state

    def uniform(self, low: float = 0.0, high: float = 1.0) -> float:
        return low + (high - low) * (self.key() >> 11) / 2**53

    def normal(self) -> float:
        radius = math.sqrt(-2 * math.log(1 - self.uniform()))
        return radius * math.cos(self.uniform(0, math.tau))

    def chance(self, p: float) -> bool:
        return self.key() < p * 2**64

    def below(self, count: int) -> int:
        return self.key() * count >> 64

    def choice(self, options: Sequence[T]) -> T:
        return options[self.key() * len(options) >> 64]


class Operation(ABC):
    """The base of the frozen dataclasses in `shardpipes.augment` that change one image."""

    p: float
    _is_geometric: ClassVar[bool] = False
    """Whether it may move pixels, so that masks and boxes would have to follow."""

    @property
    def _keeps_values(self) -> bool:
        """Whether the operation creates no new values except its fill, and so suits a mask."""
        return False

    @abstractmethod
    def _steps(self, draws: Draws, height: int, width: int) -> Sequence[Step]:
        """Draw the steps for one image of this size."""

    def _set(self, **values: Any) -> None:
        vars(self).update(values)

    __repr__ = typed_repr


class Spatial(ABC):
    """A step that treats all channels alike. Other steps change colours, and never see alpha."""

    @abstractmethod
    def __call__(self, pixels: Bytes) -> None: ...


def run(steps: Sequence[Step], pixels: Bytes) -> Bytes:
    """Apply steps, in place, to contiguous (H, W, C) pixels."""
    if pixels.shape[2] != 4:
        return _run(steps, pixels)
    for spatial, group in itertools.groupby(steps, lambda step: isinstance(step, Spatial)):
        if spatial:
            _run(list(group), pixels)
        else:
            pixels[..., :3] = _run(list(group), pixels[..., :3].copy())
    return pixels


def _run(steps: Sequence[Step], pixels: Bytes) -> Bytes:
    table = None
    for step in steps:
        if callable(step):
            _look_up(table, pixels)
            table = step(pixels)
        else:
            table = step if table is None else step.take(table)
    _look_up(table, pixels)
    return pixels


def _look_up(table: Bytes | None, pixels: Bytes) -> None:
    if table is not None:
        table = np.ascontiguousarray(table).reshape(1, 256, -1)
        for rows in bands(pixels):
            _opencv().LUT(pixels[rows], table, pixels[rows])


WARP_VALUES = 1 << 16
"""The largest result that OpenCV's `warpAffine` computes on the calling thread."""


def bands(pixels: Bytes, values: int = 3 << 16) -> list[slice]:
    """Split the rows into slices of at most `values` values each.

    OpenCV hands larger inputs to a thread pool, which only a process-wide setting turns off. The
    default suits its tables, sums, histograms and colour conversions.
    """
    height = len(pixels)
    if pixels.size <= values:
        return [slice(0, height)]
    rows = max(1, values * height // pixels.size)
    return [slice(top, min(top + rows, height)) for top in range(0, height, rows)]
