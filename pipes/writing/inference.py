"""Infers the schema and the shard size from a few samples, before anything is written.

Nothing here depends on workers, machines or earlier runs, so any shard can be made on its own.
"""

from __future__ import annotations

import itertools
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch
import xxhash
from PIL import Image

from .._util.wording import in_command, option
from ..errors import UsageError
from ..formats.paged.builder import Block
from ..formats.paged.schema import DTYPES, MAX_FIELDS, Field, Schema
from .encoding import BlockEncoder, Preparer, SampleNumber, with_origin, wrong_type
from .images import looks_like_image
from .inputs import IndexedSource, Piece, StreamSource, memory_size, rows_of, snapshot
from .values import (
    FieldError,
    as_array,
    describe,
    field_for,
    has_gaps,
    is_image_list,
    is_json,
    packer,
)
from .workers import worker_map

_SAMPLES = 64
_ENCODED = 16  # encoders are slow
_WORKERS = 4
_BYTES = 64 << 20
_SCALARS = {"int": "int64", "float": "float64", **{name: name for name in DTYPES}}
_RAGGED = {f"ragged {word}": dtype for word, dtype in _SCALARS.items()}
_TYPES = ("str", "bytes", "image", "json", "ragged", "array", "mixed", "nested")


@dataclass(frozen=True)
class Inferred:
    """The schema and the sizes that were inferred from a source's examples."""

    encoder: BlockEncoder
    stored: list[float]
    """The mean bytes that a sample stores in each field."""
    memory_size: float
    """The mean bytes of a sample in memory."""
    digest: str
    """A hash of the examples as they are stored."""
    warnings: frozenset[str]


@dataclass(frozen=True)
class Examples:
    samples: dict[int, dict[str, Any]]
    """The samples by number, after the user's encoders."""
    memory_size: float
    """The mean bytes of a sample in memory."""


def parse_types(types: Mapping[str, str] | None) -> dict[str, tuple[str, bool]]:
    """Parse `types=` into each field's type, and whether the field is optional."""
    if not isinstance(types, Mapping | None):
        raise UsageError(f"types maps field names to types, as in {{'x': 'ragged'}}: not {types!r}")
    parsed = {}
    for name, word in (types or {}).items():
        if not isinstance(word, str) or word.removesuffix("?") not in (
            *_TYPES,
            *_SCALARS,
            *_RAGGED,
        ):
            raise UsageError(
                f"types[{name!r}] is {word!r}. Choose from int, float, {', '.join(_TYPES)}, a "
                "dtype's name, or as in 'ragged float32'. End it with '?' if some samples lack it."
            )
        parsed[name] = word.removesuffix("?"), word.endswith("?")
    return parsed


def read_examples(
    source: IndexedSource | StreamSource, prepare: Preparer, workers: int
) -> Examples:
    samples, total = {}, 0
    most = _ENCODED if prepare.encode else _SAMPLES
    # With workers, this process calls no dataset or encoder: it may crash, or open a file that
    # forked workers would then share.
    with worker_map(partial(_examine, prepare), source, min(workers, _WORKERS)) as examined:
        for index, sample, size in examined(itertools.islice(source.examples(), most)):
            samples[index], total = sample, total + size
            if total > _BYTES and len(samples) >= 4:
                break
    if not samples:
        raise UsageError("write_paged was given no samples")
    return Examples(dict(sorted(samples.items())), total / len(samples))


def infer(
    examples: Examples,
    source: IndexedSource | StreamSource,
    prepare: Preparer,
    types: dict[str, tuple[str, bool]],
    schema: Schema | None,
) -> Inferred:
    """Decide how to store the samples of `source`. They must fit `schema`, if one is given."""
    found = schema or _infer_schema(examples.samples, source, prepare, types)
    optional = frozenset(
        field.name
        for field in found.fields
        if field.type != "fixed" and (source.sparse or types.get(field.name, ("", False))[1])
    )
    plain = BlockEncoder(found, Preparer(None, {}), optional)
    blocks = [plain(Piece.of([sample], index)) for index, sample in examples.samples.items()]
    names = [field.name for field in found.fields]
    if unknown := [name for name in prepare.encode if name not in names]:
        raise UsageError(f"encode names {unknown[0]!r}, but the fields are {names}")
    stored = [
        float(np.mean([len(b.fields[n].data) for b in blocks])) + 8 * (field.type != "fixed")
        for n, field in enumerate(found.fields)
    ]
    digest = xxhash.xxh3_64_hexdigest(b"".join(block.digest() for block in blocks))
    encoder = replace(plain, schema=schema or _mark_images(found, blocks), prepare=prepare)
    warnings = frozenset().union(*(block.warnings for block in blocks)) | {
        f"the field {name!r} is stored as plain arrays, without the {', '.join(vars(value))} of "
        f"its {type(value).__name__}. Put what you need of those in fields of their own."
        for sample in examples.samples.values()
        for name, value in sample.items()
        if isinstance(value, torch.Tensor) and vars(value)
    }
    return Inferred(encoder, stored, examples.memory_size, digest, warnings)


def _examine(
    prepare: Preparer, piece: Piece, current: SampleNumber
) -> tuple[int, dict[str, Any], int]:
    """Read and encode one sample. Return its number, its values and its size in memory."""
    with with_origin(piece, current):
        (raw,) = rows_of(piece, *piece.source.read(piece.start, piece.stop))
        sample = snapshot(prepare(raw))
        for name, value in sample.items():
            _check_storable(name, value)
    return piece.start, sample, max(memory_size(raw), memory_size(sample))


