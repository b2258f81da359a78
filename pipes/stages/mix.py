"""The stage `mix`, which samples items from several pipes by weight."""

from __future__ import annotations

import functools
import math
from bisect import bisect_left
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from fractions import Fraction
from itertools import pairwise
from numbers import Real
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .._util.arrays import Ints
from .._util.randomness import derive
from .._util.validate import check_int
from ..core.field import UNKNOWN
from ..core.lazy import Computed, Numbers, Record, Wrapper
from ..core.plan import Context, DerivedOrigins, Element, Origin, Plan, Rows
from ..core.shuffling import shuffle_early
from ..errors import UsageError
from .combine import Combined, from_inputs, joint_plan
from .cycles import Cursor, continuing, forked, quota_of, successive
from .limit import ENDLESS, not_empty
from .mix_order import ROUND, MixOrder, Schedule, item_counts
from .node import node
from .traits import Traits

Weights = tuple[float, ...]


def ordered_weights(weights: Any, names: Sequence[str]) -> Any:
    """Convert weights by name, or a schedule of them, to lists in the order of `names`."""
    is_schedule = isinstance(weights, Mapping) and not any(isinstance(k, str) for k in weights)
    phases = weights if is_schedule else {0: weights}
    by_name = all(isinstance(each, Mapping) for each in phases.values())
    if not by_name or {name for each in phases.values() for name in each} != set(names):
        raise UsageError(
            f"weights must be a dict with a number for each of {list(names)}, or a schedule of "
            f"such dicts; not {weights!r}"
        )
    lists = {start: [each.get(name, 0) for name in names] for start, each in phases.items()}
    return lists if is_schedule else lists[0]


def check_weights(weights: Any, inputs: int, length: int | None) -> Weights | dict[int, Weights]:
    """Check weights. Return a tuple, or for a schedule a sorted dict of tuples."""
    if not isinstance(weights, Mapping):
        return _plain_weights("weights", weights, inputs)
    schedule = {
        check_int("each count of a schedule", start, 0): _plain_weights(
            f"the weights from item {start} on", each, inputs
        )
        for start, each in weights.items()
    }
    if 0 not in schedule:
        raise UsageError("a schedule must give the first weights too, as in {0: [3, 1], 500: ...}")
    if length is None or length <= max(schedule):
        raise UsageError(
            f"the schedule's last weights start at item {max(schedule):,}, so pass a length= "
            "above that: the items of the whole run"
        )
    return dict(sorted(schedule.items()))


def _plain_weights(name: str, weights: Any, inputs: int) -> Weights:
    given = list(weights) if hasattr(weights, "__len__") else []
    valid = all(isinstance(w, Real) and 0 <= float(w) < math.inf for w in given)
    if not valid or len(given) != inputs or not any(given):
        raise UsageError(
            f"{name} must be {inputs} numbers, one for each pipe, none negative and not all zero; "
            f"not {weights!r}"
        )
    return tuple(map(float, given))


