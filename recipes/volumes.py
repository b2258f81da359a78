"""3D volumes and their labels, stacked along the first axis of npy files.

`source` is like `{"image": "scans/image_*.npy", "label": "scans/label_*.npy"}`, and batches hold
its keys. With `device="cuda"` they are read straight into GPU memory; use no workers then.

The examples below use this data:

>>> import numpy as np
>>> np.save("scans.npy", np.ones((2, 8, 8, 8), np.float32))
"""

import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

import shardpipes as sp

__all__ = ["train", "val"]

_POINTS = 1000  # for each volume


def train(
    source: Any,
    batch_size: int,
    *,
    patch: Sequence[int] = (128, 128, 128),
    patches: int = 1,
    foreground: float = 0,
    label: str = "label",
    stacked: bool = True,
    device: str | torch.device = "cpu",
) -> sp.Pipe:
    """Random patches, each at the same place in all fields. Only they are read.

    Args:
        source: The files of each field.
        batch_size: The patches in a batch of one rank.
        patch: The size of a patch along the last axes.
        patches: How many to take from each volume in an epoch. Ranks share out patches, so there
            may be more ranks than volumes.
        foreground: The share of patches that are made to hold a voxel whose `label` is above 0.
            The labels are then read once, while the pipe is built.
        label: The field that holds the mask, for `foreground`.
        stacked: If false, each file is one volume, and they may differ in size.
        device: Where batches are read to: "cpu" or a GPU.

    >>> from shardpipes.recipes import volumes
    >>> volumes.train({"image": "scans.npy"}, 2, patch=(4, 4, 4)).peek()["image"].shape
    torch.Size([2, 4, 4, 4])
    """
    if not 0 <= foreground <= 1:
        raise sp.UsageError(f"foreground must be a share from 0 to 1, not {foreground!r}")
    if not isinstance(patches, int | np.integer) or patches < 1:
        raise sp.UsageError(f"patches must be a whole number of at least 1, not {patches!r}")
    shards, around = sp.list_shards(source), None
    if foreground:
        labels = shards.split_by_rank(rank=0, world_size=1).read_npy(
            stacked=stacked, fields=[label]
        )
        around = _around(labels, label, len(patch), foreground)
    if patches > 1:
        shards = shards.repeat(patches)
    # Volumes are large and lie far apart, so a whole permutation costs no more than any other.
    shards = shards.shuffle_shards(block=1).split_by_rank().split_by_worker()
    samples = _read(shards, device, patch=patch, around=around, stacked=stacked)
    return samples.batch(batch_size, drop_last=True)


def val(
    source: Any, batch_size: int, *, stacked: bool = True, device: str | torch.device = "cpu"
) -> sp.Pipe:
    """Whole volumes.

    Args:
        source, batch_size, stacked, device: As in `train`.

    >>> from shardpipes.recipes import volumes
    >>> volumes.val({"image": "scans.npy"}, 2).peek()["image"].shape
    torch.Size([2, 8, 8, 8])
    """
    shards = sp.list_shards(source).split_by_rank(mask="valid").split_by_worker()
    return _read(shards, device, stacked=stacked).batch(batch_size)


def _read(shards: sp.Pipe, device: str | torch.device, **options: Any) -> sp.Pipe:
    if torch.device(device).type == "cpu":
        return shards.read_npy(**options)
    return shards.read_npy_gds(device=device, **options)


def _around(labels: sp.Pipe, label: str, axes: int, share: float) -> NDArray[np.int64]:
    """For each volume, this share of points in its foreground, and the others anywhere."""
    around = np.full((len(labels), _POINTS, axes), -1)
    count = max(1, round(share * _POINTS))
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "every rank will yield the same")  # as it must
        for points, sample in zip(around, labels, strict=True):
            if np.ndim(sample[label]) < axes:
                raise sp.UsageError(f"{label!r} is no mask of the volumes; name one with label=")
            if (mask := sample[label] > 0).any():
                points[:count] = _spread_over(mask, count)[:, -axes:]
    if (around < 0).all():
        raise sp.UsageError(f"no {label!r} is above 0; name a mask with label=, or foreground=0")
    return around


def _spread_over(mask: NDArray[np.bool_], count: int) -> NDArray[np.int64]:
    """The coordinates of `count` true voxels at even steps, without listing them all."""
    rows = mask.reshape(-1, mask.shape[-1])
    ends = np.count_nonzero(rows, axis=1).cumsum()
    wanted = (2 * np.arange(count) + 1) * ends[-1] // (2 * count)
    row = ends.searchsorted(wanted, "right")
    column = [np.flatnonzero(rows[r])[n - ends[r]] for r, n in zip(row, wanted, strict=True)]
    return np.stack(np.unravel_index(row * rows.shape[1] + column, mask.shape), axis=1)
