"""The first stages of chains: sequences, iterables, lists of files, and readers."""

from __future__ import annotations

import contextlib
import copy
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import islice
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from .._util.arrays import Ints, Keys, divide
from .._util.digest import details_of_dataset, digest
from .._util.hf_datasets import is_stream, with_own_bytes
from .._util.randomness import derive, scramble
from .._util.seeding import ALL, Seeder
from ..core.bad import Tolerant
from ..core.dataset import Dataset, Measure
from ..core.field import FieldSpec
from ..core.lazy import Computed, Lazy, Numbers
from ..core.plan import Context, Element, Origin, Plan, Rows, StoredOrigins
from ..errors import UsageError
from ..storage import Shard
from ..storage.cache import Cache
from ..storage.settings import settings_from
from ..storage.shard import name_of, settings_of
from .calls import is_ours
from .item_fields import classes_of, column_of
from .measures import measured
from .node import Node, node, seeder_of
from .traits import Facts, Traits

_PLAIN = (list, tuple, range, np.ndarray, torch.Tensor)
_GROUP = 32  # items fetched at once if no batch() follows


@node
class Items(Node):
    """A source that yields the items of a sequence or a map-style dataset."""

    name = "from_iterable"
    facts = Facts(fixed=True, side_effects=True)  # the items may be changed between two steps
    items: Any = field(repr=False, compare=False)
    seed_globals: bool = field(default=False, compare=False, kw_only=True)

    @property
    def functions(self) -> list[Any]:
        return [] if isinstance(self.items, _PLAIN) else [self.items]

    def _traits(self) -> Traits:
        return Traits(fields=_labelled(self.items))

    def scan(self, name: Any, ids: Ints, measure: Measure) -> NDArray[Any]:
        return measure.of(column_of(self.items, name), ids)

    def plan(self, ctx: Context) -> Plan:
        length, group = len(self.items), ctx.batch_size or _GROUP
        source = replace(self, items=with_own_bytes(self.items))
        foreign = [items for items in self.functions if not is_ours(items)]
        seeder = Seeder(foreign, self.key(ctx, None), ALL if self.seed_globals else ctx.drawn)

        def select(positions: Ints) -> Rows:
            ids = positions % length
            rows = Rows.of(Numbers(ids), ctx.keys(positions), self._describe, ids)
            if not (seeder.active or _reads_batches(self.items)):
                return rows.with_items(Computed(rows.items, source._item))
            return rows.with_items(_Fetched(ids, rows.keys, partial(source._items, seeder), group))

        return Plan(length, select)

    def _item(self, index: int) -> Any:
        try:
            return _own(self.items[index])
        except Exception as error:
            error.add_note(f"in {type(self.items).__name__}, on {self._describe(index)}")
            raise

    def _items(self, seeder: Seeder, indexes: list[int], keys: list[int]) -> Iterable[Any]:
        """Fetch the items with `__getitems__` if that works and is not random; else one by one."""
        if _reads_batches(self.items) and not seeder.draws:
            with contextlib.suppress(Exception):  # the fallback names the item that fails
                items = seeder.call(keys[0], self.items.__getitems__, indexes)
                if isinstance(items, list) and len(items) == len(indexes) and not seeder.draws:
                    return map(_own, items)
        if not seeder.active:
            return (self._item(index) for index in indexes)
        return (seeder.call(key, self._item, i) for i, key in zip(indexes, keys, strict=True))

    def _details(self) -> dict[str, int]:
        return {"data": digest(self.items), **details_of_dataset(self.items)}

    def _describe(self, index: int) -> str:
        return f"item {index}"

    def identity(self) -> int:
        count = len(self.items)
        if not isinstance(self.items, _PLAIN):
            return derive(type(self.items).__name__, count)  # its items may be costly or random
        probes = range(0, count, max(1, count // 16))
        return derive(count, *(_glimpse(self.items[index]) for index in probes))


def _labelled(items: Any) -> dict[str, FieldSpec]:
    return {"label": FieldSpec(classes=classes)} if (classes := classes_of(items)) else {}


def _reads_batches(dataset: Any) -> bool:
    """Whether a dataset has a `__getitems__` that no subclass's `__getitem__` makes outdated."""
    for cls in type(dataset).__mro__:
        if "__getitems__" in vars(cls) or "__getitem__" in vars(cls):
            return vars(cls).get("__getitems__") is not None
    return False


@dataclass(frozen=True)
class _Fetched(Lazy):
    """Lazy items that are loaded by calling `fetch` on `size` ids at a time."""

    ids: Ints
    keys: Keys
    fetch: Callable[[list[int], list[int]], Iterable[Any]]
    size: int

    def __len__(self) -> int:
        return len(self.ids)

    def slice(self, start: int, stop: int) -> Lazy:
        return replace(self, ids=self.ids[start:stop], keys=self.keys[start:stop])

    def __iter__(self) -> Iterator[Any]:
        for start in range(0, len(self), self.size):
            group = slice(start, start + self.size)
            yield from self.fetch(self.ids[group].tolist(), self.keys[group].tolist())


def _own(item: Any) -> Any:
    """Copy a dict, so that a stage that assigns to its fields does not change the next epoch."""
    return item.copy() if type(item) is dict else item


def _glimpse(item: Any) -> str:
    """Format the start of an item. Checkpoints store a hash of this, so it must not change."""
    if isinstance(item, Mapping):
        return repr([(name, _glimpse(value)) for name, value in item.items()])
    if isinstance(item, np.ndarray | np.generic | torch.Tensor):
        return repr([_glimpse(value) for value in item.reshape(-1)[:16].tolist()])
    if isinstance(item, list | tuple):
        return repr([_glimpse(value) for value in item[:16]])
    if isinstance(item, str | bytes):
        return repr(item[:256])
    return repr(item) if isinstance(item, int | float) else type(item).__name__


@node
class ShardList(Items):
    """A list of files. A reader replaces this stage with their samples."""

    name = "list_shards"
    by_field: Mapping[str, list[Shard]] | None = field(default=None, repr=False, compare=False)
    missing: tuple[str, ...] | None = field(default=None, repr=False, compare=False)
    """The files that a manifest lists but that do not exist. None unless `on_error="skip"`."""

    @property
    def shards(self) -> Sequence[Shard]:
        return list(self.items)

    def _details(self) -> dict[str, int]:
        return {}

    def _describe(self, index: int) -> str:
        return str(self.items[index].path)

    def identity(self) -> int:
        return derive(*(f"{name_of(shard)} {shard.size}" for shard in self.items))


@node
class Iterated(Node):
    """A source that yields the items of an iterable. Resuming reads and skips the earlier items."""

    name = "from_iterable"
    items: Iterable[Any] = field(repr=False, compare=False)
    own_splits: frozenset[str] = field(default=frozenset(), repr=False, compare=False)

    @property
    def functions(self) -> list[Any]:
        return [self.items]

    def _traits(self) -> Traits:
        by_rank, by_worker = "rank" in self.own_splits, "worker" in self.own_splits
        traits = Traits(False, by_rank=by_rank, by_worker=by_worker, own_splits=self.own_splits)
        return replace(traits, fields=_labelled(self.items), replays=True)

    def _details(self) -> dict[str, int]:
        return {} if "rank" in self.own_splits else {"data": digest(self.items)}

    def _stream(self, ctx: Context, pass_index: int, state: Any) -> Iterator[Element]:
        describe, index = "item {}".format, (state or 0) - 1
        # The shares of a source that splits itself have equal indexes, but need different keys.
        rank = ctx.placement.ranks[0] if self.traits.by_rank else 0
        share = (ctx.worker if self.traits.by_worker else 0, rank)
        first_key = derive(pass_index, *share) >> 1 if any(share) else pass_index << 40
        # Do not seed a source that splits itself: its shares may rely on a common seed.
        seeder = Seeder([], 0) if self.own_splits else seeder_of(self, ctx)
        items = seeder.each(pass_index, lambda _: self._of_pass(pass_index))
        try:
            for index, item in islice(enumerate(items), state or 0, None):
                if not index and ctx.workers > 1 and not self.traits.by_worker:
                    self._compare_with_other_workers(item, ctx, pass_index)
                yield Element(_own(item), first_key + index, Origin(describe, index), index + 1)
        except Exception as error:
            error.add_note(f"in {type(self.items).__name__}, on {describe(index + 1)}")
            raise

    def _of_pass(self, pass_index: int) -> Iterable[Any]:
        """Return the iterable, after calling `set_epoch` on it or on its sampler."""
        items = self.items
        if is_stream(items):  # copy it, since workers share its epoch
            items = copy.deepcopy(items)
        for part in (items, getattr(items, "sampler", None)):
            if callable(set_epoch := getattr(part, "set_epoch", None)):
                set_epoch(pass_index)
        return items

    def _compare_with_other_workers(self, first: Any, ctx: Context, pass_index: int) -> None:
        key = derive(_glimpse(first))
        if ctx.first_value(f"{ctx.branch} {pass_index}", key) != key:
            raise UsageError(
                f"a {type(self.items).__name__} starts with another item in each worker, so "
                "split_by_worker() would lose data. If it splits itself by worker, pass "
                "already_split='worker' to from_iterable(). If it shuffles, give it one seed, or "
                "shuffle in the chain."
            )


@node
class Read(Node):
    """A source that yields the samples of an indexed `Dataset`."""

    name = "read"
    dataset: Dataset = field(repr=False, compare=False)
    seed: int | None = None
    on_device: bool = field(default=False, repr=False, compare=False)
    reopen: Callable[[Any], Dataset] | None = field(default=None, repr=False, compare=False)
    """Opens a field that `fields=` left out, for stages that plan from it."""

    @property
    def facts(self) -> Facts:
        return Facts(fixed=True, draws=self.dataset.is_random, side_effects=self.dataset.is_foreign)

    @property
    def shards(self) -> Sequence[Shard]:
        return self.dataset.shards

    def _traits(self) -> Traits:
        specs = {name: column.spec for name, column in self.dataset.columns.items()}
        return Traits(fields=specs, closed=True, on_device=self.on_device)

    def scan(self, name: Any, ids: Ints, measure: Measure) -> NDArray[Any]:
        if name not in self.dataset.columns and self.reopen:
            return measured(measure, self.reopen(name), name, ids, cache_of(self))
        if name not in self.dataset.columns:
            raise UsageError(
                f"there is no field {name!r}; choose from {list(self.dataset.columns)}"
            )
        return measured(measure, self.dataset, name, ids, cache_of(self))

    def plan(self, ctx: Context) -> Plan:
        dataset, key = self.dataset, self.key(ctx, self.seed)
        describe = StoredOrigins(dataset.describe, dataset.locate)

        def select(positions: Ints) -> Rows:
            ids = divide(positions, len(dataset))[1]
            keys = ctx.keys(positions)
            samples = dataset.take(ids, scramble(keys, key))
            samples = samples.seeking(ctx.seeks) if ctx.seeks else samples
            tolerant = ctx.keep_bad and dataset.has_bad_samples
            return Rows.of(Tolerant(samples) if tolerant else samples, keys, describe, ids)

        return Plan(len(dataset), select, hints=dataset.read_hints())

    def identity(self) -> int:
        return derive(self.dataset.identity, len(self.dataset), *sorted(self.dataset.columns))


def cache_of(chain: Node) -> Cache:
    """Get the machine's cache, with the settings of the chain's first source."""
    source = next(chain.nodes())
    shards = source.shards if isinstance(source, Read) else ()
    return (settings_of(shards[0]) if shards else settings_from(None)).cache()
