"""Ends a worker whose parent was killed."""

import contextlib
import functools
import multiprocessing
import os
import threading

_LOOK_UP_SECONDS = 1.0


def end_with_parent() -> None:
    """Make this process exit as soon as its parent has died.

    torch checks only between batches, and then blocks on a queue that nobody reads any more.
    """
    _watch(os.getpid())


@functools.cache
def _watch(process: int) -> None:
    if (parent := multiprocessing.parent_process()) is None:
        return
    first = os.getppid()  # under forkserver this is the server, which outlives the parent

    def watch() -> None:
        # Later workers keep the parent's end of the pipe open, so `is_alive` alone notices too
        # late.
        while parent.is_alive() and os.getppid() == first:
            parent.join(_LOOK_UP_SECONDS)
        os._exit(1)

    with contextlib.suppress(RuntimeError):  # the thread limit was reached
        threading.Thread(target=watch, name="shardpipes-orphan", daemon=True).start()
