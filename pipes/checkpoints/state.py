"""Saves and loads checkpoints: a position, and a fingerprint that refuses other chains."""

from __future__ import annotations

import functools
import json
import math
from typing import Any

from .._util.randomness import derive
from ..core.plan import Context, Plan
from ..errors import DataError, UsageError
from ..stages.node import Node, allows_changes, linearize
from ..storage.remote.hub_catalog import moved_from
from . import changes, migrations
from .elastic import Detour, ElasticLayout, Progress
from .fingerprint import details, fingerprint, layout, shards_of
from .history import ChainShape, Record, ReplayedRun
from .schedules import schedule_of, shares_past, with_schedule

VERSION = 3
MAX_EPOCH = 1 << 20
_POSITION = ("epoch", "step", "layout", "progress", "detour", "migrated")
_PAST = ("record", "history", "inventories")

Restored = dict[str, Any] | None
"""The position in the checkpoint that was last restored, and its history."""


def chain_of_epoch(chain: Node, epoch: int, restored: Restored) -> Node:
    """Return the chain for `epoch`, in the old order while an old checkpoint still needs it."""
    migrated = restored and restored["migrated"]
    if migrated and epoch <= migrated["until"]:
        return migrations.as_released(chain, migrated["reader"])
    return chain


class Course:
    """Plans an indexed chain from a given step, after any earlier restores and changes."""

    def __init__(
        self, chain: Node, ctx: Context, epoch: int, step: int, restored: Restored
    ) -> None:
        self._ctx, self._at = ctx, (epoch, step)
        self._chain = chain_of_epoch(chain, epoch, restored)
        self._is_migrated = self._chain is not chain
        self.detour = detour_of(chain, ctx, restored)
        self._elastic = ElasticLayout(self._chain, ctx)
        self._history: list[Record] = []
        self._texts: dict[str, str] = {}
        if restored and restored.get("record"):
            self._follow(restored)

    def _follow(self, restored: dict[str, Any]) -> None:
        shape, history, record = self._shape, restored["history"], restored["record"]
        has_new_ranks = self._elastic.layout()[0] != restored["layout"][0]
        if restored["is_changed"] or (has_new_ranks and shape.mix and shape.mix.traits.by_rank):
            history = [*history, record] if shape.outlasts(record) else [record]
            epoch, step = record["at"]
            self.detour = Detour(epoch, step, Progress(record["progress"][0], []))
        if self._at >= tuple(history[-1]["at"]):
            self._history, self._texts = history, restored["inventories"]
            run = self.run()
            self._chain = self._elastic.with_ordered(run.after)
            changed = (run.pass_index, run.rest) if run.rest else None
            self._elastic = ElasticLayout(self._chain, self._ctx, changed)

    @functools.cached_property
    def _shape(self) -> ChainShape:
        return ChainShape.of(self._elastic.ordered)

    def run(self) -> ReplayedRun:
        return ReplayedRun.of(self._shape, self._ctx, self._history, self._texts)

    @property
    def is_known(self) -> bool:
        """Whether the step comes after the latest change of layout or data."""
        return not self.detour or self._at >= self.detour[:2]

    def plan(self) -> Plan:
        """Plan the step's epoch."""
        if self.detour and self._elastic.is_on(self.detour, *self._at):
            return self._elastic.taking(self.detour).plan(self._ctx)
        return self._chain.plan(self._ctx)

    def saved(self, chain: Node) -> dict[str, Any]:
        progress = self._elastic.progress(*self._at, self.detour)
        state = {"progress": progress, "detour": self.detour if self.is_known else None}
        if self._is_migrated:  # a record would describe the current order
            return state
        record, texts = self.run().record(self._ctx, progress, self._elastic.layout()[0])
        is_needed = self._shape.outlasts(record) or self._elastic.is_limited
        history = self._history if is_needed else []
        keys = {each["inventory"] for past in history for each in past["inputs"].values()}
        return {
            **state,
            "record": {**record, "at": self._at},
            "outline": changes.outline(chain, self._shape),
            "history": history,
            "inventories": {**{key: self._texts[key] for key in sorted(keys - {None})}, **texts},
        }


