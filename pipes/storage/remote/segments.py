"""Parts of one remote object, in the cache.

Each MiB of an object has a sparse file: a table of 128 little-endian u64, padded to 4 KiB, and then
the data. An entry is 0, or the checksum of one 8 KiB grain. Readers take no lock: a grain counts
only if it matches its checksum, so a torn write, a power cut and bit rot all read as a miss.
"""

import contextlib
import os
import struct
from collections.abc import Iterator
from dataclasses import dataclass

from xxhash import xxh3_64_intdigest

from ..._util.arrays import Range
from ..cache import Cache
from ..cache.locks import locked
from ..cache.space import is_full, write_at

GRAIN = 8 << 10
SEGMENT = 1 << 20
PIECE = 4 * SEGMENT
"""The most bytes in one request."""
TABLE = 4096
ABSENT = bytes(8)
_BRIDGED = 64 << 10  # fetching this many cached bytes again costs less than another request


def widen(start: int, stop: int, size: int) -> Range:
    """Widen a range to whole grains, within a file of `size` bytes."""
    return start - start % GRAIN, min(stop + -stop % GRAIN, size)


def cut(start: int, stop: int, step: int) -> Iterator[Range]:
    """Split a range into parts that end at multiples of `step`."""
    while start < stop:
        end = min(stop, (start // step + 1) * step)
        yield start, end
        start = end


@dataclass(frozen=True)
class Segments:
    """The cached segments of one object. Its methods take ranges of whole grains."""

    cache: Cache
    key: int
    size: int

    def renew(self, start: int, stop: int) -> bool:
        """Tell whether the range seems to be in the cache, and make it the last to be evicted."""
        for low, high in cut(start, stop, SEGMENT):
            try:
                descriptor = os.open(self.path(low), os.O_RDONLY)
            except FileNotFoundError:
                return False
            try:
                if ABSENT in _table(descriptor, low, high):
                    return False
                os.utime(descriptor)
            finally:
                os.close(descriptor)
        return True

    @contextlib.contextmanager
    def claim(self, start: int, stop: int, *, wait: bool = True) -> Iterator[dict[int, int]]:
        """Lock a range for `gaps` and `write`. Locks are taken in ascending order: no deadlock."""
        with contextlib.ExitStack() as stack:
            yield {
                low // SEGMENT: stack.enter_context(locked(self.path(low), wait=wait))
                for low, _ in cut(start, stop, SEGMENT)
            }

    def gaps(
        self, claim: dict[int, int], start: int, stop: int, *, verify: bool = False
    ) -> list[Range]:
        """List the ranges to fetch: grains that are absent or, with `verify`, damaged.

        The other grains are marked as recently used.
        """
        runs: list[Range] = []
        for low, high in cut(start, stop, SEGMENT):
            descriptor = claim[low // SEGMENT]
            table = sound = _table(descriptor, low, high)
            if any(table):
                os.utime(descriptor)
            if verify and any(table):
                data = os.pread(descriptor, high - low, TABLE + low % SEGMENT)
                sound = self.checksums(low, memoryview(data))
            if table == sound and ABSENT not in table:
                continue
            step = GRAIN if any(table) else SEGMENT
            for number, (first, last) in enumerate(cut(low, high, step)):
                entry = slice(8 * number, 8 * number + 8)
                if table[entry] == ABSENT or table[entry] != sound[entry]:
                    is_near = runs and first - runs[-1][1] < _BRIDGED
                    runs.append((runs.pop()[0] if is_near else first, last))
        return runs

    def allocate(self, claim: dict[int, int], start: int, stop: int) -> bool:
        """Reserve cache space for `write`. Return whether that worked."""
        parts = list(cut(start, stop, SEGMENT))

        def take_blocks() -> None:
            for low, high in parts:
                _allocate(claim[low // SEGMENT], TABLE + low % SEGMENT, high - low)

        size = stop - start + (start - stop) % GRAIN + TABLE * len(parts)
        if not self.cache.admit(size, take_blocks):
            return False
        for descriptor in (claim[low // SEGMENT] for low, _ in parts):
            # On a full disk, touching a hole in a mapped table would kill the reader.
            write_at(descriptor, b"\0", TABLE - 1)
        return True

    def write(self, claim: dict[int, int], start: int, data: memoryview) -> None:
        for low, high in cut(start, start + len(data), SEGMENT):
            descriptor, part = claim[low // SEGMENT], data[low - start : high - start]
            write_at(descriptor, part, TABLE + low % SEGMENT)
            write_at(descriptor, self.checksums(low, part), low % SEGMENT // GRAIN * 8)

    def discard(self, start: int, stop: int) -> None:
        """Mark a range as absent. It is fetched into the same place, which repairs every map."""
        for low, high in cut(start, stop, SEGMENT):
            if os.path.exists(path := self.path(low)):
                with contextlib.suppress(OSError), locked(path) as descriptor:
                    write_at(
                        descriptor, ABSENT * -((low - high) // GRAIN), low % SEGMENT // GRAIN * 8
                    )

    def path(self, offset: int) -> str:
        return self.cache.path(self.key, offset // SEGMENT)

    def checksums(self, start: int, data: memoryview) -> bytes:
        # Set both end bytes of each checksum, so that a full table never has eight zero bytes in a
        # row.
        seed = (self.key >> 65) + start
        sums = [
            xxh3_64_intdigest(data[at : at + GRAIN], seed + at) | 0x0100000000000001
            for at in range(0, len(data), GRAIN)
        ]
        return struct.pack(f"<{len(sums)}Q", *sums)


def _allocate(descriptor: int, offset: int, size: int) -> None:
    """Allocate the blocks now, so that another process's eviction counts them."""
    try:
        os.posix_fallocate(descriptor, offset, size)
    except (AttributeError, OSError) as error:  # not every system has fallocate
        if isinstance(error, OSError) and is_full(error):
            raise


def _table(descriptor: int, start: int, stop: int) -> bytes:
    length = -((start - stop) // GRAIN) * 8
    return os.pread(descriptor, length, start % SEGMENT // GRAIN * 8).ljust(length, b"\0")
