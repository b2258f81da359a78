"""JSON Lines files as a dataset, or as a stream if they are compressed."""

from __future__ import annotations

import os
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import islice
from typing import Any, Literal

import numpy as np

from ..._util.arrays import Ints, starts_of
from ..._util.randomness import derive
from ..._util.threads import ordered_map
from ..._util.validate import check_choice
from ...core.bad import BAD
from ...core.dataset import Column, Dataset, Streamed
from ...core.field import FieldSpec
from ...errors import DataError, UsageError
from ...storage import Shard
from ...storage.shard import is_command, is_local
from ..compressed import open_inflated
from .columns import JsonColumn, LineReader
from .index import (
    Summary,
    bad_rows_of,
    dtype_of,
    is_compressed,
    open_index,
    summary_of,
)
from .lines import bad_line, lines, parse

_FIRST_LINES = 64
_REMOTE_SCANS = 16


def open_jsonl(
    shards: Sequence[Shard],
    fields: Sequence[str] | None = None,
    *,
    index: bool | Literal["auto"] = "auto",
) -> Dataset | Streamed:
    """The lines of these files as samples. Without `index`, they are streamed."""
    check_choice("index", index, "auto", True, False)
    why = "" if index else "Leave out index=False."
    if index == "auto" and (first := next(filter(is_compressed, shards), None)):
        why = f"{first.path} is compressed. Unpack it, or pass index=True to have that done."
    if first := next(filter(is_command, shards), None):
        why = f"{first.path} can only be streamed. Save its output to a file."
    if why:
        if index is True:
            raise UsageError(f"index=True is impossible: {why}")
        return Streamed(shards, partial(_stream, fields=fields), why, _object_fields(shards[0]))

    summaries = _summaries(shards)
    kinds: dict[str, Counter[str]] = defaultdict(Counter)
    for summary in summaries:
        for name, counts in summary.fields.items():
            kinds[name].update(counts)
    starts = starts_of([summary.rows for summary in summaries])
    bad = sum(summary.bad for summary in summaries)
    table = LineReader(shards, starts, len(fields or kinds))
    if bad and not kinds:  # without a column, nothing else would read the bad lines and raise
        JsonColumn(table, "", FieldSpec(ragged=True)).read(np.arange(starts[-1]))
    dtypes = {name: dtype_of(counts, int(starts[-1]) - bad) for name, counts in kinds.items()}
    columns: dict[str, Column] = {
        name: JsonColumn(
            table, name, FieldSpec(ragged=True) if dtype is None else FieldSpec(dtype, ())
        )
        for name, dtype in dtypes.items()
    }
    identity = derive("jsonl", *(summary.checksum for summary in summaries))
    damaged = [(shards[n], starts[n]) for n, summary in enumerate(summaries) if summary.bad]
    bad_rows = partial(_bad_rows, damaged)
    return Dataset(
        shards, starts, columns, identity=identity, has_bad_samples=bool(bad), bad_rows=bad_rows
    )


def _bad_rows(damaged: Sequence[tuple[Shard, int]]) -> Ints:
    found = [first + bad_rows_of(shard) for shard, first in damaged]
    return np.concatenate([np.empty(0, np.int64), *found])


def _object_fields(shard: Shard) -> dict[str, FieldSpec]:
    """Find the fields that hold objects in the first lines, so that batches keep those whole."""
    if is_command(shard):  # a command is not run just to look
        return {}
    try:
        rows = list(islice(_stream(shard, None), _FIRST_LINES))
    except DataError:  # it is raised when this file is read
        return {}
    names = (name for row in rows for name, value in row.items() if type(value) is dict)
    return dict.fromkeys(names, FieldSpec(whole_dicts=True))


def _summaries(shards: Sequence[Shard]) -> list[Summary]:
    # Ranks start at different files, so that they share the work of indexing.
    cut = os.getpid() * 7919 % len(shards)
    turned, threads = [*shards[cut:], *shards[:cut]], 0 if is_local(shards[0]) else _REMOTE_SCANS
    found = list(ordered_map(lambda shard: summary_of(open_index(shard)), turned, threads))
    return found[-cut:] + found[:-cut]


def _stream(shard: Shard, fields: Sequence[str] | None) -> Iterator[dict[Any, Any]]:
    unseen, row = set(fields or ()), None
    with open_inflated(shard) as stream:
        for _, number, line in lines(stream, shard.path):
            try:
                row = parse(line)
            except ValueError as cause:
                yield {BAD: bad_line(shard.path, number, cause)}
                continue
            if unseen:
                unseen -= row.keys()
            yield row if fields is None else {name: row[name] for name in fields if name in row}
    if fields and row is not None and unseen == set(fields):
        raise UsageError(f"{shard.path} has no field {fields[0]!r}; choose from {list(row)}")
