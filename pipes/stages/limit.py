"""Stages that set how long an epoch is."""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import islice
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .._util.arrays import Ints, Keys, divide
from .._util.randomness import derive, scramble
from ..core.dataset import Measure
from ..core.plan import Context, Element, Plan, Rows, gather
from ..core.shuffling import shuffle_early
from ..errors import UsageError
from .cycles import Cursor, Passes, continuing, cycle, empty, forked, quota_of, successive
from .node import Node, Stage, node
from .split import count_ranks
from .traits import Facts, Traits

ENDLESS = 1 << 40
"""The approximate length given to an endless pass. It leaves room in 64 bits for the epoch."""
_PASSES_APART = 1 << 16  # passes between epochs of an endless chain, so that positions fit 64 bits


@node
class LimitEpoch(Stage):
    name = "limit_epoch"
    n: int

    @property
    def facts(self) -> Facts:
        return Facts(keeps_lanes=self.upstream.traits.batched)  # ranks count samples separately

    def _traits(self) -> Traits:
        return replace(self.upstream.traits, endless=False)

    def plan(self, ctx: Context) -> Plan:
        # Passes already follow each other, so only the length of an epoch changes.
        return replace(not_empty(self.upstream.plan(ctx), self), length=self.n, padding=0)

    def _stream(self, ctx: Context, pass_index: int, state: Any) -> Iterator[Element]:
        quota = quota_of(self, ctx, self.n)

        def run(pass_index: int, state: Any, on_end: Callable[[Any], None]) -> Iterator[Element]:
            done, inner = state or (0, None)
            cursor = Cursor.at(self, 0, ctx, successive(ctx), inner)
            if done == quota:
                on_end((0, inner))
            for number in range(done + 1, quota + 1):
                element = next(cursor)
                if number == quota:  # a caller that knows the length may not call next() again
                    on_end((0, element.state))
                    cursor.leave(self.upstream, ctx)
                yield element._replace(state=(number, element.state))

        return continuing(self, ctx, pass_index, state, run)


@node
class Take(Stage):
    name = "take"
    n: int

    @property
    def facts(self) -> Facts:
        return Facts(fixed=True, keeps_lanes=self.upstream.traits.batched)

    def scan(self, name: Any, ids: Ints, measure: Measure) -> NDArray[Any]:
        return self.upstream.scan(name, ids, measure)

    def _traits(self) -> Traits:
        return replace(self.upstream.traits, endless=False)

    def plan(self, ctx: Context) -> Plan:
        plan = self.upstream.plan(replace(ctx, shuffled=False))  # the same items in every epoch
        length = min(self.n, plan.length)

        def select(positions: Ints) -> Rows:
            passes, indexes = divide(positions, length)
            return plan.select(passes * plan.length + indexes)

        hints = plan.hints.within(0, length)
        padding = max(0, plan.padding - (plan.length - length))
        return replace(plan, length=length, select=select, padding=padding, hints=hints)

    def _stream(self, ctx: Context, pass_index: int, state: Any) -> Iterator[Element]:
        done, inner = state or (0, None)
        elements = self.upstream.stream(replace(ctx, shuffled=False), pass_index, inner)
        return first_elements(elements, done, quota_of(self, ctx, self.n))


@node
class Repeat(Stage):
    name = "repeat"
    facts = Facts(before_reader=True, keeps_lanes=True)
    times: int | None = None

    def _traits(self) -> Traits:
        if self.upstream.traits.endless:
            raise UsageError("this chain already repeats for ever; remove one repeat()")
        return replace(self.upstream.traits, endless=self.times is None, repeats=True)

    def plan(self, ctx: Context) -> Plan:
        plan = shuffle_early(self.upstream.plan(ctx), ctx)  # a wide window would mix passes
        plan = replace(plan, hints=replace(plan.hints, window=0))
        if self.times:
            return replace(plan, length=plan.length * self.times, padding=0)
        ranks = count_ranks(self, ctx) if self.traits.lanes else 1  # same passes on any world size
        length = endless_length(not_empty(plan, self).length, ranks)

        def select(positions: Ints) -> Rows:
            return plan.select(endless_positions(positions, plan.length, ranks))

        return replace(plan, length=length, select=select, padding=0)

    def _stream(self, ctx: Context, pass_index: int, state: Any) -> Iterator[Element]:
        return cycle(self.upstream, self._passes(ctx, pass_index), state, self, self.times)

    def _passes(self, ctx: Context, pass_index: int) -> Passes:
        if pass_index and not self.times:  # the first epoch never ends, so there is no next pass
            return forked(ctx, pass_index)
        return successive(ctx, pass_index * (self.times or 0))


def endless_length(length: int, ranks: int = 1) -> int:
    """Return the finite length that stands for endlessly repeated passes of `length`."""
    return length * max(1, ENDLESS // ranks // max(1, length))


def endless_positions(positions: Ints, length: int, ranks: int = 1) -> Ints:
    """Map positions in epochs of `endless_length` to positions in the repeated passes."""
    epochs, indexes = divide(positions, endless := endless_length(length, ranks))
    return epochs * min(endless, _PASSES_APART * length) + indexes


@node
class RepeatEach(Stage):
    name = "repeat_each"
    times: int

    def _traits(self) -> Traits:
        if self.upstream.traits.whole_files and self.upstream.traits.indexed:
            raise UsageError("repeat_each() works on samples; put it after the reader")
        drawing = [stage for stage in self.upstream.nodes() if stage.facts.draws]
        if drawing and not self.upstream.traits.indexed:
            raise UsageError(
                f"{drawing[0].call()} stands before {self.call()} in a stream, so the repeats of "
                "an item would share its random draws. Put repeat_each() first."
            )
        return self.upstream.traits

    def plan(self, ctx: Context) -> Plan:
        plan, times = self.upstream.plan(ctx), self.times
        draws = any(stage.facts.draws or stage.functions for stage in self.nodes())

        @functools.cache
        def of_turn(turn: int) -> Plan:
            salt = derive(self.key(ctx, None), ctx.salt, turn)
            return self.upstream.plan(replace(ctx, read_ahead=None, salt=salt)) if turn else plan

        def select(positions: Ints) -> Rows:
            originals, turns = divide(positions, times)
            if draws:  # read and transform each repeat anew, with its own key
                return gather(turns, originals, lambda turn, at: of_turn(turn).select(at))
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


def not_empty(plan: Plan, asker: Node) -> Plan:
    if not plan.length:
        raise empty(asker)
    return plan


def first_elements(elements: Iterator[Element], done: int, quota: int) -> Iterator[Element]:
    for number, element in enumerate(islice(elements, quota - done), done + 1):
        yield element._replace(state=(number, element.state))
