"""Checkpoints: a position, and enough about the chain to refuse another."""

from __future__ import annotations

import json
import math
import warnings
from collections.abc import Iterable, Sequence
from itertools import zip_longest
from typing import Any

from .._util.randomness import derive
from ..core.plan import Context
from ..errors import DataError, UsageError
from ..stages.node import Node, linearize, rebase
from ..storage import Shard
from ..storage.remote.hub_catalog import commits_of, moved_from
from .elastic import Detour, ElasticLayout, Progress

VERSION = 2
"""Version 1 has no "details"."""
MAX_EPOCH = 1 << 20
_POSITION = ("epoch", "step", "layout", "progress", "detour")


def fingerprint(chain: Node, ctx: Context) -> dict[str, Any]:
    """The data, and every argument that decides the order, but for those of `layout`."""
    fixed = set((ElasticLayout(chain, ctx).ordered if chain.traits.indexed else chain).nodes())
    calls = [
        stage.call(lambda f: f.compare)
        if stage in fixed or not stage.resizable
        else f"{stage.name}()"
        for stage in chain.nodes()
        if stage.in_fingerprint
    ]
    hub = {"hub": commits} if (commits := commits_of(_shards(chain))) else {}
    return {"data": _data(stage.identity() for stage in chain.nodes()), "chain": calls, **hub}


def _data(identities: Iterable[int | None]) -> str:
    return f"{derive(*(key for key in identities if key is not None)):016x}"


def _shards(chain: Node) -> list[Shard]:
    return [shard for stage in chain.nodes() for shard in stage.shards]


def details(chain: Node) -> list[dict[str, str]]:
    """For each stage of the fingerprint, short keys of what its text does not show."""
    return [
        {name: _short(detail.key) for name, detail in stage.details.items()}
        for stage in chain.nodes()
        if stage.in_fingerprint
    ]


def _short(key: int) -> str:
    return f"{key:016x}"[:12]


def layout(chain: Node, ctx: Context) -> list[int]:
    return ElasticLayout(chain, ctx).layout() if chain.traits.indexed else [chain.count_ranks(ctx)]


def save(
    chain: Node, ctx: Context, epoch: int, step: int, restored: dict[str, Any] | None
) -> dict[str, Any]:
    detour = detour_of(chain, ctx, restored)
    progress = (
        ElasticLayout(chain, ctx).progress(epoch, step, detour) if chain.traits.indexed else None
    )
    state = {
        "epoch": epoch,
        "step": step,
        **fingerprint(chain, ctx),
        "details": details(chain),
        "layout": layout(chain, ctx),
        "progress": progress,
        "detour": detour,
    }
    return seal(json.loads(json.dumps(state)), _POSITION)


def detour_of(chain: Node, ctx: Context, restored: dict[str, Any] | None) -> Detour | None:
    """The detour that a restored checkpoint calls for, now that the layout is known."""
    if restored is None:
        return None
    if restored["layout"] == layout(chain, ctx):
        kept = restored["detour"]
        return Detour(kept[0], kept[1], Progress(*kept[2])) if kept else None
    if not chain.traits.indexed:
        raise UsageError(
            f"the checkpoint is from {restored['layout'][0]} rank(s), and only an indexed chain "
            "can go on with another number. Use as many ranks, or start the epoch anew."
        )
    return Detour(restored["epoch"], restored["step"], Progress(*restored["progress"]))


def load(chain: Node, ctx: Context, state: Any) -> dict[str, Any]:
    """Check that `state` is whole and is of this chain, and return the position in it."""
    unseal(state, _POSITION, "checkpoint", chain, ctx)
    if chain.traits.lanes:
        (world, _, *sizes), (now, _, *our_sizes) = state["layout"], layout(chain, ctx)
        if (saved := world * math.prod(sizes)) != (ours := now * math.prod(our_sizes)):
            warnings.warn(
                f"the checkpoint has a global batch of {saved}, and this run of {ours}. It gets "
                f"the unseen samples. For the same steps, make batch size times ranks {saved}.",
                stacklevel=3,
            )
    return {name: state[name] for name in _POSITION}


def seal(state: dict[str, Any], position: Sequence[str], version: int = VERSION) -> dict[str, Any]:
    """Add the version and a checksum: a damaged position would resume in the wrong place."""
    names = ("data", "chain", *position, *["details"] * (version > 1), *state.keys() & {"hub"})
    content = json.dumps([version, *(state[name] for name in names)], sort_keys=True)
    return {**state, "version": version, "checksum": f"{derive(content):016x}"}


