"""Diffusion latents, stored as raw float16 bytes in Mosaic Streaming's MDS files.

Batches hold the columns that `shapes` names, and no others are read. Training and validation pipes
share no state, so both may be open on one folder at once.

The examples below use this data:

>>> import json, pathlib, struct
>>> size = pathlib.Path("0.mds").write_bytes(struct.pack("<4I4e", 1, 12, 24, 8, 1, 2, 3, 4))
>>> shard = dict(format="mds", version=2, samples=1, compression=None, column_names=["z"],
...     column_encodings=["bytes"], column_sizes=[None],
...     raw_data=dict(basename="0.mds", bytes=size, hashes={}))
>>> _ = pathlib.Path("index.json").write_text(json.dumps(dict(version=2, shards=[shard])))
"""

from collections.abc import Mapping, Sequence
from typing import Any

import shardpipes as sp

__all__ = ["train", "val"]


def train(source: Any, batch_size: int, *, shapes: Mapping[str, Sequence[int]]) -> sp.Pipe:
    """The latents, shuffled.

    Args:
        source: A folder that MDSWriter wrote, or its index.json.
        batch_size: The samples in a batch of one rank.
        shapes: Such as `{"latents_512": (4, 64, 64), "caption_latents": (77, 1024)}`.

    >>> from shardpipes.recipes import latents
    >>> latents.train("index.json", 1, shapes={"z": (2, 2)}).peek()["z"].shape
    torch.Size([1, 2, 2])
    """
    return (
        sp.list_shards(source)
        .shuffle_shards()
        .split_by_rank()
        .split_by_worker()
        .read_mds(list(shapes))
        .shuffle(10_000)
        .decode({name: sp.Array("float16", shape) for name, shape in shapes.items()})
        .batch(batch_size, drop_last=True)
    )


def val(source: Any, batch_size: int, *, shapes: Mapping[str, Sequence[int]]) -> sp.Pipe:
    """The latents in their stored order.

    Args:
        source, batch_size, shapes: As in `train`.

    >>> from shardpipes.recipes import latents
    >>> latents.val("index.json", 1, shapes={"z": (2, 2)}).peek()["z"].tolist()
    [[[1.0, 2.0], [3.0, 4.0]]]
    """
    return (
        sp.list_shards(source)
        .split_by_rank(mask="valid")
        .split_by_worker()
        .read_mds(list(shapes))
        .decode({name: sp.Array("float16", shape) for name, shape in shapes.items()})
        .batch(batch_size)
    )
