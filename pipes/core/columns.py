"""The two kinds of stored column: arrays of one size, and byte strings of any size."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain, pairwise
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from .._util.arrays import Bytes, Ints, Keys, groups
from ..errors import DataError
from ..memory import pool
from ..storage import Spans
from ..storage.gather import gather_columns
from ..storage.joined import joined
from .collate import BFLOAT16, as_list, as_sample, has_tensor_type, to_tensor
from .dataset import Column
from .field import FieldSpec
from .lazy import MISSING, Flat, Lazy, batch_groups
from .seekable import Sources

_READ_BYTES = 256 << 10  # how much is gathered at once when samples are taken one by one
_SHARED_BYTES = 2 << 10  # how much a kept sample may hold; smaller ones are copied together
_READ_BLOBS = 64
_GROUP_BYTES = 8 << 20
_FEW_ROWS = 1 << 14


@dataclass(frozen=True)
class ArrayColumn(Column):
    """Arrays of one dtype and shape, in C order. With shape (), Python scalars.

    A batch is gathered from the files in one call.

    Args:
        spec: With both `dtype` and `shape`.
        locate: From sample numbers and their random keys to the ranges that make up their arrays:
            the same number of ranges for each sample, all of one size.
        in_order: Whether a file holds its samples in the order of their numbers.

    >>> import pathlib, numpy as np, shardpipes as sp
    >>> from shardpipes.extend import ArrayColumn, Dataset, FieldSpec, Files, Format, Spans
    >>> _ = pathlib.Path("pairs.bin").write_bytes(bytes([1, 2, 3, 4]))
    >>> def open_pairs(shards):
    ...     files = Files(shards)
    ...     def locate(ids, keys):
    ...         return Spans(files, 0 * ids, 2 * ids, np.full(len(ids), 2))
    ...     column = ArrayColumn(FieldSpec(np.dtype("u1"), (2,)), locate)
    ...     return Dataset(shards, [0, shards[0].size // 2], {"pair": column})
    >>> pipe = sp.list_shards("pairs.bin").read(Format("pairs", [], None, open_pairs))
    >>> pipe.batch(2).peek()["pair"].tolist()
    [[1, 2], [3, 4]]
    """

    spec: FieldSpec
    locate: Callable[[Ints, Keys], Spans]
    in_order: bool = False

    plans_alone = True

    @property
    def dtype(self) -> np.dtype[Any]:
        assert self.spec.dtype is not None
        return self.spec.dtype

    @property
    def shape(self) -> tuple[int, ...]:
        assert self.spec.shape is not None
        return self.spec.shape

    def take(self, ids: Ints, keys: Keys) -> Arrays:
        return Arrays(self.locate(ids, keys), len(ids), self.dtype, self.shape)

    def read(self, ids: Ints) -> NDArray[Any]:
        if len(ids) > 1 and ids[-1] - ids[0] == len(ids) - 1 and (ids[1:] > ids[:-1]).all():
            if run := self.take_runs(ids[:1], len(ids), ids[:1].astype(np.uint64)):
                values = next(run.spans.views()).view(self.dtype).reshape(run.shape)
                return values.astype(self.dtype.newbyteorder("="))
            if self.in_order and len(ids) > _FEW_ROWS:  # one of the halves may be in a single file
                return np.concatenate([self.read(half) for half in np.array_split(ids, 2)])
        return super().read(ids)

    def take_runs(self, firsts: Ints, size: int, keys: Keys) -> Arrays | None:
        """Plan runs of `size` samples from `firsts`. None unless each is one range of bytes."""
        found = self.take_runs_where_whole(firsts, firsts + size - 1, size, keys)
        return found[0] if found and not len(found[1]) else None

    def take_runs_where_whole(
        self, firsts: Ints, lasts: Ints, size: int, keys: Keys
    ) -> tuple[Arrays, Ints] | None:
        """Plan each run of `size` samples as one range of bytes. None if most are not one range.

        Also return the indexes of the other runs, which get a neighbour's bytes as a placeholder.
        """
        if not (self.in_order and has_tensor_type(self.dtype)):
            return None
        start, end = self.locate(firsts, keys), self.locate(lasts, keys)
        if len(start) != len(firsts):
            return None
        whole = (start.file == end.file) & (end.offset - start.offset == (size - 1) * start.size)
        broken = np.flatnonzero(~(whole & (lasts - firsts == size - 1)))
        if 2 * len(broken) > len(firsts):
            return None
        if len(broken):
            places = np.arange(len(firsts))
            places[broken] = np.delete(places, broken)[0]
            start = start[np.maximum.accumulate(places)]
        runs = replace(start, size=start.size * size)
        return Arrays(runs, len(firsts), self.dtype, (size, *self.shape)), broken


@dataclass(frozen=True)
class Arrays(Lazy):
    spans: Spans
    count: int
    dtype: np.dtype[Any]
    shape: tuple[int, ...]

    def __len__(self) -> int:
        return self.count

    def slice(self, start: int, stop: int) -> Arrays:
        each = len(self.spans) // max(self.count, 1)
        return type(self)(
            self.spans[start * each : stop * each], stop - start, self.dtype, self.shape
        )

    def __iter__(self) -> Iterator[Any]:
        size = max(1, math.prod(self.shape) * self.dtype.itemsize)
        step, few = max(1, _READ_BYTES // size), max(1, _SHARED_BYTES // size)
        starts = range(0, self.count, step)
        blocks = (self.slice(start, min(start + step, self.count)).read() for start in starts)
        if not self.shape:
            return chain.from_iterable(map(np.ndarray.tolist, blocks))
        if step > 1:
            blocks = (b[at : at + few].copy() for b in blocks for at in range(0, len(b), few))
        rows: Iterator[Any] = chain.from_iterable(blocks)
        return map(as_sample, rows) if self.dtype == BFLOAT16 else rows

    def stack(self) -> Any:
        return to_tensor(self.read()) if has_tensor_type(self.dtype) else list(self)

    def stacks(self, bounds: Sequence[int], fields: int = 1) -> Iterator[Any]:
        sample_bytes = math.prod(self.shape) * self.dtype.itemsize
        if len(bounds) == 2 or not sample_bytes or not has_tensor_type(self.dtype):
            yield from super().stacks(bounds)
            return
        first, read = bounds[0], self.slice(bounds[0], bounds[-1]).reader()
        # Small batches are read several at a time, since a read has a cost of its own.
        batch_bytes = (bounds[1] - first) * sample_bytes
        most = _GROUP_BYTES // max(1, fields - 1) // sample_bytes  # one field is mostly a label
        for group in batch_groups(bounds, most):
            rows = read(group[0] - first, group[-1] - first)
            for start, stop in pairwise(group):
                batch = rows[start - group[0] : stop - group[0]]
                # Copy small batches, so that keeping one does not keep the whole group's memory.
                yield to_tensor(batch.copy() if batch_bytes < pool.SMALL else batch)

    def joined(self, parts: Sequence[Arrays], order: Ints) -> Lazy | None:
        if len({(p.dtype, p.shape, len(p.spans) // p.count) for p in parts}) > 1:
            return None
        each = len(self.spans) // self.count
        ranges = order if each == 1 else (order[:, None] * each + np.arange(each)).ravel()
        return replace(self, spans=joined([p.spans for p in parts])[ranges], count=len(order))

    def read(self) -> NDArray[Any]:
        """All the values as one array, in native byte order."""
        return self._filled(self.count, self.spans.gather)

    def reader(self) -> Callable[[int, int], NDArray[Any]]:
        """Prepare to `read` one slice after another, each given by its start and stop."""
        each = len(self.spans) // self.count
        copy = self.spans.copier(math.prod(self.shape) * self.dtype.itemsize // each)
        return lambda a, b: self._filled(b - a, partial(copy, a * each, b * each))

    def _filled(self, count: int, fill: Callable[[Bytes], None]) -> NDArray[Any]:
        out = pool.empty((count, *self.shape), self.dtype)
        if out.size:
            fill(out.reshape(count * len(self.spans) // self.count, -1).view(np.uint8))
        if self.dtype.isnative:
            return out
        return out.byteswap(inplace=True).view(self.dtype.newbyteorder("="))

    def prefetch(self) -> bool:
        return self.spans.prefetch()


def stack_numbers(dtypes: Sequence[np.dtype[Any]], bases: Ints, part: Ints, row: Ints) -> list[Any]:
    """Gather columns of numbers into tensors. `bases[c, p]` is column `c`'s address in part `p`."""
    sizes = np.array([dtype.itemsize for dtype in dtypes])
    batches: list[Any] = [None] * len(dtypes)
    for size, columns in groups(sizes):
        out = pool.empty((len(columns), len(row)), f"u{size}")
        gather_columns(bases[columns], part, row, out)
        small = len(row) * size < pool.SMALL  # if so, copy: one kept batch must not keep the rest
        for column, values in zip(columns.tolist(), out, strict=True):
            batches[column] = to_tensor((values.copy() if small else values).view(dtypes[column]))
    return batches


@dataclass(frozen=True)
class BlobColumn(Column):
    """Values of any size, each parsed from one run of bytes. Batches hold them in lists.

    Args:
        name: The field's name, for messages.
        locate: From sample numbers to one range each. A negative size means that the sample lacks
            this field.
        parse: From a read-only uint8 array to a value that shares no memory with it. By default
            the values are `bytes`.
        spec: With `ragged=True`.

    >>> import pathlib, numpy as np, shardpipes as sp
    >>> from shardpipes.extend import BlobColumn, Dataset, Files, Format, Spans
    >>> _ = pathlib.Path("words.bin").write_bytes(b"onethree")
    >>> def open_words(shards):
    ...     spans = Spans(Files(shards), np.array([0, 0]), np.array([0, 3]), np.array([3, 5]))
    ...     return Dataset(shards, [0, 2], {"word": BlobColumn("word", spans.__getitem__)})
    >>> list(sp.list_shards("words.bin").read(Format("words", [], None, open_words)))
    [{'word': b'one'}, {'word': b'three'}]
    """

    name: str
    locate: Callable[[Ints], Spans]
    parse: Callable[[Bytes], Any] | None = None
    spec: FieldSpec = FieldSpec(ragged=True)  # noqa: RUF009

    plans_alone = True

    def lengths(self, ids: Ints) -> Ints:
        return super().lengths(ids) if self.parse else np.maximum(0, self.locate(ids).size)

    def view(self, data: Bytes) -> Any:
        """Parse a value for a caller that does not keep it. An override may return a view."""
        return self.parse(data) if self.parse else data

    def _flat(self, spans: Spans) -> Flat | None:
        """The values in these ranges, as `Lazy.flat` gives them."""
        return None

    def take(self, ids: Ints, keys: Keys) -> Blobs:
        return Blobs(self, self.locate(ids))


@dataclass(frozen=True)
class Blobs(Lazy):
    listed = True

    column: BlobColumn
    spans: Spans

    def __len__(self) -> int:
        return len(self.spans)

    def slice(self, start: int, stop: int) -> Self:
        return replace(self, spans=self.spans[start:stop])

    def __iter__(self) -> Iterator[Any]:
        return self._values(self.column.parse or np.ndarray.tobytes)

    def borrow(self) -> Iterator[Any]:
        return self._values(self.column.view)

    def flat(self) -> Flat | None:
        return self.column._flat(self.spans)

    def seekable(self) -> Lazy:
        return self if self.column.parse else Sources(self.spans)

    def stack(self) -> Any:
        return as_list([None if value is MISSING else value for value in self])

    def prefetch(self) -> bool:
        return self.spans[np.flatnonzero(self.spans.size > 0)].prefetch()

    def _values(self, parse: Callable[[Bytes], Any]) -> Iterator[Any]:
        for start in range(0, len(self), _READ_BLOBS):
            spans = self.spans[start : start + _READ_BLOBS]
            present = (spans.size >= 0).tolist()
            views = (spans if all(present) else spans[np.flatnonzero(present)]).views()
            for index, there in enumerate(present, start):
                if not there:
                    yield MISSING
                    continue
                view = next(views)
                try:
                    value = parse(view)
                except (DataError, ValueError, RecursionError) as error:
                    raise DataError(f"{self._place(index)}: {error}") from error
                yield as_sample(value) if isinstance(value, np.ndarray) else value

    def _place(self, index: int) -> str:
        path = self.spans.files.shards[self.spans.file[index]].path
        return f"{path}, field {self.column.name!r} at offset {self.spans.offset[index]}"
