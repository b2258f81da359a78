"""HDF5 and NetCDF4 files. h5py lists their chunks, and reads only what has no plain layout."""

from __future__ import annotations

import contextlib
import fnmatch
import math
import operator
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from ..._util.arrays import Ints
from ..._util.validate import import_optional
from ...core.boxes import Array
from ...core.dataset import Dataset
from ...core.patch import patch_from
from ...core.window import Window
from ...errors import UsageError
from ...storage import Files, Shard
from ...storage.cache.maps import Maps
from ...storage.patterns import natural
from ..format import Format
from .array import ChunkedArray, ChunkStore, InFile, ListedChunks, OneChunk, Shape, describing
from .codecs import Codec, codec_named
from .conventions import ATTRIBUTES, along_samples, scale_of
from .reader import ArrayGroup, Shards, missing_field, open_arrays

_FILTERS = {1: "zlib", 2: "shuffle", 3: "fletcher32", 32000: "lzf", 32001: "blosc", 32015: "zstd"}
_EPISODE = re.compile(r"(demo|ep|episode|traj|trajectory)[_-]?\d+")
_NO_VARIABLE = b"This is a netCDF dimension but not a netCDF variable"
_PIECE_BYTES = 1 << 20  # read at a time from an unchunked array that needs h5py
_PIECE_OBJECTS = 64
_COST, _LEAST_COST = 8, 64 << 10  # overstate a chunk's size in the budget, so few are cached

_read: Maps[Array] = Maps()


def open_hdf5(
    shards: Shards,
    fields: Sequence[str] | None = None,
    *,
    stacked: bool = True,
    patch: Any = None,
    window: Window | None = None,
    name_field: str | None = None,
    groups: str | None = None,
    mask_and_scale: bool = True,
) -> Dataset:
    def describe(shard: Shard, names: Sequence[str] | None) -> list[ArrayGroup]:
        found, files = [], Files([shard])
        with describing(shard.path), _opened(shard) as file:
            for path in _groups(file, groups, names, shard.path):
                where = f"{shard.path}/{path}" if path else shard.path
                arrays = {}
                for name, dataset in _datasets(file[path or "/"], names, stacked, where).items():
                    with describing(f"{shard.path}, {dataset.name}"):
                        arrays[name] = _array(files, dataset, mask_and_scale)
                found.append(ArrayGroup(shard.path, path, arrays))
        return found

    return open_arrays(describe, shards, fields, stacked, patch_from(patch), window, name_field)


def _h5py() -> Any:
    return import_optional("h5py", "volumes", "reading HDF5")


@contextlib.contextmanager
def _opened(shard: Shard) -> Iterator[Any]:
    with shard.open() as stream, _h5py().File(stream) as file:
        yield file


def _groups(file: Any, pattern: str | None, names: Sequence[str] | None, where: str) -> list[str]:
    """List the groups that match `pattern`. Default: groups named like episodes, or the root."""

    def inside(path: str) -> list[str]:
        group = file.get(path or "/")
        names = sorted(group, key=natural) if isinstance(group, _h5py().Group) else []
        return [f"{path}/{name}".lstrip("/") for name in names]

    def is_group(path: str) -> bool:
        return isinstance(file.get(path), _h5py().Group)

    if pattern is None:
        for parent in () if names and all(name in file for name in names) else ("", "data"):
            found = [p for p in inside(parent) if _EPISODE.fullmatch(p.rpartition("/")[2])]
            if found := list(filter(is_group, found)):
                return found
        return [""]
    found = [""]
    for part in filter(None, pattern.split("/")):
        below = (path for parent in found for path in inside(parent))
        found = [
            p for p in below if fnmatch.fnmatchcase(p.rpartition("/")[2], part) and is_group(p)
        ]
    if not found:
        raise UsageError(
            f"{where} has no group that matches {pattern!r}; it holds {inside('')[:20]}"
        )
    return found


def _datasets(group: Any, names: Sequence[str] | None, stacked: bool, where: str) -> dict[str, Any]:
    if names is not None:
        for name in names:
            if not isinstance(_child(group, name), _h5py().Dataset):
                raise missing_field(where, name, list(_datasets(group, None, False, where)))
        return {name: group[name] for name in names}
    found = {n: d for n, d in _walk(group, "", [group.id]) if not _is_dimension(d)}
    if stacked and any("DIMENSION_LIST" in dataset.attrs for dataset in found.values()):
        chosen = along_samples({n: (d.shape, _first_dimension(d)) for n, d in found.items()})
        return {name: found[name] for name in chosen}
    return found


def _child(group: Any, path: str) -> Any:
    for name in filter(None, path.split("/")):
        if not isinstance(group, _h5py().Group):
            return None
        if isinstance(link := group.get(name, getlink=True), _h5py().ExternalLink):
            raise ValueError(f"{path!r} links to the file {link.filename!r}, which must be listed")
        group = group.get(name)
    return group


def _walk(group: Any, prefix: str, above: list[Any]) -> Iterator[tuple[str, Any]]:
    for name in sorted(group, key=natural):
        if isinstance(child := _child(group, name), _h5py().Dataset):
            yield prefix + name, child
        elif isinstance(child, _h5py().Group) and child.id not in above:
            yield from _walk(child, f"{prefix}{name}/", [*above, child.id])


