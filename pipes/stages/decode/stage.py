"""The decode stage."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from dataclasses import field, replace
from typing import Any, Literal

from numpy.typing import NDArray

from ..._util.arrays import Ints, Keys
from ..._util.threads import fair_share, ordered_map
from ...codecs import Decoder, Mask, is_image
from ...codecs.image.views import ByEpoch
from ...core.dataset import Column, Measure
from ...core.field import common_spec
from ...core.lazy import Lazy
from ...core.plan import Applied, Context, Element, Plan, Rows
from ...errors import UsageError
from ..functions import Map
from ..node import Stage, node
from ..traits import Facts, Traits
from .bad_samples import ErrorCount, attempting
from .field import FieldDecoder
from .following import followed_images, unseen_masks, with_earlier_targets
from .replacing import ReplacedSamples, Replacer, ValidMasks, with_repeats
from .samples import Decoders, SampleDecoder

OnError = Literal["raise", "skip", "replace"]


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
    def facts(self) -> Facts:
        replaces, one_to_one = self.on_error == "replace", self.on_error != "skip"
        return Facts(
            one_to_one=one_to_one,
            keeps_lanes=one_to_one,
            fixed=one_to_one and not replaces,
            replaces=replaces,
            draws=any(decoder.is_random for decoder in self._all_decoders()),
            side_effects=replaces or self.allow_pickle,
        )

    @property
    def functions(self) -> list[Any]:
        return [*super().functions, *(fn for d in self._all_decoders() for fn in d.functions)]

    def _all_decoders(self) -> Iterator[Decoder]:
        for chosen in (self.fields or {}).values():
            if isinstance(chosen, ByEpoch):
                yield from chosen.schedule.values()
            elif isinstance(chosen, Decoder):
                yield chosen

    def _traits(self) -> Traits:
        traits = self.upstream.traits
        if traits.batched:
            raise UsageError("decode() works on samples; put it before batch()")
        followed_images(self.fields or {}, self.upstream)  # raises if a target is ambiguous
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
        if decoder.chosen:  # it may be random
            return super().scan(name, ids, measure)
        decoded = Measure(lambda column, at: measure.of(_DecodedColumn(column, decoder), at))
        return self.upstream.scan(name, ids, decoded)

    def plan(self, ctx: Context) -> Plan:
        plan = self.upstream.plan(self._for_upstream(ctx))
        decoder, threads = self._decoder(ctx), self._threads()
        errors, masks = ErrorCount(self.on_error, self.max_errors, ctx), ValidMasks(self, ctx)
        replacer = Replacer(plan, decoder, threads, errors, masks, self.traits.fields, ctx.peers)

        def select(positions: Ints) -> Rows:
            rows = plan.select(positions)
            if self.facts.replaces:
                return rows.with_items(ReplacedSamples(rows, positions, replacer))
            return rows.with_items(decoder.of_rows(rows, threads))

        return replace(plan, select=select)

    def _stream(self, ctx: Context, pass_index: int, state: Any) -> Iterator[Element]:
        decoder, errors = self._decoder(ctx), ErrorCount(self.on_error, self.max_errors, ctx)
        decode = decoder if self.on_error == "raise" else attempting(decoder)
        start, done = (state or (None, 0)) if self.facts.replaces else (state, 0)
        results = ordered_map(
            lambda element: (element, decode(element.item, element.key, element.origin)),
            self.upstream.stream(self._for_upstream(ctx), pass_index, start),
            self._threads(),
        )
        if self.facts.replaces:
            elements = with_repeats(results, decoder, errors, ValidMasks(self, ctx), start)
            yield from itertools.islice(elements, done, None)
        else:
            yield from (
                element._replace(item=item) for element, item in results if errors.accepts(item)
            )
        if state is None:
            errors.finish()

    def _for_upstream(self, ctx: Context) -> Context:
        """Ask the reader for bad samples and unread values, unless user code would see them."""
        users = [stage for stage in self.upstream.nodes() if stage.functions]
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

    def _threads(self) -> int:
        threads = fair_share() if self.threads is None else self.threads
        return threads if threads > 1 else 0


class _DecodedColumn(Column):
    def __init__(self, stored: Column, decoder: FieldDecoder) -> None:
        self._stored, self._decoder, self.spec = stored, decoder, decoder.spec

    def take(self, ids: Ints, keys: Keys) -> Lazy:
        rows = Rows.of(self._stored.take(ids, keys), keys, "sample {}".format, ids)
        return Applied(rows, self._decoder)
