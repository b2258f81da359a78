"""The part of a pipe that runs its chain: iteration, length, epochs and checkpoints."""

from __future__ import annotations

import copy
import multiprocessing.context
import warnings
from collections.abc import Iterator
from typing import Any, Self

from torch.utils.data import IterableDataset, get_worker_info

from .._util import ranks
from .._util.validate import check_int
from ..core.plan import Context
from ..errors import DataError, UsageError
from ..memory import handover
from ..stages.node import Node
from . import callers, checkpoint
from .counter import EpochCounter, Start
from .iteration import IterationState, iterate

_STATE = ("layout", "start", "state")


class Runner(IterableDataset[Any]):
    _caller = callers.Caller()

    def __init__(self, chain: Node, calls: tuple[str, ...]) -> None:
        self._chain, self._calls = chain, calls
        self._traits = chain.traits  # raises if the chain is impossible
        self._counter = EpochCounter()
        self._cursor: IterationState | None = None
        self._loaded: IterationState | None = None
        self._known: dict[str, Any] | None = None

    def __iter__(self) -> Iterator[Any]:
        if get_worker_info() is not None:
            handover.install()
        callers.observe(self)
        self._known = None
        self._cursor, self._loaded = self._loaded or IterationState(self._counter.begin()), None
        return self._items(self._cursor)

    def _items(self, cursor: IterationState) -> Iterator[Any]:
        ctx = self._context()
        if cursor.from_parent and get_worker_info() is not None:
            raise UsageError(
                "workers cannot go on from a state that was loaded into the pipe. Load it into a "
                "StatefulDataLoader, or use pipe.checkpoint() and pipe.restore()."
            )
        if not ctx.worker:
            self._warn_of_ranks()
        yield from iterate(self._chain, ctx, cursor)

    def __len__(self) -> int:
        """How many items this rank's loader yields in an epoch."""
        length = self._chain.output_length(self._context())
        if length is None:
            raise TypeError(
                "this pipe has no length, since it repeats for ever, filters, skips, or streams "
                "its source. End it with limit_epoch(n)."
            )
        return length

    def __bool__(self) -> bool:
        return True

    def __repr__(self) -> str:
        return ".".join(self._calls)

    def set_epoch(self, epoch: int) -> None:
        """Make every iteration epoch `epoch`, until the next call. Call it before `iter()`."""
        self._counter.pin(_epoch(epoch))

    def peek(self) -> Any:
        """The first item of the coming epoch. This counts as no iteration."""
        ctx = self._chain.seeded(Context())
        for step in self._chain.stream(ctx, self._counter.upcoming().epoch):
            return step.item
        raise DataError(f"there is nothing to peek at: {self!r} is empty")

    def resume(self, epoch: int, step: int) -> None:
        """Make the next iteration epoch `epoch` without its first `step` items."""
        self._counter.resume(_epoch(epoch), check_int("step", step, 0))
        self._caller.check_position(step)
        self._loaded = None

    def checkpoint(self, epoch: int, step: int) -> dict[str, Any]:
        """The position after `step` items of `epoch`, as a small dict for `restore` and JSON."""
        epoch, step, restored = (
            _epoch(epoch),
            check_int("step", step, 0),
            self._counter.upcoming()[2],
        )
        self._caller.check_position(step)
        return checkpoint.save(self._chain, self._context(), epoch, step, restored)

    def restore(self, state: dict[str, Any]) -> None:
        """Resume from a `checkpoint`, also with other ranks or another batch size.

        Go on counting from `state["epoch"]` and `state["step"]`.
        """
        restored = checkpoint.load(self._chain, self._context(), state)
        self._counter.resume(restored["epoch"], restored["step"], restored)
        self._caller.check_position(restored["step"])
        self._loaded = None

    def bad_samples(self) -> int:
        """How many samples this rank has skipped or replaced since its latest iteration began."""
        return self._counter.count_bad(0)

    def state_dict(self) -> dict[str, Any]:
        """How far this process has come, for torchdata. With other loaders, use `checkpoint`."""
        cursor = self._loaded or self._cursor
        if get_worker_info() is None and not self._loaded and self._counter.last_ran_in_workers():
            raise UsageError(
                "this pipe runs in workers, whose progress it cannot see. Use "
                "pipe.checkpoint(epoch, step), or a StatefulDataLoader's own state_dict()."
            )
        cursor = cursor or IterationState(self._counter.upcoming())
        state = {**self._identity, "start": list(cursor.start), "state": cursor.state}
        return checkpoint.seal(state, _STATE)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Make the next iteration go on from a `state_dict`."""
        self._known = None
        checkpoint.unseal(state, _STATE, "state_dict", self._identity)
        if state["layout"] != self._identity["layout"]:
            raise UsageError(
                "the state is from other ranks, workers, batch sizes or limits. To change them, "
                "save with pipe.checkpoint() and load with pipe.restore()."
            )
        self._loaded = IterationState(
            Start(*state["start"]), state["state"], get_worker_info() is None
        )
        self._counter.skip_past(self._loaded.start)

    @property
    def _identity(self) -> dict[str, Any]:
        """What a state must agree in. A loader asks at every step, so it is kept for a while."""
        if self._known is None:
            chain, ctx = self._chain, self._context()
            self._known = {
                **checkpoint.fingerprint(chain, ctx),
                "layout": [*checkpoint.layout(chain, ctx), ctx.workers],
            }
        return self._known

    def _context(self) -> Context:
        info = get_worker_info()
        worker, workers = (info.id, info.num_workers) if info else (0, 1)
        ctx = Context(worker=worker, workers=workers, count_bad=self._counter.count_bad)
        return self._chain.seeded(ctx)

    def _warn_of_ranks(self) -> None:
        if self._caller.splits_by_rank:
            return
        ctx = self._context()
        if not self._traits.by_rank and ranks.several():
            warnings.warn(
                "every rank will yield the same samples. Add split_by_rank() to the chain.",
                stacklevel=3,
            )
        elif (
            not (self._traits.indexed or self._traits.endless)
            and self._chain.count_ranks(ctx) > 1
            and self._chain.output_length(ctx) is None
        ):
            warnings.warn(
                "ranks may yield different numbers of items, which hangs training. End the chain "
                "with limit_epoch(n).",
                stacklevel=3,
            )

    def __getstate__(self) -> dict[str, Any]:
        if multiprocessing.context.get_spawning_popen() is None:
            return {**vars(self), "_cursor": None}
        callers.observe(self)
        self._warn_of_ranks()  # a spawned worker cannot see torch.distributed
        return {**vars(self), "_cursor": None, "_ranks": ranks.CountForChild()}

    def __copy__(self) -> Self:
        twin = type(self)(self._chain, self._calls)
        twin._counter = copy.copy(self._counter)
        return twin

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self.__copy__()  # the chain is immutable


def _epoch(epoch: int) -> int:
    if (epoch := check_int("epoch", epoch, 0)) > checkpoint.MAX_EPOCH:
        raise UsageError(f"epoch must be at most {checkpoint.MAX_EPOCH}, not {epoch}")
    return epoch
