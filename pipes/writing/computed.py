"""Chains that run a model on groups of samples, as the writer's input.

A model is slow, so no sample is computed twice. Its results differ by rounding from one device to
the next, so a write that resumes compares them within a tolerance.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from .._util.arrays import place, starts_of
from ..core.lazy import MISSING
from ..core.plan import Context
from ..formats.paged.pages import PagedFiles
from ..formats.paged.reader import assemble
from ..formats.paged.shard import Footer
from ..stages.batch import Unbatch, batcher
from ..stages.map_batches import DEFAULT_SIZE, MapBatches
from ..stages.node import Node
from .encoding import SampleNumber, with_origin
from .inputs import ChainSource, Columns, Piece, snapshot, spread
from .transaction import Transaction, other_input
from .values import FieldError, as_array
from .workers import worker_map

_FEWEST_EXAMPLES, _MOST_EXAMPLES, _SAMPLES_AN_EXAMPLE = 8, 64, 128
_FEWEST_SHARDS = 32  # so that all ranks have work, and a crash loses little
_TOLERANCE = 0.05  # of a field's norm; bfloat16 on another GPU stays well within it


def group_size(chain: Node) -> int:
    """Return how many samples the chain's batch functions take at a time, or 0 if it has none."""
    sizes = [stage.size or DEFAULT_SIZE for stage in chain.nodes() if isinstance(stage, MapBatches)]
    return _batch_size(chain) or max(sizes, default=0)


def _batch_size(chain: Node) -> int:
    """Return the batch size of a `batch().map().unbatch()`, whose batches are computed whole."""
    ends = (stage for stage in chain.nodes() if isinstance(stage, Unbatch))
    makers = (batcher(end.upstream) for end in ends if any(s.functions for s in end.nodes()))
    return max((maker.size for maker in makers if maker), default=0)


class ComputedSource(ChainSource):
    """A source that is computed in whole groups, and reuses its examples when writing shards."""

    def __init__(self, chain: Node, epoch: int, identity: str) -> None:
        self.group = group_size(chain)
        super().__init__(chain, epoch, identity=identity)
        self._known: dict[int, Any] = {}

    def _context(self) -> Context:
        return replace(super()._context(), batch_size=self.group, fixed_groups=True)

    def compute_examples(self, workers: int) -> None:
        most = min(max(self.count // _SAMPLES_AN_EXAMPLE, _FEWEST_EXAMPLES), _MOST_EXAMPLES)
        first_batch = range(min(_batch_size(self._chain), self.count))
        ids = sorted(first_batch or spread(self.count, most))
        if ids:
            with worker_map(_KeptExamples(ids), self, min(workers, 1)) as computed:
                (samples,) = computed([Piece(self, 0, len(ids))])
            self._known = dict(zip(ids, samples, strict=True))

    def examples(self) -> Iterator[Piece]:
        return (Piece.of([sample], number) for number, sample in self._known.items())

    def read(self, start: int, stop: int) -> tuple[Columns, Iterable[Any] | None]:
        others = [number for number in range(start, stop) if number not in self._known]
        if len(others) == stop - start:
            return super().read(start, stop)
        computed = iter(self.samples_at(np.array(others)) if others else ())
        return {}, [
            self._known[n] if n in self._known else next(computed) for n in range(start, stop)
        ]

    def shard_size(self, wanted: int) -> int:
        """Choose a shard size that is a power of two of whole groups.

        It then stays the same when rounding changes the sizes of some samples.
        """
        groups = min(wanted, self.count // _FEWEST_SHARDS) // self.group
        if not groups and wanted < self.group and not _batch_size(self._chain):
            return 1 << wanted.bit_length() - 1
        return self.group << max(groups, 1).bit_length() - 1


class _KeptExamples:
    def __init__(self, ids: list[int]) -> None:
        self._ids = ids

    def __call__(self, piece: Piece, current: SampleNumber) -> list[Any]:
        assert isinstance(piece.source, ChainSource)
        with with_origin(piece, current):
            return list(map(snapshot, piece.source.samples_at(np.array(self._ids))))


def check_finished(
    transaction: Transaction,
    finished: Mapping[int, Footer],
    per_shard: int,
    examples: Mapping[int, Mapping[str, Any]],
) -> None:
    """Raise unless the recomputed examples roughly equal their stored values in finished shards."""
    ids = np.array([number for number in examples if number // per_shard in finished], np.int64)
    footers = {number: finished[number] for number in sorted({*(ids // per_shard).tolist()})}
    sizes = {transaction.marker.name(number): f.entry.size for number, f in footers.items()}
    if not sizes or len(shards := transaction.output.shards(sizes)) < len(sizes):
        return
    entries, schema = [f.entry for f in footers.values()], next(iter(footers.values())).schema
    dataset = assemble(PagedFiles([*shards.values()], entries, schema.page), schema, entries, None)
    shard, row = place(per_shard * np.array([*footers]), ids)
    rows = starts_of([entry.count for entry in entries])[shard] + row
    for name, values in dataset.take(rows, rows.astype(np.uint64)).fields.items():
        if not _about_equal(values, [examples[n].get(name, MISSING) for n in ids.tolist()]):
            raise other_input(transaction.output, f"other values of {name!r}")


def _about_equal(stored: Iterable[Any], computed: Iterable[Any]) -> bool:
    """Whether stored and recomputed values are equal up to rounding.

    Floats are compared by their norm. Some classes, tokens or texts may differ too.
    """
    error = norm = 0.0
    differing: list[float] = []
    for old, new in zip(stored, computed, strict=True):
        try:
            a, b = as_array(old), as_array(new)
        except FieldError:
            differing += [old != new] if isinstance(old, str) else []
            continue
        if a.shape != b.shape:
            differing.append(1)
        elif a.dtype.kind in "biu":
            differing.append(np.count_nonzero(a != b) / max(a.size, 1))
        else:
            a, b = (
                np.nan_to_num(each.astype(np.complex128), posinf=0, neginf=0) for each in (a, b)
            )
            error, norm = error + abs(np.vdot(a - b, a - b)), norm + abs(np.vdot(a, a))
    return error <= _TOLERANCE**2 * norm and 2 * sum(differing) <= len(differing)
