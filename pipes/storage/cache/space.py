"""Counts the cache's disk space, and evicts entries to stay within the limit."""

import contextlib
import errno
import fcntl
import functools
import logging
import os
import re
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from ..._util.executor import Executor
from ...errors import PipeError
from .locks import is_held, lock, locked

BLOCK = 4096

_ENTRY = re.compile(r"[0-9a-f]{32}\.(\d+|made|part)")
_KINDS = {"made": "indexes and unpacked data", "part": "unfinished"}
_LOW_WATER = 0.85  # evict in bulk, since each eviction must scan the cache
_HIGH_WATER = 0.97  # the room above it is for those who write while eviction runs
_UNCOUNTED = 1 << 62
_UNFINISHED_NANOSECONDS = 600 * 10**9  # a younger file may have a writer without locks
_ADVANCE = 32 << 20

_advances: dict[tuple[str, int, int], int] = {}
"""For each cache and process, the bytes that are reserved but not yet written."""


@dataclass(frozen=True)
class Space:
    """The disk space of a cache. Bytes count from before their write until their deletion."""

    root: str
    limit: int

    def path(self, key: int, suffix: int | str) -> str:
        spread = key + suffix if isinstance(suffix, int) else key
        return f"{self.root}/{spread & 255:02x}/{key:032x}.{suffix}"

    def admit(self, size: int, allocate: Callable[[], None]) -> bool:
        """Reserve `size` bytes, evicting if necessary. Return whether that worked.

        If eviction may be running, `allocate` is called to take the space on the disk at once.
        Otherwise the eviction's scan would not see it, and would undo the reservation.
        """
        if self._from_advance(size):
            return True
        full = False

        def attempt() -> bool:
            nonlocal full
            try:
                used = self._count(size, self.limit, allocate)
            except OSError as error:
                if not (full := is_full(error)):
                    raise
                return False
            if self.limit * _HIGH_WATER < used <= self.limit:
                Executor(1).submit(self._evict_ahead)
            return used <= self.limit

        try:
            if attempt():
                return True
            with locked(f"{self.root}/evicting"):
                if attempt():  # the lock's previous holder has made room
                    return True
                self._evict(size, full)
            return attempt()
        except OSError as error:
            if is_full(error):
                warn_full(self.root)
            return False

    def _from_advance(self, size: int) -> bool:
        """Reserve from a bulk reservation while the cache is far from full, to avoid its lock."""
        key, step = (self.root, self.limit, os.getpid()), min(_ADVANCE, self.limit >> 10)
        if size > step:
            return False
        left = _advances.pop(key, 0)  # a concurrent thread makes its own reservation
        with contextlib.suppress(OSError):
            if left < size and self._count(step, self.limit // 2) <= self.limit // 2:
                left += step
        _advances[key] = _advances.pop(key, 0) + (left - size if left >= size else left)
        return left >= size

    def remove(self, path: str, size: int | None = None) -> None:
        """Delete a file, if it exists. `size` is the number of bytes that were reserved for it."""
        with contextlib.suppress(OSError):
            size = os.stat(path).st_blocks * 512 if size is None else size
            os.unlink(path)
            if size:
                self._count(-size)

    def clear(self) -> int:
        """Delete all entries that are not in use, and return the freed bytes."""
        with locked(f"{self.root}/evicting"):
            return self._evict(self.limit, full=False)

    def contents(self) -> dict[str, dict[str, int]]:
        """Count the `files` and `bytes` of each kind of entry."""
        found: dict[str, dict[str, int]] = {}
        for _, taken, path in self._entries():
            name = _KINDS.get(path.rpartition(".")[2], "remote data")
            kind = found.setdefault(name, {"files": 0, "bytes": 0})
            kind["files"], kind["bytes"] = kind["files"] + 1, kind["bytes"] + taken
        return dict(sorted(found.items()))

    def shrink(self) -> None:
        """Evict some entries because the disk is full."""
        with contextlib.suppress(OSError), locked(f"{self.root}/evicting"):
            self._evict(0, full=True)

    def unusable(self, error: OSError) -> PipeError:
        return PipeError(
            f"the cache {self.root} cannot be written: {error.strerror}. Name "
            "a writable folder on a local disk with cache_dir or SHARDPIPES_CACHE_DIR."
        )

    def _count(
        self, change: int, most: int = 2 * _UNCOUNTED, before: Callable[[], None] = lambda: None
    ) -> int:
        """Add `change` to the bytes in use unless that exceeds `most`, and return the sum."""
        with locked(f"{self.root}/usage") as usage:
            stored = os.pread(usage, 8, 0)
            used = int.from_bytes(stored, "little") if len(stored) == 8 else _UNCOUNTED
            if (used := max(0, used + change)) <= most and change:
                before()
                write_at(usage, used.to_bytes(8, "little"), 0)
        return used

    def _evict_ahead(self) -> None:
        with contextlib.suppress(OSError), locked(f"{self.root}/evicting", wait=False):
            if self._count(0) > self.limit * _HIGH_WATER:
                self._evict(0, full=False)

    def _evict(self, size: int, full: bool) -> int:
        """Delete the oldest entries that no process writes or maps, and return the freed bytes.

        Other processes keep writing meanwhile. Unfinished files of killed processes are always
        deleted.
        """
        counted = self._count(0)
        entries = sorted(self._entries())
        used = found = sum(taken for _, taken, _ in entries)
        if full:
            warn_full(self.root)
        target = min(self.limit, used if full else self.limit) * _LOW_WATER - size
        change = used - counted
        for last_use, taken, path in entries:
            if used <= target and last_use:
                break
            with contextlib.suppress(OSError), open(path, "r+b", buffering=0) as entry:
                lock(entry.fileno(), fcntl.LOCK_EX | fcntl.LOCK_NB)
                if not is_held(self.root, entry.fileno()):
                    os.unlink(path)
                    used, change = used - taken, change - taken
                    self._count(change)
                    change = 0
        self._count(change)
        return found - used

    def _entries(self) -> Iterator[tuple[int, int, str]]:
        """Yield (last use, bytes, path) for each file. The last use of an abandoned file is 0."""
        left_before = time.time_ns() - _UNFINISHED_NANOSECONDS
        for folder in os.listdir(self.root):
            with contextlib.suppress(OSError), os.scandir(f"{self.root}/{folder}") as entries:
                for entry in entries:
                    if _ENTRY.fullmatch(entry.name):
                        with contextlib.suppress(FileNotFoundError):
                            status = entry.stat(follow_symlinks=False)
                            used = max(status.st_atime_ns, status.st_mtime_ns)
                            size = max(status.st_blocks, 1) * 512
                            # Count its full length, also the unwritten part.
                            if entry.name.endswith(".part"):
                                used, size = used * (used > left_before), max(size, status.st_size)
                            yield used, size, entry.path


def is_full(error: OSError) -> bool:
    return error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


@functools.cache
def warn_full(root: str) -> None:
    message = "shardpipes: the disk of the cache %s is full, so more is fetched again. %s"
    logging.getLogger("shardpipes").warning(message, root, "Free some room, or lower cache_bytes.")


def write_at(descriptor: int, data: bytes | memoryview, offset: int) -> None:
    """Write all of `data`. On a filling disk, a short write comes before the error."""
    while (done := os.pwrite(descriptor, data, offset)) < len(data):
        data, offset = data[done:], offset + done
