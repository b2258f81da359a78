"""Copying batches to a device while the model computes."""

from __future__ import annotations

import copy
import functools
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch.utils.data import get_worker_info

from .._util.tensor_tree import has_tensor, map_parts, tensors_in
from ..core.collate import as_list
from ..errors import UsageError
from . import pinned
from .streams import side_stream, started

_END: Any = object()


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
        self._target = torch.device(device)

    @functools.cached_property
    def _device(self) -> torch.device:
        if self._target.type == "cuda" and not torch.cuda.is_available():
            raise UsageError(f"there is no CUDA device for {self._target}; pass the device 'cpu'")
        return started(self._target)

    @functools.cached_property
    def _registrations(self) -> pinned.Registrations:
        return pinned.Registrations(self._device)

    def each(self, items: Iterable[Any]) -> Iterator[Any]:
        """Yield the moved items. This thread builds its batches in pinned memory."""
        items = iter(items)
        while True:
            with pinned.batches_for(self._device):
                item = next(items, _END)
            if item is _END:
                return
            item = self._moved(item)  # frees the host memory for the next item
            yield item

    def _moved(self, item: Any) -> Any:
        if self._device.type != "cuda":
            return self._move(item, None)
        user = torch.cuda.current_stream(self._device)
        with side_stream(self._device):  # `item` lives until its copies have ended
            return self._move(item, user)

    def _move(self, item: Any, user: torch.cuda.Stream | None) -> Any:
        if isinstance(item, np.ndarray):
            (item,) = as_list([item])
        if isinstance(item, torch.Tensor):
            if user is not None:
                self._registrations.add(item)
            moved = pinned.upload(item, self._device)
        elif _moves_itself(item):
            moved = copy.copy(item)  # some objects move in place
            moved = moved if (result := moved.to(self._device)) is None else result
        else:
            return map_parts(lambda part: self._move(part, user), item)
        if user is not None:
            for tensor in tensors_in(moved):
                if tensor.device == self._device:
                    tensor.record_stream(user)  # or its memory could serve the next batch too soon
        return moved


def _moves_itself(item: Any) -> bool:
    """Tell whether to use an item's own `to`. For a mapping, only if it has `pin_memory` too."""
    if not callable(getattr(item, "to", None)):
        return False
    return (hasattr(item, "pin_memory") or not isinstance(item, Mapping)) and has_tensor(item)
