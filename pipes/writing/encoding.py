"""Encodes pieces of the writer's input as blocks of stored bytes."""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
from PIL import Image

from .._util.wording import option
from ..core.columns import Blobs
from ..core.lazy import MISSING, Record, TableField
from ..errors import DataError, UsageError
from ..formats.paged.builder import Block, PackedValues
from ..formats.paged.schema import DTYPES, Field, Schema
from .images import image_file
from .inputs import Piece, rows_of, sample_error
from .values import FieldError, as_image, has_gaps, is_json, pack_column, packer

SampleNumber = ctypes.c_int64
"""The number of the current sample. A worker's is in shared memory, to be read after a crash."""


@dataclass(frozen=True)
class Preparer:
    """Turns each of the user's samples into a dict, and applies the user's encoders."""

    names: tuple[str, ...] | None
    encode: Mapping[str, Callable[[Any], Any]]

    def __call__(self, sample: Any) -> dict[str, Any]:
        values = self._named(sample)
        for name, encode in self.encode.items():
            if name in values:
                try:
                    values[name] = encode(values[name])
                except Exception as error:
                    raise FieldError(f"field {name!r}: {type(error).__name__}: {error}") from error
        return values

    def _named(self, sample: Any) -> dict[str, Any]:
        if type(sample) is dict or isinstance(sample, Mapping):
            if self.names is not None and set(self.names) != set(sample):
                raise FieldError(
                    f"it has the fields {list(sample)}. `fields` only names the parts of tuples; "
                    "leave it out."
                )
            return dict(sample)
        names = self.names or getattr(sample, "_fields", None)
        if names is None:
            raise UsageError(
                f"samples are {type(sample).__name__}, not dict. Name their parts, as in "
                'fields=("image", "label").'
            )
        parts = sample if isinstance(sample, tuple | list) else (sample,)
        if len(parts) != len(names):
            raise FieldError(f"it has {len(parts)} parts, and `fields` names {len(names)}")
        return dict(zip(names, parts, strict=True))


@dataclass(frozen=True)
class BlockEncoder:
    """Encodes any piece as a block. It is sent to workers."""

    schema: Schema
    prepare: Preparer
    optional: frozenset[str]
    """The fields that samples may lack. None counts as lacking, except in JSON."""

    def __call__(self, piece: Piece, current: SampleNumber | None = None) -> Block:
        warnings: set[str] = set()
        with with_origin(piece, current) as current:
            columns, samples = piece.source.read(piece.start, piece.stop)
            whole = {
                field.name: PackedValues(np.ascontiguousarray(array).reshape(-1).view(np.uint8))
                for field in self.schema.fields
                if field.name not in self.prepare.encode
                and _fits(field, array := columns.get(field.name))
            }
            if isinstance(samples, Record) and self.prepare.names is None:
                whole |= self._pack_stored(samples)
                rest = {name: each for name, each in samples.fields.items() if name not in whole}
                samples = Record(rest, len(samples)) if rest else None
            fields = [field for field in self.schema.fields if field.name not in whole]
            columns = {name: array for name, array in columns.items() if name not in whole}
            if fields or columns or samples is not None:
                rows = map(self.prepare, rows_of(piece, columns, samples))
                whole |= self._pack(fields, rows, current, warnings)
        values = [whole[field.name] for field in self.schema.fields]
        return Block(piece.start, piece.stop - piece.start, values, frozenset(warnings))

    def _pack_stored(self, samples: Record) -> dict[str, PackedValues]:
        """Pack fields that come straight from files, a column at a time.

        A field with any value that does not fit is left to `_pack`, which names the sample.
        """
        found = {}
        for field in self.schema.fields:
            values = samples.fields.get(field.name)
            if isinstance(values, TableField | Blobs) and field.name not in self.prepare.encode:
                with suppress(DataError, FieldError):
                    found[field.name] = _pack_column(field, values)
        return found

    def _pack(
        self,
        fields: list[Field],
        rows: Iterable[dict[str, Any]],
        current: SampleNumber,
        warnings: set[str],
    ) -> dict[str, PackedValues]:
        packing: list[tuple[Field, Callable[[Any], bytes], list[bytes | None]]]
        packing = [(field, self._packer(field, warnings), []) for field in fields]
        for row in rows:
            for field, pack, packed in packing:
                value = row.pop(field.name, MISSING)
                absent = value is MISSING or (
                    value is None and field.type not in ("json", "nested")
                )
                if absent and field.name not in self.optional:
                    what = "it lacks" if value is MISSING else "it has None in"
                    raise FieldError(f"{what} the field {field.name!r}. {_make_optional(field)}")
                try:
                    packed.append(None if absent else pack(value))
                except FieldError as error:
                    raise wrong_type(field, value, str(error)) from None
            for name in row:
                fix = _make_optional(Field(name, "bytes"))
                raise FieldError(f"it has the unknown field {name!r}. {fix}")
            current.value += 1
        return {field.name: _joined(field, packed) for field, _, packed in packing}

    def _packer(self, field: Field, warnings: set[str]) -> Callable[[Any], bytes]:
        pack = packer(field)

        def pack_file(value: Any) -> bytes:
            value = as_image(value) if field.kind == "image" else value
            if not isinstance(value, Image.Image):
                return pack(value)
            try:
                data, texts = image_file(value)
            except (OSError, ValueError) as error:
                raise DataError(
                    f"the image in field {field.name!r} cannot be stored: {error}"
                ) from error
            warnings.update(f"the field {field.name!r} {text}" for text in texts)
            return data

        return pack_file if field.type == "bytes" else pack


