"""Builds a dataset from the arrays that a format describes."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple, Protocol

import numpy as np
import xxhash

from ..._util.arrays import Ints, Keys, place, starts_of
from ..._util.randomness import derive
from ..._util.validate import check_choice
from ..._util.wording import option
from ...core.boxes import ArrayBoxes, BoxColumn, spec_of
from ...core.dataset import Column, Dataset
from ...core.field import FieldSpec
from ...core.mixed import common_dtype
from ...core.patch import Patch, fields_to_cut, patches_in
from ...core.patched import cut
from ...core.window import Window
from ...errors import DataError, UsageError
from ...storage import Files, Shard
from ...storage.shard import map_shards, settings_of
from ..npy.chunks import ArrayChunks
from ..npy.header import StoredArray
from ..npy.pairing import check_aligned
from .array import ChunkedArray, OneChunk
from .codecs import is_seekable
from .column import ChunkedBoxes
from .unpacked import Unpacker, decoded_share

Shards = Sequence[Shard] | Mapping[str, Sequence[Shard]]

_PROBED = 4
_REUSE = 2.5  # cache a chunk if a pass decodes it at least this many times
_WASTE = 4  # decoded bytes for each wanted byte, from which caching helps later passes
_ALWAYS_CACHED = 2 << 30  # data up to this size stays in any cache, so it is shuffled freely
_WINDOWS_IN_BLOCK = 8


class ArrayGroup(NamedTuple):
    """Arrays that share their samples: those of a file, an episode or a plate's position."""

    path: str
    """The path of the file or the store."""
    name: str
    """The group's path inside the file or the store."""
    arrays: Mapping[str, ChunkedArray]
    """The arrays by field name. A lone array has the name ""."""
    episodes: Sequence[int] = (0,)
    """The samples at which episodes start."""

    def __str__(self) -> str:
        return f"{self.path}/{self.name}" if self.name else self.path


class Describe(Protocol):
    def __call__(self, shard: Shard, names: Sequence[str] | None) -> list[ArrayGroup]:
        """List a file's groups, with the arrays `names` or else with the default ones."""


def open_arrays(
    describe: Describe,
    shards: Shards,
    fields: Sequence[str] | None,
    stacked: bool,
    patch: Patch | None,
    window: Window | None,
    name_field: str | None,
) -> Dataset:
    check_choice("stacked", stacked, True, False)
    window = window if isinstance(window, Window) else None
    wanted = None if fields is None else [n for n in fields if n != name_field]
    arrays = _fields(describe, shards, fields_to_cut(wanted or None, patch))
    found = {name: _ArrayField(name, rows, stacked) for name, rows in arrays.items()}
    hint = f" If each file is one sample, pass {option('stacked', False)}." * stacked
    check_aligned({n: (f.starts, list(map(str, f.groups))) for n, f in found.items()}, hint)
    first, nbytes = next(iter(found.values())), sum(field.nbytes for field in found.values())
    columns, boxes, blocks = {}, {}, [0]
    for name, field in found.items():
        columns[name], boxes[name], block = field.read(patch, window, nbytes)
        blocks.append(block)
    if name_field is not None:
        if name_field in columns:
            raise UsageError(f"the data has a field {name_field!r}; choose another name_field")
        columns[name_field] = _Names(list(map(str, first.groups)), first.starts)
    episodes = (
        at + start
        for at, g in zip(first.starts.tolist(), first.groups, strict=False)
        for start in g.episodes
    )
    dataset = Dataset(
        [array.store.shard for array in first.arrays],
        first.starts,
        columns,
        max(1, nbytes),
        derive("arrays", stacked, *(field.identity() for field in found.values())),
        max(blocks) if nbytes > _ALWAYS_CACHED else 0,
        episodes=np.fromiter(episodes, np.int64) if stacked else None,
        shard_names=list(map(str, first.groups)),
    )
    return dataset if patch is None else cut(dataset, patch, boxes)


