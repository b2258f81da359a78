"""`join`: adding the fields of another chain's samples, by key."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .._util.arrays import Ints
from .._util.parts import id_parts
from .._util.randomness import derive
from ..core.dataset import Measure
from ..core.interleave import merge
from ..core.lazy import MISSING, Computed, Lazy, Listed, Numbers, Record
from ..core.plan import Context, Element, Origin, Plan, Rows
from ..errors import DataError, UsageError
from .fixed_input import length_of, read_at
from .key_index import HASHES, KeyIndex, hashes_of_keys
from .node import Node, Stage, node
from .sources import Items, Read
from .traits import Facts, Traits

_GROUP = 64  # samples looked up together if the batch size is unknown


@node
class Join(Stage):
    """Adds the fields of the chain `other` to each sample.

    `other` is not one of the node's inputs: it affects neither order nor length.
    """

    name = "join"
    on: str
    missing: str = "raise"
    other: Node = dataclasses.field(kw_only=True, repr=False, compare=False)
    index: KeyIndex = dataclasses.field(kw_only=True, repr=False, compare=False)

    @property
    def facts(self) -> Facts:
        each = [stage.facts for stage in self.other.nodes()]
        draws, effects = any(f.draws for f in each), any(f.side_effects for f in each)
        return Facts.per_item(draws=draws, side_effects=effects)

    @property
    def functions(self) -> list[Any]:
        return [fn for stage in self.other.nodes() for fn in stage.functions]

    def _details(self) -> dict[str, int]:
        sources = [stage for stage in self.other.nodes() if isinstance(stage, Items | Read)]
        keys = [key for stage in self.other.nodes() for key in stage.details.values()]
        return {"the data that it adds": derive(*(each.identity() for each in sources), *keys)}

    def _traits(self) -> Traits:
        ours, theirs = self.upstream.traits, self.other.traits
        if ours.batched:
            raise UsageError("join() works on samples; put it before batch()")
        if ours.lacks(self.on):
            raise UsageError(f"join() finds no field {self.on!r}; choose from {list(ours.fields)}")
        added = self._added(ours.fields if ours.closed and theirs.closed else {}, theirs.fields)
        if self.missing == "keep":  # a field that samples may lack is batched as a list
            added = {name: replace(spec, ragged=True) for name, spec in added.items()}
        closed, by_epoch = ours.closed and theirs.closed, ours.by_epoch or theirs.by_epoch
        return replace(ours, fields={**ours.fields, **added}, closed=closed, by_epoch=by_epoch)

    def _added(self, ours: Mapping[Any, Any], theirs: Any) -> dict[Any, Any]:
        """Choose the fields of `theirs` to add: all but the key and duplicates like `__key__`."""
        if not isinstance(theirs, Mapping):
            raise UsageError(f"join() needs dicts, not {type(theirs).__name__}; use map()")
        added = {n: v for n, v in theirs.items() if n != self.index.name}
        for name in [name for name in added if name in ours]:
            if not str(name).startswith("__"):
                raise UsageError(
                    f"both inputs of join() have a field {name!r}. Leave one out with the "
                    "reader's fields=, or rename it with map()."
                )
            del added[name]
        return added

    def scan(self, name: Any, ids: Ints, measure: Measure) -> NDArray[Any]:
        ours, theirs = self.upstream.traits, self.other.traits
        if ours.lacks(name) and theirs.lacks(name):
            with contextlib.suppress(UsageError):  # the reader's fields= may exclude it
                return self.upstream.scan(name, ids, measure)
            raise UsageError(f"there is no field {name!r}; choose from {list(self.traits.fields)}")
        if name == self.on or theirs.lacks(name) or (name in ours.fields and ours.closed):
            return self.upstream.scan(name, ids, measure)
        if not (ours.lacks(name) or name in theirs.fields):
            try:
                return self.upstream.scan(name, ids, measure)
            except UsageError:  # the fields of both chains are unknown
                pass
        if ((found := self.index.find(self.upstream.scan(self.on, ids, HASHES))) < 0).any():
            raise UsageError(f"some samples lack {name!r}. Pass missing='drop' to join().")
        return self.other.scan(name, found, measure)

    def plan(self, ctx: Context) -> Plan:
        plan, theirs = self.upstream.plan(self._for_upstream(ctx)), self._other_plan(ctx)

        def select(positions: Ints) -> Rows:
            rows, passes = plan.select(positions), positions // max(1, plan.length)
            ours = rows.items
            if isinstance(ours, Record) and self.on in ours.fields:
                found = self._find(keys := list(ours.fields[self.on]), rows.origins)
                if ours.fields[self.on].listed:  # reuse the text keys that were just read
                    read = Listed(Computed(Numbers(np.arange(len(keys))), keys.__getitem__))
                    ours = Record({**ours.fields, self.on: read}, len(ours))
                if isinstance(other := _take(theirs, found, passes), Record):
                    added = self._added(ours.fields, other.fields)
                    if self.missing == "keep":
                        added = {n: Listed(_with_gaps(v, found)) for n, v in added.items()}
                    return rows.with_items(Record({**ours.fields, **added}, len(ours)))
            return rows.with_items(
                _JoinedSamples(rows, passes, self, theirs, ctx.batch_size or _GROUP)
            )

        ranges, nbytes = max(plan.hints.ranges, theirs.hints.ranges), theirs.hints.nbytes
        hints = replace(plan.hints, ranges=ranges, nbytes=plan.hints.nbytes + nbytes)
        return replace(plan, select=select, hints=hints)

    def _stream(self, ctx: Context, pass_index: int, state: Any) -> Iterator[Element]:
        source = self.upstream.stream(self._for_upstream(ctx), pass_index, state)
        theirs = self._other_plan(ctx)
        while group := list(islice(source, _GROUP)):
            items, _, origins, _ = zip(*group, strict=True)
            joined = self.joined(items, origins, theirs, np.full(len(group), pass_index))
            yield from (each._replace(item=item) for each, item in zip(group, joined, strict=True))

    def _for_upstream(self, ctx: Context) -> Context:
        return replace(ctx, keep_bad=False)  # a sample that cannot be parsed has no key

    def _other_plan(self, ctx: Context) -> Plan:
        own = Context(ctx.seed, ctx.epoch, ctx.branch, ctx.placement, drawn=ctx.drawn)
        return self.other.plan(self.other.seeded(own.forked(self.name, self.key(ctx, 0))))

    def joined(self, items: Any, origins: Any, theirs: Plan, passes: Ints) -> Iterator[Any]:
        """Yield each of the already loaded `items` with the fields of its match added."""
        if not all(isinstance(item, Mapping) for item in items):
            raise UsageError("join() needs samples that are dicts; make them so with map()")
        found = self._find([item.get(self.on) for item in items], origins)
        others = _take(theirs, found, passes)
        others.prefetch()
        for item, other in zip(items, _with_gaps(others, found), strict=True):
            yield item if other is MISSING else {**item, **self._added(item, other)}

    def _find(self, keys: list[Any], origins: Any) -> Ints:
        found = self.index.find(hashes_of_keys(keys))
        if self.missing != "keep" and len(lost := np.flatnonzero(found < 0)):
            origin = next(islice(origins, lost.item(0), None))
            raise no_match(self.index, self.on, [keys[lost.item(0)]], origin, "a sample has")
        return found


def _take(theirs: Plan, found: Ints, passes: Ints) -> Lazy:
    return theirs.select((passes * theirs.length + found)[found >= 0]).items


def _with_gaps(values: Lazy, found: Ints) -> Lazy:
    """Return `values` with `MISSING` inserted for each sample that has no match."""
    gaps = Computed(Numbers(found[found < 0]), lambda _: MISSING)
    parts = {number: part for number, part in enumerate([values, gaps]) if len(part)}
    return merge(parts, (found < 0).astype(np.int64)) if parts else values


@dataclass(frozen=True)
class _JoinedSamples(Lazy):
    """Samples that are joined while they are iterated, since their keys are not known earlier."""

    rows: Rows
    passes: Ints
    stage: Join
    theirs: Plan
    size: int

    def __len__(self) -> int:
        return len(self.passes)

    def slice(self, start: int, stop: int) -> Lazy:
        return replace(self, rows=self.rows.slice(start, stop), passes=self.passes[start:stop])

    def __iter__(self) -> Iterator[Any]:
        items, origins = iter(self.rows.items), iter(self.rows.origins)
        for start in range(0, len(self), self.size):
            group, places = (list(islice(each, self.size)) for each in (items, origins))
            passes = self.passes[start : start + self.size]
            yield from self.stage.joined(group, places, self.theirs, passes)

    def prefetch(self) -> bool:
        return self.rows.items.prefetch()


def has_match(fixed: Node, on: str, index: KeyIndex) -> NDArray[np.bool_]:
    """Tell for each sample of a fixed chain whether the index has its key."""
    mask = np.empty(length_of(fixed), bool)
    for ids in id_parts(len(mask)):
        mask[ids[0] : ids[-1] + 1] = index.find(fixed.scan(on, ids, HASHES)) >= 0
    return mask


def check_matches(fixed: Node, on: str, index: KeyIndex, mask: NDArray[np.bool_]) -> None:
    if lost := len(mask) - np.count_nonzero(mask):
        ids = np.flatnonzero(~mask)[:3]
        origin, keys = fixed.plan(Context()).select(ids).origin(0), read_at(fixed, on, ids).tolist()
        raise no_match(index, on, keys, origin, f"{lost:,} of {len(mask):,} samples have")


def no_match(index: KeyIndex, on: str, keys: list[Any], origin: Origin, who: str) -> DataError:
    theirs = index.keys_at(np.arange(min(index.count, 3)))
    return DataError(
        f"{who} no match in join(): {on}={', '.join(f'{key!r:.80}' for key in keys)}, first in "
        f"{origin}. The other input has keys such as {theirs!r:.200}. Give both one form with "
        "map(fn, field=), or pass missing='drop' or missing='keep'."
    )
