"""Where chains start."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import field
from itertools import islice
from typing import Any

import numpy as np
import torch

from .._util.arrays import Ints, divide
from .._util.randomness import derive, scramble
from ..core.dataset import Dataset
from ..core.lazy import Computed, Numbers
from ..core.plan import Context, Origin, Plan, Rows, Step
from ..storage import Shard
from ..storage.shard import name_of
from .node import Node, Traits, node


@node
class Items(Node):
    """The items of a sequence or a map-style dataset."""

    name = "from_iterable"
    items: Any = field(repr=False, compare=False)

    def plan(self, ctx: Context) -> Plan:
        length = len(self.items)

        def select(positions: Ints) -> Rows:
            ids = positions % length
            values = Computed(Numbers(ids), lambda index: _own(self.items[index]))
            return Rows.of(values, positions, self._describe, ids)

        return Plan(length, select)

    def _describe(self, index: int) -> str:
        return f"item {index}"

    def identity(self) -> int:
        count = len(self.items)
        if not isinstance(self.items, list | tuple | range | np.ndarray | torch.Tensor):
            return derive(type(self.items).__name__, count)  # its items may be costly or random
        probes = range(0, count, max(1, count // 16))
        return derive(count, *(_glimpse(self.items[index]) for index in probes))


def _own(item: Any) -> Any:
    """Stages commonly assign to a sample's fields, which must not change the next epoch's."""
    return item.copy() if type(item) is dict else item


def _glimpse(item: Any) -> str:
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
    """Whole files, until a reader takes this stage's place."""

    name = "list_shards"
    by_field: Mapping[str, list[Shard]] | None = field(default=None, repr=False, compare=False)

    @property
    def shard_list(self) -> ShardList:
        return self

    def _describe(self, index: int) -> str:
        return str(self.items[index].path)

    def identity(self) -> int:
        return derive(*(f"{name_of(shard)} {shard.size}" for shard in self.items))


@node
class Iterated(Node):
    """The items of an iterable, which can only be resumed by passing over them."""

    name = "from_iterable"
    items: Iterable[Any] = field(repr=False, compare=False)

    def _traits(self) -> Traits:
        return Traits(indexed=False)

    def _stream(self, ctx: Context, pass_index: int, state: Any) -> Iterator[Step]:
        describe = "item {}".format
        for index, item in islice(enumerate(self.items), state or 0, None):
            yield Step(_own(item), (pass_index << 40) + index, Origin(describe, index), index + 1)


@node
class Read(Node):
    """The samples of an indexed format."""

    name = "read"
    dataset: Dataset = field(repr=False, compare=False)
    seed: int | None = None

    def _traits(self) -> Traits:
        specs = {name: column.spec for name, column in self.dataset.columns.items()}
        return Traits(fields=specs, closed=True)

    def plan(self, ctx: Context) -> Plan:
        dataset, key = self.dataset, self.key(ctx, self.seed)

        def select(positions: Ints) -> Rows:
            ids = divide(positions, len(dataset))[1]
            samples = dataset.take(ids, scramble(positions, key))
            return Rows.of(samples, positions, dataset.describe, ids)

        return Plan(len(dataset), select, hints=dataset.read_hints())

    def block_size(self) -> int:
        return self.dataset.block_size()

    def identity(self) -> int:
        return derive(self.dataset.identity, len(self.dataset), *sorted(self.dataset.columns))
