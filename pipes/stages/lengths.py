"""Computes how many items a chain yields, where that is known without running it."""

from __future__ import annotations

from collections.abc import Sized

from ..core.plan import Context
from .batch import Batch
from .limit import LimitEpoch, Repeat, RepeatEach, Take
from .mix import Mix
from .node import Node, Stage
from .shuffle import Shuffle
from .sources import Iterated
from .split import SplitByRank


def output_length(chain: Node, ctx: Context) -> int | None:
    """Count the items that all workers of this rank yield together. None if unknown."""
    if chain.traits.endless:
        return None
    if chain.traits.indexed:
        return chain.plan(ctx).length
    match chain:
        case LimitEpoch():
            return chain.n
        case Take() if chain.upstream.traits.endless:
            return chain.n
        case Mix():
            return chain.length
        case Batch() if chain.traits.by_worker:  # depends on the number of workers
            return None
        case Stage() if (count := output_length(chain.upstream, ctx)) is not None:
            return _length_from(chain, count, ctx)
    return None


def _length_from(stage: Stage, count: int, ctx: Context) -> int | None:
    """Return a stream stage's output length for `count` input items, or None if unknown."""
    match stage:
        case Take():
            return min(count, stage.n)
        case Repeat() | RepeatEach():
            return stage.times and count * stage.times
        case Batch():
            return stage.length_of(count)
        case SplitByRank():
            return stage.length_of(count, *stage.turn(ctx))
    return count if stage.facts.one_to_one or isinstance(stage, Shuffle) else None


def has_equal_steps(chain: Node, ctx: Context) -> bool:
    """Tell whether all ranks yield equally many items, apart from `remainder="keep"`."""
    traits = chain.traits
    if traits.indexed or traits.endless or not traits.by_rank:
        return True
    match chain:
        case _ if output_length(chain, ctx) is not None:
            return True
        case SplitByRank() if "rank" not in chain.upstream.traits.own_splits:
            return True
        case Iterated():  # it splits itself; assume that a sized one pads like a sampler
            return isinstance(chain.items, Sized)
        case Stage() if _length_from(chain, 1, ctx) is None:
            return False
    return all(has_equal_steps(source, ctx) for source in chain.inputs)
