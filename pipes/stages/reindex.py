"""The stages that run samplers: those of `sample` and `bucket`, and users' own."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from .._util.arrays import Ints, divide, groups, ranges, starts_of
from .._util.digest import details_of, details_of_plan
from .._util.randomness import derive, scramble
from .._util.validate import check_int
from ..core.collate import Collate
from ..core.plan import Context, Plan, Rows
from ..errors import UsageError
from .batch import batch_rows, batch_traits
from .collator import Collator
from .fixed_input import length_of
from .node import Stage, node, seeder_of
from .samplers import BatchSampler, IndexedStage, Pass, Sampler
from .traits import Traits

_PASSES = 8_388_593  # a prime that leaves room in 64 bits for the length of any pass
_BATCH_BITS = 24  # bits for an item's index within its batch


def drawn_rows(
    plan: Plan, positions: Ints, indexes: Ints, key: int, passes: Ints | None = None
) -> Rows:
    """Select the items `indexes` of `plan`, with other random keys for each of `positions`.

    A fixed plan has the same items in every pass, so it needs no `passes`. Each item is then taken
    from another pass, so that the reader and the decoders before this stage get other keys too.
    """
    passes = divide(positions, _PASSES)[1] if passes is None else passes
    rows = plan.select(passes * plan.length + indexes)
    return replace(rows, keys=scramble(rows.keys + scramble(positions, key), key))


@node
class SamplerStage(Stage):
    """The base of the two stages that run a sampler."""

    stage: Any
    seed: int | None = None
    text: str | None = field(default=None, repr=False, compare=False, kw_only=True)
    """The typed call of `sample`, `balance` or `bucket`, if any. Checkpoints store it."""

    @property
    def name(self) -> str:  # type: ignore[override]
        return type(self.stage).__name__.lower() if self.text else "reindex"

    def call(self, shown: Any = lambda f: f.repr) -> str:
        return self.text or super().call(shown)

    def _details(self) -> dict[str, int]:
        others = [each for each in self.functions if each is not self.stage]
        found = details_of(others if self.text else [self.stage, *others], chooses=True)
        return (
            found if isinstance(self.stage, IndexedStage) else found | details_of_plan(self.stage)
        )

    def _traits(self) -> Traits:
        if self.upstream.traits.endless:
            raise UsageError(f"{self.call()} needs an input that ends; put it before repeat()")
        return self.upstream.traits

    def _length(self, sampler: Sampler | BatchSampler, count: int) -> int:
        length = check_int(f"the length of {self.call()}", sampler.length(count), 0)
        if length and not count:
            raise UsageError(f"{self.call()} has the length {length}, but its input is empty")
        return length

    def _orders(
        self, sampler: Sampler | BatchSampler, first: Pass
    ) -> Callable[[int], Callable[[Ints], Any]]:
        """Make a function from a pass's number to its order. The latest orders are kept."""

        @functools.lru_cache(2)
        def order(number: int) -> Callable[[Ints], Any]:
            if not callable(found := sampler.order(replace(first, number=number))):
                raise UsageError(
                    f"order() of {self.call()} must return a function of places, not "
                    f"{found!r:.80}. To list a whole pass, write an IndexedStage."
                )
            return found

        return order

    def _drawn(self, plan: Plan, positions: Ints, indexes: Ints, key: int, passes: Ints) -> Rows:
        return drawn_rows(plan, positions, indexes, key, None if self._has_fixed_input else passes)

    @functools.cached_property
    def _has_fixed_input(self) -> bool:
        return all(stage.facts.fixed for stage in self.upstream.nodes())


