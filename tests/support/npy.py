"""Arrays and chunk files for tests."""

import math

import numpy as np

import shardpipes as sp
from support.internals import dataset_of


def values(shape, dtype="f4"):
    """An array whose elements differ, as far as its dtype allows."""
    numbers = np.arange(math.prod(shape)).reshape(shape)
    if np.dtype(dtype) == np.float16:
        numbers %= 2039
    kind = np.dtype(dtype).kind
    return (numbers % 3 if kind == "b" else numbers * (1 + 2j) if kind == "c" else numbers).astype(
        dtype
    )


def chunks(folder, array, counts, order="C"):
    """Save `array` as files of these row counts, and list them."""
    folder.mkdir(exist_ok=True)
    for number, part in enumerate(np.split(array, np.cumsum(counts)[:-1])):
        np.save(folder / f"{number}.npy", np.asarray(part, order=order))
    return list(sp.list_shards(folder))


def open_npy(source, *arguments, **options):
    return dataset_of(sp.list_shards(source).read_npy(*arguments, **options))


def take(dataset, ids):
    keys = np.random.default_rng(1).integers(1 << 64, size=len(ids), dtype=np.uint64)
    return dataset.take(np.array(ids, np.int64), keys)
