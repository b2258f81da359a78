"""Threads that work ahead of an iteration and end with it."""

import atexit
import contextlib
import threading
import weakref
from collections import deque
from collections.abc import Callable, Generator, Iterator
from queue import SimpleQueue
from typing import Any, TypeVar

import torch

from .containers import tensors_in

T = TypeVar("T")

JOIN_TIMEOUT = 5.0  # seconds to wait for a thread that may be stuck in user code or on the network
_running: "weakref.WeakSet[Thread]" = weakref.WeakSet()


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


def is_abandoned() -> bool:
    """Whether this is one of our threads, and nobody waits for its work any more."""
    return getattr(threading.current_thread(), "stopping", False)


@atexit.register
def _stop_all() -> None:
    # A daemon thread that is inside torch when the interpreter ends aborts the process.
    for thread in list(_running):  # one may be waiting for another
        thread.stopping = True
    with contextlib.suppress(KeyError):
        while True:  # a thread may start another before it stops
            _running.pop().stop()


def ahead(items: Iterator[T], depth: int) -> Generator[T, None, None]:
    """The same items, computed on a thread up to `depth` items ahead."""
    ready: SimpleQueue[tuple[Any, BaseException | None]] = SimpleQueue()

    def compute() -> None:
        try:
            ready.put((next(items), None))
        except BaseException as error:
            ready.put((None, error))

    thread = Thread(compute)
    try:
        for _ in range(depth):
            thread.wake()
        while True:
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
