"""How long sound files are, read from their headers and kept in the machine's cache."""

from __future__ import annotations

import os
import warnings
from typing import Any, BinaryIO

import numpy as np
import xxhash
from numpy.typing import NDArray

from .._util.arrays import Ints, groups, place
from ..codecs.audio import open_sound
from ..codecs.decoder import is_bad_data
from ..core.dataset import Column, Dataset
from ..core.lazy import MISSING
from ..errors import DataError
from ..formats.files.columns import FileColumn
from ..storage.cache import Cache, key_of
from ..storage.shard import open_file
from ..storage.source import UnreadableError

_LABEL = "sound-headers-v1"  # for each sample, its length and its rate as little-endian int64
_STEP = 256


def headers(column: Column, ids: Ints) -> Ints:
    """A `Measure`: each file's samples of one channel and its rate. Both are 0 if it is bad."""
    found = np.zeros((len(ids), 2), np.int64)
    for start in range(0, len(ids), _STEP):
        some = ids[start : start + _STEP]
        values = column.take(some, some.astype(np.uint64)).seekable()
        values.prefetch()
        for row, value in enumerate(values.borrow(), start):
            try:
                if value is not MISSING:
                    sound = open_sound(value)
                    found[row] = sound.frames, sound.rate
            except Exception as error:
                if isinstance(error, UnreadableError) or not is_bad_data(error):
                    raise
    return found


def kept_headers(dataset: Dataset, name: str, ids: Ints, cache: Cache) -> Ints:
    """`headers`, found for a whole shard by the first process of the machine that asks."""
    column, starts = dataset.columns[name], dataset.starts
    if isinstance(column, FileColumn):
        starts = np.append(np.arange(0, len(dataset), 16 * _STEP), len(dataset))
    elif len(starts) != len(dataset.shards) + 1:
        return headers(column, ids)
    part, row = place(starts, ids)
    found = np.empty((len(ids), 2), np.int64)
    for number, where in groups(part):
        samples = np.arange(starts[number], starts[number + 1])
        if isinstance(column, FileColumn):
            key = key_of(_LABEL, _stamp([column.path(sample) for sample in samples.tolist()]))
        else:
            stamp = open_file(dataset.shards[number]).stamp
            key = key_of(_LABEL, stamp, name, dataset.identity, int(starts[number]))

        def make(out: BinaryIO, samples: Ints = samples) -> None:
            out.write(headers(column, samples).astype("<i8").tobytes())

        found[where] = np.frombuffer(cache.get(key, make).data, "<i8").reshape(-1, 2)[row[where]]
    return found


def _stamp(paths: list[str]) -> int:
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


def seconds_of(found: Ints, name: Any) -> NDArray[np.float64]:
    """The durations that `headers` found, with NaN and a warning for the bad files."""
    frames, rate = found.reshape(-1, 2).T
    if len(bad := np.flatnonzero(rate == 0)):
        problem = f"field {name!r} holds no whole WAV, FLAC, MP3, Ogg Vorbis or Opus file"
        if len(bad) == len(rate):
            raise DataError(f"{problem} in any sample. Decode one with Audio() to see why.")
        warnings.warn(
            f"{problem} in {len(bad):,} of {len(rate):,} samples, whose durations are NaN. The "
            f"first is at position {bad[0]}; decode it with Audio() to see why.",
            stacklevel=3,
        )
    return np.asarray(frames / np.where(rate, rate, np.nan))
