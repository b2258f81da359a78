"""Checks, without blocking, that ranks will not repeat samples, lose samples or hang."""

from __future__ import annotations

import contextlib
import json
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist

from .._util import ranks
from .._util.randomness import derive
from ..checkpoints.fingerprint import data_of
from ..core.plan import Context
from ..errors import UsageError
from ..stages.lengths import has_equal_steps
from ..stages.node import Node
from ..stages.sources import ShardList
from ..stages.split import rank_split

_MOST_ORDERS = 256  # most orders that ranks compare in one job


def check_split(chain: Node, ctx: Context) -> None:
    """Raise if every rank would load all data, or if ranks could differ in steps and hang."""
    traits = chain.traits
    if traits.indexed and isinstance(next(chain.nodes()), ShardList):  # files, not samples
        return
    if not traits.by_rank:
        # Allow rank 0 alone to read all data, as it may when it validates.
        if ranks.several() and (traits.shuffled or ctx.placement.ranks[0]):
            raise UsageError(
                "every rank would yield the same samples. Add split_by_rank() to the chain. If "
                "this rank should load all of them, add split_by_rank(rank=0, world_size=1)."
            )
        return
    split = rank_split(chain)
    among_several = ranks.several() and (split is None or split.place(ctx)[1] > 1)
    may_differ = split is not None and split.remainder == "keep" and not split.by_default
    if (
        among_several
        and torch.is_grad_enabled()
        and not (may_differ or has_equal_steps(chain, ctx))
    ):
        raise UsageError(
            "the ranks of this stream may have different numbers of steps, which hangs training. "
            "End the chain with limit_epoch(n). If no rank waits for another, as in inference, "
            'iterate under torch.no_grad(), or pass split_by_rank(remainder="keep").'
        )


def compared(
    items: Iterator[Any], chain: Node, ctx: Context, epoch: int, ahead: int
) -> Iterator[Any]:
    """Yield the same items, and raise if the next rank splits the data in another order.

    Each rank logs in the job's store how far it has come in each order. Two ranks disagree if each
    has gone far in an order in which the other has not; one may just be ahead, or have looked at a
    batch.

    Args:
        ahead: How many items a worker may make that the training loop never takes.
    """
    split = rank_split(chain)
    if ctx.worker or not (split and chain.traits.shuffled and ranks.store_address()):
        return items
    rank, world = split.place(ctx)
    if world == 1 or (rank, world) != ctx.placement.ranks or not has_equal_steps(chain, ctx):
        return items
    shared = list(split.upstream.nodes())
    seed = ctx.seed if split.upstream.traits.shuffled else 0
    order = f"{epoch} {derive(seed, *(s.call() for s in shared if s.name != 'with_seed')):x}"
    name = f"{derive(data_of(chain), *(stage.name for stage in chain.nodes())):x}"

    def report(count: int) -> None:
        with contextlib.suppress(dist.DistError):  # the rank that holds the store has ended
            ours, theirs = _exchange(name, rank, world, order, count * ctx.workers)
            _compare(ours, theirs, (2 + 2 * ahead) * ctx.workers, rank, (rank + 1) % world)

    def reporting() -> Iterator[Any]:
        count = 0
        for count, item in enumerate(items, 1):
            if not count & (count - 1):
                report(count)
            yield item
            del item  # so that the next item can reuse its memory
        report(count)

    return reporting()


def _exchange(
    name: str, rank: int, world: int, order: str, count: int
) -> tuple[dict[str, int], dict[str, int]]:
    """Record `count` for `order` in this rank's log. Return that log and the next rank's."""
    if (store := ranks.store()) is None:
        return {}, {}
    keys = [ranks.store_key(f"{name}/{number}") for number in (rank, (rank + 1) % world)]
    ours, theirs = (json.loads(store.compare_set(key, "", "{}")) for key in keys)
    if max(len(ours), len(theirs)) >= _MOST_ORDERS:
        return {}, {}
    ours[order] = max(count, ours.get(order, 0))
    store.set(keys[0], json.dumps(ours))
    return ours, theirs


def _compare(ours: dict[str, int], theirs: dict[str, int], slack: int, *numbers: int) -> None:
    # Counts are logged at powers of two, so the true one may be twice as large.
    alone = [
        [int(order.split()[0]) for order, n in log.items() if n > 4 * other.get(order, 0) + slack]
        for log, other in [(ours, theirs), (theirs, ours)]
    ]
    if not all(alone):
        return
    if alone[0][0] == alone[1][0]:
        raise UsageError(
            "ranks {} and {} shuffle with different seeds before split_by_rank(), so they repeat "
            "some samples and lose others. Use one seed; ranks draw differently anyway.".format(
                *numbers
            )
        )
    raise UsageError(
        f"rank {numbers[0]} has run epoch {alone[0][0]} in place of rank {numbers[1]}'s epoch "
        f"{alone[1][0]}, so they repeat some samples and lose others. Every iter() starts an "
        "epoch: look at a batch with pipe.peek(), or call pipe.set_epoch(epoch) on all ranks."
    )
