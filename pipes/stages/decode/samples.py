"""Decoding the fields of samples, one sample at a time or straight into a batch."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from ..._util.seeding import Seeder
from ..._util.threads import for_each
from ...codecs import tv_tensors as tv
from ...codecs.decoder import (
    BytesDecoder,
    Decoder,
    allocate,
    checked,
    filled,
    is_bad_data,
    is_encoded,
    open_media,
    present,
)
from ...codecs.extensions import decoder_for
from ...codecs.image.decoder import FullImage, ImageDecoder
from ...codecs.image.read import unpaired
from ...codecs.image.views import ByEpoch, Views
from ...codecs.links import Links
from ...codecs.targets.kinds import Target, target_for
from ...core.bad import raise_if_bad
from ...core.collate import as_list, as_sample, has_tensor_type, is_json_object, to_tensor
from ...core.field import UNKNOWN, FieldSpec
from ...core.lazy import MISSING, Lazy, Record
from ...core.plan import Applied, Origin, Rows
from ...errors import DataError, DecodeError, UsageError
from ...memory import pool
from ...storage.source import UnreadableError

Decoders = Mapping[str, Decoder | ByEpoch | Target | Callable[[Any], Any] | None]
"""What `decode` takes for each field: a decoder, a plain function, or None to leave it alone."""
_PREPARED = 8  # values prepared in a row, while the interpreter is in the processor's caches


@dataclass(frozen=True)
class _Function(BytesDecoder):
    """A plain function as a decoder."""

    releases_gil = True  # Not known, but the libraries that such functions call mostly do.

    fn: Callable[[Any], Any]
    seeder: Seeder

    def decode(self, source: Any, key: int = 0, out: Any = None) -> Any:
        return self.seeder.call(key, super().decode, source)

    def load(self, data: Any) -> Any:
        return self.fn(data)


class SampleDecoder:
    """Decodes each field as the user chose, or else by its declared kind or its extension."""

    def __init__(
        self,
        chosen: Mapping[str, Decoder | Target | Callable[[Any], Any] | None],
        stored: Mapping[str, FieldSpec],
        kinds: Mapping[str, str],
        allow_pickle: bool,
        seed: int,
        tv_tensors: bool = False,
        followed: frozenset[str] = frozenset(),
        drawn: frozenset[str] = frozenset(),
    ) -> None:
        self._followed, self._extended = followed, dict[Any, SampleDecoder]()
        self._chosen, self._stored, self._kinds = chosen, stored, kinds
        self._allow_pickle, self._seed, self._drawn = allow_pickle, seed, drawn
        self._fields: dict[Any, FieldDecoder | None] = {}
        self.links = Links(chosen, self._parser, tv_tensors)
        self.required = list(dict.fromkeys([*chosen, *sorted(self.links.fields)]))
        self._crops = [n for n, d in chosen.items() if crops(d)]

    def field(self, name: Any) -> FieldDecoder | None:
        """The decoder of a field, or None if the field stays as it is."""
        if name not in self._fields:
            self._fields[name] = self._field(name)
        return self._fields[name]

    def _parser(self, name: Any) -> Decoder | None:
        """The decoder of a field as it is stored. A target reads image files itself."""
        kind = self._kinds.get(name, str(name))
        by = str(name) if kind == "gz" and str(name).endswith(".gz") else kind  # as in "json.gz"
        default = decoder_for(by, allow_pickle=self._allow_pickle)
        found = self._chosen.get(name, default)
        if isinstance(found, Target):
            return None if _is_image(default) else default
        if isinstance(found, Decoder | None):
            return found
        return _Function(found, Seeder([found], self._seed, self._drawn))

    def _field(self, name: Any) -> FieldDecoder | None:
        follows, kind = name in self.links.followers, self._kinds.get(name, str(name))
        chosen = follows or name in self._chosen
        decoder = self.links.follower(name) if follows else self._parser(name)
        if name in self.links.images and name not in self._chosen:
            chosen, decoder = True, self.links.images[name]
        if decoder is None:
            return None
        stored = self._stored.get(name, UNKNOWN)
        spec = decoder.spec if isinstance(decoder.spec, FieldSpec) else UNKNOWN
        if decoder.channels_last:  # The axes move, and a clip has one more.
            spec = replace(spec, shape=None)
        # JSON values might stack in one batch and not in the next, so they stay in a list.
        ragged = spec.ragged or (stored.ragged and not chosen and kind.endswith("json"))
        spec = replace(spec, ragged=ragged, kind=spec.kind or stored.kind)
        return FieldDecoder(name, decoder, spec, chosen, self._seed, self.links.tv_tensors)

    def __call__(self, item: Any, key: int, origin: Origin) -> dict[Any, Any]:
        if not isinstance(item, Mapping):
            raise DataError(f"{origin}: decode() takes dicts, not {type(item).__name__}; use map()")
        if self._crops and (targets := self._unnamed_targets(item)):
            return self._with(targets)(item, key, origin)
        decoded = dict(raise_if_bad(item))
        sources = self.links.sources(item)
        for name in (*item, *(name for name in self.required if name not in item)):
            if decode := self.field(name):
                decoded[name] = result = decode(sources.get(name, MISSING), key, origin)
                if name in self._followed and isinstance(decode.decoder, ImageDecoder):
                    self.links.record(name, sources, key ^ self._seed, result)
        return decoded

    def _unnamed_targets(self, item: Mapping[Any, Any]) -> tuple[tuple[Any, Target], ...]:
        """Choose targets for torchvision's masks, boxes and keypoints that have none."""
        names = [name for name in item if name not in self.required and tv.is_target(item[name])]
        if names and len(self._crops) > 1 and not self.links.pairs(self._crops):
            raise UsageError(
                f"decode() crops {self._crops[0]!r} and {self._crops[1]!r} in different ways. Say "
                f"which one {names[0]!r} follows, as in Boxes({self._crops[0]!r}), or give it None."
            )
        return tuple((name, target_for(item[name], self._crops[0])) for name in names)

    def _with(self, targets: tuple[tuple[Any, Target], ...]) -> SampleDecoder:
        if targets not in self._extended:
            others = self._allow_pickle, self._seed, self.links.tv_tensors, self._followed
            chosen = {**self._chosen, **dict(targets)}
            self._extended[targets] = SampleDecoder(
                chosen, self._stored, self._kinds, *others, self._drawn
            )
        return self._extended[targets]

    def of_rows(self, rows: Rows, threads: int) -> Lazy:
        """Decode samples lazily: field by field if `rows` holds them so."""
        items = rows.items
        has_fields = isinstance(items, Record) and items.fields.keys() >= {*self.required}
        if not isinstance(items, Record) or not has_fields or self._followed:
            return Applied(rows, self, threads)
        if self.links.followers or self.links.sounds or self.links.pairs(items.fields):
            return Linked(rows, self, threads)
        return self.by_field(rows, items, threads)

    def by_field(self, rows: Rows, items: Record, threads: int) -> Record:
        fields = dict(items.fields)
        for name, values in items.fields.items():
            if decode := self.field(name):
                own_threads = threads if decode.decoder.releases_gil else 0
                fields[name] = DecodedField(rows.with_items(values), decode, own_threads)
        return Record(fields, len(items))


