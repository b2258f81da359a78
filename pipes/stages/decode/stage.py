"""The decode stage, and what it does about bad samples."""

from __future__ import annotations

import copy
import itertools
import logging
import warnings
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import numpy as np
import torch
from numpy.typing import NDArray

from ..._util.arrays import Ints, Keys
from ..._util.randomness import derive
from ..._util.threads import fair_share, ordered_map
from ...codecs import Decoder, Mask, is_image
from ...codecs.image.views import ByEpoch
from ...core.collate import collate
from ...core.dataset import Column, Measure
from ...core.field import FieldSpec, common_spec
from ...core.lazy import MISSING, Lazy, Record
from ...core.plan import Applied, Context, Element, Origin, Plan, Rows
from ...errors import DataError, UsageError
from ...storage.source import UnreadableError
from ..functions import Map
from ..node import Node, Stage, node
from ..traits import Traits
from .following import followed_images, unseen_masks, with_earlier_targets
from .samples import DecodedField, Decoders, FieldDecoder, Linked, SampleDecoder, overwrite

OnError = Literal["raise", "skip", "replace"]

_log = logging.getLogger("shardpipes")
_FREE_ERRORS = 100
_ERROR_SHARE = 0.1
_TRIES = 64  # to find a replacement
_NEAR = 1024  # replacements come from this close, where the bytes are likely to be cached


@node
class Decode(Stage):
    name = "decode"
    fields: Decoders | None = None
    threads: int | None = field(default=None, compare=False)
    on_error: OnError = "raise"
    seed: int | None = None
    max_errors: int | None = field(default=None, compare=False)
    allow_pickle: bool = False
    tv_tensors: bool = field(default=False, compare=False)

    @property
    def one_to_one(self) -> bool:
        return self.on_error != "skip"

    @property
    def replaces(self) -> bool:
        return self.on_error == "replace"

    @property
    def functions(self) -> list[Any]:
        return [*super().functions, *(fn for d in self._all_decoders() for fn in d.functions)]

    def _all_decoders(self) -> Iterator[Decoder]:
        for chosen in (self.fields or {}).values():
            if isinstance(chosen, ByEpoch):
                yield from chosen.schedule.values()
            elif isinstance(chosen, Decoder):
                yield chosen

    @property
    def may_run_early(self) -> bool:
        return super().may_run_early and not self.allow_pickle

    @property
    def draws(self) -> bool:
        return any(decoder.is_random for decoder in self._all_decoders())

    def _traits(self) -> Traits:
        traits = self.upstream.traits
        if traits.batched:
            raise UsageError("decode() works on samples; put it before batch()")
        followed_images(self.fields or {}, self.upstream)  # which refuses what is ambiguous
        schedules = [d for d in (self.fields or {}).values() if isinstance(d, ByEpoch)]
        epochs = sorted({0}.union(*(schedule.schedule for schedule in schedules)))
        decoders = [self._decoder(Context(epoch=epoch)) for epoch in epochs]
        if unknown := sorted(filter(traits.lacks, decoders[0].required)):
            raise UsageError(
                f"decode() finds no field {unknown[0]!r}; choose from {sorted(traits.fields)}"
            )
        fields = dict(traits.fields)
        for name in [*traits.fields, *decoders[0].required]:
            if specs := [found.spec for decoder in decoders if (found := decoder.field(name))]:
                fields[name] = common_spec(specs)
        traits = replace(traits, by_epoch=traits.by_epoch or bool(schedules))
        return replace(traits, indexed=traits.indexed and self.on_error != "skip", fields=fields)

    def scan(self, name: Any, ids: Ints, measure: Measure) -> NDArray[Any]:
        if (decoder := self._decoder(Context()).field(name)) is None:
            return self.upstream.scan(name, ids, measure)
        if convert := decoder.decoder.measures.get(measure.key):
            return convert(self.upstream.scan(name, ids, measure))
        if decoder.chosen:  # it may draw at random
            return super().scan(name, ids, measure)
        decoded = Measure(lambda column, at: measure.of(_DecodedColumn(column, decoder), at))
        return self.upstream.scan(name, ids, decoded)

    def check(self, ctx: Context) -> None:
        if self.replaces:
            self._warn_in_lanes(
                "a replacement comes from the rank's share. Put decode() before split_by_rank()."
            )

    def plan(self, ctx: Context) -> Plan:
        plan = self.upstream.plan(self._for_upstream(ctx))
        decoder, threads = self._decoder(ctx), self._threads()
        errors, masks = _ErrorCount(self, ctx), _Masks(self, ctx)
        replacer = _Replacer(plan, decoder, threads, errors, masks, self.traits.fields, ctx.peers)

        def select(positions: Ints) -> Rows:
            rows = plan.select(positions)
            if self.replaces:
                return rows.with_items(_Replaced(rows, positions, replacer))
            return rows.with_items(decoder.of_rows(rows, threads))

        return replace(plan, select=select)

    def _stream(self, ctx: Context, pass_index: int, state: Any) -> Iterator[Element]:
        decoder, errors = self._decoder(ctx), _ErrorCount(self, ctx)
        decode = decoder if self.on_error == "raise" else _attempting(decoder)
        start, done = (state or (None, 0)) if self.replaces else (state, 0)
        results = ordered_map(
            lambda element: (element, decode(element.item, element.key, element.origin)),
            self.upstream.stream(self._for_upstream(ctx), pass_index, start),
            self._threads(),
        )
        if self.replaces:
            elements = _with_repeats(results, decoder, errors, _Masks(self, ctx), start)
            yield from itertools.islice(elements, done, None)
        else:
            yield from (
                element._replace(item=item) for element, item in results if errors.accepts(item)
            )
        if state is None:
            errors.finish()

    def _for_upstream(self, ctx: Context) -> Context:
        """Ask for bad samples and for unread values, unless user code would meet them."""
        users = [stage for stage in self.upstream.nodes() if stage.runs_user_code]
        seen = {stage.field for stage in self.upstream.nodes() if isinstance(stage, Map)}
        seen |= {None for stage in users if not isinstance(stage, Map)}
        decoder = self._decoder(ctx)
        seeks = frozenset(
            name
            for name in {*ctx.seeks, *(self.fields or ())}
            if (own.decoder.seeks if (own := decoder.field(name)) else name in ctx.seeks)
            and not seen & {None, name}
        )
        followed = ctx.followed | followed_images(self.fields or {}, self.upstream)
        masks = unseen_masks(
            {**dict.fromkeys(ctx.masks, Mask()), **(self.fields or {})}, self.upstream
        )
        keep_bad = not users and self.on_error != "raise"
        return replace(
            ctx, keep_bad=keep_bad, seeks=seeks, followed=followed, masks=frozenset(masks)
        )

    def _decoder(self, ctx: Context) -> SampleDecoder:
        traits, key = self.upstream.traits, self.key(ctx, self.seed)
        chosen = {
            name: decoder.at(ctx.epoch) if isinstance(decoder, Decoder | ByEpoch) else decoder
            for name, decoder in with_earlier_targets(self.fields or {}, self.upstream).items()
        }
        left = (name for name in ctx.masks if is_image(traits.kinds.get(name, name)))
        chosen = dict.fromkeys(sorted(left)) | chosen
        options = self.allow_pickle, key, self.tv_tensors, ctx.followed, ctx.drawn
        return SampleDecoder(chosen, traits.fields, traits.kinds, *options)

    def advice(self, chain: Node) -> list[str]:
        return ["Leave out threads=, so that it uses every core."] * (self.threads in (0, 1))

    def _threads(self) -> int:
        threads = fair_share() if self.threads is None else self.threads
        return threads if threads > 1 else 0


