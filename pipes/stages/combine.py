"""Several pipes as one."""

from __future__ import annotations

import functools
from bisect import bisect_left
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import field, replace
from fractions import Fraction
from itertools import count, zip_longest
from math import lcm
from typing import Any

import numpy as np

from .._util.arrays import Ints, divide, groups, place, starts_of
from .._util.randomness import derive, permutation, scramble
from ..core.field import UNKNOWN, FieldSpec, common_spec
from ..core.lazy import Computed, Lazy, Record
from ..core.plan import Context, Plan, Rows, Step, gather
from ..core.readahead import ReadHints
from ..errors import DataError, UsageError
from .limit import ENDLESS, cycle, not_empty
from .node import Node, Traits, node

_ROUND = 1024  # a mix meets its weights to within an item at the end of every round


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
        return Traits(
            indexed=all(traits.indexed for traits in each),
            endless=self._endless([traits.endless for traits in each]),
            batched=all(traits.batched for traits in each),
            by_rank=each[0].by_rank,
            by_worker=each[0].by_worker,
            repeats=any(traits.repeats for traits in each),
            shuffled=any(traits.shuffled for traits in each),
            on_device=any(traits.on_device for traits in each),
            fields=_common_fields(each),
        )

    def _endless(self, inputs: list[bool]) -> bool:
        return all(inputs)

    def context_of(self, ctx: Context, number: int) -> Context:
        return self.sources[number].seeded(ctx.forked(self.name, number))

    def _plans(self, ctx: Context) -> list[Plan]:
        return [source.plan(self.context_of(ctx, n)) for n, source in enumerate(self.sources)]


def _common_fields(each: list[Traits]) -> dict[str, FieldSpec]:
    names = dict.fromkeys(name for traits in each for name in traits.fields)
    return {
        name: common_spec([t.fields.get(name, UNKNOWN) for t in each if not t.lacks(name)])
        for name in names
    }


def _joint(plans: list[Plan], length: int, select: Callable[[Ints], Rows]) -> Plan:
    hints = ReadHints.joined([plan.hints for plan in plans])
    return Plan(length, select, rank=plans[0].rank, hints=hints)


def _from_inputs(plans: list[Plan], which: Ints, positions: Ints) -> Rows:
    def select(number: int, wanted: Ints) -> Rows:
        rows = plans[number].select(wanted)
        return replace(rows, keys=scramble(rows.keys, derive(number)))

    return gather(which, positions, select)


@node
class Concat(Combined):
    name = "concat"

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
            return _from_inputs(plans, which, passes * lengths[which] + within)

        return _joint(plans, int(starts[-1]), select)

    def _stream(self, ctx: Context, pass_index: int, state: Any) -> Iterator[Step]:
        first, inner = state or (0, None)
        for number in range(first, len(self.sources)):
            for step in self.sources[number].stream(
                self.context_of(ctx, number), pass_index, inner
            ):
                yield step._replace(key=derive(number, step.key), state=(number, step.state))
            inner = None


