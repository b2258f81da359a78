"""Opens the cache, and gets or creates its entries."""

from __future__ import annotations

import contextlib
import functools
import json
import logging
import math
import os
import shutil
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import xxhash

from . import entry
from .entry import CacheEntry, Make
from .locks import locked, make_private
from .maps import MEMORY_BYTES
from .space import Space, is_full, warn_full


def key_of(*parts: int | str) -> int:
    """Hash into a 128-bit key. Files are named by keys alone, so no name can escape the cache."""
    return xxhash.xxh3_128_intdigest(ascii(parts).encode())


@dataclass(frozen=True)
class Cache(Space):
    problem: str = ""
    """The reason why nothing can be stored here, if any.

    Each process then makes its own entries.
    """

    @property
    def room(self) -> int:
        """How many bytes of entries can be kept, on the disk or else in memory."""
        return self.limit or MEMORY_BYTES

    def room_to_map(self, found: CacheEntry) -> int | None:
        """Return the `room` for `Maps.put`. A process maps at most half of the cache."""
        return self.limit // 2 if found.on_disk else None

    def get(
        self,
        key: int,
        make: Make,
        *,
        accept: Callable[[CacheEntry], bool] = CacheEntry.is_sound,
        wait: bool = True,
        most: float = math.inf,
    ) -> CacheEntry:
        """Get an entry, or create it with `make`. One process creates it while the others wait.

        Args:
            key: Must change with everything that decides the bytes, and with their layout.
            accept: Tells whether a stored entry is usable. Otherwise it is made again.
            wait: If false, raise BlockingIOError where another process is making it.
            most: Raise TooLargeError once `make` has written more.
        """
        if not self.limit:
            return entry.write(self, key, make, most)
        if (found := entry.read(self, key)) and accept(found):
            return found
        with contextlib.ExitStack() as stack:
            try:
                stack.enter_context(locked(lock := self.path(key, "part"), wait=wait))
                stack.callback(self.remove, lock, 0)
            except BlockingIOError:
                raise
            except OSError:  # the disk is full, or has become read-only
                pass
            if (found := entry.read(self, key)) and accept(found):  # another process made it
                return found
            del found  # an entry that is still mapped cannot be evicted
            return entry.write(self, key, make, most)

    def note(
        self,
        key: int,
        ask: Callable[[], Any],
        accept: Callable[[Any], bool] = lambda value: True,
    ) -> Any:
        """Get or create an entry with a JSON value, such as the answer of a server."""
        found = self.get(
            key,
            lambda out: out.write(json.dumps(ask()).encode()),
            accept=lambda old: old.is_sound() and accept(json.loads(bytes(old.data))),
        )
        return json.loads(bytes(found.data))

    def discard(self, key: int) -> None:
        """Delete an entry whose content turned out to be bad, so that it is created again."""
        if self.limit:
            self.remove(self.path(key, "made"))


@functools.lru_cache(64)
def open_cache(directory: str | None, limit: int | None) -> Cache:
    """Open the cache in `directory`. By default it may use half of the disk's free space."""
    default = os.path.join(tempfile.gettempdir(), f"shardpipes-cache-{os.getuid()}")
    root = os.path.join(directory or default, f"shardpipes-v2-{os.getuid()}")
    try:
        os.makedirs(os.path.dirname(directory or default), exist_ok=True)
        for folder in (root,) if directory else (default, root):
            _claim(folder)
        with locked(f"{root}/usage") as usage:
            used = int.from_bytes(os.pread(usage, 8, 0), "little")
        disk = shutil.disk_usage(root)
    except OSError as error:
        if is_full(error):
            warn_full(root)
            return Cache(root, 0)
        problem = str(Cache(root, 0).unusable(error))
        logging.getLogger("shardpipes").warning("shardpipes: %s", problem)
        return Cache(root, 0, problem)
    room = disk.free + min(used, disk.used)
    # Reading ahead plans with the limit, so it must be one that the disk can hold.
    return Cache(root, room // 2 if limit is None else min(limit, room * 9 // 10))


def _claim(folder: str) -> None:
    """Make sure that the folder exists, is this user's, and is closed to others."""
    make_private(folder)
    status = os.lstat(folder)
    if status.st_uid != os.getuid():
        with tempfile.TemporaryFile(dir=folder) as ours:  # some mounts give all files one owner
            if os.fstat(ours.fileno()).st_uid != status.st_uid:
                raise PermissionError(0, "it belongs to another user")
    elif status.st_mode & 0o077:
        with contextlib.suppress(OSError):  # some mounts have no modes
            os.chmod(folder, status.st_mode & 0o700)