class _DecodedColumn(Column):
    def __init__(self, stored: Column, decoder: FieldDecoder) -> None:
        self._stored, self._decoder, self.spec = stored, decoder, decoder.spec

    def take(self, ids: Ints, keys: Keys) -> Lazy:
        rows = Rows.of(self._stored.take(ids, keys), keys, "sample {}".format, ids)
        return Applied(rows, self._decoder)


def _attempting(decoder: SampleDecoder) -> Callable[[Any, int, Origin], Any]:
    """Like `decoder`, but a bad sample's error is its result."""

    def attempt(item: Any, key: int, origin: Origin) -> Any:
        try:
            return decoder(item, key, origin)
        except UnreadableError:
            raise
        except DataError as error:
            return DataError(str(error))  # without the traceback, which holds the sample

    return attempt


def error_limit(max_errors: int | None, seen: int) -> float:
    """How many of `seen` samples may be bad."""
    return _FREE_ERRORS + _ERROR_SHARE * seen if max_errors is None else max_errors


class _ErrorCount:
    """Logs and counts the bad samples that one worker meets in one iteration."""

    def __init__(self, stage: Decode, ctx: Context) -> None:
        self._stage, self._ctx = stage, ctx
        self._seen = self._bad = 0
        self._latest: DataError | None = None

    def accepts(self, result: Any) -> bool:
        self._seen += 1
        if not isinstance(result, DataError):
            return True
        self._bad, self._latest = self._bad + 1, result
        self._ctx.count_bad()
        if self._bad > error_limit(self._stage.max_errors, self._seen):
            raise self.too_many()
        _log.warning("bad sample %d (%s): %s", self._bad, self._stage.on_error, result)
        return False

    def finish(self) -> None:
        # A worker's share of a tiny dataset may well be its one bad sample.
        if self._bad == self._seen > (self._ctx.workers > 1):
            raise self.too_many()

    def too_many(self) -> DataError:
        return DataError(
            f"{self._bad} of {self._seen} samples are bad. Fix the data or the decoder, or raise "
            f"max_errors=. The latest: {self._latest}"
        )


