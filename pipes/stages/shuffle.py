"""The stages `shuffle_shards` and `shuffle`."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from .._util.randomness import derive, permutation
from ..core.plan import Context, Element, Plan
from ..core.shuffling import even_window, shuffle_blocks, shuffle_windows
from ..errors import UsageError
from .buffered import buffered
from .node import Stage, node
from .traits import Facts, Traits

_LEAST_IN_LANE = 64  # minimum buffer per lane, so that a small shared buffer still shuffles


@node
class ShuffleShards(Stage):
    name = "shuffle_shards"
    facts = Facts(before_reader=True)
    block: int | None = None
    seed: int | None = None

    def _traits(self) -> Traits:
        traits = self.upstream.traits
        if not traits.indexed or traits.endless:
            raise UsageError(
                "shuffle_shards() needs to know how many items there are. Put it right after the "
                "source, or use shuffle(buffer_size) here."
            )
        if traits.scheduled:
            raise UsageError(
                "shuffle_shards() would undo the order in time of mix(length=). Shuffle each of "
                "its inputs instead."
            )
        return replace(traits, shuffled=True, permuted=True)

    def plan(self, ctx: Context) -> Plan:
        plan = self.upstream.plan(replace(ctx, in_blocks=True, shuffled=True))
        return shuffle_blocks(plan, ctx, self.key(ctx, self.seed), self.block)


@node
class Shuffle(Stage):
    """Shuffles one window after another. Unlike a reservoir, it can resume at any position."""

    name = "shuffle"
    buffer_size: int
    seed: int | None = None

    @property
    def facts(self) -> Facts:
        return Facts(keeps_lanes=not self.upstream.traits.batched)

    def _traits(self) -> Traits:
        return replace(self.upstream.traits, shuffled=True)

    def _input_context(self, ctx: Context) -> Context:
        return replace(ctx, window=self.buffer_size, shuffled=True)

    def _window(self, plan: Plan) -> int:
        most, wanted = self.buffer_size, plan.hints.window
        count, lanes = plan.length - plan.padding, 1
        if plan.lanes and (total := self.traits.lanes):  # a window has a part for each lane
            most = max(-(-most // total), min(most, _LEAST_IN_LANE))
            wanted = -(-2 * wanted // total)  # the blocks of several lanes are not spread evenly
            count, lanes = plan.length // len(plan.lanes), len(plan.lanes)
        if self.traits.scheduled:  # or early items would depend on the length of the run
            return lanes * most
        return lanes * even_window(count, most, wanted)

    def window_size(self, ctx: Context) -> int:
        return self._window(self.input_plan(ctx))

    def input_plan(self, ctx: Context) -> Plan:
        return self.upstream.plan(self._input_context(ctx))

    def plan(self, ctx: Context) -> Plan:
        plan = self.input_plan(ctx)
        return shuffle_windows(plan, ctx, self._window(plan), self.key(ctx, self.seed))

    def _stream(self, ctx: Context, pass_index: int, state: Any) -> Iterator[Element]:
        key, ctx = self.key(ctx, self.seed), self._input_context(ctx)
        return buffered(
            lambda start: self.upstream.stream(ctx, pass_index, start),
            self.buffer_size,
            lambda window: shuffled(window, key),
            state,
        )


def shuffled(elements: list[Element], key: int) -> list[Element]:
    order = permutation(len(elements), derive(key, elements[0].key))(np.arange(len(elements)))
    return [elements[index] for index in order.tolist()]
