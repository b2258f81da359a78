"""Local files, mapped read-only."""

import itertools
import mmap
import os
import re
import resource
import sys
import weakref

from .._util.arrays import Bytes, Ints
from .._util.randomness import derive
from ..errors import DataError
from ..memory.memory_map import MemoryMap
from .file import File

_ADVICE_BYTES = 512 << 10  # the kernel cuts longer advice down to the device's read-ahead size
_MADV_POPULATE_READ = 22
_PAGE_TABLE_KIB = 16 << 10  # enough for 8 GiB of files
_TRIM_EVERY = 64

_mappings: weakref.WeakValueDictionary[int, MemoryMap] = weakref.WeakValueDictionary()
_checks = itertools.count(1)
_least_page_tables = [1 << 62]


def _trim() -> None:
    """Keep page tables from growing with the data that was read. The page cache is not touched."""
    try:
        with open("/proc/self/status", "rb", buffering=0) as file:
            size = int(re.findall(rb"VmPTE:\s*(\d+)", file.read())[0])
    except (OSError, IndexError):
        return
    _least_page_tables[0] = min(_least_page_tables[0], size)
    if size > _least_page_tables[0] + _PAGE_TABLE_KIB:
        for reference in _mappings.valuerefs():
            if mapping := reference():
                mapping.advise(mmap.MADV_DONTNEED, 0, mapping.size)
        _least_page_tables[0] = 1 << 62


def version_of(status: os.stat_result) -> str:
    return str(status.st_mtime_ns)


class LocalFile(File):
    """A mapped file that still has the size and version with which it was listed."""

    def __init__(self, path: str, size: int, version: str) -> None:
        self.path, self.size, self._version = path, size, version
        try:
            with open(path, "rb", buffering=0) as file:
                self._validate(os.fstat(file.fileno()))
                self._mapping = MemoryMap(file.fileno(), size)
        except OSError as error:
            raise self._unreadable(error) from error
        self._bytes = self._mapping.array()
        self.address = self._mapping.address
        _mappings[self.address] = self._mapping

    def _read(self, offset: int, size: int) -> Bytes:
        return self._bytes[offset : offset + size]

    def prefetch(self, offsets: Ints, sizes: Ints) -> None:
        for offset, size in zip(offsets.tolist(), sizes.tolist(), strict=True):
            for start in range(offset, offset + size, _ADVICE_BYTES):
                length = min(_ADVICE_BYTES, offset + size - start)
                self._mapping.advise(mmap.MADV_WILLNEED, start, length)

    def is_cached(self, offset: int) -> bool:
        # mincore would say yes for every file that this user may not write.
        if sys.platform != "linux":
            return False
        before = resource.getrusage(resource.RUSAGE_THREAD).ru_majflt
        mapped = 0 <= offset < self.size and self._mapping.advise(_MADV_POPULATE_READ, offset, 1)
        return mapped and resource.getrusage(resource.RUSAGE_THREAD).ru_majflt == before

    def check(self) -> None:
        # Touching a mapped page past the end of a shortened file would kill the process.
        try:
            status = os.stat(self.path)
        except OSError as error:
            raise self._unreadable(error) from error
        if status.st_ctime_ns != self._changed or status.st_size != self.size:
            self._validate(status)
        if not next(_checks) % _TRIM_EVERY:
            _trim()

    def _validate(self, status: os.stat_result) -> None:
        if status.st_size != self.size or self._version not in ("", version_of(status)):
            raise DataError(
                f"{self.path} has changed since it was listed (then {self.size} bytes, now "
                f"{status.st_size}). Restore it, or build the pipe again to read the new file."
            )
        self._changed: int = status.st_ctime_ns
        self.stamp = derive(status.st_dev, status.st_ino, self.size, status.st_ctime_ns)

    def _unreadable(self, error: OSError) -> DataError:
        return DataError(
            f"{self.path} cannot be read: {error.strerror}. Restore it or its permissions."
        )
