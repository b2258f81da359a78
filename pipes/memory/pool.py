"""Batch memory that is reused, but only once every view of it is gone.

Fresh memory costs a page fault for every 4 KiB, which is more than copying into it does.
"""

import math
import mmap
import os
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from .._util.arrays import Bytes

SMALL = 32 << 10  # malloc serves these well
_SPARE_SLOTS = 32
_MOST_SLOTS = 256  # so that a caller who keeps every batch does not slow the search


class Slot:
    """A buffer, and a weak reference to the array through which it was last lent."""

    def __init__(self, memory: Bytes) -> None:
        self.memory = memory
        self._view = memoryview(memory.data)
        self._lease: weakref.ref[Bytes] | None = None

    def is_free(self) -> bool:
        return self._lease is None or self._lease() is None

    def when_unused(self, then: Callable[[], None]) -> None:
        """Call `then` once this process holds no view of the memory."""
        lease = self._lease and self._lease()
        if lease is None:
            then()
        else:
            weakref.finalize(lease, then).atexit = False

    def lend(self, size: int) -> Bytes:
        # numpy keeps this very array as the base of all views, as its own base is no array.
        lease = np.frombuffer(self._view, np.uint8, size)
        self._lease = weakref.ref(lease)
        return lease


class Pool:
    """Lends arrays from the slots that it made most recently."""

    def __init__(self) -> None:
        self._slots: list[Slot] = []
        self._lock = threading.RLock()

    def empty(self, shape: tuple[int, ...], dtype: DTypeLike) -> NDArray[Any]:
        size = math.prod(shape) * np.dtype(dtype).itemsize
        if size < SMALL:
            return np.empty(shape, dtype)
        with self._lock:
            return self._slot_for(size).lend(size).view(dtype).reshape(shape)

    def _slot_for(self, size: int) -> Slot:
        free = [slot for slot in self._slots if slot.is_free()]
        for slot in free[:-_SPARE_SLOTS] or self._slots[:-_MOST_SLOTS]:
            self._slots.remove(slot)
            self._retire(slot)
        for slot in free[-_SPARE_SLOTS:]:
            if size <= len(slot.memory) < 2 * size and slot in self._slots:
                return slot
        # An eighth of slack lets batches of varying length share slots.
        self._slots.append(self._make(-(-(size + size // 8) // mmap.PAGESIZE) * mmap.PAGESIZE))
        return self._slots[-1]

    def _make(self, size: int) -> Slot:
        # malloc's blocks start 16 bytes into a page, and AMD's processors copy from aligned files
        # to such an address at a third of their speed.
        memory = np.empty(size + mmap.PAGESIZE, np.uint8)
        return Slot(memory[-memory.ctypes.data % mmap.PAGESIZE :][:size])

    def _retire(self, slot: Slot) -> None:
        """Let go of a slot. Its memory lives on for as long as a caller holds a view of it."""


_pool = Pool()
_of_thread: ContextVar[Pool | None] = ContextVar("pool", default=None)


def use(pool: Pool) -> None:
    """Make `pool` serve this process."""
    global _pool
    _pool = pool
    _of_thread.set(None)


@contextmanager
def using(pool: Pool) -> Iterator[None]:
    """Make `pool` serve this thread for a while."""
    token = _of_thread.set(pool)
    try:
        yield
    finally:
        _of_thread.reset(token)


def empty(shape: tuple[int, ...], dtype: DTypeLike) -> NDArray[Any]:
    """Like `np.empty`, for the memory of a batch."""
    return (_of_thread.get() or _pool).empty(shape, dtype)


os.register_at_fork(after_in_child=lambda: use(Pool()))
