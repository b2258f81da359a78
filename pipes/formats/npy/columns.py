"""A column for any layout that npy files can have."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..._util.arrays import Ints, Keys
from ...core.collate import as_list, has_tensor_type, to_tensor
from ...core.columns import ArrayColumn, Arrays
from ...core.dataset import Column
from ...core.field import FieldSpec
from ...core.lazy import prefetch_all
from ...core.mixed import MixedColumn
from ...memory import pool
from ...storage import File, Spans
from .chunks import ArrayChunks, SampleRanges

_PLANNED_RANGES = 1 << 18  # how many ranges a patch column lists at once, outside a batch
_SPARE_BYTES = 64 << 10  # unwanted bytes that cost less to fetch than a second request


def column_of(chunks: ArrayChunks) -> Column:
    shapes = chunks.shapes()
    ragged = bool((shapes != shapes[0]).any())
    spec = FieldSpec(chunks.dtype, None if ragged else tuple(shapes[0].tolist()), ragged)
    if len(chunks.dtypes) == 1:
        return _column_of(chunks, spec)
    parts = [
        _column_of(chunks.of_dtype(number), replace(spec, dtype=dtype))
        for number, dtype in enumerate(chunks.dtypes)
    ]
    return MixedColumn(spec, parts, chunks.starts, chunks.dtype_of)


def _column_of(chunks: ArrayChunks, spec: FieldSpec) -> Column:
    if spec.ragged or not chunks.in_c_order():
        return StridedColumn(chunks, spec)
    runs = SampleRanges(chunks)
    column = ArrayColumn(spec, runs, in_order=True)
    return PatchColumn(column, runs.each, column.spec) if runs.each > 1 else column


@dataclass(frozen=True)
class PatchColumn(Column):
    """Puts off `locate` until a batch is read, as one patch may have thousands of ranges."""

    arrays: ArrayColumn
    each: int
    spec: FieldSpec

    def values(self, ids: Ints, keys: Keys) -> Iterator[Any]:
        for part in self._parts(ids, keys):
            yield from part

    def stack(self, ids: Ints, keys: Keys) -> Any:
        return self.arrays.take(ids, keys).stack()

    def prefetch(self, ids: Ints, keys: Keys) -> bool:
        return prefetch_all(self._parts(ids, keys))

    def _parts(self, ids: Ints, keys: Keys) -> Iterator[Arrays]:
        step = max(1, _PLANNED_RANGES // self.each)
        for at in range(0, len(ids), step):
            yield self.arrays.take(ids[at : at + step], keys[at : at + step])


@dataclass(frozen=True)
class StridedColumn(Column):
    """Samples that are copied one by one: in Fortran order, interleaved, or of varying shape."""

    chunks: ArrayChunks
    spec: FieldSpec

    def values(self, ids: Ints, keys: Keys) -> Iterator[Any]:
        chunk, offset = self.chunks.corners(ids, keys)
        for index, shape in enumerate(self.chunks.shapes(chunk).tolist()):
            out = np.empty(shape, self.chunks.dtype.newbyteorder("="))
            self._read(chunk[index], offset[index], out)
            yield out

    def stack(self, ids: Ints, keys: Keys) -> Any:
        chunks = self.chunks
        if self.spec.ragged or not has_tensor_type(chunks.dtype):
            return as_list(list(self.values(ids, keys)))
        shape = chunks.shapes(slice(1))[0].tolist()
        batch = pool.empty((len(ids), *shape), chunks.dtype.newbyteorder("="))
        for chunk, offset, out in zip(*chunks.corners(ids, keys), batch, strict=True):
            self._read(chunk, offset, out)
        return to_tensor(batch)

    def prefetch(self, ids: Ints, keys: Keys) -> bool:
        chunks = self.chunks
        chunk, offset = chunks.corners(ids, keys)
        shapes, itemsize = chunks.shapes(chunk), chunks.dtype.itemsize
        reach = ((shapes - 1) * chunks.strides[chunk]).sum(axis=1) + itemsize
        dense = np.flatnonzero(_is_dense(reach, shapes.prod(axis=1) * itemsize))
        return Spans(chunks.files, chunks.file[chunk], offset, reach)[dense].prefetch()

    def _read(self, chunk: int, offset: int, out: NDArray[Any]) -> None:
        chunks = self.chunks
        file = chunks.files[int(chunks.file[chunk])]
        file.check()
        if out.size:
            _copy(file, int(offset), chunks.strides[chunk].tolist(), chunks.dtype, out)


def _copy(
    file: File, offset: int, strides: list[int], dtype: np.dtype[Any], out: NDArray[Any]
) -> None:
    """Fill `out` from a strided array, halving it while it reaches over far more than it needs."""
    spread = [(size - 1) * stride for size, stride in zip(out.shape, strides, strict=True)]
    reach = sum(spread) + dtype.itemsize
    if file.address is not None or _is_dense(reach, out.nbytes):
        out[...] = np.ndarray(out.shape, dtype, file.read(offset, reach).data, strides=strides)
        return
    axis = spread.index(max(spread))
    low, high = np.array_split(out, 2, axis)
    _copy(file, offset, strides, dtype, low)
    _copy(file, offset + low.shape[axis] * strides[axis], strides, dtype, high)


def _is_dense(reach: Any, wanted: Any) -> Any:
    return reach <= 4 * wanted + _SPARE_BYTES
