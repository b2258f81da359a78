"""Assigns pieces of documents to packed rows, using only the documents' lengths.

Documents are planned a section at a time, so planning takes little memory. A section of a large
dataset is kept in the machine's cache, under a hash of its lengths, where all ranks and workers map
it. Best fit ends a section with its file, so that the rows of a file do not depend on the others.
Checkpoints store positions, so the rows that these functions give must never change.
"""

from __future__ import annotations

from bisect import bisect_left, insort
from collections.abc import Callable, Iterator
from dataclasses import astuple, dataclass, replace
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import xxhash
from numpy.typing import NDArray

from .._util.arrays import Bytes, Ints, groups, place, ranges, starts_of
from .._util.randomness import derive
from ..errors import DataError
from ..storage.cache import Cache, key_of

_VERSION = 1  # of the cache entries' format
_SECTION = 1 << 17  # most documents in a section
_SCAN = 1 << 14  # lengths read at once
_RUN_ROWS = (8, 4096)  # limits on the minimum rows of a run of files; it grows with the file count
_UNCACHED = 1 << 15  # up to this many documents, each rank plans and pickles to its workers
_FEW = 1 << 13  # up to this many pieces are packed one at a time
_GROUP_ROWS = 512  # enough to fill rows well, and few enough to read their documents together

Table = NDArray[np.uint32]


class Section(NamedTuple):
    """The packed rows of a range of adjacent documents."""

    pieces: Table
    """For each piece: its document, its offset there, its size, and the document's length."""
    rows: NDArray[Any]
    """The index of each row's first piece, followed by the number of pieces."""
    blocks: NDArray[Any]
    """The first row of each group of rows whose documents are stored together."""

    def encode(self) -> bytes:
        counts = np.array([self.pieces.size, len(self.rows)])
        return b"".join(part.astype("<u4", copy=False).data for part in (counts, *self))

    @staticmethod
    def decode(data: Bytes) -> Section:
        numbers = data.view("<u4")
        pieces, rows, blocks = np.split(numbers[2:], np.cumsum(numbers[:2]))
        return Section(pieces.reshape(-1, 4), rows, blocks)


