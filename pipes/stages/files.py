"""Connects a list of files, and the stages typed after it, to a reader."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import field, replace
from typing import Any

from .._util.randomness import derive
from ..core.bad import raise_if_bad
from ..core.dataset import Streamed
from ..core.plan import Context, Element
from ..errors import UsageError
from ..storage import Shard
from ..storage.shard import is_command, open_file
from .damaged import up_to_damage
from .functions import expand
from .node import Node, PassThrough, Stage, linearize, node, rebase
from .sources import ShardList
from .split import SplitByRank, rank_split
from .traits import Traits

_HEAD_BYTES = 2048


def shard_stages(chain: Node, reader: str) -> tuple[ShardList, list[Stage]]:
    """Split a chain into its files and its stages, which an indexed reader applies to samples."""
    source, stages = linearize(chain)
    if not isinstance(source, ShardList):
        raise UsageError(f"{reader}() reads shards: start with list_shards(...), and read once")
    for stage in stages:
        if not stage.facts.before_reader:
            raise UsageError(
                f"{stage.name}() cannot stand between list_shards() and {reader}(). Move it after "
                "the reader. To shuffle files use shuffle_shards(); to choose some, put filter() "
                "or take() right after list_shards()."
            )
    return source, [replace(stage, from_shards=True) for stage in stages]


def whole_files(chain: Node) -> Node:
    """Prepare a chain of files for a stage that streams each of them."""
    source, stages = linearize(chain)
    if not isinstance(source, ShardList) or chain.traits.whole_files:
        return chain
    source = WholeFiles(source, chain.traits.by_worker, rank_split(chain))
    return rebase(source, [_of_files(s) if isinstance(s, SplitByRank) else s for s in stages])


def _of_files(split: SplitByRank) -> SplitByRank:
    if split.mask is not None:
        raise UsageError(
            "mask= cannot mark the samples of streamed files that are split whole. Index "
            "them, or put split_by_rank() after the reader."
        )
    # Padding with a file would repeat all its samples, and still not give ranks equal steps.
    return replace(split, remainder="keep") if split.remainder == "pad" else split


@node
class ReadStreamed(Stage):
    """Streams the samples of files that can only be read sequentially."""

    name = "read"
    files: Streamed = field(repr=False, compare=False)
    skips: bool = field(default=False, repr=False, compare=False)
    """Whether damage skips the rest of a file instead of raising."""

    def _traits(self) -> Traits:
        return replace(self.upstream.traits, fields=self.files.specs)

    def _stream(self, ctx: Context, pass_index: int, state: Any) -> Iterator[Element]:
        def read(shard: Shard) -> Iterator[Any]:
            samples = (
                up_to_damage(self.files.read, shard, ctx) if self.skips else self.files.read(shard)
            )
            return samples if ctx.keep_bad else map(raise_if_bad, samples)

        return expand(self, read, ctx, pass_index, state)


@node
class WholeFiles(PassThrough):
    """Marks files that are streamed whole. Raises if a rank or a worker would get none."""

    name = "whole_files"
    upstream: ShardList = field(repr=False, compare=False)
    by_worker: bool = field(compare=False)
    split: SplitByRank | None = field(compare=False)

    def _traits(self) -> Traits:
        return replace(self.upstream.traits, whole_files=True)

    def _details(self) -> dict[str, int]:
        # Hash some content too: tars are padded to 10 KiB, so different ones often have the same
        # size.
        shards = self.upstream.items
        ends = [shard for shard in (shards[0], shards[-1]) if not is_command(shard)]
        heads = [open_file(shard).read(0, min(shard.size, _HEAD_BYTES)).tobytes() for shard in ends]
        return {"data": derive(*(head.hex() for head in heads))}

    def check(self, ctx: Context) -> None:
        files = self.upstream.plan(ctx).length
        ranks = self.split.place(ctx)[1] if self.split else 1
        workers = ctx.workers if self.by_worker else 1
        if files < ranks * workers:
            raise UsageError(
                f"{files} streamed file(s) cannot be split whole among {ranks} rank(s) of "
                f"{workers} worker(s). Put split_by_rank() and split_by_worker() after the "
                "reader, index the files, or use fewer workers."
            )
