"""From a list of samples to a batch, and back."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any

import ml_dtypes
import numpy as np
import torch
from numpy.typing import NDArray

from .._util.validate import check_int
from ..errors import DataError
from ..memory import pool
from .field import UNKNOWN, FieldSpec

BFLOAT16 = np.dtype(ml_dtypes.bfloat16)

Collate = Callable[[list[Any]], Any]


def to_tensor(array: NDArray[Any]) -> torch.Tensor:
    """A tensor on the memory of a writable array of native byte order."""
    if array.dtype == BFLOAT16:
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)


def to_array(tensor: torch.Tensor) -> NDArray[Any]:
    """An array on the memory of a CPU tensor."""
    tensor = tensor.detach().resolve_conj().resolve_neg()
    if tensor.dtype == torch.bfloat16:
        array: NDArray[Any] = tensor.view(torch.int16).numpy().view(BFLOAT16)
        return array
    return tensor.numpy()


def as_sample(array: NDArray[Any]) -> Any:
    """An array as user code sees it: a tensor where numpy itself lacks the type."""
    return to_tensor(array) if array.dtype == BFLOAT16 else array


def has_tensor_type(dtype: np.dtype[Any]) -> bool:
    return dtype == BFLOAT16 or (dtype.kind in "biufc" and dtype.char not in "gG")


def collate(items: Sequence[Any], specs: Mapping[str, FieldSpec] | None = None) -> Any:
    """Batch dicts and tuples part by part, stack numbers and equal arrays, and list the rest."""
    first = items[0]
    if all(isinstance(item, Mapping) for item in items):
        names = dict.fromkeys(name for item in items for name in item)
        return {
            name: _collate_field(
                [item.get(name) for item in items], (specs or {}).get(name, UNKNOWN)
            )
            for name in names
        }
    if all(isinstance(item, tuple) and len(item) == len(first) for item in items):
        parts = [collate(part) for part in zip(*items, strict=True)]
        return type(first)(*parts) if hasattr(first, "_fields") else tuple(parts)
    if all(isinstance(item, int | float | complex | np.number | np.bool_) for item in items):
        numbers = np.array(items)
        # Integers past 64 bits would become objects, or floats that have lost digits.
        exact = numbers.dtype.kind != "f" or not all(isinstance(item, int) for item in items)
        return to_tensor(numbers) if exact and has_tensor_type(numbers.dtype) else list(items)
    values = as_list(items)
    if all(isinstance(value, torch.Tensor) for value in values) and alike(values, 0):
        return torch.stack(values, out=empty_like_rows(values[0], len(values)))
    return values


def _collate_field(values: list[Any], spec: FieldSpec) -> Any:
    if spec.ragged:
        return as_list(values)
    dtype = spec.dtype if spec.shape == () else None  # Python's scalars have lost theirs
    if dtype is not None and has_tensor_type(dtype) and None not in values:
        return to_tensor(np.array(values, dtype if dtype.isnative else dtype.newbyteorder()))
    return collate(values)


def as_list(items: Sequence[Any]) -> list[Any]:
    """A field of a batch that is not stacked: a list, with tensors in place of arrays."""
    return [_tensor_if_array(item) for item in items]


def _tensor_if_array(item: Any) -> Any:
    if not isinstance(item, np.ndarray) or not has_tensor_type(item.dtype):
        return item
    if not (item.flags.writeable and item.flags.c_contiguous and item.dtype.isnative):
        item = item.astype(item.dtype if item.dtype.isnative else item.dtype.newbyteorder(), "C")
    return to_tensor(item)


def alike(tensors: Sequence[torch.Tensor], axis: int) -> bool:
    """Whether tensors agree in type, in device, and in shape from `axis` on."""
    return len({(t.dtype, t.device, t.shape[axis:]) for t in tensors}) == 1


def empty_like_rows(row: torch.Tensor, count: int) -> torch.Tensor | None:
    """Batch memory for `count` tensors like `row`, channels last if it is; None off the CPU."""
    if row.device.type != "cpu" or row.requires_grad or row.layout != torch.strided:
        return None
    channels_last = row.ndim >= 3 and row.stride(-3) == 1 and not row.is_contiguous()
    shape = (count, *(row.movedim(-3, -1) if channels_last else row).shape)
    if not row.numel():
        return row.new_empty((count, *row.shape))
    memory = torch.from_numpy(pool.empty((count * row.numel() * row.element_size(),), np.uint8))
    out = memory.view(row.dtype).view(shape)
    return out.movedim(-1, -3) if channels_last else out


def uncollate(batch: Any) -> list[Any]:
    """The samples of a batch, as user code sees samples."""
    if isinstance(batch, Mapping | tuple):
        parts = [uncollate(p) for p in (batch.values() if isinstance(batch, Mapping) else batch)]
        if len(sizes := {len(part) for part in parts}) != 1:
            raise DataError(f"the fields of a batch must have one length, not {sorted(sizes)}")
        rows = zip(*parts, strict=True)
        if isinstance(batch, Mapping):
            return [dict(zip(batch, row, strict=True)) for row in rows]
        return [type(batch)(*row) if hasattr(batch, "_fields") else row for row in rows]
    if isinstance(batch, torch.Tensor | np.ndarray) and batch.ndim == 1:
        return list(batch.tolist())
    if isinstance(batch, list) or getattr(batch, "ndim", 0) > 0:
        return [_array_if_plain(row) for row in batch]
    raise DataError(f"{batch!r:.60} is not a batch: expected a tensor, an array or a list")


def _array_if_plain(row: Any) -> Any:
    """Decoded images, known by their channels-last memory, stay tensors."""
    plain = isinstance(row, torch.Tensor) and row.is_cpu and row.is_contiguous()
    return row.detach().numpy() if plain and row.dtype != torch.bfloat16 else row


@dataclass(frozen=True)
class Pad:
    """A `collate` function that pads arrays along their first axis to the batch's longest.

    Each padded field `x` gains a field `x_length`. `fields` defaults to every array and every
    list of numbers. The padded length is rounded up to a multiple of `multiple`.

    >>> Pad(value=-1)([{"x": np.array([1, 2])}, {"x": np.array([3])}])["x"].tolist()
    [[1, 2], [3, -1]]
    """

    fields: Sequence[str] | None = None
    _: KW_ONLY
    value: float = 0
    multiple: int = 1

    def __post_init__(self) -> None:
        check_int("multiple", self.multiple)
        if isinstance(self.fields, str):
            object.__setattr__(self, "fields", (self.fields,))

    def __call__(self, items: Sequence[Any]) -> Any:
        if not isinstance(items[0], Mapping):
            return self._pad("the items", items)[0]
        names = self.fields or [n for n in items[0] if all(_is_run(i.get(n)) for i in items)]
        batch = collate([{n: v for n, v in item.items() if n not in names} for item in items])
        for name in names:
            values = [item.get(name) for item in items]
            batch[name], batch[f"{name}_length"] = self._pad(f"field {name!r}", values)
        return batch

    def _pad(self, what: str, values: Sequence[Any]) -> tuple[torch.Tensor, torch.Tensor]:
        if not all(map(_is_run, values)):
            raise DataError(f"cannot pad {what}: each value must be an array or a list of numbers")
        runs = [torch.as_tensor(value) for value in as_list(values)]
        filled = [run for run in runs if len(run)] or runs[:1]
        if not alike(filled, 1):
            raise DataError(f"cannot pad {what}: the values differ in type or in a later axis")
        lengths = [len(run) for run in runs]
        longest = -(-max(lengths) // self.multiple) * self.multiple
        out = filled[0].new_full((len(runs), longest, *filled[0].shape[1:]), self.value)
        for row, run in zip(out, runs, strict=True):
            if len(run):
                row[: len(run)] = run
        return out, torch.tensor(lengths)


def _is_run(value: Any) -> bool:
    if isinstance(value, list):
        return all(isinstance(part, int | float) for part in value)
    return isinstance(_tensor_if_array(value), torch.Tensor) and value.ndim > 0
