"""Pieces of messages that read well from Python and from a command."""

from contextvars import ContextVar
from dataclasses import fields
from typing import Any

IN_COMMAND = ContextVar("in_command", default=False)


def option(name: str, value: str | bool | list[str] | None = None) -> str:
    """An option as the user would type it: `label_type='name'`, or `--label-type name`."""
    if not IN_COMMAND.get():
        return f"{name}={'' if value is None else repr(value)}"
    flag = f"--{'no-' * (value is False)}{name.replace('_', '-')}"
    text = ",".join(value) if isinstance(value, list) else value
    return f"{flag} {text}" if isinstance(text, str) else flag


def counted(number: int, noun: str, plural: str = "") -> str:
    return f"{number:,} {noun if number == 1 else plural or noun + 's'}"


def typed_repr(value: Any) -> str:
    """A dataclass as it is typed. Checkpoints hold this text.

    Leaving defaults out lets later versions add arguments.
    """
    given = [f.name for f in fields(value) if f.repr and getattr(value, f.name) != f.default]
    return f"{type(value).__name__}({', '.join(f'{n}={getattr(value, n)!r}' for n in given)})"
