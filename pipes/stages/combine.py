"""The base of stages with several inputs, and `concat`."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import field, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .._util.arrays import Ints, divide, groups, place, starts_of
from .._util.randomness import derive, scramble
from ..core.dataset import Measure
from ..core.field import UNKNOWN, FieldSpec, common_spec
from ..core.plan import Context, Element, Plan, Rows, gather
from ..core.readahead import ReadHints
from ..errors import UsageError
from .node import Node, node
from .traits import Facts, Traits


@node
class Combined(Node):
    sources: tuple[Node, ...] = field(repr=False, compare=False)

    @property
    def inputs(self) -> tuple[Node, ...]:
        return self.sources

    def with_inputs(self, inputs: Sequence[Node]) -> Node:
        return replace(self, sources=tuple(inputs))

    def _traits(self) -> Traits:
        each = [source.traits for source in self.sources]
        for split in ("by_rank", "by_worker"):
            if len({getattr(traits, split) for traits in each}) > 1:
                raise UsageError(
                    f"only some inputs of {self.name}() have split_{split}(). Split every input, "
                    "or none of them and then the result."
                )
        if any(traits.lanes for traits in each):
            raise UsageError(
                f"with lanes=, put split_by_rank() after {self.name}() and not on its inputs, or "
                "the steps would depend on the number of ranks"
            )
        return Traits(
            indexed=all(traits.indexed for traits in each),
            endless=self._endless([traits.endless for traits in each]),
            batched=all(traits.batched for traits in each),
            by_rank=each[0].by_rank,
            by_worker=each[0].by_worker,
            own_splits=frozenset().union(*(traits.own_splits for traits in each)),
            repeats=any(traits.repeats for traits in each),
            replays=any(traits.replays for traits in each),
            by_epoch=any(traits.by_epoch for traits in each),
            scheduled=any(traits.scheduled for traits in each),
            shuffled=any(traits.shuffled for traits in each),
            chosen=any(traits.chosen for traits in each),
            bucketed=any(traits.bucketed for traits in each),
            packed=any(traits.packed for traits in each),
            moved=any(traits.moved for traits in each),
            on_device=any(traits.on_device for traits in each),
            fields=_common_fields(each),
        )

    def _endless(self, inputs: list[bool]) -> bool:
        return all(inputs)

    def context_of(self, ctx: Context, number: int) -> Context:
        return self.sources[number].seeded(ctx.forked(self.name, self.labels[number]))

    @property
    def labels(self) -> Sequence[int | str]:
        """A label for each input, from which that input's random keys are derived."""
        return range(len(self.sources))

    def _plans(self, ctx: Context) -> list[Plan]:
        return [source.plan(self.context_of(ctx, n)) for n, source in enumerate(self.sources)]


def _common_fields(each: list[Traits]) -> dict[str, FieldSpec]:
    names = dict.fromkeys(name for traits in each for name in traits.fields)
    for name in names:
        known = [c for traits in each if (c := traits.fields.get(name, UNKNOWN).classes)]
        longest = max(known, key=len, default=())
        if other := next((c for c in known if c != longest[: len(c)]), None):
            raise UsageError(
                f"the inputs number the classes of {name!r} differently: {longest!r:.80} and "
                f"{other!r:.80}. Give them one numbering first, with one classes= for "
                f"image_folder and file_list, or with map(fn, field={name!r})."
            )
        listed = [c for traits in each if (c := traits.fields.get(name, UNKNOWN).categories)]
        if other := next((c for c in listed if c != listed[0]), None):
            raise UsageError(
                f"the inputs number the categories of {name!r} differently: {listed[0]!r:.80} and "
                f"{other!r:.80}. Give their readers one list, as in categories=first.categories."
            )
    return {
        name: common_spec([t.fields.get(name, UNKNOWN) for t in each if not t.lacks(name)])
        for name in names
    }


def joint_plan(plans: list[Plan], length: int, select: Callable[[Ints], Rows]) -> Plan:
    hints = ReadHints.joined([plan.hints for plan in plans])
    return Plan(length, select, rank=plans[0].rank, hints=hints)


def from_inputs(plans: list[Plan], which: Ints, positions: Ints) -> Rows:
    def select(number: int, wanted: Ints) -> Rows:
        rows = plans[number].select(wanted)
        return replace(rows, keys=scramble(rows.keys, derive(number)))

    return gather(which, positions, select)


@node
class Concat(Combined):
    name = "concat"
    facts = Facts(fixed=True)

    def scan(self, name: Any, ids: Ints, measure: Measure) -> NDArray[Any]:
        which, within = place(starts_of([plan.length for plan in self._plans(Context())]), ids)
        parts = [self.sources[n].scan(name, within[where], measure) for n, where in groups(which)]
        return np.concatenate(parts)[np.argsort(np.argsort(which, kind="stable"), kind="stable")]

    def _endless(self, inputs: list[bool]) -> bool:
        if any(inputs[:-1]):
            raise UsageError("only the last input of concat() may be endless; limit the others")
        return inputs[-1]

    def plan(self, ctx: Context) -> Plan:
        plans = self._plans(ctx)
        lengths = np.array([plan.length for plan in plans])
        starts = starts_of(lengths)

        def select(positions: Ints) -> Rows:
            passes, indexes = divide(positions, int(starts[-1]))
            which, within = place(starts, indexes)
            return from_inputs(plans, which, passes * lengths[which] + within)

        return joint_plan(plans, int(starts[-1]), select)

    def _stream(self, ctx: Context, pass_index: int, state: Any) -> Iterator[Element]:
        first, inner = state or (0, None)
        for number in range(first, len(self.sources)):
            for element in self.sources[number].stream(
                self.context_of(ctx, number), pass_index, inner
            ):
                yield element._replace(
                    key=derive(number, element.key), state=(number, element.state)
                )
            inner = None
