"""The stage `pack`, which plans fixed-length rows from pieces of documents."""

from __future__ import annotations

import dataclasses
import logging
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .._util.arrays import Ints, divide, starts_of
from .._util.digest import digest_whole
from .._util.randomness import derive
from ..core.field import UNKNOWN, FieldSpec
from ..core.lazy import Computed, Lazy, Numbers
from ..core.plan import Context, Plan, Rows
from ..core.tokens import IGNORED
from ..errors import UsageError
from .documents import Document, DocumentReader, RecentDocuments, per_token_fields
from .fixed_input import length_of, lengths_at, read_at, values_of
from .node import Node, Stage, node
from .packed_rows import FIELDS, PackedRows, RowFormat
from .packing import PackLayout, Rule
from .segments import segment_starts, selections
from .sources import cache_of
from .traits import Facts, Traits

_MIN_BLOCKS = 64
_PROBES = 16  # documents that are read to infer the fields
_ROWS_AT_ONCE = 256
_ROWS_PLANNED = 1 << 14
_UNPLANNED: Any = None
_log = logging.getLogger("shardpipes")


@node
class Pack(Stage):
    """Packs documents into rows. Its layout counts in units of `multiple` tokens."""

    name = "pack"
    facts = Facts(fixed=True)
    length: int
    field: str = "input_ids"
    mode: str = "best_fit"
    overflow: str = "split"
    pad_id: int = 0
    keep: tuple[str, ...] = ()
    shift: bool = False
    multiple: int = 1
    layout: PackLayout = dataclasses.field(default=_UNPLANNED, repr=False, compare=False)
    reader: DocumentReader = dataclasses.field(default=_UNPLANNED, repr=False, compare=False)
    unlabelled: Ints = dataclasses.field(
        default_factory=lambda: np.empty(0, np.int64), repr=False, compare=False
    )
    """The rows of the layout that are left out, since none of their tokens has a label."""
    has_prompts: bool = dataclasses.field(default=False, repr=False, compare=False)
    """Whether long documents have prompts, so that rows were checked for having no labels."""
    lengths: Any = dataclasses.field(default=None, repr=False, compare=False)
    dropped: Ints | None = dataclasses.field(default=None, repr=False, compare=False)
    """The sorted indexes of documents that were dropped after their rows were planned."""

    def planned(self, lengths: Any, may_truncate: bool) -> Pack:
        """Return a copy of this stage with its rows planned.

        Args:
            lengths: The field or the values that tell the documents' lengths, if any do.
            may_truncate: Truncate long documents, if splitting would part answers from questions.
        """
        self._check_fields()
        stage = replace(self, lengths=lengths)._with_layout(self.overflow, {})._with_kept_fields()
        if stage.layout.empty:
            message = "pack() leaves out %d document(s) without a token in %r"
            _log.warning(message, stage.layout.empty, self.field)
        if not stage._cuts_prompts():
            return stage
        if may_truncate and self.mode == "best_fit":
            stage = replace(stage, layout=stage.layout.varied("truncate"))
        stage, cut = stage._without_unlabelled_rows()
        if len(stage.unlabelled) == len(stage.layout):
            raise UsageError(
                f"no document has a label within its first {self.length} tokens. Pack longer rows."
            )
        if stage.layout.rule.overflow == "truncate":
            message = "pack() truncates %d document(s) to %d tokens; %d keep no label, and go"
            _log.warning(message, cut, self.length, len(stage.unlabelled))
        return stage

    def replanned(
        self, documents: Node, overflow: str, prompts: bool, lost: dict[int, Ints]
    ) -> Pack:
        """Plan this stage on other documents, with the decisions of an earlier `planned`.

        Args:
            lost: The lengths of documents that cannot be read, by the first of each run of them.
        """
        stage = replace(self, upstream=documents, unlabelled=self.unlabelled[:0])
        stage = stage._with_layout(overflow, lost)
        return stage._without_unlabelled_rows()[0] if prompts else stage

    def _with_layout(self, overflow: str, known: dict[int, Ints]) -> Pack:
        documents = self.upstream
        units = partial(_units, lengths_from(documents, self.field, self.lengths), self.multiple)
        if (selects := selections(documents)) is None:
            cuts = np.array([0, length_of(documents)])
        else:
            cuts = segment_starts(next(documents.nodes()), selects)
        rule = Rule(self.length // self.multiple, self.mode, overflow)
        lengths_of = partial(_patched, units, known) if known else units
        return replace(self, layout=PackLayout(rule, lengths_of, cuts, lambda: cache_of(documents)))

    def runs(self) -> tuple[list[int], list[int], list[int]]:
        """For each independently packed run of documents, give its start, row count and key."""
        firsts, starts, keys = self.layout.runs()
        return firsts, np.diff(starts - self.unlabelled.searchsorted(starts)).tolist(), keys

    def rows_with(self, documents: NDArray[np.bool_]) -> NDArray[np.bool_]:
        """Find the rows that hold any of the documents in the mask `documents`."""
        found = np.empty(len(self.layout), bool)
        for at in range(0, len(found), _ROWS_PLANNED):
            pieces, bounds = self.layout.pieces(np.arange(at, min(at + _ROWS_PLANNED, len(found))))
            found[at : at + _ROWS_PLANNED] = np.diff(starts_of(documents[pieces[:, 0]])[bounds]) > 0
        return np.delete(found, self.unlabelled)

    def _check_fields(self) -> None:
        traits = self.upstream.traits
        if traits.fields.get(self.field, UNKNOWN).shape == ():
            raise UsageError(
                f"pack() needs documents, but each {self.field!r} is one number. Give "
                "read_tokens() the bos_id= or eos_id= that marks them, or cut rows with "
                "window=Window(n, stride=n)."
            )
        if unknown := list(filter(traits.lacks, self.keep)):
            raise UsageError(f"keep names {unknown[0]!r}; choose from {sorted(traits.fields)}")
        if taken := [name for name in self.keep if name in FIELDS]:
            raise UsageError(f"pack() makes {taken[0]!r} itself; leave it out of keep")

    def _with_kept_fields(self) -> Pack:
        stage = replace(self, reader=DocumentReader(self.field, self.keep))
        stage.reader.labelling(self.upstream.traits.fields)
        if not self.keep:
            return stage
        documents = stage._probe(np.arange(min(len(self.layout), _PROBES)))
        per_token = per_token_fields(documents, self.keep)
        return replace(stage, reader=replace(stage.reader, per_token=per_token))

    def _probe(self, rows: Ints) -> list[Document]:
        """Read a few of the documents in these rows."""
        if not len(rows):
            return []
        ids = np.unique(self.layout.pieces(rows)[0][:, 0])
        samples = self.upstream.plan(Context()).select(ids[:: -(-len(ids) // _PROBES)])
        return list(self.reader.read(samples))

    def _cuts_prompts(self) -> bool:
        """Whether a probe finds prompts in the documents that are longer than a row."""
        traits = self.upstream.traits
        if traits.closed and not self.reader.labelling(traits.fields):
            return False
        rows = next(filter(len, self.layout.rows_of_cut_documents()), np.empty(0, np.int64))
        return any(document.has_prompt for document in self._probe(rows))

    def _without_unlabelled_rows(self) -> tuple[Pack, int]:
        """Leave out the rows without labels, whose loss would be NaN.

        Also return how many rows hold no whole document.
        """
        candidates = np.concatenate(list(self.layout.rows_of_cut_documents()))
        plan, recent = self.upstream.plan(Context()), RecentDocuments(self.reader)
        has_labels = []
        for at in range(0, len(candidates), _ROWS_AT_ONCE):
            rows = candidates[at : at + _ROWS_AT_ONCE]
            items = self._select(plan, recent, np.zeros_like(rows), rows)[0]
            has_labels += [(row["labels"] != IGNORED).any() for row in items]
        unlabelled = candidates[~np.array(has_labels, bool)]
        return replace(self, unlabelled=unlabelled, has_prompts=True), len(candidates)

    def _traits(self) -> Traits:
        fields = dict.fromkeys(self.keep, FieldSpec(ragged=True)) | self.arrays
        return replace(self.upstream.traits, fields=fields, closed=True, packed=True)

    @property
    def arrays(self) -> dict[str, FieldSpec]:
        """The fields of a row that have a value for each token."""
        specs = dict.fromkeys(FIELDS, FieldSpec(np.dtype(np.int64), ())) | {**self.reader.per_token}
        return {n: replace(s, shape=(self.length, *(s.shape or ()))) for n, s in specs.items()}

    def identity(self) -> int:
        key = self.layout.identity()
        return derive(key, digest_whole(self.unlabelled)) if len(self.unlabelled) else key

    def plan(self, ctx: Context) -> Plan:
        plan, count = self.upstream.plan(ctx), len(self.layout) - len(self.unlabelled)
        recent = RecentDocuments(self.reader)
        gaps = self.unlabelled - np.arange(len(self.unlabelled))

        def select(positions: Ints) -> Rows:
            passes, rows = divide(positions, count)
            rows = rows + gaps.searchsorted(rows, "right")
            items, documents, bounds = self._select(plan, recent, passes, rows)
            return documents.grouped(items, ctx.keys(positions), bounds, "row")

        starts, each = self.layout.block_starts, plan.length / max(1, count)
        starts = np.unique(starts - self.unlabelled.searchsorted(starts))
        hints = replace(
            plan.hints.grouped(max(1, round(each))),
            nbytes=max(1, int(plan.hints.nbytes * each)),
            stored_bytes=max(1, int(plan.hints.stored_bytes * each)),
            block=max(1, count // max(_MIN_BLOCKS, len(starts) - 1)),
            block_starts=starts if len(starts) > _MIN_BLOCKS else None,
        )
        return Plan(count, select, hints=hints)

    def _select(
        self, plan: Plan, recent: RecentDocuments, passes: Ints, rows: Ints
    ) -> tuple[Lazy, Rows, Ints]:
        """Plan some rows. Also return each piece's document, and each row's range of pieces."""
        pieces, bounds = self.layout.pieces(rows)
        if self.dropped is not None:
            after = self.dropped.searchsorted(pieces[:, 0], "right")
            stays = after == self.dropped.searchsorted(pieces[:, 0])
            pieces, bounds = pieces[stays], starts_of(stays)[bounds]
        pieces[:, 0] += np.repeat(passes * plan.length, np.diff(bounds))
        pieces[:, 1:] *= self.multiple
        documents = plan.select(pieces[:, 0].copy())
        return self._rows(documents, pieces, bounds.tolist(), recent), documents, bounds

    def _rows(
        self, documents: Rows, pieces: Ints, bounds: list[int], recent: RecentDocuments
    ) -> Lazy:
        return PackedRows(self.reader.narrowed(documents), bounds, self._form, pieces, recent)

    @cached_property
    def _form(self) -> RowFormat:
        is_parsed = self.upstream.traits.fields.get(self.field, UNKNOWN).dtype is None
        options = self.length, self.pad_id, self.shift, self.multiple, self.keep
        return RowFormat(*options, self.arrays, self.reader, is_parsed)


def lengths_from(documents: Node, field: str, lengths: Any) -> Callable[[Ints], Any]:
    if lengths is None:
        return partial(lengths_at, documents, field)
    if not isinstance(lengths, str):
        return partial(np.take, values_of(documents, lengths))
    while (
        documents.facts.one_to_one
    ):  # maps may create the tokens, so each length is checked on use
        (documents,) = documents.inputs
    return partial(read_at, documents, lengths)


def _units(lengths_of: Callable[[Ints], Any], multiple: int, ids: Ints) -> Ints:
    lengths = lengths_of(ids)
    if lengths.ndim != 1 or lengths.dtype.kind not in "iu" or lengths.min() < 0:
        raise UsageError(f"lengths must be one count for each document, not {lengths!r:.80}")
    units: Ints = lengths if multiple == 1 else -(-lengths.astype(np.int64) // multiple)
    return units


def _patched(lengths_of: Callable[[Ints], Ints], known: dict[int, Ints], ids: Ints) -> Ints:
    lengths = lengths_of(ids).astype(np.int64)
    for first, values in known.items():
        where = np.flatnonzero((ids >= first) & (ids < first + len(values)))
        lengths[where] = values[ids[where] - first]
    return lengths


@dataclass(frozen=True)
class _RowNumbers:
    """A packed row as `check` sees it.

    `samples` holds the documents that start in the row. `place` holds the document of its first
    piece, which locates the row in the data.
    """

    samples: Ints
    place: Ints


@node
class PackedNumbers(Pack):
    """A `Pack` for `check`, whose rows hold the indexes of their documents instead of tokens."""

    def _traits(self) -> Traits:
        return self.upstream.traits

    def _rows(
        self, documents: Rows, pieces: Ints, bounds: list[int], recent: RecentDocuments
    ) -> Lazy:
        ids, starts = np.asarray(documents.items.stack()), pieces[:, 1] == 0
        rows = [_RowNumbers(ids[a:b][starts[a:b]], ids[a : a + 1]) for a, b in pairwise(bounds)]
        return Computed(Numbers(np.arange(len(rows))), rows.__getitem__)