def _pack_column(field: Field, values: TableField | Blobs) -> PackedValues:
    if isinstance(values, TableField) and field.type in ("str", "bytes"):
        found = values.table.stored_bytes(values.name, values.samples, field.type == "str")
        if found is not None:
            return PackedValues(*found)
    return _joined(field, pack_column(field, list(values)))


@contextmanager
def with_origin(piece: Piece, current: SampleNumber | None = None) -> Iterator[SampleNumber]:
    """Turn any error into a DataError that names the sample that was being worked on."""
    current = SampleNumber() if current is None else current
    current.value = piece.start
    try:
        yield current
    except UsageError:
        raise
    except FieldError as error:
        raise DataError(f"sample {current.value}: {error}") from error.__cause__
    except Exception as error:
        raise sample_error(current.value, error) from error


def wrong_type(field: Field, value: Any, description: str) -> FieldError:
    """Make the error for a value that `field` cannot hold, suggesting a type that can."""
    name, arrays = field.name, bool(field.shape) or field.type == "ragged"
    numbers = value if isinstance(value, list | tuple) else [value]
    floats = any(isinstance(number, float | np.floating) for number in numbers)

    def declared(type: str) -> str:
        return option("types", {name: type})

    if has_gaps(value):
        fix = f"Arrays have no nulls: fill them, or store lists with {declared('json')}"
    elif field.dtype and DTYPES[field.dtype].kind in "iu" and floats and "round" not in description:
        fix = f"Declare {declared('ragged ' * arrays + 'float')} for ints among floats"
    elif arrays and field.kind == "image":
        fix = f"Declare {declared('image')} to store each image as a file"
    elif arrays and not isinstance(value, list | tuple):
        fix = f"Declare {declared('ragged')} if shapes vary, 'mixed' if dtypes do"
    elif field.shape:
        fix = f"Declare {declared('ragged')} if lengths vary, 'json' for any numbers"
    else:
        word = "json" if field.type != "json" and is_json(value) else "nested"
        fix = f"Fix the sample, or declare a type that holds all, as in {declared(word)}"
    return FieldError(f"field {name!r} holds {field}, which does not fit {description}. {fix}.")


def _make_optional(field: Field) -> str:
    word = "ragged" if field.shape or field.type == "ragged" else field.dtype or field.type
    declared = option("types", {field.name: f"{word}?"})
    return f"If only some samples have it, end its type with '?': {declared}."


def _fits(field: Field, array: Any) -> bool:
    if array is None or field.type != "fixed":
        return False
    return bool(array.dtype == DTYPES[field.dtype] and array.shape[1:] == field.shape)


def _joined(field: Field, packed: Sequence[bytes | None]) -> PackedValues:
    data = np.frombuffer(b"".join(filter(None, packed)), np.uint8)
    if field.type == "fixed":
        return PackedValues(data)
    return PackedValues(data, np.array([-1 if value is None else len(value) for value in packed]))