def _whole(weights: Sequence[float]) -> list[int]:
    """Scale the weights to the smallest integers with the same ratios."""
    exact = [Fraction(str(weight)) for weight in weights]
    scale = math.lcm(*(weight.denominator for weight in exact))
    scaled = [int(weight * scale) for weight in exact]
    common = math.gcd(*scaled) or 1
    return [weight // common for weight in scaled]


@node
class Mix(Combined):
    name = "mix"
    weights: Weights | dict[int, Weights] | None = None
    until: str = "first"
    seed: int | None = None
    length: int | None = None
    names: tuple[str, ...] | None = None
    source_field: str | None = field(default=None, compare=False)

    @property
    def labels(self) -> Sequence[int | str]:
        return self.names or super().labels

    def _traits(self) -> Traits:
        traits = super()._traits()
        if (name := self.source_field) is not None:
            if any(each.traits.closed and name in each.traits.fields for each in self.sources):
                raise UsageError(f"the data has a field {name!r}; choose another source_field")
            traits = traits.with_field(name, UNKNOWN)
        if self.weights is None and not all(
            source.traits.indexed and not source.traits.endless for source in self.sources
        ):
            raise UsageError("an input of mix() has no length to weigh it by; pass weights=")
        if self.length is None:
            return traits
        if self.until != "first":
            raise UsageError("length= and until= both say where mix() ends; pass only one")
        return replace(traits, scheduled=True)

    def _endless(self, inputs: list[bool]) -> bool:
        if self.length is not None:
            return False
        drawn = [endless for n, endless in enumerate(inputs) if not self.weights or self.weights[n]]
        return all(drawn) if self.until == "first" else any(drawn)

    @property
    def _restarts_inputs(self) -> bool:
        """Whether each pass restarts every input. Otherwise they continue where they stopped."""
        return self.until == "all"

    def _phases(self, plans: Sequence[Plan] = ()) -> dict[int, list[int]]:
        weights = self.weights or tuple(plan.length for plan in plans)
        phases = weights if isinstance(weights, dict) else {0: weights}
        return {start: _whole(each) for start, each in phases.items()}

    def _length_until(self, weights: list[int], lengths: Ints) -> int:
        """Find the length at which the first input runs out, or with `until="all"` the last."""
        drawn = np.flatnonzero([weight > 0 for weight in weights])

        def over(total: int) -> bool:
            if self.until == "first":
                return bool((item_counts(weights, total + 1) > lengths)[drawn].any())
            return bool((item_counts(weights, total) >= lengths)[drawn].all())

        return bisect_left(range(4 * ENDLESS), True, key=over) if len(drawn) else 0

    def input_plans(self, ctx: Context) -> list[Plan]:
        plans = self._plans(ctx)
        # With a length, a wide window after the mix would blur the schedule.
        return [shuffle_early(plan, ctx) for plan in plans] if self.length else plans

    def draws(self, plans: Sequence[Plan], ctx: Context) -> MixOrder:
        phases = self._phases(plans)
        for number, plan in enumerate(plans):
            if any(w[number] or (self.length and not any(w)) for w in phases.values()):
                not_empty(plan, self)
        lengths = np.array([plan.length for plan in plans])
        return self._draws(
            phases, self.length or self._length_until(phases[0], lengths), plans, ctx
        )

    def _draws(
        self, phases: dict[int, list[int]], length: int, plans: Sequence[Plan], ctx: Context
    ) -> MixOrder:
        units = [max(1, plan.length) if self._restarts_inputs else 1 for plan in plans]
        key, zeros = self.key(ctx, self.seed), [0] * len(plans)
        return MixOrder(list(phases.items()), length, key, not self.length, units, zeros)

    def plan(self, ctx: Context) -> Plan:
        plans = self.input_plans(ctx)
        draws = self.draws(plans, ctx)

        def select(positions: Ints) -> Rows:
            which, indexes = draws.locate(positions)
            return self._named(from_inputs(plans, which, indexes), which)

        return joint_plan(plans, draws.length, select)

    def _named(self, rows: Rows, which: Ints) -> Rows:
        """Add the name of each row's input to its origin, and to `source_field`."""
        if not (names := self.names):
            return rows

        def origin(row: int) -> Origin:
            return Origin(DerivedOrigins(lambda n: [rows.origin(n)], source=names[which[row]]), row)

        items, name = rows.items, self.source_field
        if name is not None and isinstance(items, Record):
            sources = Computed(Numbers(which), names.__getitem__)
            items = Record({**items.fields, name: sources}, len(items))
        elif name is not None:
            items = _WithSource(items, name, np.array(names, object)[which])
        return Rows(items, rows.keys, Computed(Numbers(np.arange(len(which))), origin))

    def common_start(self, other: Mix, ctx: Context) -> int:
        """Count the leading items shared with `other`, a mix of the same inputs and seed."""
        plans = self._plans(ctx)
        ours, theirs = self._phases(plans), other._phases(plans)
        changes = [start for start in {*ours, *theirs} if ours.get(start) != theirs.get(start)]
        ends = [m.length or m.plan(ctx).length // ROUND * ROUND for m in (self, other)]
        return min(changes + ends)

    def _stream(self, ctx: Context, pass_index: int, state: Any) -> Iterator[Element]:
        if self._restarts_streams:
            return self._run(ctx, pass_index, state, None)
        return continuing(self, ctx, pass_index, state, functools.partial(self._run, ctx))

    @property
    def _restarts_streams(self) -> bool:
        return self._restarts_inputs

    def _run(
        self, ctx: Context, pass_index: int, state: Any, on_end: Callable[[Any], None] | None
    ) -> Iterator[Element]:
        """Yield one pass. With `on_end` the inputs continue from the last pass; else they restart.

        The state may end with a list: for each input, the repetition at which it counts as
        finished.
        """
        done, saved, *later = state or (0, [None] * len(self.sources))
        ends, (worker, _) = later[0] if later else [1] * len(saved), self.share(ctx)
        phases = {quota_of(self, ctx, start): w for start, w in self._phases().items()}
        quota = quota_of(self, ctx, self.length) if self.length else ENDLESS
        schedule = Schedule(phases, quota, derive(self.key(ctx, self.seed), worker))
        contexts = [self.context_of(ctx, number) for number in range(len(saved))]
        cursors = [
            Cursor.at(
                self, n, ctx, successive(own) if on_end else forked(own, pass_index), saved[n]
            )
            for n, own in enumerate(contexts)
        ]
        states = list(saved)
        unfinished = {n for n, w in enumerate(phases[0]) if w and not (states[n] or [0])[0]}

        def end() -> None:
            if on_end:
                # An input in the middle of a pass counts as finished only after that pass and one
                # more full pass.
                on_end(
                    (0, states, [1 if s is None else s[0] + 1 + (s[1] is not None) for s in states])
                )
                for cursor, source in zip(cursors, self.sources, strict=True):
                    cursor.leave(source, ctx)

        for number in schedule.inputs(pass_index, done):
            element = next(cursors[number])
            if not self.length and element.state[0] >= ends[number]:
                unfinished.discard(number)
                if self.until == "first" or not unfinished:
                    states[number] = (element.state[0], None)
                    break
            states[number], done = element.state, done + 1
            if done == quota:  # a caller that knows the length may not call next() again
                end()
            state = (done, tuple(states), *later)
            item = element.item
            if self.names and self.source_field is not None:
                item = _with_source(item, self.source_field, self.names[number])
            yield Element(item, derive(number, element.key), element.origin, state)
        end()


def _with_source(item: Any, name: str, source: Any) -> Any:
    if not isinstance(item, dict):
        raise UsageError(
            f"source_field={name!r} adds a field, so items must be dicts, not "
            f"{type(item).__name__}. Map them to dicts before mix()."
        )
    if name in item:
        raise UsageError(f"the data has a field {name!r}; choose another source_field")
    return type(item)(item, **{name: source})


@dataclass(frozen=True)
class _WithSource(Wrapper):
    """The dicts of `source`, with the name of each one's input added as the field `name`."""

    name: str
    sources: NDArray[Any]

    def slice(self, start: int, stop: int) -> _WithSource:
        return _WithSource(self.source.slice(start, stop), self.name, self.sources[start:stop])

    def __iter__(self) -> Iterator[Any]:
        pairs = zip(self.source, self.sources, strict=True)
        return (_with_source(item, self.name, source) for item, source in pairs)

    @property
    def by_field(self) -> bool:
        return self.source.by_field

    def stacks(self, bounds: Sequence[int], fields: int = 1) -> Iterator[Any]:
        for batch, span in zip(self.source.stacks(bounds, fields), pairwise(bounds), strict=True):
            yield _with_source(batch, self.name, self.sources[slice(*span)].tolist())
