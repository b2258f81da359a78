"""Arrays and chunk files for tests."""

import math

import numpy as np

from shardpipes._util.randomness import scramble
from shardpipes.storage import list_files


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
    return list_files(folder)


def take(dataset, ids):
    return dataset.take(np.array(ids, np.int64), scramble(np.arange(len(ids)), 1))
