"""Keeps memory that a forked child inherits from being reused or freed.

A child's copy of a batch is a view of the same shared memory, and the parent cannot tell when the
child drops it. So every batch that is alive at a fork is held until that child exits. The parent
sees the exit when a pipe closes.
"""

import gc
import os
import select
import threading
import weakref

from .._util.arrays import Bytes

_live: "weakref.WeakValueDictionary[int, Bytes]" = weakref.WeakValueDictionary()
_held: dict[int, list[Bytes]] = {}
"""The batches held for each child, keyed by the read end of the pipe to that child."""
_child_ends: list[int] = []
_lock = threading.RLock()


def protect(lease: Bytes) -> None:
    with _lock:
        _live[id(lease)] = lease
        if _held:
            _drop_ended()


def _drop_ended() -> None:
    poll = select.poll()
    for fd in _held:
        poll.register(fd)
    for fd, _ in poll.poll(0):
        os.close(fd)
        del _held[fd]


def _before() -> None:
    _lock.acquire()
    _drop_ended()
    if leases := list(_live.values()):
        ours, theirs = os.pipe()
        _held[ours] = leases
        _child_ends.append(theirs)


def _in_parent() -> None:
    while _child_ends:
        os.close(_child_ends.pop())
    _lock.release()


def _in_child() -> None:
    global _lock
    # Never collect the parent's garbage in the child: FFmpeg's objects would wait forever for
    # threads.
    gc.freeze()
    _lock = threading.RLock()
    _child_ends.clear()  # left open until this process ends
    _live.clear()
    while _held:
        os.close(_held.popitem()[0])


os.register_at_fork(before=_before, after_in_parent=_in_parent, after_in_child=_in_child)
