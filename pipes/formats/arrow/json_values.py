"""Parses the text of Arrow's JSON type, which `datasets` uses for its `Json` feature."""

import json
from collections.abc import Callable
from functools import partial
from typing import Any

import pyarrow as pa

from .schema import is_list

Parser = Callable[[Any], Any]


def json_parser(type: pa.DataType) -> Parser | None:
    """Build a function that parses all JSON in a value of `as_py()`. None if `type` holds none."""
    if isinstance(type, pa.JsonType):
        return _text
    if pa.types.is_map(type):
        inner = json_parser(type.item_type)
        return partial(_pairs, inner) if inner else None
    if is_list(type):
        inner = json_parser(type.value_type)
        return partial(_list, inner) if inner else None
    if pa.types.is_struct(type):
        parsers = {field.name: inner for field in type if (inner := json_parser(field.type))}
        return partial(_struct, parsers) if parsers else None
    return None


def _text(value: str | None) -> Any:
    try:
        return None if value is None else json.loads(value)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"its type is JSON, but {value!r:.80} is not: {error}") from None


def _list(parse: Parser, value: list[Any] | None) -> Any:
    return value and list(map(parse, value))


def _pairs(parse: Parser, value: list[tuple[Any, Any]] | None) -> Any:
    return value and [(key, parse(item)) for key, item in value]


def _struct(parsers: dict[str, Parser], value: dict[str, Any] | None) -> Any:
    return value and value | {name: parse(value[name]) for name, parse in parsers.items()}
