"""Pipes in the `Trainer` of transformers."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import islice
from operator import itemgetter
from typing import Any

import numpy as np
import torch
from accelerate.utils import gather_object
from transformers import Trainer

from .._util import ranks
from ..core.pad import Pad
from ..core.tokens import has_packed_rows
from ..errors import UsageError
from ..loader import Loader
from ..pipe import Pipe
from ..stages.limit import LimitEpoch, Take
from ..stages.node import Node, linearize, rebase, rewrite
from ..stages.pack import Pack
from ..stages.samplers import IndexedStage
from ..stages.split import SplitByRank, count_ranks
from ._evaluation import EvaluationLoader
from ._packed import Separator, refusal, takes
from ._training import TrainingLoader, has_length

__all__ = ["PipeTrainer"]

if not hasattr(Trainer, "get_resumed_dataloader"):
    raise ImportError("PipeTrainer needs a newer transformers: pip install 'transformers>=5.27'")


class PipeTrainer(Trainer):
    """A `Trainer` that reads each sample of a pipe once an epoch, and resumes exactly.

    It takes the arguments of `Trainer`. Any dataset may be a pipe, of samples for the data collator
    or of finished batches. Splits that a pipe lacks are added. Evaluation and prediction count
    each sample once, on any number of ranks. The documents of packed rows stay apart. For a
    subclass of `Trainer`, also one of TRL, inherit from both:
    `class MyTrainer(PipeTrainer, SFTTrainer)`.

    >>> import shardpipes as sp
    >>> from transformers import TrainingArguments
    >>> pipe = sp.from_iterable([{"input": [float(x)]} for x in range(20)]).shuffle(20)
    >>> args = TrainingArguments("out", per_device_train_batch_size=8, use_cpu=True)
    >>> trainer = PipeTrainer(torch.nn.Linear(1, 1), args, train_dataset=pipe)
    >>> [len(batch["input"]) for batch in trainer.get_train_dataloader()]
    [8, 8, 4]
    """

    _training: TrainingLoader | None = None
    _folder: str | None = None
    """The checkpoint from which the running `train` resumes."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        kwargs = {name: self._for_trl(value) for name, value in kwargs.items()}
        super().__init__(*map(self._for_trl, args), **kwargs)

    def get_train_dataloader(self) -> Any:
        """Return the loader of this rank's batches of `train_dataset`."""
        if (pipe := _pipe_of(self.train_dataset)) is None:
            return super().get_train_dataloader()
        place = self._place()
        # An indexed chain is split on one rank too, so that it restores on any number.
        if not pipe._traits.by_rank and (place["world_size"] > 1 or pipe._traits.indexed):
            pipe = _edited(pipe, "worker").split_by_rank(**place)
        if place["world_size"] < count_ranks(pipe._chain, pipe._context()) == self.args.world_size:
            raise UsageError(
                "the ranks that hold parts of one model need equal batches, but the pipe is split "
                "among all ranks. Call split_by_rank() without rank=, world_size= or group=."
            )
        if not (has_length(pipe) or pipe._traits.endless):
            pipe = pipe.repeat()  # Trainer takes all of `max_steps` for one epoch
        collate, prune = self._collators(self.train_dataset, "Training")
        size, drop_last = self._train_batch_size, self.args.dataloader_drop_last
        batching: dict[str, Any] = {}
        if collate and pipe._traits.indexed:
            pipe = pipe.batch(size, drop_last=drop_last, collate=collate)
        elif collate:  # only the loader knows how many batches its workers make of a stream
            batching = {"batch_size": size, "drop_last": drop_last, "collate_fn": collate}
        loader = self._loader(pipe, self.args.dataloader_persistent_workers, **batching)
        if has_length(loader) and len(set(lengths := gather_object([len(loader)]))) > 1:
            raise UsageError(
                f"the ranks have {lengths} batches, which would hang training. Use "
                "split_by_rank() with remainder='pad' or 'drop'."
            )
        return TrainingLoader(loader, prune, self, _pipe_of(self.train_dataset))

    def get_resumed_dataloader(self, dataloader: Any, num_batches: int) -> Any:
        """Make `dataloader` skip the first `num_batches` batches of its next epoch."""
        if not isinstance(dataloader, TrainingLoader):
            return super().get_resumed_dataloader(dataloader, num_batches)
        dataloader.skip(num_batches)
        return dataloader

    def set_initial_training_values(self, args: Any, dataloader: Any) -> Any:
        """Compute `Trainer`'s epoch and step counts, from the pipe's position on a resume."""
        values = super().set_initial_training_values(args, dataloader)
        self._training = dataloader if isinstance(dataloader, TrainingLoader) else None
        return values if self._training is None else dataloader.resume(self._folder, values)

    def _inner_training_loop(self, *args: Any, **kwargs: Any) -> Any:
        self._folder = kwargs.get("resume_from_checkpoint")
        try:
            return super()._inner_training_loop(*args, **kwargs)
        finally:
            self._training = self._folder = None

    def _init_training_state(self, *args: Any, **kwargs: Any) -> Any:
        start = super()._init_training_state(*args, **kwargs)
        rest = None if self._training is None else self._training.rest
        return (rest.epoch, rest.skipped) if rest else start

    def _run_epoch(self, **kwargs: Any) -> Any:
        rest = None if self._training is None else self._training.rest
        if rest and rest.epoch == kwargs["epoch"]:
            kwargs |= {"steps_in_epoch": rest.batches, "num_update_steps_per_epoch": rest.updates}
        return super()._run_epoch(**kwargs)

    def _save_checkpoint(self, *args: Any, **kwargs: Any) -> Any:
        if self._training is not None:
            self._training.save_position()
        return super()._save_checkpoint(*args, **kwargs)

    def get_eval_dataloader(self, eval_dataset: Any = None) -> Any:
        """Return this rank's loader for a dataset, a dataset's name, or `self.eval_dataset`."""
        dataset: Any = self.eval_dataset if eval_dataset is None else eval_dataset
        if isinstance(dataset, str):
            dataset = self.eval_dataset[dataset]
        if _pipe_of(dataset) is None:
            return super().get_eval_dataloader(eval_dataset)
        return self._evaluation_loader(dataset, "Evaluation")

    def get_test_dataloader(self, test_dataset: Any) -> Any:
        """Return the loader of this rank's batches of `test_dataset`."""
        if not isinstance(test_dataset, Pipe):
            return super().get_test_dataloader(test_dataset)
        return self._evaluation_loader(test_dataset, "Prediction")

    def evaluate(self, eval_dataset: Any = None, *args: Any, **kwargs: Any) -> Any:
        """Run `Trainer.evaluate`, with the same arguments. The dataset may be a pipe."""
        return super().evaluate(self._for_trl(eval_dataset), *args, **kwargs)

    def training_step(self, model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        """Run `Trainer.training_step`, and keep packed documents apart."""
        inputs = self._separator.inputs(model, inputs, self.args.device)
        return super().training_step(model, inputs, *args, **kwargs)

    def prediction_step(self, model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        """Run `Trainer.prediction_step`, and keep packed documents apart."""
        inputs = self._separator.inputs(model, inputs, self.args.device)
        return super().prediction_step(model, inputs, *args, **kwargs)

    def evaluation_loop(self, dataloader: Any, *args: Any, **kwargs: Any) -> Any:
        """Run `Trainer.evaluation_loop`. For a pipe, ranks may have unequal batches."""
        if not isinstance(dataloader, EvaluationLoader):
            return super().evaluation_loop(dataloader, *args, **kwargs)
        with dataloader.gathering_for(self):
            output = super().evaluation_loop(dataloader, *args, **kwargs)
        return output._replace(num_samples=dataloader.samples)

    def num_examples(self, dataloader: Any) -> int:
        """Count the samples in an epoch of `dataloader`, for logs. Batches count as full."""
        if not isinstance(dataloader, TrainingLoader):
            return int(super().num_examples(dataloader))
        return int(len(dataloader) * self._train_batch_size * self._place()["world_size"])

    @cached_property
    def _separator(self) -> Separator:
        return Separator(self.model, scatters=self.args.n_gpu > 1)

    def _for_trl(self, value: Any) -> Any:
        """Wrap a pipe, or a dict of pipes, for a TRL trainer. Return other values as they are."""
        if type(value) is dict and any(isinstance(part, Pipe) for part in value.values()):
            return {name: self._for_trl(part) for name, part in value.items()}
        if isinstance(value, Pipe) and hasattr(self, "_prepare_dataset"):
            from ._trl import PreparedPipe

            return PreparedPipe(value)
        return value

    def _get_num_items_in_batch(self, *args: Any, **kwargs: Any) -> Any:
        count = super()._get_num_items_in_batch(*args, **kwargs)
        # A step without a label then has the loss 0, not NaN.
        return count + (count == 0) if torch.is_tensor(count) else count

    def _evaluation_loader(self, dataset: Any, purpose: str) -> EvaluationLoader:
        place, pipe = self._place(), _pipe_of(dataset)
        assert pipe is not None
        if pipe._traits.endless:
            raise UsageError(f"{purpose} of {pipe!r} would never end. Remove repeat() from it.")
        pipe = _for_evaluation(pipe, place["world_size"], purpose)
        collate, prune = self._collators(dataset, purpose)
        if collate:
            pipe = pipe.batch(self.args.eval_batch_size, collate=collate)
        # Ranks that take whole batches in turn keep the pipe's order.
        if not pipe._traits.by_rank and place["world_size"] > 1:
            pipe = pipe.split_by_rank(remainder="keep", **place)
        elif purpose == "Prediction" and place["world_size"] > 1:
            turns = _Turns(**place)
            pipe = pipe.reindex(turns) if pipe._traits.indexed else pipe.apply(turns)
        counts = self.args.process_index % self._peers() == 0
        return EvaluationLoader(self._loader(pipe, False), prune, self.accelerator, counts)

    def _peers(self) -> int:
        """Count the ranks that need equal batches. DeepSpeed's sequence parallelism needs none."""
        return int(self.get_tp_size() * self.get_cp_size())

    def _place(self) -> dict[str, Any]:
        """Return the data-parallel rank and world size. A plain `split_by_rank()` will use them."""
        rank, world = (
            self.args.process_index // self._peers(),
            self.args.world_size // self._peers(),
        )
        ranks.set_data_parallel((rank, world) if self._peers() > 1 else None)
        return {"rank": rank, "world_size": world}

    def _collators(self, dataset: Any, purpose: str) -> tuple[Any, Callable[[Any], Any]]:
        """Return the collate function for a pipe's items, and a function to apply to each batch."""
        pipe = _pipe_of(dataset)
        assert pipe is not None
        if any(isinstance(stage, Pack) and stage.shift for stage in pipe._chain.nodes()):
            raise UsageError("transformers shifts the labels itself; remove shift=True from pack()")
        without_unused = self._get_collator_with_removed_columns(itemgetter(0), purpose)
        prune = partial(_pruned, without_unused, _needed_by(self.model))
        if pipe._traits.batched:
            return None, partial(self._checked, prune)
        prepare = getattr(dataset, "prepared", list)
        collate = _Collate(prepare, prune, self.data_collator, pipe._traits.packed)
        return collate, partial(self._checked, lambda batch: batch)

    def _checked(self, prune: Callable[[Any], Any], batch: Any) -> Any:
        """Prune a batch. Raise if it is packed and the model takes no positions."""
        if isinstance(batch, Mapping) and "position_ids" in batch and not self._takes_positions:
            if has_packed_rows(batch):
                raise refusal(self.model, "it takes no position_ids")
            batch = {name: value for name, value in batch.items() if name != "position_ids"}
        return prune(batch)

    @cached_property
    def _takes_positions(self) -> bool:
        return takes(self.model, "position_ids")

    def _loader(self, pipe: Pipe, persistent: bool, **batching: Any) -> Loader:
        args = self.args
        # Use a copy of the pipe, since the trainer sets its epochs.
        pipe = copy.copy(pipe) if pipe._traits.by_worker else pipe.split_by_worker()
        pipe.set_epoch(0)
        return pipe.loader(
            args.dataloader_num_workers,
            persistent_workers=persistent,
            pin_memory=args.dataloader_pin_memory and args.device.type != "cpu",
            prefetch_factor=args.dataloader_prefetch_factor,
            multiprocessing_context=args.dataloader_multiprocessing_context,
            generator=torch.Generator(),  # starting workers must not change the model's randomness
            **batching,
        )


def _pipe_of(dataset: Any) -> Pipe | None:
    """Return the dataset if it is a pipe, the pipe that it wraps, or else None."""
    pipe = dataset.pipe if hasattr(dataset, "prepared") else dataset
    return pipe if isinstance(pipe, Pipe) else None


def _needed_by(model: Any) -> list[str]:
    """List the fields that a correct batch needs, though the trainer may not know them."""
    return ["position_ids", *["attention_mask"] * hasattr(model, "get_input_embeddings")]


def _pruned(without_unused: Callable[[Any], Any], needed: list[str], item: Any) -> Any:
    if not isinstance(item, Mapping):
        return item
    return {**without_unused([item]), **{name: item[name] for name in needed if name in item}}


@dataclass(frozen=True)
class _Collate:
    """The trainer's collator, on the fields that the model uses."""

    prepare: Callable[[list[Any]], list[Any]]
    prune: Callable[[Any], Any]
    collator: Any
    packed: bool

    def __call__(self, samples: list[Any]) -> Any:
        samples = list(map(self.prune, self.prepare(samples)))
        # The libraries' own collators would label each document's first token, or drop positions.
        is_stock = getattr(self.collator, "__module__", "").startswith(("transformers.", "trl."))
        replaceable = is_stock and not getattr(self.collator, "mlm", False)
        if replaceable and (self.packed or any(map(_is_packed, samples))):
            batch = Pad()(samples)
            return {name: batch[name] for name in samples[0]}
        return self.collator(samples)


def _is_packed(sample: Any) -> bool:
    positions = np.asarray(sample.get("position_ids") if isinstance(sample, Mapping) else None)
    return positions.ndim == 1 and 0 in positions[1:] and "attention_mask" not in sample


@dataclass(frozen=True)
class _Turns(IndexedStage):
    """Selects this rank's batches round-robin, from an indexed chain or a stream."""

    rank: int
    world_size: int

    def indexes(self, count: int, key: int) -> range:
        return range(self.rank, count, self.world_size)

    def __call__(self, batches: Iterator[Any]) -> Iterator[Any]:
        return islice(batches, self.rank, None, self.world_size)


def _edited(pipe: Pipe, *removed: str) -> Pipe:
    """Remove these splits from a pipe, and keep the others from padding or dropping samples."""
    source, stages = linearize(pipe._chain)
    kept = [stage for stage in stages if stage.name.removeprefix("split_by_") not in removed]
    kept = [s.keeping_remainder() if isinstance(s, SplitByRank) else s for s in kept]
    return type(pipe)(rebase(source, kept), pipe._calls)


def _rank_splits(chain: Node) -> set[SplitByRank]:
    return {stage for stage in chain.nodes() if isinstance(stage, SplitByRank)}


def _for_evaluation(pipe: Pipe, world: int, purpose: str) -> Pipe:
    """Remove a pipe's splits, except those that save reading or that a limit or a mask needs."""
    chain, traits = pipe._chain, pipe._traits
    limited = any(isinstance(s, LimitEpoch | Take) and s.traits.by_rank for s in chain.nodes())
    masked = any(split.mask for split in _rank_splits(chain))
    if not traits.by_rank:
        return _edited(pipe, "worker") if world > 1 else _edited(pipe)
    if traits.indexed and not (limited or masked):
        pipe = _edited(pipe, "rank", "worker")
    if world == 1 or not pipe._traits.by_rank:
        return _edited(pipe)
    # Predictions must keep the data's order.
    if purpose == "Prediction" and not (limited or traits.own_splits):
        return _edited(type(pipe)(rewrite(chain, _unsplit), pipe._calls), "worker")
    splits = _rank_splits((pipe := _edited(pipe))._chain)
    if purpose == "Prediction" or (
        splits
        and (
            any(split.remainder != "keep" for split in splits)
            or count_ranks(pipe._chain, pipe._context()) != world
        )
    ):
        raise UsageError(
            f"{purpose} of {pipe!r} would not give each sample once and in order on {world} "
            "ranks. Remove its split by rank: PipeTrainer adds its own."
        )
    return pipe


def _unsplit(stage: Node) -> Node:
    if not isinstance(stage, SplitByRank):
        return stage
    return replace(stage, rank=0, world_size=1, group=None, lanes=None)
