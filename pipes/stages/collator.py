"""Collation for all stages that make batches."""

from __future__ import annotations

import warnings
from collections.abc import Iterator, Mapping
from itertools import islice, pairwise
from typing import Any

from .._util.seeding import Seeder
from ..core.collate import Collate, as_list, collate, columns_of, is_json_object
from ..core.field import UNKNOWN
from ..core.lazy import MISSING, READ_AHEAD_BYTES, Lazy, Listed, Record
from ..core.pad import Pad
from ..core.plan import Element, Rows
from ..core.sequences import Columns, SequenceCollate
from ..core.tokens import with_boundaries
from .traits import Traits

Path = tuple[Any, ...]


class Collator:
    """Makes the batches of one iteration, and warns if a field's type changes between them."""

    def __init__(
        self, fn: Collate | None, traits: Traits, seeder: Seeder, lists: tuple[str, ...] = ()
    ) -> None:
        self._fn, self._specs, self._seeder, self._lists = fn, traits.fields, seeder, lists
        self._types: dict[Path, Any] = {}
        self._together: dict[Any, int] = {}
        """For each field of sequences, how many batches to read at once."""
        fixed = (spec.ragged or spec.shape is not None for spec in self._specs.values())
        self._watches = isinstance(fn, SequenceCollate) or (
            fn is None and not (traits.closed and all(fixed))
        )
        self._packed = traits.packed and isinstance(fn, Pad | None)

    def join(self, elements: list[Element]) -> Element:
        batch = self._seeder.call(elements[0].key, self._collate, [each.item for each in elements])
        return Element(batch, elements[0].key, elements[0].origin, elements[-1].state)

    def stacks(self, samples: Rows, bounds: list[int]) -> Iterator[Any]:
        items = samples.items
        if self._lists and isinstance(items, Record):
            fields = {n: Listed(v) if n in self._lists else v for n, v in items.fields.items()}
            items = Record(fields, len(items))
        if self._fn is None and (isinstance(items, Record) if self._lists else items.by_field):
            batches = items.stacks(bounds)
            return map(self._finish, batches) if self._watches or self._packed else batches
        if isinstance(self._fn, SequenceCollate) and isinstance(items, Record):
            return map(self._finish, self._by_columns(self._fn, items, bounds))
        # Use one iterator for all batches, so that upstream threads keep working between them.
        source = iter(items.slice(bounds[0], bounds[-1]))
        return (
            self._seeder.call(int(samples.keys[a]), self._collate, list(islice(source, b - a)))
            for a, b in pairwise(bounds)
        )

    def _collate(self, items: list[Any]) -> Any:
        if not isinstance(items[0], Mapping) or not isinstance(self._fn, SequenceCollate | None):
            batch = self._fn(items) if self._fn else collate(items, self._specs, self._lists)
        elif self._fn is None:
            lists = tuple(name for name, value in items[0].items() if self._is_listed(name, value))
            batch = collate(items, self._specs, self._lists + lists)
        else:
            batch = self._of_columns(self._fn, columns_of(items))
        return self._finish(batch)

    def _is_listed(self, name: Any, first: Any) -> bool:
        return name in self._lists or is_json_object(name, first, self._specs.get(name, UNKNOWN))

    def _of_columns(self, fn: SequenceCollate, columns: Columns) -> dict[Any, Any]:
        listed = {n: as_list(v) for n, v in columns.items() if self._is_listed(n, v[0])}
        return fn._of_columns({n: v for n, v in columns.items() if n not in listed}) | listed

    def _by_columns(self, fn: SequenceCollate, items: Record, bounds: list[int]) -> Iterator[Any]:
        """Yield batches field by field, without a dict or an array copy for each sample."""
        usual = {
            name: values
            for name, values in items.fields.items()
            if name in self._lists or fn._stacks_as_usual(name, self._specs.get(name, UNKNOWN))
        }
        others = {n: self._column(n, v, bounds) for n, v in items.fields.items() if n not in usual}
        for batch in Record(usual, len(items)).stacks(bounds):
            columns = {name: values for name, each in others.items() if (values := next(each))}
            yield batch | self._of_columns(fn, columns)

    def _column(self, name: Any, values: Lazy, bounds: list[int]) -> Iterator[Any]:
        """Yield one field's values for each batch, or None if no sample of the batch has it."""
        spec = self._specs.get(name, UNKNOWN)
        if spec.dtype is None or spec.shape == () or spec.kind:
            return _lists(iter(values.slice(bounds[0], bounds[-1])), bounds)
        return self._flats(name, values, bounds)

    def _flats(self, name: Any, values: Lazy, bounds: list[int]) -> Iterator[Any]:
        """Yield each batch as a `Flat`. Small batches are read together, to save reads."""
        at = 0
        while len(group := bounds[at : at + self._together.get(name, 1) + 1]) > 1:
            if (flat := values.slice(group[0], group[-1]).flat()) is None:
                break
            at += len(group) - 1
            size = flat.offsets.item(-1) * flat.dtype.itemsize + flat.offsets.nbytes
            self._together[name] = max(1, READ_AHEAD_BYTES * (len(group) - 1) // size)
            for start, stop in pairwise(group):
                yield flat.slice(start - group[0], stop - group[0])
        yield from _lists(values.slice(bounds[at], bounds[-1]).borrow(), bounds[at:])

    def _finish(self, batch: Any) -> Any:
        batch = self._watch(batch) if self._watches else batch
        return with_boundaries(batch) if self._packed else batch

    def _watch(self, batch: Any) -> Any:
        for path, new in _types_in(batch):
            if (old := self._types.setdefault(path, new)) not in (new, None):
                self._types[path] = None  # warn only once per field
                warnings.warn(_type_change(path, old, new), stacklevel=2)
        return batch


def _lists(values: Iterator[Any], bounds: list[int]) -> Iterator[list[Any] | None]:
    for start, stop in pairwise(bounds):
        column = list(islice(values, stop - start))
        if type(MISSING) not in (kinds := set(map(type, column))):
            yield column
        else:
            yield [None if v is MISSING else v for v in column] if len(kinds) > 1 else None


def _types_in(batch: Any, path: Path = ()) -> Iterator[tuple[Path, Any]]:
    """Yield the path to each part of a batch, with its dtype or else its class name."""
    if isinstance(batch, dict | tuple):
        for key, part in batch.items() if isinstance(batch, dict) else enumerate(batch):
            yield from _types_in(part, (*path, key))
    else:
        yield path, getattr(batch, "dtype", type(batch).__name__)


def _type_change(path: Path, old: Any, new: Any) -> str:
    fix = "Convert its values to one type with map(), such as float"
    if "list" in (old, new):
        fix = "Values are stacked only if all are alike and none is None. To get a list every time"
        fix += (
            f", pass lists=[{path[-1]!r}]"
            if path and isinstance(path[-1], str)
            else ", use collate="
        )
    return f"batch{''.join(f'[{key!r}]' for key in path)} was {old}, and is now {new}. {fix}."
