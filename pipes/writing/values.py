"""Converts single Python values to their stored bytes."""

import contextlib
import json
import struct
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image

from .._util.hf_datasets import embedded_bytes
from ..core.collate import BFLOAT16, keeps_integers, to_array
from ..formats.paged.nested import MAX_DEPTH, pack_nested
from ..formats.paged.schema import DTYPES, MAX_AXES, Field, pack_mixed, pack_ragged
from .images import image_file, looks_like_image

_NAMES = {dtype: name for name, dtype in DTYPES.items()}
_PLAIN = {"int64": (int, "<q"), "float64": (float, "<d"), "bool": (bool, "?")}


class FieldError(Exception):
    """A value that its field cannot hold. The message says what the value is."""


def field_for(name: str, value: Any) -> Field:
    """Infer the narrowest field that holds `value`."""
    if isinstance(value, str):
        return Field(name, "str")
    if isinstance(embedded_bytes(value), bytes | bytearray | memoryview | Image.Image):
        return Field(name, "bytes")
    if value is None or isinstance(value, dict | list | tuple):
        return Field(name, "json" if is_json(value) else "nested")
    try:
        array = as_array(value)
    except FieldError:
        return Field(name, "nested")
    if not array.size:
        return Field(name, "ragged", _NAMES[array.dtype])
    return Field(name, "fixed", _NAMES[array.dtype], array.shape)


def packer(field: Field) -> Callable[[Any], bytes]:
    """Return a function that packs a value for `field` into bytes, or raises FieldError."""
    if field.type == "fixed" and not field.shape and field.dtype in _PLAIN:
        plain, layout = _PLAIN[field.dtype]
        return partial(_pack_plain, field, plain, struct.Struct(layout).pack)
    if field.type == "fixed":
        return partial(_pack_array, field, DTYPES[field.dtype])
    if field.dtype:
        return partial(_pack_numbers, field)
    if field.type == "mixed":
        return lambda value: pack_mixed(as_array(value))
    packers = {"bytes": _pack_bytes, "str": _pack_str, "json": _pack_json, "nested": _pack_nested}
    return packers[field.type]


def is_json(value: Any) -> bool:
    with contextlib.suppress(FieldError):
        return not isinstance(value, np.ndarray) and bool(_pack_json(value))
    return False


def is_image_list(value: Any) -> bool:
    """Whether a value is a list of PIL images or of image files."""
    parts = map(embedded_bytes, value) if isinstance(value, list | tuple) and value else [None]
    files = (
        isinstance(p, Image.Image) or (type(p) is bytes and looks_like_image(p)) for p in parts
    )
    return all(files)


def pack_column(field: Field, values: list[Any]) -> list[bytes]:
    """Pack many values that are all present, or raise FieldError."""
    kinds = set(map(type, values))
    if kinds == {bytes} and field.type == "bytes":
        return values
    if kinds == {str} and field.type == "str":
        return [text.encode("utf-8", "surrogatepass") for text in values]
    if not kinds <= {np.ndarray, list, dict} or field.type == "bytes":
        raise FieldError("values of other types")
    return list(map(packer(field), values))


def as_array(value: Any) -> NDArray[Any]:
    """Convert a number, array or tensor to an array of a dtype that can be stored."""
    try:
        array = to_array(value.cpu()) if isinstance(value, torch.Tensor) else np.asarray(value)
    except (TypeError, ValueError) as error:
        raise FieldError(f"{describe(value)} ({error})") from error
    if not array.dtype.isnative:
        array = array.astype(array.dtype.newbyteorder("="))
    if array.dtype not in _NAMES or array.ndim > MAX_AXES or isinstance(value, np.ma.MaskedArray):
        raise FieldError(describe(value))
    if isinstance(value, list | tuple) and not keeps_integers(value, array):
        raise FieldError("a list with an integer that a float would round")
    return array


def has_gaps(value: Any) -> bool:
    """Whether this is a list with None in it, which no array can hold."""
    return isinstance(value, list) and any(item is None for item in value)


def describe(value: Any) -> str:
    if isinstance(value, np.ndarray | torch.Tensor):
        return f"{type(value).__name__} of {value.dtype} {tuple(value.shape)}"
    if has_gaps(value):
        return "a list with None in it"
    brief = value is None or isinstance(value, float | np.number | str)
    small = isinstance(value, int) and value.bit_length() < 128
    return f"{type(value).__name__} {value!r:.40}" if brief or small else type(value).__name__


