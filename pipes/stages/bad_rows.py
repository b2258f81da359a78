"""Lets stages that plan from a column follow a `decode` that skips rows which cannot be parsed.

An index knows those rows beforehand, so they are left out by position and the chain stays indexed.
"""

from __future__ import annotations

import logging
from dataclasses import replace

import numpy as np

from ..errors import DataError
from .decode import Decode
from .decode.bad_samples import error_limit
from .node import Node, linearize, rebase, rewrite
from .selection import Select
from .sources import Read


def without_bad_rows(chain: Node, method: str, replacing: bool) -> Node:
    """Remove known bad rows before the stage `method`.

    `replacing` is true if that stage can follow `on_error="replace"`.
    """

    def change(stage: Node) -> Node:
        if not isinstance(stage, Decode) or stage.on_error == "raise":
            return stage
        source, stages = linearize(stage.upstream)
        if not (isinstance(source, Read) and all(each.from_shards for each in stages)):
            return stage
        # The positions given to `select` count the rows that are replaced.
        if source.dataset.bad_rows is None or (stage.facts.replaces and method == "select"):
            return stage
        stage = replace(stage, upstream=rebase(_good_rows(source, stage), stages))
        may_fail = any((stage.fields or {}).values()) or (replacing and stage.facts.replaces)
        return stage if may_fail else replace(stage, on_error="raise")

    return rewrite(chain, change)


def _good_rows(source: Read, stage: Decode) -> Node:
    dataset = source.dataset
    assert dataset.bad_rows is not None
    if not len(bad := dataset.bad_rows()):
        return source
    found = f"{len(bad):,} of {len(dataset):,} samples are bad, from {dataset.describe(bad[0])} on"
    if len(bad) > error_limit(stage.max_errors, len(dataset)):
        raise DataError(f"{found}. Fix the data, or raise max_errors=.")
    logging.getLogger("shardpipes").warning("%s, and are left out", found)
    mask = np.ones(len(dataset), bool)
    mask[bad] = False
    return Select.of(source, "without_bad_rows()", mask)
