"""The type "nested": values that JSON cannot hold, such as timestamps and lists of images.

A value is stored as JSON text and the bytes that it refers to.
docs/contributing/file-formats.md has the tags.
"""

from __future__ import annotations

import contextlib
import datetime as dt
import importlib
import io
import json
import re
import struct
import zoneinfo
from collections.abc import Callable
from decimal import Decimal
from typing import Any
from uuid import UUID

import numpy as np

from ..._util.arrays import Bytes
from ...core.collate import BFLOAT16, as_sample
from ...errors import UsageError

MAX_DEPTH = 100
_SIZE = struct.Struct("<Q")
_AS_TEXT = {"date": dt.date, "time": dt.time, "decimal": Decimal, "uuid": UUID, "complex": complex}
_NANOSECONDS = re.compile(r"\.\d{9}")


def pack_nested(value: Any, convert: Callable[[Any], Any]) -> bytes:
    """Encode a value. `convert` must turn an unsupported type into a supported one, or raise."""
    attached = io.BytesIO()

    def attach(data: Any) -> list[int]:
        return [attached.tell(), attached.write(data)]

    def tagged(value: Any, depth: int) -> Any:
        if depth > MAX_DEPTH:
            raise RecursionError(f"a value nested more than {MAX_DEPTH} deep")
        match value:
            case np.ma.MaskedArray():
                pass
            case np.str_() | np.bytes_():
                return tagged(value.item(), depth)
            case np.ndarray() | np.generic() if not value.dtype.hasobject:
                is_bfloat16 = value.dtype == BFLOAT16
                np.save(file := io.BytesIO(), value.view(np.uint16) if is_bfloat16 else value)
                return {"bfloat16" if is_bfloat16 else "npy": attach(file.getvalue())}
            case None | bool() | int() | float() | str():
                return value
            case bytes() | bytearray():
                return {"bytes": attach(value)}
            case list():
                return [tagged(item, depth + 1) for item in value]
            case tuple():
                return {"tuple": tagged(list(value), depth)}
            case dict():
                return {"dict": [tagged(list(item), depth) for item in value.items()]}
            case dt.datetime():
                zone = getattr(value.tzinfo, "key", None) or getattr(value.tzinfo, "zone", None)
                return {"datetime": [value.isoformat(), zone]}
            case dt.timedelta():
                microseconds = dt.timedelta.__floordiv__(value, dt.timedelta(microseconds=1))
                return {"timedelta": 1000 * microseconds + getattr(value, "nanoseconds", 0)}
        for tag, kind in _AS_TEXT.items():
            if isinstance(value, kind):
                return {tag: str(value)}
        return tagged(convert(value), depth + 1)

    text = json.dumps(tagged(value, 0), separators=(",", ":")).encode()
    return _SIZE.pack(len(text)) + text + attached.getvalue()


def parse_nested(data: Bytes) -> Any:
    """Decode a value. Raise ValueError if the bytes are not a valid one."""
    start = _SIZE.size + int.from_bytes(data[: _SIZE.size].tobytes(), "little")

    def untagged(tagged: dict[str, Any]) -> Any:
        ((tag, content),) = tagged.items()
        if tag in ("bytes", "npy", "bfloat16"):
            offset, size = content
            if not 0 <= offset <= offset + size <= len(data) - start:
                raise ValueError("it refers to bytes that it lacks")
            stored = data[start + offset :][:size].tobytes()
            return stored if tag == "bytes" else _array(stored, tag)
        return _READERS[tag](content)

    try:
        return json.loads(data[_SIZE.size : start].tobytes(), object_hook=untagged)
    except (TypeError, LookupError, ArithmeticError, AttributeError, EOFError) as error:
        raise ValueError(f"it is no nested value ({error!r})") from error


def _array(stored: bytes, tag: str) -> Any:
    file, npy = io.BytesIO(stored), np.lib.format
    read_header = (
        npy.read_array_header_1_0 if npy.read_magic(file)[0] == 1 else npy.read_array_header_2_0
    )
    shape, is_fortran, dtype = read_header(file)
    flat = np.frombuffer(stored, BFLOAT16 if tag == "bfloat16" else dtype, offset=file.tell())
    array = flat.reshape(shape, order="F" if is_fortran else "C").copy()
    return as_sample(array) if shape else array[()]


def _datetime(content: Any) -> dt.datetime:
    text, zone = content
    value: dt.datetime
    value = (
        _pandas().Timestamp(text) if _NANOSECONDS.search(text) else dt.datetime.fromisoformat(text)
    )
    with contextlib.suppress(zoneinfo.ZoneInfoNotFoundError):  # the offset still gives the moment
        return value.astimezone(zoneinfo.ZoneInfo(zone)) if zone else value
    return value


def _timedelta(nanoseconds: int) -> Any:
    microseconds, rest = divmod(nanoseconds, 1000)
    return _pandas().Timedelta(nanoseconds) if rest else dt.timedelta(microseconds=microseconds)


def _pandas() -> Any:
    try:
        return importlib.import_module("pandas")
    except ImportError as error:
        raise UsageError("only pandas has times with nanoseconds: pip install pandas") from error


_READERS: dict[str, Callable[[Any], Any]] = {
    **_AS_TEXT,
    "date": dt.date.fromisoformat,
    "time": dt.time.fromisoformat,
    "datetime": _datetime,
    "timedelta": _timedelta,
    "tuple": tuple,
    "dict": dict,
}
