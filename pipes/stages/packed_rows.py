"""Fills the rows that `pack` has planned with tokens, positions and labels."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice, pairwise
from typing import Any

import numpy as np
import torch
from torch.utils.data import default_collate
from torch.utils.data._utils.collate import default_collate_fn_map

from .._util.arrays import Ints
from ..core.collate import to_tensor
from ..core.field import FieldSpec
from ..core.tokens import IGNORED, boundaries, starts_in, with_boundaries
from ..errors import DataError, UsageError
from ..memory import pool
from .batch import Grouped
from .documents import Document, DocumentReader, RecentDocuments

FIELDS = ("input_ids", "position_ids", "labels")


class _Row(dict[str, Any]):
    """A packed row. A DataLoader that batches such rows adds their boundaries, as `batch` does."""


def _collate_rows(rows: list[_Row], **_: Any) -> Any:
    lists = {name: [row[name] for row in rows] for name, v in rows[0].items() if type(v) is list}
    arrays = default_collate([{n: v for n, v in row.items() if n not in lists} for row in rows])
    return with_boundaries(arrays | lists)


default_collate_fn_map[_Row] = _collate_rows  # torch's documented way to extend default_collate


@dataclass(frozen=True)
class RowFormat:
    """The arguments of `pack` that decide what a row holds."""

    length: int
    pad_id: int
    shift: bool
    multiple: int
    keep: tuple[str, ...]
    arrays: Mapping[str, FieldSpec]
    reader: DocumentReader
    is_parsed: bool
    """Whether a document must be read whole to get a piece of it."""


@dataclass(frozen=True)
class PackedRows(Grouped):
    """Lazy packed rows. `bounds` delimits their pieces; `samples` has each piece's document."""

    by_field = True

    form: RowFormat
    pieces: Ints
    """For each piece: its document's position, its offset, its size, and the document's length."""
    recent: RecentDocuments

    def __iter__(self) -> Iterator[Any]:
        for batch, _ in self._batches(range(len(self) + 1)):
            yield _Row({name: rows[0] for name, rows in batch.items()})

    def stack(self) -> Any:
        return next(self.stacks([0, len(self)]))

    def stacks(self, bounds: Sequence[int], fields: int = 1) -> Iterator[Any]:
        for batch, starts in self._batches(bounds):
            tensors = {n: to_tensor(rows) for n, rows in batch.items() if type(rows) is not list}
            yield batch | tensors | boundaries(np.array(starts))

    def _batches(self, cuts: Sequence[int]) -> Iterator[tuple[dict[str, Any], list[int]]]:
        """Yield a batch for each pair of adjacent `cuts`, with its documents' start offsets."""
        form = self.form
        specs, ramp = form.arrays, np.arange(form.length)
        listed = [name for name in form.keep if name not in specs]
        documents = self._documents(self.bounds[cuts[0]], self.bounds[cuts[-1]])
        for first, stop in pairwise(cuts):
            bounds = self.bounds[first : stop + 1]
            found = list(islice(documents, bounds[-1] - bounds[0]))
            batch: dict[str, Any] = {
                name: pool.empty((stop - first, *(spec.shape or ())), np.dtype(spec.dtype))
                for name, spec in specs.items()
            }
            flat = {name: rows.reshape(-1, *rows.shape[2:]) for name, rows in batch.items()}
            pieces = self.pieces[bounds[0] : bounds[-1], 1:].tolist()
            self._check(found, pieces, bounds[0])
            starts = self._fill(flat, found, pieces, np.diff(bounds).tolist(), ramp)
            for name in listed:
                values = (document.kept[name] for document in found)
                batch[name] = [list(islice(values, b - a)) for a, b in pairwise(bounds)]
            yield batch, starts

    def _fill(
        self,
        flat: dict[str, Any],
        documents: list[Document],
        pieces: list[list[int]],
        counts: list[int],
        ramp: Ints,
    ) -> list[int]:
        """Write `counts[i]` pieces into row `i`.

        Return the start offset of each piece and each run of padding, followed by the total length.
        """
        form, starts, at = self.form, [], 0
        ids, positions, labels, *others = flat.values()
        shift, per_token = form.shift, form.reader.per_token
        for values in others:
            values.fill(0)
        own: list[tuple[int, int, Any]] = []  # spans whose labels differ from their tokens
        pairs = zip(documents, pieces, strict=True)
        for row, count in enumerate(counts, 1):
            for document, (start, size, length) in islice(pairs, count):
                tokens = document.tokens if size == length else document.tokens[start:][:size]
                filled, end = at + len(tokens), at + size
                ids[at:filled], positions[at:end] = tokens, ramp[:size]
                if (
                    shift
                    or filled < end
                    or document.labels is not document.tokens
                    or document.masks
                ):
                    ids[filled:end] = form.pad_id
                    own.append((at, end, document.labels_of(start + shift, start + shift + size)))
                for name in per_token:
                    flat[name][at:filled] = document.kept[name][start : start + size]
                starts.append(at)
                at = end
            if at < (end := row * form.length):
                ids[at:end], positions[at:end] = form.pad_id, ramp[: end - at]
                own.append((at, end, ramp[:0]))
                starts.append(at)
                at = end
        labels[:] = ids
        for first, end, targets in own:
            labels[first : first + len(targets)] = targets
            if first + len(targets) < end:
                labels[first + len(targets) : end] = IGNORED
        if not shift:
            labels[starts] = IGNORED  # a piece must not predict the next one's first token
        return [*starts, at]

    def _documents(self, first: int, stop: int) -> Iterator[Document]:
        form, long = self.form, []
        if form.is_parsed:
            long = (first + np.flatnonzero(self.pieces[first:stop, 3] > form.length)).tolist()
        for number in (*long, stop):
            if first < number:
                yield from form.reader.read(self.samples.slice(first, number))
            if number < stop:
                yield self.recent.get(self.pieces.item(number, 0), self.samples, number)
            first = number + 1

    def _check(self, documents: list[Document], pieces: list[list[int]], first: int) -> None:
        """Raise for a length that differs from the plan, or a cut document that has images."""
        multiple = self.form.multiple
        for number, (document, (_, size, length)) in enumerate(zip(documents, pieces, strict=True)):
            if not 0 <= length - len(document.tokens) < multiple:
                raise DataError(
                    f"{self.samples.origin(first + number)}: pack() planned for {length} tokens, "
                    f"but found {len(document.tokens)}. Correct what lengths= names."
                )
            for name, value in document.kept.items() if size < length else ():
                if (
                    isinstance(value, list)
                    and value
                    and not isinstance(value[0], str | float | int)
                ):
                    raise DataError(
                        f"{self.samples.origin(first + number)} must be cut, but pack() cannot "
                        f"tell which of its {name!r} belong to which part. Use mode='best_fit' "
                        "with longer rows, or with overflow='drop'."
                    )


