"""Caches the results of a `Measure` on the machine."""

from __future__ import annotations

import os
from collections.abc import Iterable
from typing import Any, BinaryIO

import numpy as np
import xxhash
from numpy.typing import NDArray

from .._util.arrays import Ints, groups, place
from ..core.dataset import Dataset, Measure
from ..errors import DataError
from ..formats.files.columns import FileColumn
from ..storage.cache import Cache, key_of
from ..storage.shard import open_file

_FILES = 4096  # files of a file list per cache entry


def measured(
    measure: Measure, dataset: Dataset, name: str, ids: Ints, cache: Cache
) -> NDArray[Any]:
    """Measure a column. If the measure has a key, do so for whole shards and cache the results."""
    column, starts = dataset.columns[name], dataset.starts
    if measure.key is None or not len(ids):
        return measure.of(column, ids)
    if isinstance(column, FileColumn):
        starts = np.append(np.arange(0, len(dataset), _FILES), len(dataset))
    elif len(starts) != len(dataset.shards) + 1:
        return measure.of(column, ids)
    part, row = place(starts, ids)
    found = np.empty((0, 0), np.int64)
    for number, where in groups(part):
        samples = np.arange(starts[number], starts[number + 1])
        if isinstance(column, FileColumn):
            key = key_of(measure.key, stamp_of_files(map(column.path, samples.tolist())))
        else:
            stamp = open_file(dataset.shards[number]).stamp
            key = key_of(measure.key, stamp, name, dataset.identity, int(starts[number]))

        def make(out: BinaryIO, samples: Ints = samples) -> None:
            out.write(measure.of(column, samples).astype("<i8").tobytes())

        values = np.frombuffer(cache.get(key, make).data, "<i8").reshape(len(samples), -1)
        found = found if len(found) else np.empty((len(ids), values.shape[1]), np.int64)
        found[where] = values[row[where]]
    return found


def stamp_of_files(paths: Iterable[str]) -> int:
    """Make a key that changes when one of these files is modified."""
    digest = xxhash.xxh3_128()
    for path in paths:
        try:
            status = os.stat(path)
        except OSError as error:
            raise DataError(
                f"{path} cannot be read: {error.strerror}. Restore or remove it."
            ) from error
        digest.update(
            ascii((path, status.st_size, status.st_mtime_ns, status.st_ctime_ns)).encode()
        )
    return digest.intdigest()