def save(
    chain: Node, ctx: Context, epoch: int, step: int, restored: Restored, loader: Any = None
) -> dict[str, Any]:
    """Make a checkpoint. `loader` holds the settings that its step depends on, if there are any."""
    position = {"progress": None, "detour": detour_of(chain, ctx, restored)}
    if chain.traits.indexed:
        position = Course(chain, ctx, epoch, step, restored).saved(chain)
    state = {
        **fingerprint(chain, ctx),
        "details": details(chain),
        "schedule": schedule_of(chain),
        "layout": layout(chain, ctx),
        **position,
        "migrated": restored and restored["migrated"],
        "bookmarks": ctx.bookmarks.saved(),
        "loader": loader,
    }
    # torch.distributed.checkpoint needs the same keys in every state, however deep they are.
    return seal({"epoch": epoch, "step": step, "pipe": json.dumps(state, separators=(",", ":"))})


def contents(state: dict[str, Any]) -> dict[str, Any]:
    """Flatten a checkpoint of any version into one dict."""
    return {**state, **json.loads(state.get("pipe", "{}"))}


def detour_of(chain: Node, ctx: Context, restored: Restored) -> Detour | None:
    """Return the detour that a restored checkpoint needs on the current layout, if any."""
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
    """Check that `state` is intact and belongs to this chain, and return its position."""
    state, shape = unseal(state, "checkpoint"), None
    try:
        state = compare(state, "checkpoint", chain, ctx)
    except UsageError as error:
        if chain.traits.indexed and state.get("record"):
            shape = ChainShape.of(ElasticLayout(chain, ctx).ordered)
        elif allows_changes(chain):
            error.add_note(
                "allow_changes() needs an indexed chain. A checkpoint of release 0.1, and those "
                "of the rest of its pass, allow no change."
            )
        if not (shape and changes.could_be_change(state, chain, shape)):
            raise
    if shape:
        changes.check_change(state, chain, shape)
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
    restored = {name: state[name] for name in _POSITION}
    if shape or state.get("history"):
        restored |= {name: state[name] for name in _PAST} | {"is_changed": bool(shape)}
        # Replay now, so that errors come early and forked workers find the result.
        run = Course(chain, ctx, state["epoch"], state["step"], restored).run()
        if shape and shape.mix and not shape.mix.names:
            changes.check_past_weights(state, shape, math.inf if run.pass_index else run.done)
    return restored


def seal(state: dict[str, Any]) -> dict[str, Any]:
    """Add the version and a checksum: a damaged position would resume in the wrong place."""
    state = {**state, "version": VERSION}
    return {**state, "checksum": _checksum(state)}


def _checksum(state: dict[str, Any]) -> str:
    content: Any = {name: value for name, value in state.items() if name != "checksum"}
    if state["version"] < VERSION:
        content = migrations.checksummed(content)
    return f"{derive(json.dumps(content, sort_keys=True)):016x}"


def unseal(saved: Any, method: str) -> dict[str, Any]:
    """Check that `saved` is an intact result of `pipe.<method>()`, and return its contents."""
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
    return contents(saved)


def compare(saved: dict[str, Any], method: str, chain: Node, ctx: Context) -> dict[str, Any]:
    """Migrate the result of `unseal`, and check that it matches this chain."""
    if address := moved_from(saved.get("hub", {}), shards_of(chain)):
        raise UsageError(
            f"the {method} is of another version of a dataset on the Hub, whose files have changed "
            f"since. To go on with that version, read {address}"
        )
    state = migrations.upgrade(saved, chain, ctx)
    restored = (state["start"][2] if "start" in state else state) or {}
    has_history = restored.get("history") or restored.get("is_changed")
    rescheduled = None if has_history else with_schedule(chain, state["schedule"])
    ours = fingerprint(rescheduled or chain, ctx)
    changes.compare_calls(state["chain"], ours["chain"], method)
    if state["data"] != ours["data"]:
        raise UsageError(f"the {method} {changes.OTHER_DATA}")
    stages = (list(zip(ours["chain"], x, strict=True)) for x in (state["details"], details(chain)))
    changes.compare_details(next(stages), next(stages), method)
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
            + changes.WAY_OUT
        )
