"""The one pool of threads in a process, and executors that each borrow a few of them."""

from __future__ import annotations

import atexit
import functools
import os
import threading
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from queue import Empty, SimpleQueue
from typing import Any, TypeVar

T = TypeVar("T")

JOIN_TIMEOUT = 5.0  # seconds to wait for a thread that may be stuck in user code or on the network
_LINGER = 1.0  # seconds before an idle thread ends


class _Task(Future[T]):
    def __init__(self, call: Callable[[], T]) -> None:
        super().__init__()
        self._call = [call]

    def __call__(self) -> None:
        if not self.set_running_or_notify_cancel():
            return
        try:
            self.set_result(self._call.pop()())  # so that a kept future does not keep the arguments
        except BaseException as error:
            self.set_exception(error)


class Executor:
    """Runs calls in their order, on up to `limit` threads of the pool. A call must not raise."""

    def __init__(self, limit: int) -> None:
        self.limit, self.closed = limit, False
        self._calls: deque[Callable[[], object]] = deque()
        self._lock = threading.RLock()  # reentrant: a finalizer may submit a call
        self.running = 0

    def submit(self, call: Callable[[], object]) -> None:
        """Queue a call. Raise RuntimeError if it needs a new thread and none can be started."""
        with self._lock:
            self._calls.append(call)
            if self.running >= self.limit:
                return
            self.running += 1
        try:
            _pool.lend(self)
        except RuntimeError:
            with self._lock:
                self.running -= 1
                if not self.running:
                    self._calls.clear()
                    raise

    def start(self, fn: Callable[..., T], *arguments: Any) -> Future[T]:
        """Like `submit`, for a call whose result or error is wanted."""
        self.submit(task := _Task(functools.partial(fn, *arguments)))
        return task

    def close(self) -> None:
        """Drop the calls that have not begun."""
        with self._lock:
            self.closed, dropped, self._calls = True, self._calls, deque()
        for call in dropped:
            if isinstance(call, _Task):
                call.cancel()

    def run_all(self) -> None:
        while call := self._next():
            call()
            del call  # it may hold a batch

    def _next(self) -> Callable[[], object] | None:
        with self._lock:
            try:
                return self._calls.popleft()
            except IndexError:
                self.running -= 1
                return None


class _ThreadPool:
    """Threads that sleep between jobs, since starting one costs as much as copying a megabyte."""

    def __init__(self) -> None:
        self._jobs: SimpleQueue[Executor] = SimpleQueue()
        self._lock = threading.RLock()
        self._idle = 0
        self.serving: dict[int, Executor] = {}

    def lend(self, executor: Executor) -> None:
        with self._lock:
            if self._idle:
                self._idle -= 1
                return self._jobs.put(executor)
        # Not under the lock: this waits for the thread, whose garbage collector may want it.
        threading.Thread(None, self._serve, "shardpipes-pool", [[executor]], daemon=True).start()

    def _serve(self, jobs: list[Executor]) -> None:
        ident = threading.get_ident()
        while jobs or self._wait(jobs):
            self.serving[ident] = jobs.pop()
            self.serving[ident].run_all()
            del self.serving[ident]
            with self._lock:
                self._idle += 1

    def _wait(self, jobs: list[Executor]) -> bool:
        """Add the next job to `jobs`. Return False if none came and this thread should end."""
        while not jobs:
            try:
                jobs.append(self._jobs.get(timeout=_LINGER))
            except Empty:
                with self._lock:
                    if self._idle:  # else a job for this thread is on its way
                        self._idle -= 1
                        return False
        return True


_pool = _ThreadPool()


def is_abandoned() -> bool:
    """Tell whether this thread's iteration has ended, so that it should stop waiting."""
    executor = _pool.serving.get(threading.get_ident())
    return executor.closed if executor else getattr(threading.current_thread(), "stopping", False)


@atexit.register
def _finish_calls() -> None:
    # A daemon thread that is inside torch when the interpreter ends aborts the process.
    for executor in list(_pool.serving.values()):
        executor.close()
    deadline = time.monotonic() + JOIN_TIMEOUT
    while _pool.serving and time.monotonic() < deadline:
        time.sleep(0.005)


def _after_fork() -> None:
    global _pool
    _pool = _ThreadPool()


os.register_at_fork(after_in_child=_after_fork)
