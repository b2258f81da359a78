"""The stages `batch`, `batch_by_length` and `unbatch`."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any

import numpy as np

from .._util.arrays import Ints, divide, ranges, starts_of
from .._util.digest import details_of
from .._util.randomness import scramble
from ..core.collate import Collate, uncollate
from ..core.lazy import Lazy
from ..core.pad import Pad, length_along, padded_length
from ..core.plan import Context, DerivedOrigins, Element, Origin, Plan, Rows
from ..core.sequences import SequenceCollate
from ..errors import DataError, UsageError
from .buffered import buffered
from .collator import Collator
from .functions import expand
from .node import Node, Stage, node, seeder_of
from .shuffle import shuffled
from .split import PaddingOrigin, SplitByRank, evaluated_split
from .traits import Facts, Traits

_LEAST_KEPT = 4  # a worker must keep at least this many samples for each one it drops


def batch_traits(traits: Traits) -> Traits:
    changed = traits.changed()
    fields = {n: replace(s, classes=traits.fields[n].classes) for n, s in changed.fields.items()}
    return replace(changed, fields=fields, batched=True)


def batch_rows(samples: Rows, bounds: Ints, collator: Collator) -> Rows:
    """Make a batch of the samples between each pair of adjacent `bounds`."""
    batches = Batches(samples, bounds.tolist(), collator.stacks)
    return samples.grouped(batches, samples.keys[bounds[:-1]], bounds, "batch")


@node
class Batch(Stage):
    name = "batch"
    facts = Facts(keeps_lanes=True)
    size: int
    drop_last: bool = False
    collate: Collate | None = None
    lists: tuple[str, ...] = ()

    def _traits(self) -> Traits:
        traits = self.upstream.traits
        if self.lists and not isinstance(self.collate, SequenceCollate | None):
            raise UsageError("your collate function makes the whole batch; remove it or lists=")
        if unknown := list(filter(traits.lacks, self.lists)):
            raise UsageError(f"lists names {unknown[0]!r}; choose from {sorted(traits.fields)}")
        return batch_traits(self.upstream.traits)

    def length_of(self, samples: int) -> int:
        return samples // self.size if self.drop_last else -(-samples // self.size)

    def inputs_used(self, count: int, ctx: Context) -> int:
        """Count the samples in the first `count` batches of a pass."""
        last, start = self._last_batch(ctx) or (-1, 0)
        return start if count == last else count * self.size

    def _details(self) -> dict[str, int]:
        return details_of(self.functions, chooses=False)

    def _evaluated_split(self, ctx: Context) -> SplitByRank | None:
        return None if self.drop_last else evaluated_split(self.upstream, ctx)

    def _last_batch(self, ctx: Context) -> tuple[int, int] | None:
        """Find the last batch's index and first sample, if short batches replace rank padding.

        All ranks use the same bounds, so that a step means the same number of samples on each.
        """
        if not (split := self._evaluated_split(ctx)):
            return None
        fewest, extra = divmod(split.upstream.plan(ctx).length, split.place(ctx)[1])
        if extra and (self.size == 1 or not fewest):
            raise self._needs_repeats()
        last = fewest // self.size
        return (last, min(last * self.size, fewest - 1)) if extra else None

    def _collator(self, ctx: Context) -> Collator:
        return Collator(self.collate, self.upstream.traits, seeder_of(self, ctx), self.lists)

    def _needs_repeats(self) -> UsageError:
        return UsageError(
            f"with {self.call()}, the ranks cannot have equal steps unless some repeat a sample, "
            'which an evaluation would count twice. Give split_by_rank() mask="valid" to mark the '
            'repeats, remainder="keep" if ranks may differ in steps, or remainder="pad".'
        )

    def plan(self, ctx: Context) -> Plan:
        size = self.size
        plan = self.upstream.plan(replace(ctx, batch_size=size, in_blocks=False, window=0))
        length, cut = self.length_of(plan.length), self._last_batch(ctx)
        collator = self._collator(ctx)

        def select(positions: Ints) -> Rows:
            passes, indexes = divide(positions, length)
            starts = indexes * size
            stops = np.minimum(starts + size, plan.length)
            if cut:
                last, start = cut
                starts = np.minimum(starts, start)
                stops = np.where(indexes == last, plan.length - plan.padding, stops.clip(max=start))
            bounds = starts_of(stops - starts)
            rows = plan.select(ranges(passes * plan.length + starts, bounds))
            return batch_rows(rows, bounds, collator)

        return replace(
            plan, length=length, select=select, padding=0, hints=plan.hints.grouped(size)
        )

    def _stream(self, ctx: Context, pass_index: int, state: Any) -> Iterator[Element]:
        source = self.upstream.stream(replace(ctx, window=0), pass_index, state)
        groups: Iterator[list[Element]] = iter(lambda: list(islice(source, self.size)), [])
        if self.drop_last:
            groups = self._full(groups, ctx, is_whole=state is None)
        elif self._evaluated_split(ctx):
            groups = self._without_repeat(groups)
        yield from map(self._collator(ctx).join, groups)

    def _full(
        self, groups: Iterator[list[Element]], ctx: Context, is_whole: bool
    ) -> Iterator[list[Element]]:
        """Yield the full groups. Raise if the workers together would drop too much of a pass."""
        workers = self.share(ctx)[1]
        for number, group in enumerate(groups):
            if len(group) == self.size:
                yield group
                continue
            kept, dropped = number * self.size, len(group)
            if is_whole and dropped * workers >= self.size and kept < _LEAST_KEPT * dropped:
                raise UsageError(
                    f"each of {workers} workers batches its own share of a stream, and "
                    f"{self.call()} would drop {dropped} of one's {kept + dropped} samples. Use "
                    "fewer workers, leave out drop_last, or put repeat() before batch() and "
                    "limit_epoch() after it."
                )

    def _without_repeat(self, groups: Iterator[list[Element]]) -> Iterator[list[Element]]:
        """Yield the same number of groups, without the padding sample at the end of the last."""
        held = next(groups, [])
        for group in groups:
            if len(group) == 1 and isinstance(group[0].origin, PaddingOrigin):
                group.insert(0, held.pop())
            if not held:
                raise self._needs_repeats()
            yield held
            held = group
        if held and isinstance(held[-1].origin, PaddingOrigin):
            state = held.pop().state
            if not held:
                raise self._needs_repeats()
            held[-1] = held[-1]._replace(state=state)
        if held:
            yield held


def batcher(chain: Node) -> Batch | None:
    """Find the `batch` stage that made the items, if it still determines their sizes."""
    if isinstance(chain, Batch):
        return chain
    if not (isinstance(chain, Stage) and chain.traits.batched):
        return None
    found = batcher(chain.upstream)
    return found if found and (chain.facts.one_to_one or found.drop_last) else None


@dataclass(frozen=True)
class Grouped(Lazy):
    """Lazy items, each made of the samples between two adjacent `bounds`."""

    samples: Rows
    bounds: list[int]

    def __len__(self) -> int:
        return len(self.bounds) - 1

    def slice(self, start: int, stop: int) -> Lazy:
        return replace(self, bounds=self.bounds[start : stop + 1])

    def prefetch(self) -> bool:
        return self.samples.items.slice(self.bounds[0], self.bounds[-1]).prefetch()


@dataclass(frozen=True)
class Batches(Grouped):
    stack_all: Callable[[Rows, list[int]], Iterator[Any]]

    def __iter__(self) -> Iterator[Any]:
        return self.stack_all(self.samples, self.bounds)


@node
class BatchByLength(Stage):
    name = "batch_by_length"
    max_tokens: int
    length: str | Callable[[Any], int] = len
    max_size: int | None = None
    buffer_size: int = 1024
    collate: Collate | None = None
    seed: int | None = None

    def _traits(self) -> Traits:
        return batch_traits(self.upstream.traits)

    def _stream(self, ctx: Context, pass_index: int, state: Any) -> Iterator[Element]:
        key = self.key(ctx, self.seed)
        collator = Collator(self.collate, self.upstream.traits, seeder_of(self, ctx))
        for group in buffered(
            lambda start: self.upstream.stream(replace(ctx, window=0), pass_index, start),
            self.buffer_size,
            lambda elements: shuffled([g[0]._replace(item=g) for g in self._groups(elements)], key),
            state,
        ):
            yield collator.join(group.item)._replace(state=group.state)

    def _groups(self, elements: list[Element]) -> Iterator[list[Element]]:
        group: list[Element] = []
        longest = 0
        for _, index, padded in sorted(
            self._measure(element, i) for i, element in enumerate(elements)
        ):
            longest = max(longest, padded)
            if len(group) == self.max_size or (len(group) + 1) * longest > self.max_tokens:
                yield group
                group, longest = [], padded
            group.append(elements[index])
        yield group

    def _measure(self, element: Element, index: int) -> tuple[int, int, int]:
        """Return an item's length and index, which sort it, and its length after padding."""
        if self.length is len and isinstance(element.item, Mapping):
            raise DataError('batch_by_length() needs to know what to measure: pass length="FIELD"')
        if callable(self.length) and self.length is not len:
            length = self.length(element.item)
        else:
            value = element.item if self.length is len else element.item[self.length]
            length = length_along(self.collate, value)
        padded = length
        if isinstance(self.collate, Pad):
            padded = padded_length(self.collate, element.item, self.length, length)
        if padded > self.max_tokens:
            shown = f"{length}" if padded == length else f"{length}, which Pad makes {padded}"
            raise DataError(
                f"{element.origin} has length {shown}, more than max_tokens={self.max_tokens}. "
                "Cut or filter long samples first, or raise max_tokens."
            )
        return length, index, padded


