"""Ending a worker whose parent was killed."""

import contextlib
import functools
import multiprocessing
import os
import threading

_LOOK_UP_SECONDS = 1.0


def end_with_parent() -> None:
    """Have this process end once the one that started it has, whatever it is doing then.

    torch looks only between batches, and then waits for its queue, which nobody empties any more.
    """
    _watch(os.getpid())


@functools.cache
def _watch(process: int) -> None:
    if (parent := multiprocessing.parent_process()) is None:
        return
    first = os.getppid()  # under forkserver this is the server, which outlives the parent

    def watch() -> None:
        # Later workers keep the parent's end of its pipe open, so `is_alive` alone comes late.
        while parent.is_alive() and os.getppid() == first:
            parent.join(_LOOK_UP_SECONDS)
        os._exit(1)

    with contextlib.suppress(RuntimeError):  # no more threads may be started
        threading.Thread(target=watch, name="shardpipes-orphan", daemon=True).start()
