"""Reading ahead: what stages know about the cost of reading, and when they ask for bytes early.

Bytes are requested through `Lazy.prefetch`, in jobs that `Context.read_ahead` runs on a thread.
There are two policies. By default the next chunk of planned items is requested. Where a shuffle
scatters those, each of its windows is requested in file order.
"""

from __future__ import annotations

import functools
import math
import threading
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .._util import cgroups
from .._util.arrays import Ints
from ..storage.remote.file import joined_hints
from .lazy import Lazy

Job = Iterator[None]
"""A read-ahead job. It yields wherever it may be stopped."""

BLOCK_BYTES = 1 << 20  # long enough to read at a disk's full speed, short enough to mix well
MAX_BLOCK = 1024

# Planning costs much the same for one item as for thousands, so it is done for many at a time.
_CHUNK_RANGES = 1 << 14
_CHUNK_INPUTS = 16  # the chunk size grows by its base size for every this many inputs
_LARGEST_CHUNK = 16  # the largest chunk, as a multiple of the base size
_CHUNK_BYTES = 256 << 20
_FIRST_CHUNK = 32  # the first chunk is this much smaller, for a quick first item
_CACHE_SHARE = 16  # each reader has two chunks in flight; most of the cache is for shuffle windows
_HELD_CHUNKS = 3  # the current chunk, the next, and the previous one until it is freed
_RANGE_BYTES = 32 << 10  # roughly the extra bytes read to verify a scattered range

_CACHED_WINDOWS = 2  # the one in use, and the next
_LONGEST_WINDOW = 1 << 21
_PROBES = 8  # samples probed to see whether a window is already in memory
_HEAD_START = 1.0  # most seconds to wait for the first read-ahead job
_PASS_BYTES, _PASS_RANGES = 2 << 30, 1 << 18
_REQUEST_RANGES = 1 << 15
_REQUEST_BYTES = 64 << 20

_memory = functools.cache(cgroups.memory)  # what is read ahead must stay in the page cache


