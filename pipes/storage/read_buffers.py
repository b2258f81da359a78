"""Buffers of bytes that were read ahead from files which are not mapped."""

from __future__ import annotations

import contextlib
import mmap
import os
import threading
from bisect import bisect_right
from collections import OrderedDict
from collections.abc import Callable
from functools import partial
from typing import Any

from .._util.arrays import Bytes
from .._util.executor import Executor
from ..memory.memory_map import address_limit

HELD_BYTES = 256 << 20
THREADS = 16
_RUN_BYTES = 1 << 20
_OVERHEAD = 1024  # bytes of Python objects for each buffered range
_SPARE_BYTES = 1 << 30  # free address space needed; a thread's stack and malloc take some 70 MB


class Task:
    """Work that a thread may do early. Otherwise the first caller of `result` does it."""

    __slots__ = ("_lock", "_value", "work")

    def __init__(self, work: Callable[[], Any]) -> None:
        self.work: Callable[[], Any] | None = work
        self._lock = threading.Lock()

    def result(self) -> Any:
        if self.work is not None:
            with self._lock:
                if self.work is not None:
                    self._value = self.work()
                    self.work = None
        return self._value

    def begin(self) -> None:
        if _State.readers.running >= THREADS or _has_spare_addresses():
            with contextlib.suppress(RuntimeError):  # no more threads may be started
                _State.readers.submit(partial(_attempt, self))


def _has_spare_addresses() -> bool:
    """Tell whether `ulimit -v` allows one more thread, and leaves room for a DataLoader's."""
    if address_limit() is None:
        return True
    try:
        mmap.mmap(-1, _SPARE_BYTES, mmap.MAP_PRIVATE, prot=0).close()
    except OSError:
        return False
    return True


def _attempt(task: Task) -> None:
    with contextlib.suppress(Exception):
        if not isinstance(task, BufferedRange) or task in _State.runs:
            task.result()


class BufferedRange(Task):
    """A range of a file, which is read on first use or ahead of it."""

    __slots__ = ("start", "stop")

    def __init__(self, fetch: Callable[[int, int], Bytes], start: int, stop: int) -> None:
        super().__init__(partial(fetch, start, stop))
        self.start, self.stop = start, stop


class _State:
    lock = threading.RLock()  # reentrant: the garbage collector may drop a file's runs at any time
    readers = Executor(THREADS)
    runs: OrderedDict[BufferedRange, ReadBuffers] = OrderedDict()  # noqa: RUF012
    size = 0


class ReadBuffers:
    """The buffered ranges of one file, which do not overlap. All files share one LRU budget."""

    def __init__(self) -> None:
        self._starts: list[int] = []
        self._runs: list[BufferedRange] = []

    def find(self, start: int, stop: int) -> list[BufferedRange] | None:
        """Return the buffered ranges that cover a range, or None if they leave a gap."""
        if not self._runs:
            return None
        found = []
        with _State.lock:
            at = bisect_right(self._starts, start) - 1
            while start < stop:
                if not 0 <= at < len(self._runs):
                    return None
                if not (run := self._runs[at]).start <= start < run.stop:
                    return None
                _State.runs.move_to_end(run)
                found.append(run)
                start, at = run.stop, at + 1
        return found

    def cover(
        self, start: int, stop: int, fetch: Callable[[int, int], Bytes]
    ) -> list[BufferedRange]:
        """Add unread buffered ranges for the gaps in a range, and return the new ones."""
        added = []
        with _State.lock:
            while start < stop:
                at = bisect_right(self._starts, start)
                if at and start < (run := self._runs[at - 1]).stop:
                    _State.runs.move_to_end(run)
                else:
                    run = BufferedRange(
                        fetch, start, min(stop, start + _RUN_BYTES, *self._starts[at : at + 1])
                    )
                    self._starts.insert(at, start)
                    self._runs.insert(at, run)
                    _State.runs[run] = self
                    _State.size += run.stop - start + _OVERHEAD
                    added.append(run)
                start = run.stop
            while _State.size > HELD_BYTES:
                oldest, owner = next(iter(_State.runs.items()))
                owner._drop(oldest)
        return added

    def clear(self) -> None:
        with _State.lock:
            for run in self._runs[::-1]:
                self._drop(run)

    def _drop(self, run: BufferedRange) -> None:
        if _State.runs.pop(run, None) is not None:
            at = bisect_right(self._starts, run.start) - 1
            del self._starts[at], self._runs[at]
            _State.size -= run.stop - run.start + _OVERHEAD


def _in_child() -> None:
    _State.lock, _State.readers = threading.RLock(), Executor(THREADS)
    for run, owner in list(_State.runs.items()):
        if run.work:  # one of the parent's threads may hold its lock
            owner._drop(run)


os.register_at_fork(
    before=lambda: _State.lock.acquire(),
    after_in_parent=lambda: _State.lock.release(),
    after_in_child=_in_child,
)
