"""The reads of one batch, while they are in flight."""

from __future__ import annotations

import os
import weakref
from collections import Counter, deque
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

import torch

from ..._util.arrays import groups
from ...errors import DataError
from . import driver
from .device import Device
from .driver import Route
from .plan import ReadPlan

_PIECE = 4 << 20  # large reads are split so that several threads share them
_MAX_FILES = 8  # with reads in flight; this bounds the descriptors that a batch holds


class _Read(NamedTuple):
    future: Any
    handle: Any
    path: str
    offset: int
    size: int


class Transfer:
    """Starts the reads of `plan`. `admit(route, path)` may raise to refuse a file.

    kvikio's futures keep neither their buffer nor their file alive, so a transfer that is dropped,
    by an early exit or an error, first waits for its reads.
    """

    def __init__(self, plan: ReadPlan, device: Device, admit: Callable[[Route, str], None]) -> None:
        self._plan, self._device = plan, device
        self._buffer = device.buffer(int(plan.targets[-1]))
        self._routes: Counter[Route] = Counter()
        self._pending: deque[deque[_Read]] = deque()
        self._release = weakref.finalize(self, _drain, self._pending, self._buffer, os.getpid())
        cuda = self._buffer.is_cuda
        memory = self._buffer if cuda else self._buffer.numpy()
        for number, where in groups(plan.reads.file):
            file = plan.reads.files[number]
            handle, route = driver.open_handle(file, cuda)
            file.check()  # after opening, so that the handle is for the file that was listed
            admit(route, file.path)
            self._wait(leave=_MAX_FILES - 1)
            self._pending.append(deque())
            reads, targets = plan.reads[where], plan.targets[where].tolist()
            for offset, size, at in zip(
                reads.offset.tolist(), reads.size.tolist(), targets, strict=True
            ):
                self._issue(handle, file.path, offset, memory[at : at + size])
            self._routes[route] += int(reads.size.sum())

    def result(self) -> torch.Tensor:
        """Wait, and return the wanted bytes."""
        try:
            self._wait(leave=0)
        finally:
            self._release()
        for route, size in self._routes.items():
            driver.count(route, size)
        with self._device.working():
            return self._plan.gather(self._buffer)

    def _issue(self, handle: Any, path: str, offset: int, out: Any) -> None:
        for start in range(0, len(out), _PIECE):
            size = min(_PIECE, len(out) - start)
            try:
                # One task a future: when it fails, no other is still writing.
                future = handle.pread(out[start : start + size], size, offset + start, _PIECE)
            except RuntimeError as error:
                raise _failed(path, offset + start, error) from error
            self._pending[-1].append(_Read(future, handle, path, offset + start, size))

    def _wait(self, leave: int) -> None:
        while len(self._pending) > leave:
            reads = self._pending[0]
            while reads:
                read = reads[0]
                try:
                    done = read.future.get()
                except RuntimeError as error:
                    raise _failed(read.path, read.offset, error) from error
                if done != read.size:
                    raise _failed(read.path, read.offset, f"{done} of {read.size} bytes came")
                reads.popleft()
            self._pending.popleft()


def _drain(pending: deque[deque[_Read]], buffer: torch.Tensor, owner: int) -> None:
    if os.getpid() != owner:
        return  # a forked child has none of the threads that would finish these
    for reads in pending:
        for read in reads:
            with suppress(RuntimeError):
                read.future.get()
    pending.clear()


def _failed(path: str, offset: int, cause: object) -> DataError:
    return DataError(
        f"{path}: kvikio could not read at offset {offset} ({cause}). The file is cut short or "
        "its storage failed; if it is whole, try KVIKIO_COMPAT_MODE=ON."
    )
