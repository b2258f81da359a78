"""The methods of a pipe that plan its items from positions or from a small column."""

from __future__ import annotations

from collections.abc import Callable
from typing import Literal, TypeVar

from ._util.validate import check_choice, check_int
from .errors import UsageError
from .readers import ReaderMethods
from .stages.node import Node, Stage, rebase
from .stages.pack import Pack
from .stages.packing import Rule
from .stages.placement import fixed_part

P = TypeVar("P", bound="PlannedMethods")


class PlannedMethods(ReaderMethods):
    """The part of `Pipe` that packs samples, and keeps the chain indexed."""

    def pack(
        self: P,
        length: int,
        *,
        field: str = "input_ids",
        mode: Literal["best_fit", "concat"] = "best_fit",
        overflow: Literal["split", "truncate", "drop"] = "split",
        pad_id: int = 0,
    ) -> P:
        """Fill rows of `length` tokens with documents: `input_ids`, `position_ids` and `labels`.

        Positions restart with each document. Labels are the documents' own `labels`, or else their
        tokens, with -100 on padding and on each first token. The rows are the same in every pass.
        A model of transformers keeps the documents apart only with `use_cache=False`.

        Args:
            length: The tokens in a row.
            field: The field that holds each document's tokens.
            mode: "best_fit" cuts only documents that are longer than a row. "concat" joins them in
                their order and cuts anywhere.
            overflow: Whether such long documents go on in other rows, lose their ends, or are
                left out.
            pad_id: Fills what is left of a row.

        >>> import shardpipes as sp
        >>> documents = sp.from_iterable([{"input_ids": ids} for ids in ([1, 2, 3], [4, 5])])
        >>> for name, values in documents.pack(6).peek().items():
        ...     print(name, values.tolist())
        input_ids [1, 2, 3, 4, 5, 0]
        position_ids [0, 1, 2, 0, 1, 0]
        labels [-100, 2, 3, -100, 5, -100]
        """
        check_choice("mode", mode, "best_fit", "concat")
        check_choice("overflow", overflow, "split", "truncate", "drop")
        rule = Rule(check_int("length", length), mode, overflow)
        pad_id = check_int("pad_id", pad_id, 0)
        if length > 1 << 24:
            raise UsageError(f"length counts the tokens of one row, at most 2**24, not {length}")
        return self._planned("pack", lambda documents: Pack.of(documents, rule, field, pad_id))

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
