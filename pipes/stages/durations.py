"""The durations of audio files, read from their headers."""

from __future__ import annotations

import warnings
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .._util.arrays import Ints
from ..codecs.audio import HEADERS, open_sound
from ..codecs.decoder import is_bad_data
from ..core.dataset import Column, Measure
from ..core.lazy import MISSING
from ..errors import DataError
from ..storage.source import UnreadableError

_STEP = 256


def _headers(column: Column, ids: Ints) -> Ints:
    """Read each file's number of frames and its sample rate. Both are 0 for a bad file."""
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


SOUND_HEADERS = Measure(_headers, HEADERS)


def seconds_of(found: Ints, name: Any) -> NDArray[np.float64]:
    """Convert the results of `SOUND_HEADERS` to seconds. Bad files give NaN and a warning."""
    frames, rate = found.reshape(-1, 2).T
    if len(bad := np.flatnonzero(rate == 0)):
        problem = f"field {name!r} holds no whole sound file"
        if len(bad) == len(rate):
            raise DataError(f"{problem} in any sample. Decode one with Audio() to see why.")
        warnings.warn(
            f"{problem} in {len(bad):,} of {len(rate):,} samples, whose durations are NaN. The "
            f"first is at position {bad[0]}; decode it with Audio() to see why.",
            stacklevel=3,
        )
    return np.asarray(frames / np.where(rate, rate, np.nan))
