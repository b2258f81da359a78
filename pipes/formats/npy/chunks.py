"""Locates any sample of a field whose arrays are spread over many files."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ..._util.arrays import Ints, Keys, starts_of
from ..._util.wording import option
from ...core.boxes import ArrayLayout, BoxColumn, StridedBoxes, spec_of
from ...core.columns import ArrayColumn
from ...core.dataset import Column
from ...core.mixed import MixedColumn, common_dtype
from ...errors import DataError
from ...storage import Files, Spans
from .header import StoredArray


@dataclass(frozen=True)
class ArrayChunks:
    """The layout of a field's arrays, a row per array. `shape` and `strides` are one sample's."""

    files: Files
    dtypes: tuple[np.dtype[Any], ...]
    """The files' dtypes, which differ at most in width and byte order."""
    dtype_of: Ints
    starts: Ints
    file: Ints
    origin: Ints
    """For each chunk, the offset such that sample `i` of the dataset is at `origin + i * step`."""
    step: Ints
    shape: Ints
    strides: Ints

    @classmethod
    def of(
        cls, name: str, files: Files, arrays: Sequence[tuple[int, StoredArray]], stacked: bool
    ) -> ArrayChunks:
        """Build the tables from (file number, array) pairs. Raise if arrays are incompatible."""
        counts = [_count(a, files.shards[n].path) if stacked else 1 for n, a in arrays]
        used = [pair for pair, count in zip(arrays, counts, strict=True) if count] or arrays[:1]
        _check_alike(name, files, used, stacked)
        rows = [array for _, array in used]
        starts = starts_of([count for count in counts if count] or [0])
        step = np.array([a.strides[0] if stacked else 0 for a in rows], np.int64)
        dtypes = tuple(dict.fromkeys(a.dtype for a in rows))
        return cls(
            files,
            dtypes,
            np.array([dtypes.index(a.dtype) for a in rows], np.int64),
            starts,
            np.array([number for number, _ in used], np.int64),
            np.array([a.offset for a in rows], np.int64) - starts[:-1] * step,
            step,
            np.array([a.shape[stacked:] for a in rows], np.int64),
            np.array([a.strides[stacked:] for a in rows], np.int64),
        )

    @property
    def dtype(self) -> np.dtype[Any]:
        """The dtype of all chunks or, if they differ, one that holds them all."""
        dtype = self.dtypes[0] if len(self.dtypes) == 1 else common_dtype(self.dtypes)
        assert dtype is not None
        return dtype

    def of_dtype(self, number: int) -> ArrayChunks:
        """Select the chunks whose dtype is `dtypes[number]`. Their samples keep their numbers."""
        rows = np.flatnonzero(self.dtype_of == number)
        tables = {n: getattr(self, n)[rows] for n in ("file", "origin", "step", "shape", "strides")}
        starts = np.append(0, self.starts[rows + 1])
        return replace(
            self, dtypes=(self.dtypes[number],), dtype_of=0 * rows, starts=starts, **tables
        )

    def __len__(self) -> int:
        return int(self.starts[-1])

    def path(self, chunk: int) -> str:
        return self.files.shards[int(self.file[chunk])].path

    def in_c_order(self) -> bool:
        """Whether every sample is one run of bytes, in C order."""
        run = np.full(len(self.file), self.dtype.itemsize)
        for size, stride in zip(self.shape.T[::-1], self.strides.T[::-1], strict=True):
            if ((stride != run) & (size > 1)).any():
                return False
            run = run * size
        return True

    def __call__(self, ids: Ints, keys: Keys) -> Spans:
        """Return the byte range of each sample. The samples must be in C order."""
        size = np.broadcast_to(self.shape[0].prod() * self.dtype.itemsize, len(ids))
        if len(self.file) == 1:  # tokens come by the million, so skip the search
            offset = ids * self.step[0]
            offset += self.origin[0]
            return Spans(self.files, np.broadcast_to(self.file, len(ids)), offset, size)
        chunk = np.searchsorted(self.starts[1:], ids, side="right")
        return Spans(
            self.files, self.file[chunk], self.origin[chunk] + ids * self.step[chunk], size
        )

    def layout(self, ids: Ints) -> ArrayLayout:
        chunk = np.searchsorted(self.starts[1:], ids, side="right")
        offset = self.origin[chunk] + ids * self.step[chunk]
        shape, strides = self.shape.take(chunk, axis=0), self.strides.take(chunk, axis=0)
        return ArrayLayout(self.file[chunk], offset, shape, strides, self.dtype_of[chunk])

    def boxes(self) -> StridedBoxes:
        return StridedBoxes(self.files, self.layout, self.dtype, self.dtypes)

    def column(self) -> Column:
        """Make a column of whole samples. Equal shapes in C order are gathered in one call."""
        spec = spec_of(self.dtype, self.shape)
        if spec.ragged or not all(self.of_dtype(n).in_c_order() for n in range(len(self.dtypes))):
            return BoxColumn(self.boxes(), spec)
        parts = [
            ArrayColumn(replace(spec, dtype=dtype), self.of_dtype(number), in_order=True)
            for number, dtype in enumerate(self.dtypes)
        ]
        return MixedColumn(spec, parts, self.starts, self.dtype_of) if parts[1:] else parts[0]


def _count(array: StoredArray, path: str) -> int:
    if not array.shape:
        raise DataError(
            f"{path} holds a single value, with no axis of samples. Pass "
            f"{option('stacked', False)} to take each file as one sample, or leave that array out "
            f"with {option('fields')}."
        )
    return array.shape[0]


def _check_alike(
    name: str, files: Files, arrays: Sequence[tuple[int, StoredArray]], stacked: bool
) -> None:
    model, first = arrays[0]
    dtypes = [first.dtype]
    for number, array in arrays:
        fits = array.shape[1:] == first.shape[1:] if stacked else True
        if array.dtype not in dtypes:
            dtypes.append(array.dtype)
            fits = fits and common_dtype(dtypes) is not None
        if len(array.shape) != len(first.shape) or not fits:
            rule = "in every axis but the first" if stacked else "in the number of axes"
            raise DataError(
                f"{files.shards[number].path} holds {array.dtype} {array.shape}, but "
                f"{files.shards[model].path} holds {first.dtype} {first.shape}. The files of field "
                f"{name!r} must agree in the kind of dtype and {rule}. If they are different "
                "fields, list them as such: "
                "{'image': 'image_*.npy', 'label': 'label_*.npy'}"
            )
