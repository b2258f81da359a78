"""One field's arrays in many files, as tables that place any sample."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ..._util.arrays import Ints, Keys, starts_of
from ..._util.randomness import derive, scramble
from ...core.mixed import common_dtype
from ...errors import DataError
from ...storage import Files, Spans
from .header import Stored


@dataclass(frozen=True)
class ArrayChunks:
    """Tables with a row for each chunk. `shape` and `strides` are those of one sample."""

    files: Files
    dtypes: tuple[np.dtype[Any], ...]
    """The files' dtypes, which differ at most in width and byte order."""
    dtype_of: Ints
    starts: Ints
    file: Ints
    origin: Ints
    """The offset that the dataset's sample 0 would have if the chunk started with it."""
    step: Ints
    shape: Ints
    strides: Ints
    patch: tuple[int, ...] = ()
    around: Ints | None = None
    """For each sample, points of which its patch holds one. A negative one stands for anywhere."""

    @classmethod
    def of(cls, name: str, files: Files, arrays: dict[int, Stored], stacked: bool) -> ArrayChunks:
        """Tabulate the arrays, given by file number, and refuse those that do not fit together."""
        counts = [_count(a, files.shards[n].path) if stacked else 1 for n, a in arrays.items()]
        used = {n: a for (n, a), count in zip(arrays.items(), counts, strict=True) if count}
        used = used or dict([next(iter(arrays.items()))])
        _check_alike(name, files, used, stacked)
        rows: Sequence[Stored] = list(used.values())
        starts = starts_of([count for count in counts if count] or [0])
        step = np.array([a.strides[0] if stacked else 0 for a in rows], np.int64)
        dtypes = tuple(dict.fromkeys(a.dtype for a in rows))
        return cls(
            files,
            dtypes,
            np.array([dtypes.index(a.dtype) for a in rows], np.int64),
            starts,
            np.array(list(used), np.int64),
            np.array([a.offset for a in rows], np.int64) - starts[:-1] * step,
            step,
            np.array([a.shape[stacked:] for a in rows], np.int64),
            np.array([a.strides[stacked:] for a in rows], np.int64),
        )

    @property
    def dtype(self) -> np.dtype[Any]:
        """The type of all chunks, or else the one that holds them all."""
        dtype = self.dtypes[0] if len(self.dtypes) == 1 else common_dtype(self.dtypes)
        assert dtype is not None
        return dtype

    def of_dtype(self, number: int) -> ArrayChunks:
        """The chunks of one of `dtypes`. Their samples keep their numbers."""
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

    def shapes(self, chunk: Ints | slice = slice(None)) -> Ints:
        """The shape of what is read of a sample, for each of these chunks."""
        shapes = self.shape[chunk].copy()
        shapes[:, shapes.shape[1] - len(self.patch) :] = self.patch
        return shapes

    def in_c_order(self) -> bool:
        """Whether every sample is one run of bytes, in C order."""
        run = np.full(len(self.file), self.dtype.itemsize)
        for size, stride in zip(self.shape.T[::-1], self.strides.T[::-1], strict=True):
            if ((stride != run) & (size > 1)).any():
                return False
            run = run * size
        return True

    def corners(self, ids: Ints, keys: Keys) -> tuple[Ints, Ints]:
        """Each sample's chunk, and the offset of its first element, or its patch's."""
        if len(self.file) == 1:  # tokens come by the million, so skip the search
            chunk, offset = np.broadcast_to(np.int64(0), len(ids)), ids * self.step[0]
            offset += self.origin[0]
        else:
            chunk = np.searchsorted(self.starts[1:], ids, side="right")
            offset = self.origin[chunk] + ids * self.step[chunk]
        if self.around is not None:
            choice = scramble(keys, derive("around")) % np.uint64(self.around.shape[1])
            points = self.around[ids, choice]
        # Axes count from the end, so fields with other leading axes draw the same place.
        for axis in range(-len(self.patch), 0):
            room = (self.shape[chunk, axis] - self.patch[axis] + 1).astype(np.uint64)
            draw = scramble(keys, derive("patch", axis))
            corner = (draw % room).astype(np.int64)
            if self.around is not None:
                start = points[:, axis] - (draw % np.uint64(self.patch[axis])).astype(np.int64)
                corner = np.where(points[:, axis] < 0, corner, start.clip(0, room.astype(int) - 1))
            offset += corner * self.strides[chunk, axis]
        return chunk, offset

    def describe(self, chunk: int) -> str:
        return f"{self.path(chunk)} has samples of shape {tuple(self.shape[chunk].tolist())}"


class SampleRanges:
    """Finds the ranges of C-ordered samples: one each, or the rows of a patch."""

    def __init__(self, chunks: ArrayChunks) -> None:
        self.chunks = chunks
        self.shape: tuple[int, ...] = tuple(chunks.shapes()[0].tolist())
        # A run takes in all whole axes at the end, and the last axis that is cut.
        cut = np.flatnonzero((chunks.shape != self.shape).any(axis=0))
        self._outer = self.shape[: cut[-1] if len(cut) else 0]
        self.each = math.prod(self._outer)
        self._size = math.prod(self.shape[len(self._outer) :]) * chunks.dtype.itemsize

    def __call__(self, ids: Ints, keys: Keys) -> Spans:
        chunks = self.chunks
        chunk, offset = chunks.corners(ids, keys)
        for axis, size in enumerate(self._outer):
            steps = chunks.strides[chunk, axis, None, None] * np.arange(size)
            offset = offset.reshape(len(ids), math.prod(self._outer[:axis]), 1) + steps
        if len(chunks.file) == 1:
            file = np.broadcast_to(chunks.file, offset.size)
        else:
            file = np.repeat(chunks.file[chunk], self.each) if self._outer else chunks.file[chunk]
        sizes = np.broadcast_to(np.int64(self._size), offset.size)
        return Spans(chunks.files, file, offset.ravel(), sizes)


def _count(array: Stored, path: str) -> int:
    if not array.shape:
        raise DataError(
            f"{path} holds a single value, with no axis of samples. Pass stacked=False to take "
            "each file as one sample, or leave that array out with fields=."
        )
    return array.shape[0]


def _check_alike(name: str, files: Files, arrays: dict[int, Stored], stacked: bool) -> None:
    model, first = next(iter(arrays.items()))
    dtypes = [first.dtype]
    for number, array in arrays.items():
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
