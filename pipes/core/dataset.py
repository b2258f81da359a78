"""The classes with which a format describes its samples: `Column`, `Dataset` and `Streamed`."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import NDArray

from .._util.arrays import Ints, Keys, place
from ..errors import UsageError
from ..storage import Shard
from ..storage.names import is_url
from ..storage.shard import cache_bytes_of, held_bytes_of
from .collate import to_array
from .field import FieldSpec, chosen_fields
from .lazy import MISSING, Flat, Lazy, Record, stacked
from .readahead import BLOCK_BYTES, MAX_BLOCK, ReadHints

_MIN_BLOCKS = 64
_SCAN = 1 << 18
_FEW_FIELDS = 48


class Column:
    """One field of every sample. It is pickled to workers, so it holds no closure or open file.

    A column defines `values`, and `stack` and `prefetch` where it can do better. They take samples
    `ids`, in any order and with repeats, and `keys`: a random number for each, the same for all
    fields of a sample. One that can plan many reads at once, or is made of others, defines `take`.

    >>> import pathlib, shardpipes as sp
    >>> from shardpipes.extend import Column, Dataset, FieldSpec, Format
    >>> class Squares(Column):
    ...     spec = FieldSpec()
    ...     def values(self, ids, keys):
    ...         return iter((ids**2).tolist())
    >>> _ = pathlib.Path("abc.bin").write_bytes(b"abc")
    >>> squares = Format("squares", [], None, lambda s: Dataset(s, [0, 3], {"n": Squares()}))
    >>> sp.list_shards("abc.bin").read(squares).batch(3).peek()
    {'n': tensor([0, 1, 4])}
    """

    spec: FieldSpec
    cache_bytes = math.inf
    """The size of the cache into which the values are unpacked, if they are."""
    unpacked_bytes = 0
    """The bytes that one value takes in that cache, if known."""
    plans_alone = False
    """True if `take` allocates offsets for this field alone."""

    def values(self, ids: Ints, keys: Keys) -> Iterator[Any]:
        """Read the values for user code: plain, writable, and sharing no memory."""
        raise NotImplementedError

    def value(self, sample: int) -> Any:
        """Read one value of a column that is not random. An override can avoid the arrays."""
        ids = np.array([sample])
        return next(iter(self.take(ids, ids.view(np.uint64))))

    def stack(self, ids: Ints, keys: Keys) -> Any:
        """Read the values as a batch."""
        return stacked(self.values(ids, keys))

    def prefetch(self, ids: Ints, keys: Keys) -> bool:
        """Start to load the stored bytes, on any thread. True if they were cached already."""
        return True

    def take(self, ids: Ints, keys: Keys) -> Lazy:
        """Plan to read the values."""
        return Selection(self, ids, keys)

    def read(self, ids: Ints) -> NDArray[Any]:
        """The values of the samples `ids` as one array: of objects, unless they are numbers."""
        values = self.take(ids, ids.astype(np.uint64))
        values.prefetch()
        if isinstance(batch := values.stack(), torch.Tensor):
            return to_array(batch)
        return np.fromiter(batch if isinstance(batch, list) else values, object, len(ids))

    def read_with_nans(self, ids: Ints) -> NDArray[Any]:
        """Like `read`. An override may return nulls as NaN in a float array, which is faster."""
        return self.read(ids)

    def read_as_bytes(self, ids: Ints) -> Flat | None:
        """Lay texts, as UTF-8, or bytes end to end, if that needs no object for each."""
        return None

    def lengths(self, ids: Ints) -> Ints:
        """`len(value)` for the samples `ids`. Override this if the files tell it without a read."""
        if self.spec.shape:
            return np.full(len(ids), self.spec.shape[0])
        values = self.take(ids, ids.astype(np.uint64)).borrow()
        return np.fromiter((0 if v is MISSING else len(v) for v in values), np.int64, len(ids))

    def changes(self, count: int) -> Ints:
        """Find the samples, among the first `count`, whose value differs from the previous one."""
        found = [np.empty(0, np.int64)]
        for start in range(0, count - 1, _SCAN):
            ids = np.arange(start, min(start + _SCAN + 1, count))
            values = np.asarray(self.take(ids, ids.astype(np.uint64)).stack())
            differs = (values[1:] != values[:-1]).reshape(len(ids) - 1, -1).any(axis=1)
            found.append(ids[1:][differs])
        return np.concatenate(found)


@dataclass(frozen=True)
class Selection(Lazy):
    """The lazy values of one column for some samples."""

    column: Column
    ids: Ints
    keys: Keys

    def __len__(self) -> int:
        return len(self.ids)

    def slice(self, start: int, stop: int) -> Self:
        return type(self)(self.column, self.ids[start:stop], self.keys[start:stop])

    def __iter__(self) -> Iterator[Any]:
        return self.column.values(self.ids, self.keys)

    def stack(self) -> Any:
        return self.column.stack(self.ids, self.keys)

    def prefetch(self) -> bool:
        return self.column.prefetch(self.ids, self.keys)


@dataclass(frozen=True)
class Measure:
    """A function of a column and some ids that gives a value for each, such as its length."""

    of: Callable[[Column, Ints], NDArray[Any]]
    key: str | None = None
    """If set, the results are cached on the machine under this key. They must be integers."""


@dataclass(frozen=True)
class Dataset:
    """Samples that can be counted and read by number: what a `Format` opens.

    It is pickled to workers.

    Args:
        shards: The files.
        starts: The number of each shard's first sample, followed by the count of all.
        columns: A column for each field.
        nbytes: The stored bytes. By default, the size of the shards.
        identity: A key for the content, the same wherever the files are copied. Checkpoints store
            it. By default it comes from the files' names, sizes and a few of their bytes.
        block: How many neighbouring samples should be read together, if the format must insist.
        block_starts: Where each block starts, followed by the count of all, if blocks are uneven.
        is_random: Whether a column reads a random part of each sample, such as a patch.
        has_bad_samples: For built-in formats: whether reading some samples is known to fail.
        bad_rows: For built-in formats in which no other sample can be bad: finds those.
        episodes: The samples at which episodes start, if the files tell. Windows stay within them.
        shard_names: For messages, a name for each of `shards`, where several are parts of one file.
        is_foreign: Set when it is opened: whether the format is not a built-in one.

    >>> import numpy as np, shardpipes as sp
    >>> from shardpipes.extend import Dataset
    >>> dataset = Dataset([sp.Shard("a.bin", 30), sp.Shard("b.bin", 20)], np.array([0, 3, 5]), {})
    >>> len(dataset), dataset.describe(4)
    (5, 'b.bin, sample 1 (number 4 of the dataset)')
    """

    shards: Sequence[Shard]
    starts: Ints
    columns: dict[str, Column]
    nbytes: int = 0
    identity: int = 0
    block: int = 0
    block_starts: Ints | None = None
    is_random: bool = field(default=False, kw_only=True)
    has_bad_samples: bool = field(default=False, kw_only=True)
    bad_rows: Callable[[], Ints] | None = field(default=None, kw_only=True)
    episodes: Ints | None = field(default=None, kw_only=True)
    shard_names: Sequence[str] = field(default=(), kw_only=True)
    is_foreign: bool = field(default=False, kw_only=True)

    def __len__(self) -> int:
        return int(self.starts[-1])

    def take(self, ids: Ints, keys: Keys) -> Record:
        """The samples `ids`, not yet read. `keys` holds a random key for each."""
        return Record({name: c.take(ids, keys) for name, c in self.columns.items()}, len(ids))

    def describe(self, sample: int) -> str:
        """Where a sample is stored, for an error message."""
        path, row = self.locate(sample)
        return f"{path}, sample {row} (number {sample} of the dataset)"

    def locate(self, sample: int) -> tuple[str | None, int]:
        """The file that holds a sample, if one does, and the sample's position in it."""
        shard, row = place(self.starts, np.array([sample]))
        if self.shard_names:
            return self.shard_names[shard[0]], row.item()
        return self.shards[shard[0]].path if self.shards else None, row.item()

    def cost(self) -> tuple[int, int]:
        """Estimate the number of byte ranges and of bytes that one sample takes to read."""
        unpacked = sum(column.unpacked_bytes for column in self.columns.values())
        size = max(1, self.nbytes // max(len(self), 1), unpacked)
        # Count more ranges for a large sample, since it may be read as a patch, row by row.
        return 1 + size // (64 << 10) + self._fields_alone() // _FEW_FIELDS, size

    def _fields_alone(self) -> int:
        return sum(column.plans_alone for column in self.columns.values())

    @functools.cached_property
    def cache_bytes(self) -> float:
        """How many bytes fit into the cache through which the shards are read."""
        unpacked = (column.cache_bytes for column in self.columns.values())
        return min((*map(cache_bytes_of, self.shards), *unpacked), default=math.inf)

    def block_size(self) -> int:
        """How many neighbouring samples `shuffle_shards` keeps together by default."""
        if self.block_starts is not None:
            return max(1, len(self) // max(1, len(self.block_starts) - 1))
        by_bytes = BLOCK_BYTES * len(self) // max(self.nbytes, 1)
        return self.block or max(1, min(by_bytes, MAX_BLOCK, len(self) // _MIN_BLOCKS))

    def read_hints(self) -> ReadHints:
        """Describe the layout of the files, for shuffling and reading ahead."""
        hints = ReadHints(self.block_size(), self.block_starts, *self.cost(), self.cache_bytes)
        hints = replace(hints, stored_bytes=max(1, self.nbytes // max(len(self), 1)))
        if not self.shards:
            return hints
        # Chunked columns fetch whole chunks in any case, so they do not count as remote.
        in_place = all(column.cache_bytes == math.inf for column in self.columns.values())
        remote = in_place and is_url(self.shards[0].path)
        return replace(hints, held_bytes=held_bytes_of(self.shards[0]), remote=remote)

    def only(self, fields: Sequence[str] | None) -> Dataset:
        """Return a dataset of the same samples that has only these fields."""
        if fields is None:
            return self
        fields = chosen_fields(fields, self.columns)
        if unknown := [name for name in fields if name not in self.columns]:
            raise UsageError(
                f"{self.shards[0].path} has no field {unknown[0]!r}; "
                f"choose from {', '.join(map(repr, self.columns))}"
            )
        return replace(self, columns={name: self.columns[name] for name in fields})


@dataclass(frozen=True)
class Streamed:
    """Shards whose samples can only be read from front to back. It is pickled to workers."""

    shards: Sequence[Shard]
    read: Callable[[Shard], Iterator[dict[str, Any]]]
    why: str
    """Why the shards have no index and how to make one, for error messages."""
    specs: Mapping[str, FieldSpec] = field(default_factory=dict)
    """The specs of the known fields."""
