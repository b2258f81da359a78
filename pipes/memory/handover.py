"""Passes batches from a worker to its parent through reused shared memory.

torch makes a new shared segment for every tensor and passes its descriptor through a socket. Here a
worker builds its batches in slots of one nameless file, which the parent maps once, and a tensor is
sent as an offset. Each slot counts how often it was sent and how often the parent released it, and
is reused only when the two agree. The file does not count against /dev/shm.
"""

from __future__ import annotations

import ctypes
import functools
import mmap
import multiprocessing.util
import os
import secrets
import sys
import threading
import warnings
import weakref
from collections import deque
from multiprocessing.reduction import ForkingPickler
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.multiprocessing.reductions import reduce_tensor

from . import forks, pool
from .memory_map import MemoryMap, address_limit

_SLAB_BYTES = 256 << 20  # of address space; few maps, even for a caller who keeps every batch
_TIGHT_SLAB_BYTES = 16 << 20  # under `ulimit -v`: the main process maps every worker's slabs
_KEPT_SLABS = 32
_SEARCHED = 256  # most idle slots searched for reuse, and most slots that the parent caches
_HEADER = mmap.PAGESIZE
_PR_GET_DUMPABLE = 3
_MFD_CLOEXEC = 1
_libc = ctypes.CDLL(None, use_errno=True)
_SENT, _RELEASED, _RETIRED = range(3)


class _Address(NamedTuple):
    """The location of a slot, from which another process can map it."""

    worker: int
    fd: int
    token: str
    slab_start: int
    slab_size: int
    start: int
    size: int


class SharedSlot(pool.Slot):
    """A slot in a slab, after a header that holds its counts."""

    def __init__(self, slab: MemoryMap, address: _Address) -> None:
        self.slab, self.address = slab, address
        self.pointer = slab.address + address.start + _HEADER
        memory = slab.array()[address.start : address.start + _HEADER + address.size]
        self.counts = memory[:_HEADER].data.cast("q")
        super().__init__(memory[_HEADER:])

    def is_free(self) -> bool:
        return super().is_free() and self.counts[_SENT] == self.counts[_RELEASED]

    def is_retired(self) -> bool:
        """Tell whether the worker is done with this slot. Discarding a slot clears its counts."""
        return bool(self.counts[_RETIRED] or not self.counts[_SENT])

    def discard(self) -> bool:
        """Return the memory to the system, and tell whether that worked."""
        return self.slab.advise(mmap.MADV_REMOVE, self.address.start, _HEADER + self.address.size)


class _WorkerPool(pool.Pool):
    """A worker's batch memory. Slots are cut from slabs, which are mapped parts of one file."""

    def __init__(self) -> None:
        super().__init__()
        self._token = f"shardpipes-{secrets.token_hex(8)}"
        # Some builds of Python, such as conda's, lack os.memfd_create.
        self._fd: int = _libc.memfd_create(self._token.encode(), _MFD_CLOEXEC)
        if self._fd < 0:
            raise OSError(ctypes.get_errno(), f"memfd_create: {os.strerror(ctypes.get_errno())}")
        self._slab: MemoryMap | None = None
        self._slab_start = self._used = 0
        self.pid = os.getpid()
        self._idle: deque[pool.Slot] | None = None
        """Retired slots to reuse, on systems that cannot free part of a file, such as gVisor."""
        if not self._cut(mmap.PAGESIZE).discard():
            self._idle = deque()

    def _make(self, size: int) -> pool.Slot:
        if self._idle is None:
            return self._cut(size)
        for _ in range(min(len(self._idle), _SEARCHED)):
            if self._idle[0].size >= size and self._idle[0].is_free():
                return self._idle.popleft()
            self._idle.rotate(-1)
        return self._cut(1 << (size - 1).bit_length())  # round up, so slots stay reusable

    def _cut(self, size: int) -> SharedSlot:
        if self._slab is None or self._used + _HEADER + size > self._slab.size:
            start = self._slab_start + (self._slab.size if self._slab else 0)
            least = _SLAB_BYTES if address_limit() is None else _TIGHT_SLAB_BYTES
            length = max(least, _HEADER + size)
            os.ftruncate(self._fd, start + length)
            self._slab = MemoryMap(self._fd, length, start, writable=True)
            self._slab_start, self._used = start, 0
        slab = (self._slab_start, self._slab.size)
        address = _Address(self.pid, self._fd, self._token, *slab, self._used, size)
        self._used += _HEADER + size
        return SharedSlot(self._slab, address)

    def _retire(self, slot: pool.Slot) -> None:
        assert isinstance(slot, SharedSlot)
        if self._idle is None:
            slot.when_unused(lambda: _orphan(slot))
        else:
            self._idle.append(slot)

    def close(self) -> None:
        for slot in list(self._slots):
            assert isinstance(slot, SharedSlot)
            _orphan(slot)

    def send(self, tensor: torch.Tensor) -> tuple[tuple[Any, ...], int] | None:
        """Count a tensor's slot as sent, and return its address and offset.

        None if it has no slot.
        """
        pointer = tensor.data_ptr()
        with self._lock:
            for slot in reversed(self._slots):
                assert isinstance(slot, SharedSlot)
                if 0 <= (offset := pointer - slot.pointer) < slot.size:
                    slot.counts[_SENT] += 1
                    return tuple(slot.address), offset
        return None


