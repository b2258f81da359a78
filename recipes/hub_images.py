"""Labelled images in Parquet files, as most image datasets on the Hugging Face Hub are stored.

`source` names one split, as in "hf://datasets/ethz/food101?split=train". The files are read where
they lie, and only the two named columns. `pipe.classes` has the names of the labels.
"""

from typing import Any

import shardpipes as sp

__all__ = ["train", "val"]


def train(
    source: Any, batch_size: int, *, size: int = 224, image: str = "image", label: str = "label"
) -> sp.Pipe:
    """Random resized crops, half of them mirrored. `image` and `label` name the columns."""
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
    """The middle of each image, after its shorter side is resized to `size * 256 // 224`."""
    return (
        sp.list_shards(source)
        .split_by_rank(mask="valid")
        .split_by_worker()
        .read_parquet([image, label])
        .decode({image: sp.CenterCrop(size, resize=size * 256 // 224)})
        .batch(batch_size)
    )
