"""A DataLoader with the right settings for a pipe."""

from __future__ import annotations

import threading
import warnings
import weakref
from collections.abc import Callable, Generator, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

import numpy as np
import torch
from torch.utils.data import DataLoader, get_worker_info

from ._util import ranks
from ._util.lookahead import ahead
from ._util.randomness import derive
from ._util.validate import check_batch_operations, check_int
from .device.mover import Mover, as_device
from .epochs.callers import is_lightning
from .epochs.iteration import NEEDS_WORKER_SPLIT
from .epochs.position import Position
from .epochs.runner import Runner
from .epochs.workers import WorkerSettings, from_messages, items_in_message, suitable_workers
from .errors import UsageError
from .stages.split import rank_split

BatchOperation = Callable[[Any, np.random.Generator], Any]

_FOR_WORKERS = ("multiprocessing_context", "persistent_workers", "prefetch_factor", "timeout")


def make_loader(
    pipe: Runner,
    num_workers: int | Literal["auto"],
    device: str | torch.device | None,
    then: BatchOperation | Sequence[BatchOperation] | None,
    options: dict[str, Any],
) -> Loader:
    is_auto = num_workers == "auto"
    if num_workers == "auto":
        # Batches that a DataLoader makes depend on its workers.
        num_workers = 0 if options.get("batch_size") else suitable_workers(pipe._chain)
        options = {n: v for n, v in options.items() if num_workers or n not in _FOR_WORKERS}
    elif check_int("num_workers", num_workers, 0) > 1 and not pipe._chain.traits.by_worker:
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
    loader = Loader(pipe, num_workers=num_workers, **settings)
    loader.splits = is_auto
    loader.device = None if device is None else as_device(device)
    loader.then = [] if then is None else check_batch_operations("then=", then)
    if loader.then:
        loader.collate_fn = _WithStart(loader.collate_fn)
    return loader


def _unchanged(item: Any) -> Any:
    return item


@dataclass
class _WithStart:
    """Collates, and in a worker attaches the iteration's start, which only workers know."""

    awaits_then = True

    collate: Callable[[Any], Any]

    def __call__(self, item: Any) -> Any:
        worker: Any = get_worker_info()
        return (worker and _start(worker.dataset), self.collate(item))


def _start(pipe: Runner) -> tuple[int, int]:
    """The epoch and step at which the pipe's latest iteration in this process began."""
    assert pipe._iteration is not None
    return pipe._iteration.start[:2]


def _next_step(pipe: Runner) -> tuple[int, int]:
    """The epoch and step of an iteration that has just begun, perhaps from `load_state_dict`."""
    assert pipe._iteration is not None
    (epoch, step), state = _start(pipe), pipe._iteration.state
    if state is not None and not pipe._traits.indexed:
        warnings.warn(
            "the state of a chain that is not indexed holds no step, so then= draws as from the "
            "start of the epoch. For the same draws, use pipe.checkpoint() and pipe.restore().",
            stacklevel=3,
        )
    return epoch, state if state is not None and pipe._traits.indexed else step


def _apply(
    then: Sequence[BatchOperation], pipe: Runner, items: Iterator[Any], own: tuple[int, int] | None
) -> Iterator[Any]:
    """Apply `then` to (start, batch) pairs. Without workers, `own` gives the start."""
    ctx, split = pipe._context(), rank_split(pipe._chain)
    rank = split.place(ctx)[0] if split else ranks.several() and ctx.placement.ranks[0]
    for count, (start, batch) in enumerate(items):
        epoch, step = own or start
        rng = np.random.default_rng(derive(ctx.seed, "then", epoch, step + count, int(rank)))
        for operation in then:
            if (batch := operation(batch, rng)) is None:
                raise UsageError(f"{operation!r} in then= returned None; return the batch")
        yield batch


def _locked(items: Iterator[Any], lock: threading.Lock) -> Iterator[Any]:
    """Yield the items, and hold `lock` while each is fetched."""
    while True:
        with lock:
            try:
                item = next(items)
            except StopIteration:
                return
        yield item
        del item  # so that the next item can reuse its memory


