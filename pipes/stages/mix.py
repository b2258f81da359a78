"""Items drawn from several pipes by weight."""

from __future__ import annotations

import functools
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from fractions import Fraction
from itertools import count
from math import lcm
from typing import Any

import numpy as np

from .._util.arrays import Ints, divide, groups
from .._util.randomness import derive, permutation
from ..core.plan import Context, Element, Plan, Rows
from ..errors import UsageError
from .combine import Combined, from_inputs, joint_plan
from .limit import ENDLESS, cycle, not_empty
from .node import Traits, node

_ROUND = 1024  # a mix meets its weights to within an item at the end of every round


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
            return from_inputs(plans, which, passes * strides[which] + indexes)

        return joint_plan(plans, length, select)

    def _stream(self, ctx: Context, pass_index: int, state: Any) -> Iterator[Element]:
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
                element = next(streams[number])
                if element.state[0]:  # the input has begun its second pass
                    unfinished.discard(number)
                    if self.until == "first" or not unfinished:
                        return
                states[number], done = element.state, done + 1
                key = derive(number, element.key)
                yield element._replace(key=key, state=(done, tuple(states)))
