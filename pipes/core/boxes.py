"""Fields of arrays, of which any box can be read separately."""

from __future__ import annotations

import functools
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from .._util.arrays import Ints, Keys
from .._util.randomness import derive
from .._util.threads import for_each
from ..errors import DataError
from ..memory import pool
from ..storage import Files, Spans
from ..storage.gather import copying_threads
from ..storage.spans import check
from .collate import as_list, as_sample, has_tensor_type, to_tensor
from .columns import Arrays
from .dataset import Column, Selection
from .field import FieldSpec
from .lazy import Lazy

Array = NDArray[Any]
Read = Callable[[int, Sequence[Array] | Array], None]
"""Fills arrays with the boxes from a given one on. Each array has the shape of its box."""

_SPARE_BYTES = 64 << 10  # unwanted bytes that cost less to fetch than a second request
_LONGEST_READ = 8 << 20
_GATHERED_BYTES = 8 << 10  # smaller boxes are quicker to gather row by row, all in one call
_SHORT_ROW = 1024
_GROUP_BYTES = 8 << 20
_GROUP_SAMPLES = 64


class ArrayBoxes(ABC):
    """Reads boxes that lie inside their samples. Corners and shapes have a row for each box."""

    dtype: np.dtype[Any]
    """The type that holds all samples."""
    has_shapes = True
    """Whether the samples of a file have one shape, which is known without a read."""
    cache_bytes = math.inf

    @abstractmethod
    def shapes(self, ids: Ints) -> Ints:
        """The shape of each of these samples."""

    @abstractmethod
    def reader(self, ids: Ints, corners: Ints) -> Read:
        """Prepare to read these boxes, a few at a time."""

    @abstractmethod
    def prefetch(self, ids: Ints, corners: Ints, shapes: Ints) -> bool:
        """Start to load the bytes of these boxes. Return True if they were cached already."""

    @abstractmethod
    def stamp(self, sample: int) -> int:
        """A key that changes whenever the sample's values may have."""

    @abstractmethod
    def path(self, sample: int) -> str:
        """Where the sample is stored, for messages."""

    def ranges(self, ids: Ints, corners: Ints, shape: tuple[int, ...]) -> Arrays | None:
        """The boxes as byte ranges of one size, if the files hold them so."""
        return None

    def prefers_ranges(self, nbytes: int) -> bool:
        """Whether `ranges` is the quicker way to read boxes of this size."""
        return False


@dataclass(frozen=True)
class BoxColumn(Column):
    """Whole samples, or with `size` a box of their last axes from the corner that `place` gives."""

    boxes: ArrayBoxes
    spec: FieldSpec
    size: tuple[int, ...] = ()
    place: Callable[[Ints, Keys], Ints] | None = None
    pad: Any = None
    reads_to_place: bool = False

    @property
    def cache_bytes(self) -> float:  # type: ignore[override]
        return self.boxes.cache_bytes

    def take(self, ids: Ints, keys: Keys) -> Lazy:
        return Selection(self, ids, keys) if self.reads_to_place else self.plan(ids, keys)

    def values(self, ids: Ints, keys: Keys) -> Iterator[Any]:
        return iter(self.plan(ids, keys))

    def stack(self, ids: Ints, keys: Keys) -> Any:
        return self.plan(ids, keys).stack()

    def prefetch(self, ids: Ints, keys: Keys) -> bool:
        return self.plan(ids, keys).prefetch()

    def lengths(self, ids: Ints) -> Ints:
        return super().lengths(ids) if self.spec.shape is not None else self._shapes(ids)[1][:, 0]

    def plan(self, ids: Ints, keys: Keys) -> PlannedBoxes:
        extents, shapes = self._shapes(ids)
        corners = np.zeros_like(extents)
        if self.place is not None and len(ids):
            corners[:, -len(self.size) :] = self.place(ids, keys)
        return PlannedBoxes(self, ids, corners, shapes, extents)

    def _shapes(self, ids: Ints) -> tuple[Ints, Ints]:
        """Return the shapes of the samples, and of the parts of them that are read."""
        extents = self.boxes.shapes(ids)
        shapes = extents.copy()
        shapes[:, shapes.shape[1] - len(self.size) :] = self.size
        if not self.boxes.has_shapes and self.spec.shape is not None:
            for at in np.flatnonzero((shapes != self.spec.shape).any(axis=1))[:1]:
                raise DataError(
                    f"{self.boxes.path(ids[at])}: sample {ids[at]} has the shape "
                    f"{tuple(extents[at].tolist())}, but the others give patches of "
                    f"{self.spec.shape}. Give all the same leading axes."
                )
        return extents, shapes


