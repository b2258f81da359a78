"""Direct reads that do not wait for the model.

kvikio loads and starts cuFile, but its Python reads first wait for the default stream, and its
reads on a stream can hold up the model's. So `cuFileRead` is called from here, on threads.
"""

from __future__ import annotations

import ctypes
import functools
import os
import weakref
from concurrent.futures import Future
from ctypes import byref, c_int, c_int64, c_size_t, c_ssize_t, c_uint, c_void_p
from typing import NamedTuple

import torch

from ..._util.executor import Executor
from ..streams import libcuda, working_on

# These are from cufile.h.
_OPAQUE_FD = 1
_ALLOW_COMPAT_MODE = 1 << 1
_NVME, _NVME_P2P = 4, 1 << 11
_P2PDMA_OR_C2C = 1 << 0 | 1 << 3


class _CuFileDescriptor(ctypes.Structure):
    """CUfileDescr_t."""

    _fields_ = (("type", c_int), ("fd", c_int64), ("operations", c_void_p))


class _Properties(ctypes.Structure):
    """The start of CUfileDrvProps_t."""

    _fields_ = (
        ("nvidia_fs_version", c_uint * 2),
        ("sizes", c_size_t * 2),
        ("status", c_uint),
        ("control", c_uint),
        ("rest", c_uint * 64),
    )


@functools.cache
def _library() -> ctypes.CDLL:
    library = ctypes.CDLL("libcufile.so.0", use_errno=True)
    library.cuFileRead.argtypes = c_void_p, c_void_p, c_size_t, c_int64, c_int64
    library.cuFileRead.restype = c_ssize_t
    return library


class SetUp(NamedTuple):
    may_fall_back: bool
    has_gds: bool


def set_up() -> SetUp:
    """Query the open driver. kvikio caches its first answer, which may be all zeros."""
    library, found, nvme = _library(), _Properties(), c_uint()
    _check(library.cuFileDriverGetProperties(byref(found)))
    if hasattr(library, "cuFileDriverGetP2PFlags"):  # older versions have a bit of `status`
        library.cuFileDriverGetP2PFlags(_NVME, byref(nvme))
    signs = *found.nvidia_fs_version, found.status & _NVME_P2P, nvme.value & _P2PDMA_OR_C2C
    return SetUp(bool(found.control & _ALLOW_COMPAT_MODE), any(signs))


class Reading(NamedTuple):
    future: Future[int]

    def get(self) -> int:
        return self.future.result()


class DirectFile:
    """A file for direct reads, like `kvikio.CuFile`. It closes with its last reference."""

    def __init__(self, path: str, threads: int) -> None:
        self._handle, self._threads = c_void_p(), threads
        fd = os.open(path, os.O_RDONLY | os.O_DIRECT)
        weakref.finalize(self, _close, self._handle, fd, os.getpid()).atexit = False
        descriptor = _CuFileDescriptor(_OPAQUE_FD, fd)
        _check(_library().cuFileHandleRegister(byref(self._handle), byref(descriptor)))

    def pread(self, out: torch.Tensor, size: int, offset: int, task_size: int) -> Reading:
        """Start one read. No work on any stream may still use the memory of `out`."""
        return Reading(_executor(out.device, self._threads).start(self._read, out, size, offset))

    def _read(self, out: torch.Tensor, size: int, offset: int) -> int:
        with working_on(out.device):
            bind(out.device)
            done: int = _library().cuFileRead(self._handle, out.data_ptr(), size, offset, 0)
            if done == -1:
                raise RuntimeError(os.strerror(ctypes.get_errno()))
        _check(max(0, -done))
        return done


def bind(device: torch.device) -> None:
    """Make torch's CUDA context on `device` current in this thread. torch does that lazily."""
    _check(libcuda().cuCtxSetCurrent(_context(device.index)), "CUDA")


@functools.cache
def _context(index: int) -> c_void_p:
    device, context = c_int(), c_void_p()
    _check(libcuda().cuDeviceGet(byref(device), index), "CUDA")
    _check(libcuda().cuDevicePrimaryCtxRetain(byref(context), device), "CUDA")
    return context


@functools.cache
def _executor(device: torch.device, threads: int) -> Executor:
    return Executor(threads)


def _close(handle: c_void_p, fd: int, owner: int) -> None:
    if handle and os.getpid() == owner:
        _library().cuFileHandleDeregister(handle)
    os.close(fd)


def _check(code: int, library: str = "cuFile") -> None:
    if code:
        raise RuntimeError(f"{library} error {code}")
