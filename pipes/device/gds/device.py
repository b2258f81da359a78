"""Memory and streams on the device that batches go to. The host counts as one without streams."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from ..._util.validate import import_optional
from ...errors import UsageError
from .plan import ALIGN


def choose(device: Any) -> torch.device:
    """Check that `device` exists, without starting CUDA."""
    try:
        chosen = torch.device(f"cuda:{device}" if isinstance(device, int) else device)
    except (RuntimeError, TypeError) as error:
        raise UsageError(f"device must be like 'cuda' or 'cuda:1', not {device!r}") from error
    if chosen.type == "cpu":
        return chosen
    if chosen.type != "cuda":
        raise UsageError(f"GPUDirect Storage reads to CUDA devices, not to {device!r}")
    count = torch.cuda.device_count()
    if (chosen.index or 0) >= count:
        raise UsageError(
            f"reading to {chosen} needs that GPU, and torch sees {count or 'none'}. Check "
            "nvidia-smi and CUDA_VISIBLE_DEVICES, or use read_npy or read_paged on the CPU."
        )
    if chosen.index is None and torch.cuda.is_initialized():
        # The current device belongs to a thread, and another thread may do the reading.
        return torch.device("cuda", torch.cuda.current_device())
    return chosen


def import_cupy() -> Any:
    return import_optional("cupy", "gds", "output='cupy'")


class Device:
    """All memory is allocated and filled on a stream of our own, so as not to wait for a model.

    torch reuses a freed block at once for the stream that allocated it. kvikio writes outside any
    stream, so ours is always drained before a buffer is handed to it.
    """

    def __init__(self, device: torch.device) -> None:
        self._stream: Any = None
        if device.type == "cuda":
            self._stream = torch.cuda.Stream(device)  # type: ignore[no-untyped-call]
            device = self._stream.device
        self.device = device

    @contextmanager
    def working(self) -> Iterator[None]:
        """Run on our stream; afterwards the results are complete, for any stream to use."""
        if self._stream is None:
            yield
            return
        with torch.cuda.device(self.device), torch.cuda.stream(self._stream):
            try:
                yield
            finally:
                self._stream.synchronize()

    def buffer(self, size: int) -> torch.Tensor:
        """Bytes at an aligned address, which no queued work will touch."""
        with self.working():
            memory = torch.empty(size + ALIGN, dtype=torch.uint8, device=self.device)
        skip = -memory.data_ptr() % ALIGN
        return memory[skip : skip + size]

    def upload(self, tensor: torch.Tensor) -> torch.Tensor:
        if self._stream is None:
            return tensor
        with self.working():
            return tensor.pin_memory().to(self.device, non_blocking=True)

    def hand_over(self, tensor: torch.Tensor, output: str) -> Any:
        """Give `tensor` away. Its memory is not reused while the caller's stream needs it."""
        if self._stream is None:
            return tensor
        tensor.record_stream(torch.cuda.current_stream(self.device))
        if output == "torch":
            return tensor
        cupy = import_cupy()
        with torch.cuda.device(self.device), cupy.cuda.Device(self.device.index):
            pointer = cupy.cuda.get_current_stream().ptr
            tensor.record_stream(
                torch.cuda.ExternalStream(pointer, self.device)  # type: ignore[no-untyped-call]
                if pointer
                else torch.cuda.default_stream(self.device)
            )
            return cupy.from_dlpack(tensor)
