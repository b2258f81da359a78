"""A prefetching iterator. If nothing is ready, the caller computes the item itself."""

from __future__ import annotations

import contextvars
import functools
import os
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterator
from time import perf_counter
from typing import Any, Generic, TypeVar

from .background import Thread
from .executor import JOIN_TIMEOUT

T = TypeVar("T")

_AWAY = 1e-4  # seconds; a caller who is back sooner would lose more by the handover than it gains
_FEWEST, _MOST = 2, 64
_MOST_BYTES = 64 << 20

_threaded: set[Lookahead[Any]] = set()
_paused = threading.local()


class Lookahead(Generic[T]):
    """The items of a generator that may run early, and on any thread.

    Args:
        size_of: The bytes that an item holds.
    """

    def __init__(self, items: Generator[T, None, None], size_of: Callable[[T], int]) -> None:
        self._items, self._size_of = items, size_of
        self._ready: deque[T] = deque()
        self._computing = threading.Lock()
        self._thread: Thread | None = None
        self._depth = self._most = _FEWEST
        self._awake = self._wanted = self._ended = False
        self.error: BaseException | None = None
        self.at_end: Callable[[], None] | None = None
        """Called on the thread, once it has computed the last item."""

    def each(self, ahead: bool) -> Iterator[T]:
        """The items. Without `ahead`, no more are computed early than `wake` asked for."""
        ready, away = self._ready, 0.0
        if ahead:
            self._most, away = _MOST, float(self._thread is not None)
            self._awake &= not self._ended  # it has yet to call `at_end`
        while ready or self._fetch():
            item = ready.popleft()
            # Waking a thread costs more than all else here, so it refills many at a time.
            if len(ready) <= self._depth // 2 and ahead and away > _AWAY and not self._awake:
                self.wake()
            left = perf_counter()
            yield item
            away = perf_counter() - left
        if self.error:
            raise self.error

    def wake(self) -> None:
        """Have the thread compute the next few items."""
        if self._thread is None:
            # The context says where batches are built, as in pinned memory.
            self._thread = Thread(functools.partial(contextvars.copy_context().run, self._fill))
            _threaded.add(self)
        self._awake = True
        self._thread.wake()

    def close(self) -> None:
        self._ended, self.at_end = True, None
        if self._thread and not self._thread.stopping:  # else the interpreter is ending
            self._thread.stop()
            _threaded.discard(self)
        if not self._computing.locked():  # or the thread is stuck, perhaps on the network
            self._items.close()
        self._ready.clear()
        self.error = None  # its traceback would keep this in a cycle

    def _fetch(self) -> bool:
        """Wait for the item that the thread is at, or else compute one. False at the end."""
        self._wanted = True
        with self._computing:
            self._wanted = False
            return bool(self._ready) or self._compute() is not None

    def _compute(self) -> T | None:
        if not self._ended:
            try:
                self._ready.append(item := next(self._items))
                return item
            except BaseException as error:
                self._ended = True
                self.error = None if isinstance(error, StopIteration) else error
        return None

    def _fill(self) -> None:
        assert self._thread is not None
        largest, thread = 1, self._thread
        while len(self._ready) < self._depth and not (self._wanted or thread.stopping):
            with self._computing:
                if (item := self._compute()) is None:
                    break
            largest = max(largest, self._size_of(item))
            self._depth = max(_FEWEST, min(self._most, _MOST_BYTES // largest))
        if not self._ended:
            self._awake = False
        elif (at_end := self.at_end) and not self.error:
            self.at_end = None
            at_end()


def _pause_all() -> None:
    """A fork copies the locks that a thread holds, but not the thread. So let items be finished."""
    _paused.all = []
    for each in _threaded.copy():
        each._wanted = True
        if each._computing.acquire(timeout=JOIN_TIMEOUT):
            _paused.all.append(each)
        each._wanted = False


def _resume_all() -> None:
    while _paused.all:
        _paused.all.pop()._computing.release()


def _in_child() -> None:
    while _threaded:
        each = _threaded.pop()
        each._thread, each._awake = None, False
    _resume_all()


os.register_at_fork(before=_pause_all, after_in_parent=_resume_all, after_in_child=_in_child)
