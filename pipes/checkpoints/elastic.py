"""Resumes from a checkpoint with other ranks, batch sizes or limits.

The last stages of a chain keep the order: they map, batch and limit. So a step tells how many items
each rank has used of the last stage that reorders. The remaining items of all ranks are joined,
split anew, and passed through the same last stages. This is called a detour. After it, the chain
continues with its next pass.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import field, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from .._util.arrays import Ints, place, starts_of
from ..core.plan import Context, Plan, Rows, gather
from ..stages.batch import Batch
from ..stages.limit import LimitEpoch
from ..stages.node import Node, Stage, linearize, node, rebase
from ..stages.split import SplitByRank, count_ranks, rank_split
from ..stages.traits import Facts

_REPLAYED = 1 << 16  # items replayed at a time


class Progress(NamedTuple):
    """How much of a pass is used, independent of the batch size and the number of ranks."""

    pass_index: int
    used: list[Any]
    """A (world size, items for each rank) pair for each layout that has run this pass."""


class Detour(NamedTuple):
    """From `step` of `epoch` on, the chain yields the items that `progress` has not used."""

    epoch: int
    step: int
    progress: Progress


class ElasticLayout:
    """An indexed chain, split after its last stage that reorders.

    `ordered` is the last stage that reorders. The stages of `_middle` follow it, and then perhaps a
    `limit_epoch` and the stages of `_top`.

    Args:
        changed: A pass in which the data changed, and a chain whose pass 0 is the rest of it.
    """

    def __init__(self, chain: Node, ctx: Context, changed: tuple[int, Node] | None = None) -> None:
        self._ctx, self._changed = ctx, changed
        source, stages = linearize(chain)
        self._limit: Stage | None = None
        self._epoch_items = 0
        self._top: list[Stage] = []
        self._middle: list[Stage] = []
        while stages:
            if isinstance(stages[-1], LimitEpoch) and self._limit is None:
                self._epoch_items = stages[-1].n
                self._limit, self._top, self._middle = stages[-1], self._middle, []
            elif items_per_output(stages[-1], ctx):
                self._middle.insert(0, stages[-1])
            else:
                break
            stages.pop()
        self.ordered = stages[-1] if stages else source
        self._passes = self._middle[-1] if self._middle else self.ordered

    @property
    def is_limited(self) -> bool:
        return self._limit is not None

    def with_ordered(self, ordered: Node) -> Node:
        """Rebuild the chain with another stage in place of `ordered`."""
        return rebase(ordered, [*self._middle, *filter(None, [self._limit]), *self._top])

    def layout(self) -> list[int]:
        """List the rank count, epoch length and batch sizes, which a restore may change."""
        factors = [items_per_output(stage, self._ctx) for stage in self._middle + self._top]
        return [
            count_ranks(self.ordered, self._ctx),
            self._epoch_items,
            *(f for f in factors if f > 1),
        ]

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
            count = index * self._factor(self._middle)
        else:
            count = index
            for stage in reversed(self._middle):
                if isinstance(stage, Batch):
                    count = stage.inputs_used(count, self._ctx)
                else:
                    count *= items_per_output(stage, self._ctx)
        return Progress(
            pass_index, [*used, [count_ranks(self.ordered, self._ctx), count]] if count else used
        )

    def last_epoch_of_pass(self, epoch: int, progress: list[Any] | None) -> int:
        """Find the epoch in which the pass of `progress` (default: `epoch`'s first pass) ends."""
        if self._limit is None:
            return epoch
        length = max(1, self._passes.plan(self._ctx).length)
        pass_index = progress[0] if progress else self._position(epoch, 0) // length
        return max(epoch, ((pass_index + 1) * length - 1) // self._epoch_items)

    def is_on(self, detour: Detour, epoch: int, step: int) -> bool:
        """Tell whether a position is within the part of the run that the detour has changed."""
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
        """Convert a step to a position in the output of `_middle`."""
        if self._limit is None:
            return step
        count = step * self._factor(self._top)
        return epoch * self._epoch_items + min(count, self._epoch_items)

    def _rest(self, progress: Progress) -> Node:
        ordered = self.ordered
        if self._changed and self._changed[0] == progress.pass_index:
            ordered, progress = self._changed[1], Progress(0, progress.used)
        return rebase(_rest_of(ordered, progress, self._ctx), self._middle)

    def _factor(self, stages: list[Stage]) -> int:
        return math.prod(items_per_output(stage, self._ctx) for stage in stages)


def _rest_of(ordered: Node, progress: Progress, ctx: Context) -> Stage:
    """Make a stage for this rank's share of the unused items in the pass of `progress`."""
    split = rank_split(ordered)
    used, uneven = sum(count for _, count in progress.used), len(progress.used)
    if split and split.lanes:  # all layouts used a prefix of one order, so continue it
        total = sum(world * count for world, count in progress.used)
        used, uneven = divmod(total, count_ranks(ordered, ctx))
    if split and uneven:
        return _Resplit(_Leftover(ordered, *progress), replace(split, lanes=None))
    return _RestOfPass(ordered, progress.pass_index, used)


def replay(ordered: Node, progress: Progress, ctx: Context, skipped: int = 0) -> None:
    """Select, and do not read, all items that `progress` has used on any rank.

    Args:
        skipped: Leave out this many first items of each rank of the first layout.
    """
    assert ctx.rank is not None
    for number, (world, count) in enumerate(progress.used or [(ctx.rank[1], 0)]):
        places = [replace(ctx, rank=(rank, world)) for rank in range(world)]
        rest = _rest_of(ordered, Progress(progress.pass_index, progress.used[:number]), places[0])
        if isinstance(rest, _Resplit):  # all ranks share one plan of the earlier ranks' leftovers
            rest = replace(
                rest, upstream=Planned(rest.upstream, partial(_same, rest.upstream.plan(ctx)))
            )
        plans, step = [rest.plan(place) for place in places], max(_REPLAYED // world, 1 << 12)
        step = max(
            1, step // math.prod(s.size for s in linearize(ordered)[1] if isinstance(s, Batch))
        )
        for start in range(0 if number else skipped, count, step):
            for plan in plans:
                if start < (stop := min(start + step, count, plan.length)):
                    plan.select(np.arange(start, stop))


def _same(plan: Plan, ctx: Context) -> Plan:
    return plan


def items_per_output(stage: Stage, ctx: Context) -> int:
    """Count the input items that each output item uses, or return 0 if the stage reorders."""
    match stage:
        case Batch():
            return stage.size
        case SplitByRank():
            return stage.place(ctx)[1] if stage.takes_turns and not stage.lanes else 0
    return int(stage.facts.one_to_one)


def is_dealt_in_turn(stage: Node) -> bool:
    """Tell whether leftovers are split round-robin, to keep passes, phases and lanes in order."""
    return stage.traits.repeats or stage.traits.scheduled or bool(stage.traits.lanes)


@node
class Planned(Stage):
    """Stands in for `upstream`, with its traits but with another plan."""

    name = "planned"
    facts = Facts(keeps_lanes=True)
    make: Callable[[Context], Plan] = field(compare=False)

    def plan(self, ctx: Context) -> Plan:
        return self.make(ctx)


@node
class _RestOfPass(Stage):
    """This rank's items of one pass, without the first `used`."""

    name = "unused"
    facts = Facts(keeps_lanes=True)
    pass_index: int
    used: int

    def plan(self, ctx: Context) -> Plan:
        plan = self.upstream.plan(ctx)
        first, length = self.pass_index * plan.length + self.used, max(0, plan.length - self.used)
        hints = replace(plan.hints, requested=False)
        return Plan(length, lambda at: plan.select(first + at % length), 0, plan.rank, hints)


class _RemainingShares:
    """The shares of all ranks without the first `used` items of each, as one sequence."""

    def __init__(self, counts: Ints, used: int, in_turn: bool) -> None:
        self._used, left = used, np.maximum(0, counts - used)
        self._rounds = int(left.min()) if in_turn else 0
        self._starts = self._rounds * len(left) + starts_of(left - self._rounds)
        self.length = int(self._starts[-1])

    def locate(self, positions: Ints) -> tuple[Ints, Ints]:
        """Return the rank whose share holds each position, and its index in that share."""
        indexes, ranks = np.divmod(positions, len(self._starts) - 1)
        late = np.flatnonzero(positions >= self._starts[0])
        ranks[late], within = place(self._starts, positions[late])
        indexes[late] = self._rounds + within
        return ranks, self._used + indexes


@node
class _Leftover(Stage):
    """The items of a pass that are unused on all ranks, after every layout in `used`.

    Only the first layout's shares are planned. Each later layout split the items left before it,
    which is arithmetic. So the cost is the sum of the world sizes, not their product.
    """

    name = "leftover"
    facts = Facts(keeps_lanes=True)
    pass_index: int
    used: list[Any]

    def plan(self, ctx: Context) -> Plan:
        split, (world, count) = rank_split(self), self.used[0]
        assert split is not None
        in_turn = is_dealt_in_turn(self)
        plans = [self.upstream.plan(replace(ctx, rank=(rank, world))) for rank in range(world)]
        lengths = np.array([plan.length for plan in plans])
        first = latest = _RemainingShares(
            lengths - [plan.padding for plan in plans], count, in_turn
        )
        later: list[tuple[_RemainingShares, Ints, int]] = []
        for world, count in self.used[1:]:
            firsts, counts, stride = split.shares(latest.length, world, in_turn)
            latest = _RemainingShares(counts, count, in_turn)
            later.append((latest, firsts, stride))

        def select(positions: Ints) -> Rows:
            positions = positions % latest.length
            for joined, firsts, stride in reversed(later):
                ranks, indexes = joined.locate(positions)
                positions = firsts[ranks] + indexes * stride
            ranks, indexes = first.locate(positions)
            positions = self.pass_index * lengths[ranks] + indexes
            return gather(ranks, positions, lambda rank, at: plans[rank].select(at))

        return Plan(latest.length, select, hints=replace(plans[0].hints, requested=False))


@node
class _Resplit(Stage):
    name = "resplit"
    facts = Facts(keeps_lanes=True)
    like: SplitByRank = field(compare=False)

    def plan(self, ctx: Context) -> Plan:
        return self.like.split(self.upstream.plan, ctx, is_dealt_in_turn(self))


@node
class _Detoured(Stage):
    """Replaces the remainder of pass `pass_index` with `rest`, from position `start` on."""

    name = "detour"
    facts = Facts(keeps_lanes=True)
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
