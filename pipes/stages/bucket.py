"""Batches of samples with equal values or similar lengths, planned from one column."""

from __future__ import annotations

import functools
from bisect import bisect_right
from collections.abc import Callable
from dataclasses import field, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .._util.arrays import Ints, divide, groups, place, ranges, starts_of
from .._util.parts import Parts, count_each, narrowed, stable_order
from .._util.randomness import LARGEST_TABLE, derive, permutation
from ..core.collate import Collate
from ..core.field import UNKNOWN
from ..core.pad import Pad
from ..core.plan import Context, Plan, Rows
from ..errors import UsageError
from .batch import batch_rows, batch_traits
from .choose import ChoosingStage
from .collator import Collator
from .node import Node, node, seeder_of
from .placement import labels_of, length_of, parts_of, read_at, read_headers, read_lengths
from .shared_plans import Arrays, shared_plan
from .traits import Traits

_SHORTEST = 0.95  # of a bucket's longest sample, where there are enough samples
_FEWEST_BATCHES = 2  # in a bucket of similar lengths, so that its batches can differ


@node
class Bucket(ChoosingStage):
    """Batches samples from fixed buckets. Each pass shuffles every bucket, and then the batches."""

    name = "bucket"
    collate: Collate | None
    seed: int | None
    members: Ints = field(compare=False)
    """The samples of one bucket after another."""
    starts: Ints = field(compare=False)
    """Where each bucket starts in `members`, followed by the count of all."""
    sizes: Ints = field(compare=False)
    """The size of each bucket's batches."""

    def _traits(self) -> Traits:
        return replace(batch_traits(self.upstream.traits), bucketed=True)

    def _details(self) -> dict[str, Any]:
        return {**Node._details(self), **super()._details()}

    def plan(self, ctx: Context) -> Plan:
        counts, key = np.diff(self.starts), self.key(ctx, self.seed)
        firsts = starts_of(-(-counts // self.sizes))
        length = int(firsts[-1])
        usual = max(1, len(self.members) // max(1, length))
        plan = self.upstream.plan(replace(ctx, batch_size=usual, peers=self._peers))
        collator = Collator(self.collate, self.upstream.traits, seeder_of(self, ctx))

        @functools.lru_cache(2)
        def orders(pass_index: int) -> Callable[[int], Callable[[Ints], Ints]]:
            """The order of each bucket's samples and, under -1, of all batches."""
            return functools.cache(
                lambda n: _narrow_permutation(
                    length if n < 0 else int(counts[n]), derive(key, pass_index, n)
                )
            )

        def select(positions: Ints) -> Rows:
            passes, batches = divide(positions, length)
            for pass_index, where in groups(passes):
                batches[where] = orders(pass_index)(-1)(batches[where])
            buckets, numbers = place(firsts, batches)
            first = numbers * self.sizes[buckets]
            sizes = np.minimum(self.sizes[buckets], counts[buckets] - first)
            bounds = starts_of(sizes)
            slots = ranges(first, bounds)
            for label, where in groups(np.repeat(passes * len(counts) + buckets, sizes)):
                pass_index, bucket = divmod(label, len(counts))
                chosen = self.starts[bucket] + orders(pass_index)(bucket)(slots[where])
                slots[where] = self.members[chosen] + np.int64(pass_index * plan.length)
            return batch_rows(plan.select(slots), bounds, collator)

        return Plan(length, select, hints=plan.hints.grouped(usual))

    def _peers(self, index: int) -> Ints:
        """The samples of the bucket that holds sample `index`."""
        (bucket,), _ = place(self.starts, np.flatnonzero(self.members == index))
        return self.members[self.starts[bucket] : self.starts[bucket + 1]].astype(np.int64)


def equal_buckets(fixed: Node, by: Any, size: int) -> list[Ints]:
    """Make `members`, `starts` and `sizes`, with one bucket for each distinct value."""
    labels = labels_of(fixed, by)

    def make() -> Arrays:
        counts = count_each(held := labels.joined())
        members = stable_order(len(held), held.take)
        return [members], [starts_of(counts)], [np.full(len(counts), size)]

    return shared_plan(fixed, len(labels), ["equal buckets", labels, size], make)


def similar_buckets(
    fixed: Node, by: Any, max_tokens: float, size: int | None, collate: Collate | None
) -> list[Ints]:
    """Like `equal_buckets`, for similar lengths. Only the last bucket has a short batch."""
    multiple = collate.multiple if isinstance(collate, Pad) else 1
    lengths = _lengths(fixed, by, collate).map(functools.partial(_padded, multiple))
    count = len(lengths)

    def make() -> Arrays:
        held = lengths.joined()
        wide = np.float64 if held.dtype.kind == "f" else np.int64
        members = stable_order(count, lambda ids: -held[ids].astype(wide))
        if count and (longest := held.item(members[0])) > max_tokens:
            raise UsageError(
                f"sample {members[0]} takes {longest} of max_tokens={max_tokens}, once padded. "
                "Raise max_tokens, or leave long samples out with where() or select()."
            )
        starts, sizes = [0], []
        while (start := starts[-1]) < count:
            longest = held.item(members[start])
            fits = int(min(max_tokens // longest if longest else count, size or count))
            bound = wide(-longest * _SHORTEST)
            similar = bisect_right(members, bound, key=lambda n: -held.item(n)) - start
            stop = start + fits * max(_FEWEST_BATCHES, similar // fits)
            starts.append(count if count - stop <= fits else stop)
            sizes.append(fits)
        return [members], [np.array(starts)], [np.array(sizes, np.int64)]

    return shared_plan(fixed, count, ["similar buckets", lengths, max_tokens, size], make)


def _padded(multiple: int, lengths: NDArray[Any]) -> NDArray[Any]:
    if not (_are_numbers(lengths) and (lengths >= 0).all()):
        raise UsageError(
            "with max_tokens, bucket() needs sequences, or one length of at least 0 for each "
            f"sample; not {lengths!r:.80}. Leave out those that are NaN with select()."
        )
    if lengths.dtype.kind == "f":
        return lengths
    return narrowed(-(-lengths.astype(np.int64) // multiple) * multiple)


def _lengths(fixed: Node, by: Any, collate: Collate | None) -> Parts:
    """The numbers that `by` gives, or the lengths of the sequences in that field."""
    is_field = isinstance(by, str | int) and length_of(fixed) > 0
    spec = fixed.traits.fields.get(by, UNKNOWN) if is_field else UNKNOWN
    if spec.kind == "audio" and spec.dtype is not None:  # decoded, so `Audio` tells the lengths
        samples = read_headers(fixed, by)[:, 0]
        # A bad file is for decode(on_error=) to deal with, which needs good ones around it.
        good = samples[samples > 0]
        return Parts.of(np.where(samples > 0, samples, np.resize(good, len(samples))))
    if is_field and not _are_numbers(first := read_at(fixed, by, np.zeros(1, np.int64))):
        if isinstance(collate, Pad) and collate.axis and np.ndim(first[0]) > 1:
            raise UsageError(
                f"bucket() measures the first axis of {by!r}, but Pad pads the last. Give it a "
                "field of lengths, or one length for each sample."
            )
        return read_lengths(fixed, by)
    return parts_of(fixed, by)


def _narrow_permutation(size: int, key: int) -> Callable[[Ints], Ints]:
    """Like `permutation`, with a small dtype, since the tables of all buckets are held at once."""
    order = permutation(size, key)
    return order if size > LARGEST_TABLE else narrowed(order(np.arange(size))).take


def _are_numbers(values: NDArray[Any]) -> bool:
    return values.ndim == 1 and values.dtype.kind in "iuf"
