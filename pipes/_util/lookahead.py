"""A prefetching iterator. If nothing is ready, the caller computes the item itself."""

from __future__ import annotations

import contextlib
import contextvars
import functools
import os
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterator
from queue import Empty, SimpleQueue
from time import perf_counter
from typing import Any, Generic, TypeVar

import torch
from torch.utils.data import get_worker_info

from . import global_rng
from .background import Thread
from .executor import JOIN_TIMEOUT

T = TypeVar("T")

_AWAY = 1e-4  # seconds; if the caller's step is shorter, a thread costs more than it saves
_FEWEST, _MOST = 2, 64
_MOST_BYTES = 64 << 20
_POLL = 0.05  # seconds

_threaded: set[Lookahead[Any]] = set()


class _Local(threading.local):
    filling: Lookahead[Any] | None = None
    """The iterator that this thread works for."""
    paused: list[Lookahead[Any]]


_local = _Local()


class Lookahead(Generic[T]):
    """The items of an iterator that may run early, and on any thread.

    Args:
        depth: How many items to compute early; or a function that gives an item's bytes, and then
            the depth follows from those, and a caller who is quick gets no thread.
    """

    def __init__(self, items: Iterator[T], depth: int | Callable[[T], int]) -> None:
        self._items, self._size_of = items, depth if callable(depth) else None
        self._depth = self._most = _FEWEST if callable(depth) else depth
        self._ready: deque[T] = deque()
        self._computing = threading.Lock()
        self._computer: int | None = None
        """The id of the thread that is computing an item."""
        self._thread: Thread | None = None
        self._awake = self._wanted = self._blocked = self._ended = False
        self._unblock: SimpleQueue[None] = SimpleQueue()
        self._caller: Lookahead[Any] | None = None
        self.error: BaseException | None = None
        self.failed_early = False
        """Whether `error` was raised on the thread."""
        self.at_end: Callable[[], None] | None = None
        """Called on the thread, once it has computed the last item."""

    def each(self, ahead: bool = True) -> Iterator[T]:
        """Yield the items. With `ahead=False`, prefetch only what `wake` has asked for."""
        ready, away = self._ready, 0.0
        if ahead and self._size_of:
            self._most, away = _MOST, float(self._thread is not None)
            self._awake &= not self._ended  # it has yet to call `at_end`
        while ready or self._fetch():
            item = ready.popleft()
            if self._thread and torch.cuda.is_initialized():  # type: ignore[no-untyped-call]
                self._thread.hand_over(item)
            # Waking a thread costs more than all else here, so it refills many at a time.
            is_low = ahead and away > _AWAY and len(ready) <= self._depth // 2 and not self._awake
            if is_low or not (self._size_of or self._ended):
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
            self._want(None)
            self._thread.stop()
            _threaded.discard(self)
        # A thread that is still computing is stuck, perhaps on the network.
        if hasattr(self._items, "close") and not self._computing.locked():
            self._items.close()
        self._ready.clear()
        self.error = None  # its traceback would keep this in a cycle

    def is_awaited(self, block: bool) -> bool:
        """Tell whether all consumers downstream wait for this item. With `block`, wait for that."""
        assert self._thread is not None
        self._blocked = block
        while block and not (self._wanted or self._thread.stopping):
            with contextlib.suppress(Empty):
                self._unblock.get(timeout=_POLL)
        self._blocked = False
        return self._wanted and (self._caller is None or self._caller.is_awaited(block))

    def _want(self, caller: Lookahead[Any] | None) -> None:
        self._caller, self._wanted = caller, True
        if self._blocked:
            self._unblock.put(None)

    def _fetch(self) -> bool:
        """Wait for the item that the thread is computing, or compute one. False at the end."""
        self._want(_local.filling)
        with self._computing:
            self._wanted = False
            return bool(self._ready or self._compute())

    def _compute(self) -> tuple[T, ...]:
        """Queue the next item and return it in a tuple, which is empty at the end."""
        if self._ended:
            return ()
        self._computer = threading.get_ident()
        try:
            self._ready.append(item := next(self._items))
            return (item,)
        except BaseException as error:
            self._ended, self.failed_early = True, _local.filling is self
            self.error = None if isinstance(error, StopIteration) else error
            return ()
        finally:
            self._computer = None

    def _fill(self) -> None:
        assert self._thread is not None
        largest, thread, _local.filling = 1, self._thread, self
        while len(self._ready) < self._depth and not (self._wanted or thread.stopping):
            with self._computing:
                if not (made := self._compute()):
                    break
            if self._size_of:
                largest = max(largest, self._size_of(*made))
                self._depth = max(_FEWEST, min(self._most, _MOST_BYTES // largest))
            del made  # so that the next item can reuse its memory
        _local.filling = None
        if not self._ended:
            self._awake = False
        elif (at_end := self.at_end) and not self.error:
            self.at_end = None
            at_end()


def ahead(items: Iterator[T], depth: int) -> Generator[T, None, None]:
    """Yield the same items, computed on a thread up to `depth` items ahead."""
    if global_rng.is_held():
        yield from items
        return
    with contextlib.closing(Lookahead(items, depth)) as early:
        yield from early.each()


def consumer_waits(block: bool) -> bool:
    """Tell whether the training loop is certainly blocked, waiting for this thread's item.

    Only then may the thread use what they share, such as the global generators.

    Args:
        block: Wait until that is so.
    """
    filling = _local.filling
    return filling is None or get_worker_info() is not None or filling.is_awaited(block)


def _pause_all() -> None:
    """Wait for items in progress before a fork, which would copy locks in a held state."""
    _local.paused = []
    for each in _threaded.copy():
        if each._computer != threading.get_ident():
            wanted = each._wanted
            each._want(_local.filling)
            if each._computing.acquire(timeout=JOIN_TIMEOUT):
                _local.paused.append(each)
            each._wanted = wanted


def _resume_all() -> None:
    while _local.paused:
        _local.paused.pop()._computing.release()


def _in_child() -> None:
    while _threaded:
        each = _threaded.pop()
        each._thread, each._awake = None, False
    _local.filling = None
    _resume_all()


os.register_at_fork(before=_pause_all, after_in_parent=_resume_all, after_in_child=_in_child)
