"""Counts a pipe's iterations, in whichever processes they run.

A DataLoader never calls the parent's copy of a pipe. Ordinary workers lose their state after each
epoch, and persistent ones do not see what the parent does. So the count is in shared state: the
first worker of an iteration takes the next epoch, and records it for the others.
"""

from __future__ import annotations

import multiprocessing
import multiprocessing.context
import multiprocessing.queues
import os
import warnings
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from torch.utils.data import get_worker_info

from ..core.bookmarks import Marks
from .shared_state import SharedState

_REMEMBERED = 64  # how many iterations a slow worker may fall behind
_counters: weakref.WeakSet[EpochCounter] = weakref.WeakSet()


class Start(NamedTuple):
    """The epoch and step at which an iteration begins."""

    epoch: int
    step: int
    restored: dict[str, Any] | None
    """The checkpoint that was last restored. It changes the epochs if the layout has changed."""


class EpochCounter:
    """Decides where each iteration of a pipe begins, and counts its bad samples."""

    def __init__(self, state: dict[str, Any] | None = None) -> None:
        fresh = dict.fromkeys(["pinned", "resume", "restored"]) | {"next": 0, "bad": 0, "marks": {}}
        self._shared = SharedState({**(state or fresh), "begun": [], "firsts": {}})
        self._iterations = 0  # in this worker
        _counters.add(self)

    def pin(self, epoch: int) -> None:
        with self._edit() as state:
            state["pinned"] = epoch
            if state["resume"] and state["resume"][0] != epoch:
                state["resume"] = None

    def resume(self, epoch: int, step: int, restored: dict[str, Any] | None = None) -> None:
        with self._edit() as state:
            state.update(resume=[epoch, step], restored=restored)
            if state["pinned"] != epoch:
                state["pinned"] = None

    def skip_past(self, start: Start) -> None:
        """Advance the count past an iteration that a loader has resumed from its own state."""
        with self._edit() as state:
            state.update(next=start.epoch + 1, resume=None, restored=start.restored)

    def upcoming(self) -> Start:
        with self._edit() as state:
            return _upcoming(state)

    def begin(self) -> Start:
        """Return the start of a new iteration, and count it once for all its workers."""
        name, bit = None, 0
        if worker := get_worker_info():
            self._iterations += 1
            name = f"{worker.seed - worker.id} {_result_queue_id()} {self._iterations}"
            bit = 1 << worker.id
        with self._edit() as state:
            latest = next((e for e in reversed(state["begun"]) if name and e[0] == name), None)
            # If this worker id has already joined, this is a new iteration with the same name.
            if latest and not latest[3] & bit:
                latest[3] |= bit
                return Start(latest[1], latest[2], state["restored"])
            start = _upcoming(state)
            begun = [*state["begun"][-_REMEMBERED:], [name, start.epoch, start.step, bit]]
            state.update(next=start.epoch + 1, resume=None, bad=0, firsts={}, begun=begun)
            return start

    def placed(self) -> Start | None:
        """Return the next start if the user has set it, and None otherwise."""
        with self._edit() as state:
            return _upcoming(state) if state["resume"] or state["pinned"] is not None else None

    def is_resuming(self) -> bool:
        """Whether a position was set, from which no iteration has begun yet."""
        with self._edit() as state:
            return bool(state["resume"])

    def first_value(self, name: str, value: int) -> int:
        """Return the first value that any worker of this iteration stored under `name`."""
        with self._edit() as state:
            firsts = state["firsts"]
            return int(firsts.setdefault(name, value)) if len(firsts) < _REMEMBERED else value

    @contextmanager
    def marks(self) -> Iterator[Marks]:
        """Give access to the bookmarks of the pipe's streams, under the lock."""
        with self._edit() as state:
            yield state["marks"]

    def last_ran_in_workers(self) -> bool:
        with self._edit() as state:
            return bool(state["begun"] and state["begun"][-1][0])

    def count_bad(self, samples: int = 1) -> int:
        with self._edit() as state:
            state["bad"] += samples
            return int(state["bad"])

    @contextmanager
    def _edit(self) -> Iterator[dict[str, Any]]:
        self._detach()
        with self._shared.edit() as state:
            yield state

    def _detach(self) -> None:
        """In a child that is not a worker, such as a forked rank, switch to a private copy."""
        if self._shared.owner != os.getpid() and get_worker_info() is None:
            self._shared = SharedState({**self._shared.read(), "begun": []})

    def __reduce__(self) -> tuple[Any, ...]:
        self._detach()
        if multiprocessing.context.get_spawning_popen() is None:
            return EpochCounter, (self._shared.read(),)
        return _sharing, (self._shared,)


def _sharing(shared: SharedState) -> EpochCounter:
    counter = EpochCounter.__new__(EpochCounter)
    counter._shared, counter._iterations = shared, 0
    _counters.add(counter)
    return counter


def _upcoming(state: dict[str, Any]) -> Start:
    epoch, step = state["resume"] or (
        state["next"] if state["pinned"] is None else state["pinned"],
        0,
    )
    return Start(epoch, step, state["restored"])


def _result_queue_id() -> int | None:
    """Get a number that is the same for workers that were started together, and for no others.

    Their base seed is not enough: it repeats when a script seeds torch before every epoch. Their
    result queue is new every time, but only private attributes lead to it.
    """
    process: Any = multiprocessing.current_process()
    try:
        queues: list[Any]
        queues = [a for a in process._args if isinstance(a, multiprocessing.queues.Queue)]
        _, results = queues
        return os.fstat(results._reader.fileno()).st_ino
    except (AttributeError, OSError, TypeError, ValueError):
        warnings.warn(
            "this DataLoader starts its workers in a way that shardpipes does not know, so it "
            "tells epochs apart by the order in which workers arrive. If several iterators of "
            "one pipe start at once, call pipe.set_epoch(epoch) first.",
            stacklevel=1,
        )
        return None


def _detach_all() -> None:
    for counter in list(_counters):
        counter._detach()


os.register_at_fork(before=_detach_all)
