"""A dry run of every rank's epoch on positions alone, and a trial of the user's code."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice, pairwise
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, IterableDataset

from .._util.arrays import Ints, starts_of
from .._util.randomness import uniform
from ..core.lazy import Numbers
from ..core.plan import Context
from ..epochs.iteration import NEEDS_WORKER_SPLIT
from ..epochs.runner import Runner
from ..errors import PipeError, UsageError
from ..stages.batch import Batches
from ..stages.lengths import has_equal_steps, output_length
from ..stages.node import Node
from .numbered import numbered

_CHUNK = 1 << 17
_MIXING_BATCHES = 256
_TRIAL_ITEMS = 2
_PACKAGE = __name__.partition(".")[0]


@dataclass(frozen=True)
class Check:
    """The result of `Pipe.check`. Print it. Figures that a stream cannot know are None."""

    steps: list[int | None]
    """The number of steps on each rank."""
    samples: int | None
    """The number of samples in the sources."""
    repeated: int | None
    dropped: int | None
    """Samples left out of one epoch, over all ranks. A limited epoch leaves them to later ones."""
    mixing: float | None
    """How many distinct parts of the data a batch has, relative to a true permutation."""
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
    problems += [text for text in _trial(chain, pass_index, workers) if text not in problems]
    try:
        steps = [output_length(chain, rank) for rank in contexts]
    except UsageError as error:
        return Check([None] * world, None, None, None, None, [*problems, str(error)])
    if world > 1 and (len(set(steps)) > 1 or not has_equal_steps(chain, contexts[0])):
        problems.append("ranks may differ in steps, which hangs training: add limit_epoch(n)")
    if 0 in steps:
        problems.append("a rank has no steps: use fewer ranks or smaller batches")
    if not chain.traits.indexed or chain.traits.endless:
        return Check(steps, None, None, None, None, problems)

    sizes: list[int] = []
    numbers = numbered(chain, ctx, sizes)
    seen = np.zeros(sum(sizes), bool)
    times = np.zeros(len(seen) if chain.traits.chosen else 0, np.int64)
    delivered = 0
    batches: list[Ints] = []
    for rank in contexts:
        for ids, places, bounds in _epoch(numbers, rank, pass_index):
            seen[ids] = True
            delivered += len(ids)
            if len(times):
                np.add.at(times, ids, 1)
            for start, stop in pairwise(bounds[: max(0, _MIXING_BATCHES + 1 - len(batches))]):
                batches.append(places[start:stop])
    total = len(seen)
    if len(times):  # judge mixing among the chosen samples; a repeat counts as one more
        firsts, total = starts_of(times), delivered
        batches = [
            firsts[b] + (uniform(np.arange(len(b)), 0) * times[b]).astype(int) for b in batches
        ]
    spreads = [] if chain.traits.bucketed else [_spread(batch, total) for batch in batches]
    mixing = float(np.mean(spreads)) if spreads else None
    if mixing is not None and mixing < 0.8 and chain.traits.shuffled:
        problems.append(
            "batches are poorly mixed, which matters if the data is sorted: use shuffle_shards() "
            "without block=, and then shuffle()"
        )
    distinct = int(seen.sum())
    return Check(steps, len(seen), delivered - distinct, len(seen) - distinct, mixing, problems)


def _layout_problems(chain: Node, ctx: Context, world: int) -> Iterator[str]:
    if world > 1 and not chain.traits.by_rank:
        yield "every rank would yield the same samples: add split_by_rank()"
    if ctx.workers > 1 and not chain.traits.by_worker:
        yield NEEDS_WORKER_SPLIT.format(ctx.workers)
    for stage in chain.nodes():
        yield from _complaints(partial(stage.check, ctx))


def _complaints(action: Callable[[], object]) -> list[str]:
    """Run `action`, and return the texts of its warnings and its error."""
    errors = []
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("ignore")
        warnings.filterwarnings("always", module=_PACKAGE)
        try:
            action()
        except PipeError as error:
            errors.append(str(error))
        except Exception as error:
            errors.append(" ".join([repr(error), *getattr(error, "__notes__", ())]))
    return [str(warning.message) for warning in caught] + errors


def _trial(chain: Node, epoch: int, workers: int) -> list[str]:
    """Compute the first items of a chain that runs user code, and list what goes wrong.

    The items are computed in forked workers, so that the code leaves no trace in this process.
    """
    while chain.traits.on_device and len(chain.inputs) == 1:
        (chain,) = chain.inputs
    if chain.traits.on_device or not any(stage.functions for stage in chain.nodes()):
        return []
    pipe = Runner(chain, ())
    pipe.set_epoch(epoch)
    loader = DataLoader(
        _Trial(pipe),
        batch_size=None,
        num_workers=2 if workers > 1 and chain.traits.by_worker else 1,
        multiprocessing_context="fork",
        generator=torch.Generator(),
    )
    return list(dict.fromkeys(loader))


class _Trial(IterableDataset[str]):
    def __init__(self, pipe: Runner) -> None:
        self._pipe = pipe

    def __iter__(self) -> Iterator[str]:
        return iter(_complaints(lambda: list(islice(self._pipe, _TRIAL_ITEMS))))


def _spread(ids: Ints, total: int) -> float:
    """Measure how well a batch is mixed, as if the data had four sorted classes per sample."""
    stretches = min(total, 4 * len(ids))
    others = np.arange(min(len(ids), total))
    missed = np.prod(np.maximum(0, 1 - total / stretches / (total - others)))
    return len(np.unique(ids * stretches // total)) / (stretches * (1 - float(missed)))


def _epoch(chain: Node, ctx: Context, pass_index: int) -> Iterator[tuple[Ints, Ints, list[int]]]:
    """Yield an epoch in chunks: its sample ids, its items' places in the data, and batch bounds.

    A sample's place is its id. The samples of a packed row are adjacent, and count as one place.
    """
    plan = chain.plan(ctx)
    step = max(1, _CHUNK // plan.hints.ranges)
    for start in range(0, plan.length, step):
        positions = pass_index * plan.length + np.arange(start, min(start + step, plan.length))
        items = plan.select(positions).items
        if isinstance(items, Batches) and isinstance(items.samples.items, Numbers):
            yield items.samples.items.values, items.samples.items.values, items.bounds
        elif isinstance(items, Numbers):
            yield items.values, items.values, []
        else:
            whole = list(items)
            parts = [_flat(item, "place") for item in whole]
            bounds = np.cumsum([0, *map(len, parts)]).tolist() if chain.traits.batched else []
            yield _flat(whole, "samples"), np.concatenate(parts), bounds


def _flat(item: Any, part: str) -> Ints:
    if isinstance(item, list | tuple):
        return np.concatenate([_flat(each, part) for each in item])
    return np.asarray(getattr(item, part, item)).ravel()
