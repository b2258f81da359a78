"""The fields that a LeRobot dataset adds to its tables, or changes."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from ..._util.arrays import Ints, Keys, place
from ...core.dataset import Column
from ...core.field import FieldSpec
from ...core.lazy import Computed, Lazy
from .meta import Info


@dataclass(frozen=True)
class OfEpisodes(Column):
    """The rows of a column that belong to some episodes."""

    column: Column
    starts: Ints
    """Each episode's first frame, followed by the count of all."""
    rows: Ints
    """Each episode's first row in `column`."""

    def __post_init__(self) -> None:
        for name in ("spec", "cache_bytes", "unpacked_bytes"):
            object.__setattr__(self, name, getattr(self.column, name))

    def take(self, ids: Ints, keys: Keys) -> Lazy:
        episode, frame = place(self.starts, ids)
        return self.column.take(self.rows[episode] + frame, keys)


@dataclass(frozen=True)
class _Changed(Lazy):
    """Applies `fn(values, ids)` lazily. `fn` takes one value or a batch of them."""

    values: Lazy
    ids: Ints
    fn: Callable[[Any, Any], Any]

    def __len__(self) -> int:
        return len(self.ids)

    def slice(self, start: int, stop: int) -> Lazy:
        return replace(self, values=self.values.slice(start, stop), ids=self.ids[start:stop])

    def __iter__(self) -> Iterator[Any]:
        return map(self.fn, self.values, self.ids)

    def stack(self) -> Any:
        return self.fn(self.values.stack(), self.ids)

    def prefetch(self) -> bool:
        return self.values.prefetch()


@dataclass(frozen=True)
class _Cast(Column):
    """Casts a column's numbers to the dtype of `spec`."""

    column: Column
    spec: FieldSpec

    def take(self, ids: Ints, keys: Keys) -> Lazy:
        return _Changed(self.column.take(ids, keys), ids, self._cast)

    def _cast(self, values: Any, ids: Any) -> Any:
        if isinstance(values, torch.Tensor):
            return values.float() if values.is_floating_point() else values.long()
        return values.astype(self.spec.dtype) if isinstance(values, np.ndarray) else values


def with_torch_dtype(column: Column) -> Column:
    """Cast a column as LeRobot does: to float32, int64 or bool."""
    spec = column.spec
    wanted = spec.dtype is not None and {"f": np.float32, "i": np.int64, "u": np.int64}.get(
        spec.dtype.kind
    )
    if not wanted or spec.shape is None or spec.dtype == wanted:
        return column
    return _Cast(column, replace(spec, dtype=np.dtype(wanted)))


@dataclass(frozen=True)
class Padding(Column):
    """A column of padding masks: the inverse of a window's mask."""

    real: Column
    spec: FieldSpec

    def take(self, ids: Ints, keys: Keys) -> Lazy:
        return _Changed(self.real.take(ids, keys), ids, lambda real, _: ~real)


@dataclass(frozen=True)
class Checked(Column):
    """The column `episode_index`, checked against the metadata as it is read."""

    column: Column
    spec: FieldSpec
    info: Info
    starts: Ints
    numbers: Ints

    def take(self, ids: Ints, keys: Keys) -> Lazy:
        return _Changed(self.column.take(ids, keys), ids, self._check)

    def _check(self, stored: Any, ids: Any) -> Any:
        episode, frame = place(self.starts, np.ravel(ids))
        found = np.ravel(np.asarray(stored))
        if (wrong := found != self.numbers[episode]).any():
            at = wrong.argmax()
            raise self.info.inconsistent(
                f"where its metadata puts frame {frame[at]} of episode "
                f"{self.numbers[episode[at]]}, the tables have one of episode {found[at]}"
            )
        return stored


@dataclass(frozen=True)
class Tasks(Column):
    """The text of each frame's task."""

    spec = FieldSpec(ragged=True)

    indexes: Column
    texts: Mapping[int, str]
    info: Info

    def take(self, ids: Ints, keys: Keys) -> Lazy:
        return Computed(self.indexes.take(ids, keys), self._text)

    def _text(self, index: Any) -> str:
        if (text := self.texts.get(np.asarray(index).item())) is None:
            raise self.info.inconsistent(f"a frame has task_index {index}, which has no text")
        return text
