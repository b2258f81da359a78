"""One stored value as a file of its own, read only where it is needed."""

from __future__ import annotations

import os
from collections.abc import Callable, Hashable
from typing import Any

import numpy as np

from .._util.arrays import Bytes
from ..errors import DataError
from .file import File, FileStream, MemoryFile
from .shard import Shard, local_shard, open_file
from .spans import Spans


class UnreadableError(DataError):
    """A read failed during decoding. That is not a bad sample, so `on_error` does not skip it."""


class Source(FileStream):
    """The bytes of one value as a seekable, read-only binary file, for a decoder that `seeks`.

    Only what is read is fetched and verified. It needs no closing.

    Args:
        value: Bytes, a uint8 array, a `pathlib.Path`, or an item of `list_shards`.

    Attributes:
        size: The length in bytes.
        name: The path, if the value is a file of its own.
        identity: Equal for two sources of the same stored bytes, and so a key for a cache. None
            for bytes in memory.

    >>> from shardpipes.extend import Source
    >>> source = Source(b"header and body")
    >>> source.seek(-4, 2), source.read(), source.read_at(0, 6).tobytes()
    (11, b'body', b'header')
    """

    name: str | None = None

    def __init__(self, value: Any) -> None:
        file = _open(value)
        self._at(file, 0, file.size)
        self.name = file.path if isinstance(value, os.PathLike) else None

    @classmethod
    def _within(cls, file: File, offset: int, size: int) -> Source:
        return cls.__new__(cls)._at(file, offset, size)

    @classmethod
    def _of_span(cls, spans: Spans, index: int, read: Callable[[], list[Bytes]] | None) -> Source:
        """Make a source for span `index`. `read`, if given, returns the bytes of all spans."""
        files, number, start = spans.files, spans.file.item(index), spans.offset.item(index)
        source = cls._within(files[number], start, spans.size.item(index))
        if read:
            source._fetch = lambda at, size: read()[index][at - start : at - start + size]
        else:
            source._fetch = lambda *span: next(Spans(files, *_ints(number, *span)).views())
        return source

    def _at(self, file: File, offset: int, size: int) -> Source:
        self._file, self._offset, self.size, self._position = file, offset, size, 0
        self._fetch: Callable[[int, int], Bytes] = file.read
        self._failure: Exception | None = None
        return self

    @property
    def identity(self) -> Hashable | None:
        stamp = self._guarded(lambda: self._file.stamp)
        return (stamp, self._offset, self.size) if stamp else None

    def read_at(self, offset: int, size: int) -> Bytes:
        """Read up to `size` bytes from `offset`, as a read-only uint8 array that may be a view.

        From remote storage this is one round trip. It does not move the position.
        """
        if offset < 0:
            raise DataError(f"it points to offset {offset}, before its start")
        size = min(size, self.size - offset)
        if size <= 0:
            return np.empty(0, np.uint8)
        data: Bytes = self._guarded(self._fetch, self._offset + offset, size)
        return data

    def prefetch(self, offset: int, size: int) -> None:
        """Start to load bytes that many small reads will soon ask for."""
        if (size := min(size, self.size - offset)) > 0 and offset >= 0:
            load = self._file.request if self._file.address is None else self._file.prefetch
            load(*_ints(self._offset + offset, size))

    def _guarded(self, fn: Callable[..., Any], *arguments: Any) -> Any:
        try:
            return fn(*arguments)
        except Exception as error:
            failure = UnreadableError(str(error)) if isinstance(error, DataError) else error
            self._failure = failure
            raise failure from error.__cause__

    def _raise_failure(self) -> None:
        """Raise the error of a failed read, which a C library may have hidden or replaced."""
        if self._failure:
            raise self._failure


def as_source(value: Any) -> Any:
    """Wrap a value that stands for bytes in a `Source`. Return anything else as it is."""
    if isinstance(value, Source):
        value._position = 0
        return value
    is_array = isinstance(value, np.ndarray) and value.dtype == np.uint8 and value.ndim == 1
    is_file = isinstance(value, bytes | bytearray | memoryview | os.PathLike)
    return Source(value) if is_array or is_file else value


def _open(value: Any) -> File:
    if not isinstance(value, os.PathLike):
        data = np.ascontiguousarray(value) if isinstance(value, np.ndarray) else value
        return MemoryFile("the value", memoryview(data).toreadonly().cast("B"))  # type: ignore[arg-type]
    try:
        shard = value if isinstance(value, Shard) else local_shard(os.path.abspath(value), None)
        if shard is None:
            raise DataError(f"{value} cannot be read: there is no such file. Restore or remove it.")
        return open_file(shard)
    except DataError as error:
        raise UnreadableError(str(error)) from error.__cause__


def _ints(*values: int) -> list[Any]:
    return [np.array([value]) for value in values]
