"""The stages of release 0.1, used to finish the epochs that its checkpoints began."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import fields, replace
from typing import Any

from ..core.plan import Context, Element, Plan
from ..stages.cycles import Passes, cycle, forked, quota_of
from ..stages.limit import LimitEpoch, Repeat, first_elements
from ..stages.mix import Mix
from ..stages.node import Node
from ..stages.shuffle import Shuffle
from ..stages.sources import Iterated
from ..stages.split import SplitByRank
from ..stages.zip import Zip


def old_stage(stage: Node) -> Node:
    """Convert a stage to one that orders its items as in release 0.1."""
    if (old := _OLD_STAGES.get(type(stage))) is None:
        return stage
    stage = old(**{f.name: getattr(stage, f.name) for f in fields(stage)})
    return replace(stage, by_default=False) if isinstance(stage, SplitByRank) else stage


class _OldShuffle(Shuffle):
    """The old shuffle: windows of the buffer's size, over blocks in a plain random order."""

    def _input_context(self, ctx: Context) -> Context:
        return ctx


class _OldSplitByRank(SplitByRank):
    """The old split: a rank takes the same range in every pass, and pads it."""

    def _input(self, ctx: Context) -> Plan:
        return self.upstream.plan(ctx)


class _OldMix(Mix):
    """The old mix: each pass restarts every input, unless the mix is indexed and has a length."""

    _restarts_streams = True

    @property
    def _restarts_inputs(self) -> bool:
        return not self.length


class _OldZip(Zip):
    """The old zip: each pass restarts an endless input."""

    def _stride(self, plan: Plan, length: int) -> int:
        return plan.length


class _OldRepeat(Repeat):
    """The old repeat: the repetitions of a stream are forks of one pass."""

    def _passes(self, ctx: Context, pass_index: int) -> Passes:
        return forked(ctx, pass_index)


class _OldLimitEpoch(LimitEpoch):
    """The old `limit_epoch`: each epoch of a stream starts a new pass."""

    def _stream(self, ctx: Context, pass_index: int, state: Any) -> Iterator[Element]:
        done, inner = state or (0, None)
        elements = cycle(self.upstream, forked(ctx, pass_index), inner, self)
        return first_elements(elements, done, quota_of(self, ctx, self.n))


class _OldIterated(Iterated):
    """The old iterable source, which does not tell the iterable the epoch."""

    def _of_pass(self, pass_index: int) -> Iterable[Any]:
        return self.items


_OLD_STAGES: dict[type[Node], type[Node]] = {
    old.__bases__[0]: old
    for old in (
        _OldShuffle,
        _OldSplitByRank,
        _OldMix,
        _OldZip,
        _OldRepeat,
        _OldLimitEpoch,
        _OldIterated,
    )
}
