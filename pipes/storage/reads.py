"""Local files that are read with `pread`. Unlike a map, that cannot crash on an I/O error."""

import contextlib
import io
import itertools
import os
import time
import weakref
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, TypeVar

import numpy as np

from .._util.arrays import Bytes, Ints, merged
from ..errors import DataError
from . import descriptors, splice
from .descriptors import Descriptor
from .file import File
from .local import ListedFile, LocalFile, unreadable
from .mapped import advised_ranges
from .mounts import Mount
from .read_buffers import HELD_BYTES, THREADS, ReadBuffers, Task

T = TypeVar("T")

SMALL = 1024
"""Reads below this size are mostly entries of a table, so their neighbours are read with them."""
_GRAIN = 16 << 10
_TASK_BYTES = 1 << 20
_SPLICE_BYTES = 512 << 10
_MOST_BUFFERS = 512  # one `preadv` takes at most 1,024

_keys = itertools.count()


class ReadFile(LocalFile):
    """A file that is read with `pread`. It reopens its descriptor and buffers ranges as needed."""

    def __init__(self, listed: ListedFile, mount: Mount, descriptor: Descriptor) -> None:
        super().__init__(listed, mount)
        cached_fuse = mount.kind.startswith("fuse") and not mount.direct
        self._read_small = splice.spliced if cached_fuse and splice.AVAILABLE else os.preadv
        self._key, self._held = next(_keys), ReadBuffers()
        weakref.finalize(self, _let_go, self._key, self._held).atexit = False
        self.examine(descriptor.number)
        descriptors.keep(self._key, descriptor)
        # Pending reads must not keep the file alive.
        self._fetch = partial(_fetch, weakref.proxy(self))

    def _read(self, offset: int, size: int) -> Bytes:
        stop = offset + size
        runs = self._held.find(offset, stop)
        if runs is None and 0 < size < SMALL:
            low, high = self._widened(offset, size)
            self._held.cover(low, min(high, self.size), self._fetch)
            runs = self._held.find(offset, stop)
        if not runs:
            return _fetch(self, offset, stop)
        try:
            parts = [run.result()[max(0, offset - run.start) : stop - run.start] for run in runs]
        except DataError:  # the error may be in bytes that are not wanted
            return _fetch(self, offset, stop)
        data: Bytes = parts[0] if len(parts) == 1 else np.concatenate(parts)
        data.flags.writeable = False
        return data

    def read_into(self, offset: int, buffers: list[memoryview], size: int) -> None:
        """Fill `buffers`, `size` bytes in total, from read-ahead bytes or else from the file."""
        runs = self._held.find(offset, offset + size)
        if not runs:
            return self._pread(offset, buffers, size)
        for buffer in buffers:
            buffer[:] = self._read(offset, len(buffer)).data
            offset += len(buffer)

    def request(self, offsets: Ints, sizes: Ints) -> None:
        if self.mount.is_slow:
            self._begin(offsets, sizes)

    def prefetch(self, offsets: Ints, sizes: Ints) -> None:
        if not self.mount.takes_advice:
            return self._begin(offsets, sizes)
        with contextlib.suppress(DataError, OSError):
            descriptor = self._descriptor()
            for start, length in advised_ranges(offsets, sizes):
                os.posix_fadvise(descriptor.number, start, length, os.POSIX_FADV_WILLNEED)

    def _begin(self, offsets: Ints, sizes: Ints) -> None:
        kept = np.flatnonzero((sizes > 0) & (offsets >= 0) & (offsets < self.size))
        kept = kept[np.argsort(offsets[kept], kind="stable")]
        kept = kept[np.cumsum(sizes[kept]) <= HELD_BYTES // 4]
        starts, stops = self._widened(offsets[kept], sizes[kept])
        starts, stops = merged(starts, stops.clip(max=self.size))
        for start, stop in zip(starts.tolist(), stops.tolist(), strict=True):
            for run in self._held.cover(start, stop, self._fetch):
                run.begin()

    def _widened(self, offset: Any, size: Any) -> tuple[Any, Any]:
        """Widen small ranges to whole grains. The arguments are numbers or arrays."""
        grain = 1 + (_GRAIN - 1) * (size < SMALL)
        return offset - offset % grain, -(-(offset + size) // grain) * grain

    def _pread(self, offset: int, buffers: list[memoryview], size: int) -> None:
        began, stop = time.perf_counter(), offset + size
        read = self._read_small if size <= _SPLICE_BYTES else os.preadv
        while True:
            descriptor = self._descriptor()
            try:
                count = read(descriptor.number, buffers, offset)
            except OSError:  # a handle goes stale when its file is replaced or the server restarts
                descriptors.drop(self._key)
                descriptor = self._descriptor()
                try:
                    count = os.preadv(descriptor.number, buffers, offset)
                except OSError as error:
                    raise unreadable(f"{self.path}, offset {offset},", error) from error
            if (offset := offset + count) == stop:
                return self.mount.note_read(size, time.perf_counter() - began)
            if not count:
                raise self.changed(f"then {self.size} bytes, now at most {offset}")
            buffers = _after(buffers, count)

    def _descriptor(self) -> Descriptor:
        if (descriptor := descriptors.kept(self._key)) is None:
            try:
                descriptor = Descriptor(self.path)
            except OSError as error:
                raise unreadable(self.path, error) from error
            self.examine(descriptor.number)
            descriptors.keep(self._key, descriptor)
        return descriptor

    def _forget(self) -> None:
        _let_go(self._key, self._held)


def _after(buffers: list[memoryview], count: int) -> list[memoryview]:
    """Return the unfilled rest of the buffers, after a short read of `count` bytes."""
    full = 0
    while count >= len(buffers[full]):
        count, full = count - len(buffers[full]), full + 1
    return [buffers[full][count:], *buffers[full + 1 :]]


def _let_go(key: int, held: ReadBuffers) -> None:
    descriptors.drop(key)
    held.clear()


def _fetch(file: ReadFile, start: int, stop: int) -> Bytes:
    data = np.empty(stop - start, np.uint8)
    if len(data):
        file._pread(start, [data.data], len(data))
    data.flags.writeable = False
    return data


def read_rows(files: Mapping[int, File], file: Ints, offset: Ints, out: Bytes) -> None:
    """Fill each row of `out` from its file and offset. Neighbours in a file share one call."""
    width, memory = out.shape[1], out.reshape(-1).data
    order = np.lexsort((offset, file))
    file, offset = file[order], offset[order]
    apart = (file[1:] != file[:-1]) | (offset[1:] != offset[:-1] + width)
    most = max(1, min(_MOST_BUFFERS, _TASK_BYTES // width))
    apart[most - 1 :: most] = True
    firsts = np.flatnonzero(np.append(True, apart))
    rows = [memory[start : start + width] for start in (order * width).tolist()]
    bounds = itertools.pairwise([*firsts.tolist(), len(rows)])
    calls = list(zip(file[firsts].tolist(), offset[firsts].tolist(), bounds, strict=True))

    def read(first: int, stop: int) -> None:
        for number, start, (low, high) in calls[first:stop]:
            if isinstance(source := files[number], ReadFile):
                source.read_into(start, rows[low:high], (high - low) * width)
            else:
                out[order[low:high]] = source.read(start, (high - low) * width).reshape(-1, width)

    slow = any(isinstance(each, ReadFile) and each.mount.is_slow for each in files.values())
    count = min(len(calls), THREADS if slow else out.size // (4 * _TASK_BYTES) + 1, THREADS)
    cuts = [len(calls) * part // count for part in range(count + 1)]
    tasks = [Task(partial(read, *cut)) for cut in itertools.pairwise(cuts)]
    for task in tasks[:0:-1]:
        task.begin()
    for task in tasks:
        task.result()


class LocalStream(io.FileIO):
    """A local file as a stream. Its errors name the file, and it raises if the file changes."""

    def __init__(self, file: File) -> None:
        super().__init__(file.path)
        self._file = file

    def readinto(self, buffer: Any) -> int:
        return self._checked(super().readinto, buffer)

    def readall(self) -> bytes:
        return self._checked(super().readall)

    def close(self) -> None:
        super().close()
        vars(self).pop("_file", None)  # the `File` holds a descriptor of its own

    def _checked(self, read: Callable[..., T], *arguments: Any) -> T:
        try:
            result = read(*arguments)
        except OSError as error:
            raise unreadable(str(self.name), error) from error
        self._file.check()
        return result