def _check_storable(name: str, value: Any) -> None:
    """Raise for a value that no field type can store, before the value has to be pickled."""
    try:
        if not isinstance(value, Image.Image):
            packer(field_for(name, value))(value)
    except FieldError as error:
        fix = f"Convert it with encode={{{name!r}: fn}}"
        fix = "Leave it out with --fields" if in_command() else fix
        raise FieldError(f"field {name!r} cannot store {error}. {fix}.") from None


def _infer_schema(
    samples: dict[int, dict[str, Any]],
    source: IndexedSource | StreamSource,
    prepare: Preparer,
    types: dict[str, tuple[str, bool]],
) -> Schema:
    first, *_ = samples.values()
    later = [*source.names, *(name for sample in samples.values() for name in sample)]
    names = list(dict.fromkeys([*later, *types] if source.sparse else [*first, *types]))
    if not 0 < len(names) <= MAX_FIELDS or not all(isinstance(name, str) for name in names):
        raise UsageError(f"samples need 1 to {MAX_FIELDS} fields named by strings: {names!r:.200}")
    fields = []
    for name in names:
        values = {index: sample[name] for index, sample in samples.items() if name in sample}
        word, optional = types.get(name, ("", False))
        given = {index: value for index, value in values.items() if value is not None}
        if len(given) < len(values) and not word and all(map(is_json, given.values())):
            word = "json"
        if not word and (name in source.nullable or any(map(has_gaps, given.values()))):
            word = "json"
        if word == "json" and name not in types and not all(map(_fits_json, given.values())):
            word = "nested"
        values = given  # in any other type, None means that the sample lacks the field
        if not values and not optional and name not in later:
            raise UsageError(f"types names {name!r}, but the fields are {list(first)}")
        kind = "" if name in prepare.encode else source.kinds.get(name, "")
        arrays = (v for v in values.values() if getattr(v, "shape", ()))
        dtypes = {found for v in arrays if (found := field_for(name, v).dtype)}
        if source.sparse and not word and len(dtypes) > 1:  # as MDS files may hold
            word = "mixed"
        if not word and kind == "image" and any(isinstance(v, bytes) for v in values.values()):
            word = "image"  # a beton may hold raw pixels among its JPEGs
        field = _declared(name, word, values) if word else _common(name, values)
        if field.type == "fixed" and (optional or (source.sparse and len(values) < len(samples))):
            field = Field(name, "ragged", field.dtype)  # fixed fields cannot mark absence
        if field.type == "nested" and any(map(is_image_list, values.values())):
            kind = kind or "image"
        fields.append(replace(field, kind=field.kind or kind))
    return Schema(tuple(fields))


def _fits_json(value: Any) -> bool:
    return is_json(value.tolist() if isinstance(value, np.ndarray) else value)


def _declared(name: str, word: str, values: dict[int, Any]) -> Field:
    if word in _SCALARS:
        return Field(name, "fixed", _SCALARS[word])
    if word in _RAGGED:
        return Field(name, "ragged", _RAGGED[word])
    if word == "image":
        return Field(name, "bytes", kind="image")
    if word not in ("ragged", "array"):
        return Field(name, word)
    if not values:
        raise UsageError(
            f"the samples that were examined all lack {name!r}, so its dtype is unknown. "
            f"Give that instead, as in {option('types', {name: 'float32?'})}."
        )
    field = _common(name, values, numeric=True)
    return Field(name, "ragged", field.dtype) if word == "ragged" else field


def _common(name: str, values: dict[int, Any], *, numeric: bool = False) -> Field:
    """Infer a field from the first value, widened for other shapes and for floats among ints."""
    field = None
    # An empty list has no dtype of its own, so it must not come first.
    for index, value in sorted(values.items(), key=lambda item: numeric and _is_empty(item[1])):
        with with_origin(Piece.of([value], index)):
            try:
                new = field_for(name, as_array(value) if numeric else value)
            except FieldError as error:
                raise FieldError(
                    f"field {name!r} is declared an array, but is {error}. Try the type 'json'."
                ) from None
            if field is None:
                field = new
            elif field.dtype and new.dtype:
                field = _widened(field, new, value)
            elif (field.type, new.type) == ("json", "nested"):
                field = new
            elif field.type not in ("json", "nested", new.type):
                raise wrong_type(field, value, describe(value))
    return field or Field(name, "bytes")


def _widened(field: Field, new: Field, value: Any) -> Field:
    scalar, new_scalar = (f.type == "fixed" and not f.shape for f in (field, new))
    if scalar != new_scalar:
        raise wrong_type(field, value, describe(value))
    untyped = scalar or (isinstance(value, list | tuple) and len(value))
    if untyped and (field.dtype, new.dtype) == ("int64", "float64"):
        field = replace(field, dtype="float64")
    return field if field.shape == new.shape else Field(field.name, "ragged", field.dtype)


def _is_empty(value: Any) -> bool:
    return isinstance(value, list | tuple) and not value


def _mark_images(schema: Schema, blocks: list[Block]) -> Schema:
    """Set the kind "image" on bytes fields that mostly hold images. A few may be corrupt."""
    fields = list(schema.fields)
    for number, field in enumerate(fields):
        if field.type == "bytes" and not field.kind:
            values = [block.fields[number].data for block in blocks]
            images = [looks_like_image(data.tobytes()) for data in values if len(data)]
            if 2 * sum(images) > len(images):
                fields[number] = replace(field, kind="image")
    return replace(schema, fields=tuple(fields))
