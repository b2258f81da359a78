"""Stages that overlap loading with the caller's work."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from .._util.arrays import Ints
from .._util.lookahead import ahead
from ..core.lazy import Wrapper
from ..core.plan import Context, Element, Plan, Rows
from ..device.mover import Mover
from .node import Stage, node
from .traits import Facts, Traits


@node
class Prefetch(Stage):
    """Computes items ahead on a thread. In an indexed chain, that thread runs all stages."""

    name = "prefetch"
    facts = Facts.per_item(in_fingerprint=False)
    n: int

    def plan(self, ctx: Context) -> Plan:
        plan = self.upstream.plan(ctx)
        return replace(plan, hints=plan.hints.prefetching(self.n))

    def _stream(self, ctx: Context, pass_index: int, state: Any) -> Iterator[Element]:
        elements = self.upstream.stream(ctx, pass_index, state)
        return ahead(elements, self.n) if ctx.prefetch else elements


@node
class ToDevice(Stage):
    name = "to_device"
    facts = Facts.per_item(in_fingerprint=False)
    device: str

    def _traits(self) -> Traits:
        return replace(self.upstream.traits, on_device=True, moved=True)

    def plan(self, ctx: Context) -> Plan:
        plan, mover = self.upstream.plan(ctx), Mover(self.device)

        def select(positions: Ints) -> Rows:
            rows = plan.select(positions)
            return rows.with_items(_Moved(rows.items, mover))

        return replace(plan, select=select, hints=plan.hints.prefetching(1))

    def _stream(self, ctx: Context, pass_index: int, state: Any) -> Iterator[Element]:
        mover, elements = Mover(self.device), self.upstream.stream(ctx, pass_index, state)
        taken: list[Element] = []

        def items() -> Iterator[Any]:
            for element in elements:
                taken.append(element._replace(item=None))
                yield element.item

        return ahead((taken.pop()._replace(item=item) for item in mover.each(items())), 1)


@dataclass(frozen=True)
class _Moved(Wrapper):
    mover: Mover

    def __iter__(self) -> Iterator[Any]:
        return self.mover.each(self.source)
