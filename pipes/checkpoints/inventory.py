"""The files and selections in a checkpoint, to replay its order when some of them are gone."""

from __future__ import annotations

import base64
import json
import zlib
from collections import Counter
from dataclasses import dataclass, field, fields, replace
from functools import cached_property, lru_cache
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import xxhash

from .._util.arrays import Ints, ranges, starts_of
from .._util.randomness import derive
from ..core.plan import Context
from ..core.readahead import ReadHints
from ..errors import UsageError
from ..stages.node import Node, linearize, rebase
from ..stages.pack import Pack
from ..stages.segments import ROWS, file_starts, segment_starts, selections
from ..stages.selection import Select
from ..stages.sources import Items, Read, ShardList
from ..storage.shard import name_of

_MOST_RUNS = 1024  # the most runs of dropped samples that a checkpoint lists
_KEY = (1 << 32) - 1


class FileSegment(NamedTuple):
    """A range of a file's samples, identified independently of the other files."""

    name: str
    size: int
    samples: int
    twin: int
    """How many earlier files have the same name, size and number of samples."""
    first: int


class SegmentGroup(NamedTuple):
    """One segment, or several that were packed together. Its items depend on no others."""

    segments: tuple[FileSegment, ...]
    length: int | None
    key: int | None
    """A hash of the lengths of its packed documents."""


@dataclass(frozen=True, eq=False)
class Inventory:
    """The files of a fixed chain, and the items that it makes of them."""

    identity: int
    columns: list[str]
    names: list[str]
    sizes: list[int]
    counts: list[int]
    kept: list[int]
    """For each segment, how many of its samples are selected."""
    digests: list[int]
    """For each partly selected segment, a hash of the selected rows."""
    dropped: list[list[int]]
    """The segment, first row and count of each run that the last selections drop, if few runs."""
    block: int
    stored_bytes: int
    blocks: list[int] | None
    overflow: str | None = None
    """The `overflow` rule with which documents were packed. None without packing."""
    has_prompts: bool = False
    runs: list[list[int]] = field(default_factory=list)
    """For each packed part: its number of segments, its number of rows, and its key."""
    tokens: list[int] = field(default_factory=list)
    """The number of tokens in each segment, for `mode="concat"`."""

    @cached_property
    def text(self) -> str:
        content = json.dumps([getattr(self, f.name) for f in fields(self)], separators=(",", ":"))
        return base64.b64encode(zlib.compress(content.encode(), 9)).decode()

    @cached_property
    def key(self) -> str:
        return f"{derive(self.text):016x}"

    @staticmethod
    @lru_cache(16)
    def parse(text: str) -> Inventory:
        return Inventory(*json.loads(zlib.decompress(base64.b64decode(text))))

    @cached_property
    def files(self) -> list[tuple[str, int, int]]:
        return list(zip(self.names, self.sizes, self.counts, strict=True))

    @cached_property
    def segments(self) -> dict[FileSegment, int]:
        """A map from each segment to its index."""
        found: dict[FileSegment, int] = {}
        twins: Counter[tuple[str, int, int]] = Counter()
        for file in self.files:
            for first in range(0, file[2], ROWS):
                found[FileSegment(*file, twins[file], first)] = len(found)
            twins[file] += 1
        return found

    def selection(self, segment: FileSegment) -> tuple[int, int]:
        """Return the number of selected samples in a segment, and a hash of their rows."""
        number = self.segments.get(segment)
        return (0, 0) if number is None else (self.kept[number], self.digests[number])

    @cached_property
    def parts(self) -> list[SegmentGroup]:
        used = [segment for segment, number in self.segments.items() if self.kept[number]]
        if self.overflow is None:
            return [SegmentGroup((segment,), self.selection(segment)[0], 0) for segment in used]
        spans = pairwise(starts_of([run[0] for run in self.runs]).tolist())
        return [
            SegmentGroup(tuple(used[a:b]), *run[1:])
            for (a, b), run in zip(spans, self.runs, strict=True)
        ]

    @cached_property
    def starts(self) -> Ints:
        """The index of each part's first item, followed by the total number of items."""
        return starts_of([part.length for part in self.parts])

    @cached_property
    def hints(self) -> ReadHints:
        """The read hints that decide the order of the items."""
        starts = None if self.blocks is None else starts_of(self.blocks)
        return ReadHints(self.block, starts, stored_bytes=self.stored_bytes)


