"""Pipes in the `Trainer` of transformers."""

from __future__ import annotations

import copy
import warnings
from collections.abc import Callable, Iterator
from itertools import islice
from operator import itemgetter
from typing import Any

import torch
from accelerate.utils import gather_object
from torch.utils.data import DataLoader
from transformers import Trainer

from .._util.randomness import derive
from ..errors import UsageError
from ..pipe import Pipe
from ..stages.node import Node, linearize, rebase
from ..stages.split import SplitByRank
from ._evaluation import EvaluationLoader

__all__ = ["PipeTrainer"]

if not hasattr(Trainer, "get_resumed_dataloader"):
    raise ImportError("PipeTrainer needs a newer transformers: pip install 'transformers>=5.27'")


class PipeTrainer(Trainer):
    """A `Trainer` that reads each sample of a pipe once an epoch, and resumes exactly.

    It takes the arguments of `Trainer`. Any dataset may be a pipe, of samples for the data collator
    or of finished batches. Splits that a pipe lacks are added. Evaluation and prediction count
    each sample once, on any number of ranks. For a subclass of `Trainer`, inherit from both:
    `class MyTrainer(PipeTrainer, Seq2SeqTrainer)`.

    >>> import shardpipes as sp
    >>> from transformers import TrainingArguments
    >>> pipe = sp.from_iterable([{"input": [float(x)]} for x in range(20)]).shuffle(20)
    >>> args = TrainingArguments("out", per_device_train_batch_size=8, use_cpu=True)
    >>> trainer = PipeTrainer(torch.nn.Linear(1, 1), args, train_dataset=pipe)
    >>> [len(batch["input"]) for batch in trainer.get_train_dataloader()]
    [8, 8, 4]
    """

    def get_train_dataloader(self) -> Any:
        """This rank's batches of `train_dataset`."""
        if not isinstance(pipe := self.train_dataset, Pipe):
            return super().get_train_dataloader()
        if not pipe._traits.by_rank and self.args.world_size > 1:
            pipe = _edited(pipe, "worker").split_by_rank(**self._place())
        if not (_has_length(pipe) or pipe._traits.endless):
            pipe = pipe.repeat()  # Trainer takes all of `max_steps` for one epoch
        collate, prune = self._collators(pipe, "Training")
        size, drop_last = self._train_batch_size, self.args.dataloader_drop_last
        batching: dict[str, Any] = {}
        if collate and pipe._traits.indexed:
            pipe = pipe.batch(size, drop_last=drop_last, collate=collate)
        elif collate:  # only the loader knows how many batches its workers make of a stream
            batching = {"batch_size": size, "drop_last": drop_last, "collate_fn": collate}
        loader = self._loader(pipe, self.args.dataloader_persistent_workers, **batching)
        if _has_length(loader) and len(set(lengths := gather_object([len(loader)]))) > 1:
            raise UsageError(
                f"the ranks have {lengths} batches, which would hang training. Use "
                "split_by_rank() with remainder='pad' or 'drop'."
            )
        return _TrainingLoader(loader, prune, self)

    def get_resumed_dataloader(self, dataloader: Any, num_batches: int) -> Any:
        """`dataloader` without the first `num_batches` batches of its next epoch."""
        if not isinstance(dataloader, _TrainingLoader):
            return super().get_resumed_dataloader(dataloader, num_batches)
        resumed = copy.copy(dataloader)
        resumed.step = num_batches
        return resumed

    def get_eval_dataloader(self, eval_dataset: Any = None) -> Any:
        """This rank's batches of `eval_dataset`: a dataset, its name, or by default the given."""
        dataset: Any = self.eval_dataset if eval_dataset is None else eval_dataset
        if isinstance(dataset, str):
            dataset = self.eval_dataset[dataset]
        if not isinstance(dataset, Pipe):
            return super().get_eval_dataloader(eval_dataset)
        return self._evaluation_loader(dataset, "Evaluation")

    def get_test_dataloader(self, test_dataset: Any) -> Any:
        """This rank's batches of `test_dataset`."""
        if not isinstance(test_dataset, Pipe):
            return super().get_test_dataloader(test_dataset)
        return self._evaluation_loader(test_dataset, "Prediction")

    def evaluation_loop(self, dataloader: Any, *args: Any, **kwargs: Any) -> Any:
        """`Trainer`'s loop, with its arguments. For a pipe, ranks may have unequal batches."""
        if not isinstance(dataloader, EvaluationLoader):
            return super().evaluation_loop(dataloader, *args, **kwargs)
        with dataloader.gathering_for(self):
            output = super().evaluation_loop(dataloader, *args, **kwargs)
        return output._replace(num_samples=dataloader.samples)

    def num_examples(self, dataloader: Any) -> int:
        """For logs, the samples in an epoch of `dataloader`. A pipe's batches count as full."""
        if not isinstance(dataloader, _TrainingLoader):
            return int(super().num_examples(dataloader))
        return int(len(dataloader) * self._train_batch_size * self.args.world_size)

    def _evaluation_loader(self, pipe: Pipe, purpose: str) -> EvaluationLoader:
        place, chain = self._place(), pipe._chain
        if pipe._traits.endless:
            raise UsageError(f"{purpose} of {pipe!r} would never end. Remove repeat() from it.")
        # Ranks that take whole batches in turn keep the pipe's order. A pipe's own splits stay
        # where they save reading, or where a limit or a mask depends on them.
        splits = _rank_splits(chain)
        limited = any(stage.is_limit and stage.traits.by_rank for stage in chain.nodes())
        if not pipe._traits.by_rank and place["world_size"] > 1:
            pipe = _edited(pipe, "worker")
        elif pipe._traits.indexed and not limited and not any(split.mask for split in splits):
            pipe = _edited(pipe, "rank", "worker")
        else:
            pipe = _edited(pipe)
        if pipe._traits.by_rank and place["world_size"] > 1:
            _check_own_split(pipe, place["world_size"], purpose)
        collate, prune = self._collators(pipe, purpose)
        if collate:
            pipe = pipe.batch(self.args.eval_batch_size, collate=collate)
        if not pipe._traits.by_rank and place["world_size"] > 1:
            pipe = pipe.split_by_rank(remainder="keep", **place)
        return EvaluationLoader(self._loader(pipe, False), prune, self.accelerator)

    def _place(self) -> dict[str, Any]:
        """This process's rank and the number of ranks, as arguments of `split_by_rank`."""
        args = self.args
        per_rank = self._train_batch_size * args.gradient_accumulation_steps
        if self.get_total_train_batch_size(args) != per_rank * args.world_size:
            raise UsageError(
                "with tensor, context or sequence parallelism, PipeTrainer can only train on a "
                "pipe with split_by_rank(group=...). Evaluate on sp.open_dataset(...)."
            )
        return {"rank": args.process_index, "world_size": args.world_size}

    def _collators(self, pipe: Pipe, purpose: str) -> tuple[Any, Callable[[Any], Any]]:
        """The function that makes batches of the pipe's items, and one to apply to each batch."""
        without_unused = self._get_collator_with_removed_columns
        if not pipe._traits.batched:
            return without_unused(self.data_collator, purpose), lambda batch: batch
        prune = without_unused(itemgetter(0), purpose)
        return None, lambda batch: prune([batch])

    def _loader(self, pipe: Pipe, persistent: bool, **batching: Any) -> DataLoader[Any]:
        args = self.args
        # A pipe of its own, since its epochs are set from here.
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


