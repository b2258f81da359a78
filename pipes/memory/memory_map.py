"""Memory maps that hold no file descriptor, unlike those of the `mmap` module."""

from __future__ import annotations

import ctypes
import errno
import mmap
import os
import resource
import weakref
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from .._util.arrays import Bytes

_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype = ctypes.c_void_p
_libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_int64]
_libc.munmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t]
_libc.madvise.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]
_FAILED = ctypes.c_void_p(-1).value


def address_limit() -> int | None:
    """Return the bytes that `ulimit -v` allows this process, or None if unlimited."""
    limit = resource.getrlimit(resource.RLIMIT_AS)[0]
    return None if limit == resource.RLIM_INFINITY else limit


class MemoryMap:
    """Bytes of an open file, mapped until this object and every array made from it are gone."""

    def __init__(self, fd: int, size: int, offset: int = 0, *, writable: bool = False) -> None:
        protection = mmap.PROT_READ | (mmap.PROT_WRITE if writable else 0)
        length = max(size, 1)
        self.address: int = _libc.mmap(None, length, protection, mmap.MAP_SHARED, fd, offset)
        if self.address == _FAILED and not writable and ctypes.get_errno() == errno.ENODEV:
            # FUSE mounts with direct_io allow only private maps.
            self.address = _libc.mmap(None, length, protection, mmap.MAP_PRIVATE, fd, offset)
        if self.address == _FAILED:
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
        self.size = size
        self.__array_interface__ = {
            "version": 3,
            "shape": (size,),
            "typestr": "|u1",
            "data": (self.address, not writable),
        }
        weakref.finalize(self, _libc.munmap, self.address, length).atexit = False

    def array(self) -> Bytes:
        import numpy as np  # imported late, so that the fetcher process starts without it

        return np.asarray(self)

    def advise(self, advice: int, offset: int, size: int) -> bool:
        """Call madvise on the pages that hold these bytes. Return whether it succeeded."""
        slack = offset % mmap.PAGESIZE
        size = min(size, self.size - offset)
        return bool(_libc.madvise(self.address + offset - slack, size + slack, advice) == 0)
