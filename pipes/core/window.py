"""Other ways to look at a dataset: some of its fields, its positions, and runs of samples."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from itertools import islice
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from .._util.arrays import Ints, Keys, place, starts_of
from .._util.randomness import derive
from .._util.validate import check_choice, check_int
from ..errors import UsageError
from .collate import as_sample, to_array
from .columns import ArrayColumn
from .dataset import Column, Dataset
from .field import INDEX, FieldSpec
from .lazy import MISSING, Lazy, Numbers


@dataclass(frozen=True)
class Window:
    """Makes runs of `size` consecutive samples the items of a reader: clips, token sequences.

    Args:
        size: The samples in a run.
        stride: A run starts every this many samples.
        dilation: A run takes samples that lie this far apart.
        within: Episodes, whose ends no run crosses: the name of a field whose value changes
            between them, or the positions at which they start.
        edge: With "drop" only whole runs count. With "repeat" a run starts at every stride of an
            episode, and is padded with the episode's last sample.

    >>> import numpy as np, shardpipes as sp
    >>> np.save("steps.npy", np.arange(7))
    >>> runs = sp.list_shards("steps.npy").read_npy(window=sp.Window(3, stride=2, within=[4]))
    >>> [run["data"].tolist() for run in runs]
    [[0, 1, 2], [4, 5, 6]]
    """

    size: int
    _: KW_ONLY
    stride: int = 1
    dilation: int = 1
    within: str | Sequence[int] | NDArray[Any] | None = None
    edge: Literal["drop", "repeat"] = "drop"

    def __post_init__(self) -> None:
        for name in ("size", "stride", "dilation"):
            check_int(name, getattr(self, name))
        check_choice("edge", self.edge, "drop", "repeat")


def fields_to_open(fields: Sequence[str] | None, window: Window | None) -> list[str] | None:
    """The fields asked for, and the one that marks the window's episodes."""
    if fields is None:
        return None
    names = [fields] if isinstance(fields, str) else list(fields)
    within = getattr(window, "within", None)
    return [*names, within] if isinstance(within, str) and within not in names else names


