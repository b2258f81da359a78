"""The sampler of `sample` and `balance`."""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .._util.arrays import Ints, divide
from .._util.parts import PART, count_each, id_parts, index_type, running_sums
from .._util.randomness import derive, permutation, uniform
from ..errors import UsageError
from .fixed_input import labels_of, parts_of
from .node import Node
from .samplers import Pass, Sampler
from .shared_plans import Arrays, shared_plan


@dataclass(frozen=True, eq=False)
class Sample(Sampler):
    """Weighted random sampling, in which any position can be computed without the others.

    The weights are laid end to end on a line, which is cut into `n` equal slots. Each slot picks
    one random point, so adjacent slots pick adjacent samples. A weight above the mean is cut into
    pieces that are far apart, so that adjacent slots seldom pick the same sample.
    """

    shuffles = True
    n: int
    owners: NDArray[Any]
    """The sample that each piece belongs to."""
    ends: NDArray[np.float64]
    """Where each piece ends on the line, which goes from 0 to 1."""

    @staticmethod
    def of(fixed: Node, text: str, given: Any, n: int | None) -> Sample:
        """Sample by the weights in a field, or by a list of weights."""

        def refuse(weights: NDArray[Any]) -> UsageError:
            return UsageError(
                f"{text} needs one finite number for each sample, none negative and not all zero; "
                f"not {weights!r:.80}"
            )

        def checked(part: NDArray[Any]) -> NDArray[Any]:
            numbers = part.ndim == 1 and part.dtype.kind in "biuf"
            if not (numbers and np.isfinite(part).all() and part.min() >= 0):
                raise refuse(part)
            return part

        def make() -> Arrays:
            if not (held := weights.joined()).any():
                raise refuse(held)
            most = held.max()
            return _pieces_of(len(held), lambda ids: held[ids].astype(np.float64) / most)

        weights = parts_of(fixed, given).map(checked)
        arrays = shared_plan(fixed, len(weights), ["sample", weights], make)
        return Sample(n or len(weights), *arrays)

    @staticmethod
    def balanced(fixed: Node, text: str, given: Any, n: int | None) -> Sample:
        """Sample each value of a field, or of a list, equally often."""
        if not len(labels := labels_of(fixed, given)):
            raise UsageError(f"{text} has no sample to draw")

        def make() -> Arrays:
            shares = 1 / count_each(held := labels.joined())
            shares /= shares.max()
            return _pieces_of(len(held), lambda ids: shares[held[ids]])

        arrays = shared_plan(fixed, len(labels), ["balance", labels], make)
        return Sample(n or len(labels), *arrays)

    def length(self, count: int) -> int:
        return self.n

    def order(self, this: Pass) -> Callable[[Ints], Ints]:
        # With more slots than samples, the slots wrap around the line several times.
        rounds, whole = -(-self.n // this.count), self.n // this.block
        shuffled = permutation(whole, derive(this.key, this.number))

        def choose(places: Ints) -> Ints:
            slots, (blocks, within) = places.copy(), divide(places, this.block)
            where = np.flatnonzero(blocks < whole)
            slots[where] = shuffled(blocks[where]) * this.block + within[where]
            points = (slots + uniform(this.number * self.n + places, this.key)) * (rounds / self.n)
            points -= np.floor(points)
            rising = np.argsort(points)  # searching in sorted order is several times faster
            indexes = np.empty_like(places)
            indexes[rising] = self.owners[np.searchsorted(self.ends, points[rising], "right")]
            return indexes

        return choose


def _pieces_of(count: int, weigh: Callable[[Ints], NDArray[np.float64]]) -> Arrays:
    """Make `Sample.owners` and `Sample.ends` from a weight of at most 1 for each sample."""
    scale = count / _total(map(weigh, id_parts(count)))

    def pieces(ids: Ints) -> NDArray[np.float64]:
        return np.ceil(weigh(ids) * scale)

    def widths() -> Iterator[NDArray[np.float64]]:
        return (weigh(ids) / pieces(ids) for ids in _in_turns(count, pieces))

    yield _in_turns(count, pieces)
    total = _total(widths())
    yield (ends / total for ends in running_sums(widths()))


def _total(parts: Iterable[NDArray[np.float64]]) -> float:
    return float(deque(running_sums(parts), 1)[0][-1])


def _in_turns(count: int, pieces: Callable[[Ints], NDArray[Any]]) -> Iterator[NDArray[Any]]:
    """List the samples that have a first piece, then those that have a second, and so on."""
    left, turn = np.arange(count, dtype=index_type(count)), 0
    while True:
        kept, fewest = 0, math.inf
        for start in range(0, len(left), PART):
            counts = pieces(ids := left[start : start + PART])
            ids, fewest = ids[counts > turn], counts[counts > turn].min(initial=fewest)
            left[kept : kept + len(ids)] = ids
            kept += len(ids)
        if not kept:
            return
        left, together = left[:kept], max(1, PART // kept)
        while turn < fewest:  # no sample runs out of pieces before turn `fewest`
            turns = int(min(together, fewest - turn))
            yield from (np.tile(left[at : at + PART], turns) for at in range(0, kept, PART))
            turn += turns