def crops(decoder: Any) -> bool:
    """Whether `decoder` is an image decoder that crops or resizes."""
    return _is_image(decoder) and not isinstance(getattr(decoder, "base", None), FullImage)


def _is_image(decoder: Any) -> bool:
    return isinstance(decoder, ImageDecoder | Views)


@dataclass(frozen=True)
class Linked(Applied):
    """Decoded samples in which some fields need others, as boxes need the size of their image."""

    by_field = True

    fn: SampleDecoder

    def record(self) -> Record:
        """The samples field by field. This reads the linked fields, each once."""
        items, links = self.rows.items, self.fn.links
        assert isinstance(items, Record)
        paired = (name for pair in links.pairs(items.fields) for name in pair)
        images = {*links.images, *paired, *links.clips, *links.sounds}
        read = {
            name: Results(
                list(values.borrow() if name in images and self.fn.field(name) else values), False
            )
            for name, values in items.fields.items()
            if name in links.fields or name in images
        }
        sources = list(map(links.sources, Record({**read}, len(items))))
        fields = dict(items.fields)
        for name in (*images, *links.followers):
            fields[name] = Results([source.get(name, MISSING) for source in sources], False)
        return self.fn.by_field(self.rows, Record(fields, len(items)), self.threads)

    def stack(self) -> Any:
        return self.record().stack()


@dataclass(frozen=True)
class FieldDecoder:
    """A decoder at work on one field. Its errors name the sample and the field."""

    name: Any
    decoder: Decoder
    spec: FieldSpec
    """The field once it is decoded."""
    chosen: bool
    """Whether the user named the decoder. If not, values that are not encoded stay as they are."""
    seed: int
    tv_tensors: bool

    def __call__(self, value: Any, key: int, origin: Origin) -> Any:
        if not self.chosen and not is_encoded(unpaired(value), arrays=self.decoder.zero_copy):
            return value
        value = open_media(value) if self.decoder.seeks else value
        result = self.guarded(origin, value, self.decoder, value, key ^ self.seed)
        return as_sample(result) if isinstance(result, np.ndarray) else self.typed(result, value)

    def typed(self, result: Any, source: Any) -> Any:
        """An image, or a batch of them, in torchvision's class if it came or is wanted so."""
        source = unpaired(source)
        wanted = (self.tv_tensors or tv.is_tv(source)) and _is_image(self.decoder)
        return tv.wrap(result, "Image", source) if wanted else result

    def guarded(self, origin: Origin, value: Any, fn: Callable[..., Any], *arguments: Any) -> Any:
        """Call `fn`. If `value` is at fault, the error is a DataError; any other keeps its type."""
        try:
            if value is MISSING:
                raise DataError("the sample has no such field")
            return checked(value, fn, *arguments)
        except UnreadableError:
            raise
        except Exception as error:
            where = f"{origin}, field {self.name!r}"
            if not is_bad_data(error):
                error.add_note(f"While decoding {where}. This is not counted as a bad sample.")
                raise
            cause = error if isinstance(error, DataError) else f"{type(error).__name__}: {error}"
            raise DecodeError(f"{where}: {cause}") from error


