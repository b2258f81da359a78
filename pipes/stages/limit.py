"""Stages that set how long an epoch is."""

from __future__ import annotations

import copy
import warnings
from collections.abc import Iterator
from dataclasses import replace
from itertools import count, islice
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .._util.arrays import Ints, Keys, divide
from .._util.randomness import derive, scramble
from ..core.dataset import Measure
from ..core.plan import Context, Element, Plan, Rows
from ..errors import DataError, UsageError
from .node import Node, Reordering, Stage, node
from .traits import Traits

ENDLESS = 1 << 40
"""About how long an endless pass is taken to be. It leaves room in 64 bits for the epoch."""
_PASSES_APART = 1 << 16  # the epochs of an endless chain, so that a source's positions fit too


@node
class LimitEpoch(Stage):
    name = "limit_epoch"
    is_limit = True
    resizable = True
    n: int

    @property
    def keeps_lanes(self) -> bool:
        return self.upstream.traits.batched  # a count of samples is one rank's

    @property
    def epoch_limit(self) -> int:
        return self.n

    def _stream_length(self, ctx: Context) -> int:
        return self.n

    def _traits(self) -> Traits:
        return replace(self.upstream.traits, endless=False)

    def plan(self, ctx: Context) -> Plan:
        # Passes already lie end to end, so only the length of an epoch changes.
        return replace(not_empty(self.upstream.plan(ctx), self), length=self.n, padding=0)

    def _stream(self, ctx: Context, pass_index: int, state: Any) -> Iterator[Element]:
        done, inner = state or (0, None)
        return _first(
            cycle(self.upstream, ctx, pass_index, inner, self), done, _quota(self, ctx, self.n)
        )


@node
class Take(Stage):
    name = "take"
    is_limit = True
    is_fixed = True
    n: int

    @property
    def keeps_lanes(self) -> bool:
        return self.upstream.traits.batched

    def scan(self, name: Any, ids: Ints, measure: Measure) -> NDArray[Any]:
        return self.upstream.scan(name, ids, measure)

    def _stream_length(self, ctx: Context) -> int | None:
        return self.n if self.upstream.traits.endless else super()._stream_length(ctx)

    def _length_from(self, count: int, ctx: Context) -> int:
        return min(count, self.n)

    def _traits(self) -> Traits:
        return replace(self.upstream.traits, endless=False)

    def plan(self, ctx: Context) -> Plan:
        plan = self.upstream.plan(ctx)
        length = min(self.n, plan.length)

        def select(positions: Ints) -> Rows:
            passes, indexes = divide(positions, length)
            return plan.select(passes * plan.length + indexes)

        hints = plan.hints.within(0, length)
        padding = max(0, plan.padding - (plan.length - length))
        return replace(plan, length=length, select=select, padding=padding, hints=hints)

    def _stream(self, ctx: Context, pass_index: int, state: Any) -> Iterator[Element]:
        done, inner = state or (0, None)
        return _first(self.upstream.stream(ctx, pass_index, inner), done, _quota(self, ctx, self.n))


@node
class Repeat(Stage):
    name = "repeat"
    before_reader = True
    keeps_lanes = True
    times: int | None = None

    def _length_from(self, count: int, ctx: Context) -> int | None:
        return self.times and count * self.times

    def _traits(self) -> Traits:
        if self.upstream.traits.endless:
            raise UsageError("this chain already repeats for ever; remove one repeat()")
        return replace(self.upstream.traits, endless=self.times is None, repeats=True)

    def plan(self, ctx: Context) -> Plan:
        plan = self.upstream.plan(ctx)
        if self.times:
            return replace(plan, length=plan.length * self.times, padding=0)
        ranks = self.count_ranks(ctx) if self.traits.lanes else 1  # as many passes on any number
        length = plan.length * max(1, ENDLESS // ranks // not_empty(plan, self).length)
        stride = min(length, _PASSES_APART * plan.length)

        def select(positions: Ints) -> Rows:
            passes, indexes = divide(positions, length)
            return plan.select(passes * stride + indexes)

        return replace(plan, length=length, select=select, padding=0)

    def _stream(self, ctx: Context, pass_index: int, state: Any) -> Iterator[Element]:
        return cycle(self.upstream, ctx, pass_index, state, self, self.times)


@node
class RepeatEach(Stage):
    name = "repeat_each"
    times: int

    def _length_from(self, count: int, ctx: Context) -> int:
        return count * self.times

    def _traits(self) -> Traits:
        if self.upstream.traits.whole_files and self.upstream.traits.indexed:
            raise UsageError("repeat_each() works on samples; put it after the reader")
        return self.upstream.traits

    def check(self, ctx: Context) -> None:
        if not ctx.worker and (drawing := [stage for stage in self.nodes() if stage.draws]):
            warnings.warn(
                f"{drawing[0].call()} stands before {self.call()}, so the repeats of an item share "
                "its random draws. Put repeat_each() first.",
                stacklevel=1,
            )

    def reordering(self, ctx: Context) -> Reordering:
        return Reordering(self.call(), self.upstream.unit(ctx, in_turn=True))

    def plan(self, ctx: Context) -> Plan:
        plan, times = self.upstream.plan(ctx), self.times

        def select(positions: Ints) -> Rows:
            originals, turns = divide(positions, times)
            rows = plan.select(originals)
            return replace(rows, keys=_keys_of_turns(rows.keys, turns))

        hints = replace(plan.hints, block_starts=None)
        return Plan(plan.length * times, select, plan.padding * times, plan.rank, hints)

    def _stream(self, ctx: Context, pass_index: int, state: Any) -> Iterator[Element]:
        before, done = state or (None, 0)
        for element in self.upstream.stream(ctx, pass_index, before):
            keys = _keys_of_turns(
                np.array([element.key], np.uint64), np.arange(self.times)
            ).tolist()
            for turn in range(done, self.times):
                # A later stage may change an item in place.
                item = element.item if turn == self.times - 1 else copy.deepcopy(element.item)
                yield Element(item, keys[turn], element.origin, (before, turn + 1))
            before, done = element.state, 0


def _keys_of_turns(keys: Keys, turns: Ints) -> Keys:
    return scramble(scramble(keys, 0) + turns.astype(np.uint64), 0)


def cycle(
    source: Node, ctx: Context, pass_index: int, state: Any, asker: Node, times: int | None = None
) -> Iterator[Element]:
    """Passes over a stream, each with randomness of its own. The state starts with their count."""
    first, inner = state or (0, None)
    for turn in count(first) if times is None else range(first, times):
        empty = inner is None
        for element in source.stream(ctx.forked("cycle", turn) if turn else ctx, pass_index, inner):
            empty = False
            key = derive(turn, element.key) if turn else element.key
            yield element._replace(key=key, state=(turn, element.state))
        if empty and times is None:
            raise _empty(asker, f" in worker {ctx.worker}" if ctx.workers > 1 else "")
        inner = None


def not_empty(plan: Plan, asker: Node) -> Plan:
    if not plan.length:
        raise _empty(asker)
    return plan


def _empty(asker: Node, where: str = "") -> DataError:
    return DataError(
        f"the input of {asker.call()} is empty{where}. The source may be empty, filtered away, "
        "smaller than one batch with drop_last=True, or split among too many ranks or workers."
    )


def _quota(stage: Stage, ctx: Context, total: int) -> int:
    worker, workers = stage.share(ctx)
    return len(range(worker, total, workers))


def _first(elements: Iterator[Element], done: int, quota: int) -> Iterator[Element]:
    for number, element in enumerate(islice(elements, quota - done), done + 1):
        yield element._replace(state=(number, element.state))
