"""The methods of a pipe that plan its items from positions or from a small column."""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeVar

from .readers import ReaderMethods
from .stages.node import Node, Stage, rebase
from .stages.placement import fixed_part

P = TypeVar("P", bound="PlannedMethods")


class PlannedMethods(ReaderMethods):
    """The part of `Pipe` that packs samples, and keeps the chain indexed."""

    def _planned(self: P, method: str, make: Callable[[Node], Stage], replacing: bool = False) -> P:
        """Add what `make` builds on the samples. Stages typed before the reader follow.

        What it plans belongs in a field of the stage, which workers and copies then get as it is.
        """
        fixed, later = fixed_part(self._chain, method, replacing)
        stage = make(fixed)
        chain = rebase(stage, later)
        for each in chain.nodes():
            _ = each.details  # before its functions run
        return type(self)(chain, (*self._calls, stage.call()))._following([self], False)
