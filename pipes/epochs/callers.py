"""Notices loaders and frameworks that would lose or repeat a pipe's samples.

A DataLoader tells its dataset nothing about itself. But it is on the call stack whenever it starts
an iteration: when it calls `iter()`, forks a worker, or pickles the dataset for one. What is found
there only decides warnings, never the data.
"""

from __future__ import annotations

import inspect
import os
import warnings
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

from torch.utils.data import DataLoader, get_worker_info

if TYPE_CHECKING:
    from .runner import Runner

_PACKAGES = ("torch.utils.data.", "torchdata.", "accelerate.", "transformers.trainer")
_USE_PIPE_TRAINER = "use shardpipes.frameworks.transformers.PipeTrainer in place of Trainer"


class Caller(NamedTuple):
    """How the loader of a pipe's latest iteration treats it."""

    splits_by_rank: bool = False
    unordered: bool = False

    def check_position(self, step: int) -> None:
        """Warn if `step` items do not stand for the first `step` items of the epoch."""
        if step and self.unordered:
            warnings.warn(
                "a loader with in_order=False delivers items as they arrive, so a step is no "
                "position in the epoch: resuming from it loses some items and repeats others. "
                "Remove in_order=False, or resume only at step 0.",
                stacklevel=3,
            )


def observe(pipe: Runner) -> None:
    """Record in `pipe` how the loader that now starts it treats it, and warn of what goes wrong."""
    if get_worker_info() is not None:
        return
    frames = list(_frames())
    loaders = [names["self"] for names in frames if _dataset(names.get("self")) is pipe]
    pipe._caller = Caller(
        any(map(_splits_by_rank, loaders)),
        any(loader.num_workers > 1 and not loader.in_order for loader in loaders),
    )
    if not frames:
        return
    if any(hasattr(x.collate_fn, "awaits_then") and not hasattr(x, "then") for x in loaders):
        warnings.warn(
            "this loader was rebuilt from one with then=, whose operations will not run. Leave "
            "the loader out of accelerator.prepare(), and give it device=accelerator.device.",
            stacklevel=1,
        )
    if pipe._traits.lanes and any(x.num_workers > 1 and x.batch_size for x in loaders):
        warnings.warn(
            "despite lanes=, batches that a DataLoader's workers make depend on the number of "
            "ranks. End the chain with batch(), and give the loader batch_size=None.",
            stacklevel=1,
        )
    if pipe._traits.lanes and pipe._caller.unordered:
        warnings.warn("with in_order=False, lanes= cannot keep the steps; remove it", stacklevel=1)
    start = pipe._counter.upcoming()
    pipe._caller.check_position(start.step)
    if pipe._caller.splits_by_rank and (world := pipe._chain.count_ranks(pipe._context())) > 1:
        warnings.warn(
            "Accelerate divides a prepared loader among the ranks, but this pipe already has "
            f"split_by_rank(), so only 1/{world} of the data is used. Leave the loader out of "
            f"accelerator.prepare(); with transformers, {_USE_PIPE_TRAINER}. Or remove "
            "split_by_rank().",
            stacklevel=1,
        )
    for names in frames:  # Trainer's loop sets the epoch only on loaders that Accelerate prepared
        epoch = names.get("epoch")
        if _dataset(names.get("train_dataloader")) is pipe and (epoch or 0) > start.epoch:
            warnings.warn(
                f"Trainer is in epoch {epoch}, but the pipe starts epoch {start.epoch}, so it "
                f"repeats an earlier order. For an exact resume, {_USE_PIPE_TRAINER}.",
                stacklevel=1,
            )


def _frames() -> Iterator[Any]:
    """The local variables of each call in progress that belongs to a loader or to Trainer."""
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        if frame.f_globals.get("__name__", "").startswith(_PACKAGES):
            yield frame.f_locals


def _dataset(loader: Any) -> Any:
    """The dataset of a DataLoader, without Accelerate's wrapper. None for any other object."""
    if not isinstance(loader, DataLoader):
        return None
    dataset: Any = getattr(loader, "dataset", None)  # a loader under construction has none
    return dataset.dataset if _is_shard(dataset) else dataset


def _is_shard(dataset: Any) -> bool:
    return type(dataset).__name__ == "IterableDatasetShard"


def _splits_by_rank(loader: Any) -> bool:
    if type(loader).__name__ == "DataLoaderDispatcher":
        return bool(loader.state.num_processes > 1)
    return _is_shard(loader.dataset) and bool(loader.dataset.num_processes > 1)


def _before_fork() -> None:
    for names in _frames():
        if hasattr(type(dataset := _dataset(names.get("self"))), "_caller"):
            return observe(dataset)


os.register_at_fork(before=_before_fork)
