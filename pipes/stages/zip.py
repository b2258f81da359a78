"""The stage `zip`, which joins the items of several pipes."""

from __future__ import annotations

import contextlib
import functools
import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from itertools import zip_longest
from typing import Any

from numpy.typing import NDArray

from .._util.arrays import Ints, divide
from .._util.randomness import derive
from ..core.dataset import Measure
from ..core.lazy import Computed, Lazy, Record
from ..core.plan import Context, Element, Plan, Rows
from ..core.readahead import ReadHints
from ..errors import DataError, UsageError
from .alignment import Reordering, reorderings
from .combine import Combined, joint_plan
from .node import node
from .sources import Read
from .traits import Facts

_KEY = "__key__"


@node
class Zip(Combined):
    name = "zip"
    facts = Facts(fixed=True)

    def scan(self, name: Any, ids: Ints, measure: Measure) -> NDArray[Any]:
        holders = [source for source in self.sources if not source.traits.lacks(name)]
        for source in holders[:-1]:
            with contextlib.suppress(UsageError):  # a later input may have the field
                return source.scan(name, ids, measure)
        return (holders or self.sources)[-1].scan(name, ids, measure)

    def context_of(self, ctx: Context, number: int) -> Context:
        # Inputs that are given one seed shuffle alike, in blocks of one size, and so stay aligned.
        seed, layout = derive(ctx.seed, self.name, number), ctx.layout or self._read_hints
        if not self._has_alike_inputs:  # a later shuffle would change each input differently
            ctx = replace(ctx, shuffled=False, window=0)
        return self.sources[number].seeded(replace(ctx, seed=seed, layout=layout))

    @functools.cached_property
    def _read_hints(self) -> ReadHints | None:
        hints = [stage.dataset.read_hints() for stage in self.nodes() if isinstance(stage, Read)]
        return ReadHints.joined(hints) if hints else None

    @functools.cached_property
    def _has_alike_inputs(self) -> bool:
        stages = (
            tuple(s.name for s in source.nodes() if s.inputs and not s.facts.one_to_one)
            for source in self.sources
        )
        return len(set(stages)) == 1

    def check(self, ctx: Context) -> None:
        """Raise unless all inputs that end are reordered in the same way, or are unrelated."""
        if len(paired := self._paired(ctx)) < 2:
            return
        if stage := next(
            (s for n in paired for s in self.sources[n].nodes() if s.facts.replaces), None
        ):
            raise UsageError(
                f"zip() would pair the wrong samples wherever {stage.call()} replaces one. Zip "
                "first, and decode afterwards."
            )
        orders = [self._order(number, ctx) for number in paired]
        has_seeds = all(how.seed is not None for order in orders for how in order if how.is_random)
        if has_seeds and len(set(orders)) == 1:
            return
        if has_seeds and len({tuple((s.call, s.seed) for s in order) for order in orders}) == 1:
            differing = next(each for each in zip(*orders, strict=True) if len(set(each)) > 1)
            units = " and ".join(dict.fromkeys(how.unit for how in differing))
            raise UsageError(
                f"zip() would pair the wrong samples: in its inputs, {differing[0].call} works on "
                f"{units}. Zip first, and split and shuffle afterwards; or make every input "
                "indexed, as read_tar(index=True) does."
            )
        raise UsageError(
            "the inputs of zip() are shuffled or split in different ways, so its pairs do not "
            "match. Zip first, and split and shuffle afterwards. If the inputs are unrelated, "
            "shuffle each with a seed= of its own."
        )

    def _paired(self, ctx: Context) -> list[int]:
        """List the inputs that must stay aligned: none, if each has a different seed."""
        finite = [n for n, source in enumerate(self.sources) if not source.traits.endless]
        orders = (self._order(number, ctx) for number in finite)
        seeds = [tuple(how.seed for how in order if how.is_random) for order in orders]
        unrelated = all(each and None not in each for each in seeds)
        return [] if unrelated and len(set(seeds)) == len(seeds) else finite

    def _order(self, number: int, ctx: Context) -> tuple[Reordering, ...]:
        return reorderings(self.sources[number], ctx, streamed=not self.traits.indexed)

    def plan(self, ctx: Context) -> Plan:
        plans = self._plans(ctx)
        lengths = [
            p.length for p, s in zip(plans, self.sources, strict=True) if not s.traits.endless
        ]
        if len(set(lengths)) > 1:
            raise _uneven(f"have lengths {lengths}")
        length, paired = min(plan.length for plan in plans), self._paired(ctx)

        def select(positions: Ints) -> Rows:
            passes, indexes = divide(positions, length)
            parts = [plan.select(passes * self._stride(plan, length) + indexes) for plan in plans]
            records = [rows.items.fields for rows in parts if isinstance(rows.items, Record)]
            if len(records) == len(parts):
                fields = _side_by_side(records)
                keys = {str(n): records[n][_KEY] for n in paired if _KEY in records[n]}
                if len(keys) > 1:
                    fields[_KEY] = Computed(Record(keys, len(positions)), _common_key)
                return parts[0].with_items(Record(fields, len(positions)))
            columns = Record({str(n): rows.items for n, rows in enumerate(parts)}, len(positions))
            items: Lazy = Computed(columns, lambda row: _paired_item(list(row.values()), paired))
            return parts[0].with_items(items)

        return replace(joint_plan(plans, length, select), padding=min(p.padding for p in plans))

    def _stride(self, plan: Plan, length: int) -> int:
        """Return how far one pass advances an input. An endless input resumes where it stopped."""
        return length

    def _stream(self, ctx: Context, pass_index: int, state: Any) -> Iterator[Element]:
        states, paired = state or [None] * len(self.sources), self._paired(ctx)
        streams = [
            source.stream(self.context_of(ctx, n), pass_index, states[n])
            for n, source in enumerate(self.sources)
        ]
        for elements in zip_longest(*streams):
            ended = [
                s is None
                for s, n in zip(elements, self.sources, strict=True)
                if not n.traits.endless
            ]
            if any(ended):
                if all(ended):
                    return
                raise _uneven("ended at different items")
            item = _paired_item([element.item for element in elements], paired)
            yield elements[0]._replace(
                item=item, state=tuple(element.state for element in elements)
            )


