"""Threads that work ahead of an iteration and end with it."""

import atexit
import contextlib
import itertools
import math
import threading
import weakref
from collections import deque
from collections.abc import Callable, Generator, Iterator
from queue import SimpleQueue
from typing import Any, TypeVar

import torch
from torch.utils.data import get_worker_info

from . import global_rng
from .containers import tensors_in
from .executor import JOIN_TIMEOUT

T = TypeVar("T")

_running: "weakref.WeakSet[Thread]" = weakref.WeakSet()
_local = threading.local()


class Thread(threading.Thread):
    """Calls `work` once for each `wake`, until stopped."""

    def __init__(self, work: Callable[[], None]) -> None:
        super().__init__(name="shardpipes", daemon=True)
        self._work = work
        self._calls: SimpleQueue[None] = SimpleQueue()
        self._stream = torch.cuda.current_stream() if torch.cuda.is_initialized() else None  # type: ignore[no-untyped-call]
        self.stopping = False
        _running.add(self)
        try:
            self.start()
        except BaseException:  # after Ctrl-C the thread may run, and nobody would hold it
            self.stop()
            raise

    def run(self) -> None:
        if self._stream is not None:  # a new thread would start on the first GPU
            torch.cuda.set_stream(self._stream)
        while self._calls.get() is None and not self.stopping:
            self._work()
        del self._work

    def wake(self) -> None:
        self._calls.put(None)

    def hand_over(self, item: Any) -> None:
        """Make an item's GPU tensors safe on the caller's stream, if that has changed meanwhile."""
        ours = self._stream or torch.cuda.default_stream(0)
        if torch.cuda.current_stream() == ours:
            return
        for tensor in tensors_in(item):
            if tensor.is_cuda:
                stream = torch.cuda.current_stream(tensor.device)
                same = ours.device == tensor.device
                made_on = ours if same else torch.cuda.default_stream(tensor.device)
                if stream != made_on:
                    stream.wait_stream(made_on)
                    tensor.record_stream(stream)

    def stop(self) -> None:
        self.stopping = True
        self.wake()
        # It is not alive in a forked child, nor once the interpreter is taking modules apart.
        if self.is_alive() and self is not threading.current_thread():
            self.join(JOIN_TIMEOUT)


@atexit.register
def _stop_all() -> None:
    # A daemon thread that is inside torch when the interpreter ends aborts the process.
    for thread in list(_running):  # one may be waiting for another
        thread.stopping = True
    with contextlib.suppress(KeyError):
        while True:  # a thread may start another before it stops
            _running.pop().stop()


class _Demand:
    """Tells the thread of `ahead` whether its consumer is waiting for the item in the making."""

    def __init__(self) -> None:
        self._outer: _Demand | None = getattr(_local, "demand", None)
        self._changed = threading.Condition(threading.Lock())
        self._asked, self._blocked = 0.0, False
        self.made = 0

    def ask(self, items: float) -> None:
        self._asked += items
        if self._blocked:
            with self._changed:
                self._changed.notify_all()

    def is_waiting(self, block: bool) -> bool:
        if block and self._asked <= self.made:
            with self._changed:
                self._blocked = True
                self._changed.wait_for(lambda: self._asked > self.made)
        if self._asked <= self.made:
            return False
        return self._outer is None or self._asked == math.inf or self._outer.is_waiting(block)


def consumer_waits(block: bool) -> bool:
    """Whether the training loop surely stands still until this thread delivers.

    Only then may the thread use what they share, such as the global generators.

    Args:
        block: Wait until that is so.
    """
    demand = getattr(_local, "demand", None)
    return demand is None or get_worker_info() is not None or demand.is_waiting(block)


def ahead(items: Iterator[T], depth: int) -> Generator[T, None, None]:
    """The same items, computed on a thread up to `depth` items ahead."""
    if global_rng.is_held():
        yield from items
        return
    ready: SimpleQueue[tuple[Any, BaseException | None]] = SimpleQueue()
    demand = _Demand()

    def compute() -> None:
        _local.demand = demand
        try:
            ready.put((next(items), None))
        except BaseException as error:
            ready.put((None, error))
        demand.made += 1

    thread = Thread(compute)
    try:
        for number in itertools.count():
            demand.ask(1)
            for _ in range(0 if number else depth):
                thread.wake()
            item, error = ready.get()
            if isinstance(error, StopIteration):
                return
            if error is not None:
                raise error
            if torch.cuda.is_initialized():  # type: ignore[no-untyped-call]
                thread.hand_over(item)
            thread.wake()
            yield item
    finally:
        demand.ask(math.inf)
        thread.stop()
        while not ready.empty():  # an error's traceback would keep these in a cycle
            ready.get()


class BackgroundJobs:
    """Runs jobs that only save time later. Their errors are left for the real read to find."""

    def __init__(self) -> None:
        self._jobs: deque[Iterator[None]] = deque(maxlen=16)  # older ones come too late to help
        self._thread: Thread | None = None
        self._closed = False

    def add(self, job: Iterator[None]) -> None:
        """Queue a generator, which yields wherever it may be stopped."""
        if self._closed:
            return
        self._jobs.append(job)
        self._thread = self._thread or Thread(self._run_one)
        self._thread.wake()

    def close(self) -> None:
        self._closed = True
        self._jobs.clear()
        if self._thread:
            self._thread.stop()

    def _run_one(self) -> None:
        with contextlib.suppress(Exception):
            for _ in self._jobs.popleft():
                if self._closed:
                    return
