"""The disk cache that all processes of a machine share: its place, locks and size limit.

Layout, version 1, under `<cache_dir>/shardpipes-v1/`:

    usage             the bytes in use, as a little-endian u64; a hint, which eviction corrects
    evicting          locked by the one who evicts
    XX/KEY.N          segment N of a remote object: see `segments`
    XX/KEY.made       a derived file
    XX/KEY.part       locked while that is being made; under a random key, its bytes so far
    XX/KEY.note       a small answer of a server: see `notes`

Any of these may be deleted at any time. The only locks are `flock`s, which die with their holder.
They only save work: where they fail, or do not reach another machine, the bytes stay right.
"""

import contextlib
import errno
import fcntl
import functools
import logging
import os
import re
import shutil
import tempfile
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import xxhash

from ..errors import PipeError

_LAYOUT = "shardpipes-v1"
_ENTRY = re.compile(r"[0-9a-f]{32}\.(\d+|made|part|note)")
_LOW_WATER = 0.85  # evicting in bulk pays for the scan
_HIGH_WATER = 0.97  # the room above it is for those who write while eviction runs
_UNCOUNTED = 1 << 62
_NO_LOCKS = (errno.ENOLCK, errno.ENOSYS, errno.ENOTSUP)


def key_of(*parts: int | str) -> int:
    """A 128-bit key. Entries are named by keys alone, so no name can lead out of the cache."""
    return xxhash.xxh3_128_intdigest(ascii(parts).encode())


@dataclass(frozen=True)
class Cache:
    root: str
    limit: int

    def path(self, key: int, suffix: int | str) -> str:
        spread = key + suffix if isinstance(suffix, int) else key
        return f"{self.root}/{spread & 255:02x}/{key:032x}.{suffix}"

    def admit(self, size: int, allocate: Callable[[], None]) -> bool:
        """Call `allocate`, which takes `size` bytes of the disk, if room can be made for them."""
        full = False

        def attempt() -> bool:
            nonlocal full
            if (used := self._count(size, self.limit)) > self.limit:
                return False
            try:
                allocate()
            except OSError as error:
                if not (full := is_full(error)):
                    raise
                return False
            if used > self.limit * _HIGH_WATER:
                threading.Thread(target=self._evict_ahead, daemon=True).start()
            return True

        if attempt():
            return True
        with locked(f"{self.root}/evicting"):
            if attempt():  # the last holder has made room
                return True
            self._evict(size, full)
        return attempt()

    def shrink(self) -> None:
        """Give some room back to a disk that is full."""
        with contextlib.suppress(OSError), locked(f"{self.root}/evicting"):
            self._evict(0, full=True)

    def unusable(self, error: OSError) -> PipeError:
        return PipeError(
            f"the cache {self.root} cannot be written: {error.strerror}. Lower cache_bytes, or "
            "name a folder on a local disk with cache_dir or SHARDPIPES_CACHE_DIR."
        )

    def _count(self, change: int, most: int = 2 * _UNCOUNTED) -> int:
        """The bytes in use after `change`, which is kept unless they would pass `most`."""
        with locked(f"{self.root}/usage") as usage:
            stored = os.pread(usage, 8, 0)
            used = int.from_bytes(stored, "little") if len(stored) == 8 else _UNCOUNTED
            if (used := max(0, used + change)) <= most and change:
                write_at(usage, used.to_bytes(8, "little"), 0)
        return used

    def _evict_ahead(self) -> None:
        with contextlib.suppress(OSError), locked(f"{self.root}/evicting", wait=False):
            if self._count(0) > self.limit * _HIGH_WATER:
                self._evict(0, full=False)

    def _evict(self, size: int, full: bool) -> None:
        """Delete the oldest entries that nobody is writing. Others go on writing meanwhile."""
        counted = self._count(0)
        entries = sorted(self._entries())
        used = sum(taken for _, taken, _ in entries)
        if full:
            _warn_full(self.root)
        target = min(self.limit, used if full else self.limit) * _LOW_WATER - size
        change = used - counted
        for _, taken, path in entries:
            if used <= target:
                break
            with contextlib.suppress(OSError), open(path, "r+b", buffering=0) as entry:
                _lock(entry.fileno(), fcntl.LOCK_EX | fcntl.LOCK_NB)
                os.unlink(path)
                used, change = used - taken, change - taken
                self._count(change)
                change = 0
        self._count(change)

    def _entries(self) -> Iterator[tuple[int, int, str]]:
        for folder in os.listdir(self.root):
            with contextlib.suppress(OSError), os.scandir(f"{self.root}/{folder}") as entries:
                for entry in entries:
                    if _ENTRY.fullmatch(entry.name):
                        with contextlib.suppress(FileNotFoundError):
                            status = entry.stat(follow_symlinks=False)
                            yield status.st_mtime_ns, max(status.st_blocks, 1) * 512, entry.path


def is_full(error: OSError) -> bool:
    return error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


@functools.cache
def _warn_full(root: str) -> None:
    message = "shardpipes: the disk of the cache %s is full, so more is fetched again. %s"
    logging.getLogger("shardpipes").warning(message, root, "Free some room, or lower cache_bytes.")


def write_at(descriptor: int, data: bytes | memoryview, offset: int) -> None:
    """Write all of `data`. A disk that fills up first takes a part, and only then raises."""
    while (done := os.pwrite(descriptor, data, offset)) < len(data):
        data, offset = data[done:], offset + done


def _lock(descriptor: int, operation: int) -> None:
    try:
        fcntl.flock(descriptor, operation)
    except OSError as error:
        if error.errno not in _NO_LOCKS:
            raise


@contextlib.contextmanager
def locked(path: str, *, wait: bool = True) -> Iterator[int]:
    """Open or create `path`, locked against every thread and process, and against eviction.

    Without `wait`, a lock that is taken raises BlockingIOError.
    """
    while True:
        try:
            descriptor = os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o666)
        except FileNotFoundError:
            os.makedirs(os.path.dirname(path), exist_ok=True)
            continue
        try:
            _lock(descriptor, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
            if _is_at(descriptor, path):  # its last holder may have moved or deleted it
                yield descriptor
                return
        finally:
            _lock(descriptor, fcntl.LOCK_UN)  # a forked child may hold a copy open
            os.close(descriptor)


def _is_at(descriptor: int, path: str) -> bool:
    try:
        return os.path.samestat(os.fstat(descriptor), os.stat(path))
    except FileNotFoundError:
        return False


@functools.lru_cache(64)
def open_cache(directory: str | None, limit: int | None) -> Cache:
    """The cache in `directory`. By default it may take half of the room that its disk has left."""
    default = os.path.join(tempfile.gettempdir(), f"shardpipes-cache-{os.getuid()}")
    root = os.path.join(directory or default, _LAYOUT)
    try:
        if directory is None:
            os.makedirs(default, 0o700, exist_ok=True)
            if os.lstat(default).st_uid != os.getuid():
                raise PermissionError(0, "it belongs to another user")
        with locked(f"{root}/usage") as usage:
            used = int.from_bytes(os.pread(usage, 8, 0), "little")
        disk = shutil.disk_usage(root)
    except OSError as error:
        if is_full(error):
            _warn_full(root)
            return Cache(root, 0)
        raise Cache(root, 0).unusable(error) from error
    room = disk.free + min(used, disk.used)
    # Reading ahead plans with the limit, so it must be one that the disk can hold.
    return Cache(root, room // 2 if limit is None else min(limit, room * 9 // 10))