class FixedChain:
    """The current fixed chain: a source, selections of its samples, and perhaps `pack`."""

    def __init__(self, fixed: Node, documents: Node, selects: list[Select]) -> None:
        self.fixed, self._selects = fixed, selects
        self.pack = fixed if isinstance(fixed, Pack) else None
        self.source, stages = linearize(documents)
        self.maps = [stage for stage in stages if stage.facts.one_to_one]
        self.samples = rebase(self.source, self.maps)
        """All samples of the source, whether selected or not."""
        self._starts = [segment_starts(self.source, selects[:n]) for n in range(len(selects) + 1)]

    @staticmethod
    def of(fixed: Node) -> FixedChain | None:
        documents = fixed.upstream if isinstance(fixed, Pack) else fixed
        if (selects := selections(documents)) is None or isinstance(next(fixed.nodes()), ShardList):
            return None
        return FixedChain(fixed, documents, selects)

    @cached_property
    def inventory(self) -> Inventory:
        source, hints = self.source, self.fixed.plan(Context()).hints
        assert isinstance(source, Items | Read)
        counts = np.diff(file_starts(source)).tolist()
        shards = source.shards if isinstance(source, Read) else ()
        if len(shards) == len(counts):
            names, sizes = list(map(name_of, shards)), [shard.size for shard in shards]
        else:
            names, sizes = [""], [source.identity() & _KEY]
        kept, whole = np.diff(self._starts[-1]), np.diff(self._starts[0])
        digests = [0] * len(kept)
        for number in np.flatnonzero((kept > 0) & (kept < whole)).tolist():
            digests[number] = _digest(self._rows(number, len(self._selects)))
        inventory = Inventory(
            source.identity(),
            sorted(source.traits.fields),
            names,
            sizes,
            counts,
            kept.tolist(),
            digests,
            self._dropped(),
            hints.block,
            hints.stored_bytes,
            None if hints.block_starts is None else np.diff(hints.block_starts).tolist(),
        )
        if not self.pack:
            return inventory
        firsts, rows, keys = self.pack.runs()
        counts = np.diff(np.unique(self._starts[-1]).searchsorted(firsts)).tolist()
        return replace(
            inventory,
            overflow=self.pack.layout.rule.overflow,
            has_prompts=self.pack.has_prompts,
            runs=list(map(list, zip(counts, rows, keys, strict=True))),
            tokens=self.pack.layout.tokens.tolist() if self.pack.mode == "concat" else [],
        )

    def first_sample(self, segment: FileSegment) -> int:
        return int(self._starts[0][self.inventory.segments[segment]])

    def _rows(self, number: int, level: int) -> Ints:
        """The rows of a segment that the first `level` selections keep."""
        ids = np.arange(*self._starts[level][number : number + 2])
        for select in reversed(self._selects[:level]):
            ids = select.indexes[ids].astype(np.int64)
        rows: Ints = ids - self._starts[0][number]
        return rows

    def _dropped(self) -> list[list[int]]:
        """List the runs of samples that the last selections drop, for as many of them as fit."""
        found: list[list[int]] = []
        kept = np.diff(self._starts[-1])
        for level in reversed(range(len(self._selects))):
            runs: list[list[int]] = []
            for n in np.flatnonzero((kept > 0) & (kept < np.diff(self._starts[level]))).tolist():
                rows = np.setdiff1d(self._rows(n, level), self._rows(n, len(self._selects)), True)
                firsts = np.flatnonzero(np.diff(rows, prepend=-2) > 1)
                if len(runs) + len(firsts) > _MOST_RUNS:
                    return found
                runs += [[n, int(run[0]), len(run)] for run in np.split(rows, firsts[1:])]
            found = runs
        return found

    def rows(self, inventory: Inventory, segment: FileSegment) -> Ints:
        """The rows of a segment that `inventory` selected. The segment must still be there."""
        count, digest = inventory.selection(segment)
        if not digest:
            return np.arange(count)
        runs = [run[1:] for run in inventory.dropped if run[0] == inventory.segments[segment]]
        firsts, counts = np.array(runs, np.int64).reshape(-1, 2).T
        dropped = ranges(firsts, starts_of(counts))
        for level in range(len(self._selects) + 1):
            rows = np.setdiff1d(self._rows(self.inventory.segments[segment], level), dropped, True)
            if len(rows) == count and _digest(rows) == digest:
                return rows
        raise UsageError(
            f"the checkpoint chose other samples of {segment.name or 'the data'}, too many to "
            "list. Keep its select(), where() and random_split() stages as they were, and drop "
            "more with another stage after them."
        )

    def check_follows(self, old: Inventory) -> None:
        """Raise unless this data differs from `old` only in its files and its selection."""
        new = self.inventory
        if old.columns != new.columns:
            raise UsageError(f"the checkpoint reads the fields {old.columns}, not {new.columns}")
        before, after = Counter(old.files), Counter(new.files)
        gone, added = before - after, after - before
        if "" in (*old.names, *new.names) and gone:
            raise UsageError(
                "the data has changed, and its items do not belong to single files, as with "
                "windows, lists, folders of images and a cache() of chosen samples. Keep it as it "
                "was, and drop items with select(). Add new data as another named input of mix()."
            )
        if gone == before or (old.identity != new.identity and old.files == new.files):
            raise UsageError(
                "the checkpoint is of other data: none of its files is known to remain"
            )
        if changed := {file[0] for file in gone} & {file[0] for file in added}:
            raise UsageError(
                f"{min(changed)} has changed since the checkpoint, so its used samples are "
                "unknown. Restore it or leave it out, and write new samples to new files."
            )
        if unclear := [file for file in gone + added if before[file] and after[file]]:
            raise UsageError(
                f"several files are named {unclear[0][0]} and have one size, so the checkpoint "
                "cannot tell which came or went. Keep them listed, and drop one with select()."
            )


def _digest(rows: Ints) -> int:
    return xxhash.xxh3_64_intdigest(rows.astype("<u4").data) & _KEY or 1
