"""Time in each stage."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import islice
from threading import get_ident
from typing import Any, TypeVar

from .._util.arrays import Ints
from ..core.lazy import Forwarding, Lazy, Record
from ..core.plan import Context, Element, Plan, Rows
from ..errors import DataError
from ..stages.decode import Decode
from ..stages.files import ReadStreamed
from ..stages.functions import Map
from ..stages.node import Node, PassThrough, node
from ..stages.sources import Items, Read

T = TypeVar("T")


@dataclass(frozen=True)
class Profile:
    """What `Pipe.profile` measured. Print it."""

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
    advice = _advice(slowest, chain)
    return Profile(count, [(s.call(), seconds) for s, seconds in stages], slowest.call(), advice)


def _advice(slowest: Node, chain: Node) -> str:
    """Only what is not done yet, and leaves the items as they are."""
    advice = [text] if (text := _advice_on(slowest)) else []
    if chain.traits.indexed and not (chain.traits.by_worker or chain.traits.on_device):
        advice.append("Add split_by_worker() and use DataLoader workers: the items stay the same.")
    return " ".join(advice) or "Nothing in the chain would speed it up and keep its items the same."


def _advice_on(stage: Node) -> str | None:
    match stage:
        case Map() if not (stage.threads or stage.seed_globals):
            return "If it frees the GIL, keeps no state and draws nothing, give it threads=."
        case Decode() if stage.threads in (0, 1):
            return "Leave out threads=, so that it uses every core."
        case Read() if not stage.dataset.shards:
            return "Convert the loose files once with write_paged()."
        case Read() if len(stage.dataset.columns) > 1:
            return f"If you do not need all of {list(stage.dataset.columns)}, pass fields=."
        case ReadStreamed():
            return "Convert the files once with write_paged(), so that they need no unpacking."
        case Items():
            return "If its items are the same in every epoch, store them once with write_paged()."
    return None


class _Watch:
    """Charges the calling thread's time to the innermost stage that is running."""

    def __init__(self) -> None:
        self.seconds: dict[Node, float] = {}
        self._thread, self._since = get_ident(), 0.0
        self._current: Node | None = None

    def run(self, stage: Node, fn: Callable[..., T], *arguments: Any) -> T:
        if get_ident() != self._thread:  # its stage is charged for the wait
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


def _probed(stage: Node, watch: _Watch) -> Node:
    return _Probe(stage.with_inputs([_probed(each, watch) for each in stage.inputs]), stage, watch)


@node
class _Probe(PassThrough):
    name = "probe"
    stage: Node
    watch: _Watch = field(repr=False)

    def plan(self, ctx: Context) -> Plan:
        plan = self.upstream.plan(ctx)

        def select(positions: Ints) -> Rows:
            rows = self.watch.run(self.stage, plan.select, positions)
            return rows.with_items(self._timed(rows.items))

        return replace(plan, select=select)

    def _timed(self, values: Lazy) -> Lazy:
        # A record stays one, so that the chain takes the same fast paths as ever.
        if isinstance(values, Record):
            return replace(values, fields={n: self._timed(v) for n, v in values.fields.items()})
        if isinstance(values, Forwarding):
            return values
        return Forwarding(values, partial(self.watch.each, self.stage))

    def _stream(self, ctx: Context, pass_index: int, state: Any) -> Iterator[Element]:
        return self.watch.each(self.stage, self.upstream.stream(ctx, pass_index, state))
