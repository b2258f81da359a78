"""Parsers for the built-in MDS encodings. Bad bytes raise ValueError."""

from __future__ import annotations

import decimal
import json
import math
import pickle
import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..._util.arrays import Bytes, starts_of

# An array names its dtype by one byte: the width in bits, plus 1 if signed, or 2 if float.
_DTYPES = {
    8 * size + code: np.dtype(f"<{kind}{size}")
    for code, kind in enumerate("uif")
    for size in (1, 2, 4, 8)
    if (kind, size) != ("f", 1)
}
_SCALARS = {dtype.name: dtype for dtype in _DTYPES.values()}
_ALIKE = {"png": "jpeg", **dict.fromkeys(["jpegarray", "list[jpeg]", "list[png]"], "jpeg_array")}
_OTHER_COLOURS = ("CMYK", "YCbCr", "HSV", "LAB")  # as bare arrays they would pass for RGBA or RGB


@dataclass(frozen=True)
class Fixed:
    dtype: np.dtype[Any]
    shape: tuple[int, ...] = ()

    @property
    def size(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


@dataclass(frozen=True)
class Variable:
    parse: Callable[[Bytes], Any] | None = None
    kind: str = ""
    size: None = None


def encoding_named(text: str) -> Fixed | Variable | None:
    if text == "int" or text in _SCALARS:
        return Fixed(_SCALARS.get(text, _SCALARS["int64"]))
    if text in _VARIABLE or re.fullmatch(r"jpeg:\d*", text):
        return _VARIABLE[text.partition(":")[0]]
    array = re.fullmatch(r"ndarray(?::(\w+)?(?::((?: *\d{1,10} *,){0,31} *\d{1,10}))?)?", text)
    if not array or (array[1] and array[1] not in _SCALARS):
        return None
    dtype = _SCALARS.get(array[1])
    shape = tuple(map(int, array[2].split(","))) if array[2] else None
    if shape and not all(shape):
        return None
    if dtype is not None and shape:
        return Fixed(dtype, shape)
    return Variable(partial(_array, dtype, shape))


def value_type(text: str) -> object:
    """Return a key that is equal for encodings that differ only in the type of their numbers."""
    if isinstance(encoding := encoding_named(text), Fixed):
        return encoding.shape
    name = text.partition(":")[0]
    return _ALIKE.get(name, name)


def _numbers(data: Bytes, count: int, dtype: str = "<u4") -> tuple[list[int], Bytes]:
    """Read the first `count` numbers. Return them and the remaining bytes."""
    size = count * np.dtype(dtype).itemsize
    if size > len(data):
        raise ValueError("the value is cut short")
    return np.frombuffer(data[:size], dtype).tolist(), data[size:]


def _array(dtype: np.dtype[Any] | None, shape: Any, data: Bytes) -> NDArray[Any]:
    if dtype is None:
        (code,), data = _numbers(data, 1, "u1")
        if code not in _DTYPES:
            raise ValueError(f"{code} is the code of no dtype")
        dtype = _DTYPES[code]
    if shape is None:
        (code,), data = _numbers(data, 1, "u1")
        shape, data = _numbers(data, code >> 2, f"<u{1 << (code & 3)}")
    if math.prod(shape) * dtype.itemsize != len(data):
        raise ValueError(f"{len(data)} bytes are no {dtype} array of shape {tuple(shape)}")
    return np.frombuffer(data, dtype).reshape(shape).copy()


def _pixels(data: Bytes) -> NDArray[Any]:
    from PIL import Image

    (width, height, length), data = _numbers(data, 3)
    mode, data = _text(data[:length]), data[length:]
    if mode not in Image.MODES or not 0 < width * height <= 8 * len(data):
        raise ValueError(f"{len(data)} bytes are no {mode[:20]!r} image of {width} by {height}")
    if mode == "RGB":
        return data.reshape(height, width, 3).copy()
    image = Image.frombytes(mode, (width, height), data.tobytes())
    return np.array(image.convert("RGB") if mode in _OTHER_COLOURS else image)


def _list(parse: Callable[[Bytes], Any], unused: int, data: Bytes) -> list[Any]:
    (count,), data = _numbers(data[unused:], 1)
    sizes, data = _numbers(data, count)
    if sum(sizes) != len(data):
        raise ValueError(f"{len(data)} bytes are not the {sum(sizes)} that its list announces")
    starts = starts_of(sizes).tolist()
    return [parse(data[start : start + size]) for start, size in zip(starts, sizes, strict=False)]


def _text(data: Bytes) -> str:
    return str(data.data, "utf-8")


def _from_text(parse: Callable[[str], Any], data: Bytes) -> Any:
    try:
        return parse(_text(data))
    except decimal.InvalidOperation:
        raise ValueError("the value is no decimal number") from None


def _unpickle(data: Bytes) -> Any:
    try:
        return pickle.loads(data.tobytes())
    except Exception as error:
        raise ValueError(f"it cannot be unpickled: {error!r}") from error


_VARIABLE = {
    "bytes": Variable(),
    "str": Variable(_text),
    "json": Variable(partial(_from_text, json.loads)),
    "str_int": Variable(partial(_from_text, int)),
    "str_float": Variable(partial(_from_text, float)),
    "str_decimal": Variable(partial(_from_text, decimal.Decimal)),
    "pkl": Variable(_unpickle),
    "jpeg": Variable(kind="image"),
    "png": Variable(kind="image"),
    "pil": Variable(_pixels, kind="image"),
    "jpeg_array": Variable(partial(_list, bytes, 0), "image"),
    "jpegarray": Variable(partial(_list, bytes, 0), "image"),
    "list[jpeg]": Variable(partial(_list, bytes, 4), "image"),
    "list[png]": Variable(partial(_list, bytes, 4), "image"),
    "list[pil]": Variable(partial(_list, _pixels, 4), "image"),
}
