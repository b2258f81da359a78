"""Checks on arguments and optional packages, with errors that name the fix."""

import importlib
import operator
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any, TypeVar

from ..errors import PipeError, UsageError

F = TypeVar("F", bound=Callable[..., Any])


def check_int(name: str, value: Any, least: int | None = 1, most: int | None = None) -> int:
    """Return `value` as an int, if it is a whole number from `least` to `most`."""
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise UsageError(f"{name} must be a whole number, not {value!r}")
    number = operator.index(value)
    if least is not None and number < least:
        raise UsageError(f"{name} must be at least {least}, not {number}")
    if most is not None and number > most:
        raise UsageError(f"{name} must be at most {most:,}, not {number:,}")
    return number


def check_seed(seed: Any) -> int | None:
    return None if seed is None else check_int("seed", seed, None)


def check_choice(name: str, value: Any, *choices: Any) -> None:
    if value not in choices:
        raise UsageError(f"{name} must be one of {', '.join(map(repr, choices))}, not {value!r}")


def check_callable(name: str, value: F) -> F:
    if not callable(value):
        raise UsageError(f"{name} takes a function, not {value!r}")
    return value


def import_optional(module: str, name: str, purpose: str) -> ModuleType:
    """Import `module`, which the extra `name` installs."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise PipeError(
            f"{purpose} needs the package {module.partition('.')[0]} ({error}). In a clone of "
            f"shardpipes, run: pip install '.[{name}]'"
        ) from error


def is_a(value: Any, module: str, name: str) -> bool:
    """Like `isinstance`, for a class of an optional package. It does not import the package."""
    return isinstance(value, getattr(sys.modules.get(module), name, ()))


def check_batch_operations(name: str, operations: Any) -> list[Any]:
    """Check one or several functions of `(batch, rng)`, and return them as a list."""
    found = list(operations) if isinstance(operations, list | tuple) else [operations]
    for each in found:
        # torchvision's transforms would take the generator for part of the batch, and ignore it.
        foreign = type(each).__module__.startswith("torchvision.")
        if foreign or isinstance(each, type) or not callable(each):
            raise UsageError(
                f"{name} takes batch operations of shardpipes.augment, such as Normalize(...), and "
                f"functions of (batch, rng); not {each!r}. Operations on one image go to a "
                "decoder's then()."
            )
    return found
