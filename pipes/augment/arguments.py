"""Checks on the arguments of operations. Each returns its argument in one standard form."""

import math
import numbers
from collections.abc import Sequence
from typing import Any, Literal

from .._util import validate
from ..errors import UsageError

Range = tuple[float, float]
Fill = int | Sequence[int]
Interpolation = Literal["nearest", "bilinear", "bicubic"]

_PILLOW_FILTERS = {0: "nearest", 2: "bilinear", 3: "bicubic"}


def number(name: str, value: Any, least: float = -math.inf, most: float = math.inf) -> float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real) or not math.isfinite(value):
        raise UsageError(f"{name} must be a number, not {value!r}")
    if not least <= float(value) <= most:
        raise UsageError(f"{name} must be from {least:g} to {most:g}, not {value!r}")
    return float(value)


def probability(value: Any) -> float:
    return number("p", value, 0, 1)


def pair(name: str, value: Any, least: float = -math.inf, most: float = math.inf) -> Range:
    if not isinstance(value, Sequence) or len(value) != 2:
        raise UsageError(f"{name} must be two numbers, not {value!r}")
    return number(name, value[0], least, most), number(name, value[1], least, most)


def interval(name: str, value: Any, least: float = -math.inf, most: float = math.inf) -> Range:
    low, high = pair(name, value, least, most)
    if low > high:
        raise UsageError(f"{name} must have the smaller number first, not {value!r}")
    return low, high


def around(
    name: str, value: Any, center: float, least: float = -math.inf, most: float = math.inf
) -> Range:
    """Check an interval, given as itself or as the greatest distance from `center`."""
    if isinstance(value, Sequence):
        return interval(name, value, least, most)
    distance = number(name, value, 0, most - center)
    return max(least, center - distance), center + distance


def channels(name: str, value: Any, most: float, counts: Sequence[int]) -> tuple[float, ...]:
    """Check a value that is one number from 0 to `most`, or one for each channel."""
    values = value if isinstance(value, Sequence) else [value]
    if len(values) not in counts:
        raise UsageError(f"{name} must be one number, or one for each channel, not {value!r}")
    return tuple(number(name, part, 0, most) for part in values)


def fill(name: str, value: Any) -> Fill:
    values = channels(name, value, 255, (1, 3, 4))
    if not all(part.is_integer() for part in values):
        raise UsageError(f"{name} takes whole numbers, on the scale of 0 to 255, not {value!r}")
    return int(values[0]) if len(values) == 1 else tuple(map(int, values))


def interpolation(value: Any) -> Any:
    """Return the name of a filter, which may be given as torchvision's or Pillow's constant."""
    name = getattr(value, "value", value)
    name = _PILLOW_FILTERS.get(name, name) if isinstance(name, int) else name
    validate.check_choice("interpolation", name, *_PILLOW_FILTERS.values())
    return name
