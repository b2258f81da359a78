"""Applies the keywords of indexed readers: a subset of the fields, an index field and windows."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from .._util.arrays import Ints, Keys
from ..errors import UsageError
from .dataset import Column, Dataset
from .field import INDEX
from .lazy import Lazy, Numbers
from .patched import repeated, with_origin
from .window import Window, windowed


def fields_to_open(fields: Sequence[str] | None, window: Window | None) -> list[str] | None:
    """List the requested fields, and the field that marks the window's episodes."""
    if fields is None:
        return None
    names = [fields] if isinstance(fields, str) else list(fields)
    within = getattr(window, "within", None)
    return [*names, within] if isinstance(within, str) and within not in names else names


def view(
    dataset: Dataset,
    fields: Sequence[str] | None = None,
    index_field: str | None = None,
    window: Window | None = None,
) -> Dataset:
    """Apply the keywords that every indexed reader takes."""
    chosen = with_origin(dataset.only([fields] if isinstance(fields, str) else fields))
    if index_field is not None:
        if index_field in chosen.columns:
            raise UsageError(f"the data has a field {index_field!r}; choose another index_field")
        chosen = replace(chosen, columns={**chosen.columns, index_field: _Positions()})
    return repeated(chosen if window is None else windowed(dataset, chosen, window), dataset)


class _Positions(Column):
    spec = INDEX

    def take(self, ids: Ints, keys: Keys) -> Lazy:
        return Numbers(ids)
