"""Formats calls and their arguments, for `repr(pipe)`, errors and checkpoints."""

import dataclasses
import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any


def typed_call(method: Callable[..., Any], arguments: Mapping[str, Any]) -> str:
    """Format a call of `method`, without the arguments that have their default values."""
    defaults = {p.name: p.default for p in inspect.signature(method).parameters.values()}
    given = [n for n in defaults if n in arguments and arguments[n] is not defaults[n]]
    given += [n for n in arguments if n not in defaults]
    return f"{method.__name__}({', '.join(f'{n}={show(arguments[n])}' for n in given)})"


def call_text(name: str, stage: Any, shown: Callable[[dataclasses.Field[Any]], bool]) -> str:
    """Format a dataclass as a call of `name`, with the `shown` fields that are not defaults."""
    arguments = [
        ("" if f.default is dataclasses.MISSING else f"{f.name}=") + show(value)
        for f in dataclasses.fields(stage)
        if shown(f) and (value := getattr(stage, f.name)) is not f.default and value != f.default
    ]
    return f"{name}({', '.join(arguments)})"


def is_ours(value: Any) -> bool:
    """Whether a value's class is from shardpipes, so its `repr` is complete.

    Checkpoints rely on this result.
    """
    return type(value).__module__.partition(".")[0] == __name__.partition(".")[0]


def show(value: Any) -> str:
    """Format a value as text that is the same in every process."""
    if isinstance(value, Mapping):
        return "{" + ", ".join(f"{name!r}: {show(part)}" for name, part in value.items()) + "}"
    if isinstance(value, functools.partial):
        return show(value.func)
    if is_ours(value) or isinstance(value, str | int | float | tuple | list | None):
        return repr(value)
    return str(getattr(value, "__name__", type(value).__name__))
