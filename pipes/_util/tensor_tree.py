"""Finds and maps the tensors in a batch: in mappings, sequences, dataclasses and other objects."""

import array
import copy
import dataclasses
from collections import UserString
from collections.abc import Callable, Iterator, Mapping, MutableMapping, MutableSequence, Sequence
from types import ModuleType
from typing import Any

import torch

_FLAT = (str, UserString, bytes, bytearray, memoryview, range, array.array)
_ATOMS = (*_FLAT, int, float, type, ModuleType)


def tensors_in(item: Any, seen: dict[int, Any] | None = None) -> Iterator[torch.Tensor]:
    seen = {} if seen is None else seen
    if isinstance(item, _ATOMS) or id(item) in seen:
        return
    seen[id(item)] = item
    if isinstance(item, torch.Tensor):
        yield item
        return
    parts = item.values() if isinstance(item, Mapping) else ()
    for part in (*(item if isinstance(item, Sequence) else parts), *_attributes(item).values()):
        yield from tensors_in(part, seen)


def has_tensor(item: Any) -> bool:
    return next(tensors_in(item), None) is not None


def map_parts(fn: Callable[[Any], Any], item: Any) -> Any:
    """Apply `fn` to each part of a container, keeping its type. Return anything else as it is.

    Containers are those that a DataLoader's `pin_memory=True` looks into, and dataclasses. Of an
    object's attributes, only those that hold tensors are parts.
    """
    if isinstance(item, _ATOMS):
        return item
    if isinstance(item, Mapping):
        return _like(item, {name: fn(value) for name, value in item.items()})
    if isinstance(item, Sequence):
        return _like(item, [fn(value) for value in item])
    if dataclasses.is_dataclass(item) or hasattr(item, "pin_memory"):
        changed = {name: fn(old) for name, old in _attributes(item).items() if has_tensor(old)}
        item = copy.copy(item) if changed else item
        for name, value in changed.items():
            object.__setattr__(item, name, value)  # it may be frozen
    return item


def _like(model: Any, parts: dict[Any, Any] | list[Any]) -> Any:
    if type(model) is type(parts):
        return parts
    if not has_tensor(parts):
        return model
    try:
        if not isinstance(model, MutableMapping | MutableSequence):
            return type(model)(*parts) if hasattr(model, "_fields") else type(model)(parts)
        clone = copy.copy(model)  # keeps its other attributes
        # A wrapper's copy would share the inner container, and change the original too.
        for name, inner in _attributes(clone).items():
            if isinstance(inner, dict | list):
                object.__setattr__(clone, name, copy.copy(inner))
        for key, part in parts.items() if isinstance(parts, dict) else enumerate(parts):
            clone[key] = part
        return clone
    except TypeError:  # its constructor takes something else
        return parts


def _attributes(item: Any) -> dict[str, Any]:
    state = object.__getstate__(item)  # None, a dict, or two of them if there are slots
    parts = state if isinstance(state, tuple) else (state,)
    return {name: value for part in parts for name, value in (part or {}).items()}