def _fields(
    describe: Describe, shards: Shards, fields: Sequence[str] | None
) -> dict[str, list[tuple[ArrayGroup, ChunkedArray]]]:
    """Collect each field's arrays.

    If there are several sources, a source with several arrays prefixes their names with its own.
    """
    sources = shards if isinstance(shards, Mapping) else {"data": shards}
    found: dict[str, list[tuple[ArrayGroup, ChunkedArray]]] = {}
    for source, files in sources.items():
        inner, prefix = fields, f"{source}." if len(sources) > 1 else ""
        if fields is not None and prefix:
            named = [name.removeprefix(prefix) for name in fields if name.startswith(prefix)]
            if (inner := None if source in fields else named) == []:
                continue
        described = map_shards(partial(describe, names=inner), files)
        groups = [group for each in described for group in each]
        for group in groups:
            if not group.arrays or group.arrays.keys() != groups[0].arrays.keys():
                raise DataError(
                    f"{group} has the arrays {list(group.arrays)}, but {groups[0]} has "
                    f"{list(groups[0].arrays)}. Choose what they share with {option('fields')}."
                    if group.arrays or groups[0].arrays
                    else f"{group} holds no arrays. Name the file or group that does."
                )
        for name in groups[0].arrays:
            is_alone = not name or (prefix and inner is None and len(groups[0].arrays) == 1)
            found[source if is_alone else prefix + name] = [(g, g.arrays[name]) for g in groups]
    if not found:
        raise UsageError(f"there are no fields {fields}; choose from {list(sources)}")
    return found


def missing_field(where: str, name: str, offered: Sequence[str]) -> UsageError:
    return UsageError(f"{where} has no field {name!r}; choose from {list(offered)!r:.1000}")


