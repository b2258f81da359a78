"""Batches of samples that are alike, planned from one column."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import field, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .._util.arrays import Ints, divide, groups, place, ranges, starts_of
from .._util.randomness import derive, permutation
from ..core.collate import Collate
from ..core.field import UNKNOWN
from ..core.pad import Pad
from ..core.plan import Context, Plan, Rows
from ..errors import UsageError
from .batch import batch_rows, batch_traits
from .choose import Chosen
from .collator import Collator
from .node import Node, node, seeder_of
from .placement import labels_of, length_of, read_at, read_headers, read_lengths, values_of
from .traits import Traits

_SHORTEST = 0.95  # of a bucket's longest sample, where there are enough samples
_FEWEST_BATCHES = 2  # in a bucket of similar lengths, so that its batches can differ


@node
class Bucket(Chosen):
    """The buckets are fixed. Each pass shuffles every bucket, cuts it, and shuffles the batches."""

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
                lambda n: permutation(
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
                slots[where] = pass_index * plan.length + self.members[chosen]
            return batch_rows(plan.select(slots), bounds, collator)

        return Plan(length, select, hints=plan.hints.grouped(usual))

    def _peers(self, index: int) -> Ints:
        """The samples of the bucket that holds sample `index`."""
        (bucket,), _ = place(self.starts, np.flatnonzero(self.members == index))
        return self.members[self.starts[bucket] : self.starts[bucket + 1]]


def equal_buckets(fixed: Node, by: Any, size: int) -> tuple[Ints, Ints, Ints]:
    """`members`, `starts` and `sizes` for one bucket for each value."""
    labels = labels_of(fixed, by)
    counts = np.bincount(labels)
    return np.argsort(labels, kind="stable"), starts_of(counts), np.full(len(counts), size)


def similar_buckets(
    fixed: Node, by: Any, max_tokens: float, size: int | None, collate: Collate | None
) -> tuple[Ints, Ints, Ints]:
    """The same for buckets of similar lengths. Only the last one has a short batch."""
    lengths = _lengths(fixed, by, collate)
    if isinstance(collate, Pad) and lengths.dtype.kind == "i":
        lengths = -(-lengths // collate.multiple) * collate.multiple
    members = np.argsort(falling := -lengths, kind="stable")
    falling, count = falling[members], len(members)
    if count and -falling[0] > max_tokens:
        raise UsageError(
            f"sample {members[0]} takes {-falling[0]} of max_tokens={max_tokens}, once padded. "
            "Raise max_tokens, or leave long samples out with where() or select()."
        )
    starts, sizes = [0], []
    while (start := starts[-1]) < count:
        longest = -falling[start].item()
        fits = int(min(max_tokens // longest if longest else count, size or count))
        bound = falling.dtype.type(-longest * _SHORTEST)
        similar = int(np.searchsorted(falling, bound, "right")) - start
        stop = start + fits * max(_FEWEST_BATCHES, similar // fits)
        starts.append(count if count - stop <= fits else stop)
        sizes.append(fits)
    return members, np.array(starts), np.array(sizes, np.int64)


def _lengths(fixed: Node, by: Any, collate: Collate | None) -> NDArray[Any]:
    """The numbers that `by` gives, or the lengths of the sequences in that field."""
    is_field = isinstance(by, str | int) and length_of(fixed) > 0
    spec = fixed.traits.fields.get(by, UNKNOWN) if is_field else UNKNOWN
    if spec.kind == "audio" and spec.dtype is not None:  # decoded, so `Audio` tells the lengths
        samples = read_headers(fixed, by)[:, 0]
        # A bad file is for decode(on_error=) to deal with, which needs good ones around it.
        good = samples[samples > 0]
        return np.where(samples > 0, samples, np.resize(good, len(samples)))
    if is_field and not _are_numbers(first := read_at(fixed, by, np.zeros(1, np.int64))):
        if isinstance(collate, Pad) and collate.axis and np.ndim(first[0]) > 1:
            raise UsageError(
                f"bucket() measures the first axis of {by!r}, but Pad pads the last. Give it a "
                "field of lengths, or one length for each sample."
            )
        return read_lengths(fixed, by)
    lengths = values_of(fixed, by)
    if not (_are_numbers(lengths) and (lengths >= 0).all()):
        raise UsageError(
            "with max_tokens, bucket() needs sequences, or one length of at least 0 for each "
            f"sample; not {lengths!r:.80}. Leave out those that are NaN with select()."
        )
    return lengths.astype(np.float64 if lengths.dtype.kind == "f" else np.int64, copy=False)


def _are_numbers(values: NDArray[Any]) -> bool:
    return values.ndim == 1 and values.dtype.kind in "iuf"
