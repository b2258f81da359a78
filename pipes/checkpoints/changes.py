"""Decides which differences between a checkpoint and a chain are allowed changes."""

from __future__ import annotations

from itertools import zip_longest
from typing import Any

from ..errors import UsageError
from ..stages.node import Node, allows_changes
from ..stages.selection import Select
from .fingerprint import calls_of, details
from .history import ChainShape, calls_key
from .schedules import schedule_of

WAY_OUT = "or go on regardless with pipe.resume(epoch, step)."
OTHER_DATA = (
    "is of other data, or other fields of it. Read the same; or, if files or samples were added or "
    "dropped on purpose, add allow_changes() to the chain."
)

Stages = list[tuple[str, dict[str, str]]]
"""The call and the details of each stage."""


def compare_calls(saved: list[str], ours: list[str], method: str, holder: str = "it") -> None:
    for theirs, here in zip_longest(saved, ours, fillvalue="nothing"):
        if theirs != here:
            raise UsageError(
                f"the {method} is of another chain: {holder} has {theirs} where this has {here}. "
                f"Build the same chain, {_advice(theirs, here)}"
            )


def compare_details(saved: Stages, ours: Stages, method: str) -> None:
    for (_, theirs), (call, here) in zip(saved, ours, strict=True):
        for name in here.keys() & theirs.keys():
            if here[name] != theirs[name]:
                raise UsageError(
                    f"the {method} is of other data or other arguments: {call} differs in {name}. "
                    f"Build the same chain, {_advice(call)}"
                )


def _advice(*calls: str) -> str:
    if any(call.startswith("random_split(") and "key=" not in call for call in calls):
        return f"{WAY_OUT} A split survives a change of the data only with key=."
    is_selection = any(call.startswith(("select(", "where(")) for call in calls)
    return "or add allow_changes() to drop samples on purpose." if is_selection else WAY_OUT


def outline(chain: Node, shape: ChainShape) -> dict[str, Any]:
    """Count the fingerprint's stages in each input of the mix, and list the selecting stages."""
    counts = [[label, len(_compared(each.whole))] for label, each in shape.inputs.items()]
    selects = [n for n, stage in enumerate(_compared(chain)) if _may_change(stage)]
    return {"inputs": counts if shape.mix else [], "selects": selects}


def _may_change(stage: Node) -> bool:
    """Whether `stage` is a selection that may change between a checkpoint and its restore.

    A split without a key may not: it would move samples between training and validation.
    """
    if not isinstance(stage, Select):
        return False
    return "key=" in stage.text or not stage.text.startswith("random_split(")


def _compared(chain: Node) -> list[Node]:
    return [stage for stage in chain.nodes() if stage.facts.in_fingerprint]


def _by_input(stages: Stages, where: dict[str, Any], with_selects: bool) -> dict[Any, Stages]:
    """Group the stages by input of the mix. The stages after the mix have the key None."""
    labels = [label for label, count in where["inputs"] for _ in range(count)]
    found: dict[Any, Stages] = {None: []}
    for number, (label, stage) in enumerate(zip_longest(labels, stages)):
        is_mix = labels and number == len(labels)
        if not is_mix and (with_selects or number not in where["selects"]):
            found.setdefault(label, []).append(stage)
    return found


def could_be_change(state: dict[str, Any], chain: Node, shape: ChainShape) -> bool:
    """Tell whether a mismatch may be an allowed change, and so should be checked by input."""
    record, mix = state["record"], shape.mix
    if mix is None or "mix" not in record:
        return mix is None and "mix" not in record and allows_changes(chain)
    saved = state["schedule"]
    if saved["seed"] != mix.seed or bool(mix.names) != record["mix"]["has_names"]:
        return False
    added = len(mix.sources) - len(record["inputs"])
    has_cause = added > 0 or state["history"] or allows_changes(chain)
    return bool(mix.names or (added >= 0 and has_cause))


def check_change(state: dict[str, Any], chain: Node, shape: ChainShape) -> None:
    """Raise unless the chain differs only in its mix and, where that is allowed, in its data."""
    allowed = allows_changes(chain)
    saved, ours = (
        _by_input(list(zip(calls, keys, strict=True)), where, with_selects=not allowed)
        for calls, keys, where in [
            (state["chain"], state["details"], state["outline"]),
            (calls_of(chain, shape.ordered), details(chain), outline(chain, shape)),
        ]
    )
    for label in filter(saved.__contains__, ours):
        theirs, here = ([call for call, _ in each[label]] for each in (saved, ours))
        compare_calls(theirs, here, "checkpoint", "it" if label is None else f"its input {label!r}")
        compare_details(saved[label], ours[label], "checkpoint")
    latest = {n: x for r in (*state["history"], state["record"]) for n, x in r["inputs"].items()}
    for label in latest.keys() & shape.inputs.keys():
        if latest[label]["calls"] != calls_key(shape.inputs[label].whole):
            raise UsageError(
                f"the input {label!r} had other stages earlier in this run. Build it as it was, or "
                "give it a new name to start it anew."
            )
        if latest[label]["data"] != shape.data[label] and not allowed:
            raise UsageError(f"the checkpoint's input {label!r} {OTHER_DATA}")
    if stage := shape.obstacle():
        raise UsageError(
            f"the data or the mix has changed, but through {stage.call()} the restore cannot tell "
            f"which samples were used. Build the same chain, {WAY_OUT}"
        )


def check_past_weights(state: dict[str, Any], shape: ChainShape, done: float) -> None:
    """Raise if a mix without names has other weights than the checkpoint for its `done` items."""
    theirs, ours = state["schedule"], schedule_of(shape.ordered)
    assert ours is not None
    pasts = [
        [(start, _stripped(weights)) for start, weights in each["phases"] if start < max(1, done)]
        for each in (theirs, ours)
    ]
    is_wider = len(shape.inputs) > len(state["record"]["inputs"])
    if pasts[0] != pasts[1] or theirs["until"] != ours["until"] or (is_wider and not pasts[0]):
        raise UsageError(
            "the checkpoint is of another chain: its mix had other inputs or weights for the items "
            "that were already used. Give a new input the weight 0 up to there, in a schedule."
        )


def _stripped(weights: list[float]) -> list[float]:
    return weights if weights[-1] else _stripped(weights[:-1])
