"""The rest of a pass over a dataset whose files or selected samples have changed.

The pass keeps the items that it began with, so that a document which is cut across rows is neither
repeated nor lost. Dropped documents leave padding in their rows, and new files add items.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .._util.arrays import Bytes, Ints, place, starts_of
from ..core.dataset import Measure
from ..core.lazy import Numbers
from ..core.plan import Context, Plan, Rows
from ..core.readahead import ReadHints
from ..errors import UsageError
from ..stages.combine import from_inputs
from ..stages.node import Node, Stage, node, rebase
from ..stages.pack import Pack
from .elastic import Planned
from .inventory import FileSegment, FixedChain, Inventory, SegmentGroup
from .marks import Bits, Mask


def recording(plan: Plan, record: Callable[[Ints], object]) -> Plan:
    """Replace `plan` with one that reads nothing and passes the selected positions to `record`."""

    def select(positions: Ints) -> Rows:
        record(positions)
        return Rows(numbers := Numbers(positions), positions.view(np.uint64), numbers)

    return replace(plan, select=select)


@node
class _SampleSubset(Stage):
    """The samples `ids` of the input. A contiguous set is held as a range."""

    name = "samples"
    ids: range | Ints = field(compare=False)

    def _at(self, indexes: Ints) -> Ints:
        return self.ids.start + indexes if isinstance(self.ids, range) else self.ids[indexes]

    def scan(self, name: Any, ids: Ints, measure: Measure) -> NDArray[Any]:
        return self.upstream.scan(name, self._at(ids), measure)

    def plan(self, ctx: Context) -> Plan:
        plan = self.upstream.plan(ctx)

        def select(positions: Ints) -> Rows:
            passes, indexes = np.divmod(positions, len(self.ids))
            return plan.select(passes * plan.length + self._at(indexes))

        return Plan(len(self.ids), select, hints=plan.hints.scattered())


def _as_range(ids: Ints) -> range | Ints:
    return ids if (np.diff(ids) != 1).any() else range(ids[0], ids[-1] + 1)


@dataclass
class _PartItems:
    """The items of one part in one pass, as the inventory `origin` made them."""

    catalog: FixedChain
    origin: Inventory
    part: SegmentGroup
    seen: Bytes | None = None
    left: int = 0
    """How many of these items the pass has not yet yielded."""

    @cached_property
    def is_gone(self) -> bool:
        """Whether none of the part's samples is selected now. Only its count then matters."""
        return not any(self.catalog.inventory.selection(s)[0] for s in self.part.segments)

    def is_whole(self, inventory: Inventory) -> bool:
        return all(inventory.selection(s) == self.origin.selection(s) for s in self.part.segments)

    def __len__(self) -> int:
        length = self.part.length
        return self._packed.plan(Context()).length if length is None else length

    def unseen(self, inventory: Inventory) -> Mask:
        """Mask the items that are unseen and hold a sample that `inventory` selects."""
        mask = np.ones(len(self), bool)
        if self.seen is not None:
            mask = ~np.unpackbits(self.seen, count=len(self)).view(bool)
        if not self.is_whole(inventory) and mask.any():
            kept = self._kept(inventory)
            mask &= self._packed.rows_with(kept) if self.catalog.pack else kept
        return mask

    def mark(self, inventory: Inventory, used: Mask) -> None:
        """Mark items as seen. `used` has one entry for each true entry of `unseen`."""
        if not self.is_gone and used.any():
            mask = self.unseen(inventory)
            mask[mask.copy()] = used
            seen = np.packbits(mask)
            self.seen = seen if self.seen is None else seen | self.seen

    def source(self, firsts: dict[SegmentGroup, int]) -> tuple[Node, int, Mask]:
        """Return the chain that now has these items, their start, and a mask of the unseen."""
        catalog, segment = self.catalog, self.part.segments[0]
        mask = self.unseen(catalog.inventory)
        if self.part in firsts and self.is_whole(catalog.inventory):
            return catalog.fixed, firsts[self.part], mask
        if catalog.pack:
            dropped = np.flatnonzero(~self._kept(catalog.inventory))
            return replace(self._packed, dropped=dropped), 0, mask
        rows = catalog.rows(self.origin, segment)
        spread = np.zeros(rows[-1] + 1, bool)
        spread[rows[mask]] = True
        return catalog.samples, catalog.first_sample(segment), spread

    def _kept(self, inventory: Inventory) -> Mask:
        """Mask the part's samples that `inventory` selects."""
        masks = []
        for segment in self.part.segments:
            ours, theirs = self.origin.selection(segment), inventory.selection(segment)
            if ours == theirs or not theirs[0]:
                masks.append(np.full(ours[0], ours == theirs))
            elif segment in self.catalog.inventory.segments:
                rows, kept = (self.catalog.rows(each, segment) for each in (self.origin, inventory))
                masks.append(np.isin(rows, kept, assume_unique=True))
            else:
                raise _needed(segment)
        return np.concatenate(masks)

    @cached_property
    def _packed(self) -> Pack:
        """The rows as originally planned. With "concat", a lost file needs only its token count."""
        catalog, origin, pack = self.catalog, self.origin, self.catalog.pack
        assert pack is not None and origin.overflow is not None
        if not isinstance(pack.lengths, str | None):
            raise UsageError("for data that changes, give pack() lengths= as a stored field")
        lost = [s for s in self.part.segments if s not in catalog.inventory.segments]
        if lost and (not origin.tokens or origin.has_prompts):
            raise _needed(lost[0])
        ids = np.concatenate(list(self._ids()))
        source = _SampleSubset(catalog.source, _as_range(ids))
        options = origin.overflow, origin.has_prompts, self._lost_lengths(lost)
        pack = pack.replanned(rebase(source, catalog.maps), *options)
        _, (rows,), (key,) = pack.runs()
        if self.part.length is not None and (rows, lost or key) != (
            self.part.length,
            lost or self.part.key,
        ):
            raise UsageError(
                f"the documents of {self.part.segments[0].name} have other lengths than at the "
                "checkpoint. Restore the file, or leave it out."
            )
        return pack

    def _ids(self) -> Iterator[Ints]:
        """Yield the source ids of the part's samples. Lost files get 0, and are never read."""
        for segment in self.part.segments:
            if segment in self.catalog.inventory.segments:
                yield self.catalog.first_sample(segment) + self.catalog.rows(self.origin, segment)
            else:
                yield np.zeros(self.origin.selection(segment)[0], np.int64)

    def _lost_lengths(self, lost: list[FileSegment]) -> dict[int, Ints]:
        """Make up lengths with the right sum for each lost segment, keyed by its first document."""
        counts = [self.origin.selection(segment)[0] for segment in self.part.segments]
        found = {}
        for segment, first, count in zip(
            self.part.segments, starts_of(counts), counts, strict=False
        ):
            if segment in lost:
                each, extra = divmod(self.origin.tokens[self.origin.segments[segment]], count)
                found[int(first)] = each + (np.arange(count) < extra)
        return found


