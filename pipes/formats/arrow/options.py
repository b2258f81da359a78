"""The options with which table readers turn columns into numbers."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from ..._util.validate import check_choice
from ...errors import UsageError

FillNulls = Mapping[str, Any] | float
Categories = Mapping[str, Iterable[Any] | None] | Sequence[str]
Timestamps = Literal["s", "ms", "us", "ns"]


@dataclass(frozen=True)
class TableOptions:
    fills: Mapping[str, Any]
    default_fill: float | None
    """The fill value for numeric columns that have no entry in `fills`."""
    categories: Mapping[str, tuple[Any, ...] | None]
    """For each column, the values of ids 0, 1, 2..., or None to collect them from the files."""
    timestamps: Timestamps | None

    @staticmethod
    def of(
        fill_nulls: FillNulls | None, categories: Categories | None, timestamps: Timestamps | None
    ) -> TableOptions:
        """Check a reader's arguments."""
        check_choice("timestamps", timestamps, None, "s", "ms", "us", "ns")
        named = fill_nulls if isinstance(fill_nulls, Mapping) else {}
        fills = {name: _plain(value) for name, value in named.items()}
        default = None if isinstance(fill_nulls, Mapping) else _plain(fill_nulls)
        if not isinstance(default, int | float | None) or not all(
            isinstance(value, int | float | str | bytes) or value == [] for value in fills.values()
        ):
            raise UsageError(
                "fill_nulls takes a number, or a dict with a number, a text or [] for some "
                f"columns; not {fill_nulls!r:.80}"
            )
        if not isinstance(categories, Mapping):
            names = [categories] if isinstance(categories, str) else categories or ()
            categories = dict.fromkeys(names)
        listed = {name: _listed(name, values) for name, values in categories.items()}
        return TableOptions(fills, default, listed, timestamps)

    def __bool__(self) -> bool:
        return bool(self.names or self.timestamps or self.default_fill is not None)

    @property
    def names(self) -> list[str]:
        return [*self.fills, *self.categories]


def _plain(value: Any) -> Any:
    return value.tolist() if isinstance(value, np.generic | np.ndarray) else value


def _listed(name: str, values: Any) -> tuple[Any, ...] | None:
    if values is None:
        return None
    is_ordered = isinstance(values, Iterable) and not isinstance(values, str | set | frozenset)
    listed = tuple(map(_plain, _plain(values))) if is_ordered else ()
    if not listed or not all(isinstance(value, str | int | None) for value in listed):
        raise UsageError(
            f"the categories of {name!r} must be a list of texts or integers, not {values!r:.80}"
        )
    if len(set(listed)) < len(listed):
        raise UsageError(f"the categories of {name!r} list a value twice; give each one id")
    return listed


NO_OPTIONS = TableOptions({}, None, {}, None)
