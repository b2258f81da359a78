"""Repeats streams pass after pass, and continues them in the next epoch where they stopped."""

from __future__ import annotations

import json
import logging
import os
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import count
from typing import Any

from .._util.randomness import derive
from ..core.plan import Context, Element
from ..errors import DataError
from .node import Node
from .split import share_key

Passes = Callable[[int], tuple[Context, int]]
"""A function from the number of a repetition to its context and its pass index."""
Run = Callable[[int, Any, Callable[[Any], None]], Iterator[Element]]
"""Runs one pass from a state, and calls back with the state at which the next pass starts."""


def successive(ctx: Context, first: int = 0) -> Passes:
    return lambda turn: (ctx, first + turn)


def forked(ctx: Context, pass_index: int) -> Passes:
    """Return `Passes` that repeat one pass, with different random keys each time."""
    return lambda turn: (ctx.forked("cycle", turn) if turn else ctx, pass_index)


def cycle(
    source: Node, passes: Passes, state: Any, asker: Node, times: int | None = None
) -> Iterator[Element]:
    """Yield pass after pass of a stream. The state starts with the number of finished passes."""
    first, inner = state or (0, None)
    for turn in count(first) if times is None else range(first, times):
        (ctx, pass_index), is_empty = passes(turn), inner is None
        for element in source.stream(ctx, pass_index, inner):
            is_empty = False
            key = derive(turn, element.key) if turn else element.key
            yield Element(element.item, key, element.origin, (turn, element.state))
        if is_empty and times is None:
            raise empty(asker, f" in worker {ctx.worker}" if ctx.workers > 1 else "")
        inner = None


def empty(asker: Node, where: str = "") -> DataError:
    return DataError(
        f"the input of {asker.call()} is empty{where}. The source may be empty, filtered away, "
        "smaller than one batch with drop_last=True, or split among too many ranks or workers."
    )


def quota_of(stage: Node, ctx: Context, total: int) -> int:
    """Count how many of `total` items of a stream belong to this worker."""
    worker, workers = stage.share(ctx)
    return len(range(worker, total, workers))


def continuing(
    stage: Node, ctx: Context, pass_index: int, state: Any, run: Run
) -> Iterator[Element]:
    """Yield a pass that starts where the previous pass ended.

    Without a bookmark of that point, replay the earlier passes to find it.
    """
    name = _name(stage, ctx)

    def bookmark(number: int) -> Callable[[Any], None]:
        def note(start: Any) -> None:
            nonlocal state
            state = start
            ctx.bookmarks.put(name, number, start)

        return note

    if state is None:
        known, state = ctx.bookmarks.latest(name, pass_index)
        if pass_index - known > 1:
            logging.getLogger("shardpipes").warning(
                f"{stage.call()} continues where the epoch before stopped, so it first skips "
                f"{pass_index - known} epochs of its stream. To start at once, restore this rank's "
                "own checkpoint or state_dict, or index the chain."
            )
        for earlier in range(known, pass_index):
            deque(run(earlier, state, bookmark(earlier + 1)), maxlen=0)
    yield from run(pass_index, state, bookmark(pass_index + 1))


@dataclass
class Cursor:
    """An endless cycle over an input, and its state after the latest element."""

    elements: Iterator[Element]
    state: Any
    name: str

    @staticmethod
    def at(stage: Node, number: int, ctx: Context, passes: Passes, state: Any) -> Cursor:
        """Open input `number` at `state`, or reuse the cursor that an earlier epoch left there."""
        name = f"{_name(stage, ctx)} {number} {os.getpid()}"
        left: Cursor | None = ctx.bookmarks.cursors.pop(name, None)
        if left and json.dumps(left.state) == json.dumps(state):
            return left
        return Cursor(cycle(stage.inputs[number], passes, state, stage), state, name)

    def __next__(self) -> Element:
        element = next(self.elements)
        self.state = element.state
        return element

    def leave(self, source: Node, ctx: Context) -> None:
        """Keep the cursor open for the next epoch, if reopening it would reread its pass."""
        if source.traits.replays and not source.traits.by_epoch:
            ctx.bookmarks.cursors[self.name] = self


def _name(stage: Node, ctx: Context) -> str:
    return f"{derive(stage.key(ctx, None), share_key(stage, ctx)):x}"
