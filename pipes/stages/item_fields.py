"""Reads one field of a user's list or dataset, without the other fields where possible."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from .._util.arrays import Ints, Keys
from .._util.hf_datasets import label_names, only_column
from ..core.dataset import Column
from ..core.field import UNKNOWN
from ..errors import UsageError


@dataclass(frozen=True)
class _ItemField(Column):
    read_one: Callable[[int], Any]
    spec = UNKNOWN

    def values(self, ids: Ints, keys: Keys) -> Iterator[Any]:
        return (self.read_one(index) for index in ids.tolist())


def column_of(items: Any, name: Any) -> Column:
    """Make a column of `items[i][name]`."""
    if name in (columns := getattr(items, "_columns", {})) and isinstance(columns[name], Column):
        return columns[name]  # type: ignore[no-any-return]
    if name == 1 and _has_plain_targets(items):
        return _ItemField(items.targets.__getitem__)
    items = only_column(items, name)

    def value(index: int) -> Any:
        item = items[index]
        try:
            return item[name]
        except (LookupError, TypeError):
            known = list(item) if hasattr(item, "keys") else f"a {type(item).__name__}"
            raise UsageError(
                f"item {index} has no field {name!r}, but is {known}. Name a key of every dict, "
                "or a place in every tuple."
            ) from None

    return _ItemField(value)


def classes_of(dataset: Any) -> tuple[str, ...] | None:
    """Return a dataset's class names, if any. Synonyms, as in ImageNet, are joined by commas."""
    classes = getattr(dataset, "classes", label_names(dataset))
    if not isinstance(classes, list | tuple | np.ndarray) or not np.iterable(classes):
        return None
    if getattr(dataset, "target_transform", None) is not None:  # it may renumber classes
        return None
    names = tuple(", ".join(map(str, c)) if isinstance(c, tuple) else c for c in classes)
    return names if all(isinstance(name, str) for name in names) else None


def _has_plain_targets(items: Any) -> bool:
    """Whether `items` is a torchvision dataset whose `targets` are its untransformed labels."""
    return (
        getattr(type(items).__getitem__, "__module__", "").startswith("torchvision.")
        and hasattr(items, "targets")
        and getattr(items, "target_transform", None) is None
    )
