"""Reads rows of the tables that formats store in their files, without loading whole tables."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .._util.arrays import Ints
from ..storage import File, Files, Spans

_SCAN_BYTES = 4 << 20


def spans_of(files: Files, file: Ints, offset: Ints, size: int) -> Spans:
    """Make spans that all have the same size."""
    return Spans(files, file, offset, np.full(len(file), size))


def read_rows(files: Files, file: Ints, offset: Ints, dtype: np.dtype[Any]) -> NDArray[Any]:
    """Read one value of `dtype` at each (file, offset)."""
    out = np.empty((len(file), dtype.itemsize), np.uint8)
    spans = spans_of(files, file, offset, dtype.itemsize)
    if out.size and not files[int(file[0])].is_mapped:
        spans.prefetch()  # sends the requests concurrently
    spans.gather(out)
    return np.frombuffer(out, dtype) if dtype.itemsize else np.zeros(len(file), dtype)


def scan_rows(
    file: File, offset: int, count: int, dtype: np.dtype[Any]
) -> Iterator[tuple[int, NDArray[Any]]]:
    """Yield a table in parts of a few megabytes, each with the index of its first row."""
    step = max(1, _SCAN_BYTES // dtype.itemsize)
    for first in range(0, count, step):
        size = min(step, count - first) * dtype.itemsize
        yield first, np.frombuffer(file.read(offset + first * dtype.itemsize, size), dtype)
