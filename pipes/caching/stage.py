"""The stage that replaces a cached chain. To later stages it is a reader."""

from __future__ import annotations

import contextlib
import io
import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from .._util.arrays import Ints, Keys
from .._util.randomness import derive
from ..checkpoints.fingerprint import details, fingerprint, shards_of
from ..core.collate import as_list
from ..core.dataset import Column, Dataset, Measure
from ..core.field import UNKNOWN, FieldSpec
from ..core.lazy import MISSING, Computed, Forwarding, Lazy, Record
from ..core.plan import Context, Origin, Plan, Rows, StoredOrigins
from ..core.readahead import ReadHints
from ..errors import PipeError, UsageError
from ..formats.paged.columns import spec_of, values_in_memory
from ..stages.fixed_input import length_of
from ..stages.map_batches import DEFAULT_SIZE, MapBatches
from ..stages.node import Node, allows_changes, node
from ..stages.segments import file_starts, selections
from ..stages.sources import Read, cache_of
from ..stages.traits import Facts, Traits
from ..storage.cache import key_of
from ..storage.cache.stores import evict_stores, hold_store, stores_in
from ..storage.names import is_url, local_path
from ..writing.inference import parse_types
from .description import ONLY_FIELD, is_random
from .store import SampleStore, open_store

_LAYOUT = 1


