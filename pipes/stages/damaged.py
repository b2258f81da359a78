"""Skipping damaged files, for `list_shards(on_error="skip")`.

A file that cannot be opened is left out before anything is planned. Damage that only a read finds
is known to one rank alone, so other items take the place of the lost ones, to keep steps equal.
"""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import pairwise
from typing import Any, TypeVar

import numpy as np

from .._util import ranks
from .._util.arrays import Ints
from .._util.randomness import derive
from ..core.lazy import Lazy
from ..core.plan import Context, Plan, Rows
from ..errors import DataError
from ..storage import Shard
from ..storage.cache.entry import TooLargeError
from ..storage.remote.objects import RefusedError
from ..storage.shard import name_of
from .decode.replacing import ValidMasks
from .node import Node, Stage, linearize, node
from .segments import segment_starts, selections
from .selection import Select
from .sources import Read
from .traits import Facts

T = TypeVar("T")

_NO_DAMAGE = (RefusedError, TooLargeError)
_TRIES = 256  # attempts to find an undamaged replacement
_log = logging.getLogger("shardpipes")


def damage_in(action: Callable[[], object]) -> DataError | None:
    """Run `action`, and return its error if that is due to damage. Raise any other error."""
    try:
        action()
    except _NO_DAMAGE:
        raise
    except DataError as error:
        return error
    return None


