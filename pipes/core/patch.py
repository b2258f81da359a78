"""`Patch`, which describes patches and blends their predictions."""

from __future__ import annotations

import math
import numbers
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field, replace
from typing import Any, Literal

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray

from .._util.arrays import Ints
from .._util.validate import check_choice, check_int
from ..errors import UsageError

_MOST_PATCHES = 1 << 32
_SIGMA = 1 / 8  # the Gaussian's width, as a fraction of the patch size


@dataclass(frozen=True, eq=False)
class Patch:
    """Makes boxes of each sample's last axes the items of a reader. Only the boxes are read.

    All fields that have enough axes are cut at the same place. The others stay whole.

    Args:
        size: The size along the last axes.
        count: How many random patches to take of each sample in a pass.
        stride: In place of random patches, a grid with this step that covers the whole sample.
        origin: The name of a field to add, which holds the patch's corner in its sample.
        pad: The fill outside a sample that is too small: a number, or a dict by field.
        foreground: The name of a mask. A random patch then holds a voxel where it is above 0.
        foreground_share: The share of patches that must hold such a voxel.
        around: For each sample a list of points. A random patch holds one of its sample's points,
            or lies anywhere if that point is negative or there is none.
        centers: In place of random patches, one at each point of each sample's list.

    >>> import numpy as np, shardpipes as sp
    >>> np.save("lines.npy", np.arange(5)[None])
    >>> grid = sp.list_shards("lines.npy").read_npy(patch=sp.Patch(3, stride=2, origin="at"))
    >>> [(item["at"].tolist(), item["data"].tolist()) for item in grid]
    [([0], [0, 1, 2]), ([2], [2, 3, 4])]
    """

    size: Any
    _: KW_ONLY
    count: int = 1
    stride: Any = None
    origin: str | None = None
    pad: float | Mapping[str, float] | None = None
    foreground: str | None = None
    foreground_share: float = 1.0
    around: Any = field(default=None, repr=False)
    centers: Any = field(default=None, repr=False)

    def __post_init__(self) -> None:
        size = sizes_of("patch", self.size)
        object.__setattr__(self, "size", size)
        if not size:
            raise UsageError("a patch needs a size for at least one axis")
        object.__setattr__(self, "count", check_int("count", self.count, most=_MOST_PATCHES))
        ways = ("stride", "centers", "foreground", "around")
        given = [name for name in ways if getattr(self, name) is not None]
        if len(given := given + ["count"] * (self.count > 1 and not self.is_random)) > 1:
            raise UsageError(f"{given[0]}= and {given[1]}= both place the patches; pass only one")
        if self.stride is not None:
            stride = sizes_of("stride", self.stride)
            stride = stride if np.ndim(self.stride) else stride * len(size)
            if len(stride) != len(size) or np.greater(stride, size).any():
                raise UsageError(
                    f"stride needs one number, or one for each axis of {size}, that is at most the "
                    f"size, so that the grid covers the sample; not {self.stride!r}"
                )
            object.__setattr__(self, "stride", stride)
        for name in ("origin", "foreground"):
            if not isinstance(getattr(self, name), str | None):
                raise UsageError(f"{name} must be the name of a field, not {getattr(self, name)!r}")
        share = self.foreground_share
        if not (isinstance(share, numbers.Real) and 0 <= share <= 1):
            raise UsageError(f"foreground_share must be from 0 to 1, not {share!r}")
        if share != 1 and self.foreground is None:
            raise UsageError("foreground_share= needs foreground=, the name of a mask")
        fills = self.pad.values() if isinstance(self.pad, Mapping) else [self.pad]
        if self.pad is not None and not all(isinstance(f, numbers.Number) for f in fills):
            raise UsageError(f"pad must be a number, or a dict of them by field, not {self.pad!r}")

    @property
    def is_random(self) -> bool:
        """Whether the places are new in each pass."""
        return self.stride is None and self.centers is None

    def blend(
        self,
        out: Any,
        predictions: ArrayLike | torch.Tensor,
        origins: ArrayLike | torch.Tensor,
        *,
        index: ArrayLike | torch.Tensor | None = None,
        weights: Literal["gaussian", "constant"] = "gaussian",
    ) -> None:
        """Add a batch of predictions for this grid to `out`, which starts as zeros.

        Once each patch of the sample has been added once, `out` holds their weighted mean.

        Args:
            out: Floats with the sample's size in their last axes: a numpy, torch, Zarr or h5py
                array, or anything else that can be sliced and assigned to.
            predictions: For each patch, the leading axes of `out` and then the patch's size.
            origins: The batch's `origin` field.
            index: If `out` holds many samples, each patch's place on its first axis, such as the
                batch's `index_field`. Do not pass `out[n]`, which Zarr and h5py give as a copy.
            weights: "gaussian" trusts the middle of a patch most.

        >>> import numpy as np, shardpipes as sp
        >>> out = np.zeros(3)
        >>> sp.Patch(2, stride=1).blend(out, [[1, 1], [3, 3]], [[0], [1]], weights="constant")
        >>> out.tolist()
        [1.0, 2.0, 3.0]
        """
        check_choice("weights", weights, "gaussian", "constant")
        if self.stride is None:
            raise UsageError("blend() is for a grid of patches: give the Patch a stride=")
        is_tensor = isinstance(out, torch.Tensor)
        if not (out.is_floating_point() if is_tensor else np.dtype(out.dtype).kind == "f"):
            raise UsageError(f"out must hold floats, not {out.dtype}; round it afterwards")
        values, corners = torch.as_tensor(predictions).detach(), torch.as_tensor(origins).tolist()
        shape: tuple[int, ...] = tuple(out.shape)
        places: list[tuple[int, ...]] = [()] * len(corners)
        if index is not None:
            places, shape = _places(index, len(corners), shape[0]), shape[1:]
        leading, extents = shape[: -len(self.size)], shape[-len(self.size) :]
        wanted = (len(corners), *leading, *self.size)
        if values.shape != wanted or np.shape(corners) != (len(values), len(extents)):
            raise UsageError(
                f"out of shape {tuple(out.shape)} takes predictions of shape {wanted} and origins "
                f"of shape {(len(corners), len(self.size))}, not {tuple(values.shape)} and "
                f"{np.shape(corners)}"
            )
        exact = torch.float64 if out.dtype.itemsize > 4 else torch.float32
        for value, corner, place in zip(values, corners, places, strict=True):
            axes = zip(corner, extents, self.size, self.stride, strict=True)
            shares = [_shares(*axis, weights) for axis in axes]
            value = value[(..., *(slice(len(share)) for share in shares))].to(exact)
            for axis, share in enumerate(reversed(shares)):
                value = value * torch.from_numpy(share).to(value).view(-1, *[1] * axis)
            box = (..., *(slice(at, at + len(s)) for at, s in zip(corner, shares, strict=True)))
            out[(*place, *box)] += value.to(out.device) if is_tensor else value.cpu().numpy()


