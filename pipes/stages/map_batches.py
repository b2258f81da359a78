"""`map_batches`: a user's function of whole columns, in a chain of samples."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import chain, islice, pairwise
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from .._util.arrays import Ints
from .._util.seeding import Seeder
from .._util.threads import serial_torch
from ..core.collate import alike, as_list, collate, is_json_object, to_array, uncollate
from ..core.dataset import Measure
from ..core.field import UNKNOWN, FieldSpec
from ..core.lazy import Lazy, Record
from ..core.plan import Context, Element, Plan, Rows
from ..errors import DataError, UsageError
from .collator import Collator
from .node import Stage, node, seeder_of
from .traits import Facts, Traits

DEFAULT_SIZE = 256
_PYTHON_TYPES = (torch.int64, torch.float64, torch.bool)  # Python scalars keep these dtypes


@node
class MapBatches(Stage):
    name = "map_batches"
    facts = Facts.per_item()
    fn: Callable[[Any], Any]
    size: int | None = None
    fields: tuple[str, ...] | None = None

    def _traits(self) -> Traits:
        traits = self.upstream.traits
        if traits.batched:
            raise UsageError("map_batches() works on samples. After batch(), use map().")
        changed = traits.changed()
        if self.fields is None:
            return changed
        if unknown := list(filter(traits.lacks, self.fields)):
            raise UsageError(
                f"map_batches() finds no field {unknown[0]!r}; choose from {sorted(traits.fields)}"
            )
        kept = {name: spec for name, spec in traits.fields.items() if name not in self.fields}
        return replace(changed, fields={**changed.fields, **kept})

    def scan(self, name: Any, ids: Ints, measure: Measure) -> NDArray[Any]:
        if self.fields is None or name in self.fields or self.upstream.traits.lacks(name):
            return super().scan(name, ids, measure)
        return self.upstream.scan(name, ids, measure)

    def plan(self, ctx: Context) -> Plan:
        plan, caller = self.upstream.plan(ctx), _BatchFunction(self, ctx)

        def select(positions: Ints) -> Rows:
            rows = plan.select(positions)
            return rows.with_items(MappedColumns(rows, caller))

        return replace(plan, select=select)

    def _stream(self, ctx: Context, pass_index: int, state: Any) -> Iterator[Element]:
        caller, source = _BatchFunction(self, ctx), self.upstream.stream(ctx, pass_index, state)
        while group := list(islice(source, caller.size)):
            items = caller.on_elements(group)
            yield from (each._replace(item=item) for each, item in zip(group, items, strict=True))


class _BatchFunction:
    """Calls the function in one iteration, and checks what it returns.

    Random numbers must not depend on the number of workers, but the grouping of samples does. So a
    function that uses random numbers gets one sample at a time, unless it is asked for a whole
    batch.
    """

    def __init__(self, stage: MapBatches, ctx: Context) -> None:
        self.stage, self.seeder, traits = stage, seeder_of(stage, ctx), stage.upstream.traits
        self.batch_size = ctx.batch_size or stage.size or DEFAULT_SIZE
        self.size = min(self.batch_size, stage.size or self.batch_size)
        self.has_stable_batches = not (ctx.branch or traits.lanes)
        """False where a mix or the number of ranks decides which samples share a batch."""
        self.collator = Collator(None, traits, Seeder([], 0))
        self._fixed_groups = ctx.fixed_groups

    @property
    def one_by_one(self) -> bool:
        return self.seeder.draws and not self._fixed_groups

    def on_batch(self, batch: Any, count: int, key: int, origin: Callable[[], Any]) -> Any:
        """Call the function on `count` samples, and collate each column of its result."""
        specs = self.stage.traits.fields
        try:
            result = self.seeder.call(key, self.stage.fn, batch)
            if isinstance(result, Mapping):
                return {
                    name: _column(name, values, count, specs.get(name, UNKNOWN))
                    for name, values in result.items()
                }
            if self.stage.fields is not None:
                raise DataError(f"the function must return a dict of columns, not {result!r:.60}")
            return _column(None, result, count, UNKNOWN)
        except Exception as error:
            error.add_note(f"in {self.stage.call()}, on {count} samples from {origin()} on")
            raise

    def on_elements(self, group: list[Element]) -> list[Any]:
        """Return the new sample for each element."""
        fields, first = self.stage.fields, group[0]
        if len(group) == 1 or not self.one_by_one:
            given = group if fields is None else [self._with_fields(e, fields) for e in group]
            batch = self.collator.join(given).item
            result = self.on_batch(batch, len(group), first.key, lambda: first.origin)
            if len(group) == 1 or not self.one_by_one:
                samples = samples_of(result, len(group))
                if fields is None:
                    return samples
                others = ({n: v for n, v in e.item.items() if n not in fields} for e in group)
                return list(map(self.merged, others, samples))
        return [sample for element in group for sample in self.on_elements([element])]

    def _with_fields(self, element: Element, fields: Sequence[str]) -> Element:
        item = element.item if isinstance(element.item, Mapping) else {}
        if lacking := [name for name in fields if name not in {*item, *self.stage.traits.fields}]:
            raise UsageError(f"map_batches() finds no field {lacking[0]!r} in {element.origin}")
        return element._replace(item={name: item[name] for name in fields if name in item})

    def merged(self, others: dict[Any, Any], result: dict[Any, Any]) -> dict[Any, Any]:
        """Add the function's fields to those that it was not given."""
        if len(merged := others | result) < len(others) + len(result):
            name = next(name for name in result if name in others)
            raise UsageError(
                f"{self.stage.call()} returns {name!r}, which the samples already have. To replace "
                "that field, add it to fields=."
            )
        return merged


