"""Turns what users give a writer into a chain, and chooses which epoch and share of it to write."""

from __future__ import annotations

import json
import os
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

from torch.utils.data import IterableDataset

from .._util import ranks
from .._util.hf_datasets import with_own_bytes
from .._util.validate import is_a
from ..checkpoints.fingerprint import details, fingerprint
from ..core.plan import Context
from ..epochs.runner import Runner
from ..errors import UsageError
from ..formats.arrow.in_memory import rows_of_table
from ..stages.item_fields import classes_of
from ..stages.node import Node, rewrite
from ..stages.sources import Items, Read
from ..stages.split import SplitByRank, rank_split
from .computed import ComputedSource, group_size
from .inputs import ArraySource, ChainSource, IndexedSource, ListSource, StreamSource
from .parallel import with_parallel_maps

Part = tuple[int, int]


def source_of(
    samples: Any,
    pools: ExitStack,
    *,
    part: Part | None = None,
    workers: int = 0,
    decoded: Collection[str] = (),
) -> IndexedSource | StreamSource:
    """Open a writer's input. The fields named in `decoded` go to functions of the user's."""
    if isinstance(samples, IndexedSource):
        return samples
    if isinstance(samples, Runner):
        return _epoch_of(samples, part, workers, pools)
    if isinstance(samples, str | bytes | os.PathLike):
        raise UsageError(
            f"a writer takes samples, not the path {samples!r:.200}. Give it a pipe such as "
            "image_folder(path) or list_shards(path).read_tar()."
        )
    if is_a(samples, "datasets", "DatasetDict"):
        raise UsageError(f"a DatasetDict holds the splits {list(samples)}. Write one at a time.")
    if isinstance(samples, Mapping):
        return ArraySource(samples)
    if type(samples) in (list, tuple):
        return ListSource(samples)
    if (rows := rows_of_table(samples)) is not None:
        return ChainSource(Read(rows), identity=str(rows.identity))
    samples = with_own_bytes(samples, decoded=decoded)
    by_number = hasattr(samples, "__len__") and hasattr(samples, "__getitem__")
    if by_number and not isinstance(samples, IterableDataset):
        return ChainSource(Items(samples), sparse=False)
    if isinstance(samples, Iterable):
        return StreamSource(samples, classes=classes_of(samples))
    raise UsageError(
        "a writer takes a pipe, a map-style dataset, an iterable of dicts or a dict of arrays, "
        f"not {type(samples).__name__}"
    )


def has_open_split(samples: Any) -> bool:
    """True for a pipe on several ranks whose `split_by_rank()` does not name a rank."""
    split = rank_split(samples._chain) if isinstance(samples, Runner) else None
    return split is not None and split.rank is None and ranks.several()


def _epoch_of(
    pipe: Runner, part: Part | None, workers: int, pools: ExitStack
) -> ChainSource | StreamSource:
    """Open the epoch that `set_epoch` chose, or else epoch 0, without counting an iteration."""
    placed = pipe._counter.placed()
    epoch = placed.epoch if placed else 0
    if pipe._chain.traits.endless:
        raise UsageError(f"{pipe!r} never ends. Give repeat() a count, or end it with take(n).")
    if ranks.several() and any("rank" in stage.traits.own_splits for stage in pipe._chain.nodes()):
        raise UsageError(
            f"the source of {pipe!r} splits itself by rank, so the dataset would lack the samples "
            "of the other ranks. Give the writer all samples; or, to write this share alone, the "
            "iterable itself and not a pipe."
        )
    pinned = rewrite(pipe._chain, lambda stage: _with_rank(stage, part))
    chain = rewrite(pinned, _without_padding)
    ctx = chain.seeded(Context(epoch=epoch))
    for stage in chain.nodes():
        stage.check(ctx)
    if chain.traits.indexed:
        identity = json.dumps(fingerprint(pinned, ctx))
        if group_size(chain):
            return ComputedSource(chain, epoch, identity + json.dumps(details(pinned)))
        return ChainSource(chain, epoch, identity=identity)
    items = _items(with_parallel_maps(chain, workers, pools) if workers else chain, ctx)
    return StreamSource(items, chain.traits)


def _items(chain: Node, ctx: Context) -> Iterator[Any]:
    return (element.item for element in chain.stream(ctx, ctx.epoch))


def _with_rank(stage: Node, part: Part | None) -> Node:
    """Make a split give all samples, unless it names a share other than the writer's `part`."""
    if not isinstance(stage, SplitByRank):
        return stage
    if stage.rank is not None and (stage.rank, stage.world_size) != part:
        return stage
    return replace(stage, rank=0, world_size=1, group=None)


def _without_padding(stage: Node) -> Node:
    """Turn off a split's padding and dropping, which a written dataset must not have."""
    return replace(stage, remainder="keep", lanes=None) if isinstance(stage, SplitByRank) else stage
