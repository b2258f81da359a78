"""Builds a chain with the same order as another, which yields sample ids and reads nothing."""

from __future__ import annotations

from dataclasses import replace

from .._util.arrays import Ints
from ..core.lazy import Numbers
from ..core.plan import Context, Plan, Rows
from ..stages.batch import Batch
from ..stages.node import Node, PassThrough, Stage, node
from ..stages.pack import Pack, PackedNumbers
from ..stages.reindex import Rebatch
from ..stages.split import SplitByRank
from ..stages.zip import Zip


def numbered(stage: Node, ctx: Context, sizes: list[int]) -> Node:
    """Rebuild a chain to yield sample ids, without user code. Append source lengths to `sizes`."""
    if not stage.inputs:
        sizes.append(stage.plan(ctx).length)
        return _SampleIds(stage, sum(sizes[:-1]))
    if isinstance(stage, Zip):
        finite = min(stage.sources, key=lambda source: source.traits.endless)
        return _ZipInput(numbered(finite, ctx, sizes), stage, stage.sources.index(finite))
    inputs = [numbered(source, ctx, sizes) for source in stage.inputs]
    match stage:
        case Batch():
            return Batch(inputs[0], stage.size, stage.drop_last)
        case Rebatch():
            return replace(stage, upstream=inputs[0], collate=None)
        case SplitByRank():
            return replace(stage, upstream=inputs[0], mask=None)
        case Pack():
            planned = {name: getattr(stage, name) for name in ("layout", "reader", "unlabelled")}
            return PackedNumbers(inputs[0], stage.length, **planned)
    changes_items = stage.facts.one_to_one and not isinstance(stage, PassThrough)
    return inputs[0] if changes_items else stage.with_inputs(inputs)


@node
class _SampleIds(Stage):
    name = "numbers"
    first: int

    def plan(self, ctx: Context) -> Plan:
        plan = self.upstream.plan(ctx)

        def select(positions: Ints) -> Rows:
            ids = positions % plan.length
            return Rows.of(Numbers(self.first + ids), positions, str, ids)

        return replace(plan, select=select, hints=replace(plan.hints, ranges=1))


@node
class _ZipInput(Stage):
    """One input of a zip, in the order that the zip gives it."""

    name = "zip_input"
    zipped: Zip
    number: int

    def plan(self, ctx: Context) -> Plan:
        return self.upstream.plan(self.zipped.context_of(ctx, self.number))
