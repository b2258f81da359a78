"""Lets `Trainer` evaluate ranks that have unequal batches, or unequal numbers of them."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from accelerate.utils import gather_object, recursively_apply
from transformers.trainer_pt_utils import find_batch_size

from ..errors import UsageError


class EvaluationLoader:
    """Yields batches until every rank has ended, and gathers only the results of real samples.

    A rank that has ended runs another rank's batch, since a sharded model needs all ranks in every
    step. The results of that batch are left out.
    """

    # Accelerate's GradientState reads these two from the active loader.
    end_of_dataloader = False
    remainder = -1

    def __init__(
        self, batches: Iterable[Any], prune: Callable[[Any], Any], accelerator: Any, counts: bool
    ) -> None:
        """Wrap `batches`. Of ranks that share a model and its batches, one must have `counts`."""
        self._batches, self._prune, self._accelerator = batches, prune, accelerator
        self._counts = counts
        self.samples = 0
        """How many samples all ranks have yielded."""
        self._size = 0  # size of this rank's current batch; 0 for a borrowed one
        self._loss_is_next = False

    def __iter__(self) -> Iterator[Any]:
        self.samples = 0
        batches = map(self._prune, self._batches)
        following = next(batches, None)
        while True:
            batch, following = following, next(batches, None)
            self._size = _size_of(batch) if batch is not None and self._counts else 0
            mine = (self._size, batch is not None, following is not None)
            sizes, running, more = zip(*gather_object([mine]), strict=True)
            if not any(running):
                return
            if not all(running):
                spare = next(other for other in gather_object([batch]) if other is not None)
                batch = spare if batch is None else batch
            self.samples += sum(sizes)
            self.end_of_dataloader = not any(more)
            yield batch

    @contextmanager
    def gathering_for(self, trainer: Any) -> Iterator[None]:
        """Make `trainer` gather its results through this loader."""
        predict, args = trainer.prediction_step, trainer.args

        def prediction_step(*arguments: Any, **options: Any) -> Any:
            results = predict(*arguments, **options)
            self._loss_is_next = results[0] is not None
            return results

        trainer.prediction_step, trainer.gather_function = prediction_step, self._gather
        # Else the tokens of a borrowed batch would count in the losses of the other ranks.
        averaged, args.average_tokens_across_devices = args.average_tokens_across_devices, False
        self._accelerator.gradient_state._add_dataloader(self)
        try:
            yield
        finally:
            self._accelerator.gradient_state._remove_dataloader(self)
            args.average_tokens_across_devices = averaged
            trainer.prediction_step = predict
            trainer.gather_function = self._accelerator.gather_for_metrics

    def _gather(self, results: Any) -> Any:
        if self._loss_is_next:  # Trainer has repeated the loss to fill a whole batch
            self._loss_is_next = False
            results = results.mean().repeat(max(1, self._size))
        return recursively_apply(self._gather_rows, results, error_on_other_type=True)

    def _gather_rows(self, tensor: torch.Tensor) -> torch.Tensor:
        accelerator, tensor = self._accelerator, tensor if tensor.ndim else tensor[None]
        counts = gather_object([len(tensor) if self._size else 0])
        padded = accelerator.gather(accelerator.pad_across_processes(tensor.contiguous()))
        parts = zip(padded.chunk(len(counts)), counts, strict=True)
        return torch.cat([part[:count] for part, count in parts])


def _size_of(batch: Any) -> int:
    if not (size := find_batch_size(batch)):
        raise UsageError(
            "a batch for evaluation holds no tensor with a row for each sample. Name the fields "
            "as the model's arguments, and pad those of varying length."
        )
    return int(size)
