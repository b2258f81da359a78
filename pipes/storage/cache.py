"""The disk cache that all processes of a machine share: its place, locks and size limit.

Layout, version 1, under `<cache_dir>/shardpipes-v1/`:

    usage             the bytes in use, as a little-endian u64; a hint, which eviction corrects
    XX/KEY.N          segment N of a remote object: see `segments`
    XX/KEY.made       a derived file; `KEY.part` while it is being made
    XX/KEY.note       a small answer of a server: see `notes`

Any of these may be deleted at any time. The only locks are `flock`s, which die with their holder.
"""

import contextlib
import fcntl
import functools
import os
import re
import shutil
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass

import xxhash

from ..errors import PipeError

_LAYOUT = "shardpipes-v1"
_ENTRY = re.compile(r"[0-9a-f]{32}\.(\d+|made|part|note)")
_LOW_WATER = 0.85  # evicting in bulk pays for the scan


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

    @contextlib.contextmanager
    def room(self, size: int) -> Iterator[bool]:
        """Evict until `size` more bytes fit, and tell whether they do. Allocate them inside."""
        with locked(f"{self.root}/usage") as usage:
            stored = os.pread(usage, 8, 0)
            used = int.from_bytes(stored, "little")
            if len(stored) < 8 or used + size > self.limit:
                used = self._evict(int(self.limit * _LOW_WATER) - size)
            os.pwrite(usage, (used + size).to_bytes(8, "little"), 0)
            yield used + size <= self.limit

    def unusable(self, error: OSError) -> PipeError:
        return PipeError(
            f"the cache {self.root} cannot be written: {error.strerror}. Lower cache_bytes, or "
            "name a folder on a local disk with cache_dir or SHARDPIPES_CACHE_DIR."
        )

    def _evict(self, target: int) -> int:
        """Delete the oldest entries that nobody is writing; return the bytes that remain."""
        entries = sorted(self._entries())
        used = sum(size for _, size, _ in entries)
        for _, size, path in entries:
            if used <= target:
                break
            with contextlib.suppress(OSError), open(path, "r+b", buffering=0) as entry:
                fcntl.flock(entry, fcntl.LOCK_EX | fcntl.LOCK_NB)
                os.unlink(path)
                used -= size
        return used

    def _entries(self) -> Iterator[tuple[int, int, str]]:
        for folder in os.listdir(self.root):
            with contextlib.suppress(OSError), os.scandir(f"{self.root}/{folder}") as entries:
                for entry in entries:
                    if _ENTRY.fullmatch(entry.name):
                        with contextlib.suppress(FileNotFoundError):
                            status = entry.stat(follow_symlinks=False)
                            yield status.st_mtime_ns, max(status.st_blocks, 1) * 512, entry.path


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
            fcntl.flock(descriptor, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
            if _is_at(descriptor, path):  # its last holder may have moved or deleted it
                yield descriptor
                return
        finally:
            fcntl.flock(descriptor, fcntl.LOCK_UN)  # a forked child may hold a copy open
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
        raise Cache(root, 0).unusable(error) from error
    return Cache(root, (disk.free + min(used, disk.used)) // 2 if limit is None else limit)
