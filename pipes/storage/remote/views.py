"""Cache hits without a copy or a system call: the segments last read stay mapped."""

import contextlib
import os
from collections import OrderedDict

from ..._util.arrays import Bytes
from ...memory.memory_map import MemoryMap
from .segments import ABSENT, GRAIN, SEGMENT, TABLE, Segments

_MOST_MAPPED = 4096
_LIMIT_SHARE = 16  # a mapped segment keeps its blocks even when evicted, so a process maps few


class _Mapped:
    def __init__(self, path: str, earlier: "_Mapped | None") -> None:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            status = os.fstat(descriptor)
            stored = MemoryMap(descriptor, status.st_size).array()
        finally:
            os.close(descriptor)
        self.table, self.data = stored.data[:TABLE], stored[TABLE:]
        self.inode = status.st_ino
        # A bit for each grain that has matched its checksum. A mapped inode cannot be reused.
        self.sound: int = earlier.sound if earlier and earlier.inode == self.inode else 0

    def view(self, segments: Segments, start: int, stop: int) -> Bytes | None:
        low = start % SEGMENT
        high = low + stop - start
        base = start - low
        grains = (1 << -(-high // GRAIN)) - (1 << low // GRAIN)
        while unchecked := grains & ~self.sound:
            lowest = unchecked & -unchecked
            run = unchecked & ~(unchecked + lowest)  # the first stretch of them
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


_mapped: OrderedDict[tuple[str, int, int], _Mapped] = OrderedDict()


def holds(segments: Segments, start: int, stop: int) -> bool:
    """Whether whole grains seem to be cached. This runs for every sample, and checks no bytes."""
    for number in range(start // SEGMENT, (stop - 1) // SEGMENT + 1):
        base = number * SEGMENT
        low, high = start - base if start > base else 0, stop - base
        if mapped := _mapped.get((segments.cache.root, segments.key, number)):
            entries = -(-high // GRAIN) if high < SEGMENT else SEGMENT // GRAIN
            if ABSENT in mapped.table[low // GRAIN * 8 : entries * 8].tobytes():
                return False
        elif view(segments, base + low, min(stop, base + SEGMENT)) is None:
            return False
    return True


def release() -> None:
    """Unmap all segments: they are checked anew, and the disk can free those that were evicted."""
    _mapped.clear()


def view(segments: Segments, start: int, stop: int) -> Bytes | None:
    """The read-only bytes of a range inside one segment, if they are cached and sound."""
    name = segments.cache.root, segments.key, start // SEGMENT
    mapped = _mapped.get(name)
    if mapped and (found := mapped.view(segments, start, stop)) is not None:
        return found
    try:
        fresh = _Mapped(segments.path(start), mapped)  # it may have grown, or been replaced
    except FileNotFoundError:
        return None
    if (found := fresh.view(segments, start, stop)) is not None:
        _mapped[name] = fresh
        with contextlib.suppress(KeyError):  # another thread has emptied it
            while len(_mapped) > min(_MOST_MAPPED, segments.cache.limit // _LIMIT_SHARE // SEGMENT):
                _mapped.popitem(last=False)
    return found