@node
class Unbatch(Stage):
    """Splits batches into samples. It stays indexed if the size of every batch is known."""

    name = "unbatch"

    def _traits(self) -> Traits:
        traits = self.upstream.traits
        indexed = traits.indexed and batcher(self.upstream) is not None
        return replace(traits, indexed=indexed, batched=False, closed=False)

    def plan(self, ctx: Context) -> Plan:
        plan, maker = self.upstream.plan(replace(ctx, full_batches=True)), batcher(self.upstream)
        assert maker is not None
        size = maker.size
        length = plan.length * size if maker.drop_last else maker.upstream.plan(ctx).length

        def select(positions: Ints) -> Rows:
            passes, indexes = divide(positions, length)
            numbers, within = divide(indexes, size)
            wanted, which = np.unique(passes * plan.length + numbers, return_inverse=True)
            batches = plan.select(wanted)
            sizes = np.minimum(size, length - wanted % plan.length * size)
            return Rows.of(
                _UnbatchedSamples(batches, sizes, which, within, {}),
                scramble(batches.keys[which] + scramble(within, 0), 0),
                DerivedOrigins(lambda n: [_member(batches.origin(which.item(n)), within.item(n))]),
                np.arange(len(which)),
            )

        hints = plan.hints.prefetching(plan.hints.prefetch * size)
        return replace(plan, length=length, select=select, padding=0, hints=hints)

    def _stream(self, ctx: Context, pass_index: int, state: Any) -> Iterator[Element]:
        return expand(self, uncollate, ctx, pass_index, state)