def _pack_plain(field: Field, plain: Any, pack: Callable[[Any], bytes], value: Any) -> bytes:
    if type(value) is plain and (plain is not int or -(1 << 63) <= value < 1 << 63):
        return pack(value)
    return _pack_numbers(field, value)


def _pack_array(field: Field, dtype: np.dtype[Any], value: Any) -> bytes:
    if type(value) is np.ndarray and value.dtype == dtype and value.shape == field.shape:
        return value.tobytes()
    return _pack_numbers(field, value)


def _pack_numbers(field: Field, value: Any) -> bytes:
    array, dtype = as_array(value), DTYPES[field.dtype]
    if field.type == "fixed" and array.shape != field.shape:
        raise FieldError(describe(value))
    if array.dtype != dtype:
        # Python's numbers have no width of their own; an array's dtype is never changed.
        if array.ndim and not isinstance(value, list | tuple):
            raise FieldError(describe(value))
        array = _convert(array, dtype, value)
    return array.tobytes() if field.type == "fixed" else pack_ragged(array)


def _convert(array: NDArray[Any], dtype: np.dtype[Any], value: Any) -> NDArray[Any]:
    """Convert `array` to `dtype`, unless that loses a digit or turns a float or a bool to int."""
    old, new = ("f" if d == BFLOAT16 else d.kind.replace("u", "i") for d in (array.dtype, dtype))
    if old + new in ("ii", "if", "ff", "cc") or not array.size:
        with np.errstate(all="ignore"):
            converted = array.astype(dtype)
        pairs = zip(array.ravel().tolist(), converted.ravel().tolist(), strict=True)
        if all(a == b or (a != a and b != b) for a, b in pairs):
            return converted
    raise FieldError(describe(value))


def as_image(value: Any) -> Any:
    """Convert an array of pixels to a PIL image. Return any other value unchanged."""
    if not (isinstance(value, np.ndarray) and value.size and value.ndim > 1):
        return value
    deep = value.dtype in (np.uint16, np.int32, np.float32) and value.ndim == 2
    plain = value.dtype == np.uint8 and value.shape[2:] in ((), (3,), (4,))
    return Image.fromarray(value) if deep or plain else value


def pack_image(value: Any) -> bytes:
    """Return an image file's bytes as given, or encode pixels losslessly."""
    image = as_image(value)
    return image_file(image)[0] if isinstance(image, Image.Image) else _pack_bytes(image)


def _pack_bytes(value: Any) -> bytes:
    if not isinstance(data := embedded_bytes(value), bytes | bytearray | memoryview):
        raise FieldError(describe(value))
    return bytes(data)


def _pack_str(value: Any) -> bytes:
    if not isinstance(value, str):
        raise FieldError(describe(value))
    return value.encode("utf-8", "surrogatepass")


def _pack_json(value: Any) -> bytes:
    if isinstance(value, np.ndarray) and value.dtype.kind in "biuf":
        value = value.tolist()  # a table gives lists as arrays unless they hold nulls
    return _pack_str(json.dumps(_plain(value, 0), ensure_ascii=False, separators=(",", ":")))


def _pack_nested(value: Any) -> bytes:
    def convert(part: Any) -> Any:
        if isinstance(part, Image.Image):
            return image_file(part)[0]
        if isinstance(part, torch.Tensor):
            return as_array(part)
        if type(part) is memoryview or (type(part) is np.ndarray and part.dtype == object):
            return part.tobytes() if type(part) is memoryview else part.tolist()
        raise FieldError(describe(part) + " inside a list or dict" * (part is not value))

    try:
        return pack_nested(value, convert)
    except RecursionError as error:
        raise FieldError(str(error)) from None


def _plain(value: Any, depth: int) -> Any:
    """Convert `value` to JSON's types. Unlike `json`, refuse to turn keys into strings."""
    if value is None or isinstance(value, str | int | float):
        return value
    if isinstance(value, np.integer | np.float16 | np.float32 | np.bool_):
        return value.item()
    if depth >= MAX_DEPTH:
        raise FieldError(f"a value nested more than {MAX_DEPTH} deep")
    if isinstance(value, list | tuple):
        return [_plain(item, depth + 1) for item in value]
    if not isinstance(value, dict):
        raise FieldError(describe(value) + " inside a list or dict" * bool(depth))
    if not all(isinstance(key, str) for key in value):
        raise FieldError("a dict with a key that is not a string")
    return {key: _plain(item, depth + 1) for key, item in value.items()}
