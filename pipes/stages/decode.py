"""The decode stage, and what it does about bad samples."""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from itertools import islice
from typing import Any

import numpy as np

from .._util.arrays import Ints
from .._util.randomness import derive
from .._util.threads import fair_share, ordered_map
from ..codecs.samples import Decoder, SampleDecoder
from ..core.field import FieldSpec
from ..core.lazy import Lazy
from ..core.plan import Applied, Context, Origin, Plan, Rows, Step
from ..errors import DataError, UsageError
from .node import Stage, Traits, node
from .split import SplitByRank

_log = logging.getLogger("shardpipes")
_FREE_ERRORS = 100
_ERROR_SHARE = 0.1
_TRIES = 64  # to find a replacement
_NEAR = 1024  # replacements come from this close, where the bytes are likely at hand


@node
class Decode(Stage):
    name = "decode"
    fields: Mapping[str, Decoder | None] | None = None
    threads: int | None = field(default=None, compare=False)
    on_error: str = "raise"
    seed: int | None = None
    max_errors: int | None = field(default=None, compare=False)
    allow_pickle: bool = False

    @property
    def one_to_one(self) -> bool:
        return self.on_error != "skip"

    def _traits(self) -> Traits:
        traits, chosen = self.upstream.traits, self.fields or {}
        if traits.batched:
            raise UsageError("decode() works on samples; put it before batch()")
        if unknown := sorted(filter(traits.lacks, chosen)):
            raise UsageError(
                f"decode() finds no field {unknown[0]!r}; choose from {sorted(traits.fields)}"
            )
        decoder = self._decoder(Context())
        # What a decoder makes may stack, but JSON must not change type from batch to batch.
        decoded = {
            name: FieldSpec(
                ragged=spec.ragged and name not in chosen and _is_json(traits.kinds, name),
                kind=spec.kind,
            )
            for name, spec in traits.fields.items()
            if decoder.field(name)
        }
        indexed = traits.indexed and self.on_error != "skip"
        return replace(traits, indexed=indexed, fields={**traits.fields, **decoded})

    def plan(self, ctx: Context) -> Plan:
        plan, decoder, threads = self.upstream.plan(ctx), self._decoder(ctx), self._threads()
        replacer = _Replacer(plan, decoder, _Tally(self, ctx), self._as_repeat)

        def select(positions: Ints) -> Rows:
            rows = plan.select(positions)
            if self.on_error == "raise":
                return rows.with_items(decoder.of_rows(rows, threads, self.traits.fields))
            attempts = Applied(rows, _attempting(decoder), threads)
            return rows.with_items(_Replaced(attempts, positions, replacer))

        return replace(plan, select=select)

    def _stream(self, ctx: Context, pass_index: int, state: Any) -> Iterator[Step]:
        decoder, tally = self._decoder(ctx), _Tally(self, ctx)
        decode = decoder if self.on_error == "raise" else _attempting(decoder)
        start, done = (state or (None, 0)) if self.on_error == "replace" else (state, 0)
        results = ordered_map(
            lambda step: (step, decode(step.item, step.key, step.origin)),
            self.upstream.stream(ctx, pass_index, start),
            self._threads(),
        )
        if self.on_error == "replace":
            yield from islice(self._with_repeats(results, decoder, tally, start), done, None)
        else:
            yield from (step._replace(item=item) for step, item in results if tally.accepts(item))
        if state is None:
            tally.finish()

    def _with_repeats(
        self, results: Iterator[tuple[Step, Any]], decoder: SampleDecoder, tally: _Tally, start: Any
    ) -> Iterator[Step]:
        """Repeat the latest good sample, or the first, in place of each bad one.

        The state is the position before that sample, and how many items are out since.
        """
        good, before, done, owed = None, start, 0, 0
        for step, item in results:
            if tally.accepts(item):
                if good is not None:
                    start, done = before, 0
                good, done = step, done + 1
                yield step._replace(item=item, state=(start, done))
            else:
                owed += 1
            while good is not None and owed:
                owed, done = owed - 1, done + 1
                key = derive(good.key, done)
                again = self._as_repeat(decoder(good.item, key, good.origin))
                yield Step(again, key, good.origin, (start, done))
            before = step.state

    def _as_repeat(self, item: dict[Any, Any]) -> dict[Any, Any]:
        split = self.find(SplitByRank)
        return {**item, split.mask: False} if split and split.mask in item else item

    def _decoder(self, ctx: Context) -> SampleDecoder:
        kinds, key = self.upstream.traits.kinds, self.key(ctx, self.seed)
        return SampleDecoder(self.fields or {}, kinds, self.allow_pickle, key)

    def _threads(self) -> int:
        threads = fair_share() if self.threads is None else self.threads
        return threads if threads > 1 else 0


def _is_json(kinds: Mapping[str, str], name: str) -> bool:
    return kinds.get(name, name).endswith("json")


def _attempting(decoder: SampleDecoder) -> Callable[[Any, int, Origin], Any]:
    """Like `decoder`, but a bad sample's error is its result."""

    def attempt(item: Any, key: int, origin: Origin) -> Any:
        try:
            return decoder(item, key, origin)
        except DataError as error:
            return DataError(str(error))  # without the traceback, which holds the sample

    return attempt


class _Tally:
    """Names and counts the bad samples that one worker meets in one iteration."""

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
        cap = self._stage.max_errors
        if self._bad > (_FREE_ERRORS + _ERROR_SHARE * self._seen if cap is None else cap):
            raise self.too_many()
        _log.warning("bad sample %d (%s): %s", self._bad, self._stage.on_error, result)
        return False

    def finish(self) -> None:
        # A worker's share of a tiny dataset may well be its one bad sample.
        if self._bad == self._seen > (self._ctx.workers > 1):
            raise self.too_many()

    def too_many(self) -> DataError:
        return DataError(
            f"{self._bad} of {self._seen} samples are bad. Mend the data or the decoder, or raise "
            f"decode(max_errors=). The latest: {self._latest}"
        )


@dataclass(frozen=True)
class _Replacer:
    plan: Plan
    decoder: SampleDecoder
    tally: _Tally
    as_repeat: Callable[[dict[Any, Any]], dict[Any, Any]]

    def __call__(self, position: int) -> Any:
        """A good sample in place of the one at `position`, the same in whichever worker."""
        pass_index, index = divmod(position, self.plan.length)
        reach = min(_NEAR, self.plan.length)
        for attempt in range(min(_TRIES, reach) if reach > 4 * _TRIES else reach):
            other = (index + (derive(position) + attempt) % reach) % self.plan.length
            rows = self.plan.select(np.array([pass_index * self.plan.length + other]))
            (item,) = rows.items
            result = _attempting(self.decoder)(item, derive(int(rows.keys[0])), rows.origin(0))
            if not isinstance(result, DataError):
                return self.as_repeat(result)
        raise self.tally.too_many()


@dataclass(frozen=True)
class _Replaced(Lazy):
    attempts: Lazy
    positions: Ints
    replacer: _Replacer

    def __len__(self) -> int:
        return len(self.positions)

    def slice(self, start: int, stop: int) -> Lazy:
        return _Replaced(
            self.attempts.slice(start, stop), self.positions[start:stop], self.replacer
        )

    def __iter__(self) -> Iterator[Any]:
        for result, position in zip(self.attempts, self.positions.tolist(), strict=True):
            yield result if self.replacer.tally.accepts(result) else self.replacer(position)

    def prefetch(self) -> bool:
        return self.attempts.prefetch()