class _Masks:
    """The fields of `split_by_rank(mask=)`, which must be false on a replacement."""

    def __init__(self, stage: Decode, ctx: Context) -> None:
        self.earlier = {s.mask for each in stage.nodes() if (s := each.rank_split) and s.mask}
        self.later = ctx.mask

    def mark(self, item: dict[Any, Any], valid: bool) -> dict[Any, Any]:
        if self.later is not None:
            item[self.later] = valid and item.get(self.later, True)
        if not valid and self.earlier:
            if not self.earlier & item.keys():
                warnings.warn(
                    f"decode() replaced a bad sample, but finds no field {min(self.earlier)!r} to "
                    "mark it in. Keep the field of split_by_rank(mask=) as it is until decode().",
                    stacklevel=1,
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


def _with_repeats(
    results: Iterator[tuple[Element, Any]],
    decoder: SampleDecoder,
    errors: _ErrorCount,
    masks: _Masks,
    start: Any,
) -> Iterator[Element]:
    """A stream in which the latest good sample, or the first, stands in for each bad one.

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
            again = _attempting(decoder)(_copied(good.item), key, good.origin)
            if isinstance(again, DataError):  # Another crop may meet damage that the first missed.
                again = decoder(_copied(good.item), good.key, good.origin)
            yield Element(masks.mark(again, False), key, good.origin, (start, done))
        before = element.state


def _copied(item: Any) -> dict[Any, Any]:
    """A sample that later stages cannot change by working in place on the one that was yielded."""
    mutable = (np.ndarray, torch.Tensor, list, dict)
    return {name: copy.deepcopy(v) if isinstance(v, mutable) else v for name, v in item.items()}


@dataclass(frozen=True)
class _Replacer:
    plan: Plan
    decoder: SampleDecoder
    threads: int
    errors: _ErrorCount
    masks: _Masks
    specs: Mapping[str, FieldSpec]
    peers: Callable[[int], Ints] | None

    def __call__(self, position: int) -> tuple[int, dict[Any, Any]]:
        """The position and the value of a good sample for `position`, the same in every worker."""
        pass_index, index = divmod(position, self.plan.length)
        pool = self.peers(index) if self.peers else range(self.plan.length)
        start, reach = derive(index) if self.peers else index, min(_NEAR, len(pool))
        tries = _TRIES if reach > 4 * _TRIES else reach
        near = ((derive(position) + attempt) % reach for attempt in range(tries))
        # One bad file may spoil all the neighbours, as a video does the frames of its episode.
        far = (derive(position, attempt) for attempt in range(_TRIES))
        for offset in itertools.chain(near, far):
            other = int(pool[(start + offset) % len(pool)])
            other += pass_index * self.plan.length
            rows = self.plan.select(np.array([other]))
            (item,) = rows.items
            result = _attempting(self.decoder)(item, derive(int(rows.keys[0])), rows.origin(0))
            if not isinstance(result, DataError):
                return other, self.masks.mark(result, False)
        raise self.errors.too_many()


@dataclass(frozen=True)
class _Replaced(Lazy):
    """Decoded samples of an indexed chain, with a good one in place of each bad one."""

    rows: Rows
    positions: Ints
    replacer: _Replacer

    @property
    def by_field(self) -> bool:
        return isinstance(self._decoded(), Record | Linked)

    def _decoded(self) -> Lazy:
        return self.replacer.decoder.of_rows(self.rows, self.replacer.threads)

    def __len__(self) -> int:
        return len(self.positions)

    def slice(self, start: int, stop: int) -> Lazy:
        return _Replaced(self.rows.slice(start, stop), self.positions[start:stop], self.replacer)

    def __iter__(self) -> Iterator[Any]:
        replacer = self.replacer
        attempts = Applied(self.rows, _attempting(replacer.decoder), replacer.threads)
        for result, position in zip(attempts, self.positions.tolist(), strict=True):
            good = replacer.errors.accepts(result)
            yield replacer.masks.mark(result, True) if good else replacer(position)[1]

    def stack(self) -> Any:
        """Decode into the batch, put replacements over the bad rows, then gather the rest."""
        record, replacer = self._decoded(), self.replacer
        record = record.record() if isinstance(record, Linked) else record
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
