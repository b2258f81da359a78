"""Collates a list of samples into a batch, and splits a batch into samples."""

import contextlib
from collections.abc import Callable, Collection, Mapping, Sequence
from itertools import chain
from operator import attrgetter, itemgetter
from typing import Any

import ml_dtypes
import numpy as np
import torch
from numpy.typing import NDArray

from .._util.threads import serial_torch
from ..errors import DataError
from ..memory import pool
from .field import UNKNOWN, FieldSpec
from .tokens import without_boundaries

BFLOAT16 = np.dtype(ml_dtypes.bfloat16)

Collate = Callable[[list[Any]], Any]

_LISTED = FieldSpec(ragged=True)
_JSON_EXTENSIONS = ("json", "jsn", "mp", "msg")
_NUMBERS = (int, float, complex, np.number, np.bool_)
_PLAIN = {torch.Tensor, torch.nn.Parameter}


def to_tensor(array: NDArray[Any]) -> torch.Tensor:
    """Convert a writable array of native byte order to a tensor, without a copy."""
    if array.dtype == BFLOAT16:
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)


def to_array(tensor: torch.Tensor) -> NDArray[Any]:
    """Convert a CPU tensor to an array, without a copy."""
    tensor = tensor.detach().resolve_conj().resolve_neg()
    if tensor.dtype == torch.bfloat16:
        array: NDArray[Any] = tensor.view(torch.int16).numpy().view(BFLOAT16)
        return array
    return tensor.numpy()


def as_sample(array: NDArray[Any]) -> Any:
    """Convert an array for user code: bfloat16 becomes a tensor, since numpy lacks that type."""
    return to_tensor(array) if array.dtype == BFLOAT16 else array


def has_tensor_type(dtype: np.dtype[Any]) -> bool:
    return dtype == BFLOAT16 or (dtype.kind in "biufc" and dtype.char not in "gG")


def collate(
    items: Sequence[Any], specs: Mapping[str, FieldSpec] | None = None, lists: Collection[str] = ()
) -> Any:
    """Batch dicts and tuples part by part, stack numbers and equal arrays, and list the rest.

    `specs` describe the items' fields. Fields named in `lists`, at any depth, are never stacked.
    """
    first, kinds = items[0], set(map(type, items))
    if _all_are(kinds, Mapping):
        return {
            name: _collate_field(
                values, _LISTED if name in lists else (specs or {}).get(name, UNKNOWN), lists
            )
            for name, values in columns_of(items).items()
        }
    if _all_are(kinds, tuple) and len(set(map(len, items))) == 1:
        parts = [collate(part, None, lists) for part in zip(*items, strict=True)]
        return type(first)(*parts) if hasattr(first, "_fields") else tuple(parts)
    if _all_are(kinds, _NUMBERS):
        numbers = np.array(items)
        exact = has_tensor_type(numbers.dtype) and keeps_integers(items, numbers)
        return to_tensor(numbers) if exact else list(items)
    if kinds == {np.ndarray} and (batch := _stack_arrays(items)) is not None:
        return batch
    values = as_list(items) if any(issubclass(kind, np.ndarray) for kind in kinds) else list(items)
    if _all_are(set(map(type, values)), torch.Tensor) and alike(values, 0):
        return _stack(values)
    return values


def columns_of(items: Sequence[Mapping[Any, Any]]) -> dict[Any, list[Any]]:
    """List the values of each field, with None where a sample lacks it."""
    if set(map(type, items)) == {dict} and len(set(map(len, items))) == 1:
        with contextlib.suppress(KeyError):
            return {name: list(map(itemgetter(name), items)) for name in items[0]}
    names = dict.fromkeys(chain.from_iterable(items))
    return {name: [item.get(name) for item in items] for name in names}


def _all_are(kinds: set[type], base: Any) -> bool:
    return all(issubclass(kind, base) for kind in kinds)


def _stack_arrays(arrays: Sequence[NDArray[Any]]) -> torch.Tensor | None:
    """Stack arrays in one call, with no tensor for each. None unless they are alike."""
    shape, dtype = arrays[0].shape, arrays[0].dtype
    if not (shape and dtype.isnative and has_tensor_type(dtype)):
        return None
    try:
        if len(set(map(len, arrays))) > 1:
            return None
        out = pool.empty((len(arrays), *shape), dtype)
        np.concatenate(arrays, out=out.reshape(len(arrays) * shape[0], *shape[1:]), casting="no")
    except (TypeError, ValueError):  # their types or their other axes differ
        return None
    return to_tensor(out)


def is_json_object(name: Any, value: Any, spec: FieldSpec) -> bool:
    """True for a field's value that is a parsed JSON object, which a batch must hold whole.

    Its keys may differ between samples, so its parts would change their type between batches.
    """
    if type(value) is not dict:
        return False
    named = str(name).rpartition(".")[2] in _JSON_EXTENSIONS
    return (spec.ragged or spec.whole_dicts or named) and not _holds_arrays(value)


def _holds_arrays(value: Any) -> bool:
    if isinstance(value, dict | list | tuple):
        return any(map(_holds_arrays, value.values() if isinstance(value, dict) else value))
    return isinstance(value, np.ndarray | torch.Tensor)


