"""Batch operations that move the voxels of volumes, and those of their labels with them."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from .._util import validate
from ..errors import UsageError
from . import arguments
from .batch import Rng, fields_of, generator, replaced
from .intensity import Field, float_type, volumes_in
from .resample import movable, resample

_AXES = 3


def _axes(name: str, axes: Any, count: int | None = None) -> tuple[int, ...]:
    given = axes if isinstance(axes, Sequence) else [axes]
    found = tuple(validate.check_int(name, axis, -_AXES, _AXES - 1) % _AXES for axis in given)
    if len(set(found)) != len(found) or count not in (None, len(found)):
        raise UsageError(f"{name} must be {count or 'some'} different axes of 0, 1, 2; not {axes}")
    return found


def _aligned(batch: Any, field: Field) -> tuple[dict[Any, Tensor], dict[Any, Tensor]]:
    """Return the images, and the other fields with the same batch size and last three axes."""
    images = volumes_in(batch, field)
    shape = next(iter(images.values())).shape
    others = {}
    for key, value in fields_of(batch).items():
        is_flat_mask = getattr(value, "ndim", 0) == _AXES and value.shape[1:] == shape[-2:]
        if isinstance(value, Tensor) and (value.ndim > _AXES or is_flat_mask):
            if is_flat_mask or (len(value), value.shape[-_AXES:]) != (shape[0], shape[-_AXES:]):
                raise UsageError(
                    f"{key!r} has the shape {tuple(value.shape)} and the images {tuple(shape)}, so "
                    "they cannot be moved alike. Give them one size, or take it out of the batch."
                )
            if key not in images:
                others[key] = value
        elif isinstance(value, Mapping | list) and _holds_volumes(value):
            raise UsageError(
                f"{key!r} holds volumes that are not one tensor, so it cannot be moved"
            )
    return images, others


def _holds_volumes(values: Any) -> bool:
    return any(getattr(each, "ndim", 0) >= _AXES for each in fields_of(values).values())


def _rearranged(batch: Any, field: Field, changes: Sequence[Any], change: Any) -> Any:
    images, others = _aligned(batch, field)
    moved = {}
    for key, values in (images | others).items():
        each = [change(*pair) for pair in zip(movable(values), changes, strict=True)]
        moved[key] = torch.stack(each).view(values.dtype)
    return replaced(batch, moved)


def _batch_size(batch: Any, field: Field) -> int:
    return len(next(iter(volumes_in(batch, field).values())))


@dataclass
class RandomFlip:
    """Mirror each volume, and its labels, along some of the last three axes. The dtype is kept.

    Args:
        axes: Of the three, those that may be mirrored.
        p: The chance for each axis.
        field: The key of the volumes. All other fields of their size are moved with them.

    >>> RandomFlip([2], p=1)({"image": torch.arange(3).view(1, 1, 1, 3)})["image"].flatten()
    tensor([2, 1, 0])
    """

    axes: Sequence[int] = (0, 1, 2)
    p: float = 0.5
    _: KW_ONLY
    field: Field = None

    def __post_init__(self) -> None:
        self.axes, self.p = _axes("axes", self.axes), arguments.probability(self.p)

    def __call__(self, batch: Any, rng: Rng | None = None) -> Any:
        chosen = generator(rng).random((_batch_size(batch, self.field), len(self.axes))) < self.p
        axes = [(np.array(self.axes, int)[row] - _AXES).tolist() for row in chosen]
        return _rearranged(batch, self.field, axes, torch.flip)


@dataclass
class RandomRotate90:
    """Turn each volume, and its labels, by 0 to 3 quarter turns. The dtype is kept.

    Args:
        axes: Of the last three, the two that span the plane. They must be equally long.
        p: The chance that a number of turns is drawn.
        field: As for `RandomFlip`.

    >>> RandomRotate90()({"image": torch.zeros(2, 4, 8, 8)})["image"].shape
    torch.Size([2, 4, 8, 8])
    """

    axes: Sequence[int] = (1, 2)
    p: float = 1.0
    _: KW_ONLY
    field: Field = None

    def __post_init__(self) -> None:
        self.axes, self.p = _axes("axes", self.axes, 2), arguments.probability(self.p)

    def __call__(self, batch: Any, rng: Rng | None = None) -> Any:
        rng, images = generator(rng), next(iter(volumes_in(batch, self.field).values()))
        plane = [axis - _AXES for axis in self.axes]
        if images.shape[plane[0]] != images.shape[plane[1]]:
            raise UsageError(
                f"a quarter turn would change the shape {tuple(images.shape[-_AXES:])}; choose "
                f"two axes of one size in place of axes={self.axes}"
            )
        turns = rng.integers(4, size=len(images)) * (rng.random(len(images)) < self.p)
        return _rearranged(batch, self.field, turns.tolist(), lambda v, k: v.rot90(k, plane))


@dataclass(kw_only=True)
class RandomWarp:
    """Rotate, scale, shift, deform, mirror and turn each volume, all in one resampling.

    Images are interpolated linearly, and become floats. All other fields of their size are labels:
    they take the nearest value, and keep their dtype.

    Args:
        degrees: The largest rotation about each of the last three axes: one number, or three.
        scale: The least and the greatest zoom.
        translate: The largest shift in voxels: one number, or three.
        elastic: The standard deviation, in voxels, of the control points of a smooth deformation.
        elastic_spacing: The distance between those points, in voxels.
        flips: Axes that are each mirrored half of the time.
        turns: Two axes in whose plane 0 to 3 quarter turns are made.
        planar: Rotate, scale, shift and deform only within the planes of the last two axes.
        spacing: The size of a voxel along each axis, so that rotations keep true shapes.
        size: Keep only the middle, of this size. Read larger patches, and no edge shows.
        fill: The value outside images, where labels become 0. By default the edges repeat.
        p: The chance that a volume is rotated, scaled, shifted and deformed.
        field: The key of the images, or a list of keys.

    >>> batch = {"image": torch.rand(2, 1, 12, 12, 12), "label": torch.ones(2, 12, 12, 12).byte()}
    >>> batch = RandomWarp(degrees=30, scale=(0.8, 1.2), elastic=2, size=(8, 8, 8))(batch)
    >>> batch["label"].shape, batch["label"].dtype
    (torch.Size([2, 8, 8, 8]), torch.uint8)
    """

    degrees: float | Sequence[float] = 0
    scale: Sequence[float] = (1, 1)
    translate: float | Sequence[float] = 0
    elastic: float = 0
    elastic_spacing: float = 32
    flips: Sequence[int] = ()
    turns: Sequence[int] = ()
    planar: bool = False
    spacing: Sequence[float] = (1, 1, 1)
    size: Sequence[int] | None = None
    fill: float | None = None
    p: float = 1.0
    field: Field = None

    def __post_init__(self) -> None:
        self._degrees = _three("degrees", self.degrees, 0, 180)
        self._translate = _three("translate", self.translate, 0)
        self._spacing = _three("spacing", self.spacing, 1e-9)
        self._scale = arguments.interval("scale", self.scale, 1e-3)
        arguments.number("elastic", self.elastic, 0)
        arguments.number("elastic_spacing", self.elastic_spacing, 1)
        arguments.probability(self.p)
        self.flips = _axes("flips", self.flips)
        self.turns = _axes("turns", self.turns, 2 if self.turns else None)
        if self.fill is not None:
            arguments.number("fill", self.fill)
        if self.size is not None:
            _three("size", self.size, 1)
            self.size = [validate.check_int("size", n) for n in np.broadcast_to(self.size, _AXES)]
        if self.planar and 0 in self.turns:
            raise UsageError("with planar=True, turns must be (1, 2)")

    def __call__(self, batch: Any, rng: Rng | None = None) -> Any:
        rng, (images, labels) = generator(rng), _aligned(batch, self.field)
        sources = images | labels
        extents = next(iter(images.values())).shape[-_AXES:]
        size = tuple(self.size or extents)
        if np.greater(size, extents).any():
            raise UsageError(f"size={size} must be at most the volumes' size, {tuple(extents)}")
        targets = {
            key: values.new_empty(
                (*values.shape[:-_AXES], *size),
                dtype=float_type(values) if key in images else values.dtype,
            )
            for key, values in sources.items()
        }
        for index in range(_batch_size(batch, self.field)):
            pairs = [(sources[key][index], targets[key][index]) for key in sources]
            self._warp(pairs, len(images), *self._draw(extents, size, rng))
        return replaced(batch, targets)

    def _draw(
        self, extents: Sequence[int], size: Sequence[int], rng: Rng
    ) -> tuple[NDArray[Any], NDArray[Any] | None]:
        """Draw the matrix from the target's indexes to the source's, and the deformation."""
        linear, shifts = np.eye(_AXES), None
        for axis in self.flips:
            linear[axis] *= rng.choice([-1, 1])
        if self.turns:
            linear = (
                _rotation(self.turns[0], self.turns[1], 90 * int(rng.integers(4))).round() @ linear
            )
        # Align the crop with the source's voxels, so that cropping alone does not blur.
        centre = np.subtract(extents, np.abs(linear) @ size) // 2 + (np.abs(linear) @ size - 1) / 2
        if rng.random() < self.p:
            free = np.array([not self.planar, True, True])
            warp = np.diag(np.where(free, 1 / rng.uniform(*self._scale), 1))
            angles = rng.uniform(-1, 1, _AXES) * self._degrees
            for axis in range(1 if self.planar else _AXES):
                warp = _rotation((axis + 1) % _AXES, (axis + 2) % _AXES, angles[axis]) @ warp
            linear = warp * self._spacing / self._spacing[:, None] @ linear
            centre += free * rng.uniform(-1, 1, _AXES) * self._translate
            if self.elastic:
                points = [math.ceil(n / self.elastic_spacing) + 3 for n in size[self.planar :]]
                shifts = rng.normal(0, self.elastic, (len(points), *points))
        return np.column_stack([linear, centre - linear @ np.subtract(size, 1) / 2]), shifts

    def _warp(
        self,
        pairs: Sequence[tuple[Tensor, Tensor]],
        images: int,
        matrix: NDArray[Any],
        shifts: NDArray[Any] | None,
    ) -> None:
        if self.planar:  # the first axis is only cropped and mirrored, so its planes are channels
            depth, step = pairs[0][1].shape[-_AXES], int(matrix[0, 0])
            first = round(matrix[0, -1]) - (depth - 1) * (step < 0)
            pairs = [(source.narrow(-_AXES, first, depth), target) for source, target in pairs]
            if step < 0:
                pairs = [(movable(s).flip(-_AXES).view(s.dtype), target) for s, target in pairs]
            matrix = matrix[1:, 1:]
        resample(pairs, images, matrix, shifts, self.fill)


def _three(name: str, value: Any, least: float, most: float = math.inf) -> NDArray[Any]:
    values = value if isinstance(value, Sequence) else [value] * _AXES
    if len(values) != _AXES:
        raise UsageError(f"{name} must be one number, or one for each of three axes, not {value!r}")
    return np.array([arguments.number(name, each, least, most) for each in values])


def _rotation(first: int, second: int, degrees: float) -> NDArray[Any]:
    cosine, sine = math.cos(math.radians(degrees)), math.sin(math.radians(degrees))
    matrix = np.eye(_AXES)
    matrix[np.ix_([first, second], [first, second])] = [[cosine, -sine], [sine, cosine]]
    return matrix
