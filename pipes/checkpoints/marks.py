"""Large sets of positions, stored in at most a byte per position."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from .._util.arrays import Bytes, Ints, groups

Mask = NDArray[np.bool_]

_PAGE_BITS = 16
_PAGE = 1 << _PAGE_BITS
_BITS = np.unpackbits(np.arange(256, dtype=np.uint8)[:, None], axis=1)
_COUNTS = _BITS.sum(axis=1, dtype=np.uint8)
_PLACES = np.argsort(1 - _BITS, axis=1, kind="stable")


class Bits:
    """The positions of the set bits, as a sequence."""

    def __init__(self, packed: Bytes) -> None:
        self._packed = packed
        self._before = np.zeros(len(packed) + 1, np.min_scalar_type(8 * len(packed)))
        for at in range(0, len(packed), _PAGE):
            counts = _COUNTS[packed[at : at + _PAGE]].cumsum(dtype=self._before.dtype)
            self._before[at + 1 :][:_PAGE] = self._before[at] + counts

    def __len__(self) -> int:
        return int(self._before[-1])

    def at(self, indexes: Ints) -> Ints:
        found = self._before.searchsorted(indexes.astype(self._before.dtype), "right") - 1
        within = indexes - self._before[found].astype(np.int64)
        return 8 * found + _PLACES[self._packed[found], within]

    def count_below(self, position: int) -> int:
        byte, bit = divmod(position, 8)
        return int(self._before[byte]) + int(_BITS[self._packed[byte : byte + 1], :bit].sum())


class Marks:
    """The used positions: all below `start`, and some after it."""

    def __init__(self, start: int = 0) -> None:
        self.start = start
        self._pages: dict[int, Mask] = {}

    def add(self, positions: Ints) -> None:
        for number, where in groups(positions >> _PAGE_BITS):
            if number not in self._pages:
                self._pages[number] = np.zeros(_PAGE, bool)
            self._pages[number][positions[where] & (_PAGE - 1)] = True
        self.add_below(self.start)

    def add_below(self, stop: int) -> None:
        """Mark all positions below `stop`, and move `start` to the first one that is unused."""
        if stop > self.start:
            self.start = stop
            self._pages = {n: page for n, page in self._pages.items() if n >= stop >> _PAGE_BITS}
        while (page := self._pages.get(number := self.start >> _PAGE_BITS)) is not None:
            rest = page[self.start & (_PAGE - 1) :]
            if not rest[first := int(rest.argmin())]:
                self.start += first
                return
            self.start += len(rest)
            del self._pages[number]

    def chunks(self, first: int) -> Iterator[Ints]:
        """Yield the used positions from `first` on, in chunks of bounded size."""
        for at in range(first, self.start, _PAGE):
            yield np.arange(at, min(at + _PAGE, self.start))
        for number, page in sorted(self._pages.items()):
            found = number * _PAGE + np.flatnonzero(page)
            if len(found := found[found >= max(first, self.start)]):
                yield found

    def unused(self) -> Unused:
        end = max((int(chunk[-1]) + 1 for chunk in self.chunks(self.start)), default=self.start)
        packed, blank = [np.empty(0, np.uint8)], np.zeros(_PAGE, bool)
        for at in range(first := self.start & -_PAGE, end, _PAGE):
            free = ~self._pages.get(at >> _PAGE_BITS, blank)[: end - at]
            free[: max(0, self.start - at)] = False
            packed.append(np.packbits(free))
        return Unused(first, Bits(np.concatenate(packed)), end)


class Unused:
    """The positions that are not used, as an endless sequence. From `end` on, none is used."""

    def __init__(self, first: int, gaps: Bits, end: int) -> None:
        self._first, self._gaps, self.end = first, gaps, end

    def at(self, indexes: Ints) -> Ints:
        positions, early = indexes + (self.end - len(self._gaps)), indexes < len(self._gaps)
        positions[early] = self._first + self._gaps.at(indexes[early])
        return positions

    def count_below(self, position: int) -> int:
        within = max(0, min(position, self.end) - self._first)
        return self._gaps.count_below(within) + max(0, position - self.end)
