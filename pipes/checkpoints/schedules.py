"""Restores into a chain whose leading `mix` has other weights or another length from now on."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from ..core.plan import Context
from ..errors import UsageError
from ..stages.mix import Mix
from ..stages.node import Node, Stage, linearize, rebase
from ..stages.shuffle import Shuffle
from ..stages.split import SplitByRank, rank_split
from .elastic import ElasticLayout, Progress, is_dealt_in_turn, items_per_output


def schedule_of(chain: Node) -> dict[str, Any] | None:
    """The arguments of the mix that the chain starts with, as JSON."""
    if not isinstance(mix := linearize(chain)[0], Mix):
        return None
    return as_json(mix.weights, mix.until, mix.seed, mix.length)


def as_json(
    weights: Any = None, until: str = "first", seed: int | None = None, length: int | None = None
) -> dict[str, Any]:
    phases = weights if isinstance(weights, dict) else {0: weights} if weights else {}
    pairs = [[start, list(each)] for start, each in phases.items()]
    is_plain = not isinstance(weights, dict)
    return {"phases": pairs, "plain": is_plain, "until": until, "seed": seed, "length": length}


def with_schedule(chain: Node, saved: dict[str, Any] | None) -> Node | None:
    """Rebuild the chain with the saved schedule, if its leading mix has a different one."""
    mix, stages = linearize(chain)
    if not (saved and isinstance(mix, Mix) and chain.traits.indexed):
        return None
    if saved == schedule_of(chain) or saved["seed"] != mix.seed:
        return None
    phases = {start: tuple(each) for start, each in saved["phases"]}
    if any(len(each) != len(mix.sources) for each in phases.values()):
        return None
    weights = phases.get(0) if saved["plain"] else phases
    mix = replace(mix, weights=weights, until=saved["until"], length=saved["length"])
    try:
        earlier = rebase(mix, stages)
        return earlier if earlier.traits.indexed else None
    except UsageError:  # the saved chain cannot have existed; comparing the calls reports that
        return None


def shares_past(saved: Node, chain: Node, progress: Progress, ctx: Context) -> bool:
    """Tell whether `chain` and `saved` yield the same items up to `progress`."""
    (pass_index, used), ordered = progress, ElasticLayout(saved, ctx).ordered
    if pass_index or not used:
        return not pass_index
    if len(used) > 1 and rank_split(ordered) and not is_dealt_in_turn(ordered):
        return False
    world = used[0][0]
    needed = -(-sum(ranks * count for ranks, count in used) // world)
    (mix, stages), (saved_mix, saved_stages) = linearize(chain), linearize(ordered)
    assert isinstance(mix, Mix) and isinstance(saved_mix, Mix)
    for rank in {0, world - 1}:
        place = replace(ctx, rank=(rank, world))
        count = mix.common_start(saved_mix, place)
        for ours, theirs in zip(stages, saved_stages, strict=False):
            count = _common_start(ours, theirs, count, place)
        if count < needed:
            return False
    return True


def _common_start(ours: Stage, theirs: Stage, count: int, ctx: Context) -> int:
    """Count the leading items that two stages share, if their inputs share `count`."""
    if isinstance(ours, Shuffle) and isinstance(theirs, Shuffle):
        size = ours.window_size(ctx)
        return count - count % size if size == theirs.window_size(ctx) else 0
    if isinstance(ours, SplitByRank) and isinstance(theirs, SplitByRank):
        world = ours.place(ctx)[1]
        in_order = (ours.lanes or world) == 1 or (ours.takes_turns and theirs.takes_turns)
        return count // world if in_order else 0
    size = items_per_output(theirs, ctx)
    return size and count // size
