"""Pipes in Lightning."""

from __future__ import annotations

import copy
from collections.abc import Iterator
from itertools import islice
from typing import Any

from lightning.pytorch import LightningDataModule
from torch.utils.data import DataLoader

from ..checkpoints.state import contents
from ..epochs.callers import use_ranks_of
from ..errors import UsageError
from ..pipe import Pipe

__all__ = ["PipeDataModule"]


class PipeDataModule(LightningDataModule):
    """A data module whose training resumes from any checkpoint with the very next batch.

    Args:
        train: The pipe for `fit`. Like the others, it yields batches and has its own splits.
        val: The pipe for validation.
        test: The pipe for `test`.
        predict: The pipe for `predict`.
        num_workers: How many worker processes each loader has.
        **kwargs: Further arguments of `pipe.loader`.

    >>> import shardpipes as sp
    >>> pipe = sp.from_iterable(range(8)).split_by_rank().split_by_worker().batch(4)
    >>> data = PipeDataModule(pipe.shuffle(2), val=pipe)
    >>> [batch.tolist() for batch in data.val_dataloader()]
    [[0, 1, 2, 3], [4, 5, 6, 7]]
    """

    def __init__(
        self,
        train: Pipe | None = None,
        val: Pipe | None = None,
        test: Pipe | None = None,
        predict: Pipe | None = None,
        *,
        num_workers: int = 0,
        **kwargs: Any,
    ) -> None:
        super().__init__()
        if not kwargs.get("in_order", True):
            raise UsageError("with in_order=False, training cannot resume exactly; remove it")
        self._options: dict[str, Any] = {"num_workers": num_workers, **kwargs}
        self._pipes = {"train": train, "val": val, "test": test, "predict": predict}
        self._training: _FitLoader | None = None
        self._loaded: dict[str, Any] = {}
        for name, pipe in self._pipes.items():
            if not isinstance(pipe, Pipe | None):
                raise UsageError(f"{name} must be a pipe, not {type(pipe).__name__}")
            # Lightning runs a loop if its hook differs from that of the base class.
            hook = f"{name}_dataloader"
            if pipe is None and getattr(type(self), hook) is getattr(PipeDataModule, hook):
                setattr(self, hook, None)

    def train_dataloader(self) -> Any:
        """Return the loader of `train`, whose position Lightning keeps in its checkpoints."""
        if self._training is None or self._training.trainer is not self.trainer:
            self._training = _FitLoader(self._loader("train"), self.trainer)
        if self._loaded and self.trainer:
            self._training.load_state_dict(self._loaded)
            self._loaded = {}
        if self.trainer:
            self._training.keep_length_true()
        return self._training if self.trainer else self._training.loader

    def val_dataloader(self) -> Any:
        """Return the loader of `val`."""
        return self._batches("val")

    def test_dataloader(self) -> Any:
        """Return the loader of `test`."""
        return self._batches("test")

    def predict_dataloader(self) -> Any:
        """Return the loader of `predict`."""
        return self._batches("predict")

    def state_dict(self) -> dict[str, Any]:
        """Return the position of training. Lightning calls this when it saves a checkpoint."""
        return self._training.state_dict() if self._training is not None and self.trainer else {}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Make `fit` continue from `state_dict`.

        Lightning calls this when it loads a checkpoint.
        """
        # Lightning restores a loader's own state only in the middle of an epoch.
        if self.trainer is None or self.trainer.state.fn == "fit":
            self._loaded = state_dict

    def _batches(self, name: str) -> Any:
        return _LoaderWithoutDataset(self._loader(name)) if self.trainer else self._loader(name)

    def _loader(self, name: str) -> DataLoader[Any]:
        if self.trainer:
            use_ranks_of(self.trainer.strategy)
        # Each loader gets a copy, so that one pipe may serve several loops.
        pipe = copy.copy(self._pipes[name])
        assert pipe is not None
        return pipe.loader(**self._options)


class _LoaderWithoutDataset:
    """A loader without its `dataset`, since Lightning distrusts the length of an iterable one."""

    def __init__(self, loader: DataLoader[Any]) -> None:
        self.loader = loader

    def __len__(self) -> int:
        return len(self.loader)

    def __iter__(self) -> Iterator[Any]:
        return iter(self.loader)


class _FitLoader(_LoaderWithoutDataset):
    """The training loader. Its position counts the batches trained on, not those read."""

    def __init__(self, loader: DataLoader[Any], trainer: Any) -> None:
        super().__init__(loader)
        self.trainer = trainer
        self._pipe: Pipe = loader.dataset  # type: ignore[assignment]
        self._seeks = self._pipe._traits.indexed and loader.batch_size is None
        self._start: tuple[int, int] | None = None
        """The epoch and step at which the latest iteration began."""
        self._trained_before = 0
        self._reloads: int | None = None
        """The trainer's own `reload_dataloaders_every_n_epochs`, while that is overridden."""

    def __len__(self) -> int:
        """Count the steps of the coming epoch. A restore on other ranks may change that number."""
        length = len(self.loader)
        return self._pipe._steps_in(*self._position()) if self._seeks else length

    def keep_length_true(self) -> None:
        """Make Lightning read the length again after an epoch of unusual length."""
        trainer = self.trainer
        if self._reloads is not None:
            trainer.reload_dataloaders_every_n_epochs, self._reloads = self._reloads, None
        if self._seeks and not self._pipe._traits.endless and len(self) != len(self.loader):
            self._reloads = trainer.reload_dataloaders_every_n_epochs
            trainer.reload_dataloaders_every_n_epochs = 1

    def __iter__(self) -> Iterator[Any]:
        epoch, step = self._position()
        if self._start and self._trained():  # Lightning also makes iterators that it never uses
            epoch, step = self._start[0] + 1, 0
        self._begin(epoch, step)
        return self._batches(epoch, step)

    def _batches(self, epoch: int, step: int) -> Iterator[Any]:
        self._pipe.set_epoch(epoch)
        yield from islice(self.loader, 0 if self._seeks else step, None)

    def state_dict(self) -> dict[str, Any]:
        return {"pipe": self._pipe.checkpoint(*self._position()), "layout": self._layout()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        saved = state["pipe"]
        is_elastic = self._seeks and "num_workers" not in state["layout"]
        if saved["step"] and not is_elastic and state["layout"] != self._layout():
            raise UsageError(
                f"the checkpoint is from the middle of an epoch with {state['layout']}, but this "
                f"run has {self._layout()}. Use the same, or a checkpoint from an epoch's end."
            )
        # A stream is only checked here: `_batches` skips what was trained on.
        (self._pipe if self._seeks else copy.copy(self._pipe)).restore(saved)
        self._begin(saved["epoch"], saved["step"])

    @property
    def _progress(self) -> Any:
        return self.trainer.fit_loop.epoch_loop.batch_progress

    def _begin(self, epoch: int, step: int) -> None:
        self._start, self._trained_before = (epoch, step), self._progress.total.processed

    def _trained(self) -> int:
        """How many batches of the latest iteration have been trained on."""
        return int(self._progress.total.processed - self._trained_before)

    def _position(self) -> tuple[int, int]:
        """Return the epoch and step of the next batch to train on."""
        if self._start is None:
            return self.trainer.fit_loop.epoch_progress.current.processed, 0
        (epoch, step), trained = self._start, self._trained()
        progress = self._progress
        if step and self.trainer.fit_loop.epoch_progress.current.processed > epoch:
            return epoch + 1, 0  # a change of the data may have left this epoch empty
        last = progress.is_last_batch and progress.current.processed == progress.current.ready
        if trained and (last or step + trained >= self.trainer.num_training_batches):
            return epoch + 1, 0
        return epoch, step + trained

    def _layout(self) -> dict[str, Any]:
        """Return the settings that decide which samples a number of batches covers."""
        layout = {"ranks and sizes": contents(self._pipe.checkpoint(0, 0))["layout"]}
        if self._seeks:
            return layout
        workers = max(1, self.loader.num_workers)
        return {**layout, "num_workers": workers, "batch_size": self.loader.batch_size}
