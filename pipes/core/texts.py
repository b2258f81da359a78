"""Decodes stored texts many at a time."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, islice, pairwise
from typing import Any

from .columns import Blobs
from .lazy import MISSING


@dataclass(frozen=True)
class Texts(Blobs):
    """Blobs of text. If `decode` raises ValueError, the column parses them one at a time."""

    decode: Callable[[Iterator[memoryview], int], list[str]]
    """Turns the stored bytes of some values, and their count, into those values."""

    def __iter__(self) -> Iterator[Any]:
        if not (step := self.spans.count_ahead()):
            return super().__iter__()
        steps = range(0, len(self), step)
        return chain.from_iterable(self.slice(at, at + step)._all() for at in steps)

    def borrow(self) -> Iterator[Any]:
        return iter(self)

    def stack(self) -> Any:
        return [None if value is MISSING else value for value in self._all()]

    def stacks(self, bounds: Sequence[int], fields: int = 1) -> Iterator[Any]:
        texts = self.slice(bounds[0], bounds[-1])
        if not (texts._are_present() and texts.spans.count_ahead()):
            return super().stacks(bounds)
        values = iter(texts)
        return (list(islice(values, stop - start)) for start, stop in pairwise(bounds))

    def _are_present(self) -> bool:
        return bool(self.spans.size.min(initial=0) >= 0)

    def _all(self) -> Iterable[Any]:
        if self._are_present():
            with contextlib.suppress(ValueError):
                return self.decode(self.spans.memoryviews(), len(self))
        return Blobs.__iter__(self)
