"""The length that a chain can promise."""

from ..core.plan import Context
from ..stages.batch import Batch
from ..stages.limit import LimitEpoch, Repeat, Take
from ..stages.node import Node, Stage
from ..stages.shuffle import Shuffle
from ..stages.split import SplitByRank


def promised_length(chain: Node, ctx: Context) -> int | None:
    """How many items all workers of this rank yield together, if that is known."""
    if chain.traits.endless:
        return None
    if chain.traits.indexed:
        return chain.plan(ctx).length
    if isinstance(chain, LimitEpoch) or (isinstance(chain, Take) and chain.upstream.traits.endless):
        return chain.n
    if not isinstance(chain, Stage) or (count := promised_length(chain.upstream, ctx)) is None:
        return None
    if chain.one_to_one or isinstance(chain, Shuffle):
        return count
    if isinstance(chain, Repeat) and chain.times:
        return count * chain.times
    if isinstance(chain, SplitByRank):
        return chain.length_of(count, *chain.place(ctx))
    if isinstance(chain, Take):
        return min(count, chain.n)
    # Each worker batches its own share, and the parent is not told how many workers there are.
    if isinstance(chain, Batch) and not chain.traits.by_worker:
        return chain.length_of(count)
    return None
