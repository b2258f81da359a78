"""Reads the metadata of a Zarr 2 or 3 array, and locates its chunks.

The metadata is plain JSON. The zarr package would take a second to import, and would build any
codec that the file names.
"""

from __future__ import annotations

import base64
import json
import math
import operator
import struct
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from ..._util.arrays import Ints
from ...core.boxes import c_strides
from ...errors import DataError
from ...storage import File, Shard
from ...storage.cache.maps import Maps
from ...storage.tree import Tree
from ..npy.reader import probe
from .array import MOST_CHUNKS, ChunkedArray, ChunkStore, Shape, decoding, describing
from .codecs import Chunk, Codec, codec_named, read_box
from .conventions import scale_of

Json = dict[str, Any]

_MOST_METADATA = 64 << 20
_ENTRY = 16  # bytes of a chunk's offset and size in a shard's index
_NUMBERS = [r"bool", r"bfloat16", r"complex64", r"complex128", r"float16", r"float32", r"float64"]
_NUMBERS += [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]

_indexes: Maps[Ints] = Maps()


class ZarrStore(Tree):
    """A Zarr store, given by the metadata file at its top."""

    def __init__(self, marker: Shard) -> None:
        super().__init__(marker)
        self.is_v3 = marker.path.endswith("zarr.json")

    def document(self, folder: str, name: str) -> Json | None:
        path = f"{folder}/{name}".lstrip("/")
        if (file := self.open(path)) is None:
            return None
        with describing(file.path):
            if file.size > _MOST_METADATA:
                raise ValueError(f"it passes the limit of {_MOST_METADATA} bytes")
            document = json.loads(file.read(0, file.size).tobytes())
            if not isinstance(document, dict):
                raise ValueError("it holds no JSON object")
        return document

    def attributes(self, path: str) -> Json:
        if self.is_v3:
            return (self.document(path, "zarr.json") or {}).get("attributes") or {}
        return self.document(path, ".zattrs") or {}

    def metadata(self, path: str) -> Json | None:
        """Return the metadata of the array at `path`, if there is one."""
        found = self.document(path, "zarr.json" if self.is_v3 else ".zarray")
        return found if found and found.get("node_type", "array") == "array" else None

    def array(self, path: str, metadata: Json, attributes: Json | None = None) -> ChunkedArray:
        """Open an array.

        With `attributes`, packed and missing values become floats, as in xarray.
        """
        with describing(self.path(path)):
            layout = (_v3 if self.is_v3 else _v2)(metadata)
            dtype, shape, store = (
                layout.dtype,
                tuple(metadata["shape"]),
                ZarrChunks(self, path, layout),
            )
            array = ChunkedArray(store, shape, dtype, layout.chunks, layout.fill)
            strides = c_strides([layout.chunks[axis] for axis in layout.order], dtype.itemsize)
            return replace(
                array,
                strides=tuple(strides[layout.order.index(axis)] for axis in range(len(shape))),
                scale=scale_of(dtype, _with_fill_value(attributes or {}, metadata, layout)),
            )


def _with_fill_value(attributes: Json, metadata: Json, layout: _ZarrLayout) -> Json:
    """Add `_FillValue`, which xarray keeps as the fill value in Zarr 2, and in base64 in Zarr 3."""
    fill = attributes.get("_FillValue")
    if isinstance(fill, str) and layout.dtype.kind == "f":
        fill = struct.unpack("<d", base64.b64decode(fill))
    elif "_ARRAY_DIMENSIONS" in attributes and fill is None and metadata["fill_value"] is not None:
        fill = layout.fill
    return {**attributes, "_FillValue": fill}


def placed(array: ChunkedArray, path: str, verify: Callable[[], None] | None) -> ChunkedArray:
    """Copy an array's description to another path. `verify` runs before its first read."""
    chunks = array.store
    assert isinstance(chunks, ZarrChunks)
    return replace(array, store=ZarrChunks(chunks.store, path, chunks.layout, verify))


class _Sharding(NamedTuple):
    chunks: Shape
    """How many chunks a shard has along each axis."""
    at_end: bool
    codecs: tuple[Codec, ...]
    dtype: np.dtype[Any]


