"""Decoding one field: a value at a time, or straight into a batch."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from ..._util.threads import for_each
from ...codecs import tv_tensors as tv
from ...codecs.decoder import (
    Decoder,
    allocate,
    checked,
    filled,
    is_bad_data,
    is_encoded,
    open_media,
    present,
)
from ...codecs.image.decoder import ImageDecoder
from ...codecs.image.read import unpaired
from ...codecs.image.views import Views
from ...core.collate import as_list, as_sample, has_tensor_type, is_json_object, to_tensor
from ...core.field import FieldSpec
from ...core.lazy import MISSING, Lazy, Record
from ...core.plan import Applied, Origin
from ...errors import DataError, DecodeError
from ...memory import pool
from ...storage.source import UnreadableError

_PREPARED = 8  # values prepared together, while the interpreter is in the CPU's caches


def is_image_decoder(decoder: Any) -> bool:
    return isinstance(decoder, ImageDecoder | Views)


@dataclass(frozen=True)
class FieldDecoder:
    """Applies a decoder to one field. Its errors name the sample and the field."""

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
        """Give images torchvision's class, if they came in it or the user asked for it."""
        source = unpaired(source)
        wanted = (self.tv_tensors or tv.is_tv(source)) and is_image_decoder(self.decoder)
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
        """Decode every row. With `errors`, record bad rows there; their results are undefined."""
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
