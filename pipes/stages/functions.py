"""Stages that run user code."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from dataclasses import field as argument
from functools import partial
from itertools import count, islice, repeat
from time import perf_counter
from typing import Any

from numpy.typing import NDArray

from .._util.arrays import Ints
from .._util.randomness import derive, derive_each, generator
from .._util.seeding import ALL, Seeder
from ..codecs import Decoder
from ..core.dataset import Measure
from ..core.field import FieldSpec
from ..core.lazy import MISSING, Record
from ..core.plan import Applied, Context, Element, Origin, Plan, Rows, as_element
from ..errors import DataError, UsageError
from .node import Node, PassThrough, Stage, node, seeder_of
from .split import share_key
from .traits import Facts, Traits

_GROUP = 32
_QUICK = 1e-4  # seconds an item; a slower one may be too large to hold several
_MOST_DROPPED = 1_000_000  # from an endless input, before the first item is kept


@dataclass(frozen=True)
class _Call:
    """A stage's function of a value and its key, seeded, with errors that name the item."""

    fn: Callable[[Any, int], Any]
    seeder: Seeder
    stage: Callable[[], str]

    def __call__(self, value: Any, key: int, origin: Origin) -> Any:
        try:
            if self.seeder.active:
                return self.seeder.call(key, self.fn, value, key)
            return self.fn(value, key)
        except Exception as error:
            error.add_note(f"in {self.stage()}, on {origin}")
            raise

    def on_rows(self, rows: Rows, most: int) -> Iterator[Any]:
        """Yield the results. Quick items go in groups of up to `most`, which is a power of two."""
        values, keys, done, size = iter(rows.items), rows.keys.tolist(), 0, 1
        while group := keys[done : done + size]:
            start, inputs = perf_counter(), list(islice(values, len(group)))
            results: list[Any] = []
            try:
                self.seeder.call_each(self.fn, inputs, group, results)
            except Exception as error:
                error.add_note(f"in {self.stage()}, on {rows.origin(done + len(results))}")
                raise
            done += size
            is_quick = perf_counter() - start < _QUICK * size
            size = min(most, done & -done) if is_quick else 1  # so that none spans two batches
            del inputs
            yield from results


@dataclass(frozen=True)
class _MappedItems(Applied):
    fn: _Call
    group: int = 1

    def __iter__(self) -> Iterator[Any]:
        fn = self.fn
        if self.group > 1 and not self.threads:
            return fn.on_rows(self.rows, self.group)
        return fn.seeder.map(lambda call: fn(*call), self._calls(), self.threads)


