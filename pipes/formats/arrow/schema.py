"""Derives field specs from Arrow types and Hugging Face features, and views Arrow buffers."""

from __future__ import annotations

import json
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from ...core.field import FieldSpec

_MEDIA = {"Image": "image", "Audio": "audio", "Video": "video", "Pdf": "pdf"}
_TENSORS = ("Array2D", "Array3D", "Array4D", "Array5D")


Feature = Mapping[str, Any]
"""The metadata in which `datasets` describes a column beyond its type."""


def features_of(schema: pa.Schema) -> dict[str, Feature]:
    """Return each column's feature. Arrow's own tensor types get an equivalent feature."""
    stored = _features(schema)
    features: dict[str, Feature] = {}
    for field in schema:
        if _is_permuted(field.type):  # pyarrow's own conversions disagree about such values
            raise ValueError(
                f"the tensors of {field.name!r} are stored with permuted axes. Write them from a "
                "contiguous array, or leave the column out."
            )
        feature = stored.get(field.name)
        if isinstance(field.type, pa.FixedShapeTensorType):
            feature = tensor_feature(field.type.shape)
        features[field.name] = feature if isinstance(feature, dict) else {}
    return features


def tensor_feature(shape: Sequence[int]) -> Feature:
    return {"_type": _TENSORS[0], "shape": list(shape)}


def specs_of(schema: pa.Schema) -> dict[str, FieldSpec]:
    features = features_of(schema)
    return {field.name: spec_of(field.type, features[field.name]) for field in schema}


def _features(schema: pa.Schema) -> dict[str, Any]:
    try:
        return dict(json.loads(schema.metadata[b"huggingface"])["info"]["features"])
    except (ValueError, KeyError, TypeError):
        return {}


def spec_of(type: pa.DataType, feature: Feature) -> FieldSpec:
    kind, stored = str(feature.get("_type")), storage_type(type)
    if kind in _MEDIA and pa.types.is_struct(stored) and {"bytes", "path"} <= set(stored.names):
        return FieldSpec(ragged=True, kind=_MEDIA[kind])
    shape: list[int | None] = []
    while is_list(stored):
        shape.append(getattr(stored, "list_size", None))
        stored = stored.value_type
    if not (pa.types.is_integer(stored) or pa.types.is_floating(stored) or stored == pa.bool_()):
        return FieldSpec(ragged=True)
    dtype = np.dtype(stored.to_pandas_dtype())
    if shape and kind in _TENSORS and isinstance(feature.get("shape"), list):
        shape = feature["shape"]
    sizes = tuple(size for size in shape if isinstance(size, int) and size > 0)
    if len(sizes) < len(shape):
        return FieldSpec(dtype if len(shape) == 1 else None, ragged=True)
    names = feature.get("names") if kind == "ClassLabel" else None
    return FieldSpec(dtype, sizes, classes=tuple(map(str, names)) if names else None)


def _is_permuted(type: pa.DataType) -> bool:
    axes = getattr(type, "permutation", None) or []
    return bool(axes != sorted(axes))


def storage_type(type: pa.DataType) -> pa.DataType:
    """Strip an extension type, except JSON, whose text is parsed."""
    return type if isinstance(type, pa.JsonType) else getattr(type, "storage_type", type)


def is_list(type: pa.DataType) -> bool:
    types = pa.types
    return bool(types.is_list(type) or types.is_large_list(type) or types.is_fixed_size_list(type))


def is_time(type: pa.DataType) -> bool:
    types = pa.types
    return bool(types.is_timestamp(type) or types.is_date(type) or types.is_duration(type))


def is_bytes(type: pa.DataType) -> bool:
    return type in (pa.binary(), pa.large_binary())


def offset_type(type: pa.DataType) -> str | None:
    """Return the offsets' dtype for text, bytes or variable-length lists, and else None."""
    if type in (pa.string(), pa.binary()) or pa.types.is_list(type):
        return "i4"
    large = type in (pa.large_string(), pa.large_binary()) or pa.types.is_large_list(type)
    return "i8" if large else None


def has_nulls(array: pa.Array) -> bool:
    """Whether a column of numbers, or of lists of them, has a null at any depth."""
    array = getattr(array, "storage", array)
    return bool(array.null_count) or (is_list(array.type) and has_nulls(array.flatten()))


def as_numbers(array: pa.Array, shape: tuple[int, ...]) -> NDArray[Any] | None:
    """Convert numbers, or lists of them, to one read-only array. None if some are null."""
    count, array = len(array), getattr(array, "storage", array)
    is_even = True
    while is_list(array.type) and not array.null_count:
        if len(array) and not pa.types.is_fixed_size_list(array.type):
            is_even &= not np.diff(np.from_dlpack(array.offsets), 2).any()
        array = array.flatten()
    if array.null_count:
        return None
    if len(array) != count * math.prod(shape) or not is_even:
        raise ValueError(f"its values do not have the declared shape {shape}")
    numbers = stored_numbers(array, np.dtype(array.type.to_pandas_dtype()))
    return np.require(numbers, requirements="A").reshape(count, *shape)


def stored_numbers(array: pa.Array, dtype: np.dtype[Any]) -> NDArray[Any]:
    """View an array's buffer as numbers, ignoring nulls.

    `to_numpy` would import pandas, which costs each process half a second and 25 MB.
    """
    if not len(array):
        return np.empty(0, dtype)
    if storage_type(array.type) == pa.bool_():
        return bits(array, 1).view(dtype)
    return np.frombuffer(array.buffers()[1], dtype, len(array), array.offset * dtype.itemsize)


def as_arrow(numbers: NDArray[Any]) -> pa.Array:
    """View contiguous numbers as an Arrow array. `pa.array` would import pandas."""
    type = pa.from_numpy_dtype(numbers.dtype)
    return pa.Array.from_buffers(type, len(numbers), [None, pa.py_buffer(numbers)])


def bits(array: pa.Array, buffer: int) -> NDArray[np.uint8]:
    """Unpack one of an array's bitmaps to a byte per value."""
    first, stop = array.offset, array.offset + len(array)
    packed = np.frombuffer(array.buffers()[buffer], np.uint8)[first // 8 : -(-stop // 8)]
    return np.unpackbits(packed, bitorder="little")[first % 8 :][: len(array)]
