"""Inspects the loaders and trainers that run a pipe, and refuses those that would lose samples.

A DataLoader tells its dataset nothing about itself. But it is on the call stack whenever it starts
an iteration: when it calls `iter()`, forks a worker, or pickles the dataset for one. So is the
training loop that started the loader.
"""

from __future__ import annotations

import inspect
import os
from collections.abc import Iterator
from typing import Any, NamedTuple

from torch.utils.data import DataLoader, default_convert, get_worker_info

from .._util import ranks
from ..core.plan import Context
from ..errors import UsageError
from ..stages.node import Node
from ..stages.split import count_ranks
from .conversion import convert
from .counter import EpochCounter

_LIGHTNING = ("lightning.pytorch.loops.", "pytorch_lightning.loops.")
_PACKAGES = ("torch.utils.data.", "torchdata.", "accelerate.", "transformers.trainer", *_LIGHTNING)
_USE_PIPE_TRAINER = "use shardpipes.frameworks.transformers.PipeTrainer in place of Trainer"
_UNORDERED = (
    "a loader with in_order=False delivers items as they arrive, so a step is no position in the "
    "epoch: resuming from it would lose some items and repeat others. Remove in_order=False, or "
    "save and resume only at step 0."
)

Frame = dict[str, Any]
"""The local variables of a call in progress."""


class Caller(NamedTuple):
    """What is known about the loader that started a pipe's latest iteration."""

    splits_by_rank: bool = False
    unordered: bool = False
    ahead: int = 1
    """How many items each process may prefetch that the training loop never uses."""
    mistake: str | None = None
    """An error message. A fork hook cannot raise, so the iteration raises it later."""

    def check(self) -> None:
        if self.mistake:
            raise UsageError(self.mistake)

    def check_position(self, step: int) -> None:
        """Raise if the loader's first `step` items are not the epoch's first `step` items."""
        if step and self.unordered:
            raise UsageError(_UNORDERED)


class Observed:
    """The attributes of a pipe that this module reads and sets."""

    _chain: Node
    _counter: EpochCounter
    _caller = Caller()


def observe(pipe: Observed) -> None:
    """Record the settings of the loader that is starting `pipe`, and take its trainer's epoch."""
    if get_worker_info() is not None:
        return
    frames = list(_frames(_PACKAGES))
    if not frames:
        pipe._caller = Caller()
        return
    follow_lightning_ranks()
    loaders = [names["self"] for names in frames if _dataset(names.get("self")) is pipe]
    unordered = any(loader.num_workers > 1 and not loader.in_order for loader in loaders)
    mistakes = [*_follow_trainers(pipe, frames), *_mistakes(pipe, loaders, unordered)]
    ahead = max((((x.prefetch_factor or 0) + 1) * (x.batch_size or 1) for x in loaders), default=1)
    pipe._caller = Caller(any(map(_splits_by_rank, loaders)), unordered, ahead, *mistakes[:1])


def speed_up_conversion(pipe: Observed) -> None:
    """Replace `default_convert` with the faster `convert` in a DataLoader that runs `pipe`."""
    for names in _frames(("torch.utils.data._utils.fetch",), "__init__"):
        state = getattr(names.get("self"), "__dict__", {})
        if state.get("dataset") is pipe and state.get("collate_fn") is default_convert:
            state["collate_fn"] = convert


def is_prepared_loader(pipe: Observed) -> bool:
    """Tell whether the caller is a loader of Accelerate, which would impose its own epochs.

    This is the one call that such a loader makes on every rank, so a second split is refused here.
    """
    for names in _frames(("accelerate.data_loader",), "__iter__"):
        if _dataset(loader := names.get("self")) is pipe:
            for mistake in _second_split(pipe, loader):
                raise UsageError(mistake)
            return True
    return False


def follow_lightning_ranks() -> None:
    """If Lightning is the caller, let `split_by_rank()` split as its strategy does."""
    for names in _frames(_LIGHTNING):
        if trainer := getattr(names.get("self"), "trainer", None):
            return use_ranks_of(trainer.strategy)


def is_lightning() -> bool:
    """Whether a loop of Lightning is the caller."""
    return any(True for _ in _frames(_LIGHTNING))


def use_ranks_of(strategy: Any) -> None:
    """Let `split_by_rank()` split over the data-parallel ranks of a strategy of Lightning."""
    place = getattr(strategy, "distributed_sampler_kwargs", None)
    ranks.set_data_parallel(place and (place["rank"], place["num_replicas"]))


def _mistakes(pipe: Observed, loaders: list[Any], unordered: bool) -> Iterator[str]:
    for loader in loaders:
        yield from _second_split(pipe, loader)
        if hasattr(loader.collate_fn, "awaits_then") and not hasattr(loader, "then"):
            yield (
                "this loader was rebuilt from one with then=, whose operations would not run. "
                "Leave it out of accelerator.prepare(), and give it device=accelerator.device."
            )
        if pipe._chain.traits.lanes and _batches_in_workers(loader):
            yield (
                "despite lanes=, batches that a DataLoader's workers make depend on the number of "
                "ranks. End the chain with batch(), and give the loader batch_size=None."
            )
    if unordered and pipe._chain.traits.lanes:
        yield "with in_order=False, lanes= cannot keep the steps; remove one of them"
    if unordered and pipe._counter.upcoming().step:
        yield _UNORDERED


