"""Choosing members by a pattern, such as "*.jpg"."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from ..._util.arrays import Ints, Keys
from ..._util.digest import digest_whole
from ..._util.parts import id_parts
from ..._util.randomness import derive
from ...core.dataset import Column, Dataset
from ...core.field import FieldSpec, is_pattern
from ...core.lazy import Lazy
from .names import KEY


@dataclass(frozen=True)
class ChosenColumn(Column):
    """A view of the samples `numbers` of another column."""

    column: Column
    numbers: Ints
    spec: FieldSpec

    def take(self, ids: Ints, keys: Keys) -> Lazy:
        return self.column.take(self.numbers[ids], keys)


def with_chosen_members(
    dataset: Dataset,
    patterns: Sequence[str] | None,
    stored: Sequence[str],
    has: Callable[[str, Ints], NDArray[np.bool_]],
) -> Dataset:
    """If members are chosen by a pattern, leave out the samples that have none of them.

    Args:
        patterns: The fields and patterns that were asked for.
        stored: The fields that they stand for.
        has: Tells which of some samples have a field.
    """
    if not any(map(is_pattern, patterns or ())):
        return dataset
    mask = np.zeros(len(dataset), bool)
    for name in (name for name in stored if name != KEY):
        for ids in id_parts(len(dataset)):
            mask[ids] |= has(name, ids)
    if mask.all():
        return dataset
    numbers = np.flatnonzero(mask)
    return replace(
        dataset,
        starts=numbers.searchsorted(dataset.starts),
        columns={name: ChosenColumn(c, numbers, c.spec) for name, c in dataset.columns.items()},
        identity=dataset.identity and derive(dataset.identity, digest_whole(numbers)),
    )
