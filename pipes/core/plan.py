"""The types that stages exchange: `Plan` and `Rows` if indexed, `Element` if streamed."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import repeat
from typing import Any, NamedTuple

import numpy as np

from .._util.arrays import Ints, Keys, groups
from .._util.randomness import derive, scramble
from .._util.ranks import Placement
from .._util.threads import ordered_map
from .bookmarks import Bookmarks
from .interleave import merge
from .lazy import Lazy, Numbers, Wrapper
from .readahead import Job, ReadHints


@dataclass(frozen=True)
class Context:
    """The settings that affect a chain's output, passed from the last stage to the sources."""

    seed: int = 0
    """The seed for stages that have none of their own."""
    epoch: int = 0
    """The epoch of this iteration. Under `limit_epoch` it differs from the pass."""
    branch: int = 0
    """Gives other random keys to each input of a mix, and to each pass of a repeated stream."""
    placement: Placement = field(default_factory=Placement, compare=False)
    rank: tuple[int, int] | None = None
    """A rank and a world size to use in place of the real ones."""
    layout: ReadHints | None = None
    """Blocks for `shuffle_shards` in place of its input's, so that zipped inputs shuffle alike."""
    shuffled: bool = False
    """Whether a later stage shuffles."""
    window: int = 0
    """The buffer size of a later `shuffle` of the same items."""
    shares: int = 1
    """The number of ranges into which a later `split_by_rank` cuts the items."""
    uneven: bool = False
    """Whether ranks may have unequal steps anyway, which makes padding pointless."""
    full_batches: bool = False
    """Whether a later stage requires every batch but the last to be full."""
    mask: str | None = None
    """The mask of a later `split_by_rank`, which a stage that repeats samples must set."""
    salt: int = 0
    """Changes the items' random keys, for a stage that repeats items."""
    batch_size: int | None = None
    """The size of the next `batch`, for a source that can fetch several items at once."""
    fixed_groups: bool = False
    """Whether items are selected in the same groups for any number of workers, as by the writer."""
    in_blocks: bool = False
    """Whether `shuffle_shards` follows, so that a sampling stage may keep neighbours together."""
    peers: Callable[[int], Ints | None] = lambda index: None
    """Gives the indexes of the samples that may replace a bad one. None allows any sample."""
    worker: int = 0
    workers: int = 1
    split_by_loader: bool = False
    """Whether workers may split an indexed chain that has no `split_by_worker`."""
    read_ahead: Callable[[Job], None] | None = None
    """Runs a read-ahead job. None if the planned items may never be read."""
    prefetch: bool = True
    """Whether items may be computed ahead on a thread, which would hide stages from a profile."""
    keep_bad: bool = False
    """Whether a later `decode` takes care of samples that a reader cannot parse."""
    seeks: frozenset[str] = frozenset()
    """The fields that a later `decode` takes as a `Source`, so that a reader need not read them."""
    followed: frozenset[str] = frozenset()
    """The image fields whose masks, boxes or keypoints a later `decode` transforms with them."""
    masks: frozenset[str] = frozenset()
    """The fields that a later `decode` treats as masks, and that must not be converted to RGB."""
    drawn: frozenset[str] = frozenset()
    """The global generators that users' code is known to use."""
    bookmarks: Bookmarks = field(default_factory=Bookmarks, compare=False)
    count_bad: Callable[[], object] = lambda: None
    first_value: Callable[[str, int], int] = lambda name, value: value
    """Returns the value that the first worker of this iteration stored under a name."""

    def keys(self, positions: Ints) -> Ints | Keys:
        """Return the random keys of a source's items at `positions`."""
        return scramble(positions, self.salt) if self.salt else positions

    def forked(self, *parts: int | str) -> Context:
        return replace(self, branch=derive(self.branch, *parts))


class Origin(NamedTuple):
    """The source of an item. It is formatted as text only if an error needs it."""

    describe: Callable[[int], str]
    number: int

    def __str__(self) -> str:
        return self.describe(self.number)


@dataclass(frozen=True)
class StoredOrigins:
    """Describes the origins of stored samples, and finds the file and the row of each."""

    describe: Callable[[int], str]
    locate: Callable[[int], tuple[str | None, int]]

    def __call__(self, number: int) -> str:
        return self.describe(number)


@dataclass(frozen=True)
class DerivedOrigins:
    """Describes the origins of items that are made of other items, such as batches."""

    inputs: Callable[[int], list[Origin]]
    text: str = "{}"
    """A format string, with a slot for the origin of the first input."""
    source: str | None = None

    def __call__(self, number: int) -> str:
        return self.text.format(self.inputs(number)[0])


