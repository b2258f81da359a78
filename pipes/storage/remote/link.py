"""The client of this rank's fetcher process, which starts on first use and also serves workers."""

import contextlib
import json
import os
import select
import signal
import socket
import sys
import threading
import weakref
from multiprocessing.connection import Connection
from multiprocessing.context import get_spawning_popen
from multiprocessing.reduction import DupFd
from multiprocessing.util import Finalize
from typing import Any

from torch.utils.data import get_worker_info

from ..._util.executor import is_abandoned
from ...errors import PipeError

_CREDENTIALS = (
    *("AWS_", "GOOGLE_", "AZURE_", "HF_", "HUGGING", "TRANSFORMERS_OFFLINE"),
    *("SSL_CERT_", "REQUESTS_CA_", "HTTP_PROXY", "HTTPS_PROXY", "NO_PROXY"),
)
# glibc should reuse the buffers of downloads, not fault in fresh pages for each.
_MALLOC = {
    "MALLOC_ARENA_MAX": "1",
    "MALLOC_MMAP_THRESHOLD_": str(16 << 20),
    "MALLOC_TRIM_THRESHOLD_": str(64 << 20),
}
_LOOK_UP_MILLISECONDS = 200


class _Fetcher:
    """A handle on a fetcher process: the socket through which connections are passed to it.

    Each thread has its own connection. The fetcher drops its hints when that closes.
    """

    def __init__(self, control: socket.socket, pid: int | None = None) -> None:
        self.control, self.credentials = control, _credentials()
        self._idle = threading.local()
        # Unlike atexit, this also runs at the end of a process of multiprocessing.
        self.stop = Finalize(None, _end, (control, pid), exitpriority=-100)

    def call(self, operation: str, arguments: tuple[Any, ...]) -> Any:
        connection, poll = vars(self._idle).pop("line", None) or self._connect()
        try:
            connection.send((operation, arguments))
            while not poll.poll(_LOOK_UP_MILLISECONDS):
                if is_abandoned():  # else this thread would wait out an outage and delay the exit
                    raise PipeError("the request was given up, since nobody waits for it")
            answer = connection.recv()
        except BaseException:
            connection.close()
            raise
        self._idle.line = connection, poll
        return answer

    def _connect(self) -> tuple[Connection, Any]:
        ours, theirs = socket.socketpair()
        with ours, theirs:
            ours.setblocking(True)  # whatever socket.setdefaulttimeout says
            theirs.setblocking(True)
            socket.send_fds(self.control, [b"c"], [theirs.fileno()])
            connection = Connection(ours.detach())
        (poll := select.poll()).register(connection, select.POLLIN)
        return connection, poll


def _start() -> _Fetcher:
    control, theirs = socket.socketpair()
    control.setblocking(True)
    script = os.path.join(os.path.dirname(__file__), "fetcher.py")
    arguments = [str(__package__), json.dumps(sys.path, default=str), str(os.getpid())]
    with theirs:
        # In a group of its own, Ctrl-Z cannot stop it while it holds a lock that others need.
        pid = os.posix_spawn(
            sys.executable,
            [sys.executable, "-P", script, *arguments],
            {**_MALLOC, **os.environ},
            file_actions=[(os.POSIX_SPAWN_DUP2, theirs.fileno(), 0)],
            setpgroup=0,
        )
    return _Fetcher(control, pid)


def _end(control: socket.socket, pid: int | None) -> None:
    control.close()
    with contextlib.suppress(ChildProcessError):
        if pid and not os.waitpid(pid, os.WNOHANG)[0]:
            os.kill(pid, signal.SIGKILL)
            os.waitpid(pid, 0)


_fetcher: _Fetcher | None = None
_parents: socket.socket | None = None
"""The socket to the parent process's fetcher."""
_starting = threading.RLock()
_passed: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()


def call(operation: str, *arguments: Any) -> Any:
    """Call an operation in the fetcher. If the fetcher has died, restart it once."""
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
    """Get the fetcher. A loader's worker uses its parent's; any other child starts its own."""
    global _fetcher, _parents
    with _starting:
        if _fetcher is None:
            _fetcher = _Fetcher(_parents) if _parents and get_worker_info() else _start()
            if _parents and _parents is not _fetcher.control:
                _parents.close()
            _parents = None
        return _fetcher


def refresh() -> None:
    """Start the fetcher, or restart it if the credentials in the environment have changed."""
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


class FetcherSocket:
    """Passes this process's fetcher socket to a spawned worker, as part of a pickle."""

    def __reduce__(self) -> tuple[Any, ...]:
        if (child := get_spawning_popen()) is None or not (_fetcher or _parents):
            return FetcherSocket, ()
        if child not in _passed:  # a descriptor may be passed only once
            _passed[child] = DupFd(_running().control.fileno())
        return _inherit, (_passed[child],)


def _inherit(descriptor: Any) -> None:
    global _parents
    if not (_fetcher or _parents):
        _parents = socket.socket(fileno=descriptor.detach())
        _parents.setblocking(True)
        _parents.set_inheritable(False)


def _before_fork() -> None:
    """Start this rank's own fetcher before it forks workers, if it has only its launcher's."""
    if _parents and not get_worker_info():
        _running()


def _in_child() -> None:
    global _fetcher, _parents, _starting
    if _fetcher:
        _fetcher._idle, _parents = threading.local(), _fetcher.control
    _fetcher, _starting = None, threading.RLock()


os.register_at_fork(before=_before_fork, after_in_child=_in_child)
