"""Labelled images in Parquet files, as most image datasets on the Hugging Face Hub are stored.

`source` names one split, as in "hf://datasets/ethz/food101?split=train". The files are read in
place, and only the two named columns. `pipe.classes` has the names of the labels.

The examples below use this data:

>>> import io, PIL.Image, pyarrow as pa, pyarrow.parquet as pq
>>> PIL.Image.new("RGB", (64, 48)).save(jpg := io.BytesIO(), "JPEG")
>>> pq.write_table(pa.table({"image": [jpg.getvalue()] * 2, "label": [0, 1]}), "a.parquet")
"""

from typing import Any

import shardpipes as sp

__all__ = ["train", "val"]


def train(
    source: Any, batch_size: int, *, size: int = 224, image: str = "image", label: str = "label"
) -> sp.Pipe:
    """Random resized crops, half of them mirrored.

    Args:
        source: A split on the Hub, or Parquet files anywhere.
        batch_size: The samples in a batch of one rank.
        size: The side of the square crops.
        image, label: The names of the two columns.

    >>> from shardpipes.recipes import hub_images
    >>> hub_images.train("a.parquet", 2, size=32).peek()["image"].shape
    torch.Size([2, 3, 32, 32])
    """
    return (
        sp.list_shards(source)
        .shuffle_shards()
        .split_by_rank()
        .split_by_worker()
        .read_parquet([image, label])
        .shuffle(20_000)
        .decode({image: sp.RandomResizedCrop(size, flip=True)})
        .batch(batch_size, drop_last=True)
    )


def val(
    source: Any, batch_size: int, *, size: int = 224, image: str = "image", label: str = "label"
) -> sp.Pipe:
    """The middle of each image, after its shorter side is resized to `size * 256 // 224`.

    Args:
        source, batch_size, size, image, label: As in `train`.

    >>> from shardpipes.recipes import hub_images
    >>> hub_images.val("a.parquet", 2, size=32).peek()["label"]
    tensor([0, 1])
    """
    return (
        sp.list_shards(source)
        .split_by_rank(mask="valid")
        .split_by_worker()
        .read_parquet([image, label])
        .decode({image: sp.CenterCrop(size, resize=size * 256 // 224)})
        .batch(batch_size)
    )
