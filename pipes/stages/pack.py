"""Rows of one length, filled with the tokens of several documents."""

from __future__ import annotations

import dataclasses
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise, repeat
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from .._util.arrays import Ints, divide
from .._util.threads import serial_torch
from ..core.field import FieldSpec
from ..core.lazy import MISSING, Computed, Lazy, Numbers, Record
from ..core.plan import Context, Plan, Rows
from ..errors import DataError, UsageError
from ..memory import pool
from .batch import Grouped
from .node import Node, Reordering, Stage, node
from .packing import Layout, Rule
from .placement import length_of, lengths_at
from .traits import Traits

_FIELDS = ("input_ids", "position_ids", "labels")
_IGNORED = -100  # the label that cross_entropy passes over
_MIN_BLOCKS = 64


@node
class Pack(Stage):
    name = "pack"
    is_fixed = True
    length: int
    field: str = "input_ids"
    mode: str = "best_fit"
    overflow: str = "split"
    pad_id: int = 0
    layout: Layout = dataclasses.field(repr=False, compare=False, kw_only=True)

    @classmethod
    def of(cls, documents: Node, rule: Rule, field: str, pad_id: int) -> Pack:
        spec = documents.traits.fields.get(field)
        if spec and spec.shape == ():
            raise UsageError(
                f"pack() needs documents, but each {field!r} is one number. Give read_tokens() the "
                "bos_id= or eos_id= that marks them, or cut rows with window=Window(n, stride=n)."
            )
        lengths = partial(lengths_at, documents, field)
        layout = Layout(rule, lengths, length_of(documents), documents.cache)
        if layout.empty:
            warnings.warn(
                f"pack() leaves out {layout.empty:,} document(s) without a token in {field!r}. "
                "Remove them with select(), or when you write the data.",
                stacklevel=5,
            )
        if documents.traits.closed:
            _warn_of_others(documents.traits.fields, field)
        return cls(documents, rule.length, field, rule.mode, rule.overflow, pad_id, layout=layout)

    def _traits(self) -> Traits:
        spec = FieldSpec(np.dtype(np.int64), (self.length,))
        return replace(self.upstream.traits, fields=dict.fromkeys(_FIELDS, spec), closed=True)

    def identity(self) -> int:
        return self.layout.identity()

    def reordering(self, ctx: Context) -> Reordering:
        return Reordering(self.call(), f"the documents {self.identity():x}")

    def on_numbers(self, numbered: Callable[[Node], Node]) -> Node:
        return _PackNumbers(numbered(self.upstream), self.length, layout=self.layout)

    def plan(self, ctx: Context) -> Plan:
        plan, count = self.upstream.plan(ctx), len(self.layout)

        def select(positions: Ints) -> Rows:
            passes, rows = divide(positions, count)
            pieces, bounds = self.layout.pieces(rows)
            documents = plan.select(np.repeat(passes * plan.length, np.diff(bounds)) + pieces[:, 0])
            return Rows.of(
                self._rows(documents, pieces, bounds.tolist()),
                ctx.keys(positions),
                lambda first: f"the row that starts with {documents.origin(first)}",
                bounds[:-1],
            )

        starts, each = self.layout.block_starts, plan.length / max(1, count)
        hints = replace(
            plan.hints.grouped(max(1, round(each))),
            nbytes=max(1, int(plan.hints.nbytes * each)),
            block=max(1, count // max(_MIN_BLOCKS, len(starts) - 1)),
            block_starts=starts if len(starts) > _MIN_BLOCKS else None,
        )
        return Plan(count, select, hints=hints)

    def _rows(self, documents: Rows, pieces: Ints, bounds: list[int]) -> Lazy:
        if isinstance(items := documents.items, Record):
            used = {n: values for n, values in items.fields.items() if n in (self.field, "labels")}
            documents = documents.with_items(Record(used, len(items)))
        return _Packed(documents, bounds, self, pieces)


def _warn_of_others(names: Iterable[Any], field: str) -> None:
    if others := [name for name in names if name not in (field, "labels")]:
        warnings.warn(
            f"pack() leaves out the fields {others}: rows hold only {field!r} and 'labels'. Do not "
            "read them, and turn a mask for the loss into labels of -100.",
            stacklevel=1,
        )


@dataclass(frozen=True)
class _Packed(Grouped):
    """Rows of the pieces between each two `bounds`. `samples` has the document of each."""

    by_field = True

    stage: Pack
    pieces: Ints

    def __iter__(self) -> Iterator[Any]:
        batches = self._arrays(range(len(self) + 1))
        return ({name: rows[0] for name, rows in batch.items()} for batch in batches)

    def stack(self) -> Any:
        return next(self.stacks([0, len(self)]))

    def stacks(self, bounds: Sequence[int]) -> Iterator[Any]:
        for batch in self._arrays(bounds):
            yield {name: torch.from_numpy(rows) for name, rows in batch.items()}

    def _arrays(self, cuts: Sequence[int]) -> Iterator[dict[str, Ints]]:
        """The batches of the rows between each two `cuts`."""
        length = self.stage.length
        documents = self._read(self.bounds[cuts[0]], self.bounds[cuts[-1]])
        ramp = np.arange(length)
        for first, stop in pairwise(cuts):
            batch = {name: pool.empty((stop - first, length), np.int64) for name in _FIELDS}
            spans = pairwise(self.bounds[first : stop + 1])
            for span, ids, positions, labels in zip(spans, *batch.values(), strict=True):
                at = 0
                for _ in range(*span):
                    tokens, targets = next(documents)
                    end = at + len(tokens)
                    ids[at:end] = tokens
                    labels[at:end] = ids[at:end] if targets is None else targets
                    labels[at] = _IGNORED  # or the document before would have to predict it
                    positions[at:end] = ramp[: end - at]
                    at = end
                ids[at:], positions[at:] = self.stage.pad_id, ramp[: length - at]
                labels[at:] = _IGNORED
            yield batch

    def _read(self, first: int, stop: int) -> Iterator[tuple[NDArray[Any], NDArray[Any] | None]]:
        """The tokens of each piece, and its labels if the document has its own."""
        items, field = self.samples.items.slice(first, stop), self.stage.field
        pairs: Iterable[tuple[Any, Any]]
        if isinstance(items, Record):
            own = items.fields["labels"].borrow() if "labels" in items.fields else repeat(None)
            pairs = zip(items.fields[field].borrow(), own, strict=False)
        else:
            pairs = map(self._pair, items)
        for number, (tokens, labels), (_, start, size, length) in zip(
            range(first, stop), pairs, self.pieces[first:stop].tolist(), strict=True
        ):
            tokens = self._checked(tokens, field, length, number)[start : start + size]
            if labels is None or labels is MISSING:
                yield tokens, None
            else:
                yield tokens, self._checked(labels, "labels", length, number)[start : start + size]

    def _pair(self, item: Mapping[str, Any]) -> tuple[Any, Any]:
        if len(item) > 1 + ("labels" in item) and not self.stage.upstream.traits.closed:
            _warn_of_others(item, self.stage.field)
        return item[self.stage.field], item.get("labels")

    def _checked(self, value: Any, name: str, length: int, number: int) -> NDArray[Any]:
        array = np.asarray(value)
        if array.shape != (length,) or array.dtype.kind not in "iu":
            raise DataError(
                f"{self.samples.origin(number)}: pack() needs {length} integers in {name!r}, one "
                f"for each token, but found {array.dtype} of shape {array.shape}. Store flat "
                "arrays of ids, and labels of the same length."
            )
        return array


@dataclass(frozen=True)
class _Row:
    """For `check`: the documents that start in a row, and one that stands for its place."""

    samples: Ints
    place: Ints


@node
class _PackNumbers(Pack):
    def _traits(self) -> Traits:
        return self.upstream.traits

    def _rows(self, documents: Rows, pieces: Ints, bounds: list[int]) -> Lazy:
        numbers, starts = np.asarray(documents.items.stack()), pieces[:, 1] == 0
        rows = [_Row(numbers[a:b][starts[a:b]], numbers[a : a + 1]) for a, b in pairwise(bounds)]
        return Computed(Numbers(np.arange(len(rows))), rows.__getitem__)


def flatten_packed(batch: Mapping[str, Any]) -> dict[str, Any]:
    """A batch of packed rows as one row, with the cumulative lengths that FlashAttention takes.

    It adds `cu_seq_lens_q` and `cu_seq_lens_k`, where documents start and the last one ends, and
    `max_length_q` and `max_length_k`. A row's padding counts as a document.

    Args:
        batch: What `pack(length).batch(size)` yields.

    >>> import shardpipes as sp
    >>> documents = sp.from_iterable([{"input_ids": [7] * n} for n in (3, 1, 4)])
    >>> batch = documents.pack(4).batch(2).map(sp.flatten_packed).peek()
    >>> batch["position_ids"].tolist(), batch["cu_seq_lens_q"].tolist(), batch["max_length_q"]
    ([[0, 1, 2, 0, 0, 1, 2, 3]], [0, 3, 4, 8], 4)
    """
    if not all(isinstance(batch.get(name), torch.Tensor) for name in _FIELDS):
        raise UsageError("flatten_packed takes batches of packed rows: put it after pack().batch()")
    flat = {name: batch[name].reshape(1, -1) for name in _FIELDS}
    positions = flat["position_ids"][0]
    with serial_torch():
        bounds = torch.cat([positions, positions.new_zeros(1)]).eq(0).nonzero()[:, 0].int()
        longest = int(bounds.diff().max())
    return {
        **batch,
        **flat,
        "cu_seq_lens_q": bounds,
        "cu_seq_lens_k": bounds,
        "max_length_q": longest,
        "max_length_k": longest,
    }
