"""A dry run of every rank's epoch, on positions alone."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any

import numpy as np

from .._util.arrays import Ints
from ..core.lazy import Numbers
from ..core.plan import Context, Plan, Rows
from ..epochs.iteration import NEEDS_WORKER_SPLIT
from ..errors import UsageError
from ..stages.batch import Batches
from ..stages.combine import Combined, Zip
from ..stages.node import Node, Stage, node

_CHUNK = 1 << 17
_MIXING_BATCHES = 256


@dataclass(frozen=True)
class Check:
    """What `Pipe.check` found. Print it. Figures that a stream cannot know are None."""

    steps: list[int | None]
    """For each rank."""
    samples: int | None
    """In the sources."""
    repeated: int | None
    dropped: int | None
    """Of one epoch, over all ranks. A limited epoch leaves its dropped samples to later ones."""
    mixing: float | None
    """The distinct stretches of the data in a batch, as a share of a true permutation's."""
    problems: list[str]

    def __repr__(self) -> str:
        steps = sorted({count for count in self.steps if count is not None})
        lines = [f"steps a rank: {' to '.join(map(str, steps[:1] + steps[1:][-1:])) or 'unknown'}"]
        if self.samples is not None:
            lines.append(
                f"samples: {self.samples:,}, of which an epoch repeats {self.repeated:,} "
                f"and leaves out {self.dropped:,}"
            )
        if self.mixing is not None:
            lines.append(f"mixing: {self.mixing:.0%} of a true permutation's")
        return "\n".join([*lines, *(self.problems or ["no problems found"])])


def check(chain: Node, ctx: Context, pass_index: int, world: int, workers: int) -> Check:
    contexts = [replace(ctx, rank=(r, world), workers=max(1, workers)) for r in range(world)]
    problems = list(_layout_problems(chain, contexts[0], world))
    steps = [chain.output_length(rank) for rank in contexts]
    if world > 1 and not chain.traits.endless and (None in steps or len(set(steps)) > 1):
        problems.append("ranks may differ in steps, which hangs training: add limit_epoch(n)")
    if 0 in steps:
        problems.append("a rank has no steps: use fewer ranks or smaller batches")
    if not chain.traits.indexed or chain.traits.endless:
        return Check(steps, None, None, None, None, problems)

    sizes: list[int] = []
    numbered = _numbered(chain, ctx, sizes)
    seen = np.zeros(sum(sizes), bool)
    delivered = 0
    spreads: list[float] = []
    for rank in contexts:
        for ids, bounds in _epoch(numbered, rank, pass_index):
            seen[ids] = True
            delivered += len(ids)
            for start, stop in pairwise(bounds[: max(0, _MIXING_BATCHES + 1 - len(spreads))]):
                spreads.append(_spread(ids[start:stop], len(seen)))
    mixing = float(np.mean(spreads)) if spreads else None
    if mixing is not None and mixing < 0.8 and chain.traits.shuffled:
        problems.append(
            "batches are poorly mixed, which matters if the data is sorted: use shuffle_shards(), "
            "with a smaller block=, and a larger shuffle()"
        )
    distinct = int(seen.sum())
    return Check(steps, len(seen), delivered - distinct, len(seen) - distinct, mixing, problems)


def _layout_problems(chain: Node, ctx: Context, world: int) -> Iterator[str]:
    if world > 1 and not chain.traits.by_rank:
        yield "every rank would yield the same samples: add split_by_rank()"
    if ctx.workers > 1 and not chain.traits.by_worker:
        yield NEEDS_WORKER_SPLIT.format(ctx.workers)
    for stage in chain.nodes():
        try:
            stage.check(ctx)
        except UsageError as error:
            yield str(error)


def _spread(ids: Ints, total: int) -> float:
    """Cut the data into four stretches for each sample of the batch, like sorted classes."""
    stretches = min(total, 4 * len(ids))
    others = np.arange(min(len(ids), total))
    missed = np.prod(np.maximum(0, 1 - total / stretches / (total - others)))
    return len(np.unique(ids * stretches // total)) / (stretches * (1 - float(missed)))


def _epoch(chain: Node, ctx: Context, pass_index: int) -> Iterator[tuple[Ints, list[int]]]:
    """The numbers of the samples of an epoch, a chunk at a time, and the bounds of its batches."""
    plan = chain.plan(ctx)
    step = max(1, _CHUNK // plan.hints.ranges)
    for start in range(0, plan.length, step):
        positions = pass_index * plan.length + np.arange(start, min(start + step, plan.length))
        items = plan.select(positions).items
        if isinstance(items, Batches) and isinstance(items.samples.items, Numbers):
            yield items.samples.items.values, items.bounds
        elif isinstance(items, Numbers):
            yield items.values, []
        else:
            parts = [_flat(item) for item in items]
            bounds = np.cumsum([0, *map(len, parts)]).tolist() if chain.traits.batched else []
            yield np.concatenate(parts), bounds


def _flat(item: Any) -> Ints:
    if isinstance(item, list | tuple):
        return np.concatenate([_flat(part) for part in item])
    return np.asarray(item).ravel()


def _numbered(stage: Node, ctx: Context, sizes: list[int]) -> Node:
    """The same order, of sample numbers in place of samples, and without user code."""
    if isinstance(stage, Zip):
        finite = min(stage.sources, key=lambda source: source.traits.endless)
        return _ZipInput(_numbered(finite, ctx, sizes), stage, stage.sources.index(finite))
    if isinstance(stage, Combined):
        return replace(stage, sources=tuple(_numbered(s, ctx, sizes) for s in stage.sources))
    if not isinstance(stage, Stage):
        sizes.append(stage.plan(ctx).length)
        return _Numbers(stage, sum(sizes[:-1]))
    upstream = _numbered(stage.upstream, ctx, sizes)
    if stage.one_to_one and stage.name not in ("with_seed", "split_by_worker"):
        return upstream
    changes = {name: None for name in ("collate", "mask") if hasattr(stage, name)}
    return replace(stage, upstream=upstream, **changes)


@node
class _ZipInput(Stage):
    """One input of a zip, in the order that the zip gives it."""

    name = "zip_input"
    zipped: Zip
    number: int

    def plan(self, ctx: Context) -> Plan:
        return self.upstream.plan(self.zipped.context_of(ctx, self.number))


@node
class _Numbers(Stage):
    name = "numbers"
    first: int

    def plan(self, ctx: Context) -> Plan:
        plan = self.upstream.plan(ctx)

        def select(positions: Ints) -> Rows:
            ids = positions % plan.length
            return Rows.of(Numbers(self.first + ids), positions, str, ids)

        return replace(plan, select=select, hints=replace(plan.hints, ranges=1))
