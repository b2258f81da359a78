"""3D volumes and their labels, in Zarr, HDF5, TIFF, NIfTI, npy or paged files.

`source` is a Zarr store, a folder of files, a folder with `images` and `labels` (or `imagesTr` and
`labelsTr`) in it, or a dict such as `{"image": "scans/image_*", "label": "scans/label_*"}`. With
`device="cuda"` batches are read straight into GPU memory; use no workers then.

The examples below use this data:

>>> import numpy as np
>>> np.save("scans.npy", np.ones((2, 8, 8, 8), np.float32))
"""

import os
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

import shardpipes as sp
from shardpipes import augment

__all__ = ["augmentation", "train", "val"]

_POINTS = 1000  # for each volume
_MIXED, _MIXED_VOLUMES = 1000, 8  # the least patches, and volumes, that are shuffled together
_NPY = (".npy", ".npz")
_WITH_NAMED_AXES = (".nii", ".nii.gz", ".tif", ".tiff", ".btf")


def train(
    source: Any,
    batch_size: int,
    *,
    patch: Sequence[int] = (128, 128, 128),
    patches: int = 1,
    foreground: float = 0,
    label: str = "label",
    pad: float | Mapping[str, float] | None = None,
    stacked: bool | None = None,
    device: str | torch.device = "cpu",
    **options: Any,
) -> sp.Pipe:
    """Random patches, each at the same place in all fields. Only they are read.

    Args:
        source: The volumes and their labels.
        batch_size: The patches in a batch of one rank.
        patch: The size of a patch along the last axes.
        patches: How many to take from each volume in an epoch. Ranks share out patches, so there
            may be more ranks than volumes.
        foreground: The share of patches that are made to hold a voxel whose `label` is above 0.
        label: The field that holds the mask, for `foreground`.
        pad: The fill for volumes that are smaller than the patch: a number, or one for each field.
        stacked: If false, each file is one volume, and they may differ in size. If true, a file
            holds volumes along its first axis. By default false for TIFF and NIfTI.
        device: Where batches are read to: "cpu" or a GPU.
        **options: For the reader, such as `channels` or `level`.

    >>> from shardpipes.recipes import volumes
    >>> volumes.train({"image": "scans.npy"}, 2, patch=(4, 4, 4)).peek()["image"].shape
    torch.Size([2, 4, 4, 4])
    """
    if not 0 <= foreground <= 1:
        raise sp.UsageError(f"foreground must be a share from 0 to 1, not {foreground!r}")
    if not isinstance(patches, int | np.integer) or patches < 1:
        raise sp.UsageError(f"patches must be a whole number of at least 1, not {patches!r}")
    shards = sp.list_shards(_with_labels(source, label, ["Tr"]))
    options = _reader_options(shards, stacked, device) | options
    if _first_path(shards).endswith(_NPY):
        samples = _of_npy(shards, sp.Patch(patch, pad=pad), patches, foreground, label, options)
    else:
        mask, share = (label, foreground) if foreground else (None, 1)
        boxes = sp.Patch(patch, count=patches, pad=pad, foreground=mask, foreground_share=share)
        shards = shards.shuffle_shards().split_by_rank().split_by_worker()
        samples = shards.read(patch=boxes, **options).shuffle(max(_MIXED, _MIXED_VOLUMES * patches))
    return samples.batch(batch_size, drop_last=True)


def val(
    source: Any,
    batch_size: int,
    *,
    label: str = "label",
    stacked: bool | None = None,
    device: str | torch.device = "cpu",
    **options: Any,
) -> sp.Pipe:
    """Whole volumes. Of a folder with `imagesTr`, those in `imagesVal` or `imagesTs`.

    Args:
        source, batch_size, label, stacked, device: As in `train`.
        **options: For the reader. `patch=Patch(size, stride=...)` gives a grid of patches.

    >>> from shardpipes.recipes import volumes
    >>> volumes.val({"image": "scans.npy"}, 2).peek()["image"].shape
    torch.Size([2, 8, 8, 8])
    """
    shards = sp.list_shards(_with_labels(source, label, ["Val", "Ts"]))
    options = _reader_options(shards, stacked, device) | options
    return shards.split_by_rank(mask="valid").split_by_worker().read(**options).batch(batch_size)


def augmentation(
    size: Sequence[int] | None = None, *, planar: bool = False, field: str | None = None
) -> list[Any]:
    """The usual operations for `loader(then=)`. Images become normalised floats.

    Args:
        size: Keep the middle of each patch. If the patches are larger, rotations show no edge.
        planar: Keep the planes of the last two axes apart, as where they are far from each other.
        field: The key of the images, if it is not "image" and there are labels.

    >>> from shardpipes.recipes import volumes
    >>> pipe = volumes.train({"image": "scans.npy"}, 2, patch=(6, 6, 6))
    >>> next(iter(pipe.loader(then=volumes.augmentation((4, 4, 4)))))["image"].shape
    torch.Size([2, 4, 4, 4])
    """
    warp: dict[str, Any] = {"degrees": 30, "scale": (0.7, 1.4), "flips": (0, 1, 2), "p": 0.4}
    return [
        augment.RandomWarp(**warp, size=size, planar=planar, field=field),
        augment.NormalizeVolume(field=field),
        augment.RandomNoise(p=0.1, field=field),
        augment.RandomBlur(planar=planar, p=0.2, field=field),
        augment.RandomIntensity(p=0.15, field=field),
        augment.RandomGamma(p=0.3, field=field),
    ]


def _with_labels(source: Any, label: str, endings: Sequence[str]) -> Any:
    """The folders of images and of labels inside `source`, if it is laid out so."""
    root = os.path.expanduser(source) if isinstance(source, str | os.PathLike) else ""
    names = os.listdir(root) if os.path.isdir(root) else []
    if ".zgroup" in names or "zarr.json" in names:
        return source
    for ending in ("", *endings):
        if f"images{ending}" in names:
            masks = [name for name in (f"labels{ending}", f"masks{ending}") if name in names]
            folders = {"image": f"images{ending}"} | dict(zip([label], masks, strict=False))
            return {field: os.path.join(root, name) for field, name in folders.items()}
    if "imagesTr" in names:
        raise sp.UsageError(f"{root} has only volumes for training; list others in a dict")
    return source


def _first_path(shards: sp.Pipe) -> str:
    return str(shards.split_by_rank(rank=0, world_size=1).peek().path).lower()


def _reader_options(shards: sp.Pipe, stacked: bool | None, device: Any) -> dict[str, Any]:
    options: dict[str, Any] = {} if stacked is None else {"stacked": stacked}
    if _first_path(shards).endswith(_WITH_NAMED_AXES):
        options["channels_first"] = True
    return options if torch.device(device).type == "cpu" else options | {"device": device}


def _of_npy(
    shards: sp.Pipe, patch: sp.Patch, count: int, share: float, label: str, options: dict[str, Any]
) -> sp.Pipe:
    """Read npy files with the order and the points that stored checkpoints expect."""
    around = None
    if share:
        whole = shards.split_by_rank(rank=0, world_size=1)
        labels = whole.read_npy(stacked=options.get("stacked", True), fields=[label])
        around = _around(labels, label, len(patch.size), share)
    shards = shards.repeat(count) if count > 1 else shards
    shards = shards.shuffle_shards(block=1).split_by_rank().split_by_worker()
    return shards.read("npy", patch=patch, around=around, **options)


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
