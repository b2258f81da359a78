"""The description of a field, which columns, decoders and stages all use."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, fields
from fnmatch import fnmatchcase
from functools import lru_cache
from typing import Any

import numpy as np


@dataclass(frozen=True)
class FieldSpec:
    """What is known of one field's values without reading them. Leave out what is not known.

    Args:
        dtype: The type of the numbers, if the values are numbers or arrays.
        shape: The shape that all values have; `()` for scalars.
        ragged: Whether values may differ in size. Batches then always hold them in a list.
        kind: What `decode` takes the values for: a file extension, or "image".
        classes: The name of each label, if the values are labels.
        whole_dicts: Whether batches list dicts that hold no arrays, as parsed JSON, and do not
            batch their parts.
        categories: The value that each id stands for, if a table reader has numbered them.

    >>> FieldSpec(np.dtype("int64"), (), classes=("cat", "dog")).classes
    ('cat', 'dog')
    """

    dtype: np.dtype[Any] | None = None
    shape: tuple[int, ...] | None = None
    ragged: bool = False
    kind: str = ""
    classes: tuple[str, ...] | None = None
    whole_dicts: bool = False
    categories: tuple[Any, ...] | None = field(default=None, repr=False)

    def __post_init__(self) -> None:
        if self.dtype is not None:  # also accept np.float32 or "float32"
            object.__setattr__(self, "dtype", np.dtype(self.dtype))


UNKNOWN = FieldSpec()
INDEX = FieldSpec(np.dtype(np.int64), ())


def common_spec(specs: Sequence[FieldSpec]) -> FieldSpec:
    """Combine specs into one that is true for values from any of them."""
    agreed = {
        name: getattr(specs[0], name)
        for name in (each.name for each in fields(FieldSpec))
        if len({getattr(spec, name) for spec in specs}) == 1
    }
    kind = next((spec.kind for spec in reversed(specs) if spec.kind), "")
    listed = {n: any(getattr(spec, n) for spec in specs) for n in ("ragged", "whole_dicts")}
    return FieldSpec(**{**agreed, "kind": kind, **listed})


def classes_in(specs: Iterable[FieldSpec]) -> list[str] | None:
    """Return the class names of the first spec that has any, or None."""
    return next((list(spec.classes) for spec in specs if spec.classes), None)


def is_pattern(name: Any) -> bool:
    return isinstance(name, str) and ("*" in name or "?" in name)


@lru_cache(4096)
def is_chosen(name: str, wanted: str) -> bool:
    """Whether `name` equals or matches `wanted`. "*.jpg" matches "jpg" and "left.jpg"."""
    if name == wanted or not is_pattern(wanted) or str(name).startswith("__"):
        return name == wanted
    return any(fnmatchcase(f"{dot}{name}".lower(), wanted.lower()) for dot in ("", "."))


def chosen_fields(wanted: Iterable[str], names: Iterable[str]) -> list[str]:
    """Expand each pattern in `wanted` to the matching `names`. Keep one that matches none."""
    known = dict.fromkeys(names)

    def taken(each: str) -> list[str]:
        is_plain = each in known or not is_pattern(each)
        return [each] if is_plain else [name for name in known if is_chosen(name, each)] or [each]

    return list(dict.fromkeys(name for each in wanted for name in taken(each)))
