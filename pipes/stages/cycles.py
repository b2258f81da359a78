"""Streams that are read pass after pass, and that go on in the next epoch where they stopped."""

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
"""From the number of a turn to the context and the pass that the source runs in it."""
Run = Callable[[int, Any, Callable[[Any], None]], Iterator[Element]]
"""Runs a pass of a stage from a state, and tells its callback the state that starts the next."""


def successive(ctx: Context, first: int = 0) -> Passes:
    return lambda turn: (ctx, first + turn)


def forked(ctx: Context, pass_index: int) -> Passes:
    """One pass, with other randomness in each turn."""
    return lambda turn: (ctx.forked("cycle", turn) if turn else ctx, pass_index)


def cycle(
    source: Node, passes: Passes, state: Any, asker: Node, times: int | None = None
) -> Iterator[Element]:
    """Passes over a stream, laid end to end. The state starts with their count."""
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
    """How many of `total` items of a stream are this worker's."""
    worker, workers = stage.share(ctx)
    return len(range(worker, total, workers))


def continuing(
    stage: Node, ctx: Context, pass_index: int, state: Any, run: Run
) -> Iterator[Element]:
    """A pass that starts where the one before ended: at a bookmark, or else found by replaying."""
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
                f"{stage.call()} goes on where the epoch before stopped, so it first passes over "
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
        """Open input `number` at `state`, or take the cursor that an earlier epoch left there."""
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
        """Keep it open for the next epoch, if opening it again would reread its pass."""
        if source.traits.replays and not source.traits.by_epoch:
            ctx.bookmarks.cursors[self.name] = self


def _name(stage: Node, ctx: Context) -> str:
    return f"{derive(stage.key(ctx, None), share_key(stage, ctx)):x}"
