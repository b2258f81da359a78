"""A column whose files use compatible but different types, such as int32 and int64."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from .._util.arrays import Ints, Keys, groups, place
from .._util.threads import serial_torch
from .collate import has_tensor_type, to_tensor
from .dataset import Column
from .field import FieldSpec
from .interleave import merge
from .lazy import Lazy, Wrapper


def common_dtype(dtypes: Sequence[np.dtype[Any]]) -> np.dtype[Any] | None:
    """Find a dtype that holds all `dtypes` exactly, if they differ only in width or byte order."""
    native = {dtype.newbyteorder("=") for dtype in dtypes}
    if len(native) == 1:
        return native.pop()
    kinds = {dtype.kind.replace("u", "i") for dtype in native}
    if len(kinds) > 1 or not kinds <= set("ifcSU"):
        return None
    common = np.result_type(*native)
    return common if common.kind.replace("u", "i") in kinds else None  # not uint64 with int64


@dataclass(frozen=True)
class MixedColumn(Column):
    """Reads each sample from its file's column in `parts`, and converts to `spec.dtype` if set."""

    spec: FieldSpec
    parts: Sequence[Column]
    starts: Ints
    """The first sample of each file, followed by the number of samples."""
    part_of: Ints
    """For each file, the index of its column in `parts`."""

    def take(self, ids: Ints, keys: Keys) -> Lazy:
        which = self.part_of[place(self.starts, ids)[0]]
        found = dict(groups(which)) if len(ids) else {0: ids}
        values = {n: self.parts[n].take(ids[where], keys[where]) for n, where in found.items()}
        if (dtype := self.spec.dtype) is not None:
            values = {number: _Widened(part, dtype) for number, part in values.items()}
        return merge(values, which)


@dataclass(frozen=True)
class _Widened(Wrapper):
    dtype: np.dtype[Any]

    def __iter__(self) -> Iterator[Any]:
        return map(self._widen, self.source)

    def stack(self) -> Any:
        return self._widen(self.source.stack())

    def _widen(self, value: Any) -> Any:
        if isinstance(value, list):
            return [self._widen(part) for part in value]
        if isinstance(value, torch.Tensor) and has_tensor_type(self.dtype):
            with serial_torch():
                return value.to(to_tensor(np.empty(0, self.dtype)).dtype)
        return value.astype(self.dtype, copy=False) if isinstance(value, np.ndarray) else value
