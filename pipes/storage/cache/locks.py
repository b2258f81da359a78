"""Locks on the cache's files: one for a process that writes a file, one for those that map it."""

import contextlib
import errno
import fcntl
import functools
import os
import struct
from collections.abc import Iterator

from ..mounts import Mount, kind_of

_NO_LOCKS = (errno.ENOLCK, errno.ENOSYS, errno.ENOTSUP)
_WHOLE_FILE = struct.Struct("hh28x")  # a `struct flock` of some type, with all else 0


@contextlib.contextmanager
def locked(path: str, *, wait: bool = True, shared: bool = False) -> Iterator[int]:
    """Open or create `path`, and lock it against other threads, processes and eviction.

    Without `wait`, a lock that is taken raises BlockingIOError. Several may hold a `shared` one.
    """
    while True:
        try:
            descriptor = os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)
        except FileNotFoundError:
            make_private(os.path.dirname(path))
            continue
        try:
            kind = fcntl.LOCK_SH if shared else fcntl.LOCK_EX
            lock(descriptor, kind | (0 if wait else fcntl.LOCK_NB))
            if _is_at(descriptor, path):
                yield descriptor
                return
        finally:
            lock(descriptor, fcntl.LOCK_UN)  # a forked child or a map may keep the file open
            os.close(descriptor)


def make_private(folder: str) -> None:
    """Create a folder and those above it, so that only their owner may enter them."""
    if not os.path.isdir(above := os.path.dirname(folder)):
        make_private(above)
    os.makedirs(folder, 0o700, exist_ok=True)


def lock(descriptor: int, operation: int) -> None:
    try:
        fcntl.flock(descriptor, operation)
    except OSError as error:
        if error.errno not in _NO_LOCKS:
            raise


def _is_at(descriptor: int, path: str) -> bool:
    """Tell whether `path` is still this file. The lock's last holder may have deleted it."""
    try:
        return os.path.samestat(os.fstat(descriptor), os.stat(path))
    except FileNotFoundError:
        return False


def hold(root: str, descriptor: int) -> None:
    """Keep a file from eviction for as long as it is open or mapped through this descriptor.

    Deleting a mapped file would free no room. The lock belongs to the open file, which a map keeps
    alive after its descriptor is closed.
    """
    if _can_hold(root):
        with contextlib.suppress(OSError):
            fcntl.fcntl(descriptor, fcntl.F_OFD_SETLK, _WHOLE_FILE.pack(fcntl.F_RDLCK, 0))


def is_held(root: str, descriptor: int) -> bool:
    if _can_hold(root):
        with contextlib.suppress(OSError):
            found = fcntl.fcntl(descriptor, fcntl.F_OFD_GETLK, _WHOLE_FILE.pack(fcntl.F_WRLCK, 0))
            return bool(_WHOLE_FILE.unpack(found)[0] != fcntl.F_UNLCK)
    return False


@functools.lru_cache(64)
def _can_hold(root: str) -> bool:
    """Tell whether `hold` is usable. On a network mount, its lock would block writers."""
    return hasattr(fcntl, "F_OFD_SETLK") and Mount(*kind_of(root), direct=False).is_disk
