"""Locates the arrays of a paged field, for reading patches of them."""

from __future__ import annotations

from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from ..._util.arrays import Ints
from ...codecs.extensions import is_image
from ...core.boxes import ArrayLayout, StridedBoxes
from ...core.dataset import Column
from ...errors import DataError, UsageError
from .columns import Locator
from .schema import DTYPES


def boxes_of(column: Column) -> StridedBoxes | None:
    """Return the boxes of a column, or None if it holds no arrays."""
    locator: Locator = vars(column)["locate"]
    field = locator.field
    if field.type not in ("fixed", "ragged"):
        if field.type == "mixed" or field.kind == "image" or is_image(field.kind):
            raise UsageError(
                f"patch= cannot cut the field {field.name!r} of {locator.files.shards[0].path}, "
                "which holds encoded images or arrays of several dtypes. Leave it out with "
                "fields=, or crop with decode()."
            )
        return None
    dtype, is_fixed = DTYPES[field.dtype], field.type == "fixed"
    axes = len(field.shape) if is_fixed else _axes(locator)
    return StridedBoxes(
        locator.files, partial(_layout, locator, axes), dtype, (dtype,), True, is_fixed
    )


def _axes(locator: Locator) -> int:
    """Return the number of axes in the first value of a ragged field."""
    spans = locator(np.arange(min(locator.starts[-1], 1024)))
    return next(
        (
            int(view[:8].view("<u8")[0])
            for view in _heads(spans[np.flatnonzero(spans.size >= 8)[:1]], 8).views()
        ),
        0,
    )


def _heads(spans: Any, size: int) -> Any:
    return replace(spans, size=np.full(len(spans), size))


def _layout(locator: Locator, axes: int, ids: Ints) -> ArrayLayout:
    spans, field = locator(ids), locator.field
    itemsize, offset = DTYPES[field.dtype].itemsize, spans.offset
    if field.type == "fixed":
        shape = np.tile(np.array(field.shape, np.int64), (len(ids), 1))
    else:
        size, heads = 8 * (axes + 1), np.zeros((len(ids), axes + 1), np.int64)
        if (spans.size >= size).all():
            _heads(spans, size).gather(heads.view(np.uint8))
        shape, offset = heads[:, 1:], offset + size
        wrong = (heads[:, 0] != axes) | (size + shape.prod(axis=1) * itemsize != spans.size)
        if axes and wrong.any():
            at = spans.size.argmin() if (spans.size < size).any() else wrong.argmax()
            raise DataError(
                f"{locator.files.shards[spans.file[at]].path}: sample {ids[at]} has no array of "
                f"{axes} axes in {field.name!r}, as the others do. Leave it out with fields=."
            )
    strides = np.full_like(shape, itemsize)
    strides[:, :-1] *= shape[:, :0:-1].cumprod(axis=1)[:, ::-1]
    return ArrayLayout(spans.file, offset, shape, strides, np.zeros_like(ids))
