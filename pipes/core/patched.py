"""Datasets whose items are patches.

`cut` makes each field read a box of its sample, at a place that follows from the sample's key.
`repeated` then makes several items of each sample. Where the places are fixed, it passes the
patch's number as the key. Windows and GPU reads go between the two.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, fields, replace
from typing import Any

import numpy as np

from .._util.arrays import Ints, Keys, divide, place, starts_of
from .._util.digest import digest
from .._util.randomness import derive, scramble, uniform
from ..errors import DataError, UsageError
from ..storage.shard import settings_of
from .boxes import ArrayBoxes, BoxColumn, spec_of
from .collate import to_tensor
from .dataset import Column, Dataset
from .field import FieldSpec
from .foreground import Foreground
from .lazy import Lazy
from .patch import Patch, grid_counts, grid_starts

_PROBED = 64  # samples whose shapes are read when the pipe is built, if that takes a read
_RANGES = 16  # a patch takes about as long to plan as this many ranges


class Places:
    """Chooses the positions of a dataset's patches. `boxes` holds the fields that are cut."""

    def __init__(self, patch: Patch, boxes: Mapping[str, ArrayBoxes], dataset: Dataset) -> None:
        self.patch, self._boxes = replace(patch, around=None, centers=None), boxes
        self.is_random, self._samples = patch.is_random, len(dataset)
        self._size = np.array(patch.size)
        self._points: Ints | None = None
        self._foreground: Foreground | None = None
        self.key = str(patch.size)
        """A string of all that determines the patches. Checkpoints store a hash of it."""
        if (points := patch.centers if patch.around is None else patch.around) is not None:
            self._list(points, "centers" if patch.around is None else "around")
        if patch.foreground is not None:
            cache = settings_of(dataset.shards[0]).cache()
            self._foreground = Foreground(boxes[patch.foreground], len(patch.size), cache)
        chosen = [patch.count, patch.stride, patch.foreground, float(patch.foreground_share)]
        if (chosen := [*chosen, self.is_random]) != [1, None, None, 1, True]:
            self.key += f" {chosen}"

    def _list(self, given: Any, name: str) -> None:
        count, axes = self._samples, len(self._size)
        lists = [np.asarray(each) for each in given] if hasattr(given, "__len__") else []
        wrong = [
            a for a in lists if a.size and (a.shape[1:] != (axes,) or a.dtype.kind not in "iu")
        ]
        if len(lists) != count or wrong:
            found = f"{wrong[0].dtype} {wrong[0].shape} for one" if wrong else f"{len(lists)} lists"
            raise UsageError(
                f"{name} must be whole numbers of shape ({count}, points, {axes}): a list of "
                f"points for each sample; not {found}"
            )
        counts = [a.size // axes for a in lists]
        points = np.concatenate([a.reshape(-1, axes).astype(np.int64) for a in lists])
        extents = np.repeat(self.extents(np.arange(count)), counts, axis=0)
        if not len(points) or ((points >= extents) | ((points < 0) & (name == "centers"))).any():
            raise UsageError(f"{name} must give some sample a point, and none outside it")
        self._points, self._firsts = points, starts_of(counts)
        parts = [np.asarray(given)] if len(set(counts)) == 1 else [points, self._firsts]
        self.key += "".join(f" {digest(part)}" for part in parts)

    def extents(self, ids: Ints) -> Ints:
        """Return the samples' sizes along the patch's axes. Raise if their fields disagree."""
        axes = len(self._size)
        first, *others = self._boxes.values()
        extents = first.shapes(ids)[:, -axes:]
        for other in others:
            differs = (other.shapes(ids)[:, -axes:] != extents).any(axis=1)
            for sample in ids[differs][:1]:
                raise DataError(
                    f"{_described(other, sample)}, but {_described(first, sample)}. A patch is cut "
                    f"at one place in all fields, so their last {axes} axes must agree. Leave "
                    "other fields out with fields=."
                )
        for sample in ids[(extents < self._size).any(axis=1)][:1] if self.patch.pad is None else ():
            raise UsageError(
                f"patch={self.patch.size} does not fit: {_described(first, sample)}. Make it "
                "smaller, or pass patch=Patch(size, pad=0)."
            )
        return extents

    def counts(self) -> Ints | int:
        """How many patches each sample has."""
        if self.patch.stride is not None:
            extents = self.extents(np.arange(self._samples))
            counts: Ints = grid_counts(extents, self._size, self.patch.stride).prod(axis=1)
            return counts
        return self.patch.count if self.is_random else np.diff(self._firsts)

    def __call__(self, ids: Ints, keys: Keys) -> Ints:
        """Return the start coordinates of each patch."""
        extents, size = self.extents(ids), self._size
        if self.patch.stride is not None:
            numbers, rest = grid_counts(extents, size, self.patch.stride), keys.astype(np.int64)
            for axis in reversed(range(len(size))):
                rest, numbers[:, axis] = np.divmod(rest, numbers[:, axis])
            return grid_starts(numbers, extents, size, self.patch.stride)
        last: Ints = np.maximum(extents - size, 0)
        if not self.is_random:
            assert self._points is not None
            corners = self._points[self._firsts[ids] + keys.astype(np.int64)] - size // 2
            return np.asarray(corners.clip(0, last) if self.patch.pad is None else corners)
        draws = np.stack([scramble(keys, derive("patch", n)) for n in range(-len(size), 0)], 1)
        corners = (draws % (last + 1).astype(np.uint64)).astype(np.int64)
        if (points := self._held_points(ids, keys)) is not None:
            near = points - (draws % size.astype(np.uint64)).astype(np.int64)
            corners = np.where(points < 0, corners, near.clip(0, last))
        return np.asarray(corners)

    def _held_points(self, ids: Ints, keys: Keys) -> Ints | None:
        """Choose the point that each patch must contain. A negative point allows any position."""
        if self._foreground is None and self._points is None:
            return None
        points, choices = np.full((len(ids), len(self._size)), -1), scramble(keys, derive("around"))
        if self._points is not None:
            counts = self._firsts[ids + 1] - self._firsts[ids]
            some = np.flatnonzero(counts)
            chosen = (choices[some] % counts[some].astype(np.uint64)).astype(np.int64)
            points[some] = self._points[self._firsts[ids[some]] + chosen]
        elif self._foreground is not None:
            wanted = uniform(keys, derive("foreground")) < self.patch.foreground_share
            for at in np.flatnonzero(wanted).tolist():
                if len(own := self._foreground[ids.item(at)]):
                    points[at] = own[choices.item(at) % len(own)]
        return points


def _described(boxes: ArrayBoxes, sample: int) -> str:
    shape = tuple(boxes.shapes(np.array([sample]))[0].tolist())
    return f"{boxes.path(sample)} has samples of shape {shape}"


@dataclass(frozen=True, kw_only=True)
class CutDataset(Dataset):
    places: Places
    patch_bytes: int
    """Roughly the bytes read for one patch, whose rows are fetched whole."""

    def cost(self) -> tuple[int, int]:
        return _RANGES, min(super().cost()[1], self.patch_bytes)


def cut(dataset: Dataset, patch: Patch, boxes: Mapping[str, ArrayBoxes]) -> CutDataset:
    """Make each field in `boxes` that has enough axes read a patch instead of the whole sample."""
    filled = dataset.starts[:-1][np.diff(dataset.starts) > 0]
    spread = np.arange(0, len(dataset), len(dataset) // _PROBED + 1)
    axes = len(patch.size)
    boxes = {n: b for n, b in boxes.items() if b.shapes(filled[:1]).shape[1] >= axes}
    if not boxes:
        raise UsageError(
            f"patch={patch.size} has more axes than a sample: {dataset.shards[0].path} has fewer. "
            "If each file is one sample, pass stacked=False."
        )
    if patch.foreground not in (None, *boxes):
        raise UsageError(
            f"foreground={patch.foreground!r} is no mask of the samples; choose from {list(boxes)}"
        )
    places, columns, nbytes = Places(patch, boxes, dataset), dict(dataset.columns), 0
    places.extents(filled if all(each.has_shapes for each in boxes.values()) else spread)
    for name, each in boxes.items():
        shapes = each.shapes(filled if each.has_shapes else spread).copy()
        width = int(shapes[:, -1].max(initial=1))
        shapes[:, -axes:] = patch.size
        spec = spec_of(each.dtype, shapes) if len(shapes) else FieldSpec(each.dtype)
        pad = _fill(patch, name, each.dtype)
        columns[name] = BoxColumn(each, spec, patch.size, places, pad, bool(patch.foreground))
        nbytes += int(shapes[:, :-1].prod(axis=1).max(initial=1)) * width * each.dtype.itemsize
    given = {field.name: getattr(dataset, field.name) for field in fields(Dataset)}
    given |= {"columns": columns, "is_random": patch.is_random}
    given["identity"] = derive(dataset.identity, places.key)
    return CutDataset(**given, places=places, patch_bytes=nbytes)


def _fill(patch: Patch, name: str, dtype: np.dtype[Any]) -> Any:
    if patch.pad is None:
        return None
    value = patch.pad.get(name) if isinstance(patch.pad, Mapping) else patch.pad
    with np.errstate(all="ignore"):
        if value is not None and (
            dtype.kind not in "biu" or np.array(value).astype(dtype) == value
        ):
            return value
    raise UsageError(
        f"pad={patch.pad!r} gives field {name!r} no value that {dtype} can hold. Give each field "
        "its own, as in pad={'image': -1024, 'label': 0}."
    )


def with_origin(dataset: Dataset) -> Dataset:
    """Add the field that holds each patch's corner, if one was asked for."""
    if not isinstance(dataset, CutDataset) or (name := dataset.places.patch.origin) is None:
        return dataset
    if name in dataset.columns:
        raise UsageError(f"the data has a field {name!r}; choose another name for origin")
    spec = FieldSpec(np.dtype(np.int64), (len(dataset.places.patch.size),))
    return replace(dataset, columns={**dataset.columns, name: _PatchCorners(dataset.places, spec)})


@dataclass(frozen=True)
class _PatchCorners(Column):
    places: Places
    spec: FieldSpec

    def values(self, ids: Ints, keys: Keys) -> Any:
        return (corner.copy() for corner in self.places(ids, keys))

    def stack(self, ids: Ints, keys: Keys) -> Any:
        return to_tensor(self.places(ids, keys))


def repeated(items: Dataset, samples: Dataset) -> Dataset:
    """Make a dataset with one item per patch of `items`, which are `samples` or their windows."""
    if not isinstance(samples, CutDataset):
        return items
    places = samples.places
    counts = places.counts()
    if not isinstance(items, CutDataset):  # windows
        if not places.is_random and (places.patch.stride is None or len(np.unique(counts)) > 1):
            raise UsageError("window= takes random patches, or a grid on samples of one size")
        counts = int(np.max(counts, initial=1))
    if places.is_random and counts == 1:
        return items
    index = _Numbering(counts if isinstance(counts, int) else starts_of(counts), places.is_random)
    starts = index.firsts(items.starts)
    each = math.ceil(starts[-1] / max(len(items), 1))
    return _RepeatedDataset(
        shards=items.shards,
        starts=starts,
        columns={name: _RepeatedColumn(c, index, c.spec) for name, c in items.columns.items()},
        nbytes=items.nbytes,
        identity=items.identity,
        block=items.block * each if samples.block else 0,
        is_random=places.is_random,
        items=items,
        index=index,
    )


@dataclass(frozen=True)
class _Numbering:
    """Numbers the patches of all samples consecutively."""

    counts: Ints | int
    """The number of patches per sample or, if that varies, each sample's first patch number."""
    is_random: bool

    def firsts(self, samples: Ints) -> Ints:
        return samples * self.counts if isinstance(self.counts, int) else self.counts[samples]

    def locate(self, ids: Ints) -> tuple[Ints, Ints]:
        """Return each patch's sample, and its index within that sample."""
        return divide(ids, self.counts) if isinstance(self.counts, int) else place(self.counts, ids)


@dataclass(frozen=True)
class _RepeatedColumn(Column):
    column: Column
    index: _Numbering
    spec: FieldSpec

    def take(self, ids: Ints, keys: Keys) -> Lazy:
        samples, numbers = self.index.locate(ids)
        return self.column.take(samples, keys if self.index.is_random else numbers.view(np.uint64))


@dataclass(frozen=True, kw_only=True)
class _RepeatedDataset(Dataset):
    items: Dataset
    index: _Numbering

    def describe(self, sample: int) -> str:
        item, number = np.ravel(self.index.locate(np.array([sample]))).tolist()
        return f"patch {number} of {self.items.describe(item)}"

    def locate(self, sample: int) -> tuple[str | None, int]:
        return self.items.locate(self.index.locate(np.array([sample]))[0].item())

    @property
    def cache_bytes(self) -> float:
        return self.items.cache_bytes

    def cost(self) -> tuple[int, int]:
        return self.items.cost()
