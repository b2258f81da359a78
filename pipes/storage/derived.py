"""Bytes computed from a shard, such as its decompressed form, kept in the cache."""

import contextlib
import functools
import io
import os
import time
import uuid
import weakref
from collections.abc import Callable
from typing import BinaryIO

import numpy as np

from .._util.arrays import Bytes
from ..memory.memory_map import MemoryMap
from .cache import Cache, is_full, key_of, locked
from .file import File
from .shard import Shard, open_file, settings_of

_IDLE_SECONDS = 2.0


def derived_file(shard: Shard, label: str, make: Callable[[BinaryIO], None]) -> File:
    """The bytes that `make` writes, made once for each machine, `label` and version of `shard`.

    `make` runs again if they have been evicted, and must then write the same bytes. Put the
    version of their format into `label`.
    """
    return _DerivedFile(shard, label, make)


def derived_bytes(
    cache: Cache,
    key: int,
    make: Callable[[BinaryIO], None],
    *,
    wait: bool = True,
    lasting: bool = True,
) -> Bytes | None:
    """The mapped entry `key`, which one process of the machine makes while the others wait.

    Without `wait`, the answer is None if another is making it. Eviction cannot take the bytes
    from a reader who holds them. If the disk is full, they are made in this process's memory.

    An entry that is not `lasting` is known only until the machine restarts. A crash then cannot
    leave half of it, so nobody has to wait for the disk.
    """
    if boot := not lasting and _boot():
        key = key_of(key, boot)
    stored, part = cache.path(key, "made"), cache.path(key, "part")
    try:
        if (data := _map(stored)) is not None:
            return data
        with locked(part, wait=wait):
            try:
                data = _map(stored)  # whoever held the lock may have made it
                return _write(cache, stored, make, sync=not boot) if data is None else data
            finally:
                _remove(part)
    except OSError as error:
        if isinstance(error, BlockingIOError) and not wait:
            return None
        if error.errno is None:  # not the disk's: decompressors raise it for bad data
            raise
        if not is_full(error):
            raise cache.unusable(error) from error
    cache.shrink()
    make(memory := io.BytesIO())
    return np.frombuffer(memory.getbuffer().toreadonly(), np.uint8)


@functools.cache
def _boot() -> str:
    """A name for the time since the machine started, where the system has one."""
    with contextlib.suppress(OSError), open("/proc/sys/kernel/random/boot_id") as file:
        return file.read()
    return ""


def _map(stored: str) -> Bytes | None:
    with contextlib.suppress(FileNotFoundError), open(stored, "rb", buffering=0) as file:
        os.utime(file.fileno())
        return MemoryMap(file.fileno(), os.fstat(file.fileno()).st_size).array()
    return None


def _write(cache: Cache, stored: str, make: Callable[[BinaryIO], None], sync: bool) -> Bytes:
    # A name of its own keeps it whole where another machine's locks are not ours.
    path = f"{os.path.dirname(stored)}/{uuid.uuid4().hex}.part"
    with locked(path) as descriptor:
        try:
            with open(descriptor, "r+b", closefd=False) as out:
                make(out)
            if sync:
                os.fsync(descriptor)
            status = os.fstat(descriptor)
            # One that alone exceeds the limit is kept all the same, until the next eviction.
            cache.admit(status.st_blocks * 512, lambda: None)
            with contextlib.suppress(FileNotFoundError):
                os.replace(path, stored)
        except BaseException:
            _remove(path)
            raise
        return MemoryMap(descriptor, status.st_size).array()


def _remove(path: str) -> None:
    with contextlib.suppress(FileNotFoundError):
        os.unlink(path)


class _DerivedFile(File):
    """Lets go of its bytes when it is idle and they have been evicted."""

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
        data = self._original.checked(lambda: derived_bytes(self._cache, self._key, self._make))
        assert data is not None
        self._bytes, self._last_read = data, time.monotonic()
        _mapped[id(self)] = self
        return data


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
