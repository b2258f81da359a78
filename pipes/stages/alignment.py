"""Describes how a chain reorders samples, so that `zip` can check that its inputs are aligned."""

from __future__ import annotations

from typing import NamedTuple

from ..core.plan import Context
from .limit import RepeatEach, Take
from .node import Node
from .pack import Pack
from .reindex import Rebatch, Reindex, SamplerStage
from .selection import Select
from .shuffle import Shuffle, ShuffleShards
from .sources import Iterated
from .split import SplitByRank, SplitByWorker, count_ranks

_BY_RANK, _BY_WORKER = "split_by_rank()", "split_by_worker()"


class Reordering(NamedTuple):
    """How a stage changes the order. Equal values mean that equal inputs get equal orders."""

    call: str
    unit: str
    """What the stage reorders, such as samples or whole files."""
    is_random: bool = False
    seed: int | None = None


def reorderings(chain: Node, ctx: Context, streamed: bool) -> tuple[Reordering, ...]:
    """List the shuffles and splits of `chain`, with the seeds from `with_seed`.

    Args:
        streamed: Whether it is read as a stream, so that each worker has a share of it.
    """
    order, by_worker = [], []
    indexed = [stage for stage in chain.nodes() if stage.traits.indexed]
    for stage in chain.nodes():
        if (how := _reordering(stage, chain, ctx)) is None:
            continue
        if how.is_random and how.seed is None:
            how = how._replace(seed=chain.traits.seed)
        if how.call != _BY_WORKER:
            order.append(how)
        elif streamed:  # in an indexed chain, workers split the output of the last stage
            last = indexed[-1] if stage.traits.indexed else None
            by_worker.append(how._replace(unit=_unit(last, ctx, in_turn=True)) if last else how)
    return (*order, *by_worker)


def _reordering(stage: Node, chain: Node, ctx: Context) -> Reordering | None:
    traits = stage.traits
    match stage:
        case Shuffle() | ShuffleShards():
            unit = _unit(stage.upstream, ctx)
            if not traits.indexed:  # a stream's order depends on the stages that made its keys
                makers = (s.name for s in stage.upstream.nodes() if not s.facts.one_to_one)
                unit += " of " + ", ".join(makers)
            call = stage.call(lambda f: f.compare and f.name != "seed")
            return Reordering(call, unit, True, stage.seed)
        case SplitByRank() if stage.turn(ctx)[1] > 1:
            return Reordering(_BY_RANK, _unit(stage.upstream, ctx))
        case SplitByWorker() if (
            ctx.workers > 1 and "worker" not in stage.upstream.traits.own_splits
        ):
            return Reordering(_BY_WORKER, _unit(stage, ctx, in_turn=True))
        case Iterated() if traits.by_rank or (traits.by_worker and ctx.workers > 1):
            unit = f"the shares that a {type(stage.items).__name__} makes itself"
            return Reordering(_BY_RANK if traits.by_rank else _BY_WORKER, unit)
        case Take() if chain.traits.shuffled > traits.shuffled and count_ranks(stage, ctx) > 1:
            return Reordering("take()", "a rank's first samples")  # take() fixes a rank's range
        case RepeatEach():
            return Reordering(stage.call(), _unit(stage.upstream, ctx, in_turn=True))
        case SamplerStage(text=None):
            return Reordering(stage.call(), _unit(stage.upstream, ctx))
        case Select() if stage.text != "select(...)":  # the user's own positions may align inputs
            return Reordering(f"select({stage.details})", "samples")
        case Reindex():
            return Reordering(
                f"sample({stage.details}, n={stage.plan(ctx).length})", "samples", True, stage.seed
            )
        case Rebatch():
            return Reordering(stage.call(), "samples", True, stage.seed)
        case Pack():
            return Reordering(stage.call(), f"the documents {stage.identity():x}")
    return None


def _unit(chain: Node, ctx: Context, in_turn: bool = False) -> str:
    """Describe what a stage reorders, such as "indexed samples" or "3 whole files"."""
    traits = chain.traits
    if traits.indexed and traits.whole_files:
        return f"{next(chain.nodes()).plan(ctx).length} whole files"
    kind = "batches" if traits.batched else "samples"
    return kind if in_turn else f"{'indexed' if traits.indexed else 'streamed'} {kind}"
