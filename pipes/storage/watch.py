"""Detects changed files with inotify, so that batches need not `stat` every file.

Events are never read from inotify's queue; its length counts them. So forked workers can share
their parent's queue, of which a user may have only 128. A watch fires once, and is set again by the
next check of its file.
"""

import contextlib
import ctypes
import fcntl
import functools
import itertools
import os
import sys
import termios
import time
import weakref
from array import array
from pathlib import Path

_MODIFY, _ATTRIB, _CLOSE_WRITE, _DELETE_SELF, _MOVE_SELF = 0x2, 0x4, 0x8, 0x400, 0x800
_ONCE = 1 << 31
_EVENTS = ctypes.c_uint32(_MODIFY | _ATTRIB | _CLOSE_WRITE | _DELETE_SELF | _MOVE_SELF | _ONCE)
_LONGEST = 16 << 10  # bytes of events; the kernel walks through them to count them
_SHARE = 16  # use at most 1/16 of the user's watches
_RETRY_SECONDS = 60

_libc = ctypes.CDLL(None)
_serials = itertools.count(1)


class _Queue:
    def __init__(self) -> None:
        self.first, self.made = next(_serials) << 32, time.monotonic()
        self.descriptor, self.full, self.most = -1, True, 0
        if sys.platform == "linux":
            with contextlib.suppress(OSError, ValueError):
                limits = Path("/proc/sys/fs/inotify")
                if int((limits / "max_queued_events").read_text()) * 16 > _LONGEST:
                    self.most = int((limits / "max_user_watches").read_text()) // _SHARE
                    self.descriptor = _libc.inotify_init1(os.O_CLOEXEC)
        if self.descriptor >= 0:
            self.full = False
            weakref.finalize(self, os.close, self.descriptor).atexit = False

    def length(self) -> int:
        if self.descriptor < 0:
            return 0
        fcntl.ioctl(self.descriptor, termios.FIONREAD, length := array("i", (0,)))
        return length[0]


_queue: _Queue | None = None


def changes() -> int:
    """Return a number that changes whenever this machine changes a watched file."""
    global _queue
    queue = _queue
    if queue is None or (length := queue.length()) > _LONGEST:
        queue = _queue = _Queue()
        length = 0
    return queue.first + length


def watch(path: str) -> bool:
    """Have the next change of this file counted, if the system allows. Call `changes` first."""
    global _queue
    queue = _queue
    if queue is None or queue.full:
        if queue and queue.most and time.monotonic() - queue.made > _RETRY_SECONDS:
            _queue = None  # start a new queue: most of this one's files are no longer read
        return False
    number: int = _libc.inotify_add_watch(queue.descriptor, os.fsencode(path), _EVENTS)
    queue.full = number >= queue.most
    return number >= 0


Mark = tuple[bytes, int, int]
"""The name of a queue, a file's inode, and the number of its watch in that queue."""


@functools.cache
def _writes() -> tuple[bytes, _Queue]:
    """Make a queue for writes alone. A watch fires once, so a write changes its number."""
    return os.urandom(8), _Queue()


def mark(descriptor: int, status: os.stat_result) -> Mark | None:
    """Note the present state of an open file for `written_since`, if the system allows."""
    name, queue = _writes()
    number = -1 if queue.full else _watch_writes(queue, descriptor)
    queue.full |= number >= queue.most
    return (name, status.st_ino, number) if number >= 0 else None


def written_since(earlier: Mark | None, descriptor: int, status: os.stat_result) -> bool:
    """Whether this machine is known to have written to the file, whatever its times say."""
    name, queue = _writes()
    if earlier is None or earlier[:2] != (name, status.st_ino):
        return False
    return _watch_writes(queue, descriptor) > earlier[2]


def _watch_writes(queue: _Queue, descriptor: int) -> int:
    path, events = f"/proc/self/fd/{descriptor}".encode(), ctypes.c_uint32(_MODIFY | _ONCE)
    return int(_libc.inotify_add_watch(queue.descriptor, path, events))
