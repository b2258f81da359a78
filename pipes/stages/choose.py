"""Stages that choose samples: once for all passes, or at random in each."""

from __future__ import annotations

import functools
import math
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import field, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .._util.arrays import Ints, divide, groups
from .._util.digest import digest_whole
from .._util.parts import PART, Parts, count_each, id_parts, index_type, running_sums
from .._util.randomness import derive, permutation, uniform
from ..core.dataset import Measure
from ..core.plan import Context, Plan, Rows
from ..core.readahead import ReadHints
from ..errors import UsageError
from .node import Node, Stage, node
from .placement import as_array, labels_of, parts_of
from .reindex import drawn_rows
from .shared_plans import Arrays, shared_plan
from .traits import Facts, Traits


@node
class ChoosingStage(Stage):
    """The base of stages that are planned when the chain is built, as arrays over the items."""

    text: str
    """The stage as it was typed. Checkpoints hold it."""

    def call(self, shown: Any = None) -> str:
        return self.text

    def _details(self) -> dict[str, int]:
        arrays = (item for item in sorted(vars(self).items()) if type(item[1]) is np.ndarray)
        # Checkpoints hold the digest of a bucket's members as int64.
        digests = (digest_whole(a, np.int64 if name == "members" else None) for name, a in arrays)
        return {"the samples that it chooses": derive(*digests)}

    def _traits(self) -> Traits:
        return replace(self.upstream.traits, chosen=True)


@node
class Select(ChoosingStage):
    """The items at `indexes`, in every pass."""

    name = "select"
    facts = Facts(fixed=True)
    indexes: NDArray[Any] = field(compare=False)
    distinct: bool
    """Whether `indexes` is known to hold no item twice."""
    hints: ReadHints

    @staticmethod
    def of(fixed: Node, text: str, which: Any) -> Select:
        """Keep the items at some positions, or those for which a mask is true."""
        plan, which = fixed.plan(Context()), as_array(which)
        if is_mask := which.dtype == bool:
            if which.shape != (plan.length,):
                raise UsageError(
                    f"{text} needs a mask with one value for each of the {plan.length:,} items, "
                    f"not one of shape {which.shape}"
                )
        elif which.ndim != 1 or (len(which) and which.dtype.kind not in "iu"):
            raise UsageError(f"select() takes a list of positions or a mask, not {which!r:.80}")
        elif len(outside := which[(which < 0) | (which >= plan.length)]):
            raise UsageError(
                f"select() got position {outside[0]}; give positions from 0 to {plan.length - 1}"
            )
        indexes = _true_at(fixed, which) if is_mask else which.astype(index_type(plan.length))
        if is_mask or (indexes[1:] > indexes[:-1]).all():
            return Select(fixed, text, indexes, True, plan.hints.at(indexes, plan.length))
        return Select(fixed, text, indexes, False, plan.hints.scattered())

    def scan(self, name: Any, ids: Ints, measure: Measure) -> NDArray[Any]:
        return self.upstream.scan(name, self.indexes[ids].astype(np.int64), measure)

    def plan(self, ctx: Context) -> Plan:
        plan, key = self.upstream.plan(ctx), self.key(ctx, None)

        def select(positions: Ints) -> Rows:
            passes, indexes = divide(positions, len(self.indexes))
            if self.distinct:
                return plan.select(passes * plan.length + self.indexes.take(indexes))
            return drawn_rows(plan, positions, self.indexes.take(indexes), key)

        return Plan(len(self.indexes), select, hints=self.hints)


@node
class Sample(ChoosingStage):
    """Weighted random sampling, in which any position can be computed without the others.

    The weights are laid end to end on a line, which is cut into `n` equal slots. Each slot picks
    one random point, so adjacent slots pick adjacent samples. A weight above the mean is cut into
    pieces that are far apart, so that adjacent slots seldom pick the same sample.
    """

    name = "sample"
    n: int
    seed: int | None
    owners: NDArray[Any] = field(compare=False)
    """The sample that each piece belongs to."""
    ends: NDArray[np.float64] = field(compare=False)
    """Where each piece ends on the line, which goes from 0 to 1."""

    @staticmethod
    def of(fixed: Node, text: str, given: Any, n: int | None, seed: int | None) -> Sample:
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
        return Sample(fixed, text, n or len(weights), seed, *arrays)

    @staticmethod
    def balanced(fixed: Node, text: str, given: Any, n: int | None, seed: int | None) -> Sample:
        """Sample each value of a field, or of a list, equally often."""
        if not len(labels := labels_of(fixed, given)):
            raise UsageError(f"{text} has no sample to draw")

        def make() -> Arrays:
            shares = 1 / count_each(held := labels.joined())
            shares /= shares.max()
            return _pieces_of(len(held), lambda ids: shares[held[ids]])

        arrays = shared_plan(fixed, len(labels), ["balance", labels], make)
        return Sample(fixed, text, n or len(labels), seed, *arrays)

    def _traits(self) -> Traits:
        return replace(super()._traits(), shuffled=True, permuted=True)

    def plan(self, ctx: Context) -> Plan:
        plan, key = self.upstream.plan(ctx), self.key(ctx, self.seed)
        # With more slots than samples, the line is gone through several times.
        rounds = -(-self.n // plan.length)
        block = max(1, min(plan.hints.block, plan.hints.block * self.n // plan.length))
        block = block if ctx.in_blocks else 1
        whole = self.n // block
        order = functools.lru_cache(2)(lambda number: permutation(whole, derive(key, number)))

        def select(positions: Ints) -> Rows:
            passes, slots = divide(positions, self.n)
            blocks, within = divide(slots, block)
            for pass_index, where in groups(passes):
                where = where[blocks[where] < whole]
                slots[where] = order(pass_index)(blocks[where]) * block + within[where]
            points = (slots + uniform(positions, key)) * (rounds / self.n)
            points -= np.floor(points)
            rising = np.argsort(points)  # a search in this order is several times as quick
            indexes = np.empty_like(positions)
            indexes[rising] = self.owners[np.searchsorted(self.ends, points[rising], "right")]
            return drawn_rows(plan, positions, indexes, key)

        return Plan(self.n, select, hints=replace(plan.hints, block=block, block_starts=None))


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
        while turn < fewest:  # the same samples have all these turns
            turns = int(min(together, fewest - turn))
            yield from (np.tile(left[at : at + PART], turns) for at in range(0, kept, PART))
            turn += turns


def _true_at(fixed: Node, mask: NDArray[Any]) -> NDArray[Any]:
    """Like `np.flatnonzero`, in the smallest dtype, and computed once for each machine."""

    def parts() -> Iterator[NDArray[Any]]:
        for start in range(0, len(mask) or 1, PART):
            yield (start + np.flatnonzero(mask[start : start + PART])).astype(index_type(len(mask)))

    return shared_plan(fixed, len(mask), ["select", Parts.of(mask)], lambda: [parts()])[0]
