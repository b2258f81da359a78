"""Measures the time spent in each stage."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import islice
from threading import get_ident
from typing import Any, TypeVar

from .._util.arrays import Ints
from ..core.lazy import Forwarding, Lazy, Record, Table, TableField
from ..core.plan import Context, Element, Plan, Rows
from ..errors import DataError
from ..stages.node import Node, PassThrough, node
from .advice import advice_on

T = TypeVar("T")


@dataclass(frozen=True)
class Profile:
    """The result of `Pipe.profile`. Print it."""

    items: int
    stages: list[tuple[str, float]]
    """Each stage and the seconds spent in it alone."""
    bottleneck: str
    advice: str

    def __repr__(self) -> str:
        total = sum(seconds for _, seconds in self.stages)
        lines = [f"{self.items} items in {total:.3f} s, {self.items / total:,.1f} a second"]
        lines += [
            f"{seconds / total:5.0%} {1000 * seconds / self.items:9.3f} ms an item  {name}"
            for name, seconds in self.stages
        ]
        return "\n".join([*lines, f"Bottleneck: {self.bottleneck}. {self.advice}"])


def profile(chain: Node, ctx: Context, pass_index: int, items: int) -> Profile:
    watch = _Watch()
    elements = _probed(chain, watch).stream(replace(ctx, prefetch=False), pass_index)
    count = sum(1 for _ in islice(elements, items))
    if not count:
        raise DataError("there is nothing to profile: the pipe is empty")
    stages = [(stage, watch.seconds.get(stage, 0.0)) for stage in dict.fromkeys(chain.nodes())]
    slowest = max(stages, key=lambda entry: entry[1])[0]
    advice = advice_on(slowest, chain)
    return Profile(count, [(s.call(), seconds) for s, seconds in stages], slowest.call(), advice)


class _Watch:
    """Charges the calling thread's time to the innermost stage that is running."""

    def __init__(self) -> None:
        self.seconds: dict[Node, float] = {}
        self._thread, self._since = get_ident(), 0.0
        self._current: Node | None = None

    def run(self, stage: Node, fn: Callable[..., T], *arguments: Any) -> T:
        if get_ident() != self._thread:  # the stage that waits for this thread is charged instead
            return fn(*arguments)
        outer = self._switch(stage)
        try:
            return fn(*arguments)
        finally:
            self._switch(outer)

    def each(self, stage: Node, values: Iterator[T]) -> Iterator[T]:
        end = object()
        while (value := self.run(stage, next, values, end)) is not end:
            yield value

    def _switch(self, stage: Node | None) -> Node | None:
        now, outer = time.perf_counter(), self._current
        if outer is not None:
            self.seconds[outer] = self.seconds.get(outer, 0.0) + now - self._since
        self._current, self._since = stage, now
        return outer


@dataclass(frozen=True)
class _TimedTable:
    """Stands in for a table, and times every one of its methods."""

    table: Table
    stage: Node
    watch: _Watch

    def __getattr__(self, name: str) -> Any:
        member = getattr(self.table, name)
        return partial(self._call, member) if callable(member) else member

    def _call(self, method: Callable[..., Any], *arguments: Any) -> Any:
        result = self.watch.run(self.stage, method, *arguments)
        if isinstance(result, Table):
            return replace(self, table=result)
        return self.watch.each(self.stage, result) if isinstance(result, Iterator) else result


def _probed(stage: Node, watch: _Watch) -> Node:
    return _Probe(stage.with_inputs([_probed(each, watch) for each in stage.inputs]), stage, watch)


@node
class _Probe(PassThrough):
    name = "probe"
    stage: Node
    watch: _Watch = field(repr=False)
    _tables: dict[int, Any] = field(default_factory=dict, repr=False)
    """One stand-in for each table, so that its fields are still read together."""

    def plan(self, ctx: Context) -> Plan:
        plan = self.upstream.plan(ctx)

        def select(positions: Ints) -> Rows:
            rows = self.watch.run(self.stage, plan.select, positions)
            return rows.with_items(self._timed(rows.items))

        return replace(plan, select=select)

    def _timed(self, values: Lazy) -> Lazy:
        # Keep a Record a Record, so that the chain takes its usual fast paths.
        if isinstance(values, Record):
            return replace(values, fields={n: self._timed(v) for n, v in values.fields.items()})
        if isinstance(values, TableField) and not isinstance(values.table, _TimedTable):
            timed: Any = _TimedTable(values.table, self.stage, self.watch)
            return replace(values, table=self._tables.setdefault(id(values.table), timed))
        if isinstance(values, Forwarding | TableField):
            return values
        return Forwarding(values, partial(self.watch.each, self.stage))

    def _stream(self, ctx: Context, pass_index: int, state: Any) -> Iterator[Element]:
        return self.watch.each(self.stage, self.upstream.stream(ctx, pass_index, state))
