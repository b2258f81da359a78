"""The writer's input, cut into pieces that can be encoded anywhere."""

from __future__ import annotations

import contextlib
import copy
import itertools
import sys
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
import xxhash
from numpy.typing import NDArray
from PIL import Image

from .._util.arrays import Ints
from ..core.boxes import PlannedBoxes
from ..core.collate import has_tensor_type, to_array
from ..core.columns import Arrays, Blobs
from ..core.field import UNKNOWN
from ..core.lazy import Lazy, Numbers, Record, TableField
from ..core.plan import Context, Plan
from ..errors import DataError, DecodeError, UsageError
from ..formats.paged.classes import LABEL
from ..formats.paged.schema import Schema
from ..stages.node import Node
from ..stages.traits import Traits
from .images import reduce_image

Columns = dict[str, NDArray[Any]]

_GOLDEN = 0x9E3779B97F4A7C15
_SMALL_SAMPLE = 16 << 10
_HASHED_BYTES = 1 << 30  # most bytes hashed per array; about a tenth of a second


class IndexedSource(ABC):
    """Samples that can be read by number."""

    count: int
    schema: Schema | None = None
    names: Sequence[str] = ()
    """The field names, if they are known without reading."""
    kinds: Mapping[str, str] = {}
    classes: Sequence[str] | None = None
    """The names of the values of the field "label"."""
    nullable: Collection[str] = ()
    """The scalar fields that are known to contain None."""
    sparse = False
    """True if samples may lack fields that are not declared optional, as those of tars do."""
    by_block = False
    """True if `read` gives only whole arrays, so that no sample needs an object."""
    is_stored = False
    """True if all values come straight from files, so that reading runs no code of the user's."""

    @abstractmethod
    def read(self, start: int, stop: int) -> tuple[Columns, Iterable[Any] | None]:
        """Read a range. Return the whole-array fields, and samples with the other fields."""

    def narrow(self, start: int, stop: int) -> IndexedSource:
        """Return a source that can read at least this range, and is cheap to pickle."""
        return self

    def fingerprint(self) -> str:
        """Return text that identifies the input beyond its examples, for unfinished writes."""
        return ""

    def examples(self) -> Iterator[Piece]:
        """Yield single samples from all over the input. Any prefix of them is spread too."""
        return (Piece(self, index, index + 1) for index in spread(self.count, 64))

    def pieces(self, size: int, per_shard: int) -> Iterator[Piece]:
        """Yield all samples, in pieces of at most `size` that never cross the end of a shard."""
        for start, stop in _ranges(size, per_shard):
            if start >= self.count:
                return
            yield Piece(self, start, min(stop, self.count))


@dataclass(frozen=True)
class Piece:
    """The samples of `source` from number `start` up to `stop`."""

    source: IndexedSource
    start: int
    stop: int

    @staticmethod
    def of(samples: list[Any], start: int) -> Piece:
        """Make a piece that holds `samples` itself, numbered from `start`."""
        return Piece(ListSource(samples, start), start, start + len(samples))


class ListSource(IndexedSource):
    """Samples in memory, the first of which is sample number `first`."""

    def __init__(self, items: Sequence[Any], first: int = 0) -> None:
        self._items, self._first, self.count = items, first, first + len(items)

    def read(self, start: int, stop: int) -> tuple[Columns, Sequence[Any]]:
        return {}, self._items[start - self._first : stop - self._first]

    def narrow(self, start: int, stop: int) -> IndexedSource:
        return ListSource(self.read(start, stop)[1], start)


