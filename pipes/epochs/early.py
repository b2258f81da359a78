"""Starts an epoch before `iter()` asks for it, so that its first batches are ready."""

from __future__ import annotations

import contextlib
import os
import weakref
from collections.abc import Generator, Mapping
from functools import partial
from typing import Any

from .._util.lookahead import Lookahead
from ..core.plan import Context, Element
from ..stages.node import Node
from ..stages.split import SplitByRank
from .counter import Start
from .iteration import IterationState, elements


def may_run_early(chain: Node) -> bool:
    """Tell whether our own stages may compute items that are never used."""
    allowed = chain.traits.indexed and not chain.traits.on_device
    return allowed and not any(stage.facts.side_effects for stage in chain.nodes())


class EarlyStart:
    """Prefetches within and across the iterations of a pipe whose chain runs no user code.

    From the second iteration on, it guesses the next epoch, and starts it once the last item is
    computed. A guess does not count as an iteration, and a wrong one is discarded.
    """

    def __init__(self) -> None:
        self._latest: tuple[int, int] | None = None  # a process and its epoch
        self._guesses: list[tuple[Any, Lookahead[Element]]] = []

    def elements(
        self, ahead: bool, chain: Node, ctx: Context, iteration: IterationState
    ) -> Generator[Element, None, None]:
        """Yield an iteration's elements. Without `ahead`, prefetch only the next epoch's start."""
        if not may_run_early(chain):
            yield from elements(chain, ctx, iteration)
            return
        items = self._take(chain, ctx, iteration) or _open(chain, ctx, iteration)
        (epoch, _, restored), latest = iteration.start, self._latest
        self._latest = os.getpid(), epoch
        if latest is None:
            weakref.finalize(self, _drop, self._guesses).atexit = False
        elif latest[0] == os.getpid():
            # An epoch that came twice is pinned, as for validation.
            following = Start(epoch + (epoch != latest[1]), 0, restored)
            items.at_end = partial(self._begin, chain, ctx, following)
        with contextlib.closing(items):
            yield from items.each(ahead)
            if items.at_end and not ahead:
                items.at_end()

    def _begin(self, chain: Node, ctx: Context, start: Start) -> None:
        with contextlib.suppress(Exception):  # the real iteration will raise it again
            key, items = _key(chain, ctx, start), _open(chain, ctx, IterationState(start))
            _drop(self._guesses)
            items.wake()
            self._guesses.append((key, items))

    def _take(
        self, chain: Node, ctx: Context, iteration: IterationState
    ) -> Lookahead[Element] | None:
        """Return the prefetched iteration, if it is the right one and has had no error."""
        try:
            key, items = self._guesses.pop()
        except IndexError:
            return None
        if iteration.state is None and not items.error and key == _key(chain, ctx, iteration.start):
            return items
        items.close()
        return None


def _open(chain: Node, ctx: Context, iteration: IterationState) -> Lookahead[Element]:
    return Lookahead(elements(chain, ctx, iteration), bytes_of)


def _drop(guesses: list[tuple[Any, Lookahead[Element]]]) -> None:
    while guesses:
        guesses.pop()[1].close()


def _key(chain: Node, ctx: Context, start: Start) -> Any:
    """List everything but the chain that an iteration depends on."""
    places = [stage.place(ctx) for stage in chain.nodes() if isinstance(stage, SplitByRank)]
    return os.getpid(), ctx, start, places


def bytes_of(element: Element) -> int:
    return _size_of(element.item)


def _size_of(item: Any) -> int:
    if isinstance(item, Mapping | list | tuple):
        return sum(map(_size_of, item.values() if isinstance(item, Mapping) else item))
    return len(item) if isinstance(item, bytes | str) else getattr(item, "nbytes", 8)