def _uneven(how: str) -> DataError:
    return DataError(f"the inputs of zip() {how}. Make them equal with take(), or repeat() one.")


def _paired_item(items: list[Any], paired: list[int]) -> Any:
    named = [items[n] for n in paired if isinstance(items[n], Mapping) and _KEY in items[n]]
    if len(named) > 1:
        _common_key({number: item[_KEY] for number, item in enumerate(named)})
    return _side_by_side(items)


def _common_key(keys: Mapping[Any, Any]) -> Any:
    """Return the first input's key. Raise if another input's key names a different sample."""
    first, *others = keys.values()
    for other in others:
        if isinstance(first, list):  # batches, or windows
            for pair in zip(first, other, strict=False):
                _common_key(dict(enumerate(pair)))
        elif isinstance(first, str) and first != other and not _same_sample(first, str(other)):
            raise DataError(
                f"zip() would pair the sample {first!r} with {other!r}. Store the inputs in one "
                f"order, or put them into one with select(). If their keys need not match, leave "
                f"out {_KEY} with fields=."
            )
    return first


def _same_sample(first: str, second: str) -> bool:
    """True for keys such as "images/a" and "masks/a", or "image_7" and "mask_007"."""
    names = [key.rpartition("/")[2] for key in (first, second)]
    ours, theirs = ([int(digits) for digits in re.findall("[0-9]+", name)] for name in names)
    return names[0] == names[1] or (bool(ours) and ours == theirs)


def _side_by_side(items: list[Any]) -> Any:
    """Merge dicts into one dict, and anything else into a tuple."""
    if not all(isinstance(item, Mapping) for item in items):
        return tuple(items)
    merged: dict[Any, Any] = {}
    for item in items:
        for name, value in item.items():
            if name in merged and not str(name).startswith("__"):
                raise UsageError(
                    f"two inputs of zip() have a field {name!r}. Leave one out with the reader's "
                    "fields=, or rename it with map()."
                )
            merged.setdefault(name, value)
    return merged
