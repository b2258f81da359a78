"""An encoder's results: arrays in a paged dataset, or raw float16 bytes in MDS files.

With `shapes`, batches hold the fields that it names, and no others are read. Training and
validation pipes share no state, so both may be open on one folder at once.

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

Shapes = Mapping[str, Sequence[int]]


def train(source: Any, batch_size: int, *, shapes: Shapes | None = None) -> sp.Pipe:
    """The latents, shuffled.

    Args:
        source: A folder that `write_paged`, `cache` or MDSWriter wrote.
        batch_size: The samples in a batch of one rank.
        shapes: Such as `{"latents_512": (4, 64, 64), "caption_latents": (77, 1024)}`. MDS files
            need it. By default, all fields of a paged dataset.

    >>> from shardpipes.recipes import latents
    >>> latents.train("index.json", 1, shapes={"z": (2, 2)}).peek()["z"].shape
    torch.Size([1, 2, 2])
    """
    files = sp.list_shards(source)
    samples, decoders = _read(files.shuffle_shards().split_by_rank(), files, shapes)
    samples = samples.shuffle(10_000)
    return (samples.decode(decoders) if decoders else samples).batch(batch_size, drop_last=True)


def val(source: Any, batch_size: int, *, shapes: Shapes | None = None) -> sp.Pipe:
    """The latents in their stored order.

    Args:
        source, batch_size, shapes: As in `train`.

    >>> from shardpipes.recipes import latents
    >>> latents.val("index.json", 1, shapes={"z": (2, 2)}).peek()["z"].tolist()
    [[[1.0, 2.0], [3.0, 4.0]]]
    """
    files = sp.list_shards(source)
    samples, decoders = _read(files.split_by_rank(mask="valid"), files, shapes)
    return (samples.decode(decoders) if decoders else samples).batch(batch_size)


def _read(share: sp.Pipe, files: sp.Pipe, shapes: Shapes | None) -> tuple[sp.Pipe, dict[str, Any]]:
    """Add the reader, and choose a decoder for each field that is stored as bytes."""
    share, raw = share.split_by_worker(), dict(shapes or {})
    if files.peek().path.endswith(".pages"):
        first = files.read_paged(list(raw) or None).peek()
        samples = share.read_paged(list(raw) or None)
        for name in [name for name in raw if not isinstance(first.get(name), bytes)]:
            found, wanted = tuple(getattr(first.get(name), "shape", ())), tuple(raw.pop(name))
            if found != wanted and -1 not in wanted:
                raise sp.UsageError(f"{name!r} has the shape {found}, not {wanted}")
    elif raw:
        samples = share.read_mds(list(raw))
    else:
        raise sp.UsageError("MDS files hold latents as raw bytes; give their shapes=")
    return samples, {name: sp.Array("float16", shape) for name, shape in raw.items()}
