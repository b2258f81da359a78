"""The stages `split_by_rank` and `split_by_worker`."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import field, replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from .._util import ranks
from .._util.arrays import Ints, divide
from .._util.randomness import derive
from ..core.collate import uncollate
from ..core.field import UNKNOWN
from ..core.lazy import Lazy, Numbers, Record
from ..core.plan import Applied, Context, Element, Origin, Plan, Rows, gather
from ..core.shuffling import rotate, shuffle_blocks
from ..errors import UsageError
from .node import Node, PassThrough, Stage, node
from .traits import Facts, Traits

MOST_LANES = 1 << 17  # each lane costs planning time and memory


class PaddingOrigin(Origin):
    """The origin of an item that only pads a rank's share of a stream."""


@node
class SplitByRank(Stage):
    name = "split_by_rank"
    facts = Facts(before_reader=True)
    remainder: str = "pad"
    mask: str | None = None
    rank: int | None = field(default=None, compare=False)
    world_size: int | None = field(default=None, compare=False)
    group: Any = field(default=None, compare=False)
    lanes: int | None = None
    """The number of fixed shares, whose items alternate in a pass.

    Ranks take those items in turn, so a lane stays with one rank, and a global batch is the same on
    any number of ranks.
    """
    by_default: bool = field(default=False, repr=False, compare=False)
    """Whether the user gave no `remainder`. If so, ranks are padded only where that helps."""

    def _traits(self) -> Traits:
        traits = self.upstream.traits
        if traits.by_rank and "rank" not in traits.own_splits:
            raise UsageError("this chain is already split by rank; remove one split_by_rank()")
        if traits.by_worker and "worker" not in traits.own_splits:
            raise UsageError("split_by_rank() must come before split_by_worker(); swap them")
        if self.lanes and (traits.batched or not traits.indexed):
            raise UsageError(
                "lanes= shares out samples by position. Put split_by_rank() before batch(), and "
                "before filter() and whatever else makes the chain a stream. With bucket() or "
                "streamed files, leave out lanes=."
            )
        if self.lanes and self.remainder == "keep":
            raise UsageError('lanes= needs equal lanes; pass remainder="pad" or "drop"')
        if self.world_size:
            self._check_world(self.world_size)
        traits = replace(traits, own_splits=traits.own_splits - {"rank"}, lanes=self.lanes)
        if self.mask is None or not traits.closed:
            return replace(traits, by_rank=True)
        if self.mask in traits.fields:
            raise UsageError(f"the data has a field {self.mask!r}; choose another name for mask")
        return replace(traits.with_field(self.mask, UNKNOWN), by_rank=True)

    def check(self, ctx: Context) -> None:
        if self.lanes:
            self._check_world(self.place(ctx)[1])

    def _check_world(self, world: int) -> None:
        if self.lanes and self.lanes % world:
            raise UsageError(
                f"{world} ranks cannot share lanes={self.lanes} evenly. Use a number of ranks "
                f"that divides it, or start the run with lanes={math.lcm(self.lanes, world)}."
            )

    @property
    def takes_turns(self) -> bool:
        """Whether ranks take items round-robin. Otherwise each reads one contiguous range."""
        traits = self.upstream.traits
        return traits.batched or traits.endless or traits.scheduled

    def place(self, ctx: Context) -> tuple[int, int]:
        """Return this process's rank and the number of ranks."""
        if ctx.rank is not None:
            return ctx.rank
        if self.rank is not None and self.world_size is not None:
            return self.rank, self.world_size
        return (self.group is not None and ranks.of_group(self.group)) or ctx.placement.ranks

    def keeping_remainder(self) -> SplitByRank:
        """Return a copy that neither pads nor drops items to give ranks equal steps."""
        return replace(self, remainder="keep", by_default=False)

    def turn(self, ctx: Context) -> tuple[int, int]:
        """Return (rank, number of ranks), or (0, 1) if the source splits itself by rank."""
        return (0, 1) if "rank" in self.upstream.traits.own_splits else self.place(ctx)

    def shares(self, total: int, world: int, in_turn: bool) -> tuple[Ints, Ints, int]:
        """Compute each rank's first item, its count without padding, and the stride of items."""
        each, extra = divmod(total, world)
        rank = np.arange(world)
        counts = each + (rank < extra) * (self.remainder != "drop")
        return (rank, counts, world) if in_turn else (rank * each + rank.clip(max=extra), counts, 1)

    def length_of(self, total: int, rank: int, world: int) -> int:
        each, extra = divmod(total, world)
        return each + {"pad": extra > 0, "keep": rank < extra, "drop": False}[self.remainder]

    def plan(self, ctx: Context) -> Plan:
        return self._settled(ctx).split(self._input, ctx, self.takes_turns)

    def _settled(self, ctx: Context) -> SplitByRank:
        return self.keeping_remainder() if self.by_default and ctx.uneven else self

    def _input(self, ctx: Context) -> Plan:
        """Plan the items to split. If the chain shuffles, give ranks another range in each pass."""
        shares = 1 if self.takes_turns else self.lanes or self.place(ctx)[1]
        ctx = replace(ctx, shares=shares)
        plan, traits = self.upstream.plan(ctx), self.upstream.traits
        if shares == 1 or traits.permuted or not (traits.shuffled or ctx.shuffled):
            return plan
        if ctx.window and not traits.shuffled:  # fixed key: later seeds may differ by rank
            return shuffle_blocks(plan, ctx, derive(self.name))
        return rotate(plan, -(-plan.length // shares))

    def split(self, source: Callable[[Context], Plan], ctx: Context, in_turn: bool) -> Plan:
        """Plan this rank's share of the plan that `source` returns."""
        rank, world = self.place(ctx)
        ctx = replace(ctx, mask=self.mask)
        # A shuffle upstream would read ahead for all ranks, or in one lane alone.
        plan = source(ctx if (self.lanes or world) == 1 else replace(ctx, read_ahead=None))
        if world == 1 and self.mask is None and not self.lanes:
            return plan
        total = self.lanes or world
        mine = range(rank % total, total, world)  # this rank's lanes; by default, just one
        length = self.length_of(plan.length, rank, total) * len(mine)
        firsts, counts, stride = self.shares(plan.length, total, in_turn)
        firsts, counts = firsts[mine], counts[mine]
        repeated = np.where(counts, firsts, np.array(mine) % max(plan.length, 1))
        salt = derive("repeat", "lanes") if self.lanes else derive("repeat", rank, world)
        # A rank's single padding repeat of its own sample keeps its random key, as stored
        # checkpoints expect. Repeats get new keys where they can be much of the data: on ranks with
        # no sample, and among patches.
        reads_patches = any(stage.facts.draws for stage in self.nodes() if not stage.inputs)
        draws_anew = self.lanes or not counts.all() or reads_patches

        @functools.cache
        def salted() -> Plan:
            return source(replace(ctx, read_ahead=None, salt=salt))

        def select(positions: Ints) -> Rows:
            passes, indexes = divide(positions, length)
            indexes, lane = divide(indexes, len(mine)) if len(mine) > 1 else (indexes, 0)
            valid = indexes < counts[lane]
            indexes = np.where(valid, firsts[lane] + indexes * stride, repeated[lane])
            positions = passes * plan.length + indexes
            if not draws_anew or valid.all():
                rows = plan.select(positions)
            else:
                sources = (salted(), plan)
                rows = gather(valid.astype(np.int64), positions, lambda n, p: sources[n].select(p))
            return rows if self.mask is None else rows.with_items(self._masked(rows, valid))

        own = int(counts.sum())
        if self.lanes:
            hints = replace(plan.hints, block_starts=None)
            return Plan(length, select, length - own, rank, hints, mine)
        return Plan(length, select, length - own, rank, plan.hints.within(int(firsts[0]), own))

    def _stream(self, ctx: Context, pass_index: int, state: Any) -> Iterator[Element]:
        elements = self.upstream.stream(replace(ctx, mask=self.mask), pass_index, state)
        rank, world = self.turn(ctx)
        for element, valid in _turns(elements, rank, world, self._settled(ctx).remainder):
            if not valid:
                key = derive("repeat", rank, element.key)
                element = element._replace(key=key, origin=PaddingOrigin(*element.origin))
            yield (
                element
                if self.mask is None
                else element._replace(item=self._mark(element.item, valid))
            )

    def _masked(self, rows: Rows, valid: NDArray[np.bool_]) -> Lazy:
        assert self.mask is not None
        items = rows.items
        if isinstance(items, Record) and self.mask not in items.fields:
            return Record({**items.fields, self.mask: Numbers(valid)}, len(items))
        flags = replace(rows, keys=valid.astype(np.uint64))
        return Applied(flags, lambda item, flag, _: self._mark(item, bool(flag)))

    def _mark(self, item: Any, valid: bool) -> dict[Any, Any]:
        if not isinstance(item, Mapping):
            raise UsageError(
                f"mask={self.mask!r} adds a field, so items must be dicts, not "
                f"{type(item).__name__}. Map them to dicts before split_by_rank()."
            )
        if self.mask not in item and self._may_lose_marks:
            raise UsageError(
                f'decode(on_error="replace") marks its replacements in the field {self.mask!r}, '
                "but an item reaches split_by_rank() without it, so they would count as valid. "
                "Put split_by_rank() before decode(), or keep that field."
            )
        flag: Any = valid
        earlier = item.get(self.mask, True)
        if self.upstream.traits.batched:
            flag = torch.full((len(uncollate(item)),), valid)
            if isinstance(earlier, list):  # None where a sample of a mix had no mask
                earlier = torch.tensor([value is None or bool(value) for value in earlier])
        return {**item, self.mask: flag & earlier}

    @functools.cached_property
    def _may_lose_marks(self) -> bool:
        """True if the user's code stands between this stage and one that replaces samples."""
        sources = (source for stage in self.nodes() if stage.functions for source in stage.inputs)
        return any(stage.facts.replaces for source in sources for stage in source.nodes())

    def __getstate__(self) -> dict[str, Any]:
        state = super().__getstate__()
        if self.group is not None and (found := ranks.of_group(self.group)):  # it cannot be pickled
            return {**state, "group": None, "rank": found[0], "world_size": found[1]}
        return state


@node
class SplitByWorker(PassThrough):
    """Splits a stream among workers. In an indexed chain, it only marks the chain as split."""

    name = "split_by_worker"
    facts = Facts.per_item(before_reader=True, in_fingerprint=False)

    def _traits(self) -> Traits:
        traits = self.upstream.traits
        if traits.by_worker and "worker" not in traits.own_splits:
            raise UsageError("this chain is already split by worker; remove one split_by_worker()")
        return replace(traits, by_worker=True, own_splits=traits.own_splits - {"worker"})

    def _stream(self, ctx: Context, pass_index: int, state: Any) -> Iterator[Element]:
        elements = self.upstream.stream(ctx, pass_index, state)
        if "worker" in self.upstream.traits.own_splits:
            return elements
        return (element for element, _ in _turns(elements, ctx.worker, ctx.workers, "keep"))


def evaluated_split(chain: Node, ctx: Context) -> SplitByRank | None:
    """Find the unshuffled split whose padding a `batch` after `chain` should leave out."""
    traits = chain.traits
    while chain.facts.one_to_one and chain.inputs:
        (chain,) = chain.inputs
    if traits.shuffled or ctx.shuffled or ctx.full_batches or not isinstance(chain, SplitByRank):
        return None
    pads = chain.by_default and chain.remainder == "pad" and not (ctx.uneven or chain.takes_turns)
    return chain if pads and chain.place(ctx)[1] > 1 else None


def rank_split(chain: Node) -> SplitByRank | None:
    """Find the chain's first `split_by_rank` stage, if any."""
    return next((stage for stage in chain.nodes() if isinstance(stage, SplitByRank)), None)


def count_ranks(chain: Node, ctx: Context) -> int:
    """Count the ranks among which the chain is split."""
    return split.place(ctx)[1] if (split := rank_split(chain)) else 1


def share_key(stage: Node, ctx: Context) -> int:
    """Derive a key that differs between ranks and workers that have different items at `stage`."""
    return derive(*(split.place(ctx) if (split := rank_split(stage)) else ()), *stage.share(ctx))


def _turns(
    elements: Iterator[Element], turn: int, players: int, remainder: str
) -> Iterator[tuple[Element, bool]]:
    """Split elements round-robin among `players`. Yield those of `turn`, with a valid flag."""
    dealt = 0
    for element in elements:
        if dealt in (0, turn):
            held = element
        dealt += 1
        if dealt == players:
            yield held._replace(state=element.state), True
            dealt = 0
    if dealt and (remainder == "pad" or (remainder == "keep" and turn < dealt)):
        yield held._replace(state=element.state), turn < dealt