def flatten_packed(batch: Mapping[str, Any]) -> dict[str, Any]:
    """A batch of packed rows as one row, as some variable-length kernels need it.

    `max_length_q`, `max_length_k` and `use_cache` become Python values, which a model reads
    without waiting for the GPU. Kept lists are joined into one.

    Args:
        batch: What `pack(length).batch(size)` yields.

    >>> import shardpipes as sp
    >>> documents = sp.from_iterable([{"input_ids": [7] * n} for n in (3, 1, 4)])
    >>> batch = documents.pack(4).batch(2).map(sp.flatten_packed).peek()
    >>> batch["position_ids"].tolist(), batch["cu_seq_lens_q"].tolist(), batch["max_length_q"]
    ([[0, 1, 2, 0, 0, 1, 2, 3]], [0, 3, 4, 8], 4)
    """
    if not all(isinstance(batch.get(name), torch.Tensor) for name in FIELDS):
        raise UsageError("flatten_packed takes batches of packed rows: put it after pack().batch()")
    flat, shape = dict(batch), batch["input_ids"].shape
    for name, rows in batch.items():
        if isinstance(rows, torch.Tensor) and rows.shape[:2] == shape:
            flat[name] = rows.flatten(0, 1)[None]
        elif isinstance(rows, list) and all(isinstance(row, list) for row in rows):
            flat[name] = [[value for row in rows for value in row]]
    return flat | boundaries(starts_in(batch["position_ids"]), as_tensors=False)