@node
class Map(Stage):
    name = "map"
    fn: Callable[..., Any]
    field: str | None = None
    threads: int = argument(default=0, compare=False)
    kept_fields: tuple[str, ...] = argument(default=(), compare=False, kw_only=True)
    seed_globals: bool = argument(default=False, compare=False, kw_only=True)

    @property
    def facts(self) -> Facts:
        draws = self.seed_globals or (isinstance(self.fn, Decoder) and self.fn.is_random)
        return Facts.per_item(draws=draws)

    def _traits(self) -> Traits:
        traits = self.upstream.traits
        if self.field is None:
            kept = {name: traits.fields[name] for name in self.kept_fields if name in traits.fields}
            return replace(changed := traits.changed(), fields={**changed.fields, **kept})
        if traits.lacks(self.field):
            raise self._no_field(sorted(traits.fields))
        if self.field not in traits.fields:
            return traits
        return traits.with_field(self.field, FieldSpec(kind=traits.fields[self.field].kind))

    def scan(self, name: Any, ids: Ints, measure: Measure) -> NDArray[Any]:
        if self.field in (None, name):
            return super().scan(name, ids, measure)
        return self.upstream.scan(name, ids, measure)

    def _seeder(self, ctx: Context) -> Seeder:
        return seeder_of(self, replace(ctx, drawn=ALL) if self.seed_globals else ctx)

    def plan(self, ctx: Context) -> Plan:
        plan, on_item = self.upstream.plan(ctx), self._on_item(ctx)
        on_value = replace(on_item, fn=partial(self._on_value, self._bound(ctx)))
        mapped = partial(
            _MappedItems, threads=self.threads, group=math.gcd(ctx.batch_size or 1, _GROUP)
        )

        def select(positions: Ints) -> Rows:
            rows = plan.select(positions)
            items = rows.items
            if not (isinstance(items, Record) and self.field in items.fields):
                return rows.with_items(mapped(rows, on_item))
            # The other fields can still be gathered a batch at a time.
            values = mapped(rows.with_items(items.fields[self.field]), on_value)
            return rows.with_items(Record({**items.fields, self.field: values}, len(items)))

        return replace(plan, select=select)

    def _stream(self, ctx: Context, pass_index: int, state: Any) -> Iterator[Element]:
        on_item = self._on_item(ctx)

        def on_element(element: Element) -> Element:
            item, key, origin, state = element
            return as_element((on_item(item, key, origin), key, origin, state))

        elements = self.upstream.stream(ctx, pass_index, state)
        return on_item.seeder.map(on_element, elements, self.threads)

    def _bound(self, ctx: Context) -> Callable[[Any, int], Any]:
        if isinstance(fn := self.fn, Decoder):
            # As in one decode(), an image and its mask get the same random numbers from two stages.
            root = derive(ctx.seed, ctx.branch, "decoder")
            return lambda value, key: fn(value, derive(root, key))
        return lambda value, key: fn(value)

    def item_function(self, ctx: Context) -> Callable[[Any, int, Origin], Any]:
        """Return this stage as a function of (item, key, origin), for another process.

        It does not hold the stages before it, which may be impossible to pickle.
        """
        return replace(self, upstream=Node())._call(self._bound(ctx), self._seeder(ctx))

    def _on_item(self, ctx: Context) -> _Call:
        return self._call(self._bound(ctx), self._seeder(ctx))

    def _call(self, fn: Callable[[Any, int], Any], seeder: Seeder) -> _Call:
        return _Call(fn if self.field is None else partial(self._on_field, fn), seeder, self.call)

    def _on_field(self, fn: Callable[[Any, int], Any], item: Any, key: int) -> Any:
        if not isinstance(item, Mapping):
            raise self._no_field(f"{type(item).__name__} items, not dicts")
        return {**item, self.field: self._on_value(fn, item.get(self.field, MISSING), key)}

    def _on_value(self, fn: Callable[[Any, int], Any], value: Any, key: int) -> Any:
        if value is MISSING:
            raise self._no_field("only other fields")
        return fn(value, key)

    def _no_field(self, found: object) -> UsageError:
        return UsageError(f"{self.name}() finds no field {self.field!r}, but {found}")


@node
class RandomMap(Map):
    name = "random_map"
    facts = Facts.per_item(draws=True)
    seed: int | None = None

    def _bound(self, ctx: Context) -> Callable[[Any, int], Any]:
        fn, root = self.fn, self.key(ctx, self.seed)
        return lambda value, key: fn(value, generator(root, key))


@node
class Filter(Stage):
    name = "filter"
    fn: Callable[[Any], Any]

    def _stream(self, ctx: Context, pass_index: int, state: Any) -> Iterator[Element]:
        seeder, fn, dropped = seeder_of(self, ctx), self.fn, 0
        waiting = self.upstream.traits.endless
        for element in self.upstream.stream(ctx, pass_index, state):
            try:
                item = element.item
                is_kept = bool(seeder.call(element.key, fn, item) if seeder.active else fn(item))
            except Exception as error:
                error.add_note(f"in {self.call()}, on {element.origin}")
                raise
            if is_kept:
                waiting = False
                yield element
            elif waiting and (dropped := dropped + 1) == _MOST_DROPPED:
                raise _all_dropped()


