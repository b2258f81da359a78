"""Tracks a loader's position by the items it has yielded, not by those it has prefetched."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Any

from .runner import Runner


@dataclass
class _Iteration:
    epoch: int
    step: int
    has_ended: bool = False


class Position:
    """Counts the items that a loader has yielded, and saves and restores that position.

    Steps count the pipe's items, if the pipe can start at any of them. If each worker batches or
    streams its own share, they count the loader's items, which a restore recomputes and skips.
    """

    def __init__(self, pipe: Runner, num_workers: int, batch_size: int | None) -> None:
        self._pipe = pipe
        seeks = num_workers < 2 or (pipe._traits.indexed and batch_size is None)
        self.unit = (seeks and batch_size) or 1
        """The number of steps that one item of the loader counts for."""
        self._settings = None if seeks else [num_workers, batch_size]
        self._latest: _Iteration | None = None
        self._skipped = (0, 0)

    def now(self) -> tuple[int, int]:
        """Return the epoch and the step of the next item."""
        counter, latest = self._pipe._counter, self._latest
        pinned = counter.placed()
        if not latest or counter.is_resuming() or (pinned and pinned.epoch != latest.epoch):
            return self._upcoming()
        return (latest.epoch + 1, 0) if latest.has_ended else (latest.epoch, latest.step)

    def _upcoming(self) -> tuple[int, int]:
        epoch, step, _ = self._pipe._counter.upcoming()
        return (epoch, step or self._skipped[1]) if epoch == self._skipped[0] else (epoch, step)

    def counted(self, start: Callable[[], Iterator[Any]]) -> Iterator[Any]:
        """Start an iteration, and count its items."""
        iteration = _Iteration(*self._upcoming())
        skipped = iteration.step - self._pipe._counter.upcoming().step
        items, self._latest = start(), iteration
        return self._counting(islice(items, skipped, None) if skipped else items, iteration)

    def _counting(self, items: Iterator[Any], iteration: _Iteration) -> Iterator[Any]:
        self._skipped, unit = (0, 0), self.unit
        for item in items:
            iteration.step += unit
            yield item
            del item  # so that the next item can reuse its memory
        iteration.has_ended = True

    def save(self, epoch: int, step: int) -> dict[str, Any]:
        if self.unit > 1 and self._pipe._traits.indexed:  # the last batch may be short
            step = min(step, self._pipe._steps_in(epoch, step))
        return self._pipe._checkpoint(epoch, step, self._settings)

    def load(self, state: dict[str, Any]) -> None:
        self._pipe._restore(state, self._settings)
        self._skipped = (state["epoch"], state["step"] if self._settings else 0)
