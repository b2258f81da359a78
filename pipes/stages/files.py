"""Where a list of files meets its reader."""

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
from .functions import expand
from .node import Node, PassThrough, Stage, linearize, node, rebase
from .sources import ShardList
from .split import SplitByRank
from .traits import Traits

_HEAD_BYTES = 2048


def shard_stages(chain: Node, reader: str) -> tuple[ShardList, list[Stage]]:
    """A chain's files, and the stages that an indexed reader applies to their samples instead."""
    source, stages = linearize(chain)
    if not source.shard_list:
        raise UsageError(f"{reader}() reads shards: start with list_shards(...), and read once")
    for stage in stages:
        if not stage.before_reader:
            raise UsageError(
                f"{stage.name}() cannot stand between list_shards() and {reader}(). Move it after "
                "the reader. To shuffle files use shuffle_shards(); to choose some, put filter() "
                "or take() right after list_shards()."
            )
    return source.shard_list, [replace(stage, from_shards=True) for stage in stages]


def whole_files(chain: Node) -> Node:
    """Prepare a chain of files for a stage that streams each of them."""
    source, stages = linearize(chain)
    if not source.shard_list or chain.traits.whole_files:
        return chain
    source = WholeFiles(source, chain.traits.by_worker, chain.rank_split)
    return rebase(source, [stage.on_whole_files() for stage in stages])


@node
class ReadStreamed(Stage):
    """The samples of files that can only be read from front to back."""

    name = "read"
    files: Streamed = field(repr=False, compare=False)

    def _traits(self) -> Traits:
        return replace(self.upstream.traits, fields=self.files.specs)

    def advice(self, chain: Node) -> list[str]:
        return ["Convert the files once with write_paged(), so that they need no unpacking."]

    def _stream(self, ctx: Context, pass_index: int, state: Any) -> Iterator[Element]:
        def read(shard: Shard) -> Iterator[Any]:
            samples = self.files.read(shard)
            return samples if ctx.keep_bad else (raise_if_bad(sample) for sample in samples)

        return expand(self, read, ctx, pass_index, state)


@node
class WholeFiles(PassThrough):
    """Refuses to leave a rank or a worker without a file."""

    name = "whole_files"
    by_worker: bool = field(compare=False)
    split: SplitByRank | None = field(compare=False)

    def _traits(self) -> Traits:
        return replace(self.upstream.traits, whole_files=True)

    def _details(self) -> dict[str, int]:
        # Tars of one name often have one size too, since they are padded to 10 KiB.
        shards = next(self.nodes()).shard_list.items  # type: ignore[union-attr]
        ends = [shard for shard in (shards[0], shards[-1]) if not is_command(shard)]
        heads = [open_file(shard).read(0, min(shard.size, _HEAD_BYTES)).tobytes() for shard in ends]
        return {"data": derive(*(head.hex() for head in heads))}

    def check(self, ctx: Context) -> None:
        files = self.upstream.plan(ctx).length
        ranks = self.split.count_ranks(ctx) if self.split else 1
        workers = ctx.workers if self.by_worker else 1
        if files < ranks * workers:
            raise UsageError(
                f"{files} streamed file(s) cannot be split whole among {ranks} rank(s) of "
                f"{workers} worker(s). Put split_by_rank() and split_by_worker() after the "
                "reader, index the files, or use fewer workers."
            )
