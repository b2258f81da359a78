"""Stored texts, decoded many at a time."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, pairwise
from typing import Any

from .columns import Blobs
from .lazy import MISSING

_STEP, _STEP_BYTES = 1024, 1 << 20


@dataclass(frozen=True)
class Texts(Blobs):
    """Where `decode` raises ValueError, the column's own parser takes one value at a time."""

    decode: Callable[[Iterator[memoryview], int], list[str]]
    """From the stored bytes of some values and their count, to those values."""

    def __iter__(self) -> Iterator[Any]:
        step = max(1, min(_STEP, _STEP_BYTES * len(self) // max(1, int(self.spans.size.sum()))))
        if len(self) and self.spans.files[self.spans.file.item(0)].address is None:
            return super().__iter__()  # no batch must wait for the bytes of later ones
        return chain.from_iterable(
            self.slice(at, at + step)._all() for at in range(0, len(self), step)
        )

    def borrow(self) -> Iterator[Any]:
        return iter(self)

    def stack(self) -> Any:
        return next(self.stacks([0, len(self)]))

    def stacks(self, bounds: Sequence[int], fields: int = 1) -> Iterator[Any]:
        for start, stop in pairwise(bounds):
            texts = self.slice(start, stop)
            yield texts._all() if texts.complete else [None if v is MISSING else v for v in texts]

    @property
    def complete(self) -> bool:
        return bool(self.spans.size.min(initial=0) >= 0)

    def _all(self) -> list[Any]:
        if self.complete:
            with contextlib.suppress(ValueError):
                return self.decode(self.spans.memoryviews(), len(self))
        return list(Blobs.__iter__(self))
