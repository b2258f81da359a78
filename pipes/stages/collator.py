"""What the stages that batch have in common: joining samples, in one type for each field."""

from __future__ import annotations

import warnings
from collections.abc import Iterator, Mapping
from itertools import islice, pairwise
from typing import Any

from .._util.seeding import Seeder
from ..core.collate import Collate, collate, is_json_object
from ..core.field import UNKNOWN
from ..core.lazy import Listed, Record
from ..core.pad import Pad
from ..core.plan import Element, Rows
from ..core.tokens import with_boundaries
from .traits import Traits

Path = tuple[Any, ...]


class Collator:
    """Makes the batches of one iteration, and warns if a field's type changes between them."""

    def __init__(
        self, fn: Collate | None, traits: Traits, seeder: Seeder, lists: tuple[str, ...] = ()
    ) -> None:
        self._fn, self._specs, self._seeder, self._lists = fn, traits.fields, seeder, lists
        self._types: dict[Path, Any] | None = None
        fixed = (spec.ragged or spec.shape is not None for spec in self._specs.values())
        self._watches = isinstance(fn, Pad) or (fn is None and not (traits.closed and all(fixed)))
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
        # One iterator for all, so that threads upstream keep working between batches.
        source = iter(items.slice(bounds[0], bounds[-1]))
        return (
            self._seeder.call(int(samples.keys[a]), self._collate, list(islice(source, b - a)))
            for a, b in pairwise(bounds)
        )

    def _collate(self, items: list[Any]) -> Any:
        lists = self._lists
        if isinstance(items[0], Mapping) and isinstance(self._fn, Pad | None):
            fields = [(n, v) for n, v in items[0].items() if type(v) is dict]
            lists += tuple(
                n for n, v in fields if is_json_object(n, v, self._specs.get(n, UNKNOWN))
            )
        if self._fn is None:
            batch = collate(items, self._specs, lists)
        elif lists and isinstance(items[0], Mapping):
            listed = [{n: v for n, v in item.items() if n in lists} for item in items]
            others = [{n: v for n, v in item.items() if n not in lists} for item in items]
            batch = self._fn(others) | collate(listed, lists=lists)
        else:
            batch = self._fn(items)
        return self._finish(batch)

    def _finish(self, batch: Any) -> Any:
        batch = self._watch(batch) if self._watches else batch
        return with_boundaries(batch) if self._packed else batch

    def _watch(self, batch: Any) -> Any:
        types = dict(_types_in(batch))
        if self._types is None:
            self._types = types
            for name in set(self._lists).difference(*types):
                warnings.warn(f"lists names {name!r}, which the first batch lacks", stacklevel=2)
        for path, new in types.items():
            if (old := self._types.setdefault(path, new)) not in (new, None):
                self._types[path] = None  # once is enough
                warnings.warn(_type_change(path, old, new), stacklevel=2)
        return batch


def _types_in(batch: Any, path: Path = ()) -> Iterator[tuple[Path, Any]]:
    """The keys that lead to each part of a batch, with its dtype or else its class."""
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