def _second_split(pipe: Observed, loader: Any) -> Iterator[str]:
    if _splits_by_rank(loader) and (world := count_ranks(pipe._chain, Context())) > 1:
        yield (
            "Accelerate divides a prepared loader among the ranks, but this pipe already has "
            f"split_by_rank(), so only 1/{world} of the data would be used. Leave the loader out "
            f"of accelerator.prepare(); with transformers, {_USE_PIPE_TRAINER}. Or remove "
            "split_by_rank()."
        )


def _follow_trainers(pipe: Observed, frames: list[Frame]) -> Iterator[str]:
    """Move the pipe to its trainer's position. Yield a message for each problem."""
    for names in frames:
        owner, loader = names.get("self"), names.get("train_dataloader")
        if _dataset(loader) is pipe and isinstance(names.get("epoch"), int):  # Trainer's loop
            _advance(pipe, names["epoch"], 0)
            if (
                pipe._chain.traits.packed
                and not pipe._chain.traits.batched
                and _joins_documents(owner)
            ):
                yield f"Trainer would let packed documents see each other; {_USE_PIPE_TRAINER}"
        elif type(owner).__name__ == "_FitLoop":
            yield from _follow_lightning(pipe, owner)


def _joins_documents(trainer: Any) -> bool:
    """Tell whether a trainer would let packed documents attend to each other."""
    attention = getattr(getattr(trainer.model, "config", None), "_attn_implementation", None)
    needs_lengths = "flash" in str(attention) and trainer.args.train_batch_size > 1
    return needs_lengths or hasattr(trainer.data_collator, "tokenizer")


def _follow_lightning(pipe: Observed, loop: Any) -> Iterator[str]:
    loaders = getattr(loop._combined_loader, "flattened", [])
    loader = next((each for each in loaders if _dataset(each) is pipe), None)
    if loader is None or loop.trainer.validating:
        return
    (epoch, step), counter = _lightning_position(loop), pipe._counter
    if step and not counter.placed() and (len(loaders) > 1 or _batches_in_workers(loader)):
        yield (
            "Lightning resumes in the middle of an epoch, where this loader cannot find its "
            "place. Use shardpipes.frameworks.lightning.PipeDataModule, or a checkpoint from the "
            "end of an epoch."
        )
    _advance(pipe, epoch, step * (loader.batch_size or 1))
    if loop.trainer.reload_dataloaders_every_n_epochs and counter.upcoming().epoch <= epoch:
        # Lightning then also makes iterators that it never uses, which must not count as epochs.
        counter.pin(epoch)
        loader.sampler.set_epoch = counter.pin


def _batches_in_workers(loader: Any) -> bool:
    return bool(loader.batch_size and loader.num_workers > 1)


def _lightning_position(loop: Any) -> tuple[int, int]:
    """Return the epoch and step of the next batch that Lightning trains on."""
    # `estimated_stepping_batches` starts the loader before the loop has its saved state.
    saved = loop.trainer._checkpoint_connector._loaded_checkpoint.get("loops", {}).get("fit_loop")
    epochs, batches = (
        (saved["epoch_progress"], saved["epoch_loop.batch_progress"])
        if saved
        else (loop.epoch_progress.state_dict(), loop.epoch_loop.batch_progress.state_dict())
    )
    epoch, started = epochs["current"]["processed"], epochs["current"]["started"]
    if not ((saved or loop.restarting) and started > epoch):
        return epoch, 0
    return (epoch + 1, 0) if batches["is_last_batch"] else (epoch, batches["current"]["processed"])


def _advance(pipe: Observed, epoch: int, step: int) -> None:
    """Start the next iteration at (epoch, step), unless the pipe is past it or the user set one."""
    start = pipe._counter.upcoming()
    if (epoch, step) > start[:2] and not pipe._counter.placed():
        pipe._counter.resume(epoch, step, start.restored)


def _frames(packages: tuple[str, ...], function: str | None = None) -> Iterator[Frame]:
    """Yield the local variables of each call on the stack that belongs to these packages."""
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        module = frame.f_globals.get("__name__", "")
        if module.startswith(packages) and function in (None, frame.f_code.co_name):
            yield frame.f_locals


def _dataset(loader: Any) -> Any:
    """Return a DataLoader's dataset, without Accelerate's wrapper. None for any other object."""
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
    for names in _frames(_PACKAGES):
        if isinstance(dataset := _dataset(names.get("self")), Observed):
            return observe(dataset)


os.register_at_fork(before=_before_fork)