def view(
    dataset: Dataset,
    fields: Sequence[str] | None = None,
    index_field: str | None = None,
    window: Window | None = None,
) -> Dataset:
    """Apply the keywords that every indexed reader takes."""
    chosen = dataset.only([fields] if isinstance(fields, str) else fields)
    if index_field is not None:
        if index_field in chosen.columns:
            raise UsageError(f"the data has a field {index_field!r}; choose another index_field")
        chosen = replace(chosen, columns={**chosen.columns, index_field: _Positions()})
    if window is None:
        return chosen
    if not isinstance(window, Window):
        raise UsageError(f"window must be a shardpipes.Window, as in Window(8), not {window!r}")
    runs = _Runs(window, _episodes(dataset, window.within))
    return _Windowed(
        shards=dataset.shards,
        starts=np.array([0, runs.starts[-1]]),
        columns={
            name: _RunColumn(c, runs, runs.spec_of(c.spec)) for name, c in chosen.columns.items()
        },
        nbytes=dataset.nbytes,
        identity=derive(dataset.identity, runs.identity()),
        block=max(1, dataset.block_size() // window.stride),
        samples=dataset,
        runs=runs,
    )


class _Positions(Column):
    spec = INDEX

    def take(self, ids: Ints, keys: Keys) -> Lazy:
        return Numbers(ids)


def _episodes(dataset: Dataset, within: Any) -> Ints:
    """Where each episode starts, followed by the count of all samples."""
    count = len(dataset)
    if isinstance(within, str):
        inner = dataset.only([within]).columns[within].changes(count)
    else:
        inner = np.asarray([] if within is None else within)
        whole_numbers = inner.ndim == 1 and (not inner.size or inner.dtype.kind in "iu")
        if not whole_numbers or (np.diff([0, *inner.tolist(), count]) < 0).any():
            raise UsageError(
                "within must name a field, or list the positions at which episodes start, in "
                f"rising order from 0 to {count}"
            )
    return np.unique(np.concatenate([[0], inner.astype(np.int64), [count]]))


class _Runs:
    """Which samples make up each run."""

    def __init__(self, window: Window, episodes: Ints) -> None:
        self.window, self.episodes = replace(window, within=None), episodes
        reach = (window.size - 1) * window.dilation if window.edge == "drop" else 0
        self.starts = starts_of(np.maximum(0, -((reach - np.diff(episodes)) // window.stride)))

    def bounds(self, ids: Ints) -> tuple[Ints, Ints]:
        """The first sample of each run, and the end of its episode."""
        episode, number = place(self.starts, ids)
        return self.episodes[episode] + number * self.window.stride, self.episodes[episode + 1]

    def samples(self, ids: Ints) -> Ints:
        first, stop = self.bounds(ids)
        samples = first[:, None] + np.arange(self.window.size) * self.window.dilation
        if self.window.edge == "repeat":
            np.minimum(samples, stop[:, None] - 1, out=samples)
        return samples.ravel()

    def spec_of(self, spec: FieldSpec) -> FieldSpec:
        """What runs of a field's values are."""
        return spec if spec.shape is None else replace(spec, shape=(self.window.size, *spec.shape))

    def identity(self) -> int:
        window = self.window
        shape = (window.size, window.stride, window.dilation, window.edge)
        return derive(*shape, len(self.episodes), int(self.episodes.sum()))


@dataclass(frozen=True, kw_only=True)
class _Windowed(Dataset):
    samples: Dataset
    runs: _Runs

    def describe(self, sample: int) -> str:
        first = int(self.runs.samples(np.array([sample]))[0])
        return f"the window that starts at {self.samples.describe(first)}"

    @property
    def cache_bytes(self) -> float:
        return self.samples.cache_bytes

    def cost(self) -> tuple[int, int]:
        ranges, size = self.samples.cost()
        window = self.runs.window
        # Neighbours are mostly planned as one range.
        return ranges * (1 + window.size // (16 if window.dilation == 1 else 1)), size * window.size


@dataclass(frozen=True)
class _RunColumn(Column):
    column: Column
    runs: _Runs
    spec: FieldSpec

    def take(self, ids: Ints, keys: Keys) -> Lazy:
        size = self.runs.window.size
        if isinstance(self.column, ArrayColumn) and self.runs.window.dilation == 1:
            first, stop = self.runs.bounds(ids)
            if (first + size <= stop).all() and (runs := self.column.take_runs(first, size, keys)):
                return runs
        values = self.column.take(self.runs.samples(ids), np.repeat(keys, size))
        return _Grouped(values, size, self.spec.ragged)


@dataclass(frozen=True)
class _Grouped(Lazy):
    """Each `size` values as one: an array with one more axis, or else a list."""

    values: Lazy
    size: int
    ragged: bool

    def __len__(self) -> int:
        return len(self.values) // self.size

    def slice(self, start: int, stop: int) -> Lazy:
        return replace(self, values=self.values.slice(start * self.size, stop * self.size))

    def __iter__(self) -> Iterator[Any]:
        if self.ragged:
            return self._lists(iter(self.values))
        return (self._array(index) for index in range(len(self)))

    def borrow(self) -> Iterator[Any]:
        return self._lists(self.values.borrow()) if self.ragged else iter(self)

    def stack(self) -> Any:
        batch = self.values.stack()
        if isinstance(batch, list):
            return list(self._lists(iter(batch)))
        return batch.reshape(len(self), self.size, *batch.shape[1:])

    def prefetch(self) -> bool:
        return self.values.prefetch()

    def _lists(self, values: Iterator[Any]) -> Iterator[list[Any]]:
        for _ in range(len(self)):
            yield [None if value is MISSING else value for value in islice(values, self.size)]

    def _array(self, index: int) -> Any:
        (run,) = self.slice(index, index + 1).stack()
        return as_sample(to_array(run)) if getattr(run, "is_cpu", False) else run
