"""Page checksums, each verified once and not on every read."""

import functools
import mmap
import os
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from xxhash import xxh3_64_intdigest

from ..._util.arrays import Bytes, Ints, distinct, groups
from ...errors import DataError
from ...storage import File, Files, Shard, Spans
from ...storage.shard import open_file
from .document import Damaged
from .shard import ALIGN, RESTORE, TRAILER, ShardEntry, read_trailer

_SLOTS = 1 << 22
_MASK = _SLOTS - 1
_PROBES = 64
_READ_BYTES = 8 << 20
_TAIL_BYTES = 96 << 10  # the trailer, the footer and all checksums of a shard of the usual size


@functools.cache
def _verified() -> Ints:
    """Return the hash table of the tags of verified pages, indexed by their low bits.

    The memory is shared, so what one forked worker verifies serves the others and later epochs.
    It needs no lock: a tag is one word, and losing one only means hashing a page again.
    """
    return np.frombuffer(mmap.mmap(-1, 8 * _SLOTS), np.int64)


def _known(tags: Ints) -> bool:
    """Whether all these pages were verified. This runs for each field of each batch."""
    return _verified().take(tags & _MASK).tobytes() == tags.tobytes()


def new_salt() -> int:
    """Make a key under which this process and its forks share their verified pages."""
    _verified()
    return int.from_bytes(os.urandom(8))


