"""Maps each position of a mix to an input, and to an item of that input."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from .._util.arrays import Ints, divide, groups, place, ranges, sort_order, starts_of
from .._util.randomness import derive, permutation

ROUND = 1024  # items per round; after each round, the counts match the weights to within one item


def item_counts(weights: list[int], total: int) -> Ints:
    """Divide `total` items among the inputs. No input's count falls when `total` rises."""
    counts, weight_left = [], sum(weights)
    for weight in weights:
        counts.append(weight and total * weight // weight_left)
        total, weight_left = total - counts[-1], weight_left - weight
    return np.array(counts)


class Schedule:
    """Decides which input gives each item of a mix: exact counts in each round, in random order.

    Each phase has its own weights, and starts a new round. Its last round is cut short and not
    recomputed, so that no item depends on where the phase ends. With `exact_end` it is recomputed.
    """

    def __init__(
        self, phases: dict[int, list[int]], length: int, key: int, exact_end: bool = False
    ) -> None:
        self._weights, self._key, self._exact_end = list(phases.values()), key, exact_end
        self._counts = functools.lru_cache(2)(lambda n, total: item_counts(self._weights[n], total))
        self.starts = np.array([*phases, length])
        # The number of items taken from each input before each phase, and after the last.
        self.given = [np.zeros(len(self._weights[0]), np.int64)]
        for phase, size in enumerate(np.diff(self.starts).tolist()):
            last = size - size % ROUND
            inputs, _ = self.round(0, int(self.starts[phase]) + last, phase)
            counts = self._counts(phase, last)
            self.given.append(self.given[-1] + counts + np.bincount(inputs, minlength=len(counts)))

    def round(self, pass_index: int, start: int, phase: int) -> tuple[Ints, Ints]:
        """Return the input, and the index in that input, of each item of the round at `start`."""
        first, stop = self.starts[phase : phase + 2].tolist()
        size = min(ROUND, stop - start)
        drawn = size if self._exact_end else ROUND
        before = self._counts(phase, start - first)
        counts = self._counts(phase, start - first + drawn) - before
        inputs = np.repeat(np.arange(len(counts)), counts)
        if size < drawn:  # a cut round has the same counts in every pass as in the first
            inputs = self._shuffled(inputs, 0, start)[:size]
            counts = np.bincount(inputs, minlength=len(counts))
        if size == drawn or pass_index:
            inputs = self._shuffled(inputs, pass_index, start)
        indexes = np.empty_like(inputs)
        indexes[sort_order(inputs)] = ranges(self.given[phase] + before, starts_of(counts))
        return inputs, indexes

    def _shuffled(self, inputs: Ints, pass_index: int, start: int) -> Ints:
        order = permutation(len(inputs), derive(self._key, pass_index, start))
        return inputs[order(np.arange(len(inputs)))]

    def inputs(self, pass_index: int, done: int) -> Iterator[int]:
        """Yield the input number of each item after the first `done`."""
        for phase in range(len(self._weights)):
            first, stop = self.starts[phase : phase + 2].tolist()
            for start in range(first + max(0, done - first) // ROUND * ROUND, stop, ROUND):
                yield from self.round(pass_index, start, phase)[0][max(0, done - start) :].tolist()


@dataclass(frozen=True)
class MixOrder:
    """Maps each position of an indexed mix to an item of an input. Checkpoints store it."""

    phases: list[tuple[int, list[int]]]
    length: int
    key: int
    exact_end: bool
    units: list[int]
    """For each input, a unit: one pass advances the input by a multiple of it."""
    bases: list[int]
    """The position in each input at which pass 0 starts."""

    @functools.cached_property
    def _schedule(self) -> Schedule:
        return Schedule(dict(self.phases), self.length, self.key, self.exact_end)

    @functools.cached_property
    def _round(self) -> Callable[[int, int, int], tuple[Ints, Ints]]:
        return functools.lru_cache(256)(self._schedule.round)

    @functools.cached_property
    def strides(self) -> Ints:
        """How far one pass advances each input."""
        strides: Ints = -(-self._schedule.given[-1] // np.array(self.units)) * self.units
        return strides

    def locate(self, positions: Ints) -> tuple[Ints, Ints]:
        """Return the input of each position, and the position within that input."""
        starts = self._schedule.starts
        passes, within = divide(positions, self.length)
        if len(self.phases) > 1:
            within = place(starts, within)[1]
        within &= ROUND - 1
        which, indexes = np.empty_like(within), np.empty_like(within)
        for first, where in groups(positions - within):
            pass_index, start = divmod(first, self.length)
            phase = int(starts.searchsorted(start, "right")) - 1
            inputs, offsets = self._round(pass_index, start, phase)
            slots = within[where]
            which[where], indexes[where] = inputs[slots], offsets[slots]
        if any(self.bases):
            indexes += np.take(self.bases, which)
        return which, passes * self.strides[which] + indexes

    def round_start(self, position: int) -> tuple[int, Ints]:
        """Return the start of the round that holds `position`, in the mix and in each input."""
        if not self.length:
            return 0, np.array(self.bases)
        (pass_index, index), schedule = divmod(position, self.length), self._schedule
        phase = int(schedule.starts.searchsorted(index, "right")) - 1
        rounds, within = divmod(index - int(schedule.starts[phase]), ROUND)
        given = schedule.given[phase] + item_counts(self.phases[phase][1], rounds * ROUND)
        return position - within, pass_index * self.strides + given + np.array(self.bases, np.int64)