class Element(NamedTuple):
    """One item of a stream, with its random key, its origin and the stream's state."""

    item: Any
    key: int
    """Identifies the item and its pass. Its randomness is derived from this."""
    origin: Origin
    state: Any
    """Nested tuples of ints, from which the stream resumes after this item."""


# A named tuple's own constructor is written in Python, and takes three times as long.
as_element: Callable[[tuple[Any, int, Origin, Any]], Element] = partial(tuple.__new__, Element)


@dataclass(frozen=True)
class _Origins(Wrapper):
    describe: Callable[[int], str]

    def __iter__(self) -> Iterator[Origin]:
        return map(tuple.__new__, repeat(Origin), zip(repeat(self.describe), self.source))


@dataclass(frozen=True)
class Rows:
    """Some items of an indexed chain, not yet read, with their keys and origins."""

    items: Lazy
    keys: Keys
    origins: Lazy

    @staticmethod
    def of(items: Lazy, keys: Ints | Keys, describe: Callable[[int], str], ids: Ints) -> Rows:
        return Rows(items, keys.astype(np.uint64), _Origins(Numbers(ids), describe))

    def grouped(self, items: Lazy, keys: Ints | Keys, bounds: Ints, kind: str) -> Rows:
        """Make rows of `items`, each built from the rows of `self` between adjacent `bounds`."""

        def inputs(number: int) -> list[Origin]:
            return list(self.origins.slice(*bounds[number : number + 2].tolist()))

        describe = DerivedOrigins(inputs, f"the {kind} that starts with {{}}")
        return Rows.of(items, keys, describe, np.arange(len(keys)))

    def with_items(self, items: Lazy) -> Rows:
        return Rows(items, self.keys, self.origins)

    def slice(self, start: int, stop: int) -> Rows:
        return Rows(
            self.items.slice(start, stop), self.keys[start:stop], self.origins.slice(start, stop)
        )

    def origin(self, index: int) -> Origin:
        origin: Origin = next(iter(self.origins.slice(index, index + 1)))
        return origin


@dataclass(frozen=True)
class Applied(Lazy):
    """The lazy results of `fn(item, key, origin)` for each of `rows`."""

    rows: Rows
    fn: Callable[[Any, int, Origin], Any]
    threads: int = 0

    def __len__(self) -> int:
        return len(self.rows.keys)

    def slice(self, start: int, stop: int) -> Lazy:
        return replace(self, rows=self.rows.slice(start, stop))

    def __iter__(self) -> Iterator[Any]:
        return ordered_map(lambda call: self.fn(*call), self._calls(), self.threads)

    def _calls(self) -> Iterator[tuple[Any, int, Origin]]:
        return zip(self._inputs(), self.rows.keys.tolist(), self.rows.origins, strict=True)

    def prefetch(self) -> bool:
        return self.rows.items.prefetch()

    def _inputs(self) -> Iterator[Any]:
        return iter(self.rows.items)


@dataclass(frozen=True)
class Plan:
    """An indexed stage's output: passes of equal length, laid end to end.

    Item `i` of pass `p` has position `p * length + i`. Reordering, splitting, limiting and
    resuming are all arithmetic on positions.
    """

    length: int
    select: Callable[[Ints], Rows]
    padding: int = 0
    """How many items at the end of a pass are repeats that give ranks equal steps."""
    rank: int = 0
    """The rank whose share this plan is."""
    hints: ReadHints = field(default_factory=ReadHints)
    lanes: range | None = None
    """This rank's lanes, if `split_by_rank` has any. Its items come from them in turn."""


def gather(which: Ints, positions: Ints, select: Callable[[int, Ints], Rows]) -> Rows:
    """Select rows from several sources: row `i` is at `positions[i]` of source `which[i]`."""
    if len(which) and (which == which[0]).all():
        return select(int(which[0]), positions)
    keys = np.empty(len(which), np.uint64)
    parts = {}
    for source, where in groups(which):
        parts[source] = select(source, positions[where])
        keys[where] = parts[source].keys
    items = merge({source: rows.items for source, rows in parts.items()}, which)

    def inputs(row: int) -> list[Origin]:
        return [parts[which[row]].origin(int(np.count_nonzero(which[:row] == which[row])))]

    return Rows.of(items, keys, DerivedOrigins(inputs), np.arange(len(which)))
