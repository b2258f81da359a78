"""Photos and their masks in tars. Batches hold `image`, and `label` with a class for each pixel.

The examples below use this data:

>>> import io, PIL.Image, shardpipes as sp
>>> PIL.Image.new("RGB", (64, 48)).save(jpg := io.BytesIO(), "JPEG")
>>> PIL.Image.new("L", (64, 48), 7).save(png := io.BytesIO(), "PNG")
>>> _ = sp.write_tar([{"__key__": "a", "jpg": jpg.getvalue(), "png": png.getvalue()}], "tars")
"""

from functools import partial
from typing import Any

import torch

import shardpipes as sp

__all__ = ["prepare", "train", "val"]

_Size = int | tuple[int, int]


def train(
    source: Any,
    batch_size: int,
    *,
    size: _Size = 512,
    scale: tuple[float, float] = (0.5, 2.0),
    ignore: int = 255,
    image: str = "jpg",
    label: str = "png",
) -> sp.Pipe:
    """One random scale, crop and mirroring for both photo and mask.

    Args:
        source: The tars, or their folder.
        batch_size: The samples in a batch of one rank.
        size: (height, width) of the crop, or an int for a square.
        scale: The least and the greatest factor by which a photo is enlarged.
        ignore: The class of the padding, where a photo does not fill the crop.
        image: With `label`, the extensions of the two members.

    >>> from shardpipes.recipes import segmentation
    >>> segmentation.train("tars", 1, size=32).peek()["label"].shape
    torch.Size([1, 32, 32])
    """
    crop = sp.ScaleJitter(size, scale, flip=True, fit=False)
    return (
        sp.list_shards(source)
        .shuffle_shards()
        .split_by_rank()
        .split_by_worker()
        .read_tar([image, label], index=True)
        .shuffle(2_000)
        .decode({image: crop, label: sp.Mask(image, fill=ignore, dtype=torch.int64)})
        .batch(batch_size, drop_last=True)
        .map(partial(_renamed, image=image, label=label))
    )


def val(
    source: Any,
    batch_size: int,
    *,
    size: _Size = 512,
    ignore: int = 255,
    image: str = "jpg",
    label: str = "png",
) -> sp.Pipe:
    """Whole photos and masks, padded to `size`, or to the largest photo of their batch.

    Args:
        source, batch_size, size, ignore, image, label: As in `train`.

    >>> from shardpipes.recipes import segmentation
    >>> segmentation.val("tars", 1, size=64).peek()["label"].unique().tolist()
    [7, 255]
    """
    return (
        sp.list_shards(source)
        .split_by_rank(mask="valid")
        .split_by_worker()
        .read_tar([image, label], index=True)
        .decode({image: sp.FullImage(), label: sp.Mask(image, dtype=torch.int64)})
        .batch(batch_size, lists=[image, label])
        .map(partial(_padded, image=image, label=label, size=size, ignore=ignore))
    )


def prepare(source: Any) -> None:
    """Write an index beside each shard. Without them, every start scans all the shards.

    Args:
        source: The tars, or their folder.

    >>> from shardpipes.recipes import segmentation
    >>> segmentation.prepare("tars")
    """
    for shard in sp.list_shards(source):
        sp.index_tar(shard)


def _renamed(batch: dict[str, Any], image: str, label: str) -> dict[str, Any]:
    batch["image"], batch["label"] = batch.pop(image), batch.pop(label)
    return batch


def _padded(
    batch: dict[str, Any], image: str, label: str, size: _Size, ignore: int
) -> dict[str, Any]:
    least = (size, size) if isinstance(size, int) else size
    height, width = map(max, zip(least, *(mask.shape for mask in batch[label]), strict=True))
    for name, fill in [(image, 0), (label, ignore)]:
        first = batch[name][0]
        padded = first.new_full((len(batch[name]), *first.shape[:-2], height, width), fill)
        for row, value in zip(padded, batch[name], strict=True):
            row[..., : value.shape[-2], : value.shape[-1]] = value
        batch[name] = padded
    return _renamed(batch, image, label)
