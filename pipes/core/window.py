"""Windows of consecutive samples, as the items of a dataset."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from itertools import islice
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from .._util.arrays import Ints, Keys, place, starts_of
from .._util.randomness import derive
from .._util.validate import check_choice, check_int
from ..errors import DataError, UsageError
from .collate import as_sample, to_array
from .columns import ArrayColumn, Arrays
from .dataset import Column, Dataset
from .field import FieldSpec
from .lazy import MISSING, Lazy, Numbers

_CHECKED_AT_ONCE = 1 << 16
_LONGEST, _LONGEST_PADDED = 1 << 28, 1 << 22  # each sample of a padded run is placed by itself


@dataclass(frozen=True)
class Window:
    """Makes runs of `size` consecutive samples the items of a reader: clips, token sequences.

    Args:
        size: The samples in a run.
        stride: A run starts every this many samples.
        dilation: A run takes samples that lie this far apart.
        within: Episodes, whose ends no run crosses: the name of a field with another value
            in each, or the positions at which they start. By default, those that the format has.
        edge: With "drop" only whole runs count. With "repeat" a run starts at every stride of an
            episode, and is padded with the episode's last sample.
        pad_before: Runs start up to this many samples before their episode, and repeat its first.
        pad_after: Runs end up to this many samples after their episode, and repeat its last.
        mask: The name of a boolean field to add, which is false where a run is padded. A field
            with `offsets` gets a mask of its own, named `<field>_<mask>`.
        offsets: For some fields, the samples to take in place of the run's, counted from its
            start. They are padded at both ends of the episode, and do not change which runs exist.

    >>> import numpy as np, shardpipes as sp
    >>> np.save("steps.npy", np.arange(7))
    >>> runs = sp.list_shards("steps.npy").read_npy(window=sp.Window(3, stride=2, within=[4]))
    >>> [run["data"].tolist() for run in runs]
    [[0, 1, 2], [4, 5, 6]]
    >>> window = sp.Window(1, mask="real", offsets={"data": [-1, 0, 2]})
    >>> first = sp.list_shards("steps.npy").read_npy(window=window).peek()
    >>> first["data"].tolist(), first["data_real"].tolist()
    ([0, 0, 2], [False, True, True])
    """

    size: int
    _: KW_ONLY
    stride: int = 1
    dilation: int = 1
    within: str | Sequence[int] | NDArray[Any] | None = None
    edge: Literal["drop", "repeat"] = "drop"
    pad_before: int = 0
    pad_after: int = 0
    mask: str | None = None
    offsets: Mapping[str, Sequence[int]] | None = None

    def __post_init__(self) -> None:
        for name in ("size", "stride", "dilation"):
            check_int(name, getattr(self, name), most=_LONGEST if name == "size" else None)
        if self.pad_before or self.pad_after or self.edge == "repeat":
            check_int("the size of a padded window", self.size, most=_LONGEST_PADDED)
        check_choice("edge", self.edge, "drop", "repeat")
        reach = (self.size - 1) * self.dilation
        for name in ("pad_before", "pad_after"):
            if check_int(name, getattr(self, name), 0) > reach:
                raise UsageError(
                    f"{name} must be at most {reach}, or some runs would be nothing but padding"
                )
        if self.pad_after and self.edge == "repeat":
            raise UsageError(f'edge="repeat" already means pad_after={reach}; pass only one')
        if not isinstance(self.mask, str | None):
            raise UsageError(f"mask must be the name of a field, such as 'real', not {self.mask!r}")
        if self.offsets is not None:
            object.__setattr__(self, "offsets", _checked_offsets(self.offsets))


def _checked_offsets(offsets: Any) -> dict[str, tuple[int, ...]]:
    if not isinstance(offsets, Mapping) or not all(
        np.ndim(each) == 1 and len(each) for each in offsets.values()
    ):
        raise UsageError(
            "offsets must give each of some fields a list that is not empty, as in "
            f"{{'image': [-1, 0], 'action': range(16)}}, not {offsets!r}"
        )
    return {
        name: tuple(check_int(f"each offset of {name!r}, in samples,", n, None) for n in each)
        for name, each in offsets.items()
    }


def windowed(dataset: Dataset, chosen: Dataset, window: Window) -> Dataset:
    if not isinstance(window, Window):
        raise UsageError(f"window must be a shardpipes.Window, as in Window(8), not {window!r}")
    runs = _WindowLayout(
        window, _episodes(dataset, dataset.episodes if window.within is None else window.within)
    )
    return _Windowed(
        shards=dataset.shards,
        starts=np.array([0, runs.starts[-1]]),
        columns=_columns(chosen, runs),
        nbytes=dataset.nbytes,
        identity=derive(dataset.identity, runs.identity()),
        block=max(1, dataset.block_size() // window.stride),
        is_random=dataset.is_random,
        is_foreign=dataset.is_foreign,
        samples=dataset,
        runs=runs,
    )


def _columns(chosen: Dataset, runs: _WindowLayout) -> dict[str, Column]:
    """Make a column of windows for each field, and the columns of their masks."""
    window = runs.window
    own = {name: np.array(each) for name, each in (window.offsets or {}).items()}
    if unknown := [name for name in own if name not in chosen.columns]:
        raise UsageError(f"offsets names {unknown[0]!r}; choose from {sorted(chosen.columns)}")
    columns: dict[str, Column] = {}
    for name, column in chosen.columns.items():
        offsets, spec = own.get(name, runs.offsets), column.spec
        if spec.shape is not None:
            spec = replace(spec, shape=(len(offsets), *spec.shape))
        columns[name] = _RunColumn(column, runs, offsets, spec)
    if window.mask is not None:
        masks = {window.mask: runs.offsets} | {f"{n}_{window.mask}": o for n, o in own.items()}
        for name, offsets in masks.items():
            if name in columns:
                raise UsageError(f"the data has a field {name!r}; choose another name for mask")
            columns[name] = _PaddingMask(runs, offsets, FieldSpec(np.dtype(bool), offsets.shape))
    return columns


def _episodes(dataset: Dataset, within: Any) -> Ints:
    """Where each episode starts, followed by the count of all samples."""
    count = len(dataset)
    if isinstance(within, str):
        inner = dataset.only([within]).columns[within].changes(count)
        _check_contiguous(dataset, within, np.insert(inner, 0, 0)[:count])
    else:
        inner = np.asarray([] if within is None else within)
        whole_numbers = inner.ndim == 1 and (not inner.size or inner.dtype.kind in "iu")
        if not whole_numbers or (np.diff([0, *inner.tolist(), count]) < 0).any():
            raise UsageError(
                "within must name a field, or list the positions at which episodes start, in "
                f"rising order from 0 to {count}"
            )
    return np.unique(np.concatenate([[0], inner.astype(np.int64), [count]]))


def _check_contiguous(dataset: Dataset, name: str, firsts: Ints) -> None:
    """Raise if two separate episodes have the same value, as in a table sorted by time."""
    column, seen = dataset.columns[name], set()
    for at in range(0, len(firsts), _CHECKED_AT_ONCE):
        some = firsts[at : at + _CHECKED_AT_ONCE]
        for first, value in zip(some.tolist(), column.read(some).tolist(), strict=True):
            if repr(value) in seen:
                raise DataError(
                    f"within={name!r}: the value {value!r:.80} comes back at "
                    f"{dataset.describe(first)}, so windows would hold only pieces of its "
                    f"series. Sort the data by {name!r}. If each piece is an episode, pass the "
                    "positions at which they start as within=."
                )
            seen.add(repr(value))


class _WindowLayout:
    """The positions of the samples in each window."""

    def __init__(self, window: Window, episodes: Ints) -> None:
        self.window, self.episodes = replace(window, within=None), episodes
        self.offsets = np.arange(window.size) * window.dilation
        overhang = 0 if window.edge == "repeat" else int(self.offsets[-1]) - window.pad_after
        room = np.diff(episodes) + window.pad_before - overhang
        self.starts = starts_of(np.maximum(0, -(-room // window.stride)))
        self._latest: tuple[Ints, Ints, Ints, Ints] | None = None

    def bounds(self, ids: Ints) -> tuple[Ints, Ints, Ints]:
        """Where each run starts, padding included, and its episode's first and last sample."""
        if (latest := self._latest) is None or latest[0] is not ids:  # all fields ask in turn
            episode, number = place(self.starts, ids)
            first, last = self.episodes.take(episode), self.episodes[1:].take(episode) - 1
            start = first + number * self.window.stride - self.window.pad_before
            latest = self._latest = ids, start, first, last
        return latest[1:]

    def identity(self) -> int:
        window = self.window
        shape: list[Any] = [window.size, window.stride, window.dilation, window.edge]
        if window.pad_before or window.pad_after or window.offsets:
            shape += [window.pad_before, window.pad_after, sorted((window.offsets or {}).items())]
        return derive(*shape, len(self.episodes), int(self.episodes.sum()))


