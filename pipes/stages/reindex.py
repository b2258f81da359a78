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
from ..core.collate import Collate
from ..core.plan import Context, Plan, Rows
from ..errors import UsageError
from .batch import batch_rows, batch_traits
from .collator import Collator
from .node import Stage, node, seeder_of
from .samplers import BatchSampler, IndexedStage, Pass, Sampler
from .traits import Traits

_PASSES = 8_388_593  # a prime that leaves room in 64 bits for the length of any pass
_BATCH_BITS = 20  # bits for an item's index within its batch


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
        if self.text:
            return details_of(others, chooses=True) | details_of_plan(self.stage)
        return details_of([self.stage, *others], chooses=True)

    def _traits(self) -> Traits:
        if self.upstream.traits.endless:
            raise UsageError(f"{self.call()} needs an input that ends; put it before repeat()")
        return self.upstream.traits

    def _drawn(self, plan: Plan, positions: Ints, indexes: Ints, key: int, passes: Ints) -> Rows:
        return drawn_rows(plan, positions, indexes, key, None if self._has_fixed_input else passes)

    @functools.cached_property
    def _has_fixed_input(self) -> bool:
        return all(stage.facts.fixed for stage in self.upstream.nodes())


@node
class Reindex(SamplerStage):
    stage: Sampler | IndexedStage

    @functools.cached_property
    def sampler(self) -> Sampler:
        return self.stage if isinstance(self.stage, Sampler) else _Listed(self.stage, self.call())

    def _traits(self) -> Traits:
        if self.sampler.shuffles:
            return replace(super()._traits(), chosen=True, shuffled=True, permuted=True)
        return super()._traits()

    def plan(self, ctx: Context) -> Plan:
        plan, key = self.upstream.plan(replace(ctx, window=0)), self.key(ctx, self.seed)
        length, call = self.sampler.length(plan.length), self.call()
        # A stage that keeps the length leaves padding last, where a restore can drop it.
        padding = plan.padding if length == plan.length else 0
        count, block = plan.length - padding, plan.hints.block
        if padding and self.sampler.length(count) != count:
            raise UsageError(
                f"{call} must keep the length of any input, or of none. Put it before the split."
            )
        if self.sampler.shuffles:
            block = max(1, min(block, block * length // max(1, count))) if ctx.in_blocks else 1
        order = functools.lru_cache(2)(
            lambda number: self.sampler.order(Pass(count, number, key, plan.rank, block))
        )

        def select(positions: Ints) -> Rows:
            passes, indexes = divide(positions, length)
            for number, where in groups(passes):
                where = where[indexes[where] < count] if padding else where
                indexes[where] = _checked(call, order(number)(indexes[where]), count, len(where))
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
        ctx_of_items = replace(ctx, window=0, peers=self.stage.peers)
        count, key = self.upstream.plan(ctx_of_items).length, self.key(ctx, self.seed)
        length, call = self.stage.length(count), self.call()
        usual = max(1, count // max(1, length))
        plan = self.upstream.plan(replace(ctx_of_items, batch_size=usual))
        collator = Collator(self.collate, self.upstream.traits, seeder_of(self, ctx))
        order = functools.lru_cache(2)(
            lambda number: self.stage.order(Pass(count, number, key, plan.rank))
        )

        def select(positions: Ints) -> Rows:
            passes, places = divide(positions, length)
            sizes, parts = np.empty_like(positions), []
            for number, where in groups(passes):
                chosen, counts = order(number)(places[where])
                sizes[where] = _checked(call, counts, 1 << _BATCH_BITS, len(where), least=1)
                parts.append((where, _checked(call, chosen, count, int(sizes[where].sum()))))
            bounds = starts_of(sizes)
            indexes, passes = np.empty(bounds[-1], np.int64), np.repeat(passes, sizes)
            for where, part in parts:
                indexes[ranges(bounds[where], starts_of(sizes[where]))] = part
            if self.stage.distinct:
                return batch_rows(plan.select(passes * count + indexes), bounds, collator)
            numbers = ranges(positions << _BATCH_BITS, bounds)
            return batch_rows(self._drawn(plan, numbers, indexes, key, passes), bounds, collator)

        return Plan(length, select, rank=plan.rank, hints=plan.hints.grouped(usual))


@dataclass(frozen=True)
class _Listed(Sampler):
    """Adapts an `IndexedStage`, which lists all indexes of a pass at once, to a `Sampler`."""

    stage: IndexedStage
    call: str
    lengths: dict[int, int] = field(default_factory=dict)

    def length(self, count: int) -> int:
        if count not in self.lengths:
            self.lengths[count] = len(_checked(self.call, self.stage.indexes(count, 0), count))
        return self.lengths[count]

    def order(self, this: Pass) -> Callable[[Ints], Ints]:
        listed = self.stage.indexes(this.count, derive(this.key, this.rank, this.number))
        if len(indexes := _checked(self.call, listed, this.count)) != self.length(this.count):
            raise UsageError(
                f"{self.call} gave {len(indexes)} indexes in pass {this.number}, not "
                f"{self.length(this.count)}. Make their number depend on `count` alone."
            )
        return indexes.take


def _checked(
    call: str, given: ArrayLike, end: int, size: int | None = None, least: int = 0
) -> Ints:
    """Check that a sampler gave `size` integers in `range(least, end)`, and return them."""
    values = np.asarray(given)
    fits = not values.size or (
        values.dtype.kind in "iu" and least <= values.min() and values.max() < end
    )
    if not fits or values.shape != (values.size if size is None else size,):
        raise UsageError(
            f"{call} must give a list of {'' if size is None else f'{size} '}whole numbers from "
            f"{least} to {end - 1}, not {values!r:.80}"
        )
    return values.astype(np.int64, copy=False)
