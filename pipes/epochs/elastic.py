"""Going on from a checkpoint with other ranks, batch sizes or limits.

The end of a chain keeps its items in order: it maps, batches and limits them. So a step tells how
many items each rank has used of the last stage that reorders, the *stock*. What all ranks had left
of the stock is joined, split anew, and passed through the same end of the chain. After that detour
the chain goes on with its next pass.
"""

from __future__ import annotations

import math
from dataclasses import field, replace
from typing import Any, NamedTuple

import numpy as np

from .._util.arrays import Ints, place, starts_of
from ..core.plan import Context, Plan, Rows, gather
from ..stages.batch import Batch
from ..stages.limit import LimitEpoch, Repeat
from ..stages.node import Node, Stage, linearize, node, rebase
from ..stages.split import SplitByRank, world_size


class Progress(NamedTuple):
    """How much of the stock is used, in terms that outlast a change of layout."""

    pass_index: int
    used: list[Any]
    """A world size and a count of items for each rank, for each layout that had this pass."""


class Detour(NamedTuple):
    """From `step` of `epoch` on, the chain delivers what `progress` left."""

    epoch: int
    step: int
    progress: Progress


class Course:
    """An indexed chain, taken apart: stock, then `middle`, then perhaps a limit and `top`."""

    def __init__(self, chain: Node, ctx: Context) -> None:
        self._ctx = ctx
        source, stages = linearize(chain)
        self._limit: LimitEpoch | None = None
        self._top: list[Stage] = []
        self._middle: list[Stage] = []
        while stages:
            if isinstance(stages[-1], LimitEpoch) and self._limit is None:
                self._limit, self._top, self._middle = stages[-1], self._middle, []
            elif self._factor(stages[-1]):
                self._middle.insert(0, stages[-1])
            else:
                break
            stages.pop()
        self.stock = stages[-1] if stages else source
        self._passes = self._middle[-1] if self._middle else self.stock

    def layout(self) -> list[int]:
        """The sizes that may change between a checkpoint and its restore."""
        factors = [self._factor(stage) for stage in self._middle + self._top]
        limit = self._limit.n if self._limit else 0
        return [world_size(self.stock, self._ctx), limit, *(f for f in factors if f > 1)]

    def progress(self, epoch: int, step: int, detour: Detour | None) -> Progress:
        pass_index, index = epoch, step
        used: list[Any] = []
        position = self._position(epoch, step)
        length = max(1, self._passes.plan(self._ctx).length)
        if self._limit:
            pass_index, index = divmod(position, length)
        if detour and self.is_on(detour, epoch, step):
            pass_index, used = detour.progress
            index = position - self._position(detour.epoch, detour.step)
            rest = self._rest(detour.progress).plan(self._ctx).length
            if self._limit and index >= rest:
                pass_index, index = divmod((pass_index + 1) * length + index - rest, length)
                used = []
        count = index * math.prod(map(self._factor, self._middle))
        return Progress(
            pass_index, [*used, [world_size(self.stock, self._ctx), count]] if count else used
        )

    def is_on(self, detour: Detour, epoch: int, step: int) -> bool:
        """Whether a position lies where the detour has changed the chain."""
        if (epoch, step) < (detour.epoch, detour.step):
            return False
        return self._limit is not None or (epoch == detour.epoch and detour.step > 0)

    def taking(self, detour: Detour) -> Node:
        start = self._position(detour.epoch, detour.step)
        rest = self._rest(detour.progress)
        if self._limit is None:
            return _Detoured(self._passes, rest, start, detour.epoch, alone=True)
        passes = _Detoured(self._passes, rest, start, detour.progress.pass_index, alone=False)
        return rebase(passes, [self._limit, *self._top])

    def _position(self, epoch: int, step: int) -> int:
        """Where a step lies in what `middle` puts out."""
        if self._limit is None:
            return step
        count = step * math.prod(map(self._factor, self._top))
        return epoch * self._limit.n + min(count, self._limit.n)

    def _rest(self, progress: Progress) -> Node:
        stock, split = self.stock, self.stock.find(SplitByRank)
        for world, count in progress.used or [[1, 0]]:
            if split is None or not count:
                stock = _Leftover(stock, progress.pass_index, None, count)
            else:
                stock = _Resplit(_Leftover(stock, progress.pass_index, world, count), split)
        return rebase(stock, self._middle)

    def _factor(self, stage: Stage) -> int:
        """How many items of its input each item of a stage uses up, or 0 if it reorders them."""
        if isinstance(stage, Batch):
            return stage.size
        if isinstance(stage, SplitByRank) and stage.takes_turns:
            return stage.place(self._ctx)[1]
        return int(stage.one_to_one)


@node
class _Leftover(Stage):
    """What is left of pass `pass_index` when each of `world` ranks has used `count` items."""

    name = "leftover"
    pass_index: int
    world: int | None
    count: int

    def plan(self, ctx: Context) -> Plan:
        places = [(rank, self.world) for rank in range(self.world)] if self.world else [ctx.rank]
        plans = [self.upstream.plan(replace(ctx, rank=rank)) for rank in places]
        # Shares that are split anew get new padding.
        ends = [plan.length - (plan.padding if self.world else 0) for plan in plans]
        left = np.maximum(0, np.array(ends) - self.count)
        # Shares of several passes are dealt in turn, so that the earlier pass ends first.
        rounds = int(left.min()) if self.find(Repeat) else 0
        starts = rounds * len(left) + starts_of(left - rounds)
        firsts = np.array([self.pass_index * plan.length + self.count for plan in plans])

        def select(positions: Ints) -> Rows:
            positions = positions % starts[-1]
            indexes, ranks = np.divmod(positions, len(left))
            late = np.flatnonzero(positions >= starts[0])
            ranks[late], within = place(starts, positions[late])
            indexes[late] = rounds + within
            return gather(ranks, firsts[ranks] + indexes, lambda r, p: plans[r].select(p))

        return replace(
            plans[0], length=int(starts[-1]), select=select, padding=0, reads_ahead=False
        )


@node
class _Resplit(Stage):
    name = "resplit"
    like: SplitByRank = field(compare=False)

    def plan(self, ctx: Context) -> Plan:
        return self.like.split(self.upstream, ctx, in_turn=self.find(Repeat) is not None)


@node
class _Detoured(Stage):
    """From position `start`, `rest` takes the place of what remained of pass `pass_index`."""

    name = "detour"
    rest: Node
    start: int
    pass_index: int
    alone: bool
    """Whether the detour ends the epoch. Else the next passes follow it."""

    def plan(self, ctx: Context) -> Plan:
        plan, rest = self.upstream.plan(ctx), self.rest.plan(ctx)
        end = self.start + rest.length
        if self.alone:
            first = self.pass_index * end + self.start
            return replace(
                rest, length=end, select=lambda positions: rest.select(positions - first)
            )

        def select(positions: Ints) -> Rows:
            after = positions >= end
            shift = np.where(after, (self.pass_index + 1) * plan.length - end, -self.start)
            sources = (rest.select, plan.select)
            return gather(after.astype(np.int64), positions + shift, lambda n, p: sources[n](p))

        return replace(plan, select=select)