def _is_dimension(dataset: Any) -> bool:
    return "NAME" in dataset.attrs and str(dataset.attrs["NAME"]).count(_NO_VARIABLE.decode()) > 0


def _first_dimension(dataset: Any) -> list[str]:
    if dataset.is_scale:
        return [dataset.name]
    return [scale.name for axis in list(dataset.dims)[:1] for scale in axis.values()]


def _array(files: Files, dataset: Any, scaled: bool) -> ChunkedArray:
    h5py, shape, dtype, name = _h5py(), dataset.shape, dataset.dtype, dataset.name
    if shape is None:
        raise ValueError("it has no shape")
    plist, chunks = dataset.id.get_create_plist(), dataset.chunks
    if dataset.is_virtual or plist.get_external_count():
        raise ValueError("its values are in other files, which must be listed in its place")
    filters = [plist.get_filter(number)[0] for number in range(plist.get_nfilters())]
    is_plain = dtype.kind in "biufc" and dataset.id.get_type() == h5py.h5t.py_create(dtype, True)
    dtype = np.dtype(dtype.str if dtype.kind != "V" else dtype.descr)  # drops h5py's metadata
    nbytes, start = math.prod(shape) * dtype.itemsize, dataset.id.get_offset()
    store: ChunkStore
    if is_plain and start is not None and dataset.id.get_storage_size() == nbytes > 0:
        store, chunks = OneChunk(files, name, start, nbytes), shape
    elif (
        is_plain and chunks and _FILTERS.keys() >= set(filters) and not dataset.file.userblock_size
    ):
        codecs = tuple(codec_named(_FILTERS[n], {}, dtype.itemsize) for n in reversed(filters))
        store = _Hdf5Chunks(files, name, codecs, shape, chunks)
    else:
        for number in filters:
            if not h5py.h5z.filter_avail(number):
                raise ValueError(f"h5py lacks its filter {number}; import hdf5plugin first")
        rows = (
            _PIECE_OBJECTS
            if dtype.hasobject
            else _PIECE_BYTES * (shape or [1])[0] // max(nbytes, 1)
        )
        chunks = (
            chunks
            or tuple(max(1, n) for n in (min(rows, *shape[:1], rows), *shape[1:]))[: len(shape)]
        )
        store = _ByH5py(files, name, chunks, dtype, (Codec("h5py"),))
    attributes = {n: dataset.attrs[n] for n in ATTRIBUTES if scaled and n in dataset.attrs}
    fill = dataset.fillvalue if isinstance(store, _Hdf5Chunks) else 0
    return replace(
        ChunkedArray(store, shape, dtype, chunks, fill), scale=scale_of(dtype, attributes)
    )


class _Hdf5Chunks(ListedChunks):
    def __init__(
        self, files: Files, name: str, codecs: tuple[Codec, ...], shape: Shape, chunks: Shape
    ) -> None:
        super().__init__(
            files, name, codecs, tuple(-(-n // c) for n, c in zip(shape, chunks, strict=True))
        )
        self._dataset, self._chunks = name, chunks

    def fill_table(self, table: Ints) -> None:
        rows = table.reshape(*self.grid, 3)

        def note(chunk: Any) -> None:
            coords = tuple(map(operator.floordiv, chunk.chunk_offset, self._chunks))
            if all(map(operator.lt, coords, self.grid)):
                rows[coords] = chunk.byte_offset, chunk.size, chunk.filter_mask

        with _opened(self.shard) as file:
            file[self._dataset].id.chunk_iter(note)

    def codecs_of(self, number: int) -> tuple[Codec, ...]:
        """Return a chunk's codecs. Each set bit of `number` is a filter that the writer skipped."""
        last = len(self.codecs) - 1
        return tuple(c for n, c in enumerate(self.codecs) if not number >> (last - n) & 1)


class _ByH5py(InFile):
    """Reads strings, records and unknown filters with h5py. The file is open only during a read."""

    has_ranges = False

    def __init__(
        self,
        files: Files,
        name: str,
        chunks: Shape,
        dtype: np.dtype[Any],
        codecs: tuple[Codec, ...],
    ) -> None:
        super().__init__(files, name, codecs)
        self._dataset, self._chunks, self._dtype = name, chunks, dtype

    def locate(self, coords: Shape) -> Array:
        key = self.stamp(coords), self._dataset, coords
        if (chunk := _read.get(key)) is not None:
            return chunk
        box = tuple(
            slice(n * size, (n + 1) * size) for n, size in zip(coords, self._chunks, strict=True)
        )
        with describing(f"{self.name}, chunk {list(coords)},"), _opened(self.shard) as file:
            dataset, chunk = file[self._dataset], np.zeros(self._chunks, self._dtype)
            is_text = self._dtype.hasobject and _h5py().check_string_dtype(dataset.dtype)
            values = (dataset.asstr() if is_text else dataset)[box]
            chunk[tuple(map(slice, np.shape(values))) if box else ()] = values
        if self._dtype.hasobject and not is_text:
            return chunk  # not cached, since the caller may change the arrays in it
        return _read.put(key, chunk, _COST * chunk.nbytes + _LEAST_COST, None)


HDF5 = Format(
    "hdf5", [".h5", ".hdf5", ".he5", ".nc", ".nc4"], b"\x89HDF\r\n\x1a\n", open_hdf5, by_field=True
)