@node
class Reindex(SamplerStage):
    stage: Sampler | IndexedStage

    @functools.cached_property
    def _lengths(self) -> dict[int, int]:
        return {}

    def _traits(self) -> Traits:
        if isinstance(self.stage, Sampler) and self.stage.shuffles:
            return replace(super()._traits(), chosen=True, shuffled=True, permuted=True)
        return super()._traits()

    def plan(self, ctx: Context) -> Plan:
        plan, key = self.upstream.plan(replace(ctx, window=0)), self.key(ctx, self.seed)
        sampler, call = self.stage, self.call()
        if isinstance(sampler, IndexedStage):
            sampler = _Listed(sampler, call, plan.rank, self._lengths)
        length = self._length(sampler, plan.length)
        # A stage that keeps the length leaves padding last, where a restore can drop it.
        padding = plan.padding if length == plan.length else 0
        count, block = plan.length - padding, plan.hints.block
        if padding and sampler.length(count) != count:
            raise UsageError(
                f"{call} must keep the length of any input, or of none. Put it before the split."
            )
        if sampler.shuffles:
            block = max(1, min(block, block * length // max(1, count))) if ctx.in_blocks else 1
        order = self._orders(sampler, Pass(count, 0, key, block))

        def select(positions: Ints) -> Rows:
            passes, indexes = divide(positions, length)
            for number, where in groups(passes):
                where = where[indexes[where] < count] if padding else where
                indexes[where] = _positions(call, order(number)(indexes[where]), count, len(where))
            return self._drawn(plan, positions, indexes, key, passes)

        hints = replace(plan.hints, block=block, block_starts=None)
        return Plan(length, select, padding, plan.rank, hints)


@node
class Rebatch(SamplerStage):
    stage: BatchSampler
    collate: Collate | None = None

    def _traits(self) -> Traits:
        return replace(batch_traits(super()._traits()), bucketed=True)

    def plan(self, ctx: Context) -> Plan:
        count, key, call = length_of(self.upstream), self.key(ctx, self.seed), self.call()
        length = self._length(self.stage, count)
        usual = max(1, count // max(1, length))

        def peers(index: int) -> Ints | None:
            if (found := self.stage.peers(index)) is None:
                return None
            return _positions(f"peers() of {call}", found if len(found) else [index], count)

        plan = self.upstream.plan(replace(ctx, batch_size=usual, peers=peers))
        collator = Collator(self.collate, self.upstream.traits, seeder_of(self, ctx))
        order = self._orders(self.stage, Pass(count, 0, key))

        def select(positions: Ints) -> Rows:
            passes, places = divide(positions, length)
            sizes, parts = np.empty_like(positions), []
            for number, where in groups(passes):
                chosen, sizes[where] = _batches(
                    call, order(number)(places[where]), count, len(where)
                )
                parts.append((where, chosen))
            bounds = starts_of(sizes)
            indexes, passes = np.empty(bounds[-1], np.int64), np.repeat(passes, sizes)
            for where, part in parts:
                indexes[ranges(bounds[where], starts_of(sizes[where]))] = part
            if self.stage.distinct:
                return batch_rows(plan.select(passes * count + indexes), bounds, collator)
            numbers = ranges(positions << _BATCH_BITS, bounds)
            return batch_rows(self._drawn(plan, numbers, indexes, key, passes), bounds, collator)

        return Plan(length, select, hints=plan.hints.grouped(usual))


@dataclass(frozen=True)
class _Listed(Sampler):
    """Adapts an `IndexedStage`, which lists all indexes of a pass at once, to a `Sampler`."""

    stage: IndexedStage
    call: str
    rank: int
    lengths: dict[int, int]

    def length(self, count: int) -> int:
        if count not in self.lengths:
            self.lengths[count] = len(_positions(self.call, self.stage.indexes(count, 0), count))
        return self.lengths[count]

    def order(self, this: Pass) -> Callable[[Ints], Ints]:
        listed = self.stage.indexes(this.count, derive(this.key, self.rank, this.number))
        if len(indexes := _positions(self.call, listed, this.count)) != self.length(this.count):
            raise UsageError(
                f"{self.call} gave {len(indexes)} indexes in pass {this.number}, not "
                f"{self.length(this.count)}. Make their number depend on `count` alone."
            )
        return indexes.take


def _positions(call: str, given: ArrayLike, count: int, size: int | None = None) -> Ints:
    """Check that a sampler gave positions among `count` items and, with `size`, that many."""
    values = np.asarray(given)
    if values.ndim != 1 or (len(values) and values.dtype.kind not in "iu"):
        raise UsageError(f"{call} must give a list of whole numbers, not {values!r:.80}")
    if size not in (None, len(values)):
        raise UsageError(f"{call} gave {len(values)} positions, where {size} were needed")
    if len(values) and (values.min() < 0 or values.max() >= count):
        raise UsageError(
            f"{call} gave the position {values[(values < 0) | (values >= count)][0]}. Its input "
            f"has {count} items, so give positions from 0 to {count - 1}."
        )
    return values.astype(np.int64, copy=False)


def _batches(call: str, given: Any, count: int, places: int) -> tuple[Ints, Ints]:
    """Check a batch sampler's positions and sizes for this many places."""
    sizes = np.asarray(given[1] if type(given) is tuple and len(given) == 2 else [])
    if sizes.shape != (places,) or sizes.dtype.kind not in "iu" or sizes.min() < 1:
        raise UsageError(
            f"{call} must give a tuple of the positions in all batches, and of a size of at least "
            f"1 for each batch; not {given!r:.80}"
        )
    return _positions(call, given[0], count, int(sizes.sum())), sizes