class _TrainingLoader:
    """The epochs that Trainer asks for, from `step` on."""

    step = 0

    def __init__(self, loader: DataLoader[Any], prune: Callable[[Any], Any], trainer: Any) -> None:
        self._loader, self._prune, self._trainer = loader, prune, trainer
        self._pipe: Pipe = loader.dataset  # type: ignore[assignment]

    def __len__(self) -> int:
        return len(self._loader)

    def set_epoch(self, epoch: int) -> None:
        self._check_and_record_layout()
        args = self._trainer.args
        assert self._loader.generator is not None
        self._loader.generator.manual_seed(derive(args.seed, args.process_index, epoch))
        self._pipe.set_epoch(epoch)
        self._pipe.resume(epoch, self.step if self._pipe._traits.indexed else 0)

    def __iter__(self) -> Iterator[Any]:
        skipped = 0 if self._pipe._traits.indexed else self.step
        return map(self._prune, islice(self._loader, skipped, None))

    def _check_and_record_layout(self) -> None:
        """Keep in Trainer's state what its count of steps means, and refuse another meaning."""
        args, pipe = self._trainer.args, self._trainer.train_dataset
        position = pipe.checkpoint(0, 0)
        layout = {
            "ranks": args.world_size,
            "batch size": position["layout"] if pipe._traits.batched else args.train_batch_size,
            "accumulation steps": args.gradient_accumulation_steps,
            "workers": "any" if pipe._traits.indexed else max(1, args.dataloader_num_workers),
        }
        stored = self._trainer.state.stateful_callbacks  # saved in trainer_state.json
        if self.step and (saved := stored.get("shardpipes")):
            advice = "To start the epoch anew, pass ignore_data_skip=True to Trainer's arguments."
            if saved["layout"] != layout:
                raise UsageError(
                    f"the checkpoint is from the middle of an epoch with {saved['layout']}, but "
                    f"this run has {layout}. {advice}"
                )
            try:
                copy.copy(pipe).restore(saved["pipe"])
            except UsageError as error:
                error.add_note(advice)
                raise
        stored["shardpipes"] = {"pipe": position, "layout": layout}


def _has_length(sized: Any) -> bool:
    try:
        len(sized)
    except TypeError:
        return False
    return True


def _edited(pipe: Pipe, *removed: str) -> Pipe:
    """The pipe without its splits by these, and with no split that pads or drops samples."""
    source, stages = linearize(pipe._chain)
    kept = [stage.keeping_remainder() for stage in stages if stage.splits_by not in removed]
    return type(pipe)(rebase(source, kept), pipe._calls)


def _rank_splits(chain: Node) -> set[SplitByRank]:
    return {split for stage in chain.nodes() if (split := stage.rank_split)}


def _check_own_split(pipe: Pipe, ranks: int, purpose: str) -> None:
    """Refuse a split that would count samples twice or never, and warn if the order matters."""
    splits = _rank_splits(pipe._chain)
    if splits and (
        any(split.remainder != "keep" for split in splits)
        or pipe._chain.count_ranks(pipe._context()) != ranks
    ):
        raise UsageError(
            f"{purpose} of {pipe!r} would not count each sample once on {ranks} ranks. Remove "
            "its split_by_rank(): PipeTrainer adds its own."
        )
    if purpose == "Prediction":
        warnings.warn(
            "predictions come batch by batch from each rank's share, not in the order of the "
            "data. To keep that order, remove split_by_rank() from this pipe.",
            stacklevel=1,
        )
