"""A pipe as the writer's input: which epoch and whose share of it is written."""

from __future__ import annotations

import json
import warnings
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

import numpy as np

from .._util import ranks
from ..checkpoints.fingerprint import fingerprint
from ..core.field import UNKNOWN
from ..core.lazy import Lazy
from ..core.plan import Context
from ..epochs.runner import Runner
from ..errors import UsageError
from ..formats.paged.classes import LABEL
from ..stages.node import Node
from .inputs import LazySource, StreamSource
from .parallel import with_parallel_maps


class PipeSource(LazySource):
    """The items of one epoch of an indexed chain."""

    def __init__(self, chain: Node, epoch: int) -> None:
        self._chain, self._epoch, self._ctx = chain, epoch, chain.seeded(Context(epoch=epoch))
        self._plan, self.kinds = chain.plan(self._ctx), chain.traits.kinds
        self.classes = chain.traits.fields.get(LABEL, UNKNOWN).classes
        super().__init__(self._plan.length)

    def take(self, start: int, stop: int) -> Lazy:
        return self._plan.select(self._epoch * self.count + np.arange(start, stop)).items

    def fingerprint(self) -> str:
        return json.dumps(fingerprint(self._chain, self._ctx))

    def __reduce__(self) -> tuple[Any, ...]:
        return PipeSource, (self._chain, self._epoch)


def pipe_source(
    pipe: Runner, part: tuple[int, int] | None, workers: int, pools: ExitStack
) -> PipeSource | StreamSource:
    """The epoch that `set_epoch` chose, or else epoch 0. It counts as no iteration of `pipe`."""
    placed = pipe._counter.placed()
    traits, epoch = pipe._chain.traits, placed.epoch if placed else 0
    if traits.endless:
        raise UsageError(f"{pipe!r} never ends. Give repeat() a count, or end it with take(n).")
    chain = _with_fixed_ranks(pipe._chain, part, traits.indexed)
    if traits.indexed:
        return PipeSource(chain, epoch)
    stream = type(pipe)(
        with_parallel_maps(chain, workers, pools) if workers else chain, pipe._calls
    )
    stream.set_epoch(epoch)
    return StreamSource(stream, traits)


def _with_fixed_ranks(chain: Node, part: tuple[int, int] | None, indexed: bool) -> Node:
    """The chain with an explicit rank in each split, so that every process reads the same."""
    if not chain.traits.by_rank:
        return chain
    if (split := chain.rank_split) is None or split is not chain:
        return chain.with_inputs([_with_fixed_ranks(each, part, indexed) for each in chain.inputs])
    if split.rank is not None:
        # A part that is also this rank divides the whole input, as the split would.
        return (
            replace(split, rank=0, world_size=1)
            if (split.rank, split.world_size) == part
            else split
        )
    rank, world = 0, 1
    if part is None and ranks.several():
        rank, world = (0, 1) if indexed else split.place(Context())
        written = "the samples of all ranks" if indexed else "only this rank's share of a stream"
        warnings.warn(
            f"write_paged writes {written}. To say which share you mean, pass rank= and "
            'world_size= to split_by_rank(). To write one dataset on all ranks, pass part="rank".',
            stacklevel=2,
        )
    return replace(split, rank=rank, world_size=world, group=None)
