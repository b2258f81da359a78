"""Gives stored values to seeking decoders as `Source`s, and prefetches little of each."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from .._util.arrays import Ints
from ..storage import Spans
from ..storage.source import Source
from .lazy import MISSING, Lazy

_END_BYTES = 32 << 10
_SHORT_BYTES = 256 << 10  # a second round trip costs more than this many bytes
_GROUP = 32


def ends(offsets: Ints, sizes: Ints) -> tuple[Ints, Ints]:
    """Choose what to prefetch of these ranges: all of a short one, and both ends of a long one.

    Media files keep their indexes at the ends. The results list all heads, then all tails.
    """
    head = np.where(sizes <= _SHORT_BYTES, sizes, _END_BYTES)
    tail = np.minimum(sizes, _END_BYTES)
    return np.concatenate([offsets, offsets + sizes - tail]), np.concatenate([head, tail])


@dataclass(frozen=True)
class Sources(Lazy):
    """A `Source` for each of `spans`. A negative size means that the sample lacks the field."""

    spans: Spans

    def __len__(self) -> int:
        return len(self.spans)

    def slice(self, start: int, stop: int) -> Lazy:
        return Sources(self.spans[start:stop])

    def __iter__(self) -> Iterator[Any]:
        for start in range(0, len(self), _GROUP):
            spans = self.spans[start : start + _GROUP]
            sizes = spans.size.tolist()
            # Small values are read whole anyway, and checking them together costs less.
            are_small = min(sizes) >= 0 and max(sizes) <= _SHORT_BYTES
            read = functools.cache(lambda spans=spans: list(spans.views())) if are_small else None
            for index, size in enumerate(sizes):
                yield MISSING if size < 0 else Source._of_span(spans, index, read)

    def prefetch(self) -> bool:
        spans = self.spans[np.flatnonzero(self.spans.size > 0)]
        return Spans(
            spans.files, np.tile(spans.file, 2), *ends(spans.offset, spans.size)
        ).prefetch()