def _member(batch: Origin, index: int) -> Origin:
    """Return the origin of sample `index` of a batch."""
    if not isinstance(batch.describe, DerivedOrigins):
        return batch
    inputs = batch.describe.inputs(batch.number)
    return inputs[index] if len(inputs) > 1 else _member(inputs[0], index)


@dataclass(frozen=True)
class _UnbatchedSamples(Lazy):
    batches: Rows
    sizes: Ints
    which: Ints
    within: Ints
    opened: dict[int, dict[int, Any]]
    """The samples of the latest batch that were not yet yielded. All slices share this."""

    def __len__(self) -> int:
        return len(self.which)

    def slice(self, start: int, stop: int) -> Lazy:
        return replace(self, which=self.which[start:stop], within=self.within[start:stop])

    def __iter__(self) -> Iterator[Any]:
        for number, index in zip(self.which.tolist(), self.within.tolist(), strict=True):
            if index not in self.opened.get(number, ()):
                self.opened.clear()
                self.opened[number] = dict(enumerate(self._open(number)))
            yield self.opened[number].pop(index)

    def prefetch(self) -> bool:
        return self.batches.items.prefetch()

    def _open(self, number: int) -> list[Any]:
        (batch,) = self.batches.items.slice(number, number + 1)
        if len(samples := uncollate(batch)) != self.sizes[number]:
            origin: Origin = self.batches.origin(number)
            raise DataError(
                f"{origin} was made with {self.sizes[number]} samples but reached unbatch() with "
                f"{len(samples)}. To change the number of samples, use flat_map()."
            )
        return samples
