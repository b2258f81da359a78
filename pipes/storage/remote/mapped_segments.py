"""Cache hits without a copy or a system call: the segments last read stay mapped."""

import os

from ..._util.arrays import Bytes
from ...memory.memory_map import MemoryMap
from ..cache.locks import hold
from ..cache.maps import Maps
from .segments import ABSENT, GRAIN, SEGMENT, TABLE, Segments

_LIMIT_SHARE = 16  # a mapped segment cannot be evicted, so a process maps few


class _MappedSegment:
    def __init__(self, segments: Segments, offset: int, earlier: "_MappedSegment | None") -> None:
        descriptor = os.open(segments.path(offset), os.O_RDONLY)
        try:
            status = os.fstat(descriptor)
            hold(segments.cache.root, descriptor)
            stored = MemoryMap(descriptor, status.st_size).array()
        finally:
            os.close(descriptor)
        self.table, self.data = stored.data[:TABLE], stored[TABLE:]
        self.inode, self.is_full = status.st_ino, False
        # A bit for each grain that has matched its checksum. A mapped inode cannot be reused.
        self.sound: int = earlier.sound if earlier and earlier.inode == self.inode else 0

    def view(self, segments: Segments, start: int, stop: int) -> Bytes | None:
        low = start % SEGMENT
        high = low + stop - start
        base = start - low
        grains = (1 << -(-high // GRAIN)) - (1 << low // GRAIN)
        while unchecked := grains & ~self.sound:
            lowest = unchecked & -unchecked
            run = unchecked & ~(unchecked + lowest)  # the first run of unchecked grains
            first, last = lowest.bit_length() - 1, run.bit_length()
            end = min(last * GRAIN, segments.size - base)
            table = bytes(self.table[8 * first : 8 * last])
            if end > len(self.data) or ABSENT in table:
                return None
            data = self.data.data[first * GRAIN : end]
            if segments.checksums(base + first * GRAIN, data) != table:
                return None
            self.sound |= run
        return self.data[low:high]


class MappedSegments:
    """The mapped segments of one version of an object."""

    def __init__(self, segments: Segments) -> None:
        self.segments = segments
        self._maps: Maps[_MappedSegment] = Maps()

    def holds(self, start: int, stop: int) -> bool:
        """Whether a range of whole grains seems to be cached.

        This runs for every sample, so it checks no bytes of segments that are already mapped.
        """
        for number in range(start // SEGMENT, (stop - 1) // SEGMENT + 1):
            base = number * SEGMENT
            low, high = start - base if start > base else 0, stop - base
            if mapped := self._maps.get(number):
                if mapped.is_full:
                    continue
                mapped.is_full = ABSENT not in mapped.table[: SEGMENT // GRAIN * 8].tobytes()
                entries = -(-high // GRAIN) if high < SEGMENT else SEGMENT // GRAIN
                if ABSENT in mapped.table[low // GRAIN * 8 : entries * 8].tobytes():
                    return False
            elif self.view(base + low, min(stop, base + SEGMENT)) is None:
                return False
        return True

    def view(self, start: int, stop: int) -> Bytes | None:
        """Return a read-only view of a range within one segment, if it is cached and intact."""
        segments, mapped = self.segments, self._maps.get(start // SEGMENT)
        if mapped and (found := mapped.view(segments, start, stop)) is not None:
            return found
        if not segments.cache.limit:
            return None
        try:
            fresh = _MappedSegment(segments, start, mapped)  # it may have grown, or been replaced
        except OSError:
            return None
        room = segments.cache.limit // _LIMIT_SHARE
        if (found := fresh.view(segments, start, stop)) is not None and room >= SEGMENT:
            self._maps.put(start // SEGMENT, fresh, SEGMENT, room)
        return found

    def forget(self) -> None:
        """Unmap all segments, so that they are verified again."""
        self._maps.clear()
