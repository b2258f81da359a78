"""Sequences that are planned but not yet read.

An indexed chain passes these along in place of samples. Slicing one is cheap. The work is done at
the end, either for one value at a time or for a whole batch at once.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from .._util.arrays import Bytes, Ints
from .collate import as_list, collate, to_tensor
from .field import FieldSpec


class _Missing:
    def __repr__(self) -> str:
        return "MISSING"


MISSING: Any = _Missing()
"""Stands for a field that a sample lacks. Its dict is then without that key."""
READ_AHEAD_BYTES = 4 << 20
"""Small batches of sequences are read together, up to about this size."""


class Flat(NamedTuple):
    """Sequences of numbers, without an array for each. Their memory may be read-only."""

    values: NDArray[Any] | list[memoryview]
    """All numbers end to end or, which saves a copy of long sequences, the bytes of each."""
    offsets: Ints
    """Where each starts, and where the last one ends."""
    dtype: np.dtype[Any]

    def slice(self, start: int, stop: int) -> Flat:
        offsets = self.offsets[start : stop + 1]
        low, high = (start, stop) if isinstance(self.values, list) else (offsets[0], offsets[-1])
        return Flat(self.values[low:high], offsets - offsets[0], self.dtype)

    def joined(self) -> NDArray[Any]:
        """All numbers end to end, in an array of their own."""
        if isinstance(self.values, list):
            return np.frombuffer(bytearray().join(self.values), self.dtype)
        return self.values.copy()

    def detached(self) -> Flat:
        """Copy views of a file, which may change, unless they are too large to be read ahead."""
        is_large = self.offsets[-1] * self.dtype.itemsize > 2 * READ_AHEAD_BYTES
        return self if is_large else Flat(self.joined(), self.offsets, self.dtype)

    def rows(self) -> list[NDArray[Any]]:
        return np.split(self.joined(), self.offsets[1:-1])


class Lazy(ABC):
    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def slice(self, start: int, stop: int) -> Lazy:
        """Select the values from `start` up to `stop`. Both must be within bounds."""

    @abstractmethod
    def __iter__(self) -> Iterator[Any]:
        """Read the values for user code: plain, writable, and sharing no memory."""

    def borrow(self) -> Iterator[Any]:
        """Read the values for a decoder. Bytes may come as read-only uint8 views."""
        return iter(self)

    def flat(self) -> Flat | None:
        """Read the values concatenated, or return None if that would need an object for each."""
        return None

    def seekable(self) -> Lazy:
        """Adapt the values for a decoder that seeks. Bytes may then come as unread `Source`s."""
        return self

    def stack(self) -> Any:
        """Read the values as a batch. Overrides must give the same result, only faster."""
        return stacked(self)

    def stacks(self, bounds: Sequence[int], fields: int = 1) -> Iterator[Any]:
        """Yield the batches between adjacent `bounds`. Read ahead into 1/`fields` of a buffer."""
        return (self.slice(start, stop).stack() for start, stop in pairwise(bounds))

    @property
    def by_field(self) -> bool:
        """Whether `stack` makes a batch of dicts one field at a time."""
        return False

    @property
    def listed(self) -> bool:
        """Whether `stack` gives a list, whatever the values are."""
        return False

    def joined(self, parts: Sequence[Self], order: Ints) -> Lazy | None:
        """Concatenate `parts`, of which `self` is the first, and reorder their values by `order`.

        Return None if they cannot be read together.
        """
        return None

    def prefetch(self) -> bool:
        """Start to load the stored bytes, on any thread. True if they were cached already."""
        return True


def stacked(values: Iterable[Any]) -> Any:
    """A batch of values, with None where a sample lacks the field."""
    return collate([None if value is MISSING else value for value in values])


def batch_groups(bounds: Sequence[int], samples: int) -> Iterator[Sequence[int]]:
    """Cut the bounds of batches into groups that hold about `samples`, and at least one batch."""
    step = max(1, samples // max(1, bounds[1] - bounds[0]))
    return (bounds[at : at + step + 1] for at in range(0, len(bounds) - 1, step))


def prefetch_all(parts: Iterable[Lazy]) -> bool:
    """Prefetch every one of `parts`."""
    return sum(not part.prefetch() for part in parts) == 0


@dataclass(frozen=True)
class Numbers(Lazy):
    """Scalars that are already in memory, as an array."""

    values: NDArray[Any]

    def __len__(self) -> int:
        return len(self.values)

    def slice(self, start: int, stop: int) -> Lazy:
        return Numbers(self.values[start:stop])

    def __iter__(self) -> Iterator[Any]:
        values: list[Any] = self.values.tolist()
        return iter(values)

    def stack(self) -> Any:
        return to_tensor(self.values.copy())

    def joined(self, parts: Sequence[Numbers], order: Ints) -> Lazy | None:
        if len({(part.values.dtype, part.values.shape[1:]) for part in parts}) > 1:
            return None
        return Numbers(np.concatenate([part.values for part in parts])[order])


@dataclass(frozen=True)
class Wrapper(Lazy):
    """The base of values that map one to one to those of `source`. Subclasses define `__iter__`."""

    source: Lazy

    def __len__(self) -> int:
        return len(self.source)

    def slice(self, start: int, stop: int) -> Self:
        return replace(self, source=self.source.slice(start, stop))

    def __iter__(self) -> Iterator[Any]:
        return iter(self.source)

    def prefetch(self) -> bool:
        return self.source.prefetch()


@dataclass(frozen=True)
class Forwarding(Wrapper):
    """Forwards every method to `source`, and passes the results through `through`."""

    through: Callable[[Iterator[Any]], Iterator[Any]]

    def __iter__(self) -> Iterator[Any]:
        return self.through(iter(self.source))

    def borrow(self) -> Iterator[Any]:
        return self.through(self.source.borrow())

    def seekable(self) -> Lazy:
        return replace(self, source=self.source.seekable())

    def stack(self) -> Any:
        return next(self.through(values.stack() for values in [self.source]))

    def stacks(self, bounds: Sequence[int], fields: int = 1) -> Iterator[Any]:
        return self.through(self.source.stacks(bounds, fields))

    @property
    def by_field(self) -> bool:
        return self.source.by_field

    @property
    def listed(self) -> bool:
        return self.source.listed

    def flat(self) -> Flat | None:
        return next(self.through(values.flat() for values in [self.source]))  # type: ignore[no-any-return]

    def joined(self, parts: Sequence[Self], order: Ints) -> Lazy | None:
        sources: list[Any] = [part.source for part in parts]
        is_alike = len(set(map(type, sources))) == 1
        joined = self.source.joined(sources, order) if is_alike else None
        return joined and replace(self, source=joined)


@dataclass(frozen=True)
class Computed(Wrapper):
    """`fn(value)` for each value of `source`."""

    fn: Callable[[Any], Any]

    def __iter__(self) -> Iterator[Any]:
        return (self.fn(value) for value in self.source)


@dataclass(frozen=True)
class Listed(Wrapper):
    """Values that a batch holds as a list."""

    listed = True

    def stack(self) -> Any:
        return as_list([None if value is MISSING else value for value in self.source])


class Table(ABC):
    """Fields that are planned and read in one step, such as many columns of numbers."""

    specs: Mapping[str, FieldSpec]

    @abstractmethod
    def values(self, name: str, ids: Ints) -> Iterator[Any]:
        """Read one field of the samples `ids`, for user code."""

    def borrow(self, name: str, ids: Ints) -> Iterator[Any]:
        """Like `values`, for a decoder. See `Lazy.borrow`."""
        return self.values(name, ids)

    def flat(self, name: str, ids: Ints) -> Flat | None:
        """Like `values`, but concatenated. See `Lazy.flat`."""
        return None

    def stored_bytes(self, name: str, ids: Ints, as_text: bool) -> tuple[Bytes, Ints] | None:
        """The joined UTF-8 of a field of text, or a field of bytes, and the size of each value."""
        return None

    def seekable(self) -> Table:
        """Adapt the table for a decoder that seeks. See `Lazy.seekable`."""
        return self

    @abstractmethod
    def stack(self, names: Sequence[str], ids: Ints) -> list[Any]:
        """Read a batch of each of these fields."""

    def stacks(self, names: Sequence[str], ids: Ints, bounds: Sequence[int]) -> Iterator[list[Any]]:
        """Call `stack` between adjacent `bounds`. An override can read small batches together."""
        return (self.stack(names, ids[start:stop]) for start, stop in pairwise(bounds))

    @abstractmethod
    def prefetch(self, names: Sequence[str], ids: Ints) -> bool: ...


@dataclass(frozen=True)
class TableField(Lazy):
    """A field of the samples `ids[start:stop]`. A `Record` reads those of one table together."""

    table: Table
    name: str
    ids: Ints
    start: int
    stop: int

    def __len__(self) -> int:
        return self.stop - self.start

    def slice(self, start: int, stop: int) -> TableField:
        return TableField(self.table, self.name, self.ids, self.start + start, self.start + stop)

    @property
    def samples(self) -> Ints:
        return self.ids[self.start : self.stop]

    def __iter__(self) -> Iterator[Any]:
        return self.table.values(self.name, self.samples)

    def borrow(self) -> Iterator[Any]:
        return self.table.borrow(self.name, self.samples)

    def flat(self) -> Flat | None:
        return self.table.flat(self.name, self.samples)

    def seekable(self) -> Lazy:
        return TableField(self.table.seekable(), self.name, self.ids, self.start, self.stop)

    def stack(self) -> Any:
        return self.table.stack([self.name], self.samples)[0]

    def prefetch(self) -> bool:
        return self.table.prefetch([self.name], self.samples)


@dataclass(frozen=True)
class Record(Lazy):
    """Dicts, held field by field so that a batch needs no object for each sample."""

    by_field = True

    fields: dict[str, Lazy]
    count: int

    def __len__(self) -> int:
        return self.count

    def slice(self, start: int, stop: int) -> Lazy:
        return Record({name: v.slice(start, stop) for name, v in self.fields.items()}, stop - start)

    def __iter__(self) -> Iterator[Any]:
        columns = [(name, iter(values)) for name, values in self.fields.items()]
        for _ in range(self.count):
            sample = {}
            for name, values in columns:  # a comprehension would cost a call for each sample
                if (value := next(values)) is not MISSING:
                    sample[name] = value
            yield sample

    def stack(self) -> Any:
        return next(self.stacks([0, self.count]))

    def stacks(self, bounds: Sequence[int], fields: int = 1) -> Iterator[Any]:
        alone, tables = self._by_table()
        columns = {name: values.stacks(bounds, len(alone)) for name, values in alone.items()}
        joined = [(n, v.table.stacks(list(n.values()), v.samples, bounds)) for v, n in tables]
        for span in pairwise(bounds):
            batch = dict.fromkeys(self.fields)
            for name, batches in columns.items():
                batch[name] = values = next(batches)
                if type(values) is list and not self._has(name, values, span):
                    del batch[name]
            for names, stacks in joined:
                batch.update(zip(names, next(stacks), strict=True))
            yield batch

    def seeking(self, names: Container[str]) -> Record:
        """Return the same samples, with the fields `names` made `seekable`."""
        fields = {name: v.seekable() if name in names else v for name, v in self.fields.items()}
        return Record(fields, self.count)

    def _by_table(self) -> tuple[dict[str, Lazy], list[tuple[TableField, dict[str, str]]]]:
        """Separate the plain fields from those of tables.

        For each table, give one of its fields, and the stored names of all.
        """
        alone: dict[str, Lazy] = {}
        tables: dict[tuple[int, ...], tuple[TableField, dict[str, str]]] = {}
        for name, v in self.fields.items():
            if isinstance(v, TableField):
                tables.setdefault((id(v.table), id(v.ids), v.start), (v, {}))[1][name] = v.name
            else:
                alone[name] = v
        return alone, list(tables.values())

    def _has(self, name: str, batch: list[Any], span: tuple[int, int]) -> bool:
        """Tell whether any sample of the batch has this field, even with the value None."""
        if not batch or any(value is not None for value in batch):
            return True
        return any(value is not MISSING for value in self.fields[name].slice(*span))

    def prefetch(self) -> bool:
        alone, tables = self._by_table()
        cached = [v.table.prefetch(list(names.values()), v.samples) for v, names in tables]
        return prefetch_all(alone.values()) and all(cached)
