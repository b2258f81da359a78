"""Iterates a chain that runs users' code, which may use random numbers at any time."""

from __future__ import annotations

import time
from collections.abc import Generator, Iterator
from contextlib import closing
from dataclasses import replace
from typing import Any

import torch

from .._util import global_rng
from .._util.lookahead import Lookahead, consumer_waits
from ..core.plan import Context, Element
from ..stages.node import Node
from .early import bytes_of, may_run_early
from .iteration import IterationState, elements

_FREE_LOOKS = 1000
_SPACING = 100  # the time between two checks, as a multiple of their cost


class _SharedGeneratorError(Exception):
    """A global generator changed while both the training loop and a function were running."""


class DrawWatch:
    """Detects the use of a global generator that no stage has seeded, and restarts with seeding.

    A check takes about 30 µs, so cheap items are checked only now and then.
    """

    def __init__(self) -> None:
        self._drawn: frozenset[str] = frozenset()
        self._next_look, self._free_looks = 0.0, _FREE_LOOKS
        self._needs_caller = False
        """Whether the functions turned out to be unsafe on a background thread."""

    def elements(
        self, ahead: bool, chain: Node, ctx: Context, iteration: IterationState
    ) -> Generator[Element, None, None]:
        """Yield an iteration's elements. With `ahead`, compute them early while that is safe.

        Nothing runs early across epochs, since users change their transforms between them.
        """
        if ahead and not self._needs_caller and may_run_early(chain) and not holds_model(chain):
            source = self._watched(chain, ctx, iteration, early=True)
            with closing(Lookahead(source, bytes_of)) as items:
                try:
                    yield from items.each()
                    return
                except Exception as error:
                    # A function may be tied to its thread, as a connection of sqlite3 is.
                    if not (items.failed_early or isinstance(error, _SharedGeneratorError)):
                        raise
            self._needs_caller = True
        yield from self._watched(chain, ctx, iteration, early=False)

    def _watched(
        self, chain: Node, ctx: Context, iteration: IterationState, early: bool
    ) -> Generator[Element, None, None]:
        """Yield the elements. Recompute one that used an unseeded generator."""
        own = replace(iteration)  # a copy, since it may run ahead of the caller's state
        while True:
            with closing(elements(chain, replace(ctx, drawn=self._drawn), own)) as found:
                if (yield from self._until_drawn(found, own, early)):
                    return

    def _until_drawn(
        self, found: Iterator[Element], iteration: IterationState, early: bool
    ) -> Generator[Element, None, bool]:
        """Yield elements until one uses an unseeded generator. Return True at the end."""
        while True:
            start = time.perf_counter()
            is_due = start >= self._next_look or self._free_looks > 0
            alone = is_due and consumer_waits(block=False)
            if not (alone or (is_due and early)):
                element = next(found, None)
            else:
                before, cost = global_rng.snapshot(), time.perf_counter() - start
                self._next_look, self._free_looks = start + _SPACING * cost, self._free_looks - 1
                element = next(found, None)
                marks = global_rng.snapshot().items()
                if drawn := {name for name, mark in marks if mark != before[name]} - self._drawn:
                    if not alone:
                        raise _SharedGeneratorError
                    self._drawn |= drawn
                    return False
            if element is None:
                return True
            iteration.state = element.state
            yield element
            del element  # so that the next item can reuse its memory


def holds_model(chain: Node) -> bool:
    """Tell whether a function can reach weights, which the training loop may be changing."""
    functions = [function for stage in chain.nodes() for function in stage.functions]
    return any(map(_has_weights, global_rng.reachable(functions)))


def _has_weights(value: Any) -> bool:
    return isinstance(value, torch.nn.Module) and next(value.parameters(), None) is not None
