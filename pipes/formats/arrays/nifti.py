"""NIfTI-1 and NIfTI-2 files, gzipped or not. nibabel reads their headers."""

from __future__ import annotations

import gzip
import io
import math
import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from ..._util.validate import import_optional
from ...core.dataset import Dataset
from ...core.patch import patch_from
from ...core.window import Window
from ...storage import Files, Shard
from ..compressed import codec_of
from ..format import Format
from .array import ChunkedArray, OneChunk, Scale, describing
from .codecs import Codec
from .reader import ArrayGroup, Shards, channels_moved, open_arrays

_MAGIC = re.compile(
    rb"(?s)(\x5c\x01\0\0|\0\0\x01\x5c).{340}n\+1\0|(\x1c\x02\0\0|\0\0\x02\x1c)n\+2\0"
)
_HEADER_BYTES = 540
_STORED_HEAD = 8 << 10
_MOST_RATIO = 1032  # deflate's own limit


def open_nifti(
    shards: Shards,
    fields: Sequence[str] | None = None,
    *,
    stacked: bool = False,
    patch: Any = None,
    window: Window | None = None,
    name_field: str | None = None,
    channels_first: bool = False,
    mask_and_scale: bool = True,
) -> Dataset:
    patch = patch_from(patch)

    def describe(shard: Shard, names: Sequence[str] | None) -> list[ArrayGroup]:
        with describing(shard.path):
            array = _array(shard, mask_and_scale)
        axes = "XYZ????"[: len(array.shape)]
        return [
            ArrayGroup(shard.path, "", {"": channels_moved(array, axes, patch, channels_first)})
        ]

    return open_arrays(describe, shards, fields, stacked, patch, window, name_field)


def _array(shard: Shard, scaled: bool) -> ChunkedArray:
    nibabel, files = import_optional("nibabel", "volumes", shard.path), Files([shard])
    head = files[0].read(0, min(shard.size, _STORED_HEAD)).tobytes()
    if is_gzipped := codec_of(head) == "gz":
        head = gzip.GzipFile(fileobj=io.BytesIO(head)).read1(_HEADER_BYTES)
    if not _MAGIC.match(head):
        raise ValueError("it does not start with the header of a single-file NIfTI image")
    kind = nibabel.Nifti2Header if head[4:7] == b"n+2" else nibabel.Nifti1Header
    header = kind(head[: kind.sizeof_hdr])
    shape, dtype = tuple(map(int, header.get_data_shape())), header.get_data_dtype()
    start, nbytes = (
        header.get_data_offset() or kind.single_vox_offset,
        math.prod(shape) * dtype.itemsize,
    )
    if is_gzipped and start + nbytes > _MOST_RATIO * shard.size:
        raise ValueError(f"it is cut short: {shard.size} bytes cannot hold the shape {shape}")
    factor, offset = header.get_slope_inter()
    scale = None
    if scaled and factor is not None and (factor, offset or 0) != (1, 0):
        scale = Scale(np.result_type(dtype, np.float64), factor, offset or 0)
    store = OneChunk(files, "", start, nbytes, (Codec("gzip"),) * is_gzipped)
    array = ChunkedArray(store, shape[::-1], dtype, shape[::-1], scale=scale)
    return array.transposed(range(len(shape))[::-1])


NIFTI = Format("nifti", [".nii", ".nii.gz"], _MAGIC, open_nifti, by_field=True)
