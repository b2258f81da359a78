"""Threads that work ahead of an iteration and end with it."""

import atexit
import contextlib
import threading
import weakref
from collections import deque
from collections.abc import Callable, Iterator
from queue import SimpleQueue
from typing import Any

import torch

from .executor import JOIN_TIMEOUT
from .tensor_tree import tensors_in

_running: "weakref.WeakSet[Thread]" = weakref.WeakSet()


class Thread(threading.Thread):
    """Calls `work` once per `wake`, with its creator's grad mode, autocast and CUDA stream."""

    def __init__(self, work: Callable[[], None]) -> None:
        super().__init__(name="shardpipes", daemon=True)
        self._work = work
        self._calls: SimpleQueue[None] = SimpleQueue()
        self._stream = torch.cuda.current_stream() if torch.cuda.is_initialized() else None  # type: ignore[no-untyped-call]
        self._grad = torch.is_grad_enabled()
        self._casts = {
            d: torch.get_autocast_dtype(d) for d in ("cpu", "cuda") if torch.is_autocast_enabled(d)
        }
        self.stopping = False
        _running.add(self)
        try:
            self.start()
        except BaseException:  # after Ctrl-C the thread may have started, with no owner
            self.stop()
            raise

    def run(self) -> None:
        if self._stream is not None:  # a new thread would start on the first GPU
            torch.cuda.set_stream(self._stream)
        torch.set_grad_enabled(self._grad)
        for device, dtype in self._casts.items():
            torch.set_autocast_enabled(device, True)
            torch.set_autocast_dtype(device, dtype)
        while self._calls.get() is None and not self.stopping:
            self._work()
        del self._work

    def wake(self) -> None:
        self._calls.put(None)

    def hand_over(self, item: Any) -> None:
        """Make an item's GPU tensors safe to use on the caller's current CUDA stream."""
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
        # It is not alive in a forked child, or during interpreter shutdown.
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


class BackgroundJobs:
    """Runs read-ahead jobs. It ignores their errors, which the real read will raise again."""

    def __init__(self) -> None:
        self._jobs: deque[Iterator[None]] = deque(maxlen=16)  # older jobs are too late to help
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
