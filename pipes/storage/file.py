"""What every kind of storage offers for one open file."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import TypeVar

import numpy as np

from .._util.arrays import Bytes, Ints
from ..errors import DataError

T = TypeVar("T")


class File(ABC):
    """A read-only file. It may be used from several threads, and needs no closing."""

    path: str
    size: int
    stamp: int
    """A 64-bit key that changes whenever the bytes may have."""
    address: int | None = None
    """Where the whole file lies in memory, if it does."""

    def read(self, offset: int, size: int) -> Bytes:
        """These bytes, read-only and perhaps not copied."""
        if offset < 0 or size < 0 or offset + size > self.size:
            raise self.out_of_bounds(offset, size)
        return self._read(offset, size)

    def read_once(self, offset: int, size: int) -> Bytes:
        """Like `read`, for bytes that are not worth a place in the cache."""
        return self.read(offset, size)

    @abstractmethod
    def _read(self, offset: int, size: int) -> Bytes: ...

    def prefetch(self, offsets: Ints, sizes: Ints) -> None:  # noqa: B027
        """Start to load these ranges. Only a hint: errors wait for the read."""

    def is_cached(self, offset: int) -> bool:
        """Whether this byte is known to have been in memory. Finding out may bring it there."""
        return False

    def request(self, offsets: Ints, sizes: Ints) -> None:  # noqa: B027
        """Like `prefetch`, for ranges that are about to be read."""

    def load(self, offset: int, size: int) -> None:  # noqa: B027
        """Raise a DataError if these bytes of a mapped file cannot be had: a read would crash."""

    def check(self) -> None:  # noqa: B027
        """Raise a DataError if the file is no longer the one that was listed."""

    def checked(self, read: Callable[[], T], *ranges: tuple[int, int]) -> T:
        """`read()`. If it raises a DataError, a copy of the file is renewed for one more try.

        `ranges` are the starts and stops of the bytes that it checks; by default all.
        """
        return read()

    def out_of_bounds(self, offset: int, size: int) -> DataError:
        return DataError(
            f"{self.path}: {size} bytes at offset {offset} lie outside the file's {self.size}. "
            "It is cut short or damaged; restore it from a copy."
        )


class MemoryFile(File):
    """Bytes that are at hand, known in messages by the file that they came from."""

    def __init__(self, path: str, data: Bytes | bytes) -> None:
        self._bytes = np.frombuffer(data, np.uint8)
        self.path, self.size, self.stamp = path, len(data), 0
        self.address = self._bytes.ctypes.data

    def _read(self, offset: int, size: int) -> Bytes:
        return self._bytes[offset : offset + size]