def _needed(segment: FileSegment) -> UsageError:
    return UsageError(
        f"{segment.name} is gone, but it shared packed rows with other files, and the checkpoint "
        "needs its lengths to tell which were used. Keep it listed until this pass ends, and drop "
        "its documents with select() or where()."
    )


class OpenPass:
    """An unfinished pass. It tracks its unused items across changes of the data."""

    def __init__(self, catalog: FixedChain, inventory: Inventory) -> None:
        self._catalog, self._inventory = catalog, inventory
        self._parts = [
            _PartItems(catalog, inventory, p, left=p.length or 0) for p in inventory.parts
        ]

    def __len__(self) -> int:
        return sum(self.counts())

    def counts(self) -> list[int]:
        return [items.left for items in self._parts]

    def mark(self, used: Mask) -> None:
        """Mark items as used. `used` has one entry for each remaining item."""
        for items, span in zip(self._parts, pairwise(starts_of(self.counts())), strict=True):
            items.mark(self._inventory, used[slice(*span)])

    def change(self, inventory: Inventory, counts: list[int] | None) -> None:
        """Switch to other data. During a replay, `counts` is the recorded result of `counts()`."""
        known = {segment for items in self._parts for segment in items.part.segments}
        for part in inventory.parts:
            if new := tuple(segment for segment in part.segments if segment not in known):
                added = part if new == part.segments else SegmentGroup(new, None, None)
                self._parts.append(_PartItems(self._catalog, inventory, added))
        self._inventory = inventory
        for number, items in enumerate(self._parts):
            if items.is_gone:
                items.left = counts[number] if counts else 0
            else:
                items.left = int(np.count_nonzero(items.unseen(inventory)))

    @property
    def hints(self) -> ReadHints:
        return replace(self._inventory.hints, block_starts=None)

    def items(self, pass_index: int) -> Node:
        """Return the remaining items, as a fixed chain on the current data."""
        inventory = self._catalog.inventory
        firsts = dict(zip(inventory.parts, inventory.starts.tolist(), strict=False))
        numbers: dict[Node, int] = {}
        table, packed = [], [np.empty(0, np.uint8)]
        for items in filter(lambda items: items.left, self._parts):
            chain, first, mask = items.source(firsts)
            table.append((numbers.setdefault(chain, len(numbers)), first))
            packed.append(np.packbits(mask))
        starts, bits = 8 * starts_of(list(map(len, packed[1:]))), Bits(np.concatenate(packed))
        hints = replace(self._catalog.fixed.plan(Context()).hints, block_starts=None)
        which, offsets = np.array(table, np.int64).reshape(-1, 2).T

        def plan(ctx: Context) -> Plan:
            plans = [chain.plan(ctx) for chain in numbers]
            bases = offsets + pass_index * np.array([each.length for each in plans], int)[which]

            def select(positions: Ints) -> Rows:
                part, within = place(starts, bits.at(positions))
                return from_inputs(plans, which[part], bases[part] + within)

            return Plan(len(bits), select, hints=hints)

        return Planned(self._catalog.fixed, plan)
