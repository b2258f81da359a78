"""The fields of a paged dataset, and the bytes of their values."""

from __future__ import annotations

import json
import math
import struct
from collections.abc import Callable
from dataclasses import asdict, dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..._util.arrays import Bytes
from ...core.collate import BFLOAT16
from .document import natural, require, text
from .nested import parse_nested

PAGE = 32 << 10
MAX_FIELDS = 4096
MAX_AXES = 32
DTYPES: dict[str, np.dtype[Any]] = {
    dtype.name: dtype
    # Not "q" and "Q": numpy's "long long" may be a type of its own, which torch refuses.
    for dtype in (BFLOAT16, *map(np.dtype, [*"?bhi", "i8", *"BHI", "u8", *"efdFD"]))
}


@dataclass(frozen=True)
class Field:
    name: str
    type: str
    """"fixed" or "ragged" for numbers and arrays; otherwise a key of `PARSERS`."""
    dtype: str = ""
    shape: tuple[int, ...] = ()
    kind: str = ""

    @cached_property
    def row_bytes(self) -> int:
        """The size of every value of a fixed field, and 0 for the others."""
        return math.prod(self.shape) * DTYPES[self.dtype].itemsize if self.type == "fixed" else 0

    @property
    def has_runs(self) -> bool:
        """Whether shards may record where the value changes."""
        whole = self.type == "fixed" and not self.shape and DTYPES[self.dtype].kind in "biu"
        return whole or self.type == "str"

    def __str__(self) -> str:
        shape = f" {self.shape}" if self.shape else ""
        words = {"fixed": self.dtype + shape, "ragged": f"ragged {self.dtype}"}
        return words.get(self.type, self.type)

    def to_json(self) -> dict[str, Any]:
        return {**asdict(self), "shape": list(self.shape)}

    @classmethod
    def from_json(cls, entry: Any) -> Field:
        name, type_, dtype, kind = (text(entry[key]) for key in ("name", "type", "dtype", "kind"))
        shape = tuple(map(natural, entry["shape"]))
        numeric = type_ in ("fixed", "ragged")
        require(numeric or type_ in PARSERS, f"unknown type {type_!r:.40}")
        require(dtype in DTYPES if numeric else not dtype, f"unknown dtype {dtype!r:.40}")
        require(len(shape) <= MAX_AXES and all(shape), f"impossible shape of {name!r:.40}")
        return cls(name, type_, dtype, shape, kind)


@dataclass(frozen=True)
class Schema:
    """The fields and the page size, which all shards of a dataset share."""

    fields: tuple[Field, ...]
    page: int = PAGE

    def __str__(self) -> str:
        return ", ".join(f"{field.name}: {field}" for field in self.fields)

    def to_json(self) -> dict[str, Any]:
        return {"page": self.page, "fields": [field.to_json() for field in self.fields]}

    @classmethod
    def from_json(cls, content: Any) -> Schema:
        require(0 < len(content["fields"]) <= MAX_FIELDS, f"not 1 to {MAX_FIELDS} fields")
        fields, page = tuple(map(Field.from_json, content["fields"])), natural(content["page"])
        require(len({field.name for field in fields}) == len(fields), "a field is repeated")
        require(page.bit_count() == 1 and 1 << 12 <= page <= 1 << 24, "impossible page size")
        return cls(fields, page)


def pack_ragged(array: NDArray[Any]) -> bytes:
    return struct.pack(f"<{array.ndim + 1}Q", array.ndim, *array.shape) + array.tobytes()


def ragged_shape(data: Bytes) -> tuple[int, ...]:
    axes = int.from_bytes(data[:8].tobytes(), "little")
    require(axes <= MAX_AXES and 8 * (axes + 1) <= len(data), "the array's shape is damaged")
    return struct.unpack_from(f"<{axes}Q", data.data, 8)


def parse_ragged(dtype: str, data: Bytes) -> Any:
    shape = ragged_shape(data)
    start, size = 8 * (len(shape) + 1), math.prod(shape) * DTYPES[dtype].itemsize
    require(size == len(data) - start, "the array's shape does not match its size")
    array = data[start:].copy().view(DTYPES[dtype]).reshape(shape)
    return array if shape else array.item()


def pack_mixed(array: NDArray[Any]) -> bytes:
    return array.dtype.name.encode().ljust(16, b"\0") + pack_ragged(array)


def _parse_mixed(data: Bytes) -> Any:
    dtype = data[:16].tobytes().rstrip(b"\0").decode()
    require(dtype in DTYPES, "the array's dtype is damaged")
    return parse_ragged(dtype, data[16:])


def _parse_str(data: Bytes) -> str:
    # File names that are not UTF-8 reach Python as lone surrogates.
    return str(data.data, "utf-8", "surrogatepass")


def _parse_json(data: Bytes) -> Any:
    return json.loads(_parse_str(data))


PARSERS: dict[str, Callable[[Bytes], Any] | None] = {
    "bytes": None,
    "str": _parse_str,
    "json": _parse_json,
    "mixed": _parse_mixed,
    "nested": parse_nested,
}