def _orphan(slot: SharedSlot) -> None:
    """Mark a slot as retired. The process that releases it last frees its memory."""
    slot.counts[_RETIRED] = 1
    if slot.counts[_SENT] == slot.counts[_RELEASED]:
        slot.discard()


_worker_pool: _WorkerPool | None = None
_installed_in: int | None = None  # a process id


def install() -> None:
    """Make this worker send tensors through shared slots, if the system allows it."""
    global _worker_pool, _installed_in
    if _installed_in == os.getpid():
        return
    _installed_in = os.getpid()
    turned_off = os.environ.get("SHARDPIPES_TORCH_PICKLING", "") not in ("", "0")
    if turned_off or sys.platform != "linux":
        return
    try:
        _worker_pool = _WorkerPool()
        _check_assumptions()
    except Exception as error:
        _worker_pool = None
        warnings.warn(
            f"workers cannot share their batch memory ({error}), so tensors travel in torch's "
            "slower way. Set SHARDPIPES_TORCH_PICKLING=1 to choose that without this warning.",
            stacklevel=1,
        )
        return
    pool.use(_worker_pool)
    ForkingPickler.register(torch.Tensor, _reduce)
    multiprocessing.util.Finalize(None, _worker_pool.close, exitpriority=-100)


def _check_assumptions() -> None:
    """Raise unless the parent may open this worker's file, and tensors arrive unchanged."""
    # A process may always open its own files in /proc, so the round trip below cannot test this.
    if _libc.prctl(_PR_GET_DUMPABLE, 0, 0, 0, 0) != 1:
        raise PermissionError("this process hides its files in /proc, as after setuid()")
    for size in (8, pool.SMALL):
        sent = np.arange(size).astype(np.uint8)
        rebuild, arguments = _reduce(torch.from_numpy(sent))
        if not np.array_equal(rebuild(*arguments).numpy(), sent):
            raise ValueError("a tensor changed on its way")


def _reduce(tensor: torch.Tensor) -> tuple[Any, ...]:
    plain = tensor.is_cpu and tensor.layout == torch.strided and not tensor.requires_grad
    exotic = tensor.is_quantized or tensor.is_nested
    if not plain or exotic or _worker_pool is None or _worker_pool.pid != os.getpid():
        return reduce_tensor(tensor)  # type: ignore[no-any-return,no-untyped-call]
    # Each torch operation releases the GIL and must wait to get it back, so use few of them.
    if tensor.is_conj() or tensor.is_neg():
        tensor = tensor.resolve_conj().resolve_neg()
    # Send small tensors by value, so that a kept label or loss does not hold a slot.
    if tensor.nbytes < pool.SMALL:
        dense = tensor if tensor.is_contiguous() else tensor.clone()
        data = ctypes.string_at(dense.data_ptr(), dense.nbytes)
        return _receive, (data, 0, str(dense.dtype), tuple(dense.shape), dense.stride())
    while (place := _worker_pool.send(tensor)) is None:
        like = torch.empty_like(tensor, device="meta")
        memory = torch.from_numpy(_worker_pool.empty((tensor.nbytes,), np.uint8))
        tensor = memory.view(tensor.dtype).as_strided(like.shape, like.stride()).copy_(tensor)
    return _receive, (*place, str(tensor.dtype), tuple(tensor.shape), tensor.stride())


