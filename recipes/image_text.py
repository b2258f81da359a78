"""Captioned images, in WebDataset shards as img2dataset writes them.

Batches hold `image`, `text` and, with `tokenize`, `tokens`. A sample whose image is bad or whose
caption is missing is replaced with another, so that ranks stay in step.

The examples below use this data:

>>> import io, PIL.Image, shardpipes as sp
>>> PIL.Image.new("RGB", (64, 48)).save(jpg := io.BytesIO(), "JPEG")
>>> _ = sp.write_tar([{"__key__": "a", "jpg": jpg.getvalue(), "txt": "a dark room"}], "tars")
"""

import json
import warnings
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

import shardpipes as sp

__all__ = ["prepare", "train", "val"]

_Tokenize = Callable[[list[str]], Any] | None


def train(
    source: Any,
    batch_size: int,
    *,
    size: int = 224,
    tokenize: _Tokenize = None,
    image: str = "jpg",
    buckets: Sequence[tuple[int, int]] = (),
) -> sp.Pipe:
    """Mild random crops, never mirrored, since a caption may speak of left and right.

    Args:
        source: The tars, or their folder.
        batch_size: The samples in a batch of one rank.
        size: The side of the square crops.
        tokenize: Takes a batch's captions. It runs in the workers.
        image: The extension of the images, which is img2dataset's `encode_format`.
        buckets: Sizes as (height, width), in place of `size`. Each image goes to the one nearest
            to its own proportions, and each batch has one size.

    >>> from shardpipes.recipes import image_text
    >>> image_text.train("tars", 1, size=32).peek()["image"].shape
    torch.Size([1, 3, 32, 32])
    """
    finish = partial(_finish, image=image, tokenize=tokenize)
    if buckets:
        batches = _by_aspect(sp.list_shards(source), batch_size, image, buckets)
        return batches.split_by_rank().split_by_worker().map(finish)
    crop = sp.RandomResizedCrop(size, scale=(0.9, 1.0))
    return (
        sp.list_shards(source)
        .shuffle_shards()
        .split_by_rank()
        .split_by_worker()
        .read_tar([image, "txt"], index=True)
        .shuffle(20_000)
        .decode({image: crop, "txt": bytes.decode}, on_error="replace")
        .batch(batch_size, drop_last=True)
        .map(finish)
    )


def _by_aspect(
    shards: sp.Pipe, batch_size: int, image: str, buckets: Sequence[tuple[int, int]]
) -> sp.Pipe:
    """A mix of one chain for each bucket, which decodes straight into batches of its size."""
    ratios = [width / height for height, width in buckets]
    # Every rank needs the bucket of every sample.
    notes = shards.split_by_rank(rank=0, world_size=1).read_tar(["__key__", "json"], index=True)
    nearest = np.fromiter((_nearest(ratios, sample) for sample in notes), int)
    samples = shards.shuffle_shards().read_tar([image, "txt"], index=True)
    chains = []
    for number, (size, ratio) in enumerate(zip(buckets, ratios, strict=True)):
        crop = sp.RandomResizedCrop(size, scale=(0.9, 1.0), ratio=(ratio, ratio))
        chain = samples.select(nearest == number).shuffle(20_000)
        chain = chain.decode({image: crop, "txt": bytes.decode}, on_error="replace")
        if len(chain) >= batch_size:
            chains.append(chain.batch(batch_size, drop_last=True))
        elif len(chain):
            warnings.warn(
                f"the bucket {size} has {len(chain)} images, which fill no batch and are never "
                "used. Leave it out, and they go to the next nearest.",
                stacklevel=3,
            )
    if not chains:
        raise sp.UsageError(f"no bucket fills a batch of {batch_size}; use fewer or smaller ones")
    return sp.mix(chains)


def _nearest(ratios: list[float], sample: dict[str, Any]) -> int:
    try:
        note = json.loads(sample["json"])
        own = note["width"] / note["height"]
        return min(range(len(ratios)), key=lambda n: max(ratios[n] / own, own / ratios[n]))
    except (LookupError, TypeError, ValueError, ZeroDivisionError) as error:
        raise sp.DataError(
            f"buckets= needs the width and height in each sample's json, as img2dataset writes "
            f"them, but {sample['__key__']} gives {error!r}"
        ) from error


def val(
    source: Any, batch_size: int, *, size: int = 224, tokenize: _Tokenize = None, image: str = "jpg"
) -> sp.Pipe:
    """The middle square of each image. `valid` is false on replacements too.

    Args:
        source, batch_size, size, tokenize, image: As in `train`.

    >>> from shardpipes.recipes import image_text
    >>> image_text.val("tars", 1, size=32).peek()["text"]
    ['a dark room']
    """
    return (
        sp.list_shards(source)
        .split_by_rank(mask="valid")
        .split_by_worker()
        .read_tar([image, "txt"], index=True)
        .decode({image: sp.CenterCrop(size, resize=size), "txt": bytes.decode}, on_error="replace")
        .batch(batch_size)
        .map(partial(_finish, image=image, tokenize=tokenize))
    )


def _finish(batch: dict[str, Any], image: str, tokenize: _Tokenize) -> dict[str, Any]:
    batch["image"], batch["text"] = batch.pop(image), batch.pop("txt")
    if tokenize is not None:
        batch["tokens"] = tokenize(batch["text"])
    return batch


def prepare(source: Any) -> None:
    """Write an index beside each shard. Without them, every start scans all the shards.

    Args:
        source: The tars, or their folder.

    >>> from shardpipes.recipes import image_text
    >>> image_text.prepare("tars")
    """
    for shard in sp.list_shards(source):
        sp.index_tar(shard)
