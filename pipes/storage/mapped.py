"""Files on a disk, mapped read-only."""

import ctypes
import errno
import itertools
import mmap
import os
import re
import resource
import sys
import weakref
from collections.abc import Iterator

from .._util.arrays import Bytes, Ints
from ..errors import DataError
from ..memory.memory_map import MemoryMap, address_limit
from .local import ListedFile, LocalFile
from .mounts import Mount

_ADVICE_BYTES = 512 << 10  # the kernel cuts longer advice down to the device's read-ahead size
_MADV_POPULATE_READ = 22
_PAGE_TABLE_KIB = 16 << 10  # enough for 8 GiB of files
_TRIM_EVERY = 64
_MOST_MAPS = 32_768  # half of what a process may hold
_MOST_BYTES = 32 << 40  # a quarter of a process's address space
_LIMIT_SHARE = 8  # map at most 1/8 of `ulimit -v`

_mappings: weakref.WeakValueDictionary[int, MemoryMap] = weakref.WeakValueDictionary()
_mapped_bytes = [0]
_uses = itertools.count(1)
_least_page_tables = [1 << 62]


def advised_ranges(offsets: Ints, sizes: Ints) -> Iterator[tuple[int, int]]:
    """Cut ranges into (offset, size) pieces that the kernel reads ahead in full."""
    for offset, size in zip(offsets.tolist(), sizes.tolist(), strict=True):
        for start in range(offset, offset + size, _ADVICE_BYTES):
            yield start, min(_ADVICE_BYTES, offset + size - start)


def has_room(size: int) -> bool:
    """Whether a file of `size` bytes fits within the process's limits on mapped files."""
    limit = address_limit()
    most = _MOST_BYTES if limit is None else min(_MOST_BYTES, limit // _LIMIT_SHARE)
    return len(_mappings) < _MOST_MAPS and _mapped_bytes[0] + size <= most


def _count(size: int) -> None:
    _mapped_bytes[0] += size


def trim() -> None:
    """Keep page tables from growing with the data that was read. The page cache is not touched."""
    if next(_uses) % _TRIM_EVERY:
        return
    try:
        descriptor = os.open("/proc/self/status", os.O_RDONLY)
        try:
            size = int(re.findall(rb"VmPTE:\s*(\d+)", os.read(descriptor, 1 << 16))[0])
        finally:
            os.close(descriptor)
    except (OSError, IndexError):
        return
    _least_page_tables[0] = min(_least_page_tables[0], size)
    if size > _least_page_tables[0] + _PAGE_TABLE_KIB:
        for reference in _mappings.valuerefs():
            if mapping := reference():
                mapping.advise(mmap.MADV_DONTNEED, 0, mapping.size)
        _least_page_tables[0] = 1 << 62


class MappedFile(LocalFile):
    """A memory-mapped file, read directly from the page cache. It keeps no descriptor."""

    fragile = True

    def __init__(self, listed: ListedFile, mount: Mount, descriptor: int) -> None:
        super().__init__(listed, mount)
        self._mapping = MemoryMap(descriptor, self.size)
        self._bytes = self._mapping.array()
        self.address = self._mapping.address
        _mappings[self.address] = self._mapping
        _count(self.size)
        weakref.finalize(self._mapping, _count, -self.size).atexit = False
        self.examine(descriptor)

    def _read(self, offset: int, size: int) -> Bytes:
        return self._bytes[offset : offset + size]

    def check(self) -> None:
        super().check()
        trim()

    def load(self, offset: int, size: int) -> None:
        loaded = self._mapping.advise(_MADV_POPULATE_READ, offset, size)
        if not loaded and ctypes.get_errno() == errno.EFAULT:  # old kernels say EINVAL
            self.examine()
            raise DataError(
                f"{self.path} cannot be read: an I/O error within {size} bytes from offset "
                f"{offset}. Check the disk or the mount that holds it."
            )

    def prefetch(self, offsets: Ints, sizes: Ints) -> None:
        for start, length in advised_ranges(offsets, sizes):
            self._mapping.advise(mmap.MADV_WILLNEED, start, length)

    def is_cached(self, offset: int) -> bool:
        # mincore would say yes for every file that this user may not write.
        if sys.platform != "linux":
            return False
        before = resource.getrusage(resource.RUSAGE_THREAD).ru_majflt
        mapped = 0 <= offset < self.size and self._mapping.advise(_MADV_POPULATE_READ, offset, 1)
        return mapped and resource.getrusage(resource.RUSAGE_THREAD).ru_majflt == before