@dataclass(frozen=True)
class Rule:
    """The settings that decide how documents are packed into rows."""

    length: int
    mode: str
    overflow: str

    def sizes(self, lengths: Table) -> Ints:
        """Return the number of tokens to pack from each document."""
        sizes = lengths.astype(np.int64)
        if self.overflow != "split":
            sizes[sizes > self.length] = self.length if self.overflow == "truncate" else 0
        return sizes

    def section(self, lengths: Table, skip: int) -> Section:
        """Pack documents of these lengths into rows, skipping the first `skip` tokens."""
        sizes = self.sizes(lengths)
        sizes[0] -= skip
        # The offset in its row at which each document starts, which decides where it is cut.
        phase = (np.cumsum(sizes) - sizes) % self.length if self.mode == "concat" else 0
        counts = -(-(phase + sizes) // self.length) * (sizes > 0)
        pieces = np.empty((counts.sum(), 4), np.uint32)
        pieces[:, 0] = document = np.repeat(np.arange(len(sizes), dtype=np.int32), counts)
        pieces[:, 3] = lengths[document]
        cut = np.repeat((counts - np.cumsum(counts)) * self.length - phase, counts)
        cut += np.arange(0, len(cut) * self.length, self.length)
        pieces[:, 1] = cut.clip(0)
        pieces[:, 2] = np.minimum(cut + self.length, sizes[document]) - pieces[:, 1]
        pieces[: counts[0], 1] += skip
        if self.mode == "concat":
            rows = np.append(np.flatnonzero(cut >= 0), len(cut))
            return Section(pieces, rows, np.arange(0, len(rows) - 1, _GROUP_ROWS))
        del counts, cut, document, sizes
        firsts = _group(pieces[:, 2], self.length)
        order, rows = _best_fit(pieces[:, 2], firsts, self.length)
        return Section(pieces.take(order, axis=0), rows, np.searchsorted(rows, firsts[:-1]))


def _group(sizes: Table, length: int) -> Ints:
    """Cut pieces into groups of at least `_GROUP_ROWS` rows. Return the groups' bounds."""
    # Large pieces count for less, since it takes more of them to find some that fit together.
    ends = starts_of(np.minimum(sizes, -(-length // 4)))
    count = max(1, int(ends[-1]) // (length * _GROUP_ROWS))
    return np.unique(np.searchsorted(ends, np.arange(count + 1) * ends[-1] // count))


def _best_fit(sizes: Table, firsts: Ints, length: int) -> tuple[Ints, Ints]:
    """Pack each group. Return the order of the pieces, and where each row starts in it.

    A row takes the position of its longest piece, so the rows are not sorted by length.
    """
    if not len(sizes):
        return np.empty(0, np.int64), np.zeros(1, np.int64)
    room = (length - sizes).astype(np.uint16 if length < 1 << 15 else np.uint32)
    order = np.concatenate([a + room[a:b].argsort(kind="stable") for a, b in pairwise(firsts)])
    bins, runs = (_in_runs if len(sizes) > _FEW else _singly)(
        sizes[order].astype(room.dtype), firsts, length
    )
    starts = starts_of(runs)[:-1]
    _, opening, which = np.unique(bins, return_index=True, return_inverse=True)
    places = order[starts[opening]][which]
    by_row = np.argsort(places, kind="stable")
    bounds = starts_of(runs[by_row])
    rows = np.append(bounds[:-1][np.diff(places[by_row], prepend=-1) > 0], len(sizes))
    return order[ranges(starts[by_row], bounds)], rows


def _singly(sizes: NDArray[Any], firsts: Ints, length: int) -> tuple[Ints, Ints]:
    """Pack by best-fit decreasing, one piece at a time.

    Return each piece's bin, and run lengths of 1.
    """
    bins: list[int] = []
    for first, stop in pairwise(firsts):
        free: list[tuple[int, int]] = []
        for size in sizes[first:stop].tolist():
            best = bisect_left(free, (size, 0))
            room, number = free.pop(best) if best < len(free) else (length, len(bins))
            insort(free, (room - size, number))
            bins.append(number)
    return np.array(bins), np.ones(len(bins), np.int64)


def _in_runs(sizes: NDArray[Any], firsts: Ints, length: int) -> tuple[Ints, Ints]:
    """Pack by best-fit decreasing, all groups at once. This is faster for many pieces.

    In each step, each group's next piece goes into the fullest bin that has room for it, and so do
    as many of the following pieces as fit there. Return the bin and the length of each such run.
    """
    ends, at, stop = starts_of(sizes), firsts[:-1], firsts[1:]
    # No two bins are both half empty, so there are fewer than twice the ideal count.
    most = 2 * int(np.diff(ends[firsts]).max()) // length + 2
    free, offsets = np.full((len(at), most), length, sizes.dtype), np.arange(len(at)) * most
    bins, reached, width = [], [at], 1
    while (at < stop).any():
        # Where the piece does not fit, the difference wraps around to a large number.
        best = (free[:, :width] - sizes.take(at, mode="clip")[:, None]).argmin(axis=1)
        width = max(width, int(best.max()) + 2)
        best += offsets
        limit = ends[at] + free.take(best)
        at = np.minimum(ends.searchsorted(limit, "right") - 1, stop)
        free.put(best, limit - ends[at])
        bins.append(best)
        reached.append(at)
    runs = np.diff(reached, axis=0).T
    return np.transpose(bins)[runs > 0], runs[runs > 0]


class _SectionInput(NamedTuple):
    """The documents of a section, the tokens skipped in the first, and the section's key."""

    documents: range
    skip: int
    key: int


class PackLayout:
    """The rows of a whole dataset.

    Args:
        lengths_of: Gives the lengths of some documents, by their numbers.
        cuts: The first document of each segment of the files, and the count of all.
        cache: Opens the cache, if it is needed.
    """

    def __init__(
        self,
        rule: Rule,
        lengths_of: Callable[[Ints], Ints],
        cuts: Ints,
        cache: Callable[[], Cache | None],
    ) -> None:
        self.rule, self._lengths_of, self._cuts = rule, lengths_of, cuts
        self._others: dict[tuple[str, bool], PackLayout] = {}
        self._cache = cache() if (count := int(cuts[-1])) > _UNCACHED else None
        self._sources: list[_SectionInput] = []
        self._sections: dict[int, Section] = {}
        self.empty = 0
        """How many documents have no tokens."""
        self.tokens = np.zeros(len(cuts) - 1, np.int64)
        """The number of tokens in each segment, for `mode="concat"`."""
        self._runs = [0]  # the first section of each independently packed run
        counts: list[int] = []
        blocks: list[Ints] = []
        ends = np.unique(cuts if rule.mode == "best_fit" else cuts[[0, -1]])
        least = rule.length * int(np.clip(len(ends) // 4, *_RUN_ROWS))
        first = skip = room = 0
        while first < count:
            lengths, room = self._read_section(first, ends, room or least)
            source = _SectionInput(
                range(first, first + len(lengths)), skip, self._key(lengths, skip)
            )
            self._sources.append(source)
            self._runs += [] if room else [len(self._sources)]
            section = self._section(len(counts), lengths)
            rows, first, skip = len(section.rows) - 1, source.documents.stop, 0
            if rule.mode == "concat" and first < count and rows > 1:
                rows -= 1  # the next section starts with this unfinished row
                document, skip = section.pieces[section.rows[rows], :2].tolist()
                first = source.documents.start + document
            lengths = lengths[: first - source.documents.start]
            self.empty += int((lengths == 0).sum())
            if rule.mode == "concat":
                sums = starts_of(rule.sizes(lengths))
                self.tokens += np.diff(sums[(cuts - source.documents.start).clip(0, len(lengths))])
            blocks.append(sum(counts) + section.blocks.astype(np.int64))
            counts.append(rows)
        self._starts = starts_of(counts)
        self.block_starts: Ints = np.unique(np.concatenate([*blocks, [0, len(self)]]))

    def __len__(self) -> int:
        return int(self._starts[-1])

    def _read_section(self, first: int, ends: Ints, room: int) -> tuple[Table, int]:
        """Read documents' lengths up to the first of `ends` that fills `room`, or a full section.

        Return the lengths, and the room that is left in their run: 0 if the run has ended.
        """
        found, stop = [], first
        while stop < first + _SECTION:
            end = int(ends[ends.searchsorted(stop, "right")])
            found.append(self._read(range(stop, stop := min(end, first + _SECTION))))
            room -= int(found[-1].sum(dtype=np.int64))
            if stop == ends[-1] or (stop == end and room <= 0):
                return np.concatenate(found), 0
        return np.concatenate(found), room or -1

    def varied(self, overflow: str, across_files: bool = False) -> PackLayout:
        """Return the layout with another `overflow`, or packed across the bounds of files."""
        across_files &= len(self._cuts) > 2 and self.rule.mode == "best_fit"
        if overflow == self.rule.overflow and not across_files:
            return self
        if (key := (overflow, across_files)) not in self._others:
            rule = replace(self.rule, overflow=overflow)
            cuts = self._cuts[[0, -1]] if across_files else self._cuts
            self._others[key] = PackLayout(rule, self._lengths_of, cuts, lambda: self._cache)
        return self._others[key]

    def runs(self) -> tuple[list[int], Ints, list[int]]:
        """Return each independently packed run's first document, first row and key."""
        firsts = [self._sources[number].documents.start for number in self._runs[:-1]]
        keys = [derive(*(s.key for s in self._sources[a:b])) >> 32 for a, b in pairwise(self._runs)]
        return [*firsts, int(self._cuts[-1])], self._starts[self._runs], keys

    def identity(self) -> int:
        return derive(*(source.key for source in self._sources))

    def pieces(self, rows: Ints) -> tuple[Ints, Ints]:
        """Return the pieces of these rows, as in `Section`, and the index of each row's first."""
        numbers, within = place(self._starts, rows)
        firsts, counts = np.empty_like(rows), np.empty_like(rows)
        for number, where in groups(numbers):
            section = self._section(number)
            firsts[where] = section.rows[within[where]]
            counts[where] = section.rows[within[where] + 1] - firsts[where]
        bounds = starts_of(counts)
        wanted = ranges(firsts, bounds)
        pieces = np.empty((len(wanted), 4), np.int64)
        for number, where in groups(np.repeat(numbers, counts)):
            pieces[where] = self._sections[number].pieces[wanted[where]]
            pieces[where, 0] += self._sources[number].documents.start
        return pieces, bounds

    def rows_of_cut_documents(self) -> Iterator[Ints]:
        """Yield, for each section, the rows that hold no whole document."""
        for number, (first, stop) in enumerate(pairwise(self._starts.tolist())):
            pieces, rows, _ = self._section(number)
            whole = starts_of(pieces[:, 2] == pieces[:, 3])[rows[: stop - first + 1]]
            yield first + np.flatnonzero(np.diff(whole) == 0)

    def _read(self, documents: range) -> Table:
        lengths = np.empty(len(documents), "<u4")
        for at in range(0, len(lengths), _SCAN):
            ids = documents[at : at + _SCAN]
            lengths[at : at + _SCAN] = found = self._lengths_of(np.arange(ids.start, ids.stop))
            if found.max() >> 32:
                raise DataError(
                    f"document {ids[found.argmax()]} has {found.max()} tokens, and the limit of "
                    "pack() is 2**32 - 1. Cut it when you write it."
                )
        return lengths

    def _key(self, lengths: Table, skip: int) -> int:
        """Hash everything that determines a section's rows."""
        return key_of(*astuple(self.rule), skip, xxhash.xxh3_128_intdigest(lengths.data))

    def _section(self, number: int, lengths: Table | None = None) -> Section:
        if number in self._sections:
            return self._sections[number]
        source = self._sources[number]

        def make() -> Section:
            # Only a worker whose entry was evicted must read the lengths again.
            known = self._read(source.documents) if lengths is None else lengths
            if self._key(known, source.skip) != source.key:
                raise DataError("documents changed in length after pack(); build the pipe again")
            return self.rule.section(known, source.skip)

        if self._cache is None:
            return self._sections.setdefault(number, make())
        entry = key_of("pack", _VERSION, source.key)
        found = self._cache.get(entry, lambda out: out.write(make().encode()))
        data = np.frombuffer(found.data, np.uint8)
        return self._sections.setdefault(number, Section.decode(data))

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_sections": {}} if self._cache else vars(self)