# What follows runs in the parent.

_slabs: dict[tuple[str, int], tuple[_Address, MemoryMap]] = {}
_known: dict[tuple[Any, ...], SharedSlot] = {}
_received: weakref.WeakSet[SharedSlot] = weakref.WeakSet()
_lock = threading.RLock()


def _receive(
    source: bytes | tuple[Any, ...], offset: int, dtype: str, shape: Any, stride: Any
) -> torch.Tensor:
    """Rebuild a tensor from its bytes, or from the address of its slot."""
    if isinstance(source, bytes):
        return _view(bytearray(source), offset, dtype, shape, stride)
    slot = _known.get(source) or _slot_at(_Address(*source))
    lease = slot.lend(slot.size)
    weakref.finalize(lease, _release, slot, os.getpid()).atexit = False
    forks.protect(lease)
    return _view(lease, offset, dtype, shape, stride)


def _view(memory: Any, offset: int, name: str, shape: Any, stride: Any) -> torch.Tensor:
    dtype, stand_in = _dtypes(name)
    if 0 in shape:
        return torch.empty(shape, dtype=dtype)
    steps = [step * stand_in.itemsize for step in stride]
    tensor = torch.from_numpy(np.ndarray(shape, stand_in, memory, offset, steps))
    return tensor if tensor.dtype is dtype else tensor.view(dtype)


@functools.cache
def _dtypes(name: str) -> tuple[torch.dtype, np.dtype[Any]]:
    """Return the torch dtype of this name, and a numpy dtype that is equal or equally wide."""
    dtype: torch.dtype = getattr(torch, name.removeprefix("torch."))
    try:
        return dtype, torch.empty(0, dtype=dtype, device="cpu").numpy().dtype
    except (TypeError, RuntimeError):
        return dtype, np.dtype(f"i{dtype.itemsize}")


def _slot_at(address: _Address) -> SharedSlot:
    with _lock:
        if len(_known) >= _SEARCHED:
            _known.clear()
        slot = SharedSlot(_slab_at(address), address)
        _known[address] = slot
        _received.add(slot)
        return slot


def slot_of(tensor: torch.Tensor) -> SharedSlot | None:
    """Find the slot in which a worker sent this tensor, if any."""
    pointer = tensor.data_ptr()
    with _lock:
        return next((s for s in _received if 0 <= pointer - s.pointer < s.address.size), None)


def _release(slot: SharedSlot, receiver: int) -> None:
    if receiver != os.getpid():  # a later worker's inherited copy of the batch
        return
    with _lock:
        slot.counts[_RELEASED] += 1
        if slot.counts[_RETIRED]:
            _orphan(slot)


def _slab_at(address: _Address) -> MemoryMap:
    key = (address.token, address.slab_start)
    with _lock:
        if key not in _slabs:
            # Batches keep their own slab mapped, and one that is dropped here can be mapped again.
            stale = [old for old in _slabs if old[0] == address.token][:-_KEPT_SLABS]
            for old, (place, _) in list(_slabs.items()):
                if old in stale or not _is_alive(place):
                    del _slabs[old]
                    _known.clear()
            if not _is_alive(address):
                raise ConnectionError(f"worker {address.worker} died before its batch was read")
            with open(_path(address), "r+b", buffering=0) as file:
                slab = MemoryMap(
                    file.fileno(), address.slab_size, address.slab_start, writable=True
                )
            _slabs[key] = (address, slab)
        return _slabs[key][1]


def _path(address: _Address) -> str:
    return f"/proc/{address.worker}/fd/{address.fd}"


def _is_alive(address: _Address) -> bool:
    try:
        return address.token in os.readlink(_path(address))
    except OSError:
        return False


def _after_fork() -> None:
    global _lock
    _lock = threading.RLock()
    _slabs.clear()
    _known.clear()
    _received.clear()


os.register_at_fork(after_in_child=_after_fork)
