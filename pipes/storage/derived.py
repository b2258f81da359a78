"""Bytes computed from a shard, such as its decompressed form, kept in the cache."""

import contextlib
import os
import time
import weakref
from collections.abc import Callable
from typing import BinaryIO

from .._util.arrays import Bytes
from ..memory.memory_map import MemoryMap
from .cache import key_of, locked
from .file import File
from .shard import Shard, open_file, settings_of

_IDLE_SECONDS = 2.0


def derived_file(shard: Shard, label: str, make: Callable[[BinaryIO], None]) -> File:
    """The bytes that `make` writes, made once for each machine, `label` and version of `shard`.

    `make` runs again if they have been evicted, and must then write the same bytes. Put the
    version of their format into `label`.
    """
    return _DerivedFile(shard, label, make)


class _DerivedFile(File):
    """It is mapped, so eviction cannot take it from a reader who is still at work on it."""

    def __init__(self, shard: Shard, label: str, make: Callable[[BinaryIO], None]) -> None:
        self.path, self._make = shard.path, make
        self._original = open_file(shard)
        self._cache = settings_of(shard).cache()
        self._key = key_of("derived", label, self._original.stamp, shard.size)
        self._stored = self._cache.path(self._key, "made")
        self._bytes: Bytes | None = None
        self.stamp, self.size = self._key >> 64, len(self._load())

    def _read(self, offset: int, size: int) -> Bytes:
        data, self._last_read = self._bytes, time.monotonic()
        return (self._load() if data is None else data)[offset : offset + size]

    def check(self) -> None:
        self._original.check()

    def _load(self) -> Bytes:
        _release_evicted()
        try:
            data = self._map_stored()
            if data is None:
                part = self._cache.path(self._key, "part")
                with locked(part) as descriptor:
                    data = self._map_stored()  # whoever held the lock may have made it
                    if data is None:
                        data = self._write(descriptor, part)
                    else:
                        os.unlink(part)
        except OSError as error:
            if error.errno is None:  # not the disk's: decompressors raise it for bad data
                raise
            raise self._cache.unusable(error) from error
        self._bytes, self._last_read = data, time.monotonic()
        _mapped[id(self)] = self
        return data

    def _map_stored(self) -> Bytes | None:
        with contextlib.suppress(FileNotFoundError), open(self._stored, "rb", buffering=0) as file:
            os.utime(file.fileno())
            return MemoryMap(file.fileno(), os.fstat(file.fileno()).st_size).array()
        return None

    def _write(self, descriptor: int, part: str) -> Bytes:
        os.ftruncate(descriptor, 0)
        try:
            with open(descriptor, "r+b", closefd=False) as out:
                self._make(out)
            os.fsync(descriptor)
        except BaseException:
            os.unlink(part)
            raise
        status = os.fstat(descriptor)
        # One that alone exceeds the limit is kept all the same, until the next eviction.
        with self._cache.room(status.st_blocks * 512):
            os.replace(part, self._stored)
        return MemoryMap(descriptor, status.st_size).array()


_mapped: weakref.WeakValueDictionary[int, _DerivedFile] = weakref.WeakValueDictionary()
_last_release = 0.0


def _release_evicted() -> None:
    """Unmap the idle files that have been evicted, whose blocks the disk cannot free till then."""
    global _last_release
    now = time.monotonic()
    if now - _last_release < _IDLE_SECONDS:
        return
    _last_release = now
    for file in [reference() for reference in _mapped.valuerefs()]:
        if file and now - file._last_read > _IDLE_SECONDS and not os.path.exists(file._stored):
            file._bytes = None
            _mapped.pop(id(file), None)
