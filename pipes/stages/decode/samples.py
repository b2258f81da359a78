"""Choosing the decoder of each field, and decoding the fields of samples together."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from ..._util.seeding import Seeder
from ...codecs import tv_tensors as tv
from ...codecs.decoder import (
    BytesDecoder,
    Decoder,
)
from ...codecs.extensions import decoder_for
from ...codecs.image.decoder import FullImage, ImageDecoder
from ...codecs.image.views import ByEpoch
from ...codecs.links import Links
from ...codecs.targets.kinds import Target, target_for
from ...core.bad import raise_if_bad
from ...core.field import UNKNOWN, FieldSpec
from ...core.lazy import MISSING, Lazy, Record
from ...core.plan import Applied, Origin, Rows
from ...errors import DataError, UsageError
from .field import DecodedField, FieldDecoder, Results, is_image_decoder

Decoders = Mapping[str, Decoder | ByEpoch | Target | Callable[[Any], Any] | None]
"""What `decode` takes for each field: a decoder, a plain function, or None to leave it alone."""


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
        """Choose the decoder for a field's stored bytes. Targets read image files themselves."""
        kind = self._kinds.get(name, str(name))
        by = str(name) if kind == "gz" and str(name).endswith(".gz") else kind  # as in "json.gz"
        default = decoder_for(by, allow_pickle=self._allow_pickle)
        found = self._chosen.get(name, default)
        if isinstance(found, Target):
            return None if is_image_decoder(default) else default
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
        """Decode samples lazily, and field by field if `rows` holds a `Record`."""
        items = rows.items
        has_fields = isinstance(items, Record) and items.fields.keys() >= {*self.required}
        if not isinstance(items, Record) or not has_fields or self._followed:
            return Applied(rows, self, threads)
        if self.links.followers or self.links.sounds or self.links.pairs(items.fields):
            return LinkedFields(rows, self, threads)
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
    return is_image_decoder(decoder) and not isinstance(getattr(decoder, "base", None), FullImage)


@dataclass(frozen=True)
class LinkedFields(Applied):
    """Decoded samples in which some fields need others, as boxes need the size of their image."""

    by_field = True

    fn: SampleDecoder

    def record(self) -> Record:
        """Convert to a `Record`. This reads each linked field once."""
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