@dataclass(frozen=True, kw_only=True)
class _Windowed(Dataset):
    samples: Dataset
    runs: _WindowLayout

    def describe(self, sample: int) -> str:
        return f"the window that starts at {self.samples.describe(self._first(sample))}"

    def locate(self, sample: int) -> tuple[str | None, int]:
        return self.samples.locate(self._first(sample))

    def _first(self, sample: int) -> int:
        return int(np.ravel(self.runs.bounds(np.array([sample])))[:2].max())

    @property
    def cache_bytes(self) -> float:
        return self.samples.cache_bytes

    def cost(self) -> tuple[int, int]:
        ranges, size = self.samples.cost()
        window = self.runs.window
        frames = max([window.size, *map(len, (window.offsets or {}).values())])
        # Neighbours are mostly planned as one range.
        apart = window.offsets or window.dilation > 1 or window.pad_before + window.pad_after > 32
        return ranges * (1 + frames // (1 if apart else 32)), size * frames


@dataclass(frozen=True)
class _RunColumn(Column):
    column: Column
    runs: _WindowLayout
    offsets: Ints
    spec: FieldSpec

    def take(self, ids: Ints, keys: Keys) -> Lazy:
        (start, first, last), size = self.runs.bounds(ids), len(self.offsets)

        def samples(at: Ints | slice) -> tuple[Ints, Keys]:
            inside = _clip(start[at, None] + self.offsets, first[at, None], last[at, None])
            return inside.ravel(), np.repeat(keys[at], size)

        if isinstance(self.column, ArrayColumn) and (np.diff(self.offsets) == 1).all():
            low, high = (_clip(start + self.offsets[end], first, last) for end in (0, -1))
            if found := self.column.take_runs_where_whole(low, high, size, keys):
                runs, broken = found
                if not len(broken):
                    return runs
                others = self.column.take(*samples(broken))
                others = replace(others, count=len(broken), shape=runs.shape)
                return _Mended(runs.spans, len(ids), runs.dtype, runs.shape, broken, others)
        return _Windows(self.column.take(*samples(slice(None))), size, self.spec.ragged)


def _clip(values: Ints, low: Ints, high: Ints) -> Ints:
    """`np.clip` in place, which is several times as quick for arrays of bounds."""
    return np.minimum(np.maximum(values, low, out=values), high, out=values)


@dataclass(frozen=True)
class _PaddingMask(Column):
    """Whether each of these offsets is within the run's episode."""

    runs: _WindowLayout
    offsets: Ints
    spec: FieldSpec

    def take(self, ids: Ints, keys: Keys) -> Lazy:
        start, first, last = self.runs.bounds(ids)
        low, high = first - start, last - start
        padded = np.flatnonzero((low > self.offsets.min()) | (high < self.offsets.max()))
        real = np.ones((len(ids), len(self.offsets)), bool)
        real[padded] = (self.offsets >= low[padded, None]) & (self.offsets <= high[padded, None])
        return _ArrayRows(real)


class _ArrayRows(Numbers):
    """Arrays that are already in memory, as the rows of one array."""

    def slice(self, start: int, stop: int) -> Lazy:
        return _ArrayRows(self.values[start:stop])

    def __iter__(self) -> Iterator[Any]:
        return map(np.copy, self.values)

    def joined(self, parts: Sequence[Numbers], order: Ints) -> Lazy | None:
        return None


@dataclass(frozen=True)
class _Mended(Arrays):
    """Windows that are each read as one range. Those at `broken` are then replaced by `others`."""

    broken: Ints
    others: Arrays

    def slice(self, start: int, stop: int) -> _Mended:
        low, high = self.broken.searchsorted([start, stop]).tolist()
        broken, others = self.broken[low:high] - start, self.others.slice(low, high)
        return _Mended(self.spans[start:stop], stop - start, self.dtype, self.shape, broken, others)

    def read(self) -> NDArray[Any]:
        rows = super().read()
        if len(self.broken):
            rows[self.broken] = self.others.read()
        return rows

    def reader(self) -> Callable[[int, int], NDArray[Any]]:
        if not len(self.broken):
            return super().reader()
        runs, others = super().reader(), self.others.reader()

        def read(start: int, stop: int) -> NDArray[Any]:
            rows, (low, high) = runs(start, stop), self.broken.searchsorted([start, stop]).tolist()
            if low < high:
                rows[self.broken[low:high] - start] = others(low, high)
            return rows

        return read

    def joined(self, parts: Sequence[Arrays], order: Ints) -> Lazy | None:
        return None

    def prefetch(self) -> bool:
        return all([super().prefetch(), not len(self.broken) or self.others.prefetch()])


@dataclass(frozen=True)
class _Windows(Lazy):
    """Groups every `size` values into one: an array with one more axis, or a list."""

    values: Lazy
    size: int
    ragged: bool

    def __len__(self) -> int:
        return len(self.values) // self.size

    def slice(self, start: int, stop: int) -> _Windows:
        return replace(self, values=self.values.slice(start * self.size, stop * self.size))

    def __iter__(self) -> Iterator[Any]:
        if self.ragged:
            return self._lists(iter(self.values))
        return (self._array(index) for index in range(len(self)))

    def borrow(self) -> Iterator[Any]:
        return self._lists(self.values.borrow()) if self.ragged else iter(self)

    def stack(self) -> Any:
        return self._grouped(self.values.stack())

    def stacks(self, bounds: Sequence[int], fields: int = 1) -> Iterator[Any]:
        wide = [bound * self.size for bound in bounds]
        yield from map(self._grouped, self.values.stacks(wide, fields))

    def _grouped(self, batch: Any) -> Any:
        if isinstance(batch, list):
            return [batch[at : at + self.size] for at in range(0, len(batch), self.size)]
        count, *shape = batch.shape
        return batch.reshape(count // self.size, self.size, *shape)

    def prefetch(self) -> bool:
        return self.values.prefetch()

    def _lists(self, values: Iterator[Any]) -> Iterator[list[Any]]:
        for _ in range(len(self)):
            yield [None if value is MISSING else value for value in islice(values, self.size)]

    def _array(self, index: int) -> Any:
        (run,) = self.slice(index, index + 1).stack()
        return as_sample(to_array(run)) if getattr(run, "is_cpu", False) else run
