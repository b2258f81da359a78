"""Columns that read each batch onto a device while the previous batch is in use."""

from __future__ import annotations

import math
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ..._util.arrays import Ints, Keys
from ..._util.validate import check_choice
from ...core.boxes import BoxColumn
from ...core.collate import has_tensor_type
from ...core.columns import ArrayColumn
from ...core.dataset import Column, Dataset
from ...core.field import FieldSpec
from ...core.lazy import Lazy
from ...errors import PipeError, UsageError
from ...storage.names import is_url
from .reader import REMOTE, STRIDED, Reader
from .target import choose, import_cupy

_READ_BYTES = 16 << 20  # how much is read at once when samples are taken one by one
_MAX_ROWS = 1024
_SMALL_BYTES = 16 << 10  # scattered values under this size are read by the host


def on_device(
    dataset: Dataset,
    *,
    device: Any = "cuda",
    output: str = "torch",
    fallback: bool = True,
    verify: bool = True,
) -> Dataset:
    """Return a dataset whose numeric array fields are read into the memory of `device`.

    Args:
        output: "torch" for tensors, or "cupy".
        fallback: False refuses every route but a direct one.
        verify: Check the format's checksums, which reads each page once through the host.
    """
    check_choice("output", output, "torch", "cupy")
    check_choice("fallback", fallback, True, False)
    target, path = choose(device), dataset.shards[0].path
    if output == "cupy":
        if target.type != "cuda":
            raise UsageError("output='cupy' needs a CUDA device")
        import_cupy()
    reader = Reader(target, output, fallback, verify)
    moved: dict[str, Column] = {}
    for name, column in dataset.columns.items():
        if size := _sample_bytes(column, dataset):
            moved[name] = DeviceColumn(column, reader, size)
            if isinstance(column, BoxColumn) and not _has_ranges(column, dataset):
                reader.admit(STRIDED, f"{path}, field {name!r},")
    if not moved:
        raise UsageError(
            f"{path} has no field of fixed-size numeric arrays among {list(dataset.columns)}. "
            "Use the plain reader, and to_device after decode and batch."
        )
    if is_url(path):
        reader.admit(REMOTE, path)
    reader.announce(path)
    return replace(dataset, columns=dataset.columns | moved)


def _has_ranges(column: BoxColumn, dataset: Dataset) -> bool:
    first = np.arange(min(len(dataset), 1))
    return not len(first) or column.plan(first, first.view(np.uint64)).ranges() is not None


def _sample_bytes(column: Column, dataset: Dataset) -> int | None:
    """Estimate a value's bytes (at least 1). Return None if it cannot be a tensor."""
    if isinstance(column, ArrayColumn):
        dtype, shape = column.dtype, column.shape
    elif isinstance(column, BoxColumn):
        dtype, first = column.boxes.dtype, np.arange(min(len(dataset), 1))
        shape = column.spec.shape or column.boxes.shapes(first).max(axis=0, initial=1).tolist()
    else:
        return None
    return max(1, math.prod(shape) * dtype.itemsize) if has_tensor_type(dtype) else None


class DeviceColumn(Column):
    """A column that is read onto a device. It starts the next batch's reads early.

    It guesses that batches are stacked in order and have one size.

    A wrong guess costs only its reads.
    """

    def __init__(self, source: Column, reader: Reader, sample_bytes: int) -> None:
        self.source, self.reader, self.sample_bytes = source, reader, sample_bytes
        self.spec = FieldSpec(ragged=source.spec.ragged, classes=source.spec.classes)
        self._latest = _Latest()
        self._batch: int | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return DeviceColumn, (self.source, self.reader, self.sample_bytes)

    def take(self, ids: Ints, keys: Keys) -> Lazy:
        self.reader.check_process()
        take = _PlannedBatches(self.source, ids, keys)
        if latest := self._latest.take():
            latest.following = weakref.ref(take)
        self._latest.take = weakref.ref(take)
        return OnDevice(self, take, 0, len(ids))

    def read(self, ids: Ints) -> Any:
        return self.source.read(ids)

    def lengths(self, ids: Ints) -> Ints:
        return self.source.lengths(ids)

    def changes(self, count: int) -> Ints:
        return self.source.changes(count)

    def read_batch(self, take: _PlannedBatches, start: int, stop: int, size: int) -> Any:
        """Read the samples from `start` to `stop`, and start reading the next `size`."""
        self.reader.check_process()
        finish = take.early.pop((start, stop), None) or self.reader.start(take.plan(start, stop))
        take.early.clear()
        steady, self._batch = self._batch in (None, size), size
        following, start = (take, stop) if stop < len(take.ids) else (take.following(), 0)
        if steady and size and following:
            stop = min(start + size, len(following.ids))
            with suppress(PipeError):  # it is raised again when that batch is asked for
                following.early[start, stop] = self.reader.start(following.plan(start, stop))
        return finish()


class _Latest(threading.local):
    """State for each thread, since the read-ahead thread plans in another order."""

    def __init__(self) -> None:
        self.take: Callable[[], _PlannedBatches | None] = lambda: None


class _PlannedBatches:
    """The samples of many batches, and the reads started early for them, which it keeps alive."""

    def __init__(self, source: Column, ids: Ints, keys: Keys) -> None:
        self.source, self.ids, self.keys = source, ids, keys
        self.early: dict[tuple[int, int], Callable[[], Any]] = {}
        self.following: Callable[[], _PlannedBatches | None] = lambda: None

    def plan(self, start: int, stop: int) -> Lazy:
        ids, keys = self.ids[start:stop], self.keys[start:stop]
        if not isinstance(self.source, BoxColumn):
            return self.source.take(ids, keys)
        return (boxes := self.source.plan(ids, keys)).ranges() or boxes


@dataclass(frozen=True)
class OnDevice(Lazy):
    column: DeviceColumn
    take: _PlannedBatches
    start: int
    stop: int

    def __len__(self) -> int:
        return self.stop - self.start

    def slice(self, start: int, stop: int) -> Lazy:
        return replace(self, start=self.start + start, stop=self.start + stop)

    def __iter__(self) -> Iterator[Any]:
        step = min(max(1, _READ_BYTES // self.column.sample_bytes), _MAX_ROWS)
        for start in range(0, len(self), step):
            part = self.start + start, min(self.start + start + step, self.stop)
            yield from self.column.read_batch(self.take, *part, step)

    def stack(self) -> Any:
        return self.column.read_batch(self.take, self.start, self.stop, len(self))

    def prefetch(self) -> bool:
        # Direct reads bypass the page cache, so filling it would read their bytes twice.
        if self.column.reader.uses_page_cache or self.column.sample_bytes < _SMALL_BYTES:
            part = slice(self.start, self.stop)
            return self.column.source.take(self.take.ids[part], self.take.keys[part]).prefetch()
        return True
