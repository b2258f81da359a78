"""Stages that only choose and order positions."""

from __future__ import annotations

import functools
from abc import ABC, abstractmethod
from dataclasses import replace

import numpy as np
from numpy.typing import ArrayLike

from .._util.arrays import Ints, divide, groups
from .._util.digest import details_of
from .._util.randomness import derive, scramble
from ..core.plan import Context, Plan, Rows
from ..errors import UsageError
from .node import Stage, node
from .traits import Traits

_PASSES = 8_388_593  # a prime that leaves room in 64 bits for the length of any pass


class IndexedStage(ABC):
    """A stage of your own that chooses, repeats or orders items by their positions.

    Chain it with `pipe.reindex(stage)`. The chain keeps its length, equal steps, instant resume and
    whole-batch reads. Make it a frozen dataclass, and checkpoints know its arguments.

    >>> import shardpipes as sp
    >>> class Reverse(IndexedStage):
    ...     def indexes(self, count, key):
    ...         return np.arange(count)[::-1]
    >>> list(sp.from_iterable(range(3)).reindex(Reverse()))
    [2, 1, 0]
    """

    @abstractmethod
    def indexes(self, count: int, key: int) -> ArrayLike:
        """The items of one pass, as positions in the input. Every pass must have as many.

        Args:
            count: How many items the input has.
            key: A 64-bit number, new in each pass, from which all randomness must come.
        """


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
class Reindex(Stage):
    name = "reindex"
    stage: IndexedStage

    def _details(self) -> dict[str, int]:
        return details_of([self.stage], chooses=True)

    def _traits(self) -> Traits:
        if self.upstream.traits.endless:
            raise UsageError(f"{self.call()} needs an input that ends; put it before repeat()")
        return self.upstream.traits

    def plan(self, ctx: Context) -> Plan:
        plan, key = self.upstream.plan(replace(ctx, window=0)), self.key(ctx, None)
        length = self._length(plan.length)
        # A stage that keeps the length leaves padding last, where a restore can drop it.
        padding = plan.padding if length == plan.length else 0
        count = plan.length - padding
        is_fixed = all(stage.facts.fixed for stage in self.upstream.nodes())

        @functools.lru_cache(2)
        def order(pass_index: int) -> Ints:
            indexes = self._indexes(count, derive(key, plan.rank, pass_index))
            if len(indexes) != length - padding:
                raise UsageError(
                    f"{self.call()} gave {len(indexes)} indexes in pass {pass_index}, not "
                    f"{length - padding}. Make their number depend on `count` alone."
                )
            return np.append(indexes, range(count, plan.length)) if padding else indexes

        def select(positions: Ints) -> Rows:
            passes, indexes = divide(positions, length)
            for pass_index, where in groups(passes):
                indexes[where] = order(pass_index)[indexes[where]]
            return drawn_rows(plan, positions, indexes, key, None if is_fixed else passes)

        return Plan(length, select, padding, plan.rank, replace(plan.hints, block_starts=None))

    @functools.cached_property
    def _lengths(self) -> dict[int, int]:
        return {}

    def _length(self, count: int) -> int:
        if count not in self._lengths:
            self._lengths[count] = len(self._indexes(count, 0))
        return self._lengths[count]

    def _indexes(self, count: int, key: int) -> Ints:
        indexes = np.asarray(self.stage.indexes(count, key))
        if indexes.ndim != 1 or (
            len(indexes)
            and (indexes.dtype.kind not in "iu" or indexes.min() < 0 or indexes.max() >= count)
        ):
            raise UsageError(
                f"{self.call()} must give a list of whole numbers from 0 to {count - 1}, not "
                f"{indexes!r:.80}"
            )
        return indexes.astype(np.int64, copy=False)
