"""Decoding samples, one at a time or straight into a batch."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from .._util.threads import for_each
from ..core.collate import as_list, as_sample, collate
from ..core.field import UNKNOWN, FieldSpec
from ..core.lazy import MISSING, Lazy, Record
from ..core.plan import Applied, Origin, Rows
from ..errors import DataError
from ..memory import pool
from . import ImageDecoder, decoder_for

Decoder = Callable[[Any], Any] | ImageDecoder
_ENCODED = (bytes, bytearray, memoryview)
_PREPARED = 8  # images prepared in a row; on threads, short turns at the GIL do better


class SampleDecoder:
    """Decodes each field as the user chose, or else by its declared kind or its extension."""

    def __init__(
        self,
        chosen: Mapping[str, Decoder | None],
        kinds: Mapping[str, str],
        allow_pickle: bool,
        seed: int,
    ) -> None:
        self._chosen, self._kinds, self._allow_pickle = chosen, kinds, allow_pickle
        self._seed = seed
        self._fields: dict[Any, _FieldDecoder | None] = {}

    def field(self, name: Any) -> _FieldDecoder | None:
        if name not in self._fields:
            decoder = self._chosen.get(name)
            if name not in self._chosen:
                kind = self._kinds.get(name, str(name))
                decoder = decoder_for(kind, allow_pickle=self._allow_pickle)
            self._fields[name] = (
                None
                if decoder is None
                else _FieldDecoder(name, decoder, name in self._chosen, self._seed)
            )
        return self._fields[name]

    def __call__(self, item: Any, key: int, origin: Origin) -> dict[Any, Any]:
        if not isinstance(item, Mapping):
            raise DataError(f"{origin}: decode() takes dicts, not {type(item).__name__}; use map()")
        decoded = dict(item)
        for name in (*item, *(name for name in self._chosen if name not in item)):
            if decode := self.field(name):
                decoded[name] = decode(item.get(name, MISSING), key, origin)
        return decoded

    def of_rows(self, rows: Rows, threads: int, specs: Mapping[str, FieldSpec]) -> Lazy:
        items = rows.items
        if not isinstance(items, Record) or not self._chosen.keys() <= items.fields.keys():
            return Applied(rows, self, threads)
        fields = dict(items.fields)
        for name, values in items.fields.items():
            decode = self.field(name)
            if decode and isinstance(decode.decoder, ImageDecoder):
                fields[name] = _Images(rows.with_items(values), decode, threads)
            elif decode:
                kind = _Listed if specs.get(name, UNKNOWN).ragged else Applied
                fields[name] = kind(rows.with_items(values), decode, threads * decode.is_user_code)
        return Record(fields, len(items))


@dataclass(frozen=True)
class _FieldDecoder:
    name: Any
    decoder: Decoder
    chosen: bool
    seed: int

    @property
    def is_user_code(self) -> bool:
        """The built-in decoders of other things than images hold the GIL: threads slow them."""
        return type(self.decoder).__module__.partition(".")[0] != __name__.partition(".")[0]

    def __call__(self, value: Any, key: int, origin: Origin) -> Any:
        if not self.chosen and not self._is_encoded(value):
            return value
        return self.with_origin(origin, value, self._decode, value, key ^ self.seed)

    def with_origin(
        self, origin: Origin, value: Any, fn: Callable[..., Any], *arguments: Any
    ) -> Any:
        """Call `fn`, and make any error of it a DataError that names the sample and this field."""
        try:
            if value is MISSING:
                raise DataError("the sample has no such field")
            return fn(*arguments)
        except Exception as error:
            cause = error if isinstance(error, DataError) else f"{type(error).__name__}: {error}"
            raise DataError(f"{origin}, field {self.name!r}: {cause}") from error

    def _is_encoded(self, value: Any) -> bool:
        if isinstance(value, list) and value:
            return all(map(self._is_encoded, value))
        if isinstance(self.decoder, ImageDecoder) and isinstance(value, np.ndarray):
            return bool(value.dtype == np.uint8)
        return isinstance(value, _ENCODED)

    def _decode(self, value: Any, key: int) -> Any:
        decoder = self.decoder
        if isinstance(decoder, ImageDecoder):
            if _is_clip(value):  # one key, so that all its frames are cropped alike
                return collate([self._decode(frame, key) for frame in value])
            return decoder(value, key)
        if isinstance(value, list) and value and self._is_encoded(value):
            return [decoder(part) for part in value]
        value = decoder(value)
        return as_sample(value) if isinstance(value, np.ndarray) else value


def _is_clip(value: Any) -> bool:
    return isinstance(value, list) or getattr(value, "ndim", 0) == 4


class _Listed(Applied):
    def stack(self) -> Any:
        return as_list([None if value is MISSING else value for value in self])


@dataclass(frozen=True)
class _Images(Applied):
    fn: _FieldDecoder

    def _inputs(self) -> Iterator[Any]:
        return self.rows.items.borrow()

    def stack(self) -> Any:
        field, decoder = self.fn, self.fn.decoder
        assert isinstance(decoder, ImageDecoder)
        if decoder.shape is None or any(map(_is_clip, values := list(self._inputs()))):
            return super().stack()
        keys, origins = (self.rows.keys ^ np.uint64(field.seed)).tolist(), list(self.rows.origins)
        out = pool.empty((len(self), *decoder.shape, 3), np.uint8)
        run = 1 if self.threads else _PREPARED

        def decode_run(number: int) -> None:
            indexes = range(number * run, min(number * run + run, len(out)))
            for index, job in [(i, decoder.prepare(values[i], keys[i])) for i in indexes]:
                field.with_origin(origins[index], values[index], job, out[index])

        for_each(decode_run, -(-len(out) // run), self.threads)
        return torch.from_numpy(out).permute(0, 3, 1, 2)
