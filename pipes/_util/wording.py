"""Words error messages to suit either a Python call or the command line."""

import json
import os
import shlex
from dataclasses import fields
from typing import Any

IN_COMMAND = "SHARDPIPES_IN_COMMAND"
"""An environment variable that is set while a command runs, so its subprocesses see it too."""

_FLAGS = {"types": "type", "storage_options": "storage-option", "no-stacked": "file-per-sample"}


def in_command() -> bool:
    return IN_COMMAND in os.environ


def call_or_command() -> str:
    """Return "command" or "call", whichever the user would have to repeat."""
    return "command" if in_command() else "call"


def option(name: str, value: str | bool | list[str] | dict[str, Any] | None = None) -> str:
    """Format an option as the user would type it: `label_type='name'`, or `--label-type name`."""
    if not in_command():
        return f"{name}={'' if value is None else repr(value)}"
    name = f"no-{name}" if value is False else name
    flag = f"--{_FLAGS.get(name, name.replace('_', '-'))}"
    if isinstance(value, dict):
        value = [f"{k}={v if isinstance(v, str) else json.dumps(v)}" for k, v in value.items()]
    text = ",".join(value) if isinstance(value, list) else value
    if not isinstance(text, str):
        return flag
    return f"{flag} {text!r}" if text in ",." else f"{flag} {shlex.quote(text)}"


def counted(number: int, noun: str, plural: str = "") -> str:
    return f"{number:,} {noun if number == 1 else plural or noun + 's'}"


def typed_repr(value: Any) -> str:
    """Format a dataclass as its constructor call. Checkpoints store this text.

    Leaving defaults out lets later versions add arguments.
    """
    given = [f.name for f in fields(value) if f.repr and getattr(value, f.name) != f.default]
    return f"{type(value).__name__}({', '.join(f'{n}={getattr(value, n)!r}' for n in given)})"
