"""Copying batches to a device while the model computes."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch.utils.data import get_worker_info

from ..core.collate import as_list
from ..errors import UsageError


def as_device(device: str | torch.device) -> torch.device:
    try:
        return torch.device(device)
    except (RuntimeError, TypeError) as error:
        raise UsageError(
            f"device must be like 'cuda', 'cuda:1' or 'cpu', not {device!r}"
        ) from error


class Mover:
    """Copies the tensors and arrays in an item to a device. Meant for a background thread."""

    IN_WORKER = (
        "to_device() cannot run in a DataLoader worker. Remove it and use "
        "pipe.loader(device=...), which copies in the main process."
    )

    def __init__(self, device: str | torch.device) -> None:
        if get_worker_info() is not None:
            raise UsageError(self.IN_WORKER)
        self._device = torch.device(device)
        self._side: torch.cuda.Stream | None = None

    def __call__(self, item: Any) -> Any:
        if self._device.type != "cuda":
            return self._move(item, None)
        if not torch.cuda.is_available():
            raise UsageError(f"there is no CUDA device for {self._device}; pass the device 'cpu'")
        self._side = self._side or torch.cuda.Stream(self._device)  # type: ignore[no-untyped-call]
        user = torch.cuda.current_stream(self._device)
        with torch.cuda.stream(self._side):
            moved = self._move(item, user)
        # Only this thread waits. After it the source may be reused, and any stream may read.
        self._side.synchronize()
        return moved

    def _move(self, item: Any, user: torch.cuda.Stream | None) -> Any:
        if isinstance(item, np.ndarray):
            (item,) = as_list([item])
        if isinstance(item, torch.Tensor):
            if user is None:
                return item.to(self._device)
            if not item.is_cpu:
                torch.cuda.current_stream(self._device).wait_stream(user)
            moved = (item.pin_memory() if item.is_cpu else item).to(self._device, non_blocking=True)
            moved.record_stream(user)
            return moved
        if isinstance(item, Mapping):
            return {name: self._move(value, user) for name, value in item.items()}
        if isinstance(item, list | tuple):
            parts = [self._move(value, user) for value in item]
            return type(item)(*parts) if hasattr(item, "_fields") else type(item)(parts)
        return item
