"""The stream on which batches reach a GPU, beside the model's."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

# One for each GPU, since torch reuses freed memory only on the stream that allocated it.
_side_streams: dict[torch.device, Any] = {}


def numbered(device: torch.device) -> torch.device:
    """With "cuda" replaced by this thread's current GPU, if CUDA has started."""
    if device.type == "cuda" and device.index is None and torch.cuda.is_initialized():
        return torch.device("cuda", torch.cuda.current_device())
    return device


def started(device: torch.device) -> torch.device:
    """Start CUDA if `device` needs it, and name the device so that every thread means the same."""
    if device.type == "cuda":
        torch.cuda.init()  # type: ignore[no-untyped-call]
    return numbered(device)


@contextmanager
def side_stream(device: torch.device) -> Iterator[Any]:
    """Work on the side stream of `device`. Afterwards the results are complete, on any stream.

    Only the calling thread waits, and not for the model: torch's streams are non-blocking.
    """
    if device.type != "cuda":
        yield None
        return
    # Outside of its device, leaving a stream would create a context on the first GPU.
    with torch.cuda.device(device):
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