def open_undamaged(
    open_all: Callable[[list[Shard]], T], shards: list[Shard]
) -> tuple[T, list[str]]:
    """Open the undamaged shards. Return the result, and the paths of the damaged shards."""

    def damaged(some: list[Shard]) -> Iterator[tuple[Shard, DataError]]:
        if (error := damage_in(lambda: opened.append(open_all(some)))) and len(some) > 1:
            yield from damaged(some[: len(some) // 2])
            yield from damaged(some[len(some) // 2 :])
        elif error:
            yield some[0], error

    opened: list[T] = []
    found = dict(damaged(shards))
    if len(found) == len(shards):
        raise found[shards[0]]
    paths = _left_out(shards, found)
    is_whole = not found and len(opened) == 1
    return opened[0] if is_whole else open_all([s for s in shards if s not in found]), paths


def _left_out(shards: Sequence[Shard], found: dict[Shard, DataError]) -> list[str]:
    """Log the damaged files and return their paths. Raise if another rank found different ones."""
    ours = ", ".join(map(name_of, found)) or "no file"
    name = ranks.restart_key(f"damaged/{derive(*(shard.path for shard in shards)):x}")
    if (theirs := ranks.first_value(name, ours)) not in (None, ours):
        raise DataError(
            f"this rank finds {ours} damaged, and another finds {theirs}, so they would not share "
            "the same data. Restore the files, or leave them out of the list on all ranks."
        )
    for shard, error in found.items():
        _log.warning("%s is damaged, and is left out: %s", shard.path, error)
    return [shard.path for shard in found]


def without_unreadable(fixed: Node, read: Callable[[Ints], object]) -> Node:
    """Drop each segment of a file in which `read` finds damage."""
    source, selects = linearize(fixed)[0], selections(fixed)
    if selects is None or not isinstance(source, Read):
        return fixed
    starts, firsts = segment_starts(source, selects), segment_starts(source, [])
    mask, paths = np.ones(starts[-1], bool), dict[str, None]()
    for first, (start, stop) in zip(firsts.tolist(), pairwise(starts.tolist()), strict=False):
        if start < stop and (error := damage_in(partial(read, np.arange(start, stop)))):
            mask[start:stop] = False
            paths[path := str(source.dataset.locate(first)[0])] = None
            _log.warning("%d documents of %s are left out: %s", stop - start, path, error)
    if mask.all() or not mask.any():
        return fixed
    kept = Select.of(fixed, "select(...)", mask)
    return _Undamaged(fixed, kept.text, kept.indexes, True, kept.hints, tuple(paths))


def up_to_damage(read: Callable[[Shard], Iterator[T]], shard: Shard, ctx: Context) -> Iterator[T]:
    """Yield the samples of a streamed file, and stop with a warning at the first damage."""
    try:
        yield from read(shard)
    except _NO_DAMAGE:
        raise
    except DataError as error:
        ctx.count_bad()
        _log.warning("the rest of %s is left out: %s", shard.path, error)


@node
class ReplaceDamaged(Stage):
    name = "replace_damaged"
    facts = Facts(
        one_to_one=True,
        keeps_lanes=True,
        replaces=True,
        side_effects=True,
        in_fingerprint=False,
        allows_changes=True,
    )
    left_out: tuple[str, ...] = field(repr=False, compare=False)

    def plan(self, ctx: Context) -> Plan:
        plan = self.upstream.plan(replace(ctx, seeks=frozenset()))
        replacer = _DamageReplacer(plan, ctx, ValidMasks(self, ctx), set())

        def select(positions: Ints) -> Rows:
            rows = plan.select(positions)
            return rows.with_items(_Replaced(rows.items, positions, replacer))

        return replace(plan, select=select)


@node
class _Undamaged(Select):
    left_out: tuple[str, ...] = field(default=(), compare=False)


def damaged_files(chain: Node) -> list[str]:
    stages = (stage for stage in chain.nodes() if isinstance(stage, ReplaceDamaged | _Undamaged))
    return sorted({path for stage in stages for path in stage.left_out})


@dataclass(frozen=True)
class _DamageReplacer:
    plan: Plan
    ctx: Context
    masks: ValidMasks
    logged: set[str]

    def __call__(self, position: int) -> int:
        """Return `position`, or another one in its pass if that item is damaged."""
        if not (error := self._damage_at(position)):
            return position
        self.ctx.count_bad()
        if (file := str(error).partition(" ")[0]) not in self.logged:
            self.logged.add(file)
            _log.warning("other items replace those that are damaged: %s", error)
        for attempt in range(_TRIES):
            other = (
                position
                - position % self.plan.length
                + derive(position, attempt) % self.plan.length
            )
            if not self._damage_at(other):
                return other
        raise DataError(f"nearly all of the data is damaged: {error}")

    def _damage_at(self, position: int) -> DataError | None:
        return damage_in(lambda: list(self.items(np.array([position]))))

    def items(self, positions: Ints) -> Lazy:
        return self.plan.select(positions).items


@dataclass(frozen=True)
class _Replaced(Lazy):
    """Items in which damaged ones are replaced. Items are read one by one only after an error."""

    items: Lazy
    positions: Ints
    replacer: _DamageReplacer

    def __len__(self) -> int:
        return len(self.positions)

    def slice(self, start: int, stop: int) -> Lazy:
        return _Replaced(self.items.slice(start, stop), self.positions[start:stop], self.replacer)

    @property
    def by_field(self) -> bool:
        return self.items.by_field and self.replacer.ctx.mask is None

    def __iter__(self) -> Iterator[Any]:
        items, found = iter(self.items), list[Any]()
        for number, position in enumerate(self.positions.tolist()):
            other = position
            if damage_in(lambda: found.append(next(items))):  # noqa: B023
                found += self.replacer.items(np.array([other := self.replacer(position)]))
                items = iter(self.items.slice(number + 1, len(self)))
            item = found.pop()
            yield (
                self.replacer.masks.mark(item, other == position)
                if self.replacer.ctx.mask
                else item
            )

    def stack(self) -> Any:
        if not self.by_field:
            return super().stack()
        found: list[Any] = []
        if damage_in(lambda: found.append(self.items.stack())):
            return self.replacer.items(
                np.array(list(map(self.replacer, self.positions.tolist())))
            ).stack()
        return found[0]

    def prefetch(self) -> bool:
        return self.items.prefetch()