def spec_of(dtype: np.dtype[Any], shapes: Ints) -> FieldSpec:
    """Describe a field whose values have these shapes."""
    ragged = bool((shapes != shapes[0]).any())
    return FieldSpec(dtype, None if ragged else tuple(shapes[0].tolist()), ragged)


@dataclass(frozen=True)
class PlannedBoxes(Lazy):
    """Boxes that are placed but not read. Those of a padded column may leave their samples."""

    column: BoxColumn
    ids: Ints
    corners: Ints
    shapes: Ints
    extents: Ints

    def __len__(self) -> int:
        return len(self.ids)

    def slice(self, start: int, stop: int) -> PlannedBoxes:
        tables = (self.ids, self.corners, self.shapes, self.extents)
        return PlannedBoxes(self.column, *(table[start:stop] for table in tables))

    def __iter__(self) -> Iterator[Any]:
        read, dtype = self._reader(), self.column.boxes.dtype.newbyteorder("=")
        largest = int(self.shapes.prod(axis=1).max(initial=1)) * dtype.itemsize
        step = max(1, min(_GROUP_SAMPLES, _GROUP_BYTES // largest))
        for start in range(0, len(self), step):
            outs = [np.empty(shape, dtype) for shape in self.shapes[start : start + step].tolist()]
            read(start, outs)
            yield from (as_sample(out) if out.ndim else out.item() for out in outs)

    def stack(self) -> Any:
        return next(self.stacks([0, len(self)]))

    def stacks(self, bounds: Sequence[int], fields: int = 1) -> Iterator[Any]:
        boxes, shape = self.column.boxes, self.column.spec.shape
        parts = (self.slice(start, stop) for start, stop in pairwise(bounds))
        if shape is None or not has_tensor_type(boxes.dtype):
            yield from (as_list(list(part)) for part in parts)
        elif boxes.prefers_ranges(math.prod(shape) * boxes.dtype.itemsize):
            yield from (ranges.stack() if (ranges := p.ranges()) else p._stack() for p in parts)
        else:
            read = self._reader()
            yield from (self._stack(read, start, stop) for start, stop in pairwise(bounds))

    def _stack(self, read: Read | None = None, start: int = 0, stop: int | None = None) -> Any:
        count, shape = (len(self) if stop is None else stop) - start, self.column.spec.shape or ()
        batch = pool.empty((count, *shape), self.column.boxes.dtype.newbyteorder("="))
        (read or self._reader())(start, batch if shape else [batch[n, ...] for n in range(count)])
        return to_tensor(batch)

    def ranges(self) -> Arrays | None:
        """Describe these boxes as byte ranges, which a GPU can read too."""
        shape = self.column.spec.shape
        if shape is None or not len(self) or not all(shape) or self._is_padded():
            return None
        return self.column.boxes.ranges(self.ids, self.corners, shape)

    def prefetch(self) -> bool:
        low, high = self._inside()
        return not len(self) or self.column.boxes.prefetch(self.ids, low, high - low)

    def _inside(self) -> tuple[Ints, Ints]:
        return np.maximum(self.corners, 0), np.minimum(self.corners + self.shapes, self.extents)

    def _is_padded(self) -> bool:
        if self.column.pad is None:
            return False
        low, high = self._inside()
        return bool((high - low != self.shapes).any())

    def _reader(self) -> Read:
        if not self._is_padded():
            return self.column.boxes.reader(self.ids, self.corners)
        low, high = self._inside()
        read = self.column.boxes.reader(self.ids, low)
        starts, stops = (low - self.corners).tolist(), (high - self.corners).tolist()

        def read_padded(first: int, outs: Sequence[Array] | Array) -> None:
            inner = []
            for index, out in enumerate(outs, first):
                inner.append(out[tuple(map(slice, starts[index], stops[index]))])
                if inner[-1].size < out.size:
                    out.fill(self.column.pad)
            read(first, inner)

        return read_padded


class ArrayLayout(NamedTuple):
    """Where some uncompressed samples are stored, with a row for each. Strides count bytes."""

    file: Ints
    offset: Ints
    shape: Ints
    strides: Ints
    dtype: Ints
    """The number of each sample's type among `StridedBoxes.dtypes`."""


@dataclass(frozen=True)
class StridedBoxes(ArrayBoxes):
    """Boxes of uncompressed arrays, in any order of axes."""

    files: Files
    locate: Callable[[Ints], ArrayLayout]
    dtype: np.dtype[Any]
    dtypes: tuple[np.dtype[Any], ...]
    checksummed: bool = False
    """Whether `files` verifies what is read, so that the wanted bytes must be listed."""
    has_shapes: bool = True

    def shapes(self, ids: Ints) -> Ints:
        return self.locate(ids).shape

    def stamp(self, sample: int) -> int:
        layout = self.locate(np.array([sample]))
        file = self.files[layout.file.item()]
        return derive(file.stamp, str(self.dtype), str([part.tolist() for part in layout[1:4]]))

    def path(self, sample: int) -> str:
        return self.files.shards[self.locate(np.array([sample])).file.item()].path

    def prefers_ranges(self, nbytes: int) -> bool:
        return self.checksummed or nbytes <= _GATHERED_BYTES

    def reader(self, ids: Ints, corners: Ints) -> Read:
        layout = self._at(ids, corners)
        columns = (layout.file, layout.offset, layout.strides, layout.dtype)
        rows = list(zip(*(column.tolist() for column in columns), strict=True))

        def read(first: int, outs: Sequence[Array] | Array) -> None:
            wanted = rows[first : first + len(outs)]
            opened = {row[0]: self.files[row[0]] for row in wanted}
            check(opened.values())
            if self.checksummed or not all(file.address for file in opened.values()):
                return self._read_pieces(wanted, outs)
            data = {number: file.read(0, file.size) for number, file in opened.items()}

            def copy(index: int) -> None:
                (file, offset, strides, dtype), out = wanted[index], outs[index]
                if out.size:
                    copy_box(data[file], offset, strides, self.dtypes[dtype], out)

            threads = copying_threads(len(outs) * outs[0].nbytes) if len(outs) else 1
            return for_each(copy, len(outs), threads)

        return read

    def _read_pieces(self, rows: Sequence[Any], outs: Sequence[Array] | Array) -> None:
        found, spans = self._pieces(rows, outs)
        for (strides, dtype, out), data in zip(found, spans.views(), strict=True):
            copy_box(data, 0, strides, dtype, out)

    def _pieces(self, rows: Sequence[Any], outs: Sequence[Array] | Array) -> tuple[Any, Spans]:
        found, ranges = [], []
        for (file, first, strides, number), whole in zip(rows, outs, strict=True):
            dtype = self.dtypes[number]
            for offset, size, out in pieces(first, strides, dtype.itemsize, whole):
                found.append((strides, dtype, out))
                ranges.append((file, offset, size))
        return found, Spans(self.files, *np.array(ranges, np.int64).reshape(-1, 3).T)

    def prefetch(self, ids: Ints, corners: Ints, shapes: Ints) -> bool:
        layout = self._at(ids, corners + shapes // 2)
        if Spans(self.files, layout.file, layout.offset, np.ones_like(ids)).prefetch():
            return True
        if self.prefers_ranges(int(shapes[0].prod()) * self.dtype.itemsize):
            alike = (shapes == shapes[0]).all() and shapes.all()
            if alike and (ranges := self.ranges(ids, corners, tuple(shapes[0].tolist()))):
                self.files.prefetch(ranges.spans)
                return False
        layout = self._at(ids, corners)
        rows = zip(layout.file, layout.offset, layout.strides.tolist(), layout.dtype, strict=True)
        self.files.prefetch(self._pieces(list(rows), list(map(shaped, shapes.tolist())))[1])
        return False

    def ranges(self, ids: Ints, corners: Ints, shape: tuple[int, ...]) -> Arrays | None:
        if len(self.dtypes) > 1:
            return None
        layout, run, axes = self._at(ids, corners), self.dtype.itemsize, len(shape)
        # A range takes in all whole axes at the end, and the last axis that is cut.
        while axes and (shape[axes - 1] == 1 or (layout.strides[:, axes - 1] == run).all()):
            run, axes = run * shape[axes - 1], axes - 1
        if axes and run == self.dtype.itemsize:
            return None
        offset = layout.offset
        for axis in range(axes):
            steps = layout.strides[:, axis, None, None] * np.arange(shape[axis])
            offset = offset.reshape(len(ids), -1, 1) + steps
        file = np.repeat(layout.file, offset.size // len(ids))
        spans = Spans(self.files, file, offset.ravel(), np.broadcast_to(np.int64(run), offset.size))
        return Arrays(spans, len(ids), self.dtype, shape)

    def _at(self, ids: Ints, corners: Ints) -> ArrayLayout:
        layout = self.locate(ids)
        return layout._replace(offset=layout.offset + (corners * layout.strides).sum(axis=1))


def copy_box(
    data: Any, offset: int, strides: Sequence[int], dtype: np.dtype[Any], out: Array
) -> None:
    """Fill `out` from a strided array in a buffer."""
    has_rows = out.ndim > 1 and strides[-1] == out.strides[-1] == dtype.itemsize
    if has_rows and dtype == out.dtype and out.shape[-1] <= _SHORT_ROW:
        # numpy's loop is quicker with each row as one element.
        dtype = _row_type(out.shape[-1] * dtype.itemsize)
        out, strides = out.view(dtype)[..., 0], strides[:-1]
    out[...] = np.ndarray(out.shape, dtype, data, offset, strides)


@functools.lru_cache(256)
def _row_type(size: int) -> np.dtype[Any]:
    return np.dtype((np.void, size))


def shaped(shape: Sequence[int]) -> Array:
    """Make an array that has a shape but no memory, for planning a read."""
    return np.ndarray(shape, np.uint8, b"\0", 0, [0] * len(shape))


def _is_dense(reach: int, wanted: int) -> bool:
    return reach <= min(16 * wanted + _SPARE_BYTES, _LONGEST_READ)


def pieces(
    offset: int,
    strides: Sequence[int],
    itemsize: int,
    out: Array,
    fits: Callable[[int, int], bool] = _is_dense,
) -> Iterator[tuple[int, int, Array]]:
    """Halve a strided box until each part `fits`, given the bytes that it spans and holds.

    Yields the offset and the span of each part, in stored order, with its part of `out`.
    """
    if not out.size:
        return
    spread = [(size - 1) * stride for size, stride in zip(out.shape, strides, strict=True)]
    reach = sum(spread) + itemsize
    if reach == itemsize or fits(reach, out.size * itemsize):
        yield offset, reach, out
        return
    axis = spread.index(max(spread))
    half, before = out.shape[axis] // 2, (slice(None),) * axis
    yield from pieces(offset, strides, itemsize, out[(*before, slice(half))], fits)
    offset += half * strides[axis]
    yield from pieces(offset, strides, itemsize, out[(*before, slice(half, None))], fits)


def c_strides(shape: Sequence[int], itemsize: int) -> tuple[int, ...]:
    return tuple(itemsize * math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
