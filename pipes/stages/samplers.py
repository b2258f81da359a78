"""The interfaces of stages that choose positions, for our own stages and for users'."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar

from numpy.typing import ArrayLike

from .._util.arrays import Ints


@dataclass(frozen=True)
class Pass:
    """The pass that a sampler puts in order.

    Attributes:
        count: How many items the input has.
        number: The number of the pass, from 0. Under `limit_epoch` it is not the epoch's.
        key: A 64-bit number from the seed, the same in every pass and on every rank. All
            randomness must come from it and from `number`.
        block: How many neighbouring places a later `shuffle_shards` keeps together, if the
            sampler `shuffles`. Reading is quicker if they hold neighbouring items.

    >>> import numpy as np
    >>> this = Pass(count=5, number=0, key=7)
    >>> sorted(np.random.default_rng([this.key, this.number]).permutation(this.count).tolist())
    [0, 1, 2, 3, 4]
    """

    count: int
    number: int
    key: int
    block: int = 1


class IndexedStage(ABC):
    """A stage of your own that chooses, repeats or orders items by their positions.

    Chain it with `pipe.reindex(stage)`. The chain keeps its length, equal steps, instant resume and
    whole-batch reads. Make it a frozen dataclass, and checkpoints know its arguments.

    >>> import shardpipes as sp
    >>> class Reverse(IndexedStage):
    ...     def indexes(self, count, key):
    ...         return range(count)[::-1]
    >>> list(sp.from_iterable(range(3)).reindex(Reverse()))
    [2, 1, 0]
    """

    @abstractmethod
    def indexes(self, count: int, key: int) -> ArrayLike:
        """The items of one pass, as positions in the input. Every pass must have as many.

        Args:
            count: How many items the input has.
            key: A 64-bit number, new in each pass, from which all randomness must come.
        """


class Sampler(ABC):
    """Like `IndexedStage`, but computes any part of a pass without the rest, as `sample` does.

    Its input has the same item at each position in every pass, so it may hold a value for each.
    Make it a frozen dataclass, and checkpoints know its arguments.

    Attributes:
        shuffles: Whether each pass is a random sample, in which any item may come anywhere.

    >>> import shardpipes as sp
    >>> class Rotate(Sampler):
    ...     def length(self, count):
    ...         return count
    ...     def order(self, this):
    ...         return lambda places: (places + this.number) % this.count
    >>> pipe = sp.from_iterable(range(3)).reindex(Rotate())
    >>> list(pipe), list(pipe)
    ([0, 1, 2], [1, 2, 0])
    """

    shuffles: ClassVar[bool] = False

    @abstractmethod
    def length(self, count: int) -> int:
        """How many items a pass has, if the input has `count`."""

    @abstractmethod
    def order(self, this: Pass) -> Callable[[Ints], ArrayLike]:
        """Make a function from an array of places in this pass to their positions in the input."""


class BatchSampler(ABC):
    """Like `Sampler`, but makes batches, which may differ in size, as `bucket` does.

    Attributes:
        distinct: Whether no pass has an item twice. If not, each repeat gets new random numbers.

    >>> import shardpipes as sp
    >>> class Pairs(BatchSampler):
    ...     def length(self, count):
    ...         return count - 1
    ...     def order(self, this):
    ...         return lambda places: ((places[:, None] + [0, 1]).ravel(), [2] * len(places))
    >>> [batch.tolist() for batch in sp.from_iterable(range(3)).reindex(Pairs())]
    [[0, 1], [1, 2]]
    """

    distinct: ClassVar[bool] = False

    @abstractmethod
    def length(self, count: int) -> int:
        """How many batches a pass has, if the input has `count` items."""

    @abstractmethod
    def order(self, this: Pass) -> Callable[[Ints], tuple[ArrayLike, ArrayLike]]:
        """Make a function from an array of places in this pass to their batches.

        It returns the positions of their items, one batch after another, and the size of each.
        """

    def peers(self, index: int) -> Ints | None:
        """The positions of the items that may replace item `index`, or None if any may.

        Define it to let the sampler follow `decode(on_error="replace")`.
        """
        return None
