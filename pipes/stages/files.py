"""Where a list of files meets its reader."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import field, replace
from typing import Any

from ..core.dataset import Streamed
from ..core.plan import Context, Plan, Step
from ..errors import UsageError
from .functions import WithSeed, expand
from .limit import Repeat
from .node import Node, Stage, Traits, linearize, node, rebase
from .shuffle import ShuffleShards
from .sources import ShardList
from .split import SplitByRank, SplitByWorker, world_size

_ON_SAMPLES_TOO = (ShuffleShards, SplitByRank, SplitByWorker, WithSeed, Repeat)


def shard_stages(chain: Node, reader: str) -> tuple[ShardList, list[Stage]]:
    """A chain's files, and the stages that an indexed reader applies to their samples instead."""
    source, stages = linearize(chain)
    if not isinstance(source, ShardList):
        raise UsageError(f"{reader}() reads shards: start with list_shards(...), and read once")
    for stage in stages:
        if not isinstance(stage, _ON_SAMPLES_TOO):
            raise UsageError(
                f"{stage.name}() cannot stand between list_shards() and {reader}(). Move it after "
                "the reader. To shuffle files use shuffle_shards(); to choose some, put filter() "
                "or take() right after list_shards()."
            )
    return source, stages


def whole_files(chain: Node) -> Node:
    """Prepare a chain of files for a stage that streams each of them."""
    source, stages = linearize(chain)
    if not isinstance(source, ShardList) or chain.find(WholeFiles):
        return chain
    # Padding with a file would repeat all its samples, and still not keep ranks in step.
    for index, stage in enumerate(stages):
        if isinstance(stage, SplitByRank) and stage.mask is not None:
            raise UsageError(
                "mask= cannot mark the samples of streamed files that are split whole. Index "
                "them, or put split_by_rank() after the reader."
            )
        if isinstance(stage, SplitByRank) and stage.remainder == "pad":
            stages[index] = replace(stage, remainder="keep")
    return rebase(WholeFiles(source, chain.traits.by_worker, chain.find(SplitByRank)), stages)


@node
class ReadStreamed(Stage):
    """The samples of files that can only be read from front to back."""

    name = "read"
    files: Streamed = field(repr=False, compare=False)

    def _traits(self) -> Traits:
        return replace(self.upstream.traits, indexed=False)

    def _stream(self, ctx: Context, pass_index: int, state: Any) -> Iterator[Step]:
        return expand(self.upstream, self.files.read, ctx, pass_index, state)


@node
class WholeFiles(Stage):
    """Refuses to leave a rank or a worker without a file."""

    name = "whole_files"
    one_to_one = True
    by_worker: bool = field(compare=False)
    split: SplitByRank | None = field(compare=False)

    def plan(self, ctx: Context) -> Plan:
        plan = self.upstream.plan(ctx)
        ranks = world_size(self.split, ctx) if self.split else 1
        workers = ctx.workers if self.by_worker else 1
        if plan.length < ranks * workers:
            raise UsageError(
                f"{plan.length} streamed file(s) cannot be split whole among {ranks} rank(s) of "
                f"{workers} worker(s). Put split_by_rank() and split_by_worker() after the "
                "reader, index the files, or use fewer workers."
            )
        return plan