class _Schedule:
    """Which input each item of a mix comes from: exact counts a round, in a random order."""

    def __init__(self, weights: Sequence[float], key: int) -> None:
        exact = [Fraction(str(weight)) for weight in weights]
        scale = lcm(*(weight.denominator for weight in exact))
        self._weights, self._key = [int(weight * scale) for weight in exact], key

    def counts(self, total: int) -> list[int]:
        """How many of the first `total` items each input gives. No count ever falls."""
        counts, weight_left = [], sum(self._weights)
        for weight in self._weights:
            counts.append(weight and total * weight // weight_left)
            total, weight_left = total - counts[-1], weight_left - weight
        return counts

    def round(self, pass_index: int, start: int, stop: int) -> tuple[Ints, Ints]:
        """For the items from `start` to `stop`, the input and the index in it."""
        before = np.array(self.counts(start))
        which = np.repeat(np.arange(len(before)), self.counts(stop) - before)
        which = which[
            permutation(len(which), derive(self._key, pass_index, start))(np.arange(len(which)))
        ]
        indexes = np.empty_like(which)
        for number, where in groups(which):
            indexes[where] = before[number] + np.arange(len(where))
        return which, indexes


@node
class Mix(Combined):
    name = "mix"
    weights: tuple[float, ...] | None = None
    until: str = "first"
    seed: int | None = None

    def _traits(self) -> Traits:
        traits = super()._traits()
        if self.weights is None and not all(
            source.traits.indexed and not source.traits.endless for source in self.sources
        ):
            raise UsageError("an input of mix() has no length to weigh it by; pass weights=")
        return traits

    def _endless(self, inputs: list[bool]) -> bool:
        drawn = [endless for n, endless in enumerate(inputs) if not self.weights or self.weights[n]]
        return all(drawn) if self.until == "first" else any(drawn)

    def plan(self, ctx: Context) -> Plan:
        plans = self._plans(ctx)
        weights = self.weights or [plan.length for plan in plans]
        drawn = [(n, not_empty(plans[n], self).length) for n, w in enumerate(weights) if w]
        schedule = _Schedule(weights, self.key(ctx, self.seed))

        def over(total: int) -> bool:
            counts = schedule.counts(total + (self.until == "first"))
            if self.until == "first":
                return any(counts[number] > length for number, length in drawn)
            return all(counts[number] >= length for number, length in drawn)

        length = bisect_left(range(4 * ENDLESS), True, key=over) if drawn else 0
        # Each pass of the mix starts every input on a new pass of its own.
        used = zip(schedule.counts(length), plans, strict=True)
        strides = np.array([-(-n // max(plan.length, 1)) * plan.length for n, plan in used])
        round_of = functools.lru_cache(256)(schedule.round)

        def select(positions: Ints) -> Rows:
            passes, indexes = divide(positions, length)
            which, within = np.empty_like(indexes), indexes % _ROUND
            for first, where in groups(positions - within):
                pass_index, start = divmod(first, length)
                inputs, offsets = round_of(pass_index, start, min(start + _ROUND, length))
                which[where], indexes[where] = inputs[within[where]], offsets[within[where]]
            return _from_inputs(plans, which, passes * strides[which] + indexes)

        return _joint(plans, length, select)

    def _stream(self, ctx: Context, pass_index: int, state: Any) -> Iterator[Step]:
        assert self.weights is not None
        done, saved = state or (0, [None] * len(self.sources))
        states = list(saved)
        schedule = _Schedule(self.weights, derive(self.key(ctx, self.seed), self.share(ctx)[0]))
        streams = [
            cycle(source, self.context_of(ctx, n), pass_index, states[n], self)
            for n, source in enumerate(self.sources)
        ]
        unfinished = {n for n, w in enumerate(self.weights) if w and not (states[n] or [0])[0]}
        for start in count(done - done % _ROUND, _ROUND):
            for number in schedule.round(pass_index, start, start + _ROUND)[0][
                done - start :
            ].tolist():
                step = next(streams[number])
                if step.state[0]:  # the input has begun its second pass
                    unfinished.discard(number)
                    if self.until == "first" or not unfinished:
                        return
                states[number], done = step.state, done + 1
                key = derive(number, step.key)
                yield step._replace(key=key, state=(done, tuple(states)))


@node
class Zip(Combined):
    name = "zip"

    def context_of(self, ctx: Context, number: int) -> Context:
        # Inputs that are given one seed shuffle alike, in blocks of one size, and so stay aligned.
        seed, block = derive(ctx.seed, self.name, number), ctx.block or self.block_size()
        return self.sources[number].seeded(replace(ctx, seed=seed, block=block))

    def plan(self, ctx: Context) -> Plan:
        plans = self._plans(ctx)
        lengths = [
            p.length for p, s in zip(plans, self.sources, strict=True) if not s.traits.endless
        ]
        if len(set(lengths)) > 1:
            raise _uneven(f"have lengths {lengths}")
        length = min(plan.length for plan in plans)

        def select(positions: Ints) -> Rows:
            passes, indexes = divide(positions, length)
            parts = [plan.select(passes * plan.length + indexes) for plan in plans]
            records = [rows.items.fields for rows in parts if isinstance(rows.items, Record)]
            if len(records) == len(parts):
                return parts[0].with_items(Record(_side_by_side(records), len(positions)))
            columns = Record({str(n): rows.items for n, rows in enumerate(parts)}, len(positions))
            items: Lazy = Computed(columns, lambda row: _side_by_side(list(row.values())))
            return parts[0].with_items(items)

        return replace(_joint(plans, length, select), padding=min(p.padding for p in plans))

    def _stream(self, ctx: Context, pass_index: int, state: Any) -> Iterator[Step]:
        states = state or [None] * len(self.sources)
        streams = [
            source.stream(self.context_of(ctx, n), pass_index, states[n])
            for n, source in enumerate(self.sources)
        ]
        for steps in zip_longest(*streams):
            ended = [
                s is None for s, n in zip(steps, self.sources, strict=True) if not n.traits.endless
            ]
            if any(ended):
                if all(ended):
                    return
                raise _uneven("ended at different items")
            item = _side_by_side([step.item for step in steps])
            yield steps[0]._replace(item=item, state=tuple(step.state for step in steps))


def _uneven(how: str) -> DataError:
    return DataError(f"the inputs of zip() {how}. Make them equal with take(), or repeat() one.")


def _side_by_side(items: list[Any]) -> Any:
    """Dicts as one dict; anything else as a tuple."""
    if not all(isinstance(item, Mapping) for item in items):
        return tuple(items)
    merged: dict[Any, Any] = {}
    for item in items:
        for name, value in item.items():
            if name in merged and not str(name).startswith("__"):
                raise UsageError(
                    f"two inputs of zip() have a field {name!r}. Leave one out with the reader's "
                    "fields=, or rename it with map()."
                )
            merged.setdefault(name, value)
    return merged
