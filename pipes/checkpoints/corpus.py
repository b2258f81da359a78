"""Tracks which items of one dataset, or one input of a mix, are used while a run's data changes.

The input's order is the leftovers of some unfinished passes, and then whole passes. While its data
stays the same, it continues with the unused positions of that order. When the data changes, the
used positions are replayed to find the items of the files, and the rest of each pass is ordered
anew.
"""

from __future__ import annotations

from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from .._util.arrays import Ints, divide, groups, place, starts_of
from ..core.plan import Context, Plan, Rows, gather
from ..core.readahead import ReadHints
from ..core.shuffling import shuffle_early
from ..errors import UsageError
from ..stages.batch import Batch
from ..stages.limit import Repeat, endless_length, endless_positions
from ..stages.node import Node, Stage, linearize, rebase
from ..stages.pack import Pack
from ..stages.selection import Select
from ..stages.shuffle import Shuffle, ShuffleShards
from ..stages.split import SplitByRank
from .elastic import Planned
from .inventory import FixedChain, Inventory
from .leftover import OpenPass, recording
from .marks import Marks, Mask, Unused


def keeps_passes(stage: Stage) -> bool:
    """Whether each pass of a stage uses each item of that pass of its input once."""
    return stage.facts.one_to_one or isinstance(
        stage, Shuffle | ShuffleShards | SplitByRank | Batch
    )


class InputChain:
    """An input's chain, cut into its fixed part, the stages that order it, and its `repeat`."""

    def __init__(self, chain: Node) -> None:
        self.whole = chain
        source, stages = linearize(chain)
        ordering = [stage for stage in stages if not stage.facts.one_to_one]
        self.repeat = ordering[-1] if ordering and isinstance(ordering[-1], Repeat) else None
        stages = [stage for stage in stages if stage is not self.repeat]
        cut = max((n + 1 for n, s in enumerate(stages) if isinstance(s, Select | Pack)), default=0)
        fixed, self.stages = stages[cut - 1] if cut else source, stages[cut:]
        self.fixed, self.chain = fixed, rebase(fixed, self.stages)
        self.catalog = FixedChain.of(fixed) if all(map(keeps_passes, self.stages)) else None
        self.times = self.repeat.times if self.repeat else 1

    @property
    def inventory(self) -> Inventory | None:
        return self.catalog.inventory if self.catalog else None


