"""Resampling volumes and their labels at the same places, in plain torch.

`grid_sample` is three times slower for volumes on a CPU, and would turn labels into floats.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

_CPU_RUN = 1 << 16  # voxels whose coordinates stay in the processor's cache
_SIGNED = {torch.uint16: torch.int16, torch.uint32: torch.int32, torch.uint64: torch.int64}


def movable(values: Tensor) -> Tensor:
    """View the same bits as a dtype that torch can index, since it has few unsigned kernels."""
    return values.view(_SIGNED.get(values.dtype, values.dtype))


def uploaded(values: NDArray[Any], device: torch.device) -> Tensor:
    return torch.from_numpy(values.astype(np.float32)).to(device, non_blocking=True)


def resample(
    pairs: Sequence[tuple[Tensor, Tensor]],
    images: int,
    matrix: NDArray[Any],
    shifts: NDArray[Any] | None,
    fill: float | None,
) -> None:
    """Fill each target from its source, along the last two or three axes.

    Args:
        pairs: Each source with its contiguous target.
        images: How many leading pairs are interpolated. The others take their nearest value.
        matrix: From a target's indexes, followed by 1, to those of the source.
        shifts: For each axis, a coarse grid of B-spline coefficients, added to source indexes.
        fill: The value outside images, where labels are 0. By default the edges repeat.
    """
    axes, device = len(matrix), pairs[0][0].device
    sources = [
        source.to(target.dtype) if number < images else movable(source)
        for number, (source, target) in enumerate(pairs)
    ]
    if fill is not None:
        fills = [fill] * images + [0] * (len(pairs) - images)
        sources = [
            torch.constant_pad_nd(source, [1, 1] * axes, value)
            for source, value in zip(sources, fills, strict=True)
        ]
        matrix = matrix + np.eye(axes + 1)[-1]
    extents, size = sources[0].shape[-axes:], pairs[0][1].shape[-axes:]
    steps = [math.prod(extents[axis + 1 :]) * (extents[axis] > 1) for axis in range(axes)]
    sources = [source.reshape(-1, math.prod(extents)) for source in sources]
    targets = [movable(target).view(-1, math.prod(size)) for _, target in pairs]
    for run, coordinates in _coordinates(matrix, shifts, size, device):
        corner, fractions = _split(coordinates, extents, steps)
        for source, target in zip(sources[:images], targets, strict=False):
            weights = [fraction.to(source.dtype) for fraction in fractions]
            for plane, out in zip(_planes(source), _planes(target), strict=True):
                out[..., run] = _interpolated(plane, corner, weights, steps)
        for fraction, step in zip(fractions, steps, strict=True) if sources[images:] else ():
            corner.add_(fraction.add_(0.5).to(corner.dtype), alpha=step)
        for source, target in zip(sources[images:], targets[images:], strict=True):
            for plane, out in zip(_planes(source), _planes(target), strict=True):
                out[..., run] = plane.index_select(-1, corner)


def _planes(rows: Tensor) -> Sequence[Tensor]:
    """Split into planes on a CPU, which gathers much faster from one row at a time."""
    return rows.unbind() if rows.is_cpu else [rows]


def _coordinates(
    matrix: NDArray[Any], shifts: NDArray[Any] | None, size: Sequence[int], device: torch.device
) -> Iterator[tuple[slice, Tensor]]:
    """Yield slices of the flattened target, each with its coordinates in the source."""
    axes, area = len(size), math.prod(size[1:])
    indexes = np.indices(size[1:]).reshape(axes - 1, area)
    first = uploaded(matrix[:, 1:-1] @ indexes + matrix[:, -1:], device)[:, None]
    moves = uploaded(matrix[:, :1] * np.arange(size[0]), device)[..., None]
    if shifts is not None:
        for axis in range(1, axes):
            spline = _spline(size[axis], shifts.shape[1 + axis])
            shifts = np.moveaxis(np.tensordot(shifts, spline, (1 + axis, 1)), -1, 1 + axis)
        planes = uploaded(shifts.reshape(axes, -1, area), device)
        weights = uploaded(_spline(size[0], planes.shape[1]), device)
    step = max(1, _CPU_RUN // area) if device.type == "cpu" else size[0]
    for start in range(0, size[0], step):
        coordinates = first + moves[:, start : start + step]
        if shifts is not None:
            coordinates += weights[start : start + step] @ planes
        yield slice(start * area, (start + step) * area), coordinates.flatten(1)


def _spline(size: int, points: int) -> NDArray[Any]:
    """Compute each control point's weight at each index. The first and last points are outside."""
    distance = np.abs(np.linspace(1, points - 2, size)[:, None] - np.arange(points))
    weights: NDArray[Any] = ((2 - distance).clip(0) ** 3 - 4 * (1 - distance).clip(0) ** 3) / 6
    return weights


def _split(
    coordinates: Tensor, extents: Sequence[int], steps: Sequence[int]
) -> tuple[Tensor, list[Tensor]]:
    """Split coordinates into the lower corner voxel's flat index and a fraction for each axis."""
    dtype = torch.int32 if math.prod(extents) < 1 << 31 else torch.int64
    corner = torch.zeros_like(coordinates[0], dtype=dtype)
    for along, extent, step in zip(coordinates, extents, steps, strict=True):
        low = along.clamp_(0, extent - 1).floor().clamp_(max=max(0, extent - 2))
        along.sub_(low)
        corner.add_(low.to(dtype), alpha=step)
    return corner, list(coordinates)


def _interpolated(
    source: Tensor, corner: Tensor, fractions: Sequence[Tensor], steps: Sequence[int]
) -> Tensor:
    if not steps:
        return source.index_select(-1, corner)
    low = _interpolated(source, corner, fractions[1:], steps[1:])
    high = _interpolated(source[..., steps[0] :], corner, fractions[1:], steps[1:])
    return low.lerp_(high, fractions[0])
