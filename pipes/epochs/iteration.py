"""One iteration of a chain in one process."""

from __future__ import annotations

import logging
from collections.abc import Callable, Generator, Iterator
from contextlib import closing
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any

from .._util.background import BackgroundJobs
from ..checkpoints.state import Course, chain_of_epoch, detour_of
from ..core.plan import Context, Element
from ..core.walk import walk
from ..errors import UsageError
from ..memory import pool
from ..stages.lengths import has_equal_steps
from ..stages.node import Node
from ..storage.local import begin_iteration
from .counter import Start

NEEDS_WORKER_SPLIT = (
    "each of the {} workers would yield every sample. Add split_by_worker() to the chain, after "
    "split_by_rank()."
)


@dataclass
class IterationState:
    """The progress of an iteration. It outlives the iteration, and holds no batch memory."""

    start: Start
    state: Any = None
    """The state of the latest element, or None before the first."""
    from_parent: bool = False
    """Whether it was loaded in the main process, and so is not the position of a worker."""


Source = Callable[[Node, Context, IterationState], Generator[Element, None, None]]


def elements(chain: Node, ctx: Context, start: IterationState) -> Generator[Element, None, None]:
    """Yield the elements from `start` on.

    Errors are raised by the first `next()`: a persistent worker cannot report one from `iter()`.
    """
    jobs = BackgroundJobs()
    try:
        yield from _elements(chain, replace(ctx, read_ahead=jobs.add), start)
    finally:
        jobs.close()


def iterate(
    chain: Node,
    ctx: Context,
    iteration: IterationState,
    source: Source = elements,
) -> Generator[Any, None, None]:
    """Yield the items from the position in `iteration` on, and keep that position up to date."""
    begin_iteration()
    memory = pool.of_process()
    with closing(source(chain, ctx, iteration)) as found:
        for element in found:
            iteration.state = element.state
            yield element.item
    memory.trim()


def _elements(chain: Node, ctx: Context, iteration: IterationState) -> Iterator[Element]:
    epoch, step, restored = iteration.start
    ctx = replace(ctx, epoch=epoch)
    if ctx.workers > 1 and not (chain.traits.by_worker or ctx.split_by_loader):
        raise UsageError(NEEDS_WORKER_SPLIT.format(ctx.workers))
    for stage in chain.nodes():
        stage.check(ctx)
    ctx = replace(ctx, uneven=not has_equal_steps(chain, ctx))
    if not chain.traits.indexed:
        detour_of(chain, ctx, restored)  # raises if the ranks have changed
        chain = chain_of_epoch(chain, epoch, restored)
        if step and ctx.workers > 1:
            raise UsageError(
                "resume() cannot tell how far each worker had come in a chain that is not "
                "indexed. Use torchdata's StatefulDataLoader and its state_dict(), or one worker."
            )
        skipped = step if iteration.state is None else 0
        return islice(chain.stream(ctx, epoch, iteration.state), skipped, None)
    plan = Course(chain, ctx, epoch, step, restored).plan()
    if step > plan.length + 1:  # with "keep", ranks differ by one
        raise UsageError(
            f"cannot resume at step {step} of an epoch of {plan.length}; count steps from the "
            "start of the epoch, not of the run"
        )
    if not plan.length and not ctx.worker:
        logging.getLogger("shardpipes").warning(
            "this rank's epoch is empty: is there less data than one batch with drop_last=True?"
        )
    first = step + ctx.worker if iteration.state is None else iteration.state
    return walk(plan, ctx, epoch, range(first, plan.length, ctx.workers))
