"""Remote files, read through the cache."""

import contextlib
import io
import threading
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import numpy as np

from ..._util.arrays import Bytes, Ints, Range, merge_ranges
from ...errors import DataError, PipeError
from ..cache import maps
from ..file import File, FileStream
from ..names import redact
from . import link
from .mapped_segments import MappedSegments
from .objects import MissingError, Object, RefusedError
from .segments import SEGMENT, cut, widen

T = TypeVar("T")

_STRIDE = 32 * SEGMENT
_MOST_GATHERED = 4096 * SEGMENT
_MOST_DAMAGED = 16  # a file that is damaged in this many places is damaged at its source


class RemoteFile(File):
    """One version of a remote object. Cache hits are read directly; misses wait for the fetcher."""

    def __init__(self, source: Object) -> None:
        if source.cache.problem:
            raise PipeError(source.cache.problem)
        self.path, self.size = redact(source.url), source.size
        self._source = self._versioned = source
        self._views = None if source.version is None else MappedSegments(source.segments())
        self._damaged: set[tuple[Range, ...]] = set()

    @property
    def stamp(self) -> int:  # type: ignore[override]
        return self._resolve().segments.key >> 64

    def _read(self, offset: int, size: int) -> Bytes:
        views, stop = self._resolve(), offset + size
        data = views.view(offset, stop) if 0 < size <= SEGMENT - offset % SEGMENT else None
        if data is None:
            data = np.empty(size, np.uint8)
            for low, high in cut(offset, stop, _STRIDE):
                self._fill(views, low, data[low - offset : high - offset])
            data.flags.writeable = False
        return data

    def read_once(self, offset: int, size: int) -> Bytes:
        if not 0 <= offset < offset + size <= self.size:
            return self.read(offset, size)
        self._resolve()
        return np.frombuffer(
            link.call("read_range", self._versioned, offset, offset + size), np.uint8
        )

    def checked(self, read: Callable[[], T], *ranges: Range) -> T:
        try:
            return read()
        except DataError as error:
            known = ranges in self._damaged or len(self._damaged) >= _MOST_DAMAGED
            if known or not self.discard(error, *ranges):
                raise
        self._damaged.add(ranges)
        result = read()
        self._damaged.discard(ranges)
        return result

    def discard(self, error: BaseException | None, *ranges: Range) -> bool:
        """If `error` is about bad bytes, drop these ranges, or the whole file, from the cache."""
        blames = isinstance(error, DataError) and not isinstance(error, MissingError | RefusedError)
        if not (blames and (views := self._views)):
            return False
        for start, stop in ranges or [(0, self.size)]:
            views.segments.discard(*widen(max(start, 0), stop, self.size))
        views.forget()
        return True

    def prefetch(self, offsets: Ints, sizes: Ints) -> None:
        """Queue these ranges in the fetcher. It drops them when the calling thread ends."""
        if (gathered := _gathering.hints) is None:
            return self.hint(offsets, sizes)
        gathered.setdefault(self, []).append((offsets, sizes))
        _gathering.size += int(sizes.sum())
        if _gathering.size > _MOST_GATHERED:
            _send_hints()

    def hint(self, offsets: Ints, sizes: Ints) -> None:
        """Queue these ranges in the fetcher at once, even inside `joined_hints`."""
        with contextlib.suppress(PipeError, OSError):
            runs, known = self._runs(offsets, sizes), self._views
            if runs := [run for run in runs if not (known and known.segments.renew(*run))]:
                link.call("hint", self._source, runs)

    def request(self, offsets: Ints, sizes: Ints) -> None:
        with contextlib.suppress(PipeError, OSError):
            runs, known = self._runs(offsets, sizes), self._views
            if runs := [run for run in runs if not (known and known.holds(*run))]:
                _send_hints()
                link.call("request", self._source, runs)

    def _fill(self, views: MappedSegments, start: int, out: Bytes) -> None:
        stop, fetched = start + len(out), False
        for low, high in cut(start, stop, SEGMENT):
            part = views.view(low, high)
            if part is None and not fetched:
                _send_hints()
                link.call("fetch", self._source, *widen(low, stop, self.size))
                part, fetched = views.view(low, high), True
            if part is None:  # the cache is too small or too busy to have kept it
                maps.release()
                part = self.read_once(low, high - low)
            out[low - start : high - start] = part

    def _runs(self, offsets: Ints, sizes: Ints) -> list[Range]:
        """Widen these ranges to whole grains, sort them, and merge those that touch."""
        return merge_ranges(
            widen(offset, offset + size, self.size)
            for offset, size in zip(offsets.tolist(), sizes.tolist(), strict=True)
            if size > 0 and 0 <= offset < self.size
        )

    def _resolve(self) -> MappedSegments:
        if self._views is None:
            self._versioned = link.call("resolve", self._source)
            self._views = MappedSegments(self._versioned.segments())
        return self._views


class _Gathering(threading.local):
    hints: dict[RemoteFile, list[tuple[Ints, Ints]]] | None = None
    size = 0


_gathering = _Gathering()


@contextlib.contextmanager
def joined_hints() -> Iterator[None]:
    """Hold back this thread's hints until the block ends, or the thread itself has to wait.

    Fields are prefetched one by one, and their neighbouring bytes should share a request.
    """
    _gathering.hints, _gathering.size = {}, 0
    try:
        yield
        _send_hints()
    finally:
        _gathering.hints = None


def _send_hints() -> None:
    if gathered := _gathering.hints:
        _gathering.hints, _gathering.size = {}, 0
        for file, parts in gathered.items():
            file.hint(*map(np.concatenate, zip(*parts, strict=True)))


class RemoteReader(io.BufferedReader):
    """A buffered remote stream. On a data error it drops the cached bytes, for the next run."""

    def __exit__(self, kind: Any, error: BaseException | None, traceback: Any) -> None:
        assert isinstance(self.raw, RemoteStream)
        self.raw.file.discard(error)
        self.close()


class RemoteStream(FileStream):
    """A seekable stream that reads further ahead the longer it is read in order."""

    def __init__(self, source: Object) -> None:
        self.file = RemoteFile(source)
        super().__init__(self.file)
        self._farthest = min(32 * SEGMENT, source.cache.limit // 16)
        self.name = self.file.path
        self._run = self._hinted = 0

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        before, position = self._position, super().seek(offset, whence)
        if not before <= position <= self._hinted:
            self._run, self._hinted = 0, position
        return position

    def _next(self, size: int) -> Bytes:
        if (size := min(size, self.size - self._position)) > 0:
            self._read_ahead(size)
        return super()._next(size)

    def _read_ahead(self, size: int) -> None:
        end = self._position + size
        reach = end + min(self._farthest, 8 * self._run)
        reach -= reach % SEGMENT
        start = max(self._hinted, end)
        if reach > start:
            self.file.hint(np.array([start]), np.array([reach - start]))
        self._run, self._hinted = self._run + size, max(start, reach)
