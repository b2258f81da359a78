"""A DataLoader with the right settings for a pipe."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable, Generator, Iterator
from typing import Any

import torch
from torch.utils.data import DataLoader

from ._util.background import ahead
from ._util.validate import check_int
from .device.mover import Mover, as_device
from .epochs.iteration import NEEDS_WORKER_SPLIT
from .epochs.runner import Runner
from .errors import UsageError


def make_loader(
    pipe: Runner, num_workers: int, device: str | torch.device | None, options: dict[str, Any]
) -> DataLoader[Any]:
    if check_int("num_workers", num_workers, 0) > 1 and not pipe._chain.traits.by_worker:
        raise UsageError(NEEDS_WORKER_SPLIT.format(num_workers))
    if num_workers and pipe._chain.traits.moved:
        raise UsageError(Mover.IN_WORKER)
    if options.get("shuffle") or options.get("sampler") or options.get("batch_sampler"):
        raise UsageError("a pipe orders its own samples; use shuffle_shards() and shuffle()")
    settings: dict[str, Any] = {
        "batch_size": None,
        "persistent_workers": num_workers > 0,
        **options,
    }
    if settings["batch_size"] is None:
        settings.setdefault("collate_fn", _unchanged)
    loader = _Loader(pipe, num_workers=num_workers, **settings)
    loader.device = None if device is None else as_device(device)
    return loader


def _unchanged(item: Any) -> Any:
    return item


def _locked(items: Iterator[Any], lock: threading.Lock) -> Iterator[Any]:
    """The same items, each fetched while holding `lock`."""
    while True:
        with lock:
            try:
                item = next(items)
            except StopIteration:
                return
        yield item
        del item  # so that its memory can serve the next


class _Loader(DataLoader[Any]):
    """A DataLoader with a true length, which can copy its items to a device."""

    device: torch.device | None = None
    _latest: Callable[[], Generator[Any, None, None] | None] = staticmethod(lambda: None)
    _fetching: threading.Lock | None = None

    def __len__(self) -> int:
        if self.batch_size is None or self.num_workers < 2:
            return super().__len__()
        # Each worker batches its own share, so each may end with a short batch.
        samples = range(len(self.dataset))  # type: ignore[arg-type]
        shares = (len(samples[worker :: self.num_workers]) for worker in range(self.num_workers))
        round_up = 0 if self.drop_last else self.batch_size - 1
        return sum((share + round_up) // self.batch_size for share in shares)

    def __iter__(self) -> Iterator[Any]:  # type: ignore[override]
        if self.device is None:
            return self._items()
        if not self.persistent_workers:
            return ahead(map(Mover(self.device), self._items()), 1)
        # Persistent workers have one iterator, which an abandoned epoch's thread must leave first,
        # however long it waits for its batch.
        if latest := self._latest():
            latest.close()
        self._fetching = self._fetching or threading.Lock()
        with self._fetching:
            source = _locked(self._items(), self._fetching)
        items = ahead(map(Mover(self.device), source), 1)
        self._latest = weakref.ref(items)
        return items

    def _items(self) -> Iterator[Any]:
        # With nothing to add, a DataLoader's iterator would still cost as much as a small batch.
        idle = self.collate_fn is _unchanged and not (self.num_workers or self.pin_memory)
        return iter(self.dataset) if idle else super().__iter__()