@dataclass(frozen=True)
class DecodedField(Applied):
    """One field of some rows, decoded when it is read."""

    fn: FieldDecoder

    def _inputs(self) -> Iterator[Any]:
        if self.fn.decoder.seeks:
            return map(open_media, self.rows.items.borrow())
        return self.rows.items.borrow() if self.fn.decoder.zero_copy else iter(self.rows.items)

    def __iter__(self) -> Iterator[Any]:
        first = next(self.slice(0, 1)._inputs(), None) if self.threads and len(self) else None  # type: ignore[attr-defined]
        return Applied.__iter__(replace(self, threads=self._threads_for(first)))

    def _threads_for(self, value: Any) -> int:
        return 0 if not self.threads or self.fn.decoder.is_quick(value) else self.threads

    def stack(self) -> Any:
        return self.decode_all().stack()

    def decode_all(self, errors: dict[int, str] | None = None) -> Lazy:
        """Decode every row. With `errors`, bad rows are noted there and their results are void."""
        field, decoder = self.fn, self.fn.decoder
        values, keys = list(self._inputs()), self.rows.keys.tolist()
        origins = list(self.rows.origins)
        out = _batch_memory(decoder, values)
        in_place = out is not None
        # Each thread gets several runs, so that they all finish at about the same time.
        threads = self._threads_for(values[0]) if values else 0
        run = min(_PREPARED, len(values) // (8 * threads) or 1) if threads else _PREPARED

        def decode_run(number: int) -> None:
            indexes = range(number * run, min(number * run + run, len(values)))
            jobs = [in_place and decoder.prepare(values[i], keys[i] ^ field.seed) for i in indexes]
            for i, job in zip(indexes, jobs, strict=True):
                try:
                    if out is None:
                        values[i] = field(values[i], keys[i], origins[i])
                    else:
                        field.guarded(origins[i], values[i], _finish, job, _row(out, i))
                except DataError as error:
                    if errors is None or isinstance(error, UnreadableError):
                        raise
                    errors.setdefault(i, str(error))

        for_each(decode_run, -(-len(values) // run), threads)
        if out is None:
            is_json = any(is_json_object(field.name, value, field.spec) for value in values[:8])
            return Results(values, field.spec.ragged or is_json)
        return _as_results(field.typed(present(decoder, out, 1), values[0]), field.spec.ragged)


def _batch_memory(decoder: Decoder, values: list[Any]) -> Any:
    """Allocate a batch for the results of `values`. None unless all have one complete spec."""
    specs = list(map(decoder.spec_for, values))
    if not specs or specs.count(spec := specs[0]) < len(specs):
        return None
    parts = [spec] if isinstance(spec, FieldSpec) else spec.values()
    if not all(has_tensor_type(np.dtype(part.dtype)) for part in parts):
        return None
    return allocate(spec, pool.empty, len(values))


def _as_results(batch: Any, ragged: bool) -> Lazy:
    if isinstance(batch, dict):
        parts = {name: _as_results(part, False) for name, part in batch.items()}
        return Record(parts, len(next(iter(parts.values()))))
    return Results(to_tensor(batch) if isinstance(batch, np.ndarray) else batch, ragged)


def _row(memory: Any, index: int) -> Any:
    if isinstance(memory, dict):
        return {name: view[index] for name, view in memory.items()}
    return memory[index, ...]


def _finish(job: Callable[[Any], Any], out: Any) -> None:
    filled(out, job(out))


@dataclass(frozen=True)
class Results(Lazy):
    """The decoded values of one field: a list, or the rows of the batch's tensor."""

    values: list[Any] | torch.Tensor
    ragged: bool

    def __len__(self) -> int:
        return len(self.values)

    def slice(self, start: int, stop: int) -> Lazy:
        return self if stop - start == len(self) else replace(self, values=self.values[start:stop])

    def __iter__(self) -> Iterator[Any]:
        return iter(self.values)

    def stack(self) -> Any:
        if self.ragged:
            return as_list([None if value is MISSING else value for value in self])
        return super().stack() if isinstance(self.values, list) else self.values


def overwrite(results: Lazy, index: int, value: Any) -> None:
    """Put `value` in place of one of the results of `DecodedField.decode_all`."""
    if isinstance(results, Record):
        for name, part in results.fields.items():
            overwrite(part, index, value[name])
        return
    assert isinstance(results, Results)
    is_list = isinstance(results.values, list)
    results.values[index] = value if is_list else as_list([value])[0]
