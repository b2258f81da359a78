"""Checkpoints: a position, and enough about the chain to refuse another."""

from __future__ import annotations

import json
from itertools import zip_longest
from typing import Any

from .._util.randomness import derive
from ..core.plan import Context, Plan
from ..errors import DataError, UsageError
from ..stages.node import Node, linearize
from ..storage.remote.hub_catalog import moved_from
from . import migrations
from .elastic import Detour, ElasticLayout, Progress
from .fingerprint import details, fingerprint, layout, shards_of
from .schedules import schedule_of, shares_past, with_schedule

VERSION = 3
MAX_EPOCH = 1 << 20
_POSITION = ("epoch", "step", "layout", "progress", "detour", "migrated")
_WAY_OUT = "or go on regardless with pipe.resume(epoch, step)."


def chain_of_epoch(chain: Node, epoch: int, restored: dict[str, Any] | None) -> Node:
    """The chain that runs `epoch`: after an old checkpoint, one in the order that it knew."""
    migrated = restored and restored["migrated"]
    if migrated and epoch <= migrated["until"]:
        return migrations.as_released(chain, migrated["reader"])
    return chain


def plan_of_epoch(
    chain: Node, ctx: Context, epoch: int, step: int, restored: dict[str, Any] | None
) -> Plan:
    """Plan the epoch of an indexed chain as it runs from `step` on."""
    detour, chain = detour_of(chain, ctx, restored), chain_of_epoch(chain, epoch, restored)
    if detour and (elastic := ElasticLayout(chain, ctx)).is_on(detour, epoch, step):
        chain = elastic.taking(detour)
    return chain.plan(ctx)


def save(
    chain: Node,
    ctx: Context,
    epoch: int,
    step: int,
    restored: dict[str, Any] | None,
    loader: list[Any] | None = None,
) -> dict[str, Any]:
    """Make a checkpoint. `loader` holds the settings that its step depends on, if there are any."""
    detour, running = detour_of(chain, ctx, restored), chain_of_epoch(chain, epoch, restored)
    progress = (
        ElasticLayout(running, ctx).progress(epoch, step, detour) if chain.traits.indexed else None
    )
    state = {
        **fingerprint(chain, ctx),
        "details": details(chain),
        "schedule": schedule_of(chain),
        "layout": layout(chain, ctx),
        "progress": progress,
        "detour": detour,
        "migrated": restored and restored["migrated"],
        "bookmarks": ctx.bookmarks.saved(),
        "loader": loader,
    }
    # torch.distributed.checkpoint needs the same keys in every state, however deep they are.
    return seal({"epoch": epoch, "step": step, "pipe": json.dumps(state, separators=(",", ":"))})


def contents(state: dict[str, Any]) -> dict[str, Any]:
    """All entries of a checkpoint of any version, in one dict."""
    return {**state, **json.loads(state.get("pipe", "{}"))}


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


def load(chain: Node, ctx: Context, state: Any, loader: list[Any] | None = None) -> dict[str, Any]:
    """Check that `state` is whole and is of this chain, and return the position in it."""
    state = unseal(state, "checkpoint", chain, ctx)
    if state["step"] and state.get("loader") != loader:
        theirs, ours = (
            "a loader with num_workers={} and batch_size={}".format(*each) if each else "a pipe"
            for each in (state.get("loader"), loader)
        )
        raise UsageError(
            f"the checkpoint counts the steps of {theirs}, not those of {ours}. Load it into the "
            "same loader, or use one from the end of an epoch. An indexed chain that ends with "
            "batch() restores with any workers."
        )
    return {name: state[name] for name in _POSITION}


def seal(state: dict[str, Any]) -> dict[str, Any]:
    """Add the version and a checksum: a damaged position would resume in the wrong place."""
    state = {**state, "version": VERSION}
    return {**state, "checksum": _checksum(state)}


def _checksum(state: dict[str, Any]) -> str:
    content: Any = {name: value for name, value in state.items() if name != "checksum"}
    if state["version"] < VERSION:
        content = migrations.checksummed(content)
    return f"{derive(json.dumps(content, sort_keys=True)):016x}"


def unseal(saved: Any, method: str, chain: Node, ctx: Context) -> dict[str, Any]:
    """Check that `saved` is what `method` returned for a chain like this, and migrate it."""
    if isinstance(saved, dict) and type(saved.get("version")) is int and saved["version"] > VERSION:
        raise DataError(f"the {method} has version {saved['version']}; upgrade shardpipes")
    try:
        intact = saved["checksum"] == _checksum(saved)
    except (LookupError, TypeError, ValueError, RecursionError, AttributeError):
        intact = False
    if not intact or ("start" in saved) != (method == "state_dict"):
        raise DataError(
            f"this is not what pipe.{method}() returned, or it has been changed since. Use "
            "another, or pipe.resume(epoch, step)."
        )
    saved = contents(saved)
    if address := moved_from(saved.get("hub", {}), shards_of(chain)):
        raise UsageError(
            f"the {method} is of another version of a dataset on the Hub, whose files have changed "
            f"since. To go on with that version, read {address}"
        )
    state = migrations.upgrade(saved, chain, ctx)
    rescheduled = with_schedule(chain, state["schedule"])
    ours = fingerprint(rescheduled or chain, ctx)
    for theirs, here in zip_longest(state["chain"], ours["chain"], fillvalue="nothing"):
        if theirs != here:
            raise UsageError(
                f"the {method} is of another chain: it has {theirs} where this has {here}. Build "
                f"the same chain, {_WAY_OUT}"
            )
    if state["data"] != ours["data"]:
        raise UsageError(
            f"the {method} is of other data, or other fields of it. Read the same, {_WAY_OUT}"
        )
    _compare_details(state["details"], method, chain)
    if rescheduled:
        _compare_past(state, method, rescheduled, chain, ctx)
    return state


def _compare_past(state: Any, method: str, saved: Node, chain: Node, ctx: Context) -> None:
    epoch, step, restored = state.get("start") or (state["epoch"], state["step"], state)
    before, now = (chain_of_epoch(each, epoch, restored) for each in (saved, chain))
    if "progress" in state:
        progress = Progress(*state["progress"])
    else:  # a worker's state is the step of its next item
        detour = detour_of(saved, ctx, restored)
        progress = ElasticLayout(before, ctx).progress(epoch, state["state"] or step, detour)
    if not shares_past(before, now, progress, ctx):
        raise UsageError(
            f"the {method} is of another chain: it has {linearize(saved)[0].call()} where this has "
            f"{linearize(chain)[0].call()}, which changes items that were already used. Keep the "
            "schedule as it was up to there, and to the end of the window of any later shuffle(); "
            + _WAY_OUT
        )


def _compare_details(saved: list[dict[str, str]], method: str, chain: Node) -> None:
    stages = [stage for stage in chain.nodes() if stage.facts.in_fingerprint]
    for stage, theirs, ours in zip(stages, saved, details(chain), strict=True):
        for name in ours.keys() & theirs.keys():
            if ours[name] != theirs[name]:
                raise UsageError(
                    f"the {method} is of other data or other arguments: {stage.call()} differs in "
                    f"{name}. Build the same chain, {_WAY_OUT}"
                )