class PagedFiles(Files):
    """Shards whose bytes are handed out only from pages that match their checksums."""

    def __init__(
        self, shards: Sequence[Shard], entries: Sequence[ShardEntry], page: int, salt: int = 0
    ) -> None:
        super().__init__(shards, functools.partial(open_file, checksummed=True))
        self._shift = page.bit_length() - 1
        self.bodies, self.sizes = np.array([(e.body, e.size) for e in entries], np.int64).T
        self._digests = [entry.digest for entry in entries]
        # Timestamps are coarse and disks decay, so a reopened dataset verifies its pages again.
        self._salt = salt or new_salt()
        self._stamps: dict[int, int] = {}
        self._whole: set[int] = set()
        self._first_tags = np.zeros(len(shards), np.int64)

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_stamps": {}, "_whole": set()}

    def verify(self, spans: Spans) -> None:
        numbers = self.request_pages(spans)
        for number in numbers:
            if self._stamps.get(number) != self[number].stamp:
                self._validate(number)
        if not (all(map(self._is_whole, numbers)) or _known(self._tags(spans)[1])):
            self._hash(spans)

    def read(self, number: int, offset: int, size: int) -> Bytes:
        """Read one range like `Spans.views`, but skip building arrays if its pages are verified."""
        file = self[number]
        if file.address is not None:
            file.check()
            if self._stamps.get(number) == file.stamp and self._has_range(number, offset, size):
                return file.read(offset, size)
        return next(Spans(self, *np.array([[number], [offset], [size]])).views())

    def _has_range(self, number: int, offset: int, size: int) -> bool:
        if number in self._whole:
            return True
        first, tags = self._first_tags.item(number), _verified()
        tag, last = first + (offset >> self._shift), first + ((offset + size - 1) >> self._shift)
        while tag <= last and tags.item(tag & _MASK) == tag:
            tag += 1
        return tag > last

    def are_verified(self, numbers: Sequence[int]) -> bool:
        """Whether all pages of these shards are verified, so that no span needs checking."""
        return all(self._stamps.get(n) == self[n].stamp and self._is_whole(n) for n in numbers)

    def request_pages(self, spans: Spans) -> list[int]:
        """List the shards under `spans`. If one is new, request all needed bytes at once."""
        numbers = distinct(spans.file)
        if not all(map(self._stamps.__contains__, numbers)):
            self.request(spans)
        return numbers

    def prefetch(self, spans: Spans) -> None:
        super().prefetch(self._needed(spans))

    def request(self, spans: Spans) -> None:
        """Request from remote storage, in one round trip, all that verifying `spans` will read."""
        if len(spans) and self[int(spans.file[0])].address is None:
            runs = self._needed(spans).coalesced(gap=ALIGN)
            for number, where in groups(runs.file):
                self[number].request(runs.offset[where], runs.size[where])

    def identify(self, number: int) -> None:
        """Raise a DataError unless the file is the shard that its entry describes."""
        if read_trailer(self[number])[1] != self._digests[number]:
            raise DataError(
                f"{self[number].path} is not the shard that was written under this name: it was "
                f"replaced or damaged. {RESTORE}"
            )

    def _validate(self, number: int) -> None:
        stamp = self[number].stamp
        end = self.sizes.item(number)
        self[number].checked(lambda: self.identify(number), (end - TRAILER.size, end))
        self._whole.discard(number)
        self._first_tags[number] = ((stamp ^ self._salt) & ((1 << 62) - 1)) + 1
        self._stamps[number] = stamp

    def _is_whole(self, number: int) -> bool:
        """Whether every page of a shard is verified, so that no span needs looking up."""
        if number not in self._whole:
            first = self._first_tags.item(number)
            count = -(-self.bodies.item(number) >> self._shift)
            # Probe a few pages first. That quickly rules out most shards.
            steps = (1 + count // _PROBES, 1)
            if all(_known(np.arange(first, first + count, step)) for step in steps):
                self._whole.add(number)
        return number in self._whole

    def _tags(self, spans: Spans) -> tuple[Ints | None, Ints]:
        """Return the page count of each span, and the tags of those pages, perhaps repeated.

        If no span is longer than a page, the counts are None, and the tags are those of all first
        pages followed by those of all last pages.
        """
        base = self._first_tags.take(spans.file)
        first = (spans.offset >> self._shift) + base
        last = ((spans.offset + spans.size - 1) >> self._shift) + base
        if spans.size.item(spans.size.argmax()) <= 1 << self._shift:
            return None, np.concatenate((first, last))
        count = last - first + 1
        stop = count.cumsum()
        return count, np.arange(stop[-1]) + (last + 1 - stop).repeat(count)

    def _needed(self, spans: Spans) -> Spans:
        """Return the spans of the pages under `spans`, their checksums, and new shards' tails."""
        pages = spans.coalesced(align=1 << self._shift)
        file, body = pages.file, self.bodies[pages.file]
        new = np.array([n for n in distinct(file) if n not in self._stamps], np.int64)
        tail = np.minimum(self.sizes[new] - self.bodies[new], _TAIL_BYTES)
        parts = (
            (file, pages.offset, np.minimum(pages.size, body - pages.offset)),
            (file, body + 8 * (pages.offset >> self._shift), 8 * (pages.size >> self._shift)),
            (new, self.sizes[new] - tail, tail),
        )
        return Spans(self, *map(np.concatenate, zip(*parts, strict=True)))

    def _hash(self, spans: Spans) -> None:
        if spans.size.item(spans.size.argmin()) <= 0:  # an empty value is on no page
            self.verify(spans[np.flatnonzero(spans.size > 0)])
            return
        self.request(spans)
        count, tags = self._tags(spans)
        owner = np.concatenate((spans.file,) * 2) if count is None else spans.file.repeat(count)
        unknown = _verified().take(tags & _MASK) != tags
        tags, where = np.unique(tags[unknown], return_index=True)
        owner = owner[unknown][where]
        pages, numbers = defaultdict(list), tags - self._first_tags.take(owner)
        for number, page in zip(owner.tolist(), numbers.tolist(), strict=True):
            pages[number].append(page)
        for number in sorted(pages):
            file, body, size = self[number], self.bodies.item(number), 1 << self._shift
            for bad in damaged_pages(file, body, size, pages[number]):
                raise DataError(
                    f"{file.path}: page {bad}, at offset {bad * size}, does not match its "
                    f"checksum. `shardpipes verify` names the samples. {RESTORE}"
                )
        _verified()[tags & _MASK] = tags


def damaged_pages(file: File, body: int, size: int, pages: Sequence[int]) -> Iterator[int]:
    """Find the pages that do not match their checksums. `pages` must be sorted."""
    # Reading a mapped file copies nothing, so there one read may span the gaps.
    for run in _neighbours(pages, _READ_BYTES // size) if file.address is None else [pages]:
        first, stop = run[0], run[-1] + 1
        checksums = file.read(body + 8 * first, 8 * (stop - first)).data.cast("Q")
        data = file.read(first * size, min(stop * size, body) - first * size).data
        for near in _neighbours(run, len(run)) if file.address else ():
            file.load(near[0] * size, len(near) * size)
        for page in run:
            start = (page - first) * size
            if xxh3_64_intdigest(data[start : start + size]) != checksums[page - first]:
                yield from _still_damaged(file, body, size, page)


def _still_damaged(file: File, body: int, size: int, page: int) -> list[int]:
    """Fetch a bad page again, and return it if it is still damaged."""
    ranges = (page * size, min(page * size + size, body)), (body + 8 * page, body + 8 * page + 8)

    def compare() -> None:
        data, checksum = (file.read(start, stop - start).data for start, stop in ranges)
        if xxh3_64_intdigest(data) != checksum.cast("Q")[0]:
            raise Damaged

    try:
        file.checked(compare, *ranges)
    except Damaged:
        return [page]
    return []


def _neighbours(pages: Sequence[int], most: int) -> Iterator[Sequence[int]]:
    """Split sorted page numbers into runs of up to `most` consecutive ones."""
    start = 0
    for stop in range(1, len(pages) + 1):
        if stop == len(pages) or pages[stop] != pages[stop - 1] + 1 or stop - start >= most:
            yield pages[start:stop]
            start = stop