class _ZarrLayout(NamedTuple):
    dtype: np.dtype[Any]
    fill: Any
    chunks: Shape
    order: Sequence[int]
    """The axes of a decoded chunk, outermost first."""
    codecs: tuple[Codec, ...]
    separator: str
    prefix: tuple[str, ...] = ()
    sharding: _Sharding | None = None


def _v2(metadata: Json) -> _ZarrLayout:
    described = metadata["dtype"]
    dtype = np.dtype(described if isinstance(described, str) else [tuple(p) for p in described])
    steps = [metadata["compressor"], *reversed(metadata.get("filters") or [])]
    codecs = tuple(codec_named(step["id"], step, dtype.itemsize) for step in steps if step)
    chunks = tuple(metadata["chunks"])
    order = range(len(chunks))[:: {"C": 1, "F": -1}[metadata["order"]]]
    separator = _separator(metadata.get("dimension_separator") or ".")
    return _ZarrLayout(
        dtype, _fill(metadata["fill_value"], dtype), chunks, order, codecs, separator
    )


def _v3(metadata: Json) -> _ZarrLayout:
    grid, settings = _named(metadata["chunk_grid"])
    keys, key_settings = _named(metadata["chunk_key_encoding"])
    if grid != "regular" or keys not in ("default", "v2") or metadata.get("storage_transformers"):
        raise ValueError(f"its grid {grid!r}, its keys {keys!r} or its transformers are not read")
    chunks, steps, sharding = tuple(settings["chunk_shape"]), metadata["codecs"], None
    if len(steps) == 1 and _named(steps[0])[0] == "sharding_indexed":
        inner = steps[0]["configuration"]
        outer, chunks, steps = chunks, tuple(inner["chunk_shape"]), inner["codecs"]
        counts = tuple(n // size for n, size in zip(outer, chunks, strict=True))
        if (
            any(map(operator.mod, outer, chunks))
            or not 0 < min(counts, default=1) <= math.prod(counts) <= MOST_CHUNKS
        ):
            raise ValueError(f"its shards of {outer} cannot hold chunks of {chunks}")
        index_dtype, order, codecs = _pipeline(inner["index_codecs"], np.dtype("i8"), 1)
        if [codec.name for codec in codecs] not in ([], ["crc32c"]):
            raise ValueError("the index of its shards is compressed")
        sharding = _Sharding(
            counts, inner.get("index_location", "end") == "end", codecs, index_dtype
        )
    dtype, order, codecs = _pipeline(steps, _dtype(*_named(metadata["data_type"])), len(chunks))
    separator = _separator(key_settings.get("separator", "/" if keys == "default" else "."))
    fill = _fill(metadata["fill_value"], dtype)
    return _ZarrLayout(
        dtype, fill, chunks, order, codecs, separator, ("c",) * (keys == "default"), sharding
    )


def _named(value: Any) -> tuple[str, Json]:
    return (
        (value, {}) if isinstance(value, str) else (value["name"], value.get("configuration") or {})
    )


def _separator(given: Any) -> str:
    if given not in (".", "/"):
        raise ValueError(f"its separator is {given!r:.20}")
    return str(given)


def _dtype(name: str, settings: Json) -> np.dtype[Any]:
    if name in ("numpy.datetime64", "numpy.timedelta64"):
        return np.dtype(f"{name[6:]}[{int(settings['scale_factor'])}{settings['unit']}]")
    if name == "fixed_length_utf32":
        return np.dtype(("U", settings["length_bytes"] // 4))
    if name == "null_terminated_bytes":
        return np.dtype(("S", settings["length_bytes"]))
    if name not in _NUMBERS:
        raise ValueError(f"its data type {name!r:.80} is not read")
    return np.dtype(name)


def _pipeline(
    steps: Sequence[Any], dtype: np.dtype[Any], axes: int
) -> tuple[np.dtype[Any], list[int], tuple[Codec, ...]]:
    """Parse Zarr 3 codecs into the stored dtype, the stored axis order and the codecs to undo."""
    order, codecs = list(range(axes)), list[Codec]()
    for name, settings in map(_named, steps):
        if name == "transpose" and not codecs and sorted(settings["order"]) == sorted(order):
            order = [order[axis] for axis in settings["order"]]
        elif name == "bytes" and not (codecs and settings.get("endian") == "big"):
            dtype = dtype.newbyteorder(">") if settings.get("endian") == "big" else dtype
        else:
            codecs.insert(0, codec_named(name.removeprefix("numcodecs."), settings, dtype.itemsize))
    return dtype, order, tuple(codecs)


def _fill(value: Any, dtype: np.dtype[Any]) -> Any:
    if dtype.hasobject:
        raise ValueError("it holds Python objects")
    if value is None:
        return np.zeros((), dtype)
    if isinstance(value, list):
        part = np.dtype(f"f{dtype.itemsize // 2}")
        return np.array(complex(*(_fill(each, part) for each in value)), dtype)
    if isinstance(value, str) and value.startswith("0x") and dtype.kind not in "SU":
        return np.array(int(value, 16), f"u{dtype.itemsize}").view(dtype.newbyteorder("="))
    if isinstance(value, str) and (dtype.kind == "S" or dtype.names):
        return np.frombuffer(base64.b64decode(value).ljust(dtype.itemsize, b"\0"), dtype)[0]
    return np.array(
        float(value) if value in ("NaN", "Infinity", "-Infinity") and dtype.kind != "U" else value,
        dtype,
    )


class ZarrChunks(ChunkStore):
    def __init__(
        self,
        store: ZarrStore,
        path: str,
        layout: _ZarrLayout,
        verify: Callable[[], None] | None = None,
    ) -> None:
        self.shard, self.name, self.codecs = store.marker, store.path(path), layout.codecs
        self.store, self._path, self.layout = store, path, layout
        self._verify = verify

    def _key(self, coords: Shape) -> str:
        layout = self.layout
        if layout.sharding:
            coords = tuple(map(operator.floordiv, coords, layout.sharding.chunks))
        key = layout.separator.join([*layout.prefix, *map(str, coords)]) or "0"
        return f"{self._path}/{key}" if self._path else key

    def _open(self, coords: Shape) -> File | None:
        if self._verify:
            self._verify()
            self._verify = None
        file = self.store.open(self._key(coords))
        if file is None and not self.store.open(
            f"{self._path}/{'zarr.json' if self.store.is_v3 else '.zarray'}".lstrip("/")
        ):
            raise DataError(f"{self.name} is gone. Check its mount, or build the pipe again.")
        return file

    def stamp(self, coords: Shape) -> int:
        return file.stamp if (file := self._open(coords)) else 0

    def glimpse(self, coords: Shape) -> bytes:
        return b"%d" % file.size + probe(file) if (file := self._open(coords)) else b""

    def shard_of(self, coords: Shape) -> Shard:
        return self.store.shard(self._key(coords))

    def locate(self, coords: Shape) -> Chunk | None:
        if (file := self._open(coords)) is None:
            return None
        if (sharding := self.layout.sharding) is None:
            return Chunk(file, 0, file.size, self.codecs)
        index = self._index(file, coords, sharding)
        start, size = index[tuple(map(operator.mod, coords, sharding.chunks))].tolist()
        if start == size == -1:
            return None
        return Chunk(file, start, size, self.codecs)

    def _index(self, file: File, coords: Shape, sharding: _Sharding) -> Ints:
        if (index := _indexes.get(stamp := file.stamp)) is not None:
            return index
        nbytes = _ENTRY * math.prod(sharding.chunks)
        size = min(file.size, nbytes + 4 * len(sharding.codecs))
        stored = Chunk(file, (file.size - size) * sharding.at_end, size, sharding.codecs)
        entries = np.empty(nbytes // 8, np.int64)
        decoding(
            self, coords, stored, lambda: read_box(stored, nbytes, 0, [8], sharding.dtype, entries)
        )
        return _indexes.put(stamp, entries.reshape(*sharding.chunks, 2), 16 * nbytes, None)
