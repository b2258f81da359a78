"""The part of a pipe that runs its chain: iteration, length, epochs and checkpoints."""

from __future__ import annotations

import copy
import functools
import multiprocessing.context
from collections.abc import Iterator, Sequence
from contextlib import closing
from typing import Any, Self

from torch.utils.data import IterableDataset, get_worker_info

from .._util import ranks
from .._util.orphans import end_with_parent
from .._util.threads import serial_torch
from .._util.validate import check_int
from ..checkpoints import state as checkpoint
from ..checkpoints.fingerprint import details, fingerprint, layout
from ..checkpoints.schedules import schedule_of
from ..core.bookmarks import Bookmarks
from ..core.plan import Context
from ..errors import DataError, UsageError
from ..memory import handover, pool
from ..stages.lengths import output_length
from ..stages.node import Node
from . import agreement, callers
from .counter import EpochCounter, Start
from .early import EarlyStart
from .iteration import IterationState, Source, elements, iterate
from .user_code import DrawWatch
from .workers import WorkerSettings, in_messages


class Runner(callers.Observed, IterableDataset[Any]):
    _split_checked = False
    _orders = WorkerSettings()
    _pool: pool.Pool | None = None
    """Held from the second iteration on, so that later epochs reuse the batch memory."""

    def __init__(self, chain: Node, calls: tuple[str, ...]) -> None:
        self._chain, self._calls = chain, calls
        self._traits = chain.traits  # raises if the chain is impossible
        self._counter = EpochCounter()
        self._iteration: IterationState | None = None
        self._loaded: IterationState | None = None
        self._known: dict[str, Any] | None = None
        self._early = EarlyStart()
        self._bookmarks, self._draws = Bookmarks(self._counter.marks), DrawWatch()

    def __iter__(self) -> Iterator[Any]:
        if self._chain.traits.batched:
            callers.speed_up_conversion(self)
        return self._iterate(ahead=False)

    def _iterate(self, ahead: bool) -> Iterator[Any]:
        """Start an iteration. With `ahead`, prefetch on a thread if the chain allows it."""
        if get_worker_info() is not None:
            handover.install()
            end_with_parent()
        callers.observe(self)
        if get_worker_info() is None:
            self._check_split(self._loaded.start if self._loaded else self._counter.upcoming())
        self._known = None
        self._pool = pool.of_process() if self._iteration else None
        self._iteration, self._loaded = self._loaded or IterationState(self._counter.begin()), None
        return self._items(self._iteration, ahead)

    def _items(self, iteration: IterationState, ahead: bool) -> Iterator[Any]:
        self._caller.check()
        ctx = self._context()
        if iteration.from_parent and get_worker_info() is not None:
            raise UsageError(
                "workers cannot go on from a state that was loaded into the pipe. Load it into a "
                "StatefulDataLoader, or use pipe.checkpoint() and pipe.restore()."
            )
        if in_worker := get_worker_info() is not None:
            self._check_split(iteration.start)
        chain, epoch = self._chain, iteration.start.epoch
        source: Source = elements
        if any(stage.functions for stage in chain.nodes()):
            if not any(stage.traits.own_splits for stage in chain.nodes()):
                source = functools.partial(self._draws.elements, ahead)
        elif ahead or in_worker:
            source = functools.partial(self._early.elements, ahead)
        with closing(iterate(chain, ctx, iteration, source)) as items:
            size = self._orders.in_message
            checked = agreement.compared(items, chain, ctx, epoch, self._caller.ahead * size)
            yield from checked if size == 1 else in_messages(checked, size)

    def __len__(self) -> int:
        """How many items this rank's loader yields in an epoch."""
        callers.follow_lightning_ranks()
        length = output_length(self._chain, self._context())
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
        """Make every iteration one epoch, until the next call. Call it before `iter()`.

        Without it, each iteration is the next epoch.

        Args:
            epoch: From 0.

        >>> import shardpipes as sp
        >>> pipe = sp.from_iterable(range(100)).shuffle(100)
        >>> pipe.set_epoch(3)
        >>> list(pipe) == list(pipe)
        True
        """
        if not callers.is_prepared_loader(self):
            self._counter.pin(_epoch(epoch))

    def peek(self) -> Any:
        """The first item of the coming epoch. This counts as no iteration.

        >>> import shardpipes as sp
        >>> sp.from_iterable(range(5)).batch(2).peek()
        tensor([0, 1])
        """
        ctx = self._coming()
        for stage in self._chain.nodes():
            stage.check(ctx)
        with serial_torch():  # ranks are often forked next, and would hang in torch's threads
            for element in self._chain.stream(ctx, ctx.epoch):
                return element.item
        raise DataError(f"there is nothing to peek at: {self!r} is empty")

    def resume(self, epoch: int, step: int) -> None:
        """Make the next iteration start within an epoch.

        Args:
            epoch: From 0.
            step: How many of its items to leave out.

        >>> import shardpipes as sp
        >>> pipe = sp.from_iterable(range(5))
        >>> pipe.resume(epoch=0, step=3)
        >>> list(pipe)
        [3, 4]
        """
        self._counter.resume(_epoch(epoch), check_int("step", step, 0))
        self._caller.check_position(step)
        self._loaded = None

    def checkpoint(self, epoch: int, step: int) -> dict[str, Any]:
        """A position with a fingerprint of the chain, as a small dict for `restore` and JSON.

        Args:
            epoch: From 0.
            step: How many items of that epoch your loop has used.

        >>> import shardpipes as sp
        >>> state = sp.from_iterable(range(5)).checkpoint(epoch=0, step=3)
        >>> state["epoch"], state["step"]
        (0, 3)
        """
        return self._checkpoint(_epoch(epoch), check_int("step", step, 0))

    def _checkpoint(self, epoch: int, step: int, loader: list[Any] | None = None) -> dict[str, Any]:
        self._caller.check_position(step)
        restored = self._counter.upcoming().restored
        return checkpoint.save(self._chain, self._context(), epoch, step, restored, loader)

    def restore(self, state: dict[str, Any]) -> None:
        """Resume from a checkpoint, also with other ranks or another batch size.

        Args:
            state: What `checkpoint` returned. Go on counting from its "epoch" and "step".

        >>> import shardpipes as sp
        >>> data = sp.from_iterable(range(6))
        >>> pipe = data.batch(4)
        >>> pipe.restore(data.batch(2).checkpoint(0, 1))
        >>> list(pipe)
        [tensor([2, 3, 4, 5])]
        """
        self._restore(state)

    def _restore(self, state: dict[str, Any], loader: list[Any] | None = None) -> None:
        """Restore a checkpoint.

        With `loader` settings, start at step 0: that loader skips steps.
        """
        restored = checkpoint.load(self._chain, self._context(), state, loader)
        self._bookmarks.restore(checkpoint.contents(state).get("bookmarks", {}))
        self._counter.resume(restored["epoch"], 0 if loader else restored["step"], restored)
        self._caller.check_position(restored["step"])
        self._loaded = None

    def _steps_in(self, epoch: int, step: int) -> int:
        """The length of an indexed chain's epoch, which a restore on other ranks may change."""
        ctx, restored = self._context(), self._counter.upcoming().restored
        return checkpoint.Course(self._chain, ctx, epoch, step, restored).plan().length

    def bad_samples(self) -> int:
        """How many samples this rank has skipped or replaced since its latest iteration began.

        >>> import shardpipes as sp
        >>> pipe = sp.from_iterable([{"cls": b"1"}, {"cls": b"?"}]).decode(on_error="skip")
        >>> list(pipe), pipe.bad_samples()
        ([{'cls': 1}], 1)
        """
        return self._counter.count_bad(0)

    def state_dict(self) -> dict[str, Any]:
        """How far this process has come, for torchdata. With other loaders, use `checkpoint`.

        >>> import shardpipes as sp
        >>> pipe = sp.from_iterable(range(3))
        >>> next(iter(pipe)), pipe.state_dict()["state"]
        (0, 1)
        """
        iteration = self._loaded or self._iteration
        if get_worker_info() is None and not self._loaded and self._counter.last_ran_in_workers():
            raise UsageError(
                "this pipe runs in workers, whose progress it cannot see. Use "
                "the state_dict() of pipe.loader() or of a StatefulDataLoader, or "
                "pipe.checkpoint(epoch, step)."
            )
        iteration = iteration or IterationState(self._counter.upcoming())
        state = {**self._identity, "start": list(iteration.start), "state": iteration.state}
        if iteration.state is None and not self._traits.indexed:
            state["bookmarks"] = self._bookmarks.saved()
        return checkpoint.seal(state)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Make the next iteration resume from a state.

        Args:
            state: What `state_dict` returned.

        >>> import shardpipes as sp
        >>> first, second = sp.from_iterable(range(3)), sp.from_iterable(range(3))
        >>> _ = next(iter(first))
        >>> second.load_state_dict(first.state_dict())
        >>> list(second)
        [1, 2]
        """
        self._known = None
        state = checkpoint.unseal(state, "state_dict")
        state = checkpoint.compare(state, "state_dict", self._chain, self._context())
        if state["layout"] != self._identity["layout"]:
            raise UsageError(
                "the state is from other ranks, workers, batch sizes or limits. To change them, "
                "save with pipe.checkpoint() and load with pipe.restore()."
            )
        self._loaded = IterationState(
            Start(*state["start"]), state["state"], get_worker_info() is None
        )
        self._bookmarks.restore(state.get("bookmarks", {}))
        self._counter.skip_past(self._loaded.start)

    @property
    def _identity(self) -> dict[str, Any]:
        """The values that a loaded state must match. Cached, since a loader asks at every step."""
        if self._known is None:
            chain, ctx = self._chain, self._context()
            self._known = {
                **fingerprint(chain, ctx),
                "details": details(chain),
                "schedule": schedule_of(chain),
                "layout": [*layout(chain, ctx), ctx.workers],
            }
        return self._known

    def _following(self, parents: Sequence[Runner], keeps_steps: bool) -> Self:
        """Give this new pipe the start position that was set on the pipes it is built from.

        Args:
            keeps_steps: Whether each item comes from the item of its one parent at the same step.
        """
        starts = [parent._counter.placed() for parent in parents]
        start = next(filter(None, starts), None)
        lost = any(parent._loaded for parent in parents)
        if start and keeps_steps:
            self._counter.resume(*start)
        elif start:
            self._counter.resume(start.epoch, 0)
            lost |= any(other[:2] != (start.epoch, 0) for other in filter(None, starts))
        if lost:
            raise UsageError(
                f"{self._calls[-1]} makes a new pipe, which cannot take over the position that "
                "was set before it. Call restore(), resume() or set_epoch() on the finished chain."
            )
        return self

    def _coming(self) -> Context:
        """Make the context of the next epoch, without counting an iteration."""
        epoch, bookmarks = self._counter.upcoming().epoch, Bookmarks()
        bookmarks.restore(self._bookmarks.saved())
        return self._chain.seeded(Context(epoch=epoch, bookmarks=bookmarks))

    def _context(self) -> Context:
        info = get_worker_info()
        worker, workers = (info.id, info.num_workers) if info else (0, 1)
        ctx = Context(
            worker=worker,
            workers=workers,
            split_by_loader=self._orders.split,
            count_bad=self._counter.count_bad,
            first_value=self._counter.first_value,
            bookmarks=self._bookmarks,
        )
        return self._chain.seeded(ctx)

    def _check_split(self, start: Start) -> None:
        is_old = (
            checkpoint.chain_of_epoch(self._chain, start.epoch, start.restored) is not self._chain
        )
        if not (self._caller.splits_by_rank or self._split_checked or is_old):
            agreement.check_split(self._chain, self._context())

    def __getstate__(self) -> dict[str, Any]:
        state = {**vars(self), "_iteration": None, "_pool": None, "_early": EarlyStart()}
        del state["_bookmarks"]
        if multiprocessing.context.get_spawning_popen() is None:
            return state
        callers.observe(self)
        self._check_split(self._counter.upcoming())  # a spawned worker cannot see torch's modes
        return {
            **state,
            "_caller": self._caller,
            "_split_checked": True,
            "_ranks": ranks.Placement(),
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _bookmarks=Bookmarks(state["_counter"].marks))

    def __copy__(self) -> Self:
        twin = type(self)(self._chain, self._calls)
        twin._counter = copy.copy(self._counter)
        twin._bookmarks = Bookmarks(twin._counter.marks)
        return twin

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self.__copy__()  # the chain is immutable


def _epoch(epoch: int) -> int:
    if (epoch := check_int("epoch", epoch, 0)) > checkpoint.MAX_EPOCH:
        raise UsageError(f"epoch must be at most {checkpoint.MAX_EPOCH}, not {epoch}")
    return epoch