class ArraySource(IndexedSource):
    """A dict of arrays or lists, each with one value per sample."""

    def __init__(self, columns: Mapping[str, Any], first: int = 0) -> None:
        self._columns = {
            name: to_array(values.cpu()) if isinstance(values, torch.Tensor) else values
            for name, values in columns.items()
        }
        lengths = {name: _length(name, values) for name, values in self._columns.items()}
        if len(set(lengths.values())) > 1:
            raise UsageError(f"every field needs one value a sample, but they have {lengths}")
        self._first, self.count = first, first + max(lengths.values(), default=0)
        self.by_block = all(map(_is_numeric, self._columns.values()))

    def read(self, start: int, stop: int) -> tuple[Columns, Iterable[Any] | None]:
        cut = self._cut(start, stop)
        if self.by_block:
            return {name: np.asarray(values) for name, values in cut.items()}, None
        return {}, (dict(zip(cut, row, strict=True)) for row in zip(*cut.values(), strict=True))

    def narrow(self, start: int, stop: int) -> IndexedSource:
        return ArraySource(self._cut(start, stop), start)

    def fingerprint(self) -> str:
        digest = xxhash.xxh3_64()
        for values in filter(_is_numeric, self._columns.values()):
            rows = max(1, (1 << 20) // max(1, np.asarray(values[:1]).nbytes))
            step = rows * max(1, np.asarray(values[:1]).nbytes * values.shape[0] // _HASHED_BYTES)
            for start in range(0, values.shape[0], step):
                digest.update(
                    np.ascontiguousarray(values[start : start + rows]).view(np.uint8).data
                )
        return digest.hexdigest()

    def _cut(self, start: int, stop: int) -> dict[str, Any]:
        rows = slice(start - self._first, stop - self._first)
        return {name: values[rows] for name, values in self._columns.items()}


class ChainSource(IndexedSource):
    """One epoch of an indexed chain. Stored arrays are copied a block at a time."""

    def __init__(
        self, chain: Node, epoch: int = 0, *, identity: str = "", sparse: bool = True
    ) -> None:
        self._chain, self._epoch, self._identity, self.sparse = chain, epoch, identity, sparse
        self.kinds, self.classes = chain.traits.kinds if sparse else {}, _classes(chain.traits)
        self.nullable = [n for n, s in chain.traits.fields.items() if s.ragged and s.shape == ()]
        self.count = self._plan.length
        if self.count and isinstance(first := self.take(np.arange(1)), Record):
            self.names = list(first.fields)
            self.by_block = all(map(_is_block, first.fields.values()))
            stored = (TableField, Blobs, Arrays, Numbers)
            self.is_stored = all(isinstance(values, stored) for values in first.fields.values())

    @cached_property
    def _plan(self) -> Plan:
        return self._chain.plan(self._context())

    def _context(self) -> Context:
        return self._chain.seeded(Context(epoch=self._epoch))

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_plan"}

    def take(self, ids: Ints) -> Lazy:
        return self._plan.select(self._epoch * self.count + ids).items

    def examples(self) -> Iterator[Piece]:
        if self.is_stored and self._plan.hints.nbytes <= _SMALL_SAMPLE:  # one read is much quicker
            with contextlib.suppress(DataError):  # retry singly to name the bad sample
                ids = [piece.start for piece in super().examples()]
                return map(Piece.of, ([sample] for sample in self.samples_at(np.array(ids))), ids)
        return super().examples()

    def samples_at(self, ids: Ints) -> list[Any]:
        """Compute these samples. Stored numbers keep their dtypes."""
        return list(rows_of(Piece(self, 0, len(ids)), *self._read(self.take(ids))))

    def read(self, start: int, stop: int) -> tuple[Columns, Iterable[Any] | None]:
        return self._read(self.take(np.arange(start, stop)))

    def _read(self, lazy: Lazy) -> tuple[Columns, Iterable[Any] | None]:
        lazy.prefetch()
        if not isinstance(lazy, Record):
            return {}, lazy
        columns = {n: a for n, v in lazy.fields.items() if (a := _block(v)) is not None}
        rest = {name: values for name, values in lazy.fields.items() if name not in columns}
        return columns, Record(rest, len(lazy)) if rest else None

    def fingerprint(self) -> str:
        return self._identity


class StreamSource:
    """Samples that can only be read in order. The first few serve as examples, and are buffered."""

    count = schema = None
    names: Sequence[str] = ()
    nullable: Collection[str] = ()
    by_block = is_stored = False

    def __init__(
        self,
        samples: Iterable[Any],
        traits: Traits | None = None,
        classes: Sequence[str] | None = None,
    ) -> None:
        """Wrap an iterable. Pass `traits` for a pipe, or optionally `classes` for any other."""
        self.kinds, self.sparse = traits.kinds if traits else {}, traits is not None
        self.classes = _classes(traits) if traits else classes
        self._samples = _snapshots(samples)
        self._head: list[Any] = []
        self._error: DataError | None = None

    def fingerprint(self) -> str:
        return ""

    def examples(self) -> Iterator[Piece]:
        try:
            for index, sample in enumerate(self._samples):
                self._head.append(sample)
                yield Piece.of([sample], index)
        except DataError as error:
            self._error = error  # workers read ahead, so `infer` may end before it gets this error
            raise

    def pieces(self, size: int, per_shard: int) -> Iterator[Piece]:
        if self._error:
            raise self._error
        samples, self._head = itertools.chain(iter(self._head), self._samples), []
        for start, stop in _ranges(size, per_shard):
            items = list(itertools.islice(samples, stop - start))
            if not items:
                return
            yield Piece.of(items, start)


def rows_of(piece: Piece, columns: Columns, samples: Iterable[Any] | None) -> Iterator[Any]:
    """Combine the `columns` and `samples` that a source's `read` returned into single samples."""
    if samples is None:
        samples = ({} for _ in range(piece.start, piece.stop))
    if not columns:
        return iter(samples)
    return (
        {**{name: array[row] for name, array in columns.items()}, **sample}
        for row, sample in enumerate(samples)
    )


def spread(count: int, most: int) -> list[int]:
    """Choose up to `most` of `count` samples, in an order of which any prefix is spread out."""
    # Golden-ratio steps do not align with any period that the data may have.
    steps = [(n * _GOLDEN % 2**64) * count >> 64 for n in range(most if count else 0)]
    return list(dict.fromkeys([*steps, *range(min(count, most))]))[:most]


def memory_size(value: Any) -> int:
    """Estimate the bytes that a value takes in memory."""
    if isinstance(value, Mapping | tuple):
        return sum(map(memory_size, value.values() if isinstance(value, Mapping) else value))
    if isinstance(value, Image.Image):
        return 4 * value.width * value.height
    return int(getattr(value, "nbytes", 0)) or sys.getsizeof(value)


def _classes(traits: Traits) -> Sequence[str] | None:
    return traits.fields.get(LABEL, UNKNOWN).classes


def _ranges(size: int, per_shard: int) -> Iterator[tuple[int, int]]:
    for first in itertools.count(0, per_shard):
        for start in range(first, first + per_shard, size):
            yield start, min(start + size, first + per_shard)


def _length(name: str, values: Any) -> int:
    if isinstance(values, list | tuple | range):
        return len(values)
    if len(getattr(values, "shape", ())):  # a Zarr array has no len()
        return int(values.shape[0])
    raise UsageError(
        f"a dict given to write_paged holds an array or a list for each field, but {name!r} is "
        f"{type(values).__name__}. To write one sample, put it in a list."
    )


def _is_block(values: Lazy) -> bool:
    if isinstance(values, TableField):
        return values.table.specs[values.name].shape is not None
    if isinstance(values, PlannedBoxes):
        return values.column.spec.shape is not None and has_tensor_type(values.column.boxes.dtype)
    return isinstance(values, Numbers) or (isinstance(values, Arrays) and _is_numeric(values))


def _block(values: Lazy) -> NDArray[Any] | None:
    """Read a numeric field as one array of its stored dtype. None if that is not possible."""
    if not _is_block(values):
        return None
    if isinstance(values, Arrays | Numbers):
        return values.read() if isinstance(values, Arrays) else values.values
    return None if isinstance(batch := values.stack(), list) else to_array(batch)


def _is_numeric(values: Any) -> bool:
    dtype = getattr(values, "dtype", None)
    return isinstance(dtype, np.dtype) and dtype.kind not in "OSUT"


def sample_error(number: int, error: Exception) -> DataError:
    """Wrap an error from reading or encoding sample `number` in one that names the sample."""
    if isinstance(error, DecodeError):  # it names the sample's own file
        return DecodeError(str(error))
    kind = "" if isinstance(error, DataError) else f"{type(error).__name__}: "
    return DataError(f"sample {number}: {kind}{error}")


def _snapshots(samples: Iterable[Any]) -> Iterator[Any]:
    """Yield a copy of each sample, since a generator may reuse one buffer."""
    count = 0
    try:
        for sample in samples:
            yield snapshot(sample)
            count += 1
    except Exception as error:
        raise sample_error(count, error) from error


def snapshot(value: Any) -> Any:
    """Copy `value`, so that later changes to it do not affect the result."""
    if isinstance(value, bytes | str | int | float):
        return value
    if isinstance(value, Mapping):
        return {name: snapshot(part) for name, part in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map(snapshot, value))
    if isinstance(value, Image.Image):
        make, arguments = reduce_image(value)  # its file may be closed before it is encoded
        return make(*arguments)
    if isinstance(value, torch.Tensor):
        return value.detach().to("cpu", copy=True)
    if isinstance(value, memoryview):
        return value.tobytes()
    return copy.copy(value) if isinstance(value, np.ndarray | bytearray) else value