@dataclass(frozen=True)
class MappedColumns(Lazy):
    """The lazy results of `map_batches`. Batching them needs no object for each sample."""

    rows: Rows
    caller: _BatchFunction

    def __len__(self) -> int:
        return len(self.rows.keys)

    def slice(self, start: int, stop: int) -> Lazy:
        return replace(self, rows=self.rows.slice(start, stop))

    def prefetch(self) -> bool:
        return self.rows.items.prefetch()

    def __iter__(self) -> Iterator[Any]:
        rows, caller = self.rows, self.caller
        bounds = _cut(_cut([0, len(self)], caller.batch_size), caller.size)
        if (parts := self._parts) is None:
            elements = map(Element, rows.items, rows.keys.tolist(), rows.origins, range(len(self)))
            for start, stop in pairwise(bounds):
                yield from caller.on_elements(list(islice(elements, stop - start)))
            return
        samples = self._samples(parts[0], bounds)
        yield from samples if parts[1] is None else map(caller.merged, parts[1], samples)

    @property
    def by_field(self) -> bool:
        return self._parts is not None and self.caller.has_stable_batches

    def stack(self) -> Any:
        return next(self.stacks([0, len(self)]))

    def stacks(self, bounds: Sequence[int], fields: int = 1) -> Iterator[Any]:
        if (parts := self._parts) is None or not self.by_field:
            return (collate(list(self.slice(start, stop))) for start, stop in pairwise(bounds))
        size = self.caller.size
        results = self._results(parts[0], _cut(bounds, size))
        batches = (_joined(list(islice(results, -((a - b) // size)))) for a, b in pairwise(bounds))
        others = parts[1]
        return (
            batches if others is None else map(self.caller.merged, others.stacks(bounds), batches)
        )

    @property
    def _parts(self) -> tuple[Rows, Record | None] | None:
        """The function's input and the other fields. None if samples must be split one by one."""
        items, names = self.rows.items, self.caller.stage.fields
        if names is None:
            return self.rows, None
        if not (isinstance(items, Record) and items.fields.keys() >= {*names}):
            return None
        given = Record({name: items.fields[name] for name in names}, len(items))
        others = {name: values for name, values in items.fields.items() if name not in names}
        return self.rows.with_items(given), Record(others, len(items))

    def _results(self, given: Rows, bounds: list[int]) -> Iterator[Any]:
        batches = self.caller.collator.stacks(given, bounds)
        for (start, stop), batch in zip(pairwise(bounds), batches, strict=True):
            key, origin = given.keys.item(start), lambda start=start: given.origin(start)
            yield self.caller.on_batch(batch, stop - start, key, origin)

    def _samples(self, given: Rows, bounds: list[int]) -> Iterator[Any]:
        done, results = 0, self._results(given, bounds)
        for stop in bounds[1:]:
            if self.caller.one_by_one:
                break
            result = next(results)
            if self.caller.one_by_one and stop - done > 1:
                break
            yield from samples_of(result, stop - done)
            done = stop
        if done < len(self):
            for result in self._results(given, list(range(done, len(self) + 1))):
                yield from samples_of(result, 1)


def _cut(bounds: Sequence[int], size: int) -> list[int]:
    """Insert bounds so that no interval is longer than `size`."""
    return [*chain.from_iterable(range(a, b, size) for a, b in pairwise(bounds)), bounds[-1]]


def _column(name: Any, values: Any, count: int, spec: FieldSpec) -> Any:
    """Check the length of a column, and convert it as `batch` would."""
    if isinstance(values, Mapping):
        return {key: _column(key, part, count, UNKNOWN) for key, part in values.items()}
    if isinstance(values, tuple) and name is None:
        return tuple(_column(number, part, count, UNKNOWN) for number, part in enumerate(values))
    what = "the function's result" if name is None else f"column {name!r} of the function's result"
    if not (isinstance(values, list | tuple) or getattr(values, "shape", None)):
        raise DataError(f"{what} must be a tensor, an array or a list, not {values!r:.60}")
    if len(values) != count:
        raise DataError(
            f"{what} has {len(values)} rows for {count} samples. To change the number of samples, "
            "use where(), filter() or flat_map()."
        )
    if isinstance(values, torch.Tensor):
        return values.detach() if values.requires_grad else values
    if not isinstance(values, list | tuple):
        (values,) = as_list([np.asarray(values)])
        if isinstance(values, torch.Tensor):
            return values
        values = values.tolist()
    is_listed = spec.whole_dicts or is_json_object(name, values[0], spec)
    return as_list(values) if is_listed else collate(values)


def _joined(parts: list[Any]) -> Any:
    """Concatenate batches."""
    if len(parts) == 1:
        return parts[0]
    if all(type(part) is dict and part.keys() == parts[0].keys() for part in parts):
        return {name: _joined([part[name] for part in parts]) for name in parts[0]}
    if all(type(part) is torch.Tensor for part in parts) and alike(parts, 1):
        with serial_torch():
            return torch.cat(parts)
    rows = [row for part in parts for row in samples_of(part, 0)]
    return as_list(rows) if all(type(part) is list for part in parts) else collate(rows)


def samples_of(batch: Any, count: int) -> list[Any]:
    """Split a batch into samples, keeping dtypes that Python's scalars lack, such as float32."""
    if type(batch) is dict:
        rows = zip(*(samples_of(column, count) for column in batch.values()), strict=True)
        return [dict(zip(batch, row, strict=True)) for row in (rows if batch else [()] * count)]
    if type(batch) is torch.Tensor and batch.ndim == 1 and batch.dtype not in _PYTHON_TYPES:
        return list(batch.cpu() if batch.dtype == torch.bfloat16 else to_array(batch.cpu()))
    return uncollate(batch)
