"""Gives `Trainer` the epochs of a pipe, and keeps the pipe's position in its checkpoints."""

from __future__ import annotations

import copy
import json
import math
from collections.abc import Callable, Iterator
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from .._util.randomness import derive
from ..checkpoints.state import contents
from ..errors import UsageError
from ..loader import Loader
from ..pipe import Pipe

_ADVICE = "To start the epoch anew, pass ignore_data_skip=True to Trainer's arguments."


class Rest(NamedTuple):
    """The epoch in which training resumes, as Trainer should count it."""

    epoch: int
    skipped: int
    batches: int
    updates: int


class TrainingLoader:
    """The training loader for Trainer. It sets the pipe's epoch, and resumes it.

    An indexed pipe is restored from its own position. For a stream, and for checkpoints without a
    position, Trainer resumes from its count of steps, so a step must cover the same samples as
    before.
    """

    def __init__(
        self, loader: Loader, prune: Callable[[Any], Any], trainer: Any, given: Any
    ) -> None:
        self._loader, self._prune, self._trainer = loader, prune, trainer
        self._pipe: Pipe = loader.dataset  # type: ignore[assignment]
        self._given: Pipe = given
        self._is_told = self._is_restored = False
        self._skipped = 0
        self.rest: Rest | None = None

    def __len__(self) -> int:
        return len(self._loader)

    def __iter__(self) -> Iterator[Any]:
        if not self._is_told:  # DeepSpeed's sequence parallelism hides this loader from Trainer
            self._pipe.set_epoch(int(self._trainer.state.epoch or 0))
        skipped, self._skipped = 0 if self._pipe._traits.indexed else self._skipped, 0
        return map(self._prune, islice(self._loader, skipped, None))

    def skip(self, batches: int) -> None:
        self._skipped = 0 if self._is_restored else batches

    def set_epoch(self, epoch: int) -> None:
        self._check_and_record_layout()
        self._is_told, rank = True, self._trainer._place()["rank"]
        assert self._loader.generator is not None
        self._loader.generator.manual_seed(derive(self._trainer.args.seed, rank, epoch))
        self._pipe.set_epoch(epoch)
        if self._skipped and self._pipe._traits.indexed:
            self._pipe.resume(epoch, self._skipped)

    def save_position(self) -> None:
        """Put the position into Trainer's state, which goes into trainer_state.json."""
        if not (self._is_told and self._pipe._traits.indexed):
            return
        epoch, step = self._loader.epoch, self._loader.step
        if step >= self._pipe._steps_in(epoch, step):
            epoch, step = epoch + 1, 0
        stored = self._trainer.state.stateful_callbacks["shardpipes"]
        stored["position"] = self._pipe.checkpoint(epoch, step)

    def resume(self, folder: str | None, values: tuple[Any, ...]) -> tuple[Any, ...]:
        """Restore the position in a checkpoint's folder, and correct Trainer's initial values."""
        args, path = self._trainer.args, Path(folder or "", "trainer_state.json")
        if not (folder and path.is_file()) or args.ignore_data_skip:
            return values
        state = json.loads(path.read_text())
        position = (state.get("stateful_callbacks") or {}).get("shardpipes", {}).get("position")
        if not position:
            return values
        epoch, step = position["epoch"], position["step"]
        try:
            self._pipe.restore(position)
        except UsageError as error:
            if step:  # at an epoch's start, the data may well have changed
                error.add_note(_ADVICE)
                raise
        self._is_restored = True
        if not has_length(self):  # all of `max_steps` is one epoch
            return values
        if step and step >= self._pipe._steps_in(epoch, step):  # a change left this epoch empty
            epoch, step = epoch + 1, 0
        # Trainer steps the optimizer every `every` batches, counted from the epoch's start.
        every, left = args.gradient_accumulation_steps, self._pipe._steps_in(epoch, step) - step
        skipped = -(-step // every) * every
        self.rest = Rest(epoch, skipped, skipped + left, -(-(skipped + left) // every))
        epochs, updates, *others, max_steps = values
        at_end = state["global_step"] + -(-left // every)
        if args.max_steps < 0:
            max_steps = at_end + math.ceil((args.num_train_epochs - epoch - 1) * updates)
        else:
            epochs = epoch + 1 + -(-(max_steps - at_end) // updates)
            epochs = max(epochs, epoch + (state["global_step"] < max_steps))
        return epochs, updates, *others, max_steps

    def _check_and_record_layout(self) -> None:
        """Record the settings that define a step in Trainer's state. Raise if they changed."""
        args, pipe = self._trainer.args, self._given
        start = pipe.checkpoint(0, 0)
        sizes = contents(start)["layout"] if pipe._traits.batched else args.train_batch_size
        layout = {
            "ranks": args.world_size,
            "batch size": sizes,
            "accumulation steps": args.gradient_accumulation_steps,
            "workers": "any" if pipe._traits.indexed else max(1, args.dataloader_num_workers),
        }
        stored = self._trainer.state.stateful_callbacks
        if self._skipped and (saved := stored.get("shardpipes")):
            if saved["layout"] != layout:
                raise UsageError(
                    f"the checkpoint is from the middle of an epoch with {saved['layout']}, but "
                    f"this run has {layout}. {_ADVICE}"
                )
            try:
                copy.copy(pipe).restore(saved["pipe"])
            except UsageError as error:
                error.add_note(_ADVICE)
                raise
        stored["shardpipes"] = {"pipe": start, "layout": layout}


def has_length(sized: Any) -> bool:
    try:
        len(sized)
    except TypeError:
        return False
    return True
