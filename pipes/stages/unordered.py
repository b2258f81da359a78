"""Strips a chain of the stages that only order, split, repeat or batch its samples."""

from .batch import Batch, BatchByLength
from .limit import LimitEpoch, Repeat, RepeatEach, Take
from .node import Node, rewrite
from .reindex import Rebatch
from .shuffle import Shuffle, ShuffleShards
from .split import SplitByRank

_ORDERING = Shuffle | ShuffleShards | SplitByRank | Repeat | RepeatEach | LimitEpoch
_BATCHING = Batch | BatchByLength | Rebatch


def without_order(chain: Node) -> Node:
    """Remove ordering and batching stages, unless a `take` follows one and so depends on it."""
    takes = (stage for stage in chain.nodes() if isinstance(stage, Take))
    if any(isinstance(each, _ORDERING | _BATCHING) for take in takes for each in take.nodes()):
        return chain

    def change(stage: Node) -> Node:
        return stage.inputs[0] if isinstance(stage, _ORDERING | _BATCHING) else stage

    return rewrite(chain, change)
