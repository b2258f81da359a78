"""The reads of one batch, while they are in flight."""

from __future__ import annotations

import functools
import os
import weakref
from collections import Counter, deque
from collections.abc import Callable
from concurrent.futures import CancelledError
from contextlib import suppress
from itertools import pairwise
from typing import Any, NamedTuple

import torch

from ..._util.arrays import groups
from ...errors import DataError
from .. import pinned
from ..streams import side_stream
from . import driver
from .driver import Route
from .plan import ALIGN, ReadPlan

_PIECE = 4 << 20  # large reads are split so that several threads share them
_SEGMENT = 2 << 20  # with expandable segments, GPU memory is mapped in multiples of this


class _PendingRead(NamedTuple):
    future: Any
    handle: Any
    path: str
    offset: int
    size: int


class Transfer:
    """The reads of `plan`. `admit(route, path)` may raise to refuse a file.

    What cannot be read directly is read into pinned memory and copied on the side stream: kvikio's
    own copies would wait for the model. kvikio's futures keep neither their buffer nor their file
    alive, so a dropped transfer waits for its reads.
    """

    def __init__(
        self, plan: ReadPlan, device: torch.device, admit: Callable[[Route, str], None]
    ) -> None:
        self._plan, self._device, self._admit = plan, device, admit
        self.carried: Counter[Route] = Counter()
        self._buffers: list[torch.Tensor] = []
        self._staged: list[slice] = []
        self._pending: deque[deque[_PendingRead]] = deque()
        self._release = weakref.finalize(self, _drain, self._pending, self._buffers, os.getpid())

    @functools.cached_property
    def _buffer(self) -> torch.Tensor:
        # torch reuses freed memory at once, and cuFile writes outside any stream. So the work that
        # last used this memory must end first, which leaving the side stream ensures.
        size = int(self._plan.targets[-1])
        with side_stream(self._device):
            memory = torch.empty(size + ALIGN, dtype=torch.uint8, device=self._device)
        self._buffers.append(memory)
        return memory[-memory.data_ptr() % ALIGN :][:size]

    @functools.cached_property
    def _on_host(self) -> torch.Tensor:
        if not self._buffer.is_cuda:
            return self._buffer
        self._buffers.append(pinned.empty(len(self._buffer), self._device))
        return self._buffers[-1]

    def start(self) -> Transfer:
        try:
            self._issue_all()
        except BaseException:
            self._release()
            raise
        return self

    def _issue_all(self) -> None:
        reads, targets = self._plan.reads, self._plan.targets
        for number, where in groups(reads.file):
            file = reads.files[number]
            self._wait(leave=driver.MAX_OPEN - 1)  # bounds the descriptors that a batch holds
            handle, route = driver.open_handle(file, self._device)
            file.check()  # after opening, so that the handle is for the file that was listed
            self._admit(route, file.path)
            self._pending.append(deque())
            columns = (column[where].tolist() for column in (reads.offset, reads.size, targets))
            for offset, size, at in zip(*columns, strict=True):
                for start, stop in pairwise(_cuts(self._buffer.data_ptr() + at, size)):
                    piece = slice(at + start, at + stop)
                    self._issue(handle, file.path, offset + start, piece, route)

    def result(self) -> torch.Tensor:
        """Wait for the reads, and return the wanted bytes."""
        try:
            self._wait(leave=0)
        finally:
            self._release()
        with side_stream(self._device):
            for piece in self._staged if self._buffer.is_cuda else ():
                self._buffer[piece].copy_(self._on_host[piece], non_blocking=True)
            return self._plan.gather(self._buffer)

    def _issue(self, handle: Any, path: str, offset: int, piece: slice, route: Route) -> None:
        size, direct = piece.stop - piece.start, route.path == "direct"
        out = self._buffer[piece] if direct else self._on_host[piece].numpy()
        try:
            # Use one task for each future, so that when it fails, no other task is still writing.
            future = handle.pread(out, size, offset, _PIECE)
        except RuntimeError as error:
            raise _failed(path, offset, error) from error
        self._pending[-1].append(_PendingRead(future, handle, path, offset, size))
        self.carried[route] += size
        if not direct:
            joined = self._staged and self._staged[-1].stop == piece.start
            self._staged.append(slice((self._staged.pop() if joined else piece).start, piece.stop))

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


def _cuts(address: int, size: int) -> list[int]:
    """Cut a read to `address` into aligned pieces of about equal size."""
    if driver.has_expandable_segments():  # one read must stay within one mapping
        return [0, *range(-address % _SEGMENT or _SEGMENT, size, _SEGMENT), size]
    blocks, count = -(-size // ALIGN), -(-size // _PIECE)
    return [*(number * blocks // count * ALIGN for number in range(count)), size]


def _drain(pending: deque[deque[_PendingRead]], buffers: list[torch.Tensor], owner: int) -> None:
    if os.getpid() != owner:
        return  # a forked child has none of the threads that would finish these
    for reads in pending:
        for read in reads:
            with suppress(RuntimeError, CancelledError):
                read.future.get()
    pending.clear()


def _failed(path: str, offset: int, cause: object) -> DataError:
    return DataError(
        f"{path}: could not read at offset {offset} ({cause}). The file is cut short or "
        "its storage failed; if it is whole, try KVIKIO_COMPAT_MODE=ON."
    )