@node
class FlatMap(Stage):
    name = "flat_map"
    fn: Callable[[Any], Iterable[Any]]

    def _traits(self) -> Traits:
        return replace(self.upstream.traits.changed(), batched=False)

    def _stream(self, ctx: Context, pass_index: int, state: Any) -> Iterator[Element]:
        return expand(self, self.fn, ctx, pass_index, state)


def expand(
    stage: Stage, fn: Callable[[Any], Iterable[Any]], ctx: Context, pass_index: int, state: Any
) -> Iterator[Element]:
    """Yield the items of `fn(item)` for each item. A resume repeats only the current call."""
    source, (before, done) = stage.upstream, state or (None, 0)
    seeder = seeder_of(stage, ctx)

    def parts(element: Element) -> Iterator[Element]:
        nonlocal before, done
        describe = partial("{}, sample {}".format, element.origin)
        indexes = count(done)
        keys = derive_each(element.key, indexes)
        origins = map(tuple.__new__, repeat(Origin), zip(repeat(describe), count(done)))
        states = zip(repeat(before), count(done + 1))
        try:
            items = seeder.each(element.key, lambda _: fn(element.item))
            yield from map(
                as_element, zip(islice(items, done, None), keys, origins, states, strict=False)
            )
        except Exception as error:
            if stage.functions:  # our own readers name the place themselves
                error.add_note(f"in {stage.call()}, on {describe(next(indexes))}")
            raise
        before, done = element.state, 0

    return _guard_empty_endless(source, map(parts, source.stream(ctx, pass_index, before)))


def _guard_empty_endless(source: Node, results: Iterator[Iterator[Element]]) -> Iterator[Element]:
    """Flatten `results`. Raise if an endless source gives nothing for too long."""
    waiting = source.traits.endless
    for dropped, elements in enumerate(results, 1):
        for element in islice(elements, 1) if waiting else ():
            waiting = False
            yield element
        yield from elements
        if waiting and dropped == _MOST_DROPPED:
            raise _all_dropped()


def _all_dropped() -> DataError:
    return DataError(
        f"the first {_MOST_DROPPED:,} items of an endless chain were all filtered away. If some "
        "are to be kept, put repeat() after filter() and flat_map()."
    )


@node
class Apply(Stage):
    """Runs a generator function. That may hold any state, so a resume replays the whole pass."""

    name = "apply"
    fn: Callable[[Iterator[Any]], Iterable[Any]]

    def _traits(self) -> Traits:
        return replace(self.upstream.traits.changed(), batched=False, replays=True)

    def _stream(self, ctx: Context, pass_index: int, state: Any) -> Iterator[Element]:
        first_key: list[int] = []  # makes the keys differ between ranks and workers
        latest: Origin | None = None

        def items() -> Iterator[Any]:
            nonlocal latest
            for element in self.upstream.stream(replace(ctx, window=0), pass_index):
                latest = element.origin
                if not first_key:
                    first_key.append(element.key)
                yield element.item

        describe = partial("item {1} of {0}".format, self.call())
        key = derive(pass_index, share_key(self, ctx))
        results = seeder_of(self, ctx).each(key, self.fn, items())
        try:
            for index, item in islice(enumerate(results), state or 0, None):
                key = derive(pass_index, index, *first_key)
                yield Element(item, key, Origin(describe, index), index + 1)
        except Exception as error:
            error.add_note(f"in {self.call()}" + (f", after it took {latest}" if latest else ""))
            raise


@node
class WithSeed(PassThrough):
    name = "with_seed"
    facts = Facts.per_item(before_reader=True)
    seed: int

    def _traits(self) -> Traits:
        return replace(self.upstream.traits, seed=self.seed)


@node
class AllowChanges(PassThrough):
    name = "allow_changes"
    facts = Facts.per_item(before_reader=True, in_fingerprint=False, allows_changes=True)