def _places(index: Any, count: int, samples: int) -> list[tuple[int, ...]]:
    numbers = torch.as_tensor(index).tolist()
    if np.shape(numbers) != (count,) or not all(n in range(samples) for n in numbers):
        raise UsageError(
            f"index needs a number below {samples} for each patch, not {numbers!r:.80}"
        )
    return [(int(number),) for number in numbers]


def _shares(start: int, extent: int, size: int, stride: int, weights: str) -> NDArray[np.float64]:
    """Compute a patch's blending weights along one axis, normalised over overlapping patches."""
    starts = grid_starts(np.arange(grid_counts(extent, size, stride)), extent, size, stride)
    if start not in starts:
        raise UsageError(
            f"no patch of this grid starts at {start} on an axis of {extent}. Give out the size of "
            "the sample that the patch came from."
        )
    distance = (np.arange(size) - (size - 1) / 2) / (_SIGMA * size)
    weight = np.exp(-(distance**2) / 2) if weights == "gaussian" else np.ones(size)
    total = np.zeros(3 * size)
    for shift in starts[np.abs(starts - start) < size] - start:
        total[size + shift : 2 * size + shift] += weight
    return (weight / total[size : 2 * size])[: extent - start]


def grid_counts(extents: Any, size: Any, stride: Any) -> Any:
    """How many patches cover each axis."""
    return -(-np.maximum(np.subtract(extents, size), 0) // stride) + 1


def grid_starts(numbers: Ints, extents: Any, size: Any, stride: Any) -> Ints:
    """Return the starts of the grid patches `numbers`. The last patch ends at the sample's end."""
    starts: Ints = np.minimum(numbers * stride, np.maximum(np.subtract(extents, size), 0))
    return starts


def sizes_of(name: str, sizes: Any) -> tuple[int, ...]:
    sizes = sizes if isinstance(sizes, Sequence) or np.ndim(sizes) else [sizes]
    return tuple(check_int(f"each size in {name}", size) for size in sizes)


def patch_from(patch: Any, around: Any = None) -> Patch | None:
    """Convert a reader's `patch` and `around` arguments to a `Patch`, or None."""
    if patch is None:
        if around is not None:
            raise UsageError("around= places patches; give patch= with it")
        return None
    given = patch if isinstance(patch, Patch) else Patch(patch)
    return given if around is None else replace(given, around=around)


def patches_in(patch: Patch, shape: Sequence[int]) -> float:
    """Estimate how many patches one pass takes from a sample of this shape."""
    if patch.stride is not None:
        return math.prod(grid_counts(shape[-len(patch.size) :], patch.size, patch.stride).tolist())
    if patch.centers is not None and len(patch.centers):
        return sum(map(len, patch.centers)) / len(patch.centers)
    return patch.count


def fields_to_cut(fields: Sequence[str] | None, patch: Patch | None) -> Sequence[str] | None:
    """Return the requested fields, plus the foreground mask that places the patches."""
    if fields is None or patch is None or patch.foreground in (None, *fields):
        return fields
    return [*fields, str(patch.foreground)]