class _ArrayField:
    def __init__(
        self, name: str, rows: Sequence[tuple[ArrayGroup, ChunkedArray]], stacked: bool
    ) -> None:
        self._name, self._stacked = name, stacked
        self.groups, self.arrays = [group for group, _ in rows], [array for _, array in rows]
        for index, array in enumerate(self.arrays if stacked else ()):
            if not array.shape:  # one value for a whole episode
                lengths = [a.shape[0] for a in self.groups[index].arrays.values() if a.shape]
                self.arrays[index] = array.repeated(max(lengths, default=1))
        first = self.arrays[0]
        dtypes = list(dict.fromkeys(array.dtype for array in self.arrays))
        dtype = common_dtype(dtypes)
        if dtype is None and all(
            each.kind in "biuf" and (each.kind == "f" or each.itemsize < 8) for each in dtypes
        ):
            dtype = np.result_type(*dtypes)  # scans are often stored as integers or as floats
        for array in self.arrays:
            if len(array.shape) != len(first.shape) or (
                dtype is None and array.dtype != first.dtype
            ):
                raise DataError(
                    f"{array.store.name} holds {array.dtype} {array.shape}, but {first.store.name} "
                    f"holds {first.dtype} {first.shape}. The arrays of field {name!r} need the "
                    "same number of axes, and a dtype that holds them all. If they are different "
                    "fields, list them as such: {'image': 'images/*', 'label': 'labels/*'}"
                )
        self._dtype = np.dtype(dtype)
        self.starts = starts_of([array.shape[0] if stacked else 1 for array in self.arrays])
        self.nbytes = sum(math.prod(array.shape) for array in self.arrays) * self._dtype.itemsize

    def identity(self) -> int:
        """Hash the names, shapes and a few bytes. The key is the same for a copy of the data."""
        rows = zip(self.groups, self.arrays, strict=True)
        names = (
            f"{g.path.rpartition('/')[2]} {g.name} {a.shape} {a.axes} {a.picks}" for g, a in rows
        )
        glimpses = b"".join(a.glimpse() for a in self.arrays[:: -(-len(self.arrays) // _PROBED)])
        return derive(str(self._dtype), xxhash.xxh3_64_intdigest(glimpses), *names)

    def read(
        self, patch: Patch | None, window: Window | None, nbytes: int
    ) -> tuple[Column, ArrayBoxes, int]:
        """Build the column and its boxes, and say how many samples should be read together."""
        if table := self._table():
            return table.column(), table.boxes(), 0
        unpacker, block = self._unpacker(patch, window, nbytes)
        boxes = ChunkedBoxes(self.arrays, self.starts, self._stacked, self._dtype, unpacker)
        shapes = np.array([array.shape[self._stacked :] for array in self.arrays], np.int64)
        spec = FieldSpec(ragged=True) if self._dtype.hasobject else spec_of(self._dtype, shapes)
        return BoxColumn(boxes, spec), boxes, block

    def _table(self) -> ArrayChunks | None:
        """Describe the arrays like those of npy files, if each is one plain byte range."""
        numbers: dict[Shard, int] = {}
        stored = []
        for array in self.arrays:
            store = array.store
            if not isinstance(store, OneChunk) or store.codecs or array.scale or array.picks:
                return None
            number = numbers.setdefault(store.shard, len(numbers))
            stored.append(
                (number, StoredArray(store.start, array.stored_dtype, array.shape, array.strides))
            )
        is_even = not self._stacked or len({array.shape[1:] for array in self.arrays}) == 1
        if not is_even or common_dtype([array.dtype for array in self.arrays]) is None:
            return None
        return ArrayChunks.of(self._name, Files(list(numbers)), stored, self._stacked)

    def _unpacker(
        self, patch: Patch | None, window: Window | None, nbytes: int
    ) -> tuple[Unpacker | None, int]:
        """Decide whether to cache decoded chunks. Return the unpacker, if any, and the block size.

        The unpacker may depend on the machine, but the block size must not.
        """
        array = next((a for a in self.arrays if a.store.codecs and all(a.shape)), None)
        if array is None:
            return None, 0
        box: list[int | None] = [None] * len(array.shape)
        items, frames = 1.0, 1
        if self._stacked:
            frames = (
                len((window.offsets or {}).get(self._name, range(window.size))) if window else 1
            )
            items, box[0] = array.shape[0] / (window.stride if window else 1), frames
        if patch:
            shape = array.shape[self._stacked :]
            fits = len(shape) >= len(patch.size)
            items *= patches_in(patch, shape) if fits else patch.count
            box[len(box) - fits * len(patch.size) :] = patch.size if fits else ()
        sizes = [min(size or extent, extent) for size, extent in zip(box, array.shape, strict=True)]
        share, cache = decoded_share(array, sizes), settings_of(array.store.shard).cache()
        if items * share >= _REUSE:
            rows = max(array.chunks[0], _WINDOWS_IN_BLOCK * frames * (frames > 1))
            return Unpacker(cache, box), min(rows, array.shape[0]) if self._stacked else 1
        is_wasteful = share * math.prod(array.shape) >= _WASTE * math.prod(sizes)
        stays = nbytes <= cache.limit // 2 and not is_seekable(array.store.codecs)
        return Unpacker(cache, box) if is_wasteful and stays else None, 0


@dataclass(frozen=True)
class _Names(Column):
    names: Sequence[str]
    starts: Ints
    spec = FieldSpec(ragged=True)

    def values(self, ids: Ints, keys: Keys) -> Iterator[str]:
        return (self.names[row] for row in place(self.starts, ids)[0].tolist())


def channels_moved(
    array: ChunkedArray, axes: str, patch: Patch | None, always: bool
) -> ChunkedArray:
    """Move the axes X, Y and Z last, if `always` or if the patch would cut another axis."""
    check_choice("channels_first", always, True, False)
    spatial = [n for n, axis in enumerate(axes) if axis in "XYZ"]
    others = [n for n in range(len(axes)) if n not in spatial]
    size = len(patch.size) if patch else 0
    if always or (others and size <= len(spatial) and others[-1] >= len(axes) - size):
        return array.transposed(others + spatial)
    return array
