"""The stream on which batches reach a GPU, beside the model's."""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

# One for each GPU, since torch reuses freed memory only on the stream that allocated it.
_side_streams: dict[torch.device, Any] = {}
_RELAXED = 2  # CU_STREAM_CAPTURE_MODE_RELAXED


@functools.cache
def libcuda() -> Any:
    """Load NVIDIA's driver library. Return None if it is missing, as with another maker's GPU."""
    try:
        return ctypes.CDLL("libcuda.so.1")
    except OSError:
        return None


def numbered(device: torch.device) -> torch.device:
    """Replace "cuda" with this thread's current GPU, if CUDA has started."""
    if device.type == "cuda" and device.index is None and torch.cuda.is_initialized():
        return torch.device("cuda", torch.cuda.current_device())
    return device


def started(device: torch.device) -> torch.device:
    """Start CUDA if `device` needs it. Return the device with an index, valid on any thread."""
    if device.type == "cuda":
        torch.cuda.init()  # type: ignore[no-untyped-call]
    return numbered(device)


@contextmanager
def working_on(device: torch.device) -> Iterator[None]:
    """Make a GPU current, and let this thread allocate and wait while another captures a graph.

    Otherwise CUDA would refuse those calls, and the capture would fail too.
    """
    driver, mode = libcuda(), ctypes.c_int(_RELAXED)
    relaxed = driver and driver.cuThreadExchangeStreamCaptureMode(ctypes.byref(mode)) == 0
    try:
        with torch.cuda.device(device):
            yield
    finally:
        if relaxed:
            driver.cuThreadExchangeStreamCaptureMode(ctypes.byref(mode))


@contextmanager
def side_stream(device: torch.device) -> Iterator[Any]:
    """Work on the side stream of `device`. Afterwards the results are complete, on any stream.

    Only the calling thread waits, and not for the model: torch's streams are non-blocking.
    """
    if device.type != "cuda":
        yield None
        return
    # Outside of its device, leaving a stream would create a context on the first GPU.
    with working_on(device):
        if device not in _side_streams:
            # With a high priority, a small kernel need not queue behind the model's.
            new = torch.cuda.Stream(device, priority=-1)  # type: ignore[no-untyped-call]
            _side_streams.setdefault(device, new)
        stream = _side_streams[device]
        with torch.cuda.stream(stream):
            try:
                yield stream
            finally:
                stream.synchronize()
