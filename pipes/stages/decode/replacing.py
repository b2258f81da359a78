"""Putting a good sample in the place of each bad one, for `on_error="replace"`."""

from __future__ import annotations

import copy
import itertools
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from ..._util.arrays import Ints
from ..._util.randomness import derive
from ...core.collate import collate
from ...core.field import FieldSpec
from ...core.lazy import MISSING, Lazy, Record
from ...core.plan import Applied, Context, Element, Plan, Rows
from ...errors import DataError, UsageError
from ..node import Node
from ..split import SplitByRank
from .bad_samples import ErrorCount, attempting
from .field import DecodedField, overwrite
from .samples import LinkedFields, SampleDecoder

_TRIES = 64  # to find a replacement
_NEAR = 1024  # replacements come from this close, where the bytes are likely to be cached


class ValidMasks:
    """The fields of `split_by_rank(mask=)`, which must be false on a replacement."""

    def __init__(self, stage: Node, ctx: Context) -> None:
        self.earlier = {s.mask for s in stage.nodes() if isinstance(s, SplitByRank) and s.mask}
        self.later = ctx.mask

    def mark(self, item: dict[Any, Any], valid: bool) -> dict[Any, Any]:
        if self.later is not None:
            item[self.later] = valid and item.get(self.later, True)
        if not valid and self.earlier:
            if not self.earlier & item.keys():
                raise UsageError(
                    f"decode() replaced a bad sample, but finds no field {min(self.earlier)!r} to "
                    "mark it in. Keep the field of split_by_rank(mask=) as it is until decode()."
                )
            item.update(dict.fromkeys(self.earlier & item.keys(), False))
        return item

    def mark_batch(self, batch: dict[Any, Any], size: int, replaced: list[int]) -> dict[Any, Any]:
        if self.later is not None:
            batch.setdefault(self.later, torch.ones(size, dtype=torch.bool))
        for name in {*self.earlier, self.later} & batch.keys():
            for index in replaced:
                batch[name][index] = False
        return batch


def with_repeats(
    results: Iterator[tuple[Element, Any]],
    decoder: SampleDecoder,
    errors: ErrorCount,
    masks: ValidMasks,
    start: Any,
) -> Iterator[Element]:
    """Yield the latest good sample, or the first, in place of each bad one of a stream.

    The state is the position before that good sample, and how many items were yielded since.
    """
    good, before, done, owed = None, start, 0, 0
    for element, item in results:
        if errors.accepts(item):
            if good is not None:
                start, done = before, 0
            good, done = element._replace(item=_copied(element.item)), done + 1
            yield element._replace(item=masks.mark(item, True), state=(start, done))
        else:
            owed += 1
        while good is not None and owed:
            owed, done = owed - 1, done + 1
            key = derive(good.key, done)
            again = attempting(decoder)(_copied(good.item), key, good.origin)
            if isinstance(again, DataError):  # Another crop may meet damage that the first missed.
                again = decoder(_copied(good.item), good.key, good.origin)
            yield Element(masks.mark(again, False), key, good.origin, (start, done))
        before = element.state


def _copied(item: Any) -> dict[Any, Any]:
    """Copy the mutable values of a sample, which later stages may change in place."""
    mutable = (np.ndarray, torch.Tensor, list, dict)
    return {name: copy.deepcopy(v) if isinstance(v, mutable) else v for name, v in item.items()}


@dataclass(frozen=True)
class Replacer:
    plan: Plan
    decoder: SampleDecoder
    threads: int
    errors: ErrorCount
    masks: ValidMasks
    specs: Mapping[str, FieldSpec]
    peers: Callable[[int], Ints | None]

    def __call__(self, position: int) -> tuple[int, dict[Any, Any]]:
        """Find a good sample for `position`, and its own position. Every worker finds the same."""
        pass_index, index = divmod(position, self.plan.length)
        peers = self.peers(index)
        pool = range(self.plan.length) if peers is None else peers
        start, reach = index if peers is None else derive(index), min(_NEAR, len(pool))
        tries = _TRIES if reach > 4 * _TRIES else reach
        near = ((derive(position) + attempt) % reach for attempt in range(tries))
        # One bad file may spoil all the neighbours, as a video does the frames of its episode.
        far = (derive(position, attempt) for attempt in range(_TRIES))
        for offset in itertools.chain(near, far):
            other = int(pool[(start + offset) % len(pool)])
            other += pass_index * self.plan.length
            rows = self.plan.select(np.array([other]))
            (item,) = rows.items
            result = attempting(self.decoder)(item, derive(int(rows.keys[0])), rows.origin(0))
            if not isinstance(result, DataError):
                return other, self.masks.mark(result, False)
        raise self.errors.too_many()


@dataclass(frozen=True)
class ReplacedSamples(Lazy):
    """Decoded samples of an indexed chain, with a good one in place of each bad one."""

    rows: Rows
    positions: Ints
    replacer: Replacer

    @property
    def by_field(self) -> bool:
        return isinstance(self._decoded(), Record | LinkedFields)

    def _decoded(self) -> Lazy:
        return self.replacer.decoder.of_rows(self.rows, self.replacer.threads)

    def __len__(self) -> int:
        return len(self.positions)

    def slice(self, start: int, stop: int) -> Lazy:
        return ReplacedSamples(
            self.rows.slice(start, stop), self.positions[start:stop], self.replacer
        )

    def __iter__(self) -> Iterator[Any]:
        replacer = self.replacer
        attempts = Applied(self.rows, attempting(replacer.decoder), replacer.threads)
        for result, position in zip(attempts, self.positions.tolist(), strict=True):
            good = replacer.errors.accepts(result)
            yield replacer.masks.mark(result, True) if good else replacer(position)[1]

    def stack(self) -> Any:
        """Decode into the batch, put replacements over the bad rows, then gather the rest."""
        record, replacer = self._decoded(), self.replacer
        record = record.record() if isinstance(record, LinkedFields) else record
        if not isinstance(record, Record):
            return super().stack()
        errors: dict[int, str] = {}
        decoded = {
            name: values.decode_all(errors)
            for name, values in record.fields.items()
            if isinstance(values, DecodedField) and replacer.decoder.field(name)
        }
        positions, samples = self.positions.copy(), {}
        for index in range(len(self)):
            if not replacer.errors.accepts(DataError(errors[index]) if index in errors else None):
                positions[index], samples[index] = replacer(int(positions[index]))

        stored = replacer.plan.select(positions).items if samples else record
        if not isinstance(stored, Record) or stored.fields.keys() != record.fields.keys():
            # A replacement comes from a source that has other fields.
            items = enumerate(Record({**record.fields, **decoded}, len(self)))
            marked = [samples.get(i) or replacer.masks.mark(item, True) for i, item in items]
            return collate(marked, replacer.specs)
        for name, results in decoded.items():
            for index, sample in samples.items():
                overwrite(results, index, sample.get(name, MISSING))
        batch = Record({**stored.fields, **decoded}, len(self)).stack()
        return replacer.masks.mark_batch(batch, len(self), list(samples))

    def prefetch(self) -> bool:
        return self.rows.items.prefetch()
