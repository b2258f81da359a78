"""One entry of the cache: its bytes, a checksum for each 256 KiB of them, and a trailer.

The trailer holds the number of bytes, and a checksum of that number and the other checksums. All
are little-endian u64. So a truncated or damaged entry is detected, and no write needs `fsync`.
"""

from __future__ import annotations

import contextlib
import errno
import functools
import io
import mmap
import os
import struct
import sys
import time
import uuid
from collections.abc import Callable
from typing import Any, BinaryIO

from xxhash import xxh3_64, xxh3_64_intdigest

from ...errors import DataError, UsageError
from ...memory.memory_map import MemoryMap
from . import maps
from .locks import hold, locked
from .space import BLOCK, Space, is_full, write_at

Make = Callable[[BinaryIO], object]

PART = 256 << 10
_TRAILER = struct.Struct("<QQ")
_COPIED = 64 << 10  # smaller entries are not worth a map
_MOST_IN_MEMORY = 1 << 30
_SLOTS = 1 << 20

_sound = memoryview(mmap.mmap(-1, 8 * _SLOTS)).cast("Q")
"""A hash table of the tags of verified parts, indexed by their low bits. Forks share it."""


class TooLargeError(DataError):
    """An entry is larger than its caller's limit."""


class CacheEntry:
    """The bytes of a cache entry. They do not change while they are in use."""

    def __init__(self, data: memoryview, checksums: bytes = b"", tag: int | None = None) -> None:
        self.data, self._checksums, self._tag = data, checksums, tag
        self.on_disk, self._is_whole = tag is not None, False

    def is_sound(self, start: int = 0, stop: int = sys.maxsize) -> bool:
        """Whether a byte range matches its checksums. A job hashes each part only once."""
        if self._tag is not None and not self._is_whole:
            for part in range(start // PART, -(-min(stop, len(self.data)) // PART)):
                if _sound[(tag := self._tag + part) % _SLOTS] != tag:
                    data = self.data[part * PART : (part + 1) * PART]
                    if _checksum(data, part) != self._checksums[8 * part : 8 * part + 8]:
                        return False
                    _sound[tag % _SLOTS] = tag
            self._is_whole = start == 0 and stop >= len(self.data)
        return True

    def _trust(self) -> CacheEntry:
        if self._tag is not None:
            for tag in range(self._tag, self._tag + len(self._checksums) // 8):
                _sound[tag % _SLOTS] = tag
        return self


def _checksum(data: memoryview, part: int) -> bytes:
    return xxh3_64(data, part).digest()[::-1]


def _seal(key: int, checksums: bytes, size: int) -> int:
    return xxh3_64_intdigest(checksums, key >> 64 ^ size)


def read(space: Space, key: int) -> CacheEntry | None:
    """Open an entry. Return None if it is missing, unreadable, or of the wrong length."""
    try:
        with open(space.path(key, "made"), "rb", buffering=0) as file:
            return _opened(space, key, file.fileno())
    except OSError:
        return None


def _opened(space: Space, key: int, descriptor: int) -> CacheEntry | None:
    status = os.fstat(descriptor)
    if (end := status.st_size - _TRAILER.size) < 0:
        return None
    size, seal = _TRAILER.unpack(os.pread(descriptor, _TRAILER.size, end).ljust(_TRAILER.size))
    if size + 8 * -(-size // PART) != end:
        return None
    if _seal(key, checksums := os.pread(descriptor, end - size, size), size) != seal:
        return None
    with contextlib.suppress(OSError):  # atime is for eviction; mtime reveals later writes
        os.utime(descriptor, ns=(time.time_ns(), status.st_mtime_ns))
    if size <= _COPIED:
        data = memoryview(os.pread(descriptor, size, 0))
        return CacheEntry(data) if not size or _checksum(data, 0) == checksums else None
    hold(space.root, descriptor)
    tag = xxh3_64_intdigest(b"%d %d" % (status.st_ino, status.st_mtime_ns), seal) >> 1
    return CacheEntry(_map(descriptor, size), checksums, tag + 1)


def _map(descriptor: int, size: int) -> memoryview:
    try:
        return MemoryMap(descriptor, size).array().data
    except OSError as error:
        if error.errno != errno.ENOMEM:
            raise
    maps.release()
    try:
        return MemoryMap(descriptor, size).array().data
    except OSError as error:
        raise UsageError(
            f"an entry of the cache, of {size:,} bytes, cannot be mapped: {error.strerror}. Raise "
            "`ulimit -v`, or write the data in smaller chunks."
        ) from None


def write(space: Space, key: int, make: Make, most: float) -> CacheEntry:
    """Store what `make` writes, atomically. If the cache has no room, keep it in memory."""
    stored = space.path(key, "made")
    # Use a unique name, since locks may not work between machines.
    path = f"{os.path.dirname(stored)}/{uuid.uuid4().hex}.part"
    with contextlib.ExitStack() as stack:
        descriptor = None
        with contextlib.suppress(OSError):
            descriptor = stack.enter_context(locked(path)) if space.limit else None
        writer = stack.enter_context(_Writer(space, descriptor, most))
        stack.callback(lambda: space.remove(path, writer.admitted))
        make(out := io.BufferedWriter(writer, PART))
        out.flush()
        size = writer.finish(key)
        if writer.memory is not None:
            return CacheEntry(memoryview(writer.memory)[:size].toreadonly())
        assert descriptor is not None
        entry = _opened(space, key, descriptor)
        if entry is None:
            raise space.unusable(OSError(errno.EIO, "it does not keep what is written"))
        space.remove(stored)  # a damaged entry may be there
        with contextlib.suppress(OSError):
            os.replace(path, stored)
        return entry._trust()


class _Writer(io.RawIOBase):
    """Reserves cache space before each write, and continues in memory once there is none."""

    def __init__(self, space: Space, descriptor: int | None, most: float) -> None:
        self._space, self._descriptor, self._most = space, descriptor, most
        self.memory = bytearray() if descriptor is None else None
        self.admitted = self._size = 0
        self._checksums, self._hash = bytearray(), xxh3_64()

    def writable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._size

    def write(self, buffer: Any) -> int:
        data = memoryview(buffer).cast("B")
        if self._size + len(data) > self._most:
            raise TooLargeError(f"it unpacks to over {int(self._most) >> 20:,} MiB")
        at = 0
        while at < len(data):
            stop = at + PART - (self._size + at) % PART
            self._hash.update(data[at:stop])
            if (at := stop) <= len(data):
                self._end_part()
        self._append(data)
        return len(data)

    def finish(self, key: int) -> int:
        """Add the checksums and the trailer, and return the count of bytes before them."""
        if (size := self._size) % PART:
            self._end_part()
        checksums = bytes(self._checksums)
        self._append(memoryview(checksums + _TRAILER.pack(size, _seal(key, checksums, size))))
        return size

    def _end_part(self) -> None:
        self._checksums += self._hash.digest()[::-1]
        self._hash = xxh3_64(seed=len(self._checksums) // 8)

    def _append(self, data: memoryview) -> None:
        if self.memory is not None or not self._store(data):
            if self._size + len(data) > _MOST_IN_MEMORY:
                raise UsageError(
                    f"over {_MOST_IN_MEMORY >> 30} GiB that belong together do not fit into the "
                    f"cache {self._space.root}. Raise cache_bytes, or name a larger disk with "
                    "cache_dir or SHARDPIPES_CACHE_DIR."
                )
            if self.memory is None:
                assert self._descriptor is not None
                self.memory = bytearray(os.pread(self._descriptor, self._size, 0))
            self.memory += data
        self._size += len(data)

    def _store(self, data: memoryview) -> bool:
        assert self._descriptor is not None
        if (wanted := -(-(self._size + len(data)) // BLOCK) * BLOCK) > self._space.limit:
            return False
        grow = functools.partial(os.ftruncate, self._descriptor, self._size + len(data))
        if not self._space.admit(wanted - self.admitted, grow):
            maps.release()
            if not self._space.admit(wanted - self.admitted, grow):
                return False
        self.admitted = wanted
        try:
            write_at(self._descriptor, data, self._size)
        except OSError as error:
            if is_full(error):
                self._space.shrink()
            return False
        return True
