"""Batches of samples with equal values or similar lengths, planned from one column."""

from __future__ import annotations

import functools
from bisect import bisect_right
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .._util.arrays import Ints, groups, place, ranges, starts_of
from .._util.parts import Parts, count_each, narrowed, stable_order
from .._util.randomness import LARGEST_TABLE, derive, permutation
from ..core.collate import Collate
from ..core.field import UNKNOWN
from ..core.pad import Pad
from ..errors import UsageError
from .fixed_input import labels_of, length_of, parts_of, read_at, read_headers, read_lengths
from .node import Node
from .samplers import BatchSampler, Pass
from .shared_plans import Arrays, shared_plan

_SHORTEST = 0.95  # least fraction of a bucket's longest length, given enough samples
_FEWEST_BATCHES = 2  # per bucket of similar lengths, so that its batches vary between passes


@dataclass(frozen=True, eq=False)
class Bucket(BatchSampler):
    """Batches samples from fixed buckets. Each pass shuffles every bucket, and then the batches."""

    distinct = True
    members: Ints
    """The indexes of all samples, grouped by bucket."""
    starts: Ints
    """The start of each bucket in `members`, followed by the total length."""
    sizes: Ints
    """The size of each bucket's batches."""

    def _firsts(self) -> Ints:
        """Return the index of each bucket's first batch, followed by the number of batches."""
        return starts_of(-(-np.diff(self.starts) // self.sizes))

    def length(self, count: int) -> int:
        return int(self._firsts()[-1])

    def order(self, this: Pass) -> Callable[[Ints], tuple[Ints, Ints]]:
        counts, firsts = np.diff(self.starts), self._firsts()
        batches = _narrow_permutation(int(firsts[-1]), derive(this.key, this.number, -1))
        samples_of = functools.cache(
            lambda n: _narrow_permutation(int(counts[n]), derive(this.key, this.number, n))
        )

        def choose(places: Ints) -> tuple[Ints, Ints]:
            buckets, numbers = place(firsts, batches(places).astype(np.int64))
            first = numbers * self.sizes[buckets]
            sizes = np.minimum(self.sizes[buckets], counts[buckets] - first)
            slots = ranges(first, starts_of(sizes))
            for bucket, where in groups(np.repeat(buckets, sizes)):
                slots[where] = self.members[self.starts[bucket] + samples_of(bucket)(slots[where])]
            return slots, sizes

        return choose

    def peers(self, index: int) -> Ints:
        """Return the samples in the same bucket as sample `index`."""
        (bucket,), _ = place(self.starts, np.flatnonzero(self.members == index))
        return self.members[self.starts[bucket] : self.starts[bucket + 1]].astype(np.int64)


def equal_buckets(fixed: Node, by: Any, size: int) -> Bucket:
    """Make one bucket for each distinct value."""
    labels = labels_of(fixed, by)

    def make() -> Arrays:
        counts = count_each(held := labels.joined())
        members = stable_order(len(held), held.take)
        return [members], [starts_of(counts)], [np.full(len(counts), size)]

    return Bucket(*shared_plan(fixed, len(labels), ["equal buckets", labels, size], make))


def similar_buckets(
    fixed: Node, by: Any, max_tokens: float, size: int | None, collate: Collate | None
) -> Bucket:
    """Make buckets of samples with similar lengths. Only the last bucket has a short batch."""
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

    return Bucket(*shared_plan(fixed, count, ["similar buckets", lengths, max_tokens, size], make))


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
    """Return the numbers that `by` gives, or the lengths if it names a field of sequences."""
    is_field = isinstance(by, str | int) and length_of(fixed) > 0
    spec = fixed.traits.fields.get(by, UNKNOWN) if is_field else UNKNOWN
    if spec.kind == "audio" and spec.dtype is not None:  # decoded audio: use the headers
        samples = read_headers(fixed, by)[:, 0]
        # Give bad files the lengths of good ones: decode(on_error=) needs good samples in their
        # buckets.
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
    """Make a `permutation` with a small dtype, since all buckets' tables are in memory at once."""
    order = permutation(size, key)
    return order if size > LARGEST_TABLE else narrowed(order(np.arange(size))).take


def _are_numbers(values: NDArray[Any]) -> bool:
    return values.ndim == 1 and values.dtype.kind in "iuf"
