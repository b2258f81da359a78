"""`Pad`, a collate function for sequences of different lengths."""

from __future__ import annotations

import math
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, Literal

import numpy as np
import torch

from .._util.threads import serial_torch
from .._util.validate import check_choice, check_int
from ..errors import DataError, UsageError
from .collate import alike, as_list, collate, has_tensor_type, same_metadata, wrap_like
from .tokens import IGNORED, MASKS, has_packed_rows


@dataclass(frozen=True, repr=False)
class Pad:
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
        if isinstance(self.fields, str):
            object.__setattr__(self, "fields", (self.fields,))

    def __call__(self, items: Sequence[Any]) -> Any:
        if not isinstance(items[0], Mapping):
            if isinstance(self.value, Mapping):
                raise UsageError("Pad has a value for each field, but the items are not dicts")
            return self._pad(None, items)[0]
        names = self._padded_fields(items)
        named = self.value if isinstance(self.value, Mapping) else {}
        if unknown := [name for name in named if name not in names]:
            raise UsageError(f"Pad has a value for {unknown[0]!r}, but pads only {list(names)}")
        batch = collate([{n: v for n, v in item.items() if n not in names} for item in items])
        for name in names:
            batch[name], batch[f"{name}_length"] = self._pad(name, [i.get(name) for i in items])
        return batch | self._attention_masks(batch, names)

    def __repr__(self) -> str:
        # Checkpoints hold this text, so later arguments show only if they are set.
        later = f", axis={self.axis}" * bool(self.axis) + ", side='left'" * (self.side == "left")
        return (
            f"Pad(fields={self.fields!r}, value={self.value!r}, multiple={self.multiple!r}{later})"
        )

    def _fill(self, name: Any, dtype: torch.dtype) -> Any:
        """The value with which to pad a field."""
        if isinstance(self.value, Mapping) and name in self.value:
            return self.value[name]
        if str(name).endswith("labels") and not (dtype.is_floating_point or dtype == torch.bool):
            return IGNORED
        return 0 if isinstance(self.value, Mapping) or str(name).endswith(MASKS) else self.value

    def _attention_masks(self, batch: dict[Any, Any], padded: Sequence[Any]) -> dict[str, Any]:
        """The masks that the batch lacks for `input_ids`, `decoder_input_ids` and the like."""
        masks = {}
        for name in map(str, padded):
            mask = name.removesuffix("input_ids") + "attention_mask"
            if not name.endswith("input_ids") or mask in batch or has_packed_rows(batch):
                continue
            places = np.arange(batch[name].shape[self.axis or 1])
            places = places[::-1] if self.side == "left" else places
            lengths = batch[f"{name}_length"].numpy()[:, None]
            masks[mask] = torch.from_numpy((places < lengths).astype(np.int64))
        return masks

    def _padded_fields(self, items: Sequence[Any]) -> Sequence[str]:
        return self.fields or [n for n in items[0] if all(_is_sequence(i.get(n)) for i in items)]

    def _rounded(self, length: int) -> int:
        return -(-length // self.multiple) * self.multiple

    @serial_torch()
    def _pad(self, name: Any, values: Sequence[Any]) -> tuple[Any, torch.Tensor]:
        what = "the items" if name is None else f"field {name!r}"
        if not all(map(_is_sequence, values)):
            raise DataError(f"cannot pad {what}: each value must be an array or a list of numbers")
        rows = _tensors(what, values)
        rows = [row.movedim(-1, 0) for row in rows] if self.axis else rows
        filled = [row for row in rows if len(row)] or rows[:1]
        if not alike(filled, 1):
            raise DataError(f"cannot pad {what}: the values differ in type or in another axis")
        lengths, first = [len(row) for row in rows], filled[0]
        fill = self._fill(name, first.dtype)
        fill = fill.item() if hasattr(fill, "item") else fill
        shape = (len(rows), self._rounded(max(lengths)), *first.shape[1:])
        out = first.new_full(shape, fill, dtype=_dtype_for(fill, first.dtype))
        for target, row in zip(out, rows, strict=True):
            if len(row):
                part = target[-len(row) :] if self.side == "left" else target[: len(row)]
                part[:] = row
                if row.dtype in (torch.int64, torch.uint64) and row.dtype != out.dtype:
                    _check_exact(what, row.flatten().tolist(), part)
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
    """The room that `item` takes once it is padded. The field or function `measure` gave `length`.

    A length that is not that of a padded field, such as a duration, is not rounded up.
    """
    if pad.multiple == 1:
        return length
    values = [item]
    if isinstance(item, Mapping):
        values = [
            item.get(n) for n in pad._padded_fields([item]) if callable(measure) or n == measure
        ]
    is_padded = any(_is_sequence(v) and length_along(pad, v) == length for v in values)
    return pad._rounded(length) if is_padded else length


def length_along(collate: Any, value: Any) -> int:
    """`len(value)`, or the length of its last axis if that is the one that `collate` pads."""
    is_last = isinstance(collate, Pad) and collate.axis and getattr(value, "ndim", 0)
    return int(value.shape[-1]) if is_last else len(value)


def _is_sequence(value: Any) -> bool:
    if isinstance(value, list):
        return all(isinstance(part, int | float) for part in value)
    is_array = isinstance(value, np.ndarray) and has_tensor_type(value.dtype)
    return (is_array or isinstance(value, torch.Tensor)) and value.ndim > 0


def _tensors(what: str, values: Sequence[Any]) -> list[torch.Tensor]:
    """The values as tensors. If one list holds a float, all lists become floats."""
    try:
        rows = [torch.as_tensor(v) if isinstance(v, list) else v for v in as_list(values)]
    except (ValueError, RuntimeError, OverflowError) as error:
        raise DataError(f"cannot pad {what}: an integer does not fit 64 bits") from error
    lists = [n for n, value in enumerate(values) if isinstance(value, list) and value]
    if any(rows[n].is_floating_point() for n in lists):
        for n in lists:
            rows[n] = rows[n].to(torch.get_default_dtype())
            _check_exact(what, values[n], rows[n])
    return rows


def _check_exact(what: str, numbers: list[Any], converted: torch.Tensor) -> None:
    for old, new in zip(numbers, converted.flatten().tolist(), strict=True):
        if isinstance(old, int) and old != new:
            raise DataError(
                f"cannot pad {what}: {converted.dtype} would change {old} to {new}. Convert the "
                "values to arrays of a dtype that holds them and the padding value."
            )


def _dtype_for(fill: Any, dtype: torch.dtype) -> torch.dtype:
    """`dtype` if it holds `fill`, or else a wider one. It does not depend on a batch's values."""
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
