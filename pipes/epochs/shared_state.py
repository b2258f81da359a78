"""Small JSON dicts that a process shares with its DataLoader workers.

They live in one file for each process. It has no name, and the kernel drops its locks when their
holder dies, so nothing is left behind and nothing can block another job.
"""

from __future__ import annotations

import fcntl
import itertools
import json
import os
import tempfile
import threading
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from multiprocessing import reduction
from typing import Any

from ..errors import UsageError

_SLOT_BYTES = 1 << 24  # the file is sparse
_LENGTH_BYTES = 8


class _StateFile:
    """The file that holds the states of one process, each in a slot of its own."""

    def __init__(self, fd: int) -> None:
        self.fd = fd
        self.fresh = itertools.count()
        self.spare: list[int] = []

    def __reduce__(self) -> tuple[Any, ...]:
        return _adopt, (reduction.DupFd(self.fd),)


def _adopt(handle: Any) -> _StateFile:
    return _StateFile(handle.detach())


def _nameless_file() -> int:
    if hasattr(os, "memfd_create"):
        return os.memfd_create("shardpipes-epochs")
    with tempfile.TemporaryFile() as file:
        return os.dup(file.fileno())


_own: _StateFile | None = None
_lock = threading.RLock()  # file locks exclude other processes, but not other threads


def _after_fork() -> None:
    global _own, _lock
    _own, _lock = None, threading.RLock()


os.register_at_fork(after_in_child=_after_fork)


class SharedState:
    """A dict that child processes share, by fork or by pickling while they are spawned."""

    def __init__(self, value: dict[str, Any]) -> None:
        global _own
        with _lock:
            self._file = _own = _own or _StateFile(_nameless_file())
            slot = _own.spare.pop() if _own.spare else next(_own.fresh)
        weakref.finalize(self, self._file.spare.append, slot)
        self._offset = slot * _SLOT_BYTES
        self.owner = os.getpid()
        self._write(value)

    @contextmanager
    def edit(self) -> Iterator[dict[str, Any]]:
        fd = self._file.fd
        with _lock:
            fcntl.lockf(fd, fcntl.LOCK_EX, 1, self._offset)
            try:
                length = int.from_bytes(os.pread(fd, _LENGTH_BYTES, self._offset))
                value = json.loads(os.pread(fd, length, self._offset + _LENGTH_BYTES))
                yield value
                self._write(value)
            finally:
                fcntl.lockf(fd, fcntl.LOCK_UN, 1, self._offset)

    def read(self) -> dict[str, Any]:
        with self.edit() as value:
            return value

    def _write(self, value: dict[str, Any]) -> None:
        if len(text := json.dumps(value).encode()) > _SLOT_BYTES - _LENGTH_BYTES:
            raise UsageError(
                f"the position of this pipe takes {len(text):,} bytes, and the limit is 16 MiB. "
                "Change its data at the end of an epoch, and go on with resume()."
            )
        os.pwrite(self._file.fd, len(text).to_bytes(_LENGTH_BYTES) + text, self._offset)
