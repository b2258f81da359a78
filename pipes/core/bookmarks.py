"""Records where each pass of a stream starts, for stages that continue across epochs."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

Marks = dict[str, list[Any]]
"""For each stream's name, a few pairs of (pass, state at its start). It is valid JSON."""

_KEPT = 3  # workers may be an epoch ahead of the training loop


class Bookmarks:
    """The start states of passes, and the open iterators that this process has left there.

    Args:
        edit: Lends the marks, if other processes share them.
    """

    def __init__(self, edit: Callable[[], AbstractContextManager[Marks]] | None = None) -> None:
        own: Marks = {}
        self._edit = edit or (lambda: nullcontext(own))
        self.cursors: dict[str, Any] = {}

    def latest(self, name: str, pass_index: int) -> tuple[int, Any]:
        """Return the latest pass up to `pass_index` whose start is known, and its state."""
        with self._edit() as marks:
            known = [
                (number, state) for number, state in marks.get(name, ()) if number <= pass_index
            ]
        return max(known, key=lambda mark: mark[0], default=(0, None))

    def put(self, name: str, pass_index: int, state: Any) -> None:
        with self._edit() as marks:
            others = [mark for mark in marks.get(name, ()) if mark[0] != pass_index]
            marks[name] = [*others, [pass_index, state]][-_KEPT:]

    def saved(self) -> Marks:
        with self._edit() as marks:
            return dict(marks)

    def restore(self, saved: Marks) -> None:
        with self._edit() as marks:
            marks.update(saved)