def keeps_integers(values: Any, array: NDArray[Any]) -> bool:
    """True unless making `array` from these nested numbers rounded an integer."""
    if array.dtype.kind not in "fc" or not (np.abs(array.real) >= np.float64(2**53)).any():
        return True
    given = np.array(values, object).ravel().tolist()
    pairs = zip(given, array.ravel().tolist(), strict=True)
    integers = [(int(old), new) for old, new in pairs if isinstance(old, int | np.integer)]
    return len(integers) < len(given) and all(old == new for old, new in integers)


@serial_torch()
def _stack(tensors: list[torch.Tensor]) -> Any:
    """Stack tensors, keeping their class and metadata. If those differ, return the list."""
    batch = torch.stack(tensors, out=empty_like_rows(tensors[0], len(tensors)))
    kinds = set(map(type, tensors))
    if kinds <= _PLAIN or (type(batch) in kinds - _PLAIN and vars(batch)):  # subclass kept by stack
        return batch
    if same_metadata(tensors):
        return wrap_like(batch, tensors[0])
    return tensors if any(map(vars, tensors)) else batch


def same_metadata(tensors: Sequence[torch.Tensor]) -> bool:
    """Whether tensors are plain, or else of one subclass and with equal attributes."""
    kinds = set(map(type, tensors))
    try:
        return kinds <= _PLAIN or (
            len(kinds) == 1 and all(vars(t) == vars(tensors[0]) for t in tensors)
        )
    except (RuntimeError, ValueError):  # array attributes cannot be compared with ==
        return False


def wrap_like(tensor: torch.Tensor, model: torch.Tensor) -> torch.Tensor:
    """Give `tensor` the subclass and attributes of `model`, such as a bounding box's format."""
    if type(model) in _PLAIN or (type(tensor) is type(model) and vars(tensor)):
        return tensor
    wrapped: torch.Tensor = tensor.as_subclass(type(model))
    vars(wrapped).update(vars(model))
    return wrapped


def _collate_field(values: list[Any], spec: FieldSpec, lists: Collection[str]) -> Any:
    if spec.ragged:
        return as_list(values)
    dtype = spec.dtype if spec.shape == () else None  # Python's scalars have no dtype
    if dtype is not None and has_tensor_type(dtype) and None not in values:
        return to_tensor(np.array(values, dtype if dtype.isnative else dtype.newbyteorder()))
    return collate(values, None, lists)


def as_list(items: Sequence[Any]) -> list[Any]:
    """Make the list for a field that is not stacked, with tensors in place of arrays."""
    return [_tensor_if_array(item) for item in items]


def _tensor_if_array(item: Any) -> Any:
    if not isinstance(item, np.ndarray) or not has_tensor_type(item.dtype):
        return item
    if not (item.flags.writeable and item.flags.c_contiguous and item.dtype.isnative):
        item = item.astype(item.dtype if item.dtype.isnative else item.dtype.newbyteorder(), "C")
    return to_tensor(item)


def alike(tensors: Sequence[torch.Tensor], axis: int) -> bool:
    """Whether tensors agree in type, in device, and in shape from `axis` on."""
    kinds = set(map(attrgetter("dtype", "device", "shape"), tensors))
    return len({(dtype, device, shape[axis:]) for dtype, device, shape in kinds}) == 1


def empty_like_rows(row: torch.Tensor, count: int) -> torch.Tensor | None:
    """Allocate a batch of `count` tensors like `row`, in its memory format.

    Return None unless `row` is a dense CPU tensor without gradients.
    """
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
    """Split a batch into its samples."""
    if isinstance(batch, Mapping | tuple):
        batch = without_boundaries(batch) if isinstance(batch, Mapping) else batch
        parts = [uncollate(p) for p in (batch.values() if isinstance(batch, Mapping) else batch)]
        if len(sizes := {len(part) for part in parts}) != 1:
            raise DataError(f"the fields of a batch must have one length, not {sorted(sizes)}")
        rows = zip(*parts, strict=True)
        if isinstance(batch, Mapping):
            return [dict(zip(batch, row, strict=True)) for row in rows]
        return [type(batch)(*row) if hasattr(batch, "_fields") else row for row in rows]
    if isinstance(batch, torch.Tensor) and type(batch) not in _PLAIN and batch.ndim:
        return [wrap_like(row, batch) for row in batch]
    if isinstance(batch, torch.Tensor | np.ndarray) and batch.ndim == 1:
        return list(batch.tolist())
    if isinstance(batch, list) or getattr(batch, "ndim", 0) > 0:
        return [_array_if_plain(row) for row in batch]
    raise DataError(f"{batch!r:.60} is not a batch: expected a tensor, an array or a list")


def _array_if_plain(row: Any) -> Any:
    """Convert a row to an array, unless it is a tensor subclass or a channels-last image."""
    plain = type(row) in _PLAIN and row.is_cpu and row.is_contiguous()
    return row.detach().numpy() if plain and row.dtype != torch.bfloat16 else row
