"""The stage of `select`, on which `where` and `random_split` are built."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import field, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .._util.arrays import Ints, divide
from .._util.digest import details_of_plan
from .._util.parts import PART, Parts, index_type
from ..core.dataset import Measure
from ..core.plan import Context, Plan, Rows
from ..core.readahead import ReadHints
from ..errors import UsageError
from .fixed_input import as_array
from .node import Node, Stage, node
from .reindex import drawn_rows
from .shared_plans import shared_plan
from .traits import Facts, Traits


@node
class Select(Stage):
    """Yields the input's items at `indexes`, in every pass."""

    name = "select"
    facts = Facts(fixed=True)
    text: str
    """The call as the user typed it. Checkpoints store it."""
    indexes: NDArray[Any] = field(compare=False)
    distinct: bool
    """Whether `indexes` is known to hold no item twice."""
    hints: ReadHints

    @staticmethod
    def of(fixed: Node, text: str, which: Any) -> Select:
        """Keep the items at some positions, or those for which a mask is true."""
        plan, which = fixed.plan(Context()), as_array(which)
        if is_mask := which.dtype == bool:
            if which.shape != (plan.length,):
                raise UsageError(
                    f"{text} needs a mask with one value for each of the {plan.length:,} items, "
                    f"not one of shape {which.shape}"
                )
        elif which.ndim != 1 or (len(which) and which.dtype.kind not in "iu"):
            raise UsageError(f"select() takes a list of positions or a mask, not {which!r:.80}")
        elif len(outside := which[(which < 0) | (which >= plan.length)]):
            raise UsageError(
                f"select() got position {outside[0]}; give positions from 0 to {plan.length - 1}"
            )
        indexes = _true_at(fixed, which) if is_mask else which.astype(index_type(plan.length))
        if is_mask or (indexes[1:] > indexes[:-1]).all():
            return Select(fixed, text, indexes, True, plan.hints.at(indexes, plan.length))
        return Select(fixed, text, indexes, False, plan.hints.scattered())

    def call(self, shown: Any = None) -> str:
        return self.text

    def _details(self) -> dict[str, int]:
        return details_of_plan(self)

    def _traits(self) -> Traits:
        return replace(self.upstream.traits, chosen=True)

    def scan(self, name: Any, ids: Ints, measure: Measure) -> NDArray[Any]:
        return self.upstream.scan(name, self.indexes[ids].astype(np.int64), measure)

    def plan(self, ctx: Context) -> Plan:
        plan, key = self.upstream.plan(ctx), self.key(ctx, None)

        def select(positions: Ints) -> Rows:
            passes, indexes = divide(positions, len(self.indexes))
            if self.distinct:
                return plan.select(passes * plan.length + self.indexes.take(indexes))
            return drawn_rows(plan, positions, self.indexes.take(indexes), key)

        return Plan(len(self.indexes), select, hints=self.hints)


def _true_at(fixed: Node, mask: NDArray[Any]) -> NDArray[Any]:
    """Return `np.flatnonzero(mask)` in the smallest dtype, computed once for each machine."""

    def parts() -> Iterator[NDArray[Any]]:
        for start in range(0, len(mask) or 1, PART):
            yield (start + np.flatnonzero(mask[start : start + PART])).astype(index_type(len(mask)))

    return shared_plan(fixed, len(mask), ["select", Parts.of(mask)], lambda: [parts()])[0]