def unseal(state: Any, position: Sequence[str], method: str, chain: Node, ctx: Context) -> None:
    """Raise unless `state` is what `method` returned, unchanged, for a chain like this."""
    if isinstance(state, dict) and type(state.get("version")) is int and state["version"] > VERSION:
        raise DataError(f"the {method} has version {state['version']}; upgrade shardpipes")
    try:
        intact = seal(state, position, state["version"]) == state
    except (LookupError, TypeError, ValueError, RecursionError):
        intact = False
    if not intact:
        raise DataError(
            f"this is not what pipe.{method}() returned, or it has been changed since. Use "
            "another, or pipe.resume(epoch, step)."
        )
    if address := moved_from(state.get("hub", {}), _shards(chain)):
        raise UsageError(
            f"the {method} is of another version of a dataset on the Hub, whose files have changed "
            f"since. To go on with that version, read {address}"
        )
    rescheduled = _as_saved(chain, state["chain"])
    ours = fingerprint(rescheduled or chain, ctx)
    for saved, here in zip_longest(state["chain"], ours["chain"], fillvalue="nothing"):
        if saved != here:
            raise UsageError(
                f"the {method} is of another chain: it has {saved} where this has {here}. Build "
                "the same chain, or go on regardless with pipe.resume(epoch, step)."
            )
    if state["data"] != ours["data"]:
        first = (stage.first_identity() for stage in chain.nodes())
        if state["version"] > 1 or state["data"] != _data(first):
            raise UsageError(
                f"the {method} is of other data, or other fields of it. Read the same, or go on "
                "regardless with pipe.resume(epoch, step)."
            )
        warnings.warn(
            f"the {method} is from when links in tar files were left out, and they are now read. "
            "If they add samples, the rest of this pass may repeat some samples and miss others.",
            stacklevel=4,
        )
    if state["version"] > 1:
        _compare_details(state["details"], method, chain)
    if rescheduled:
        _compare_past(state, method, rescheduled, chain, ctx)


def _as_saved(chain: Node, calls: list[str]) -> Node | None:
    """The chain with the checkpoint's schedule, if it starts with a mix that has another."""
    source, stages = linearize(chain)
    at = sum(stage.in_fingerprint for stage in source.nodes()) - 1
    if (
        not chain.traits.indexed
        or at >= len(calls)
        or calls[at] == source.call(lambda f: f.compare)
    ):
        return None
    try:
        saved = source.as_saved(calls[at])
        earlier = saved and rebase(saved, stages)
        return earlier if earlier and earlier.traits.indexed else None
    except UsageError:  # no such chain can have been, and the comparison of calls will say so
        return None


def _compare_past(state: Any, method: str, saved: Node, chain: Node, ctx: Context) -> None:
    elastic = ElasticLayout(saved, ctx)
    if "progress" in state:
        progress = Progress(*state["progress"])
    else:  # a worker's state is the step of its next item
        epoch, step, restored = state["start"]
        progress = elastic.progress(epoch, state["state"] or step, detour_of(saved, ctx, restored))
    if not elastic.shares_past(chain, progress):
        raise UsageError(
            f"the {method} is of another chain: it has {linearize(saved)[0].call()} where this has "
            f"{linearize(chain)[0].call()}, which changes items that were already used. Keep the "
            "schedule as it was up to there, and to the end of the window of any later shuffle(); "
            "or go on regardless with pipe.resume(epoch, step)."
        )


def _compare_details(saved: list[dict[str, str]], method: str, chain: Node) -> None:
    stages = [stage for stage in chain.nodes() if stage.in_fingerprint]
    changed = [
        (f"{stage.call()} differs in {name}", detail.certain)
        for stage, keys in zip(stages, saved, strict=True)
        for name, detail in stage.details.items()
        if keys.get(name, _short(detail.key)) != _short(detail.key)
    ]
    for difference, certain in changed:
        if certain:
            raise UsageError(
                f"the {method} is of other data or other arguments: {difference}. Build the same "
                "chain, or go on regardless with pipe.resume(epoch, step)."
            )
    for difference, _ in changed:
        warnings.warn(
            f"the {method} may be of other data or other arguments: {difference}. If that changes "
            "its items, the run does not go on as it would have.",
            stacklevel=5,
        )