@node
class Cached(Read):
    name = "cache"
    dataset: _CachedDataset = field(repr=False, compare=False)
    text: str = field(default="", repr=False, compare=False)

    @staticmethod
    def of(
        chain: Node,
        text: str,
        path: str | os.PathLike[str] | None,
        version: str | int | None,
        types: Mapping[str, str] | None,
        readers: list[str],
    ) -> Cached:
        """Open the store of a fixed chain.

        `readers` holds the reader calls, whose options the chain itself does not record.
        """
        for stage in chain.nodes():
            if stage.facts.draws or stage.traits.by_epoch:
                raise is_random(f"{stage.call()} gives others")
        if chain.traits.on_device:
            raise UsageError("cache() stores samples on a disk; put it before to_device()")
        if not length_of(chain):
            raise UsageError("cache() has nothing to store: the chain before it is empty")
        declared = parse_types(types)
        key = f"{key_of(_LAYOUT, repr(version), str(declared), *readers) >> 64:016x}"
        functions = path is None or version is None
        store = open_store(chain, key, _root(chain, path), path is not None, functions, declared)
        if path is None:
            hold_store(store.folder, store)
            evict_stores(cache := cache_of(chain), cache.limit // 2)
        return Cached(_CachedDataset.of(store, version), text=text)

    def call(self, shown: Any = None) -> str:
        return self.text if shown is None else "cache()"  # a checkpoint lets the path change

    @property
    def facts(self) -> Facts:
        store = self.dataset.store
        allowed = allows_changes(store.chain)
        return Facts(fixed=True, side_effects=store.dataset is None, allows_changes=allowed)

    def _traits(self) -> Traits:
        store = self.dataset.store
        if store.description.item != "dict":
            return replace(store.chain.traits, fields={}, closed=False)
        return replace(store.chain.traits, fields=super()._traits().fields, closed=True)

    def _details(self) -> dict[str, int]:
        return {}

    def scan(self, name: Any, ids: Ints, measure: Measure) -> NDArray[Any]:
        store = self.dataset.store
        if store.dataset is None and not self.traits.lacks(name):
            with contextlib.suppress(UsageError):  # the field has to be computed
                return store.chain.scan(name, ids, measure)
        stored = str(name) if store.description.item == "tuple" else name
        if stored not in self.dataset.columns:
            return super().scan(name, ids, measure)
        return Read(store.fill()).scan(stored, ids, measure)

    def plan(self, ctx: Context) -> Plan:
        store = self.dataset.store
        if store.description.item == "dict":
            return super().plan(ctx)
        plan = super().plan(replace(ctx, seeks=frozenset()))

        def select(positions: Ints) -> Rows:
            rows = plan.select(positions)
            assert isinstance(rows.items, Record)
            if store.description.item == "value":
                return rows.with_items(rows.items.fields[ONLY_FIELD])
            return rows.with_items(Computed(rows.items, lambda parts: tuple(parts.values())))

        return replace(plan, select=select)


def _starts(chain: Node, count: int) -> Ints:
    """Return the files' first samples if no sample has moved, so files can be added or removed.

    Otherwise all samples count as one file.
    """
    return file_starts(next(chain.nodes())) if selections(chain) == [] else np.array([0, count])


def _root(chain: Node, path: str | os.PathLike[str] | None) -> Path:
    if path is not None:
        if is_url(os.fspath(path)):
            raise UsageError(
                "cache() needs a folder on a disk or a mount. To store samples in a bucket, use "
                "write_paged()."
            )
        return Path(local_path(path))
    if not (cache := cache_of(chain)).limit:
        raise PipeError(cache.problem or f"the cache {cache.root} has no room; give cache() a path")
    return stores_in(cache)


@dataclass(frozen=True, kw_only=True)
class _CachedDataset(Dataset):
    """A store as a dataset. It gives the same samples and orders, however full the store is."""

    store: SampleStore
    hints: ReadHints
    inputs: str
    """A key of everything that the samples depend on, for a later `cache()` to hash."""

    @staticmethod
    def of(store: SampleStore, version: str | int | None) -> _CachedDataset:
        chain, description = store.chain, store.description
        columns: dict[str, Column] = {}
        for number, stored in enumerate(description.schema.fields):
            spec = spec_of(stored, chain.traits.fields.get(stored.name, UNKNOWN).classes)
            columns[stored.name] = _CachedColumn(store, number, spec)
        ctx = chain.seeded(Context())
        known = {**fingerprint(chain, ctx), "hub": None}
        return _CachedDataset(
            shards_of(chain),
            _starts(chain, store.count),
            columns,
            int(store.count * sum(description.stored)),
            derive(str(known), str(details(chain)), repr(version)),
            store=store,
            hints=chain.plan(ctx).hints,
            inputs=store.folder.name,
        )

    def take(self, ids: Ints, keys: Keys) -> Record:
        paged = self.store.dataset
        samples = paged.take(ids, keys) if paged else super().take(ids, keys)
        fields = dict(samples.fields)
        for name, kind in self.store.description.restored.items():
            if kind == "tensor":
                fields[name] = _Tensors(fields[name], iter)
            else:
                fields[name] = Computed(fields[name], _opened)
        return Record(fields, len(ids))

    def describe(self, sample: int) -> str:
        return str(self._origin(sample))

    def locate(self, sample: int) -> tuple[str | None, int]:
        describe, number = self._origin(sample)
        return describe.locate(number) if isinstance(describe, StoredOrigins) else (None, sample)

    def _origin(self, sample: int) -> Origin:
        return self.store.chain.plan(Context()).select(np.array([sample])).origin(0)

    def read_hints(self) -> ReadHints:
        if (paged := self.store.dataset) is None:
            return self.hints
        # These hints decide the order, which must not change when the store becomes full.
        names = ("block", "block_starts", "stored_bytes", "window")
        return replace(paged.read_hints(), **{name: getattr(self.hints, name) for name in names})


@dataclass(frozen=True)
class _CachedColumn(Column):
    """One field of a store that may not be full."""

    store: SampleStore
    number: int
    spec: FieldSpec

    def values(self, ids: Ints, keys: Keys) -> Iterator[Any]:
        for start in range(0, len(ids), self._step):
            yield from self._take(ids[start : start + self._step])

    def stack(self, ids: Ints, keys: Keys) -> Any:
        return self._take(ids).stack()

    def prefetch(self, ids: Ints, keys: Keys) -> bool:
        return self.number > 0 or self.store.prefetch(ids)

    def _take(self, ids: Ints) -> Lazy:
        stored = self.store.description.schema.fields[self.number]
        if block := self.store.block(ids):
            return values_in_memory(stored, block.fields[self.number], len(ids), self.spec)
        return self.store.fill().columns[stored.name].take(ids, ids.astype(np.uint64))

    @cached_property
    def _step(self) -> int:
        """The number of samples to compute at a time without a `batch`. A kill loses that many."""
        sizes = [s.size or 0 for s in self.store.chain.nodes() if isinstance(s, MapBatches)]
        return max(1, *sizes, min(DEFAULT_SIZE, self.store.count // 64))


@dataclass(frozen=True)
class _Tensors(Forwarding):
    """Converts stored arrays back to the tensors that they were when computed."""

    def __iter__(self) -> Iterator[Any]:
        return (as_list([value])[0] for value in self.source)

    def borrow(self) -> Iterator[Any]:
        return iter(self)


def _opened(data: Any) -> Any:
    return data if data is MISSING else Image.open(io.BytesIO(data))