class Corpus:
    """The used items of an input, and the order of the remaining ones."""

    def __init__(
        self, of: InputChain, data: str, inventory: Inventory | None, shares: int | None
    ) -> None:
        self.input, self._data, self._inventory = of, data, inventory
        self.shares = shares
        """Overrides `Context.shares`, so that the order does not change with the ranks."""
        self.is_early = True
        """Whether each pass shuffles its own blocks, instead of leaving that to a later shuffle."""
        self._open: dict[int, OpenPass] = {}
        self._next = 0  # the first whole pass
        self.goal: int | None = None
        """The first pass after the current epoch. None if the epoch began without this input."""
        self._used: dict[Any, tuple[Context, Marks]] = {}
        self._unused = Marks().unused()
        self._leftovers: list[Node] | None = None

    # Recording the used items.

    def used(self, ctx: Context) -> Marks:
        """The used positions of the order that `ctx` plans."""
        rank = ctx.rank if self.input.chain.traits.by_rank else None
        return self._used.setdefault(rank, (ctx, Marks()))[1]

    def use(self, ctx: Context, indexes: Ints) -> None:
        """Mark items as used, by their indexes in the result of `plan`."""
        self.used(ctx).add(self._unused.at(indexes))

    def use_below(self, ctx: Context, index: int) -> None:
        self.used(ctx).add_below(self._position(index))

    def start_at(self, ctx: Context, index: int) -> None:
        """Start an endless input's order at item `index` of its own chain."""
        if not self.input.times:
            (position,) = endless_positions(np.array([index]), self._starts(ctx)[1]).tolist()
            self._unused = Marks(position - index).unused()

    def begin_epoch(self, ctx: Context, index: int) -> None:
        """Set `goal` for an epoch that began at `index`, and may take one more whole pass."""
        starts, length = self._starts(ctx)
        begun = -(-max(0, self._position(index) - starts[-1]) // max(1, length))
        self.goal = self._next + int(begun) + (self.input.times or 0)

    def join_epoch(self, ctx: Context) -> int:
        """Return `goal`. An input that joins an epoch finishes its pass in it."""
        if self.goal is None:
            number, passes = _pass_at(self._position(0), *self._starts(ctx)), list(self._open)
            current = passes[number] if number < len(passes) else self._next + number - len(passes)
            self.goal = current + (self.input.times or 0)
        return self.goal

    def change(self, data: str, inventory: Inventory | None, counts: Any, anew: bool) -> None:
        """Drop the used items from the order, and switch to this data.

        Args:
            counts: During a replay, the recorded result of `counts()`.
            anew: Order what is left anew even if the data is the same.
        """
        if data == self._data and not anew:
            self._unused = self._used[None][1].unused() if self._used else self._unused
            return
        if not ((catalog := self.input.catalog) and inventory and self._inventory):
            raise UsageError(
                "this restore must find the samples that were used. That needs one reader; then "
                "only where(), random_split(), a select() in rising order, maps and pack(); and "
                "then only shuffles, splits, maps, batch() and repeat(). Keep the data as it was "
                "to the end of the epoch; in a mix, start the input anew under another name."
            )
        if data != self._data and counts is None:
            catalog.check_follows(self._inventory)
        self._mark_items(catalog, self._inventory)
        for number, each in self._open.items():
            each.change(inventory, counts and counts[str(number)])
        self._data, self._inventory, self.is_early = data, inventory, True
        self._used, self._unused = {}, Marks().unused()

    def counts(self) -> dict[str, list[int]]:
        return {str(number): each.counts() for number, each in self._open.items()}

    def _mark_items(self, catalog: FixedChain, inventory: Inventory) -> None:
        """Replay the used positions, and mark the items that they select in each pass."""
        masks: dict[int, Mask] = {}

        def record(first: int, length: int, positions: Ints) -> None:
            passes, indexes = divide(positions, length)
            for number, where in groups(passes):
                if first + number not in masks:
                    masks[first + number] = np.zeros(length, bool)
                masks[first + number][indexes[where] if len(where) < len(passes) else indexes] = (
                    True
                )

        used = [(ctx, marks, self._starts(ctx)) for ctx, marks in self._used.values()]
        done = min((_pass_at(marks.start, *sizes) for _, marks, sizes in used), default=0)
        chains = self._chains(record)
        for ctx, marks, sizes in used:
            first, current = _start_of(done, *sizes), _pass_at(marks.start, *sizes)
            # A last shuffle only permutes within windows, so replay whole windows without it. That
            # is much quicker.
            if shuffle := _last_shuffle(chains[min(current, len(chains) - 1)]):
                size = shuffle.window_size(replace(ctx, shares=self.shares or ctx.shares))
                stop = marks.start - (marks.start - _start_of(current, *sizes)) % size
                plan = self._order(list(map(_without_last_shuffle, chains)), ctx)
                for positions in Marks(stop).chunks(first):
                    plan.select(positions)
                first = stop
            plan = self._order(chains, ctx)
            for positions in marks.chunks(first):
                plan.select(positions)
        self._next += max(0, done - len(self._open))
        self._open = dict(list(self._open.items())[done:])
        for number in range(self._next, max(masks, default=-1) + 1):
            self._open[number], self._next = OpenPass(catalog, inventory), number + 1
        while masks:
            number, mask = masks.popitem()
            self._open[number].mark(mask)

    # The order.

    def _chains(self, record: Any = None) -> list[Node]:
        """Return a chain for each unfinished pass, and then one for the whole passes.

        Until `finish`, the chains read nothing and call `record(pass, length, positions)`.
        """

        def past(first: int, length: int, hints: ReadHints) -> Node:
            plan = recording(
                Plan(length, NotImplemented, hints=hints), lambda at: record(first, length, at)
            )
            return Planned(self.input.fixed, lambda ctx: plan)

        if self._leftovers is not None or not (self.input.catalog and self._inventory):
            fixed = [*(self._leftovers or ()), self.input.fixed]
        else:
            fixed = [past(number, len(each), each.hints) for number, each in self._open.items()]
            fixed.append(past(0, int(self._inventory.starts[-1]), self._inventory.hints))
        return [rebase(each, self.input.stages) for each in fixed]

    def _order(self, chains: list[Node], ctx: Context) -> Plan:
        """Concatenate the plans of `chains`, the result of `_chains`."""
        *leftovers, whole = plans = [self._ordered(chain, ctx) for chain in chains]
        bounds = np.append(starts_of([plan.length for plan in leftovers]), 1 << 62)
        shifts = np.append(np.zeros(len(leftovers), np.int64), self._next * whole.length)

        def select(positions: Ints) -> Rows:
            which, within = place(bounds, positions)
            return gather(which, within + shifts[which], lambda n, at: plans[n].select(at))

        return replace(whole, select=select) if self._open or self._next else whole

    def _ordered(self, chain: Node, ctx: Context) -> Plan:
        ctx = replace(ctx, shares=self.shares or ctx.shares)
        plan = chain.plan(ctx)
        if not self.is_early:
            return plan
        plan = shuffle_early(plan, ctx)
        return replace(plan, hints=replace(plan.hints, window=0))

    def _starts(self, ctx: Context) -> tuple[Ints, int]:
        """Return the starts of the leftovers and of the whole passes, and a whole pass's length."""
        *lengths, whole = (self._ordered(chain, ctx).length for chain in self._chains())
        return starts_of(lengths), whole

    def _position(self, index: int) -> int:
        return int(self._unused.at(np.array([index]))[0])

    # Planning the remaining items.

    def finish(self) -> None:
        """End the replay. From now on, plans read their items."""
        self._leftovers = [each.items(number) for number, each in self._open.items()]
        self._used = {}

    def plan(self, ctx: Context) -> Plan:
        """Plan the unused items. Positions may go beyond the length, which is that of a pass."""
        plan, unused = self._order(self._chains(), ctx), self._unused
        times = self.input.times
        length = plan.length * times if times else endless_length(plan.length)
        plan = replace(plan, length=length)
        if not (self._open or unused.end):
            return plan
        hints = replace(plan.hints, block_starts=None)
        return replace(plan, select=partial(_selected, plan, unused), padding=0, hints=hints)

    def rest_of_epoch(self, ctx: Context) -> Plan:
        """Plan the unused items up to the end of the passes that belong to this epoch."""
        goal = self.join_epoch(ctx)
        if (
            list(self._open) == [goal - 1] == [self._next - 1]
            and self.input.times
            and not self._unused.end
        ):
            return self._ordered(
                self._chains()[0], ctx
            )  # this plan keeps its padding, which a restore can drop
        plan, (starts, length) = self.plan(ctx), self._starts(ctx)
        if not self.input.times:
            return plan
        end = starts[sum(number < goal for number in self._open)]
        end += max(0, goal - self._next) * length
        return replace(plan, length=self._unused.count_below(int(end)), padding=0)

    def next_pass(self, ctx: Context, index: int) -> int:
        """The first index from `index` on at which only whole passes follow."""
        starts, length = self._starts(ctx)
        beyond = max(self._position(index), self._unused.end, starts[-1]) - starts[-1]
        return self._unused.count_below(int(starts[-1] + -(-beyond // max(1, length)) * length))


def _selected(plan: Plan, unused: Unused, indexes: Ints) -> Rows:
    return plan.select(unused.at(indexes))


def _pass_at(position: int, starts: Ints, length: int) -> int:
    """How many passes of an order end before or at `position`."""
    whole = max(0, position - int(starts[-1])) // max(1, length)
    return int(starts[1:].searchsorted(position, "right")) + whole


def _start_of(number: int, starts: Ints, length: int) -> int:
    return int(starts[min(number, len(starts) - 1)]) + max(0, number - len(starts) + 1) * length


def _last_shuffle(chain: Node) -> Shuffle | None:
    stages = linearize(chain)[1]
    last = next((stage for stage in reversed(stages) if not stage.facts.one_to_one), None)
    return last if isinstance(last, Shuffle) else None


def _without_last_shuffle(chain: Node) -> Node:
    shuffle = _last_shuffle(chain)
    assert shuffle is not None
    return Planned(shuffle, lambda ctx: _unmixed(shuffle.input_plan(ctx)))


def _unmixed(plan: Plan) -> Plan:
    return replace(plan, hints=plan.hints.scattered())
