"""TIFF stacks and OME-TIFF. tifffile lists their strips and tiles, and decodes each."""

from __future__ import annotations

import contextlib
import math
import re
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from ..._util.arrays import Bytes, Ints
from ..._util.validate import check_int, import_optional
from ...core.dataset import Dataset
from ...core.patch import patch_from
from ...core.window import Window
from ...errors import UsageError
from ...storage import File, Files, Shard
from ..format import Format
from .array import ChunkedArray, ListedChunks, OneChunk, Shape, describing
from .codecs import Codec
from .reader import ArrayGroup, Shards, channels_moved, open_arrays

_EQUAL_SERIES = ("generic", "ome", "shaped")  # in other kinds, later series are thumbnails


def open_tiff(
    shards: Shards,
    fields: Sequence[str] | None = None,
    *,
    stacked: bool = False,
    patch: Any = None,
    window: Window | None = None,
    name_field: str | None = None,
    channels_first: bool = False,
    series: int | None = None,
    level: int = 0,
) -> Dataset:
    patch, level = patch_from(patch), check_int("level", level, 0)
    series = None if series is None else check_int("series", series, 0)

    def describe(shard: Shard, names: Sequence[str] | None) -> list[ArrayGroup]:
        groups, files = [], Files([shard])
        with describing(shard.path), _opened(shard) as tiff:
            _check_whole(tiff, files[0])
            count = len(tiff.series) if tiff.series[0].kind in _EQUAL_SERIES else 1
            for number in range(count) if series is None else [series]:
                if number >= len(tiff.series) or level >= len(tiff.series[number].levels):
                    raise UsageError(f"{shard.path} has no level {level} of a series {number}")
                image = tiff.series[number].levels[level]
                axes = image.axes.replace("Q", "Z").replace("I", "Z")  # treat unnamed axes as Z
                array = channels_moved(
                    _array(files, image, number, level), axes, patch, channels_first
                )
                groups.append(ArrayGroup(shard.path, f"series {number}" * (count > 1), {"": array}))
        return groups

    return open_arrays(describe, shards, fields, stacked, patch, window, name_field)


@contextlib.contextmanager
def _opened(shard: Shard) -> Iterator[Any]:
    """Open a TIFF, but not the other files that its OME metadata names."""
    tifffile = import_optional("tifffile", "volumes", shard.path)
    with shard.open() as stream, tifffile.TiffFile(stream, name="", _multifile=False) as tiff:
        yield tiff


def _check_whole(tiff: Any, file: File) -> None:
    """Raise for a truncated file, of which tifffile would return the remaining pages."""
    link, size = tiff.pages.next_page_offset, tiff.tiff.offsetsize
    if link is None or link + size > file.size or file.read(link, size).any():
        raise ValueError("it is cut short: its last page names another")
    if tiff.is_imagej and tiff.series[0].kind == "generic":
        raise ValueError("it is cut short, or its ImageJ metadata does not fit its pages")


def _array(files: Files, image: Any, number: int, level: int) -> ChunkedArray:
    shape, page = tuple(map(int, image.shape)), image.keyframe
    name = f"series {number}, level {level}"
    if image.dataoffset is not None:
        dtype = image.dtype.newbyteorder(image.parent.byteorder)
        whole = OneChunk(files, name, image.dataoffset, math.prod(shape) * dtype.itemsize)
        return ChunkedArray(whole, shape, dtype, shape)
    segment = (1, page.rowsperstrip, page.imagewidth)
    if page.is_tiled:
        segment = (page.tiledepth, page.tilelength, page.tilewidth)
    # A page has the axes planes, depth, height, width and samples. A series lacks those of size 1.
    sizes = zip(page.shaped, (1, *segment, page.shaped[-1]), strict=True)
    left, chunks = [(int(n), int(step)) for n, step in sizes if n > 1], list[int]()
    for extent in reversed(shape):
        if left and extent not in (1, left[-1][0]):
            raise ValueError(f"its pages of shape {page.shape} do not fit its shape {shape}")
        chunks.insert(0, min(left.pop()) if left and extent > 1 else 1)
    grid = tuple(-(-n // step) for n, step in zip(shape, chunks, strict=True))
    kept = tuple(
        int(min(pair)) for pair in zip(page.shaped[1:], (*segment, page.shaped[-1]), strict=True)
    )
    store = _TiffChunks(files, name, grid, (number, level), kept)
    if len(image) * math.prod(page.chunked) != math.prod(grid) or None in image.pages:
        raise ValueError("some of its planes are missing, or are in other files")
    return ChunkedArray(store, shape, image.dtype, tuple(chunks), page.nodata)


class _TiffChunks(ListedChunks):
    """The strips or tiles of all pages."""

    def __init__(
        self, files: Files, name: str, grid: Shape, image: tuple[int, int], kept: Shape
    ) -> None:
        super().__init__(files, name, (Codec("tiff"),), grid)
        self._image, self._kept = image, kept
        self._decoder: tuple[Any, Any, int] | None = None

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_decoder": None}

    def _of(self, tiff: Any) -> Any:
        return tiff.series[self._image[0]].levels[self._image[1]]

    def fill_table(self, table: Ints) -> None:
        with _opened(self.shard) as tiff:
            image = self._of(tiff)
            for rows, page in zip(table.reshape(len(image), -1, 3), image, strict=True):
                rows.T[:] = page.dataoffsets, page.databytecounts, range(len(rows))

    def codecs_of(self, number: int) -> tuple[Codec, ...]:
        return (Codec("tiff", {"decode": lambda data: self._decode(data, number)}),)

    def _decode(self, data: Bytes, number: int) -> Any:
        if self._decoder is None:
            with _opened(self.shard) as tiff:
                page = self._of(tiff).keyframe
                self._decoder = page.decode, page.jpegtables, page.jpegheader
        decode, tables, header = self._decoder
        values = decode(data.tobytes(), number, jpegtables=tables, jpegheader=header)[0]
        if values.shape == self._kept:
            return values
        values = values[
            tuple(map(slice, self._kept))
        ]  # a short last strip, or a tile past the edge
        return np.pad(values, [(0, n - k) for n, k in zip(self._kept, values.shape, strict=True)])


TIFF = Format(
    "tiff", [".tif", ".tiff", ".btf"], re.compile(rb"II[*+]\0|MM\0[*+]"), open_tiff, by_field=True
)