class Loader(DataLoader[Any]):
    """A DataLoader with an exact length and a state. It can move and transform its items."""

    device: torch.device | None = None
    then: Sequence[BatchOperation] = ()
    splits = False
    """Whether its workers split a chain that has no `split_by_worker`."""
    _latest: Callable[[], Generator[Any, None, None] | None] = staticmethod(lambda: None)
    _fetching: threading.Lock | None = None
    _mover: Mover | None = None

    def __len__(self) -> int:
        if self.batch_size is None or self.num_workers < 2:
            return super().__len__()
        # Each worker batches its own share, so each may end with a short batch.
        samples = range(len(self.dataset))  # type: ignore[arg-type]
        shares = (len(samples[worker :: self.num_workers]) for worker in range(self.num_workers))
        round_up = 0 if self.drop_last else self.batch_size - 1
        return sum((share + round_up) // self.batch_size for share in shares)

    @property
    def epoch(self) -> int:
        """The epoch of the next item."""
        return self._position.now()[0]

    @property
    def step(self) -> int:
        """How many items of that epoch have been yielded."""
        return -(-self._position.now()[1] // self._position.unit)

    def state_dict(self) -> dict[str, Any]:
        """Save the position after the items yielded so far. It is the same on every rank."""
        # Lightning takes items ahead, so the pipe follows Lightning's own count.
        return {} if is_lightning() else self._position.save(*self._position.now())

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Resume from a `state_dict` or a pipe's `checkpoint`, also on other ranks or workers."""
        if not is_lightning():
            self._position.load(state)

    @cached_property
    def _position(self) -> Position:
        pipe: Any = self.dataset
        return Position(pipe, self.num_workers, self.batch_size)

    def __iter__(self) -> Iterator[Any]:  # type: ignore[override]
        return self._position.counted(self._changed)

    def _changed(self) -> Iterator[Any]:
        items = self._moved()
        if not self.then:
            return items
        pipe: Any = self.dataset
        return _apply(self.then, pipe, items, None if self.num_workers else _next_step(pipe))

    def _moved(self) -> Iterator[Any]:
        if self.device is None:
            return self._items()
        if not self.persistent_workers:
            return ahead(Mover(self.device).each(self._items()), 1)
        # Persistent workers have one iterator, which an abandoned epoch's thread must leave first,
        # however long it waits for its batch.
        if latest := self._latest():
            latest.close()
        self._fetching = self._fetching or threading.Lock()
        with self._fetching:
            source = _locked(self._items(), self._fetching)
        self._mover = self._mover or Mover(self.device)  # keeps these workers' memory pinned
        items = ahead(self._mover.each(source), 1)
        self._latest = weakref.ref(items)
        return items

    def _items(self) -> Iterator[Any]:
        # Bypass the DataLoader's iterator if it has no work: it costs as much as a small batch.
        idle = self.collate_fn is _unchanged and not (self.num_workers or self.pin_memory)
        if idle and isinstance(self.dataset, Runner):
            return self.dataset._iterate(ahead=True)
        if not (self.num_workers and isinstance(pipe := self.dataset, Runner)):
            return super().__iter__()
        pipe._orders = orders = self._orders  # the workers that start now copy them
        try:
            messages: Iterator[Any] = super().__iter__()
        finally:
            del pipe._orders
        if orders.in_message == 1:
            return messages
        if self.then:
            messages = ([(start, item) for item in items] for start, items in messages)
        return from_messages(messages, self.num_workers, orders.in_message)

    @cached_property
    def _orders(self) -> WorkerSettings:
        pipe: Any = self.dataset
        as_it_is = getattr(self.collate_fn, "collate", self.collate_fn) is _unchanged
        size = items_in_message(pipe._chain, pipe._context()) if as_it_is and self.in_order else 1
        return WorkerSettings(size, self.splits)
