"""Pinned host memory, from which a GPU can copy while it computes.

A batch is built in pinned memory, or its worker's memory is registered as pinned. Any other batch
is copied into pinned memory first.
"""

from __future__ import annotations

import ctypes
import functools
import os
import weakref
from contextlib import AbstractContextManager, nullcontext, suppress
from typing import Any

import numpy as np
import torch

from .._util.arrays import Bytes
from ..memory import handover, pool
from .streams import libcuda, side_stream, working_on

_MOST_BYTES = 4 << 30  # the most pinned by a pool or a loader; it cannot be swapped out
_PORTABLE = 1  # CU_MEMHOSTREGISTER_PORTABLE
WORDS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64, 16: torch.complex128}
"""For each item size in bytes, a torch dtype that numpy has too."""


def empty(size: int, device: torch.device) -> torch.Tensor:
    """Allocate `size` pinned bytes, in the context of `device`."""
    with working_on(device):
        return torch.empty(size, dtype=torch.uint8, pin_memory=True)


def batches_for(device: torch.device) -> AbstractContextManager[None]:
    """Build this thread's batches in pinned memory, inside the block."""
    return pool.using(_pool_for(device)) if device.type == "cuda" else nullcontext()


class _PinnedPool(pool.Pool):
    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self._device = device
        self._pinned: weakref.WeakValueDictionary[int, Bytes] = weakref.WeakValueDictionary()

    def _make(self, size: int) -> pool.Slot:
        sizes = [size, *map(len, self._pinned.values())]
        if sum(1 << (n - 1).bit_length() for n in sizes) <= _MOST_BYTES:  # as torch rounds them
            with suppress(RuntimeError):
                memory = empty(size, self._device).numpy()
                self._pinned[id(memory)] = memory
                return pool.Slot(memory)
        return super()._make(size)


_pool_for = functools.cache(_PinnedPool)


def upload(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    """Queue a copy on the current stream. Keep `tensor` as it is until that has finished."""
    if device.type != "cuda" or not _is_plain(tensor):
        return tensor.to(device)
    if not tensor.is_pinned():
        staged, word = torch.empty_like(tensor, pin_memory=True), WORDS[tensor.element_size()]
        # torch's own copy would take every core from the workers.
        np.copyto(staged.view(word).numpy(), tensor.view(word).numpy())
        tensor = staged
    return tensor.to(device, non_blocking=True)


def _is_plain(tensor: torch.Tensor) -> bool:
    if type(tensor) is not torch.Tensor or not tensor.is_cpu or tensor.layout != torch.strided:
        return False
    lazy = tensor.requires_grad or tensor.is_conj() or tensor.is_neg()
    return not (lazy or tensor.is_quantized or tensor.is_nested)


# A registered address must stay mapped, or the GPU would read the old pages in place of whatever is
# mapped there next. So a slot stays in this dict until it is unregistered.
registered: dict[int, handover.SharedSlot] = {}


class Registrations:
    """Pins the slots in which workers send their batches, for as long as this object lives."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._addresses: set[int] = set()
        self._refused = False
        weakref.finalize(self, _unregister, self._addresses, device, os.getpid()).atexit = False

    def add(self, tensor: torch.Tensor) -> None:
        """Pin the slot that holds `tensor`, if there is one and CUDA agrees."""
        if self._refused or not _is_plain(tensor) or tensor.nbytes < pool.SMALL:
            return
        slot = handover.slot_of(tensor)
        if slot is None or (address := slot.pointer) in registered:
            return
        retired = {old for old in self._addresses if registered[old].is_retired()}
        self._addresses -= retired
        _unregister(retired, self._device, os.getpid())
        size = len(slot.memory)
        if size + sum(len(registered[old].memory) for old in self._addresses) > _MOST_BYTES:
            return
        arguments = ctypes.c_void_p(address), ctypes.c_size_t(size), _PORTABLE
        if _call_driver(self._device, "cuMemHostRegister_v2", *arguments):
            registered[address] = slot
            self._addresses.add(address)
        else:
            self._refused = True


def _unregister(addresses: set[int], device: torch.device, owner: int) -> None:
    if os.getpid() == owner:
        for address in addresses:
            if _call_driver(device, "cuMemHostUnregister", ctypes.c_void_p(address)):
                del registered[address]


def _call_driver(device: torch.device, name: str, *arguments: Any) -> bool:
    """Call the CUDA driver API, and return whether the call succeeded.

    The runtime API is avoided, since its failures would surface in torch.
    """
    try:
        with side_stream(device) as stream:
            stream.synchronize()  # ends our copies, and gives this thread the device's context
            return bool(libcuda() and libcuda()[name](*arguments) == 0)
    except RuntimeError:  # CUDA has failed before
        return False
