"""Calls to this process's own fetcher, which starts on the first of them."""

import contextlib
import json
import os
import signal
import socket
import sys
import threading
from multiprocessing.connection import Connection
from multiprocessing.util import Finalize
from typing import Any

from ...errors import PipeError

_CREDENTIALS = ("AWS_", "GOOGLE_", "AZURE_", "SSL_CERT_", "HTTP_PROXY", "HTTPS_PROXY", "NO_PROXY")
# glibc should reuse the buffers of downloads, not fault in fresh pages for each.
_MALLOC = {
    "MALLOC_ARENA_MAX": "1",
    "MALLOC_MMAP_THRESHOLD_": str(16 << 20),
    "MALLOC_TRIM_THRESHOLD_": str(64 << 20),
}


class _Fetcher:
    def __init__(self) -> None:
        self.credentials = _credentials()
        self._idle: list[Connection] = []
        self._control, theirs = socket.socketpair()
        script = os.path.join(os.path.dirname(__file__), "fetcher.py")
        with theirs:
            # In a group of its own, Ctrl-Z cannot stop it while it holds a lock that others need.
            pid = os.posix_spawn(
                sys.executable,
                [sys.executable, "-P", script, str(__package__), json.dumps(sys.path, default=str)],
                {**_MALLOC, **os.environ},
                file_actions=[(os.POSIX_SPAWN_DUP2, theirs.fileno(), 0)],
                setpgroup=0,
            )
        # Unlike atexit, this also runs at the end of a DataLoader worker.
        self.stop = Finalize(None, self._stop, (pid,), exitpriority=-100)

    def call(self, operation: str, arguments: tuple[Any, ...]) -> Any:
        try:
            connection = self._idle.pop()
        except IndexError:
            ours, theirs = socket.socketpair()
            with ours, theirs:
                ours.setblocking(True)  # whatever socket.setdefaulttimeout says
                theirs.setblocking(True)
                socket.send_fds(self._control, [b"c"], [theirs.fileno()])
                connection = Connection(ours.detach())
        try:
            connection.send((operation, arguments))
            answer = connection.recv()
        except BaseException:
            connection.close()
            raise
        self._idle.append(connection)
        return answer

    def disconnect(self) -> None:
        self._control.close()
        self._idle.clear()

    def _stop(self, pid: int) -> None:
        self.disconnect()
        with contextlib.suppress(ChildProcessError):
            if not os.waitpid(pid, os.WNOHANG)[0]:
                os.kill(pid, signal.SIGKILL)
                os.waitpid(pid, 0)


_fetcher: _Fetcher | None = None
_starting = threading.Lock()


def call(operation: str, *arguments: Any) -> Any:
    """The fetcher's answer, or its error. A fetcher that has died is replaced, once."""
    for _ in range(2):
        fetcher = _running()
        try:
            answer = fetcher.call(operation, arguments)
        except (EOFError, OSError) as error:
            cause = error
            _retire(fetcher)
            continue
        if isinstance(answer, Exception):
            raise answer
        return answer
    raise PipeError(
        f"the process that makes remote requests has ended twice ({cause!r}). Look for its "
        "message above, and check the limits on memory, processes and open files."
    )


def _running() -> _Fetcher:
    global _fetcher
    with _starting:
        _fetcher = _fetcher or _Fetcher()
        return _fetcher


def refresh() -> None:
    """Have a fetcher get ready, which sees the credentials that are in the environment now."""
    if (fetcher := _fetcher) and fetcher.credentials != _credentials():
        _retire(fetcher)
    _running()


def _credentials() -> dict[str, str]:
    return {name: os.environ[name] for name in os.environ if name.upper().startswith(_CREDENTIALS)}


def _retire(fetcher: _Fetcher) -> None:
    global _fetcher
    with _starting:
        if _fetcher is fetcher:
            _fetcher = None
            fetcher.stop()


def _after_fork() -> None:
    global _fetcher, _starting
    if _fetcher:
        _fetcher.disconnect()
    _fetcher, _starting = None, threading.Lock()


os.register_at_fork(after_in_child=_after_fork)
