"""The stages as release 0.1 had them, for the epochs that its checkpoints began."""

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
    """The stage that orders its items as `stage` did."""
    if (old := _OLD_STAGES.get(type(stage))) is None:
        return stage
    stage = old(**{f.name: getattr(stage, f.name) for f in fields(stage)})
    return replace(stage, by_default=False) if isinstance(stage, SplitByRank) else stage


class _OldShuffle(Shuffle):
    """Its windows had the buffer's size, over blocks in a plain random order."""

    def _input_context(self, ctx: Context) -> Context:
        return ctx


class _OldSplitByRank(SplitByRank):
    """A rank took the same range in every pass, and padded it."""

    def _input(self, ctx: Context) -> Plan:
        return self.upstream.plan(ctx)


class _OldMix(Mix):
    """Each pass started every input anew, unless the mix was indexed and had a length."""

    _restarts_streams = True

    @property
    def _restarts_inputs(self) -> bool:
        return not self.length


class _OldZip(Zip):
    """Each pass started an endless input anew."""

    def _stride(self, plan: Plan, length: int) -> int:
        return plan.length


class _OldRepeat(Repeat):
    """The turns of a stream were forks of one pass."""

    def _passes(self, ctx: Context, pass_index: int) -> Passes:
        return forked(ctx, pass_index)


class _OldLimitEpoch(LimitEpoch):
    """Each epoch of a stream started a pass of its own."""

    def _stream(self, ctx: Context, pass_index: int, state: Any) -> Iterator[Element]:
        done, inner = state or (0, None)
        elements = cycle(self.upstream, forked(ctx, pass_index), inner, self)
        return first_elements(elements, done, quota_of(self, ctx, self.n))


class _OldIterated(Iterated):
    """An iterable was not told the epoch."""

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
