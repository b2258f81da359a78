"""`File`, the interface of an open file on any kind of storage."""

import io
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np

from .._util.arrays import Bytes, Ints
from ..errors import DataError

T = TypeVar("T")


class File(ABC):
    """A read-only file. It may be used from several threads, and needs no closing."""

    path: str
    size: int
    stamp: int
    """A 64-bit key that changes whenever the bytes may have changed."""
    address: int | None = None
    """The address of the whole file in memory, if it is mapped."""

    def read(self, offset: int, size: int) -> Bytes:
        """Read these bytes. The result is read-only, and may be a view."""
        if offset < 0 or size < 0 or offset + size > self.size:
            raise self.out_of_bounds(offset, size)
        return self._read(offset, size)

    def copy_to(self, offset: int, out: Bytes) -> None:
        """Fill `out` with the bytes from `offset` on."""
        out[:] = self.read(offset, len(out))

    def read_once(self, offset: int, size: int) -> Bytes:
        """Read bytes without storing them in the cache."""
        return self.read(offset, size)

    @property
    def is_mapped(self) -> bool:
        """Whether `mapping` works, so that no read needs a request."""
        return self.address is not None

    def mapping(self, offsets: Ints, ends: Ints) -> Bytes:
        """View the whole of a mapped file. Only the given ranges of it are sure to be sound."""
        return self.read(0, self.size)

    @abstractmethod
    def _read(self, offset: int, size: int) -> Bytes: ...

    def prefetch(self, offsets: Ints, sizes: Ints) -> None:  # noqa: B027
        """Start loading these ranges.

        This is only a hint: errors are left for the read to raise.
        """

    def is_cached(self, offset: int) -> bool:
        """Whether this byte is known to be in memory already. The check itself may load it."""
        return False

    def request(self, offsets: Ints, sizes: Ints) -> None:  # noqa: B027
        """Start loading ranges that are about to be read. This is more urgent than `prefetch`."""

    def load(self, offset: int, size: int) -> None:  # noqa: B027
        """Page in these bytes of a mapped file. Raise a DataError where a read would crash."""

    def check(self) -> None:  # noqa: B027
        """Raise a DataError if the file is no longer the one that was listed."""

    def checked(self, read: Callable[[], T], *ranges: tuple[int, int]) -> T:
        """Call `read`. If it raises a DataError, fetch any cached copy anew and try once more.

        `ranges` are the starts and stops of the bytes that `read` checks; by default all.
        """
        return read()

    def out_of_bounds(self, offset: int, size: int) -> DataError:
        return DataError(
            f"{self.path}: {size} bytes at offset {offset} lie outside the file's {self.size}. "
            "It is cut short or damaged; restore it from a copy."
        )


class MemoryFile(File):
    """Bytes in memory, as a `File`. Messages name the file that they came from."""

    def __init__(self, path: str, data: Bytes | bytes) -> None:
        self._bytes = np.frombuffer(data, np.uint8)
        self.path, self.size, self.stamp = path, len(data), 0
        self.address = self._bytes.ctypes.data

    def _read(self, offset: int, size: int) -> Bytes:
        return self._bytes[offset : offset + size]


class FileStream(io.RawIOBase):
    """A `File` as a seekable binary stream, for libraries that take file objects."""

    def __init__(self, file: File) -> None:
        self._file, self.size, self._position = file, file.size, 0

    def read_at(self, offset: int, size: int) -> Bytes:
        """Read up to `size` bytes from `offset` on, without moving the position."""
        size = min(size, self.size - offset)
        return self._file.read(offset, size) if size > 0 else np.empty(0, np.uint8)

    def read(self, size: int | None = -1) -> bytes:
        """Read up to `size` bytes from the position on; by default all that are left."""
        return self._next(self.size if size is None or size < 0 else size).tobytes()

    def readall(self) -> bytes:
        """Read from the position to the end."""
        return self.read()

    def readinto(self, buffer: Any) -> int:
        """Fill `buffer` from the position on, and return the count of bytes."""
        out = memoryview(buffer).cast("B")
        data = self._next(len(out))
        out[: len(data)] = data.data
        return len(data)

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        """Move the position, as in any file, but never to before the start."""
        self._position = max(0, offset + (0, self._position, self.size)[whence])
        return self._position

    def readable(self) -> bool:
        """Return True."""
        return True

    def seekable(self) -> bool:
        """Return True."""
        return True

    def _next(self, size: int) -> Bytes:
        data = self.read_at(self._position, size)
        self._position += len(data)
        return data
