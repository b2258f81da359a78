"""`preadv` by way of a pipe, for FUSE mounts that use the page cache.

Before each plain read, FUSE asks its server for the file's attributes if they have expired, even
where the bytes are cached. A splice does not, and moves no bytes until they leave the pipe.
"""

import contextlib
import os
import re
import sys
from collections.abc import Sequence

_SINCE = [6, 5]  # before Linux 6.5, a splice was a plain read
AVAILABLE = sys.platform == "linux" and (
    list(map(int, re.findall(r"\d+", os.uname().release)[:2])) >= _SINCE
)
_MOST_IDLE = 4

_idle: list[tuple[int, int]] = []


def spliced(descriptor: int, buffers: Sequence[memoryview], offset: int) -> int:
    """Read up to a pipe's capacity, and return the number of bytes."""
    try:
        ends = _idle.pop()
    except IndexError:
        try:
            ends = os.pipe()
        except OSError:
            return os.preadv(descriptor, buffers, offset)
    empty = False
    try:
        count = os.splice(descriptor, ends[1], sum(map(len, buffers)), offset)
        taken = count and os.readv(ends[0], buffers)
        empty = taken == count
        return taken
    finally:
        if empty and len(_idle) < _MOST_IDLE:
            _idle.append(ends)
        else:
            _close(ends)


def _close(ends: tuple[int, int]) -> None:
    for end in ends:
        with contextlib.suppress(OSError):
            os.close(end)


def _in_child() -> None:
    while _idle:
        _close(_idle.pop())


os.register_at_fork(after_in_child=_in_child)