@dataclass(frozen=True)
class ReadHints:
    """Hints on how to read a plan's items efficiently. Most stages pass them on unchanged.

    `block`, `block_starts`, `stored_bytes` and `window` decide orders, so they must not depend on
    the storage. The others only change the speed.
    """

    block: int = 1
    """How many neighbouring items are best read together."""
    block_starts: Ints | None = None
    """The start of each block, followed by the number of items, if blocks are uneven."""
    ranges: int = 1
    """Roughly how many byte ranges an item takes to plan."""
    nbytes: int = 1
    """Roughly how many bytes an item takes to read."""
    cache_bytes: float = math.inf
    """The size of the cache that must hold what is read ahead."""
    requested: bool = False
    """Whether a stage already reads the items ahead."""
    prefetch: float = 0
    """How many items to compute ahead on a thread."""
    inputs: int = 1
    """How many plans are interleaved. Each adds to the time it takes to plan a chunk."""
    held_bytes: float = math.inf
    """How many bytes a process may buffer, where processes share no cache."""
    remote: bool = False
    """Whether each read that was not prefetched costs a network request."""
    stored_bytes: int = 1
    """The bytes that an item takes in the files, with all of its fields."""
    window: int = 0
    """How many items a shuffle should mix at a time, to have enough blocks."""

    def scattered(self) -> ReadHints:
        """Adapt the hints to an order in which adjacent items are not stored together."""
        return replace(self, block=1, block_starts=None, window=0)

    def grouped(self, size: int) -> ReadHints:
        """Adapt the hints to groups of about `size` items, such as batches."""
        return replace(
            self.scattered(),
            ranges=self.ranges * size,
            nbytes=self.nbytes * size,
            stored_bytes=self.stored_bytes * size,
            prefetch=self.prefetch / size,
        )

    def within(self, first: int, count: int) -> ReadHints:
        """Adapt the hints to the `count` items that start at `first`."""
        if self.block_starts is None:
            return self
        return replace(self, block_starts=np.unique(np.clip(self.block_starts - first, 0, count)))

    def at(self, indexes: NDArray[Any], count: int) -> ReadHints:
        """Adapt the hints to the subset at ascending `indexes`, out of `count` items."""
        if (self.block == 1 and self.block_starts is None) or not len(indexes):
            return self.scattered()
        starts = np.arange(0, count, self.block) if self.block_starts is None else self.block_starts
        starts = np.searchsorted(indexes, starts.astype(indexes.dtype))
        starts = np.unique(np.append(starts, len(indexes)))
        return replace(self, block=len(indexes) // (len(starts) - 1), block_starts=starts)

    def prefetching(self, items: float) -> ReadHints:
        return replace(self, prefetch=max(self.prefetch, items))

    @staticmethod
    def joined(hints: Sequence[ReadHints]) -> ReadHints:
        """Combine the hints of several plans whose items are interleaved."""
        stored = max(each.stored_bytes for each in hints)
        return ReadHints(
            stored_bytes=stored,
            remote=any(each.remote for each in hints),
            window=max(each.window * each.stored_bytes for each in hints) // stored,
            block=min(each.block for each in hints),
            ranges=max(each.ranges for each in hints),
            nbytes=max(each.nbytes for each in hints),
            cache_bytes=min(each.cache_bytes for each in hints),
            requested=all(each.requested for each in hints),
            prefetch=max(each.prefetch for each in hints),
            inputs=sum(each.inputs for each in hints),
            held_bytes=min(each.held_bytes for each in hints),
        )

    def chunk_sizes(self, readers: int) -> Iterator[int]:
        """Yield how many items to plan at a time, when `readers` processes share the cache."""
        room = min(self.cache_bytes, _memory())
        nbytes = int(min(_CHUNK_BYTES, room / (_CACHE_SHARE * readers)))
        ranges = _CHUNK_RANGES * min(-(-self.inputs // _CHUNK_INPUTS), _LARGEST_CHUNK)
        most = max(1, min(ranges // self.ranges, nbytes // self.nbytes))
        most = max(1, int(min(most, self._held_items())))
        size = max(1, most // _FIRST_CHUNK)
        while True:
            yield size
            size = min(6 * size, most)

    def suit_window(self, size: int) -> bool:
        """Whether shuffle windows of `size` span several blocks, and stay cached until used."""
        memory = min(_memory(), self.held_bytes)
        room = min(memory / 4, self.cache_bytes / _CACHED_WINDOWS) if self.remote else memory / 4
        return 1 < self.block < size <= _LONGEST_WINDOW and size * self.nbytes <= room

    def suit_pass(self, count: int) -> bool:
        """Whether to request all `count` items at once, so that neighbours share a request."""
        room = min(_PASS_BYTES, self.cache_bytes / _CACHED_WINDOWS, self.held_bytes)
        return self.remote and count * self.nbytes <= room and count * self.ranges <= _PASS_RANGES

    def suit_chunks(self) -> bool:
        """Tell whether to prefetch the next chunk: no stage does so, and it fits in memory."""
        return not self.requested and self._held_items() >= 1

    def _held_items(self) -> float:
        return self.held_bytes / _HELD_CHUNKS / (self.nbytes + self.ranges * _RANGE_BYTES)


def start_first(read_ahead: Callable[[Job], None], job: Job) -> None:
    """Start `job` and wait briefly for it, so that early reads do not split its large requests."""
    done = threading.Event()

    def noted() -> Job:
        try:
            yield from job
        finally:
            done.set()

    read_ahead(noted())
    done.wait(_HEAD_START)


def request_chunk(items: Lazy) -> Job:
    with joined_hints():
        items.prefetch()
    yield


def request_window(
    hints: ReadHints, slots: range, positions: Callable[[Ints], Ints], items: Callable[[Ints], Lazy]
) -> Job:
    """Request what is left of a shuffle window, in file order, unless it is in memory already."""
    with joined_hints():
        if items(positions(np.array(slots[-_PROBES:], np.int64))).prefetch():
            return
        ordered = np.sort(positions(np.arange(slots.start, slots.stop)))
        step = max(1, min(_REQUEST_RANGES // hints.ranges, _REQUEST_BYTES // hints.nbytes))
        step = len(ordered) if hints.suit_pass(len(ordered)) else step
        for start in range(0, len(ordered), step):
            items(ordered[start : start + step]).prefetch()
            yield
