"""`Pad`, a collate function for sequences of different lengths."""

from __future__ import annotations

import functools
import math
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, Literal

import numpy as np
import torch
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from .._util.arrays import Ints
from .._util.threads import serial_torch
from .._util.validate import check_choice, check_int
from ..errors import DataError, UsageError
from ..memory import pool
from .collate import alike, collate, same_metadata, wrap_like
from .field import FieldSpec
from .lazy import Flat
from .sequences import Columns, SequenceCollate, check_exact, flat_arrays, is_sequence, tensors_of
from .tokens import IGNORED, MASKS, has_packed_rows


@dataclass(frozen=True, repr=False)
class Pad(SequenceCollate):
    """A `collate` function that pads arrays along one axis to the batch's longest.

    Each padded field `x` gains a field `x_length`, and `input_ids` gains an `attention_mask`.

    Args:
        fields: The fields to pad. By default, every array and every list of numbers.
        value: What to pad with, or a dict with a value for some fields; the others get 0. Unless
            the dict names them, integer `labels` get -100, and masks of tokens get 0. A field
            whose dtype cannot hold its value gets a wider one: uint16 with -100 becomes int64.
        multiple: Round the padded length up to a multiple of this.
        axis: 0 for the first axis, or -1 for the last, as audio needs.
        side: Where the padding goes. A decoder that generates text needs "left".

    >>> import shardpipes as sp
    >>> samples = [{"ids": [5, 6], "labels": [1, 2]}, {"ids": [7], "labels": [3]}]
    >>> batch = sp.Pad()(samples)
    >>> batch["ids"].tolist(), batch["labels"].tolist(), batch["ids_length"].tolist()
    ([[5, 6], [7, 0]], [[1, 2], [3, -100]], [2, 1])
    """

    fields: Sequence[str] | None = None
    _: KW_ONLY
    value: float | Mapping[str, float] = 0
    multiple: int = 1
    axis: int = 0
    side: Literal["right", "left"] = "right"

    def __post_init__(self) -> None:
        check_int("multiple", self.multiple)
        check_choice("axis", self.axis, 0, -1)
        check_choice("side", self.side, "right", "left")
        super().__post_init__()

    def _stacks_as_usual(self, name: Any, spec: FieldSpec) -> bool:
        # Only 64-bit scalars qualify: narrower ones reach `collate` as Python numbers, and are
        # widened.
        return (
            spec.shape == ()
            and spec.dtype in ("int64", "float64")
            and name not in (self.fields or ())
        )

    def _of_columns(self, columns: Columns) -> dict[Any, Any]:
        padded = {}
        for name in self.fields or columns:
            values = columns.get(name, [None])
            if rows := values if isinstance(values, Flat) else flat_arrays(values):
                padded[name] = self._pad_arrays(name, rows)
            elif self.fields or all(map(is_sequence, values)):
                padded[name] = self._pad(name, values)
        named = self.value if isinstance(self.value, Mapping) else {}
        if unknown := [name for name in named if name not in padded]:
            raise UsageError(f"Pad has a value for {unknown[0]!r}, but pads only {list(padded)}")
        batch = {
            name: collate(values.rows() if isinstance(values, Flat) else values)
            for name, values in columns.items()
            if name not in padded
        }
        for name, pair in padded.items():
            batch[name], batch[f"{name}_length"] = pair
        return batch | self._attention_masks(batch, list(padded))

    def _of_values(self, values: list[Any]) -> Any:
        if isinstance(self.value, Mapping):
            raise UsageError("Pad has a value for each field, but the items are not dicts")
        rows = flat_arrays(values)
        return (self._pad_arrays(None, rows) if rows else self._pad(None, values))[0]

    def __repr__(self) -> str:
        # Checkpoints store this text, so arguments that were added later appear only if set.
        later = f", axis={self.axis}" * bool(self.axis) + ", side='left'" * (self.side == "left")
        return (
            f"Pad(fields={self.fields!r}, value={self.value!r}, multiple={self.multiple!r}{later})"
        )

    def _fill(self, name: Any, dtype: torch.dtype) -> Any:
        """Return the padding value for a field."""
        if isinstance(self.value, Mapping) and name in self.value:
            return _number(self.value[name])
        if str(name).endswith("labels") and not (dtype.is_floating_point or dtype == torch.bool):
            return IGNORED
        is_zero = isinstance(self.value, Mapping) or str(name).endswith(MASKS)
        return 0 if is_zero else _number(self.value)

    def _attention_masks(self, batch: dict[Any, Any], padded: Sequence[Any]) -> dict[str, Any]:
        """Make the missing attention masks for `input_ids`, `decoder_input_ids` and the like."""
        masks = {}
        for name in map(str, padded):
            mask = name.removesuffix("input_ids") + "attention_mask"
            if not name.endswith("input_ids") or mask in batch or has_packed_rows(batch):
                continue
            width, lengths = batch[name].shape[self.axis or 1], batch[f"{name}_length"].numpy()
            masks[mask] = torch.from_numpy(self._mask(lengths, width, "int64"))
        return masks

    def _rounded(self, length: int) -> int:
        return -(-length // self.multiple) * self.multiple

    def _mask(self, lengths: Ints, width: int, dtype: str) -> NDArray[Any]:
        """Make a mask of shape (rows, `width`) that is 1 on values and 0 on padding."""
        left = self.side == "left"
        windows = _windows(left, 1 << width.bit_length(), dtype)
        return windows[len(windows) - 1 - (width - lengths if left else lengths), :width]

    def _pad_arrays(self, name: Any, rows: list[NDArray[Any]] | Flat) -> tuple[Any, torch.Tensor]:
        """Pad 1-D arrays of one dtype, with no tensor for each. Also return the lengths."""
        if isinstance(rows, Flat):
            stored, lengths = rows.dtype, rows.offsets[1:] - rows.offsets[:-1]
        else:
            stored, lengths = rows[0].dtype, np.fromiter(map(len, rows), np.int64, len(rows))
        fill = self._fill(name, _torch_dtype(stored))
        if (dtype := _array_dtype_for(fill, stored)) is None:
            return self._pad(name, rows.rows() if isinstance(rows, Flat) else rows)
        width = self._rounded(int(lengths.max()))
        out = pool.empty((len(lengths), width), dtype)
        out.fill(fill)
        if isinstance(rows, Flat) and (dtype != stored or not isinstance(rows.values, list)):
            out[self._mask(lengths, width, "bool")] = rows.joined()
        else:
            target: Any = out.reshape(-1)
            parts: Any = rows
            starts = np.arange(len(lengths)) * width
            if self.side == "left":
                starts += width - lengths
            if isinstance(rows, Flat):  # its parts are bytes
                target, parts = target.view(np.uint8).data, rows.values
                starts *= dtype.itemsize
            for start, part in zip(starts.tolist(), parts, strict=True):
                target[start : start + len(part)] = part
        return torch.from_numpy(out), torch.from_numpy(lengths)

    @serial_torch()
    def _pad(self, name: Any, values: Sequence[Any]) -> tuple[Any, torch.Tensor]:
        what = "the items" if name is None else f"field {name!r}"
        rows = tensors_of(f"pad {what}", values)
        rows = [row.movedim(-1, 0) for row in rows] if self.axis else rows
        filled = [row for row in rows if len(row)] or rows[:1]
        if not alike(filled, 1):
            raise DataError(f"cannot pad {what}: the values differ in type or in another axis")
        lengths, first = [len(row) for row in rows], filled[0]
        fill = self._fill(name, first.dtype)
        shape = (len(rows), self._rounded(max(lengths)), *first.shape[1:])
        out = first.new_full(shape, fill, dtype=dtype_holding(fill, first.dtype))
        for target, row in zip(out, rows, strict=True):
            if len(row):
                part = target[-len(row) :] if self.side == "left" else target[: len(row)]
                part[:] = row
                if row.dtype in (torch.int64, torch.uint64) and row.dtype != out.dtype:
                    check_exact(f"pad {what}", row.flatten().tolist(), part)
        out = out.movedim(1, -1).contiguous() if self.axis else out
        if same_metadata(filled):
            return wrap_like(out, first), torch.tensor(lengths)
        warnings.warn(
            f"Pad makes a plain tensor of {what}, since the values differ in their class or their "
            "metadata. To keep those, leave it out of Pad(fields), or use batch(lists=).",
            stacklevel=2,
        )
        return out, torch.tensor(lengths)


def padded_length(pad: Pad, item: Any, measure: Any, length: int) -> int:
    """Compute an item's length after padding. `length` came from the field or function `measure`.

    A length that is not that of a padded field, such as a duration, is not rounded up.
    """
    if pad.multiple == 1:
        return length
    values = [item]
    if isinstance(item, Mapping):
        values = [item.get(n) for n in pad.fields or item if callable(measure) or n == measure]
    is_padded = any(is_sequence(v) and length_along(pad, v) == length for v in values)
    return pad._rounded(length) if is_padded else length


def length_along(collate: Any, value: Any) -> int:
    """Return `len(value)`, or the length of its last axis if `collate` pads that axis."""
    is_last = isinstance(collate, Pad) and collate.axis and getattr(value, "ndim", 0)
    return int(value.shape[-1]) if is_last else len(value)


@functools.lru_cache(16)
def _windows(left: bool, size: int, dtype: str) -> NDArray[Any]:
    """Make every possible mask row, as sliding windows over ones and zeros, which copy fastest."""
    return sliding_window_view(np.repeat(np.array([not left, left], dtype), size), size)


def _number(value: Any) -> Any:
    return value.item() if hasattr(value, "item") else value


@functools.cache
def _torch_dtype(dtype: np.dtype[Any]) -> torch.dtype:
    return torch.from_numpy(np.empty(0, dtype)).dtype


@functools.lru_cache(64, typed=True)
def _array_dtype_for(fill: Any, dtype: np.dtype[Any]) -> np.dtype[Any] | None:
    """Choose a numpy dtype that holds `fill` and `dtype`'s values. None if those might not fit."""
    wanted = torch.empty(0, dtype=dtype_holding(fill, _torch_dtype(dtype))).numpy().dtype
    return wanted if wanted == dtype or dtype.itemsize < 8 else None


def dtype_holding(fill: Any, dtype: torch.dtype) -> torch.dtype:
    """Return `dtype` if it holds `fill`, or else a wider one. A batch's values do not affect it."""
    if dtype.is_complex:
        return dtype
    wider = torch.float32 if dtype.is_floating_point else torch.int64
    return next((each for each in (dtype, wider) if _holds(each, fill)), torch.float64)


def _holds(dtype: torch.dtype, fill: Any) -> bool:
    if dtype == torch.bool:
        return fill in (0, 1)
    if not dtype.is_floating_point:
        return bool(torch.iinfo(dtype).min <= fill <= torch.iinfo(dtype).max and fill % 1 == 0)
    if isinstance(fill, int):
        return bool(torch.tensor(float(fill), dtype=torch.float64).to(dtype).item() == fill)
    return not math.isfinite(fill) or abs(fill) <= torch.finfo(dtype).max
