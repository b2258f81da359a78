"""Batch memory that is reused, but only once every view of it is gone.

Fresh memory costs a page fault for every 4 KiB, which is more than copying into it does.
"""

import contextlib
import math
import mmap
import os
import threading
import weakref
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from .._util.arrays import Bytes

SMALL = 32 << 10  # malloc serves these well
_MAPPED = 1 << 20  # malloc might keep larger blocks from the system when they are freed
_PATIENCE = 256  # retire a slot that was not used for this many allocations
_BETWEEN_EPOCHS = 16  # slots that are kept


class Slot:
    """A buffer, and a weak reference to the array through which it was last lent."""

    def __init__(self, memory: Bytes) -> None:
        self.memory, self.size = memory, len(memory)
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
        # All views keep this array as their base, because its own base is not an array.
        lease = np.frombuffer(self._view, np.uint8, size)
        self._lease = weakref.ref(lease)
        return lease


class Pool:
    """Lends arrays from reusable slots. Spare bytes never exceed the peak of lent bytes."""

    def __init__(self) -> None:
        self._slots: dict[Slot, int] = {}
        """Each slot with the turn at which it was last lent, oldest first."""
        self._turn = self._most_lent = 0
        self._lock = threading.RLock()

    def empty(self, shape: tuple[int, ...], dtype: DTypeLike) -> NDArray[Any]:
        size = math.prod(shape) * np.dtype(dtype).itemsize
        if size < SMALL:
            return np.empty(shape, dtype)
        with self._lock:
            slot = self._free_slot(size) or self._new_slot(size)
            self._slots.pop(slot, None)
            self._slots[slot] = self._turn = self._turn + 1
            lease = slot.lend(size)
            if self._slots[oldest := next(iter(self._slots))] <= self._turn - _PATIENCE:
                self._remove(oldest)
        return lease.view(dtype).reshape(shape)

    def trim(self) -> None:
        """Keep only the latest slots, however many batches the caller has held."""
        with self._lock:
            for slot in list(self._slots)[:-_BETWEEN_EPOCHS]:
                self._remove(slot)

    def _free_slot(self, size: int) -> Slot | None:
        """Find the free slot that was lent last, which is likeliest to be in the CPU's cache."""
        for slot in reversed(self._slots):
            if size <= slot.size < 2 * size and slot.is_free():
                return slot
        return None

    def _new_slot(self, size: int) -> Slot:
        # An eighth of slack lets batches of varying length share slots.
        size = -(-(size + size // 8) // mmap.PAGESIZE) * mmap.PAGESIZE
        free = [slot for slot in self._slots if slot.is_free()]
        spare = sum(slot.size for slot in free)
        lent = sum(slot.size for slot in self._slots) - spare + size
        self._most_lent = max(self._most_lent, lent)
        for slot in free:
            if spare > self._most_lent:
                spare -= slot.size
                self._remove(slot)
        return self._make(size)

    def _remove(self, slot: Slot) -> None:
        del self._slots[slot]
        self._retire(slot)

    def _make(self, size: int) -> Slot:
        if size >= _MAPPED:
            with contextlib.suppress(OSError):  # then numpy raises the MemoryError
                mapped = mmap.mmap(-1, size, mmap.MAP_PRIVATE)
                with contextlib.suppress(AttributeError, OSError):
                    mapped.madvise(mmap.MADV_HUGEPAGE)
                return Slot(np.frombuffer(mapped, np.uint8))
        # malloc's blocks start 16 bytes into a page, and AMD's processors copy from aligned files
        # to such an address at a third of their speed.
        memory = np.empty(size + mmap.PAGESIZE, np.uint8)
        return Slot(memory[-memory.ctypes.data % mmap.PAGESIZE :][:size])

    def _retire(self, slot: Slot) -> None:
        """Release a slot. Its memory lives on for as long as a caller holds a view of it."""


_of_process: Callable[[], Pool | None] = lambda: None  # noqa: E731
_of_thread: ContextVar[Pool | None] = ContextVar("pool", default=None)


def of_process() -> Pool:
    """Get this process's pool. Its memory is freed when no pipe holds the pool any more."""
    if (pool := _of_process()) is None:
        use(pool := Pool())
    return pool


def use(pool: Pool) -> None:
    """Make `pool` this process's pool, for as long as it is alive."""
    global _of_process
    _of_process = weakref.ref(pool)


@contextlib.contextmanager
def using(pool: Pool) -> Iterator[None]:
    """Make `pool` this thread's pool, inside the block."""
    token = _of_thread.set(pool)
    try:
        yield
    finally:
        _of_thread.reset(token)


def empty(shape: tuple[int, ...], dtype: DTypeLike) -> NDArray[Any]:
    """Like `np.empty`, for the memory of a batch."""
    return (_of_thread.get() or of_process()).empty(shape, dtype)


def _after_fork() -> None:
    use(Pool())
    _of_thread.set(None)


os.register_at_fork(after_in_child=_after_fork)
